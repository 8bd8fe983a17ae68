//! Making calls from the cache safe: unwinders must find its frames, and `dlopen` and `dlsym` must not see them.

use std::collections::BTreeMap;

use reopt_rewrite::runtime;

use super::arena::Region;
use super::code::STUB_BYTES;
use super::modules::Module;
use super::patcher::{self, Layer};
use super::target::Target;
use super::{tripwires, unwinders};
use crate::error::Result;

const CALLER_SENSITIVE: [&str; 4] = ["dlopen", "dlmopen", "dlsym", "dlvsym"];

/// The module's functions that look up their caller's library. Before glibc 2.34 they were in libdl, and in musl only
/// `dlsym` does.
fn caller_sensitive(module: &Module) -> impl Iterator<Item = (&'static str, u64)> {
    let is_glibc = matches!(module.image.soname.as_deref(), Some("libc.so.6" | "libdl.so.2"));
    let is_sensitive = move |name: &&str| is_glibc || (*name == "dlsym" && module.findings.is_c_library);
    CALLER_SENSITIVE.into_iter().filter(is_sensitive).filter_map(|name| Some((name, module.symbol(name)?)))
}

/// Whether a patch at `at` is one that must stay for as long as others lead into the cache.
pub(crate) fn is_site(target: &Target, at: u64) -> bool {
    let Some(module) = target.modules.at(at) else { return false };
    let start = module.function_at(at).map(|function| function.start);
    module.is_loader()
        || tripwires::is_site(module, at)
        || caller_sensitive(module)
            .any(|(_, function)| start.map_or(at.wrapping_sub(function) < STUB_BYTES, |start| start == function))
}

/// Where that cannot be done, calls stay in the original, and `call_free` says why.
pub(crate) fn install(target: &mut Target) -> Result<()> {
    tripwires::install(target)?;
    if target.call_free.is_none() {
        target.call_free = unwinders::hook(target)?;
    }
    if target.call_free.is_none() {
        target.call_free = hook_callers(target)?;
    }
    Ok(())
}

/// Returns why it could not be done.
fn hook_callers(target: &mut Target) -> Result<Option<String>> {
    let mut patches = BTreeMap::new();
    for (name, start) in target.modules.iter().flat_map(caller_sensitive).collect::<Vec<_>>() {
        let failure = || Ok(Some(format!("{name} cannot be told its real caller")));
        let (Some(arena), Ok(function)) = (target.arena_at(start)?, target.code().for_hook(start)) else {
            return failure();
        };
        let directory = target.cache.directory(&target.process)?;
        let room = target.cache.arenas[arena].room(Region::Counting);
        let Some((site, stub)) = runtime::caller_hook(room, directory, &function)? else { return failure() };
        let stub = target.add_hook(arena, &stub)?;
        patches.extend(patcher::door(&target.modules, site, stub));
    }
    target.patch(Layer::Hooks, patches, &[]).map(|()| None)
}
