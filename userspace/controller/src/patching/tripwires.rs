//! Hooks on the system calls with which the program makes its code writable, replaces it, or sets a signal handler.

use reopt_process::{PAGE, Syscall};
use reopt_rewrite::runtime::recall::state;
use reopt_rewrite::runtime::system_calls::{self, Call, Shared};
use reopt_rewrite::{CodeMap, Refusal, sites, unwinder};

use super::arena::Region;
use super::fault_handlers;
use super::modules::Module;
use super::patcher::{self, Layer, Patches};
use super::recall::{Image, Recall, State};
use super::target::Target;
use crate::error::{Error, Result};

/// The loader changes only the files that it is loading.
fn calls(module: &Module) -> impl Iterator<Item = &system_calls::SystemCall> {
    module.findings.system_calls.iter().filter(|_| !module.is_loader())
}

/// Whether a patch at `at` is one of these.
pub(crate) fn is_site(module: &Module, at: u64) -> bool {
    calls(module).filter_map(|call| call.taken.clone()).any(|taken| module.loaded(taken).contains(&at))
}

/// Whether a call that could be hooked, by this run or an earlier one, is not.
pub(crate) fn are_missing(target: &Target) -> bool {
    target.modules.iter().any(|module| {
        let mut doors = calls(module).filter_map(|call| Some(module.loaded(call.taken.clone()?).start));
        doors.any(|at| {
            target.process.read_vec(at, sites::PATCH_LEN + 1).ok() == patcher::instruction(&target.modules, at)
        })
    })
}

/// Hooks the calls that are not hooked yet. Nothing may be copied before this has been done once.
pub(crate) fn install(target: &mut Target) -> Result<()> {
    target.ensure_current()?;
    let Some(shared) = prepare(target)? else { return Ok(()) };
    let (mut patches, mut wanted): (Patches, _) = (target.patcher.layer(Layer::Tripwires), Vec::new());
    let known = patches.len();
    for module in target.modules.iter() {
        let is_new = |call: &&system_calls::SystemCall| {
            call.taken.clone().is_none_or(|taken| patches.range(module.loaded(taken)).next().is_none())
        };
        let new = calls(module).filter(is_new).filter(|_| !module.is_wired);
        wanted.extend(new.map(|call| (module.image.clone(), module.bias, call.clone())));
    }
    for (image, bias, call) in &wanted {
        let (Some(taken), Some(arena)) = (&call.taken, target.arena_at(call.at.loaded(*bias))?) else { continue };
        let hook = system_calls::hook(target.cache.arenas[arena].room(Region::Counting), shared, image, *bias, call)?;
        let hook = target.add_hook(arena, &hook)?;
        patches.extend(patcher::door(&target.modules, taken.start.loaded(*bias), hook));
    }
    if patches.len() > known {
        target.patch(Layer::Tripwires, patches, &[])?;
    }
    for (image, bias, call) in wanted.into_iter().filter(|(.., call)| matches!(call.call, Call::Protect(_))) {
        let (at, taken) = (call.at.loaded(bias), call.taken.map(|it| it.start.loaded(bias)..it.end.loaded(bias)));
        let is_hooked = taken.is_some_and(|taken| target.patcher.applied.range(taken).next().is_some());
        match target.modules.at_mut(at).filter(|_| !is_hooked) {
            Some(module) if unwinder::is_c_library(&image) => {
                let why = format!("the mprotect of {} cannot be watched for changes to its code", module.name());
                return Err(Error::Unsupported { pid: target.process.pid(), why });
            }
            Some(module) => module.refusal = module.refusal.or(Some(Refusal::Unwatched)),
            None => {}
        }
    }
    target.modules.iter_mut().for_each(|module| module.is_wired = true);
    target.update_recall(&Default::default())?;
    fault_handlers::wrap(target)
}

/// `None` if there is no room for any cache.
fn prepare(target: &mut Target) -> Result<Option<Shared>> {
    let has_calls = |module: &&Module| module.permanent && calls(module).next().is_some();
    let home = target.modules.iter().find(has_calls).or_else(|| target.modules.iter().find(|module| module.is_main));
    let Some(home) = home.map(|module| module.extent.start) else { return Ok(None) };
    let Some(arena) = target.arena_at(home)? else { return Ok(None) };
    let handlers = fault_handlers::prepare(target, arena)?;
    if target.recall.is_none() {
        let mut may_advise = true;
        if target.process.status().is_none_or(|status| status.seccomp.is_some_and(|mode| mode != 0)) {
            target.remote.each(&target.process, &[()], |detour, ()| {
                may_advise = detour.permits(&Syscall::discard(PAGE, PAGE)).is_ok();
                detour.permits(&Syscall::probe_page(PAGE)).map(|()| true)
            })?;
        }
        let recall =
            Recall::new(State(target.take(arena, Region::Data, state::LEN, target.hook_owner)?), arena, may_advise);
        (target.swapper.recall, target.recall) = (Some(recall.state), Some(recall));
        target.update_recall(&Default::default())?;
        target.modules.iter_mut().for_each(|module| module.is_wired = false);
    }
    Ok(target.recall.as_ref().map(|recall| Shared { state: recall.state.0, handlers, may_advise: recall.may_advise }))
}

/// Lets a recall stop this optimized code, in place of what it covered before. No thread may be led into it before.
/// `entries` are the patches that are there, and those that are to come.
pub(crate) fn cover(target: &mut Target, maps: &[&CodeMap], entries: [&Patches; 2]) -> Result<()> {
    let image = Image::new(&target.process, &mut target.remote, maps, &entries)?;
    cover_with(target, image)
}

/// The same with an image that is ready.
pub(crate) fn cover_with(target: &mut Target, new: Option<Image>) -> Result<()> {
    let Some(recall) = &mut target.recall else {
        target.swapper.discard(new.map(|image| image.spare));
        return Err(Error::ModuleChanged);
    };
    let old = std::mem::replace(&mut recall.image, new);
    let updated = target.update_recall(&Default::default());
    match (&updated, &mut target.recall) {
        (Err(_), Some(recall)) => target.swapper.discard(std::mem::replace(&mut recall.image, old).map(|it| it.spare)),
        _ => target.swapper.discard(old.map(|image| image.spare)),
    }
    updated
}

/// For when all other code that a recall would stop has been retired.
pub(crate) fn cover_only(target: &mut Target, maps: &[&CodeMap]) -> Result<()> {
    target.recall.iter_mut().flat_map(|recall| &mut recall.image).for_each(|image| image.narrow(maps));
    target.update_recall(&Default::default())
}

/// For when the hooks are out.
pub(crate) fn finish(target: &mut Target) {
    target.drop_recall();
    // A wrapper that has to stay does no harm.
    let _ = fault_handlers::unwrap(target);
}
