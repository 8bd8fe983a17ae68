//! The personality routines that may be given a copy's exception table.
//!
//! A routine can read anything into a frame's address and table. D's, for one, chains two exceptions only if their frames
//! have the same table, which a copy and its original do not. So only those that the tests throw through are trusted.

use memchr::memmem;
use reopt_image::Personality;
use reopt_process::Process;
use reopt_rewrite::{stub_slot, unwinder};

use super::modules::Modules;

const TESTED: [&str; 5] = [
    "__gxx_personality_v0",
    "__gcc_personality_v0",
    "rust_eh_personality",
    "__gnat_personality_v0",
    "__gnu_objc_personality_v0",
];
/// The classes of libstdc++'s and libc++abi's exceptions, by which their routines know their own.
const CXX_CLASSES: [&[u8; 8]; 2] = [b"GNUCC++\0", b"CLNGC++\0"];
const LONGEST_ROUTINE: u64 = 16 << 10;

pub(crate) fn is_tested(process: &Process, modules: &Modules, personality: Personality) -> bool {
    let routine =
        if personality.indirect { process.read_u64(personality.address).ok() } else { Some(personality.address) };
    let Some((routine, module)) = routine.and_then(|at| Some((at, modules.at(at)?))) else { return false };
    let (image, at) = (&module.image, module.svma(routine));
    let len = image.function_at(at).map_or(0, |function| function.end.0 - at.0).clamp(16, LONGEST_ROUTINE);
    let code = image.read(at, len).unwrap_or_default();
    let imported = stub_slot(&code, routine).and_then(|slot| image.loader_slot(module.svma(slot)));
    match imported.or_else(|| image.symbol_at(at).filter(|symbol| symbol.start == at).map(|symbol| &*symbol.name)) {
        Some(name) => TESTED.contains(&name),
        // glibc's passes everything on to libgcc's routine for C.
        None if unwinder::is_c_library(image) || image.soname.as_deref() == Some("libpthread.so.0") => true,
        // It is linked into a stripped file.
        None => {
            module.findings.has_rust || CXX_CLASSES.iter().any(|class| mentions(&code, u64::from_be_bytes(**class)))
        }
    }
}

/// A compiler may subtract the class, or compare it without its last byte.
fn mentions(code: &[u8], class: u64) -> bool {
    [class, class.wrapping_neg(), class >> 8].iter().any(|form| memmem::find(code, &form.to_le_bytes()).is_some())
}
