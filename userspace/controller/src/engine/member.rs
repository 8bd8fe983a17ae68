//! What the engine keeps for one process, and whom it tells of what becomes of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use reopt_policy::{BuildKey, Job, Mode, Outcome};
use reopt_process::{Facts, Process};

use super::brood::Brood;
use super::build::Build;
use super::events::{Event, EventKind, Host};
use super::heaps::Permit;
use super::jobs::{Custody, Findings};
use super::worker::Worker;
use crate::account::Load;
use crate::error::Error;
use crate::report::{Progress, Summary};

/// What has become of a process's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// It is about to be changed.
    Coming,
    /// It runs code of ours.
    Made,
    /// It has had such code since it was forked.
    Inherited,
    Undone {
        patches: usize,
    },
}

/// Keeps track of which processes may hold patches.
pub(crate) trait Ledger {
    fn note(&mut self, _member: &Member, _change: Change, _host: &mut dyn Host) {}
}

impl Ledger for () {}

pub(crate) struct Member {
    pub facts: Facts,
    pub process: Arc<Process>,
    pub build_id: String,
    pub build: BuildKey,
    /// Its rule includes or excludes some code.
    pub(super) is_partial: bool,
    pub mode: Mode,
    /// Why its last job failed, and the failure that made the policy give up on it.
    pub error: Option<Error>,
    pub refusal: Option<Error>,
    /// From its time as a pilot.
    pub summary: Option<Summary>,
    pub(super) worker: Option<Worker>,
    pub(super) job: Option<Job>,
    pub(super) custody: Option<Custody>,
    pub(super) permit: Option<Arc<Permit>>,
    pub(super) cpu_time: (Instant, Duration),
    /// Its part in its build's load, if it was quiet when last measured.
    pub(super) quiet_load: Option<Load>,
    pub(super) brood: Brood,
    pub(super) is_mere_parent: bool,
    /// The last failure that was reported.
    pub(super) reported: Option<String>,
    pub(super) is_counted: bool,
}

impl Member {
    pub(super) fn tell(&self, host: &mut dyn Host, what: EventKind) {
        let event = Event::new(self.facts.pid, &self.facts.name, &self.build_id, what);
        host.hear(Event { is_partial: self.is_partial, ..event });
    }

    /// Whether it has ended or runs another program, and has no job. Reading its memory would tell at once, but waits for
    /// a lock that the process may hold.
    pub fn is_gone(&self) -> bool {
        let is_other = || Facts::of(self.facts.pid).is_some_and(|now| now.has_program && !now.is_same(&self.facts));
        !self.is_busy() && (self.error.as_ref().is_some_and(Error::is_gone) || self.process.has_ended() || is_other())
    }

    pub fn is_busy(&self) -> bool {
        self.worker.is_some()
    }
}

/// Passes on what a member's job has done.
pub(super) fn report(
    member: &mut Member,
    build: &mut Build,
    done: (Job, Outcome),
    found: Findings,
    host: &mut dyn Host,
    ledger: &mut dyn Ledger,
) {
    match done {
        (Job::Install, _) | (Job::Adopt, Outcome::Adopted(true)) => {
            build.processes += usize::from(!std::mem::replace(&mut member.is_counted, true));
            member.reported = None;
            ledger.note(member, if done.0 == Job::Adopt { Change::Inherited } else { Change::Made }, host);
        }
        (Job::Restore, _) => ledger.note(member, Change::Undone { patches: found.patches_removed }, host),
        _ => build.share_in_cache = found.share_in_cache.map(|share| (share, Instant::now())).or(build.share_in_cache),
    }
    for note in found.notes.into_iter().filter(|note| build.notes.insert(note.clone())) {
        member.tell(host, EventKind::Progress(Progress::Note(note)));
    }
    if let (Job::Install, Some(Custody { installed, .. })) = (done.0, &member.custody) {
        let (functions, bytes, is_emitted) = (installed.functions, installed.bytes, found.is_emitted);
        member.tell(host, EventKind::Optimized { functions, bytes, is_emitted });
    }
    if found.patches_removed > 0 {
        member.tell(host, EventKind::Restored { patches: found.patches_removed });
    }
}
