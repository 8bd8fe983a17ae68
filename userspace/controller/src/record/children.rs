//! `record --children`: a recording of each program that a command and its descendants start, all added up.

use std::num::NonZeroU64;
use std::os::fd::AsFd;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use reopt_process::{Events, ExecFeed, Launched, Process, Wake};
use reopt_profile::Profile;

use crate::error::{Error, Result};

/// A process that has used less CPU time than this is not opened, and is looked at this often.
const LEAST_WORK: Duration = Duration::from_millis(10);
const LOOK_EVERY: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(200)];

/// Records one process until it has gone or the events say to quit. Returns its profile, and what cut that short.
pub(super) type One<'a> = &'a (dyn Fn(i32, Events) -> Result<(Profile, Option<Error>)> + Sync);

#[derive(Default)]
pub(super) struct Sum {
    pub profile: Option<Profile>,
    /// The first process that could not be restored.
    pub failure: Option<Error>,
    /// Why processes are missing, or were recorded in part. Each reason is there once.
    pub notes: Vec<String>,
    /// Whether the command has ended.
    pub is_over: bool,
}

/// Lets the command go, and returns once it has ended, `duration` is up or the events say to quit.
pub(super) fn record(launched: &mut Launched, duration: Option<Duration>, events: &Events, one: One) -> Result<Sum> {
    let (root, mut feed) = (Process::open(launched.pid())?, ExecFeed::follow(launched.pid())?);
    let (sum, began, mut pids) = (Mutex::new(Sum::default()), Instant::now(), vec![root.pid()]);
    launched.release();
    std::thread::scope(|scope| {
        let mut recorders = Vec::new();
        loop {
            for (pid, (events, quitter)) in pids.drain(..).filter_map(|pid| Some((pid, Events::on_request().ok()?))) {
                let sum = &sum;
                let thread = std::thread::Builder::new().spawn_scoped(scope, move || follow(pid, events, one, sum));
                recorders.extend(thread.ok().map(|thread| (thread, quitter)));
            }
            recorders.retain(|(thread, _)| !thread.is_finished());
            let left = duration.map_or(Duration::from_secs(1), |duration| duration.saturating_sub(began.elapsed()));
            let descriptors = [feed.descriptors(), vec![root.as_fd()]].concat();
            if left.is_zero() || events.wait_for_any(&descriptors, left) || root.has_ended() {
                break;
            }
            pids = feed.drain();
        }
    });
    let mut sum = sum.into_inner().unwrap_or_else(PoisonError::into_inner);
    sum.profile.iter_mut().for_each(|profile| profile.duration = Some(began.elapsed()));
    Ok(Sum { is_over: root.has_ended(), ..sum })
}

fn follow(pid: i32, events: Events, one: One, sum: &Mutex<Sum>) {
    let (Ok(process), began) = (Process::open(pid), Instant::now()) else { return };
    let before = process.cpu_time().unwrap_or_default();
    while !process.cpu_time().is_ok_and(|used| used >= before + LEAST_WORK) {
        let wait = (began.elapsed() / 8).clamp(LOOK_EVERY[0], LOOK_EVERY[1]);
        if events.wait(&process, &[], wait) != Wake::Continue || !process.is_alive() {
            return;
        }
    }
    let (name, outcome) = (process.name(), one(pid, events));
    let mut sum = sum.lock().unwrap_or_else(PoisonError::into_inner);
    let failure = outcome.map_or_else(Some, |(profile, failure)| {
        match &mut sum.profile {
            // All are of one kind, which is all that merging asks.
            Some(all) => _ = all.merge(&profile, NonZeroU64::MIN),
            none => *none = Some(profile),
        }
        failure
    });
    match failure.filter(|error| !error.is_gone() && !matches!(error, Error::Quit)) {
        Some(error @ Error::NotRestored { .. }) => _ = sum.failure.get_or_insert(error),
        Some(error) => {
            let note = error.to_string().replace(&format!("process {pid}"), &name.escape_debug().to_string());
            if !sum.notes.contains(&note) {
                sum.notes.push(note);
            }
        }
        None => {}
    }
}
