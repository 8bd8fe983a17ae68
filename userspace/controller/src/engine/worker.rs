//! The threads on which jobs run, so that no process holds up the work on another.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, OnceLock};

use reopt_policy::{Job, Outcome, Pid, Scope, Source};
use reopt_process::proc_file::OwnThread;
use reopt_process::{Bell, Events, ProcessError, Quitter};
use reopt_profile::Profile;

use super::jobs::MemberJob;
use super::pilot::Pilot;
use super::shared::Variant;
use crate::error::{Error, Result};
use crate::options::Options;
use crate::report::{Progress, Summary};

pub(super) enum Message {
    Progress(Progress),
    Done(Result<Outcome>, Product),
    /// From the sentry.
    CodeChanged,
}

/// What a job brings back besides its outcome.
pub(super) enum Product {
    Nothing,
    Counts(Box<(Profile, Option<Variant>)>),
    Summary(Box<Summary>),
    Member(Box<MemberJob>),
}

/// The way from any thread to the engine's loop.
#[derive(Clone)]
pub(super) struct Mailbox {
    sender: Sender<(Pid, Message)>,
    pub bell: Arc<Bell>,
}

impl Mailbox {
    pub fn new() -> Result<(Self, Receiver<(Pid, Message)>)> {
        let (sender, receiver) = channel();
        Ok((Self { sender, bell: Arc::new(Bell::new()?) }, receiver))
    }

    pub fn post(&self, pid: Pid, message: Message) {
        // Nobody listens once the engine has given up on the process.
        let _ = self.sender.send((pid, message));
        self.bell.ring();
    }
}

/// The thread that works on one process: for one job, or for all of a pilot's.
#[derive(Default)]
pub(super) struct Worker {
    pub jobs: Option<Sender<Job>>,
    /// Dropping it ends the thread's waits.
    pub quitter: Option<Quitter>,
    /// For one job: its thread, once that has run.
    thread: Option<Arc<OnceLock<Option<OwnThread>>>>,
}

impl Worker {
    pub fn for_job(mailbox: &Mailbox, job: Job, mut member: Box<MemberJob>) -> Result<Self> {
        let (mailbox, (events, quitter)) = (mailbox.clone(), Events::on_request()?);
        let thread = Arc::new(OnceLock::new());
        let own = Arc::clone(&thread);
        spawn(move || {
            own.get_or_init(OwnThread::current);
            let outcome = unless_it_panics(|| member.run(job, &Arc::new(events)));
            mailbox.post(member.facts.pid, Message::Done(outcome, Product::Member(member)));
        })?;
        Ok(Self { jobs: None, quitter: Some(quitter), thread: Some(thread) })
    }

    /// Whether it is for one job, which has a CPU or waits for one.
    pub fn is_computing(&self) -> bool {
        let is_ready = |thread: &Option<OwnThread>| thread.as_ref().is_some_and(OwnThread::is_ready);
        self.thread.as_ref().is_some_and(|thread| thread.get().is_none_or(is_ready))
    }

    /// The first job is to attach. A family's member is restored for that, and a lone process must have no patches.
    pub fn for_pilot(mailbox: &Mailbox, scope: Scope, options: Options, mut member: Box<MemberJob>) -> Result<Self> {
        let (mailbox, (events, quitter), (sender, jobs)) = (mailbox.clone(), Events::on_request()?, channel());
        spawn(move || {
            let (pid, progress) = (member.facts.pid, mailbox.clone());
            let report = Box::new(move |news| progress.post(pid, Message::Progress(news)));
            let attached = unless_it_panics(|| {
                if scope == Scope::Family {
                    member.restore()?;
                }
                Pilot::attach(&mut member, scope, Arc::new(options), events.into(), report)
            });
            let (pilot, outcome) = match attached {
                Ok(pilot) => (Some(pilot), Ok(Outcome::Finished)),
                Err(error) => (None, Err(error)),
            };
            mailbox.post(pid, Message::Done(outcome, Product::Nothing));
            serve(pilot, &jobs, scope, |outcome, product| mailbox.post(pid, Message::Done(outcome, product)));
        })?;
        Ok(Self { jobs: Some(sender), quitter: Some(quitter), thread: None })
    }
}

fn serve(mut pilot: Option<Pilot>, jobs: &Receiver<Job>, scope: Scope, answer: impl Fn(Result<Outcome>, Product)) {
    let keep = loop {
        match (jobs.recv(), &mut pilot) {
            (Ok(Job::Release { keep }), _) => break keep,
            (Ok(job), Some(pilot)) => {
                let outcome = unless_it_panics(|| pilot.run(job));
                let has_counted = matches!(job, Job::Build(Source::Counting) | Job::Publish) && scope == Scope::Family;
                // Counts that have brought no new code are not worth giving every member its code again.
                let is_news = match &outcome {
                    Ok(outcome) => job == Job::Publish || matches!(outcome, Outcome::Built { is_new: true, .. }),
                    Err(error) => error.is_gone(),
                };
                let counts = pilot.profile().filter(|_| has_counted && is_news).cloned();
                let counts = counts.map(|profile| Box::new((profile, pilot.take_variant())));
                answer(outcome, counts.map_or(Product::Nothing, Product::Counts));
            }
            (Ok(_), None) => answer(Err(Error::Quit), Product::Nothing),
            (Err(_), _) => break false,
        }
    };
    let released = pilot.map(|pilot| unless_it_panics(|| Ok(pilot.release(keep))));
    reopt_process::return_free_memory();
    match released {
        Some(Ok((summary, outcome))) => answer(outcome.map(|()| Outcome::Finished), Product::Summary(summary.into())),
        Some(Err(error)) => answer(Err(error), Product::Nothing),
        None => answer(Ok(Outcome::Finished), Product::Nothing),
    }
}

pub(super) fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let failed = |error: std::io::Error| ProcessError::System { action: "starting a thread", source: error.into() };
    Ok(std::thread::Builder::new().name("worker".into()).spawn(work).map(drop).map_err(failed)?)
}

/// A bug in one job must not keep its process, or any other, from being restored.
fn unless_it_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(Error::Panicked))
}
