//! The target with its journal, and the account of how long we have held it.

use std::time::Duration;

use reopt_process::{Errno, PAGE, Paused, ProcessError, STUB_LEN, Syscall, Target};

use crate::journal::{Journal, Record};
use crate::modules::{Module, Modules};
use crate::{Error, Limits, Result};

const ATTEMPTS: u32 = 200;
const RETRY_AFTER: Duration = Duration::from_millis(10);

pub(crate) struct Tracee {
    pub target: Target,
    pub journal: Journal,
    pub limits: Limits,
    pub pauses: usize,
    pub longest_pause: Duration,
    pub total_pause: Duration,
}

impl Tracee {
    pub fn new(target: Target, journal: Journal, limits: Limits) -> Self {
        Self { target, journal, limits, pauses: 0, longest_pause: Duration::ZERO, total_pause: Duration::ZERO }
    }

    /// Work that can be split stops at this point in a pause. The rest of the limit is for letting go, and for noise.
    pub fn batch_time(&self) -> Duration {
        self.limits.pause / 4
    }

    /// Runs `work` with every thread stopped, trying again for a while if the target is busy. A process with too many
    /// threads to stop within the limit gets a little longer each time.
    pub fn pause<T: Send>(
        &mut self,
        mut work: impl FnMut(&mut Paused) -> reopt_process::Result<T> + Send,
    ) -> Result<T> {
        let mut attempt = 0;
        loop {
            let (result, held) = self.target.pause(self.limits.pause / 2 * (1 + attempt / 4), &mut work);
            self.pauses += 1;
            self.longest_pause = self.longest_pause.max(held);
            self.total_pause += held;
            attempt += 1;
            match result {
                Err(ProcessError::Busy(_)) if attempt < ATTEMPTS => std::thread::sleep(RETRY_AFTER.max(held * 4)),
                other => return Ok(other?),
            }
        }
    }

    /// Calls `step` on each item, in as many pauses as it takes. `check` runs first in each.
    pub fn in_batches<T: Sync>(
        &mut self,
        items: &[T],
        check: impl Fn(&Target) -> bool + Sync,
        mut step: impl FnMut(&Target, &T) -> reopt_process::Result<()> + Send,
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
                std::thread::sleep(batch_time * 2);
            }
        }
        Ok(())
    }

    /// Runs a system call in the target, from padding at the end of some module's code.
    pub fn syscall(&mut self, modules: &Modules, call: Syscall) -> Result<std::result::Result<u64, Errno>> {
        let no_room = || Error::CacheRefused("its code has no padding from which to make a system call".into());
        let at = modules.iter().filter(|module| module.permanent).find_map(padding).ok_or_else(no_room)?;
        self.journal.append(&Record::Stub { at, len: STUB_LEN })?;
        self.pause(|paused| paused.syscall(at, &call))
    }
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
