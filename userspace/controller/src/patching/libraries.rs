//! Keeping up with the libraries that a process loads and unloads.

use std::ops::Range;

use reopt_process::PAGE;

use super::modules::Module;
use super::target::Target;
use super::{cache_space, hooks, unwinders};
use crate::error::{Error, Result};

/// Fails with `ModuleChanged`, once, if what has changed outdates any copy for which `is_copied` answers, or the way in
/// which copies are made.
pub(crate) fn refresh(target: &mut Target, is_copied: impl Fn(&Range<u64>) -> bool) -> Result<()> {
    let was_stranded = cache_space::is_text_stranded(target);
    let gone = target.refresh_modules()?;
    target.check_runtime()?;
    let mut outdated = !was_stranded && cache_space::is_text_stranded(target);
    outdated |= gone.iter().any(|(extent, _)| is_copied(extent));
    if target.call_free.is_none() {
        target.call_free = unwinders::obstacle(&target.process, &target.modules);
        if target.call_free.is_none() && target.list_wrappers.is_some() {
            // A module that has changed has lost its patches, those on `dlsym` and its kin included.
            match gone.iter().any(|&(_, was_permanent)| was_permanent) {
                true => hooks::install(target)?,
                false => target.call_free = hooks::hook_unwinders(target)?,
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

/// Whether the loader has relocated every module. Until then, what looks like a constant may still change.
pub(crate) fn are_relocated(target: &Target) -> Result<bool> {
    let mappings = target.process.mappings()?;
    let is_done = |module: &Module| {
        let Some(relro) = module.image.relro.clone().map(|relro| module.loaded(relro)) else { return true };
        let last_page = (relro.end / PAGE * PAGE).wrapping_sub(PAGE);
        let is_sealed = mappings.iter().any(|mapping| mapping.range.contains(&last_page) && !mapping.writable);
        is_sealed || last_page < relro.start / PAGE * PAGE
    };
    Ok(target.modules.iter().all(is_done))
}
