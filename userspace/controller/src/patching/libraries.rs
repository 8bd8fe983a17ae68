//! Keeping up with the libraries that a process loads and unloads.

use std::ops::Range;
use std::time::Instant;

use super::target::Target;
use super::{hooks, obstacles, restore, tripwires, unwinders};
use crate::error::{Error, Result};

/// Fails with `ModuleChanged`, once, if what has changed outdates any copy for which `is_copied` answers, or the way in
/// which copies are made.
pub(crate) fn refresh(target: &mut Target, is_copied: impl Fn(&Range<u64>) -> bool) -> Result<()> {
    let is_spoiled = target.ensure_current().is_err();
    let gone = target.refresh_modules()?;
    if is_spoiled {
        restore::withdraw(target)?;
    }
    target.check_runtime()?;
    let mut outdated = is_spoiled || gone.iter().any(|(extent, _)| is_copied(extent));
    if target.fault_handlers.is_some() {
        tripwires::install(target)?;
    }
    if target.call_free.is_none() {
        target.call_free = obstacles::to_calls(&target.process, &target.modules);
        if target.call_free.is_none() && target.wrappers.is_some() {
            // A module that has changed has lost its patches, those on `dlsym` and its kin included.
            match gone.iter().any(|&(_, was_permanent)| was_permanent) {
                true => hooks::install(target)?,
                false => target.call_free = unwinders::hook(target)?,
            }
        }
        outdated |= target.call_free.is_some();
    }
    if outdated { Err(Error::ModuleChanged) } else { Ok(()) }
}

/// Withdraws all copies and fails with `ModuleChanged`, once, if the process has recalled them or if another tool has
/// changed what they were made from.
pub(crate) fn watch(target: &mut Target) -> Result<()> {
    let is_due = target.compared.is_some_and(|at| at.elapsed() >= target.tuning.probe_check);
    if is_due && target.patcher.uses_copies() {
        target.compared = Some(Instant::now());
        target.heed_recall();
        let changed = target.originals.changed(&target.process, &target.patcher.applied, &mut target.sound);
        changed.and_then(|at| target.modules.at_mut(at)).into_iter().for_each(|module| module.is_outdated = true);
    }
    target.ensure_current().or_else(|_| refresh(target, |_| true))
}

/// For when no copy is in use.
pub(crate) fn catch_up(target: &mut Target) -> Result<()> {
    refresh(target, |_| false).or_else(|error| if matches!(error, Error::ModuleChanged) { Ok(()) } else { Err(error) })
}

/// Whether the loader has relocated every module.
pub(crate) fn are_relocated(target: &Target) -> Result<bool> {
    let mappings = target.process.mappings()?;
    Ok(target.modules.iter().all(|module| module.is_relocated(&mappings)))
}
