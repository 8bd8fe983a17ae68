//! Letting the target's unwinders find the cache's frames.
//!
//! Recent ones ask glibc's `_dl_find_object`, which jumps through a pointer that we replace. The others list the loaded
//! objects, so their own slots for `dl_iterate_phdr` are pointed at a wrapper. Neither changes any code, and both stay
//! for as long as a frame could be in the cache: for good.

use reopt_process::Process;

use crate::patching::modules::{Module, Modules};

pub(crate) const FIND: &str = "_dl_find_object";
const LIST: &str = "dl_iterate_phdr";

fn named<'a>(modules: &'a Modules, soname: &'a str) -> impl Iterator<Item = &'a Module> {
    modules.iter().filter(move |module| module.image.soname.as_deref() == Some(soname))
}

pub(crate) fn libc(modules: &Modules) -> Option<&Module> {
    modules.iter().find(|module| module.permanent && module.image.soname.as_deref() == Some("libc.so.6"))
}

/// Why calls must not be made from the cache in this process, if that shows without changing it.
pub(crate) fn obstacle(process: &Process, modules: &Modules) -> Option<String> {
    if process.has_shadow_stack() {
        return Some("it has a shadow stack, so return addresses cannot be translated for dlsym".into());
    }
    let Some(libc) = libc(modules) else {
        return Some("it does not use one shared glibc, through which unwinders would find the cache".into());
    };
    match libc.symbol(FIND) {
        Some(function) if find_object_pointer(process, libc, function).is_none() => {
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
    let stuck = |module: &&Module| several_namespaces || list_slots(process, modules, module).is_none();
    let stuck = modules.iter().filter(|module| lists_objects(module)).find(stuck)?;
    Some(format!("{} has an unwinder that would not find the cache", stuck.name()))
}

pub(crate) fn all_ask_the_loader(modules: &Modules) -> bool {
    libc(modules).is_some_and(|libc| libc.symbol(FIND).is_some()) && !modules.iter().any(lists_objects)
}

/// Whether it has an unwinder that lists the loaded objects itself.
pub(crate) fn lists_objects(module: &Module) -> bool {
    let image = &module.image;
    let exports = ["_Unwind_RaiseException", "_Unwind_Backtrace", "unw_step", "_ULx86_64_step", "_Ux86_64_step"];
    let built_in = image.section(".gcc_except_table").is_some() && !image.imports("_Unwind_Resume");
    image.imports(LIST)
        && !image.imports(FIND)
        && (built_in || exports.iter().any(|name| image.symbol_named(name).is_some()))
}

pub(crate) struct Slot {
    pub at: u64,
    pub value: u64,
    /// The function that it leads to, or will once it is bound.
    pub function: u64,
}

/// The module's slots for `dl_iterate_phdr` that need wrapping. `None` if it is not known where one leads.
pub(crate) fn list_slots(process: &Process, modules: &Modules, module: &Module) -> Option<Vec<Slot>> {
    let mut slots = module.image.slots_for(LIST).map(|slot| slot.loaded(module.bias)).peekable();
    slots.peek()?;
    let mut found = Vec::new();
    for slot in slots {
        // One that points to no module's code is wrapped already, or the loader has yet to relocate it.
        let value = process.read_u64(slot).unwrap_or(0);
        if module.has_code_at(value) {
            let mut definitions = modules.iter().filter_map(|module| module.symbol(LIST));
            found.push(Slot {
                at: slot,
                value,
                function: definitions.next().filter(|_| definitions.next().is_none())?,
            });
        } else if modules.at(value).is_some_and(|module| module.has_code_at(value)) {
            found.push(Slot { at: slot, value, function: value });
        }
    }
    Some(found)
}

/// The pointer in the loader's data through which libc's `_dl_find_object`, at `function`, jumps.
pub(crate) fn find_object_pointer(process: &Process, libc: &Module, function: u64) -> Option<u64> {
    // In memory it may hold one of our patches.
    let bytes = libc.file_bytes(function, 17)?;
    let code = bytes.strip_prefix(&[0xf3, 0x0f, 0x1e, 0xfa]).unwrap_or(&bytes);
    // mov rax, [rip + slot]; jmp [rax + field]
    let [0x48, 0x8b, 0x05, a, b, c, d, 0xff, 0xa0, e, f, g, h, ..] = *code else { return None };
    let next = function + (bytes.len() - code.len()) as u64 + 7;
    let table = process.read_u64(next.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into())).ok()?;
    Some(table.wrapping_add_signed(i32::from_le_bytes([e, f, g, h]).into()))
}
