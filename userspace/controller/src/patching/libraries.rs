//! Keeping up with the libraries that a process loads and unloads.

use std::ops::Range;

use super::target::Target;
use super::{hooks, obstacles, unwinders};
use crate::error::{Error, Result};

/// Fails with `ModuleChanged`, once, if what has changed outdates any copy for which `is_copied` answers, or the way in
/// which copies are made.
pub(crate) fn refresh(target: &mut Target, is_copied: impl Fn(&Range<u64>) -> bool) -> Result<()> {
    let gone = target.refresh_modules()?;
    target.check_runtime()?;
    let mut outdated = gone.iter().any(|(extent, _)| is_copied(extent));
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

/// For when no copy is in use.
pub(crate) fn catch_up(target: &mut Target) -> Result<()> {
    refresh(target, |_| false).or_else(|error| if matches!(error, Error::ModuleChanged) { Ok(()) } else { Err(error) })
}

/// Whether the loader has relocated every module.
pub(crate) fn are_relocated(target: &Target) -> Result<bool> {
    let mappings = target.process.mappings()?;
    Ok(target.modules.iter().all(|module| module.is_relocated(&mappings)))
}
