//! Making calls from the cache safe: unwinders must find its frames, and `dlopen` and `dlsym` must not see them.

use std::collections::BTreeMap;
use std::ops::Range;

use reopt_rewrite::runtime::{self, Routine};
use reopt_rewrite::{EmitError, sites};

use super::arena::Region;
use super::cache::{Installable, Placement};
use super::modules::Module;
use super::patcher::Layer;
use super::target::Target;
use super::unwinders::{self, FIND, Slot};
use crate::error::Result;

const CALLER_SENSITIVE: [&str; 4] = ["dlopen", "dlmopen", "dlsym", "dlvsym"];

/// The module's functions that look up their caller's library. Before glibc 2.34 they were in libdl.
fn caller_sensitive(module: &Module) -> impl Iterator<Item = (&'static str, u64)> {
    let is_glibc = matches!(module.image.soname.as_deref(), Some("libc.so.6" | "libdl.so.2"));
    CALLER_SENSITIVE.into_iter().filter(move |_| is_glibc).filter_map(|name| Some((name, module.symbol(name)?)))
}

/// Whether a patch at `at` is one that must stay for as long as others lead into the cache.
pub(crate) fn is_site(target: &Target, at: u64) -> bool {
    let Some(module) = target.modules.at(at) else { return false };
    let start = module.function_at(at).map(|function| function.start);
    module.is_loader() || caller_sensitive(module).any(|(_, function)| Some(function) == start)
}

/// Where that cannot be done, calls stay in the original, and `call_free` says why.
pub(crate) fn install(target: &mut Target) -> Result<()> {
    if target.call_free.is_none() {
        target.call_free = hook_unwinders(target)?;
    }
    if target.call_free.is_none() {
        target.call_free = hook_callers(target)?;
    }
    Ok(())
}

/// Returns why it could not be done.
fn hook_callers(target: &mut Target) -> Result<Option<String>> {
    let directory = target.cache.directory(&target.process)?;
    let mut patches = BTreeMap::new();
    for (name, start) in target.modules.iter().flat_map(caller_sensitive).collect::<Vec<_>>() {
        let failure = || Ok(Some(format!("{name} cannot be told its real caller")));
        let (Some(arena), Ok(function)) = (target.arena_at(start)?, target.code().function(start, &[])) else {
            return failure();
        };
        let room = target.cache.arenas[arena].room(Region::Counting);
        let Some((site, stub)) = runtime::caller_hook(room, directory, &function)? else { return failure() };
        let stub = add_routine(target, arena, |_| Ok(stub))?;
        patches.extend(sites::jump(site, stub).map(|jump| (site, jump)));
    }
    target.patch(Layer::Hooks, patches, &[]).map(|()| None)
}

/// Hooks the unwinders that are not hooked yet. Returns why it could not be done.
pub(crate) fn hook_unwinders(target: &mut Target) -> Result<Option<String>> {
    let Some((libc, find)) = unwinders::libc(&target.modules).map(|libc| (libc.extent.start, libc.symbol(FIND))) else {
        return Ok(Some("its libc has changed".into()));
    };
    let Some(arena) = target.arena_at(libc)? else { return Ok(Some("there is no room for a cache near libc".into())) };
    let directory = target.cache.directory(&target.process)?;
    if let Some((anchor, libc)) = find.zip(target.modules.at(libc))
        && let Some(pointer) = unwinders::find_object_pointer(&target.process, libc, anchor)
        && let previous = target.process.read_u64(pointer)?
        && !target.cache.contains(previous)
    {
        let hook = add_routine(target, arena, |room| runtime::find_object_hook(room, directory, previous, anchor))?;
        target.remote.store(&target.process, pointer, previous, hook)?;
    }
    let listers = target.modules.iter().filter(|module| unwinders::lists_objects(module));
    let slots = listers.filter_map(|module| unwinders::list_slots(&target.process, &target.modules, module));
    for Slot { at, value, function } in slots.flatten().collect::<Vec<_>>() {
        let wrapper = match target.list_wrappers.as_ref().and_then(|known| known.get(&function)) {
            Some(&wrapper) => wrapper,
            None => add_routine(target, arena, |room| runtime::list_objects_hook(room, directory, function))?,
        };
        target.list_wrappers.get_or_insert_default().insert(function, wrapper);
        target.remote.store(&target.process, at, value, wrapper)?;
    }
    target.list_wrappers.get_or_insert_default();
    Ok(None)
}

fn add_routine(
    target: &mut Target,
    arena: usize,
    emit: impl FnOnce(Range<u64>) -> std::result::Result<Routine, EmitError>,
) -> Result<u64> {
    let routine = emit(target.cache.arenas[arena].room(Region::Counting))?;
    Ok(target.cache.install(&target.process, Installable::Routine(&routine), Placement::Support(arena))?.code.start)
}
