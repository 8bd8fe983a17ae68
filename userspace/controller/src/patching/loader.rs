//! Finding the place for the latch in glibc's loader.

use reopt_process::Process;
use reopt_rewrite::runtime::LATCH_WORD;
use reopt_rewrite::sites::{self, PATCH_LEN};

use super::latch::Latch;
use super::modules::{Module, Modules};

/// `None` where there is no such loader. musl's never unloads anything.
pub(crate) fn latch(process: &Process, modules: &Modules, is_ours: impl Fn(u64) -> bool) -> Option<Latch> {
    let loader = modules.iter().find(|module| module.is_loader())?;
    // A static program does its own loading, although its first library brings a loader along.
    let is_static =
        modules.iter().any(|module| module.is_main && !module.is_loader() && module.image.needed.is_empty());
    let (site, debug) = (site(loader).filter(|_| !is_static), loader.image.debug_state?.loaded(loader.bias));
    let word = |site: u64| {
        let jump = sites::leads_to(site, process.read_vec(site, PATCH_LEN).ok()?.try_into().ok()?)?;
        process.read_u64(jump + LATCH_WORD).ok().filter(|&word| is_ours(jump) && is_ours(word))
    };
    Some(Latch { word: site.and_then(word), site, debug })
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
