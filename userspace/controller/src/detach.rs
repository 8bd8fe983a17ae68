//! `reopt detach`, and the guardian that does the same for a controller that was killed.

use std::os::fd::AsFd;

use reopt_policy::Tuning;
use reopt_process::{Events, Process};

use crate::error::Result;
use crate::inspect::perf_map::PerfMap;
use crate::inspect::status;
use crate::options::Limits;
use crate::patching::journal::{Claim, Record};
use crate::patching::target::Target;
use crate::patching::{guardian, restore};
use crate::record::published::Published;

/// Undoes what `--keep` or a killed controller left. Returns the number of patches that it removed.
pub fn detach(pid: i32) -> Result<usize> {
    let (mut target, records) = Target::open(pid, Limits::default(), Tuning::default())?;
    undo(&mut target, &records)
}

pub(crate) fn undo(target: &mut Target, records: &[Record]) -> Result<usize> {
    let patches = restore::undo(target, records)?;
    Published::remove(target.process.pid());
    status::remove(target.process.pid());
    drop(PerfMap::of(&target.process));
    Ok(patches)
}

/// The guardian's whole life. `controller` is the process that has started it.
pub fn guard(controller: i32) -> Result<()> {
    let events = Events::catch_signals()?;
    reopt_process::become_independent(c"guardian");
    let (tuning, controller) = (Tuning::default(), Process::open(controller));
    let claims: Vec<_> = guardian::listen().into_iter().map(|(pid, start)| (pid, start, Claim::take(pid))).collect();
    // Its locks and its tracees are free only once it has gone altogether.
    if let Ok(controller) = controller
        && !claims.is_empty()
    {
        while events.wait_for(Some(controller.as_fd()), tuning.leave_patience) && !controller.has_ended() {
            std::thread::sleep(tuning.burst_time);
        }
    }
    std::thread::scope(|scope| {
        for (pid, start_ticks, claim) in claims {
            scope.spawn(move || {
                let _held = claim;
                let (mut target, records) = Target::open(pid, Limits::default(), tuning)?;
                match target.process.start_ticks() == start_ticks {
                    true => restore::patiently(&mut target, |target| undo(target, &records)),
                    false => Ok(0),
                }
            });
        }
    });
    Ok(())
}
