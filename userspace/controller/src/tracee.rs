//! The target with its journal, and the account of how long we have held it.

use std::time::{Duration, Instant};

use reopt_process::{Errno, PAGE, Paused, ProcessError, STUB_LEN, Syscall, Process};

use crate::journal::Journal;
use crate::modules::{Module, Modules};
use crate::pace::Pace;
use crate::{Error, Limits, Result};

/// What stopping one thread may take.
const STOP_TIME: Duration = Duration::from_micros(30);
const STARVED_ATTEMPTS: u32 = 6;
const MOST_STARVED: u32 = 6 * STARVED_ATTEMPTS;
const RETRY_FOR: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(10);

pub(crate) struct Tracee {
    pub target: Process,
    pub journal: Journal,
    pub limits: Limits,
    pub pace: Pace,
    pub pauses: usize,
    pub longest_pause: Duration,
    pub total_pause: Duration,
    /// By how many the pauses that timed out for want of a CPU lately outnumber those that worked.
    starved: u32,
}

impl Tracee {
    pub fn new(target: Process, journal: Journal, limits: Limits) -> Self {
        let (pauses, longest_pause, total_pause, starved) = Default::default();
        Self { target, journal, limits, pace: Pace::chosen(), pauses, longest_pause, total_pause, starved }
    }

    /// Work that can be split stops at this point in a pause. The rest of the limit is for letting go, and for noise.
    pub fn batch_time(&self) -> Duration {
        self.limits.pause / 4
    }

    /// How long the target runs between the pauses of one job.
    pub fn rest(&self) -> Duration {
        self.pace.time(self.limits.pause.min(Limits::default().pause) / 2)
    }

    /// Runs `work` with every thread stopped, trying again for a while if the target is busy.
    pub fn pause<T: Send>(
        &mut self,
        mut work: impl FnMut(&mut Paused) -> reopt_process::Result<T> + Send,
    ) -> Result<T> {
        let give_up = Instant::now() + RETRY_FOR;
        loop {
            let patience = patience(self.limits.pause, self.target.threads()?.len(), self.starved);
            let (result, held) = self.target.pause(patience, &mut work);
            self.pauses += 1;
            self.longest_pause = self.longest_pause.max(held);
            self.total_pause += held;
            if !matches!(result, Err(ProcessError::Busy(_))) {
                self.starved = self.starved.saturating_sub(1);
                return Ok(result?);
            }
            if held >= patience && !self.target.has_unstoppable_thread() {
                self.starved = MOST_STARVED.min(self.starved + 1);
            }
            std::thread::sleep(RETRY_AFTER.max(held * 4));
            // Holding the other threads again would achieve nothing.
            while self.target.has_unstoppable_thread() && Instant::now() < give_up {
                std::thread::sleep(RETRY_AFTER);
            }
            if Instant::now() >= give_up {
                return Ok(result?);
            }
        }
    }

    /// Calls `step` on each item, in as many pauses as it takes. `check` runs first in each.
    pub fn in_batches<T: Sync>(
        &mut self,
        items: &[T],
        check: impl Fn(&Process) -> bool + Sync,
        mut step: impl FnMut(&Process, &T) -> reopt_process::Result<()> + Send,
    ) -> Result<()> {
        let (mut rest, batch_time) = (items, self.batch_time());
        while !rest.is_empty() {
            let valid = self.pause(|paused| {
                // Where stopping alone uses up the time, each pause must still get something done.
                let until = batch_time.max(paused.elapsed() * 3 / 2);
                let valid = check(paused.target());
                while valid && let [item, later @ ..] = rest {
                    step(paused.target(), item)?;
                    rest = later;
                    if paused.elapsed() > until {
                        break;
                    }
                }
                Ok(valid)
            })?;
            if !valid {
                return Err(Error::ModuleChanged);
            }
            if !rest.is_empty() {
                std::thread::sleep(self.rest());
            }
        }
        Ok(())
    }

    /// Runs a system call in the target, from padding at the end of some module's code.
    pub fn syscall(&mut self, modules: &Modules, call: Syscall) -> Result<std::result::Result<u64, Errno>> {
        let at = self.stub_site(modules)?;
        self.pause(|paused| paused.syscall(at, &call))
    }

    /// Where `Paused::syscall` may put its stub.
    pub fn stub_site(&mut self, modules: &Modules) -> Result<u64> {
        let no_room = || Error::CacheRefused("its code has no padding from which to make a system call".into());
        let at = modules.iter().filter(|module| module.permanent).find_map(padding).ok_or_else(no_room)?;
        self.journal.record_stub(at, STUB_LEN).map(|()| at)
    }
}

/// How long to wait for all threads to stop. It passes the limit only if there are too many to stop within it, or if
/// they have been `starved` of the CPU that they need in order to stop in many attempts.
fn patience(limit: Duration, threads: usize, starved: u32) -> Duration {
    let usual = (limit / 2).max(STOP_TIME * threads as u32);
    usual * (1 << (starved / STARVED_ATTEMPTS))
}

/// Executable bytes that the module does not use: between the end of its code and the end of that page.
pub(crate) fn padding(module: &Module) -> Option<u64> {
    let segments = || module.image.segments.iter().map(|s| (s, s.start.loaded(module.bias)));
    segments().filter(|(segment, _)| segment.executable && !segment.writable).find_map(|(segment, start)| {
        let end = start.checked_add(segment.memory_size)?;
        let at = end.checked_next_multiple_of(PAGE)?.checked_sub(STUB_LEN as u64)?;
        let shared = segments().any(|(_, other)| (end..at + STUB_LEN as u64).contains(&other));
        (at >= end && !shared && module.has_code_at(at)).then_some(at)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patience_passes_the_limit_only_for_a_crowd_or_after_long_starvation() {
        let limit = Limits::default().pause;
        assert_eq!(patience(limit, 64, STARVED_ATTEMPTS - 1), limit / 2);
        assert_eq!(patience(limit, 500, 0), Duration::from_millis(15));
        assert_eq!(patience(limit, 1, MOST_STARVED), limit * 32);
    }
}
