//! The engine's state, and the step that passes events to the policy and its actions to the workers.

mod loads;
mod overview;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant, SystemTime};

use reopt_policy::{
    self as policy, Action, BuildKey, Job, Mode, Notice, Outcome, Pid, Policy, Scope, Service, Source, Standing,
};
use reopt_process::{Facts, Lineage, Process};
use reopt_profile::Profile;
use reopt_rewrite::optimize::Pass;

use super::build::{self, Build};
use super::events::{EventKind, Host};
use super::heaps::{Heaps, Permit};
use super::jobs::{Custody, Findings, MemberJob};
use super::member::{Change, Ledger, Member, report};
use super::rota::Rota;
use super::sentry::Sentry;
use super::shared::Post;
use super::worker::{Mailbox, Message, Product, Worker};
use crate::error::{Error, Result};
use crate::optimizing::installed::Installed;
use crate::options::{Options, Terms};
use crate::patching::selection::Selection;
use crate::report::Progress;

/// Waits for up to some time, or until a descriptor is readable. Returns whether it is time to leave.
pub type Wait<'a> = &'a mut dyn FnMut(BorrowedFd, Duration) -> bool;

/// How long a build's profile stays in memory after its last member, if a store has it too.
const BUILD_LIFE: Duration = Duration::from_secs(300);

pub(crate) struct Engine {
    policy: Policy,
    scope: Scope,
    options: Arc<Options>,
    pub members: BTreeMap<Pid, Member>,
    builds: BTreeMap<BuildKey, Build>,
    mailbox: Mailbox,
    sentry: Sentry,
    heaps: Heaps,
    messages: Receiver<(Pid, Message)>,
    began: Instant,
    longest_pause: Duration,
    rollbacks: usize,
    /// How often the loads have been measured.
    load_periods: usize,
    /// A job has ended, or a member has gone.
    has_news: bool,
    /// At the last tick no job was running, and the policy has heard nothing since.
    is_at_rest: bool,
}

fn settings(scope: Scope, options: &Options, max_processes: usize) -> policy::Settings {
    let keeps_at_once = options.keep && options.duration.is_none();
    policy::Settings { scope, has_given_profile: options.profile.is_some(), keeps_at_once, max_processes }
}

