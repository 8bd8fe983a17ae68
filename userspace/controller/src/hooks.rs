//! Making calls from the cache safe: unwinders must find its frames, and `dlopen` and `dlsym` must not see them.

use std::collections::BTreeMap;

use reopt_process::Target;
use reopt_rewrite::{runtime, sites};

use crate::Result;
use crate::arena::Region;
use crate::modules::{Module, Modules};
use crate::patcher::Layer;
use crate::subject::Subject;

const CALLER_SENSITIVE: [&str; 4] = ["dlopen", "dlmopen", "dlsym", "dlvsym"];

/// Why calls must not be made from the cache in this process, if that shows without changing it.
pub(crate) fn obstacle(target: &Target, modules: &Modules) -> Option<String> {
    if target.has_shadow_stack() {
        return Some("it has a shadow stack, so return addresses cannot be translated for dlsym".into());
    }
    if find_object_pointer(target, modules).is_none() {
        return Some("it does not use a shared glibc 2.35 or later, through which unwinders find the cache".into());
    }
    let foreign = modules.iter().find(|module| has_foreign_unwinder(module))?;
    Some(format!("{} has an unwinder that would not find the cache", foreign.name()))
}

/// An unwinder that lists the loaded objects itself, instead of asking `_dl_find_object`.
fn has_foreign_unwinder(module: &Module) -> bool {
    let image = &module.image;
    let exports = ["_Unwind_RaiseException", "_Unwind_Backtrace", "unw_step", "_ULx86_64_step"];
    let built_in = image.section(".gcc_except_table").is_some() && !image.imports("_Unwind_Resume");
    image.imports("dl_iterate_phdr")
        && !image.imports("_dl_find_object")
        && (built_in || exports.iter().any(|name| image.symbol_named(name).is_some()))
}

/// libc's `_dl_find_object` only jumps through a pointer in the loader's data. Returns its address and the pointer's.
fn find_object_pointer(target: &Target, modules: &Modules) -> Option<(u64, u64)> {
    let is_libc = |module: &&Module| module.permanent && module.image.soname.as_deref() == Some("libc.so.6");
    let function = modules.iter().find(is_libc)?.symbol("_dl_find_object")?;
    let bytes = target.read_vec(function, 17).ok()?;
    let code = bytes.strip_prefix(&[0xf3, 0x0f, 0x1e, 0xfa]).unwrap_or(&bytes);
    // mov rax, [rip + slot]; jmp [rax + field]
    let [0x48, 0x8b, 0x05, a, b, c, d, 0xff, 0xa0, e, f, g, h, ..] = *code else { return None };
    let next = function + (bytes.len() - code.len()) as u64 + 7;
    let table = target.read_u64(next.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into())).ok()?;
    Some((function, table.wrapping_add_signed(i32::from_le_bytes([e, f, g, h]).into())))
}

impl Subject {
    pub fn is_hook_site(&self, at: u64) -> bool {
        let Some(module) = self.modules.at(at) else { return false };
        let start = module.function_at(at).map(|function| function.start);
        module.image.soname.as_deref() == Some("libc.so.6")
            && CALLER_SENSITIVE.iter().any(|name| module.symbol(name) == start)
    }

    /// Returns why it could not be done, in which case calls must stay in the original.
    pub fn install_hooks(&mut self) -> Result<Option<String>> {
        let Some((anchor, pointer)) = find_object_pointer(&self.tracee.target, &self.modules) else {
            return Ok(Some("its libc has changed".into()));
        };
        let Some(arena) = self.arena_at(anchor)? else {
            return Ok(Some("there is no room for a cache near libc".into()));
        };
        let directory = self.cache.directory(&self.tracee.target)?;
        let mut patches = BTreeMap::new();
        for name in CALLER_SENSITIVE {
            let Some(start) = self.modules.at(anchor).and_then(|libc| libc.symbol(name)) else { continue };
            let room = self.cache.arenas[arena].room(Region::Counting);
            let function = self.code().function(start, &[]).ok();
            let hook = function.map(|function| runtime::caller_hook(room, directory, &function)).transpose()?.flatten();
            let Some((site, stub)) = hook else { return Ok(Some(format!("{name} cannot be told its real caller"))) };
            self.cache.add_support(&self.tracee.target, arena, &stub)?;
            patches.extend(sites::jump(site, stub.base).map(|jump| (site, jump)));
        }
        // This one changes no code, and stays for as long as a frame could be in the cache: for good.
        let previous = self.tracee.target.read_u64(pointer)?;
        if !self.cache.contains(previous) {
            let hook = runtime::find_object_hook(
                self.cache.arenas[arena].room(Region::Counting),
                directory,
                previous,
                anchor,
            )?;
            self.cache.add_support(&self.tracee.target, arena, &hook)?;
            self.tracee.pause(|paused| paused.target().write(pointer, &hook.base.to_le_bytes()))?;
        }
        self.patch(Layer::Hooks, patches).map(|()| None)
    }
}
