//! LLVM's text format for sample profiles. What can be read can be merged, summarized and written.
#![no_main]

use std::path::Path;

use reopt_export::llvm::TextProfile;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(profile) = TextProfile::read(bytes, Path::new("input")) else { return };
    let mut flat = profile.flattened();
    let _ = (profile.summary(), flat.merge(&profile, 3));
    profile.write(&mut Vec::new()).unwrap();
});