impl Engine {
    /// Signals must be blocked already, since it starts threads.
    pub fn new(scope: Scope, options: &Options, max_processes: usize) -> Result<Self> {
        let (policy, (mailbox, messages)) =
            (Policy::new(options.tuning, settings(scope, options, max_processes)), Mailbox::new()?);
        let (options, began, (members, builds, longest_pause, rollbacks)) =
            (Arc::new(options.clone()), Instant::now(), Default::default());
        let sentry = Sentry::start(mailbox.clone(), options.tuning.probe_check)?;
        let heaps = Heaps::start(mailbox.clone(), options.tuning)?;
        Ok(Self {
            policy,
            scope,
            options,
            members,
            builds,
            mailbox,
            sentry,
            heaps,
            messages,
            began,
            longest_pause,
            rollbacks,
            load_periods: 0,
            has_news: false,
            is_at_rest: false,
        })
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Whether a job has ended or a member has gone since the last call.
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    /// For the events that start no job.
    pub fn inform(&mut self, event: policy::Event) {
        self.is_at_rest = false;
        self.policy.step(self.began.elapsed(), event);
    }

    pub fn configure(&mut self, options: &Options, max_processes: usize, host: &dyn Host) {
        self.options = Arc::new(options.clone());
        self.inform(policy::Event::Configured(settings(self.scope, options, max_processes)));
        self.builds.values_mut().for_each(|build| build.configure(options));
        let blocks = self.builds.iter().map(|(key, build)| (key.clone(), host.is_blocked(&build.id)));
        for (build, is_blocked) in blocks.collect::<Vec<_>>() {
            self.inform(policy::Event::Blocked { build, is_blocked });
        }
    }

    /// On whatever terms it is optimized.
    pub fn block(&mut self, build_id: &str) {
        let keys = self.builds.iter().filter(|(_, build)| build.id == build_id).map(|(key, _)| key.clone());
        for build in keys.collect::<Vec<_>>() {
            self.inform(policy::Event::Blocked { build, is_blocked: true });
        }
    }

    pub fn has_build_id(&self, id: &str) -> bool {
        self.builds.values().any(|build| build.id == id)
    }

    pub fn has_build(&self, key: &str) -> bool {
        self.builds.contains_key(key)
    }

    pub fn add_build(
        &mut self,
        (id, terms): (&str, &Terms),
        name: String,
        profile: Option<Arc<Profile>>,
        is_blocked: bool,
    ) {
        let key = BuildKey::from(build::key(id, terms));
        self.inform(policy::Event::BuildFound { build: key.clone(), has_profile: profile.is_some() });
        self.inform(policy::Event::Blocked { build: key.clone(), is_blocked });
        let mut build = Build::new(name, profile, &terms.apply(&self.options));
        (build.id, build.terms) = (id.into(), terms.clone());
        build.code.iter().for_each(|code| code.mark_stored());
        self.builds.insert(key, build);
    }

    /// Lets the members that have this code from the store keep it.
    pub fn take_in(&self, key: &str, installed: Arc<Installed>) {
        self.builds.get(key).and_then(|build| build.code.as_ref()).inspect(|code| code.take_in(installed));
    }

    /// For before a process is added. If all that were measured have ended, its build is measured anew.
    pub fn note_restart(&mut self, key: &str, lineage: Lineage) {
        let Some(build) = self.builds.get_mut(key).filter(|it| it.vacated_by.is_some_and(|last| last != lineage))
        else {
            return;
        };
        build.forget_speedup();
        build.share_in_cache = None;
        self.inform(policy::Event::Restarted { build: key.into() });
    }

    pub fn add(&mut self, facts: Facts, process: Process, build: &str, mode: Mode) -> Result<()> {
        let (pid, cpu_time, process) = (facts.pid, (Instant::now(), process.cpu_time()?), Arc::new(process));
        let build = Arc::clone(self.builds.get_key_value(build).ok_or(Error::Quit)?.0);
        let known = self.builds.get_mut(&build).ok_or(Error::Quit)?;
        known.vacated_by = None;
        let (build_id, is_partial) = (known.id.clone(), known.terms.selection != Selection::default());
        self.inform(policy::Event::Found { pid, build: build.clone(), mode, age: facts.age() });
        let (error, refusal, summary, worker, job, custody, permit, brood, is_mere_parent, reported, is_counted) =
            Default::default();
        let member = Member {
            facts,
            process,
            build_id,
            build,
            is_partial,
            mode,
            error,
            refusal,
            summary,
            worker,
            job,
            custody,
            permit,
            cpu_time,
            quiet_load: None,
            brood,
            is_mere_parent,
            reported,
            is_counted,
        };
        self.members.insert(pid, member);
        Ok(())
    }

    /// Forgets a member that is not busy, and that has ended or holds nothing of ours.
    pub fn remove(&mut self, pid: Pid) -> Option<Member> {
        self.inform(policy::Event::Gone { pid });
        let mut member = self.members.remove(&pid)?;
        self.has_news = true;
        member.custody.take().into_iter().for_each(Custody::discard);
        if self.members.values().all(|other| other.build != member.build) {
            self.builds.entry(member.build.clone()).and_modify(|build| build.vacated_by = Some(member.facts.lineage));
        }
        Some(member)
    }

    /// Frees what no member is likely to need, and if it `forgets` the builds that have long had no member.
    pub fn tidy(&mut self, forgets: bool) {
        let (mut has_freed, mut unused) = (false, Vec::new());
        for (id, build) in &mut self.builds {
            let members = || self.members.values().filter(|member| member.build == *id);
            if members().next().is_some() {
                build.last_member = Instant::now();
            }
            let is_present = |lineage| members().any(|member| member.facts.lineage == lineage);
            has_freed |= build.code.as_ref().is_some_and(|code| code.tidy(is_present));
            unused.extend((forgets && build.last_member.elapsed() > BUILD_LIFE).then(|| id.clone()));
        }
        unused.into_iter().for_each(|build| self.inform(policy::Event::BuildUnused { build }));
        self.builds.retain(|id, _| self.policy.has_build(id));
        if has_freed {
            reopt_process::return_free_memory();
        }
    }

    /// Takes in what the workers have to say, and starts the jobs that are due. It never waits.
    pub fn step(&mut self, host: &mut dyn Host, ledger: &mut dyn Ledger) {
        self.mailbox.bell.silence();
        let messages: Vec<_> = self.messages.try_iter().collect();
        // Among many members a tick is dear, and it can wait until their loads are next measured.
        if self.is_at_rest && messages.is_empty() && Rota::new(0, self.members.len()).leaves_some_out() {
            return;
        }
        for (&pid, _) in self.members.iter().filter(|(_, it)| it.worker.as_ref().is_some_and(Worker::is_computing)) {
            self.policy.step(self.began.elapsed(), policy::Event::Computing { pid });
        }
        for (pid, message) in messages {
            match message {
                Message::Progress(progress) => {
                    self.members.get(&pid).inspect(|member| member.tell(host, EventKind::Progress(progress)));
                }
                Message::CodeChanged => self.inform(policy::Event::LibrariesChanged { pid }),
                Message::Done(outcome, product) => {
                    let done = self.finish(pid, outcome, product, host, ledger);
                    self.decide(done, host, ledger);
                }
            }
        }
        self.decide(policy::Event::Tick, host, ledger);
        self.is_at_rest = !self.policy.is_leaving();
        for (&pid, member) in &mut self.members {
            self.is_at_rest &= member.job.is_none();
            let is_barred = || matches!(self.policy.standing(pid), Some(Standing::Blocked | Standing::Refused));
            member.permit.take_if(|_| member.mode != Mode::Optimize || self.policy.is_leaving() || is_barred());
        }
    }

    /// Waits for a worker to have something to say.
    pub fn wait(&self, time: Duration) {
        self.mailbox.bell.wait(time);
    }

    fn decide(&mut self, event: policy::Event, host: &mut dyn Host, ledger: &mut dyn Ledger) {
        let mut actions: VecDeque<Action> = self.policy.step(self.began.elapsed(), event).into();
        while let Some(action) = actions.pop_front() {
            match action {
                Action::Start(pid, job) => {
                    if let Err(error) = self.start(pid, job, host, ledger) {
                        self.mailbox.post(pid, Message::Done(Err(error), Product::Nothing));
                    }
                }
                Action::Cancel(pid) => {
                    let worker = self.members.get_mut(&pid).and_then(|member| member.worker.as_mut());
                    worker.into_iter().for_each(|worker| worker.quitter = None);
                }
                Action::Announce(pid, notice) => self.announce(pid, notice, host),
                Action::DropProfile { build } => {
                    self.builds.entry(build).and_modify(|build| build.set_profile(self.options.profile.clone()));
                }
            }
        }
    }

    fn start(&mut self, pid: Pid, job: Job, host: &mut dyn Host, ledger: &mut dyn Ledger) -> Result<()> {
        let member = self.members.get_mut(&pid).ok_or(Error::Quit)?;
        let build = self.builds.get_mut(&member.build).ok_or(Error::Quit)?;
        // A lone process needs it only once.
        let code = if self.scope == Scope::Process { build.code.take() } else { build.code.clone() };
        if let Job::Attach(_) = job {
            build.begin_pilot();
        }
        match job {
            Job::Attach(_) | Job::Install => ledger.note(member, Change::Coming, host),
            Job::Count { .. } | Job::Build(_) => ledger.note(member, Change::Made, host),
            _ => {}
        }
        member.job = Some(job);
        // Until it answers, even if it cannot be started.
        let worker = member.worker.get_or_insert_default();
        if let Some(jobs) = &worker.jobs {
            return jobs.send(job).map_err(|_| Error::Panicked);
        }
        let task = Box::new(MemberJob {
            facts: member.facts.clone(),
            process: Arc::clone(&member.process),
            works_in_forks: member.brood.is_at_work(),
            is_mere_parent: member.is_mere_parent,
            build_id: member.build_id.clone(),
            code: code.filter(|_| member.mode == Mode::Optimize),
            account: build.account.clone(),
            speedup: build.speedup,
            options: Arc::clone(&build.options),
            custody: member.custody.take(),
            found: Findings::default(),
        });
        *worker = match (job, self.scope) {
            (Job::Attach(_), Scope::Process) => {
                Worker::for_pilot(&self.mailbox, self.scope, (*build.options).clone(), task)
            }
            (Job::Attach(source), Scope::Family) => {
                let profile = build.profile().filter(|_| source == Source::Profile);
                Worker::for_pilot(
                    &self.mailbox,
                    self.scope,
                    Options { profile, wait: true, ..(*build.options).clone() },
                    task,
                )
            }
            _ => Worker::for_job(&self.mailbox, job, task),
        }?;
        Ok(())
    }

    /// Takes in what a job has brought. Returns the event for the policy.
    fn finish(
        &mut self,
        pid: Pid,
        mut outcome: Result<Outcome>,
        product: Product,
        host: &mut dyn Host,
        ledger: &mut dyn Ledger,
    ) -> policy::Event {
        let Some(member) = self.members.get_mut(&pid) else { return policy::Event::Tick };
        self.has_news |= member.job != Some(Job::Inspect) || outcome.is_err();
        let (Some(job), Some(build)) = (member.job.take(), self.builds.get_mut(&member.build)) else {
            return policy::Event::Tick;
        };
        member.worker.take_if(|worker| worker.jobs.is_none() || matches!(job, Job::Release { .. }));
        match product {
            Product::Nothing => {}
            Product::Counts(counts) => {
                if let Some(profile) = build.learn(counts.0, counts.1) {
                    member.tell(host, EventKind::Profiled(profile));
                    // The counts are good even if the process has ended since.
                    let has_code = matches!(outcome, Ok(Outcome::Built { has_code: true, .. }));
                    let is_partial = matches!(outcome, Ok(Outcome::Built { is_partial: true, .. }));
                    outcome = Ok(Outcome::Built { has_code, is_new: true, learned: true, is_partial });
                }
            }
            Product::Summary(summary) => {
                self.longest_pause = self.longest_pause.max(summary.longest_pause);
                let patches = summary.patches;
                member.summary = Some(*summary).filter(|_| self.scope == Scope::Process);
                if outcome.is_ok() {
                    ledger.note(member, Change::Undone { patches }, host);
                }
            }
            Product::Member(task) => {
                self.longest_pause = self.longest_pause.max(task.found.stops.longest);
                member.custody = task.custody;
                if let Some(Custody { post: post @ None, installed, .. }) = &mut member.custody {
                    let (process, installed) = (Arc::clone(&member.process), Arc::clone(installed));
                    self.sentry.watch(&member.build, post.insert(Arc::new(Post { process, installed })));
                }
                if let Ok(Outcome::Inspected(Some(Service::Poor))) = outcome {
                    build.forget_speedup();
                    member
                        .custody
                        .iter_mut()
                        .flat_map(|it| &mut it.status)
                        .for_each(|it| it.update(|it| it.set_speedup(None)));
                }
                if let Ok(outcome) = outcome {
                    report(member, build, (job, outcome), task.found, host, ledger);
                }
            }
        }
        // By now the process has passed every test of whether it may be changed.
        let has_code =
            matches!((job, &outcome), (Job::Build(_) | Job::Install, Ok(_)) | (_, Ok(Outcome::Adopted(true))));
        if has_code && member.permit.is_none() && !self.options.disabled_passes.contains(&Pass::HugeData) {
            let (process, account) = (Arc::clone(&member.process), build.account.clone());
            member.permit =
                Some(self.heaps.admit(Permit { process, account, longest_pause: build.options.limits.pause }));
        }
        if outcome.is_err() && !member.process.is_alive() {
            outcome = Err(reopt_process::ProcessError::Gone.into());
        }
        let result = outcome.as_ref().copied().map_err(|error| match error {
            // A service waits for a full disk to be cleared, and a command ends.
            Error::State { .. } if self.scope == Scope::Process => policy::Failure::Lasting,
            other => other.failure(),
        });
        member.error = outcome.err();
        policy::Event::Done { pid, result }
    }

    fn announce(&mut self, pid: Pid, notice: Notice, host: &mut dyn Host) {
        let Some(member) = self.members.get_mut(&pid) else { return };
        let error = member.error.as_ref().map(Error::to_string).unwrap_or_default();
        let progress = match notice {
            Notice::NewPhase => Progress::NewPhase,
            Notice::Measured(speedup) => Progress::Measured(speedup),
            Notice::Unmeasured => Progress::Unmeasured,
            Notice::RolledBack { speedup, retry_after } => Progress::RolledBack { speedup, retry_after },
            Notice::Crowded => Progress::Note(
                "only processes that are forked from now on get the code: so many that are running would each need a \
                 copy of it, and no trial has shown that to pay"
                    .to_owned(),
            ),
            Notice::Restarting => Progress::Note(format!("{error}; starting again")),
            Notice::Capped => Progress::Note(format!("{error}; keeping what is installed, and optimizing no more")),
            // A lone process's failure is the command's own.
            Notice::Failed | Notice::Refused if self.scope == Scope::Process => {
                if !self.policy.is_leaving() {
                    member.refusal = member.error.take();
                }
                return;
            }
            Notice::Failed | Notice::Refused => {
                if member.reported.replace(error.clone()).as_ref() != Some(&error) && !self.policy.is_leaving() {
                    member.tell(
                        host,
                        if notice == Notice::Failed { EventKind::Failed(error) } else { EventKind::Refused(error) },
                    );
                }
                return;
            }
        };
        member.tell(host, EventKind::Progress(progress));
        if let Notice::Measured(speedup) | Notice::RolledBack { speedup, .. } = notice {
            // Code that only falls short of its rule's `min_speedup` is no cause for alarm.
            self.rollbacks += usize::from(matches!(notice, Notice::RolledBack { .. }) && speedup.estimate < 1.0);
            let (key, speedup) = (member.build.clone(), Some((speedup, SystemTime::now())));
            let siblings = self.members.values_mut().filter(|member| member.build == key);
            for publisher in siblings.filter_map(|member| member.custody.as_mut()?.status.as_mut()) {
                publisher.update(|status| status.set_speedup(speedup));
            }
            self.builds.entry(key).and_modify(|build| build.speedup = speedup);
        }
    }

    /// Makes the members' statuses and perf maps outlive us.
    pub fn mark_kept(&mut self) {
        self.members.values_mut().filter_map(|member| member.custody.as_mut()).for_each(Custody::keep);
    }

    /// The latest profile that the pilots have brought for each build.
    pub fn counted(&self) -> impl Iterator<Item = &Profile> {
        self.builds.values().filter_map(|build| build.counted.as_deref())
    }
}

/// Readable when a step has something to do.
impl AsFd for Engine {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.mailbox.bell.as_fd()
    }
}
