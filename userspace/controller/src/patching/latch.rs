//! Keeping the loader from unloading a library between our last look at it and its swap.
//!
//! A swap replaces whatever is at its address. glibc's loader says that it is about to unload something, and then calls
//! an empty function for debuggers to stop in. That function is patched to wait while the latch is shut, which it is for
//! one system call at a time. If we die, the wait runs out and opens the latch.

use reopt_process::{Process, ProcessError};
use reopt_rewrite::runtime::LATCH_WORD;
use reopt_rewrite::sites::{self, PATCH_LEN};

use super::modules::{Module, Modules};

/// The fields of `r_debug`.
const VERSION: u64 = 0;
const STATE: u64 = 24;
const NEXT: u64 = 40;
const CONSISTENT: u32 = 0;
const MOST_NAMESPACES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Latch {
    /// The byte that shuts it, once the patch is in.
    pub word: Option<u64>,
    /// The `ret` that is patched. `None` if the function has another shape.
    pub site: Option<u64>,
    debug: u64,
}

impl Latch {
    /// `None` where there is no such loader. musl's never unloads anything.
    pub fn find(process: &Process, modules: &Modules, is_ours: impl Fn(u64) -> bool) -> Option<Self> {
        let loader = modules.iter().find(|module| module.is_loader())?;
        // A static program does its own loading, although its first library brings a loader along.
        let is_static =
            modules.iter().any(|module| module.is_main && !module.is_loader() && module.image.needed.is_empty());
        let (site, debug) = (site(loader).filter(|_| !is_static), loader.image.debug_state?.loaded(loader.bias));
        let word = |site: u64| {
            let jump = sites::jump_target(site, process.read_vec(site, PATCH_LEN).ok()?.try_into().ok()?)?;
            process.read_u64(jump + LATCH_WORD).ok().filter(|&word| is_ours(jump) && is_ours(word))
        };
        Some(Self { word: site.and_then(word), site, debug })
    }

    /// Runs `work` while no library can go. Fails with `Busy` if one is coming or going just now.
    pub fn hold<T>(
        latch: Option<Self>,
        process: &Process,
        work: impl FnOnce() -> reopt_process::Result<T>,
    ) -> reopt_process::Result<T> {
        let Some(latch) = latch else { return work() };
        let set = |value: u8| latch.word.map_or(Ok(()), |word| process.write(word, &[value]));
        set(1)?;
        let busy = ProcessError::Busy("it keeps loading and unloading libraries");
        let outcome = if latch.is_consistent(process) { work() } else { Err(busy) };
        set(0).and(outcome)
    }

    fn is_consistent(&self, process: &Process) -> bool {
        let field = |debug: u64, offset: u64| process.read_u64(debug.wrapping_add(offset)).unwrap_or(0);
        let next = |&debug: &u64| Some(field(debug, NEXT)).filter(|&at| at != 0 && field(debug, VERSION) as u32 >= 2);
        let mut namespaces = std::iter::successors(Some(self.debug), next).take(MOST_NAMESPACES);
        namespaces.all(|debug| field(debug, STATE) as u32 == CONSISTENT)
    }
}

fn site(loader: &Module) -> Option<u64> {
    const END_BRANCH: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
    const RETURN: u8 = 0xc3;
    let start = loader.symbol("_dl_debug_state")?;
    let at = if loader.file_bytes(start, 4)? == END_BRANCH { start + 4 } else { start };
    // Functions are aligned to 16 bytes, so the rest of the patch covers padding.
    let is_padded =
        start.is_multiple_of(16) && (at + 1..at + PATCH_LEN as u64).all(|at| loader.function_at(at).is_none());
    (loader.file_bytes(at, 1)? == [RETURN] && is_padded).then_some(at)
}
