//! Letting the target's unwinders find the cache's frames.
//!
//! Recent ones ask glibc's `_dl_find_object`, which jumps through a pointer that we replace. The others list the loaded
//! objects, so their own slots for `dl_iterate_phdr` are pointed at a wrapper. Neither changes any code, and both stay
//! for as long as a frame could be in the cache: for good.

use std::ops::Range;

use reopt_process::Process;
use reopt_rewrite::{EmitError, Fragment, runtime};

use crate::Result;
use crate::arena::Region;
use crate::modules::{self, Module, Modules};
use crate::subject::Subject;

const FIND: &str = "_dl_find_object";
const LIST: &str = "dl_iterate_phdr";

fn named<'a>(modules: &'a Modules, soname: &'a str) -> impl Iterator<Item = &'a Module> {
    modules.iter().filter(move |module| module.image.soname.as_deref() == Some(soname))
}

fn libc(modules: &Modules) -> Option<&Module> {
    modules.iter().find(|module| module.permanent && module.image.soname.as_deref() == Some("libc.so.6"))
}

/// Why some unwinder could not be made to find the cache.
pub(crate) fn obstacle(target: &Process, modules: &Modules) -> Option<String> {
    let Some(libc) = libc(modules) else {
        return Some("it does not use one shared glibc, through which unwinders would find the cache".into());
    };
    match libc.symbol(FIND) {
        Some(function) if find_object_pointer(target, libc, function).is_none() => {
            return Some(format!("its glibc has an unfamiliar {FIND}, so unwinders would not find the cache"));
        }
        // It would load libgcc and unwind at once, before we could wrap anything.
        None if named(modules, "libgcc_s.so.1").next().is_none() => {
            return Some("its glibc is older than 2.35, and has not loaded its unwinder (libgcc_s.so.1) yet".into());
        }
        _ => {}
    }
    // A wrapper would list the first namespace's objects, whichever the unwinder is in.
    let several_namespaces = named(modules, "libc.so.6").count() > 1;
    let stuck = |module: &&Module| several_namespaces || list_slots(target, modules, module).is_none();
    let stuck = modules.iter().filter(|module| lists_objects(module)).find(stuck)?;
    Some(format!("{} has an unwinder that would not find the cache", stuck.name()))
}

pub(crate) fn all_ask_the_loader(modules: &Modules) -> bool {
    libc(modules).is_some_and(|libc| libc.symbol(FIND).is_some()) && !modules.iter().any(lists_objects)
}

/// Whether it has an unwinder that lists the loaded objects itself.
fn lists_objects(module: &Module) -> bool {
    let image = &module.image;
    let exports = ["_Unwind_RaiseException", "_Unwind_Backtrace", "unw_step", "_ULx86_64_step", "_Ux86_64_step"];
    let built_in = image.section(".gcc_except_table").is_some() && !image.imports("_Unwind_Resume");
    image.imports(LIST)
        && !image.imports(FIND)
        && (built_in || exports.iter().any(|name| image.symbol_named(name).is_some()))
}

/// The module's slots for `dl_iterate_phdr` that need wrapping, each with the function that it leads to or will once it
/// is bound. `None` if that is not known.
fn list_slots(target: &Process, modules: &Modules, module: &Module) -> Option<Vec<(u64, u64)>> {
    let mut slots = module.image.slots_for(LIST).map(|slot| slot.loaded(module.bias)).peekable();
    slots.peek()?;
    let mut found = Vec::new();
    for slot in slots {
        // One that points to no module's code is wrapped already, or the loader has yet to relocate it.
        let value = target.read_u64(slot).unwrap_or(0);
        if module.has_code_at(value) {
            let mut definitions = modules.iter().filter_map(|module| module.symbol(LIST));
            found.push((slot, definitions.next().filter(|_| definitions.next().is_none())?));
        } else if modules.at(value).is_some_and(|module| module.has_code_at(value)) {
            found.push((slot, value));
        }
    }
    Some(found)
}

/// The pointer in the loader's data through which libc's `_dl_find_object`, at `function`, jumps.
fn find_object_pointer(target: &Process, libc: &Module, function: u64) -> Option<u64> {
    // In memory it may hold one of our patches.
    let bytes = libc.file_bytes(function, 17)?;
    let code = bytes.strip_prefix(&[0xf3, 0x0f, 0x1e, 0xfa]).unwrap_or(&bytes);
    // mov rax, [rip + slot]; jmp [rax + field]
    let [0x48, 0x8b, 0x05, a, b, c, d, 0xff, 0xa0, e, f, g, h, ..] = *code else { return None };
    let next = function + (bytes.len() - code.len()) as u64 + 7;
    let table = target.read_u64(next.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into())).ok()?;
    Some(table.wrapping_add_signed(i32::from_le_bytes([e, f, g, h]).into()))
}

impl Subject {
    /// Hooks the unwinders that are not hooked yet. Returns why it could not be done.
    pub fn hook_unwinders(&mut self) -> Result<Option<String>> {
        let Some((libc, find)) = libc(&self.modules).map(|libc| (libc.extent.start, libc.symbol(FIND))) else {
            return Ok(Some("its libc has changed".into()));
        };
        let Some(arena) = self.arena_at(libc)? else {
            return Ok(Some("there is no room for a cache near libc".into()));
        };
        let directory = self.cache.directory(&self.tracee.target)?;
        if let Some(anchor) = find
            && let Some(pointer) =
                self.modules.at(anchor).and_then(|libc| find_object_pointer(&self.tracee.target, libc, anchor))
            && let previous = self.tracee.target.read_u64(pointer)?
            && !self.cache.contains(previous)
        {
            let hook = self.add_routine(arena, |room| runtime::find_object_hook(room, directory, previous, anchor))?;
            self.tracee.pause(|paused| paused.target().write(pointer, &hook.to_le_bytes()))?;
        }
        let listers = self.modules.iter().filter(|module| lists_objects(module));
        let slots: Vec<_> =
            listers.filter_map(|m| list_slots(&self.tracee.target, &self.modules, m)).flatten().collect();
        for (slot, real) in slots {
            let wrapper = match self.list_wrappers.get(&real) {
                Some(&wrapper) => wrapper,
                None => self.add_routine(arena, |room| runtime::list_objects_hook(room, directory, real))?,
            };
            self.list_wrappers.insert(real, wrapper);
            let owner: Vec<&Module> = self.modules.at(slot).into_iter().collect();
            self.tracee.pause(|paused| match modules::still_loaded(paused.target(), &owner) {
                true => paused.target().write(slot, &wrapper.to_le_bytes()),
                false => Ok(()),
            })?;
        }
        Ok(None)
    }

    fn add_routine(
        &mut self,
        arena: usize,
        emit: impl FnOnce(Range<u64>) -> std::result::Result<Fragment, EmitError>,
    ) -> Result<u64> {
        let routine = emit(self.cache.arenas[arena].room(Region::Counting))?;
        self.cache.add_support(&self.tracee.target, arena, &routine).map(|()| routine.base)
    }
}
