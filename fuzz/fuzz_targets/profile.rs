//! Profile files. What can be read can be summarized, saved and read again.
#![no_main]

use reopt_profile::Profile;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(profile) = Profile::read(bytes, "input") else { return };
    let _ = profile.summary();
    let file = tempfile::NamedTempFile::new().unwrap();
    profile.save(&file).unwrap();
    Profile::load(&file).unwrap();
});
