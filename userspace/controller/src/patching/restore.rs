//! Putting a process's code back, whether we patched it or an earlier run did.

use std::time::Instant;

use reopt_process::ProcessError;
use reopt_rewrite::{CodeMap, sites};

use super::cache::Role;
use super::journal::Record;
use super::patcher::Layer;
use super::recall::DISMISSAL;
use super::target::Target;
use super::text::Change;
use super::{hooks, leftovers, tripwires};
use crate::error::{Error, Result};

/// How often a thread is met in the hope that it is at a point from which it can be moved.
const MOVE_ATTEMPTS: usize = 16;

/// Undoes what earlier runs left, given their journal's records. Returns the number of patches that it removed.
pub(crate) fn undo(target: &mut Target, records: &[Record]) -> Result<usize> {
    target.erase_stubs()?;
    let found = leftovers::find(&target.process, &target.modules, &target.cache, records)?;
    let (hooks, others): (Vec<Change>, Vec<Change>) = found.into_iter().partition(|it| hooks::is_site(target, it.at));
    target.rewrite(&others, true)?;
    evacuate(target)?;
    target.rewrite(&hooks, true)?;
    finish(target);
    Ok(hooks.len() + others.len())
}

/// Removes this run's patches, and gets the threads out of the caches.
pub(crate) fn restore(target: &mut Target) -> Result<()> {
    target.live.clear();
    target.unpatch(&[Layer::Triggers, Layer::Progress, Layer::Gates, Layer::Entries])?;
    evacuate(target)?;
    target.unpatch(&Layer::HOOKS)?;
    finish(target);
    Ok(())
}

/// Tries `attempt` again for a while, since a debugger may hold the process just now.
pub(crate) fn patiently<T>(target: &mut Target, mut attempt: impl FnMut(&mut Target) -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt(target) {
            Ok(value) => return Ok(value),
            Err(_) if !target.process.is_alive() => return Err(ProcessError::Gone.into()),
            Err(_) if began.elapsed() < target.tuning.leave_patience => std::thread::sleep(target.tuning.sampling_poll),
            Err(error) => return Err(Error::NotRestored { pid: target.process.pid(), cause: error.into() }),
        }
    }
}

fn finish(target: &mut Target) {
    tripwires::finish(target);
    target.release_spares();
    target.swapper.latch.iter_mut().for_each(|latch| latch.word = None);
    target.journal.clear();
}

/// Stops using the instrumented and the optimized code.
pub(crate) fn withdraw(target: &mut Target) -> Result<()> {
    target.live.clear();
    target.unpatch(&[Layer::Gates, Layer::Entries])?;
    evacuate(target)
}

/// Makes every gate copy and instrumented function leave at its next check. No patch may lead to a gate any more.
pub(crate) fn dismiss_copies(target: &Target) -> Result<()> {
    for entry in target.cache.entries.iter().filter(|entry| entry.role == Role::Control) {
        for (word, value) in DISMISSAL {
            target.process.write(entry.code.start + word, &value.to_le_bytes())?;
        }
    }
    Ok(())
}

/// Once no patch leads into the caches: sends what is still running there back to the original.
fn evacuate(target: &mut Target) -> Result<()> {
    dismiss_copies(target)?;
    retire(target, &target.cache.optimized_entries())
}

/// For fragments into which no patch leads. Each call in them becomes a jump to the original call, so a frame leaves at its
/// next one. Return points stay as they are.
pub(crate) fn retire(target: &mut Target, live: &[usize]) -> Result<()> {
    if live.is_empty() {
        return Ok(());
    }
    let mut changes = target.cache.retirement(&target.process, live)?;
    // Code that the program has moved keeps its patches, which would lead straight back.
    let is_moved = |at: u64| target.modules.at(at).is_some_and(|module| module.is_remapped(at));
    changes.retain(|change| !sites::leads_to(change.at, change.to).is_some_and(is_moved));
    target.rewrite(&changes, true)?;
    target.cache.set_roles(&target.process, live, Role::Retired)?;
    move_out_of_retired(target)
}

/// Puts the calls back in fragments that this run has retired. The role changes first, so that whoever comes after our
/// death retires them again.
pub(crate) fn revive(target: &mut Target, entries: &[usize]) -> Result<()> {
    target.cache.set_roles(&target.process, entries, Role::Optimized)?;
    let changes: Vec<Change> = target.cache.known_retirement(entries).map(Change::reversed).collect();
    target.rewrite(&changes, false)
}

/// A loop without calls leaves retired code only if its thread is moved.
pub(crate) fn move_out_of_retired(target: &mut Target) -> Result<()> {
    let Target { process, remote, cache, .. } = target;
    let mut maps: Vec<CodeMap> = Vec::new();
    for tid in remote.catcher.running(process)? {
        for _ in 0..MOVE_ATTEMPTS {
            let stuck = remote.catcher.meet(process, tid, &mut |stopped| {
                let at = stopped.position().ip;
                match maps.iter().find_map(|map| map.origin(at)) {
                    Some((original, true)) => stopped.move_to(original).map(|()| None),
                    _ => Ok(cache
                        .entries
                        .iter()
                        .any(|it| it.role == Role::Retired && it.code.contains(&at))
                        .then_some(at)),
                }
            })?;
            let Some(Some(at)) = stuck else { break };
            if !maps.iter().any(|map| map.range.contains(&at)) {
                maps.extend(cache.map_at(process, at));
            }
        }
    }
    Ok(())
}
