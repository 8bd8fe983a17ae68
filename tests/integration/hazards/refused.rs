//! Code that is left alone, and input that is not believed.

use std::os::unix::fs::{FileExt, symlink};
use std::process::Command;

use reopt_image::Image;

use super::{build, meet, meet_with};
use crate::support::{Reopt, Target, Tuning, wait_until};

#[track_caller]
fn skips(target: Target, reopt: Reopt, reason: &str) {
    let summary = target.finish_unharmed(reopt).stdout;
    assert!(summary.contains(reason), "{summary}");
}

#[test]
fn restartable_sequence() {
    for section in ["__rseq_cs", ".data"] {
        let (target, reopt) =
            meet(build("restartable_sequence").flags(&format!("-DDESCRIPTORS=\"{section}\"")).program());
        skips(target, reopt, "holds a restartable sequence");
    }
}

#[test]
fn own_program_counters_in_generated_code_on_defaults() {
    let (target, reopt) = meet_with(Tuning::Default, build("own_program_counters").program());
    skips(target, reopt, "not in a mapped file");
}

#[test]
fn own_program_counters_in_writable_code() {
    let target = Target::start(build("own_program_counters").flags("-DWRITABLE -Wl,-z,noseparate-code").program());
    let plan = Reopt::attach(target.pid(), "--dry-run").finish().success().stdout;
    assert!(plan.contains("in writable or shared memory") && !plan.contains("samples: own_program"), "{plan}");
}

#[test]
fn own_program_counters_in_stripped_runtimes() {
    let signed =
        |sign: &str| Target::start(build("own_program_counters").flags(&format!("-DSIGN=\"{sign}\"")).program());
    let target = signed("OCAMLRUNPARAM");
    Reopt::attach(target.pid(), "").finish().failure("the OCaml runtime looks up its own program counters");
    target.process().assert_text_is_original();
    drop(target);

    let mut target = signed("v8::HandleScope::CreateHandle()");
    let mut reopt = Reopt::attach(target.pid(), "");
    reopt.progress("counted ");
    assert_eq!(target.ask("met"), "0");
    skips(target, reopt, "its runtime looks up its own program counters");
}

#[test]
fn self_hashing() {
    for (flags, name, options, reason) in [
        ("-DMESSAGE", "libcrypto.so", "", "hashes its own code"),
        ("", "fips.so", "", "hashes its own code"),
        ("", "unknown.so", "--exclude unknown.so", "left out by"),
    ] {
        let library = build("self_hashing").flags(flags).library(name);
        let mut target = Target::start_command(Command::new(build("unloading").program()).arg(library));
        let reopt = Reopt::optimize(target.pid(), options);
        target.assert_met_both_caches();
        skips(target, reopt, reason);
    }
}

#[test]
fn self_reading() {
    let fixed = "-fno-pie -no-pie";
    for (way, flags) in
        [(1, ""), (1, fixed), (1, "-static"), (2, ""), (2, fixed), (2, "-Wl,-z,pack-relative-relocs"), (3, "")]
    {
        let target = Target::start(build("self_reading").flags(&format!("-DWAY={way} {flags}")).program());
        let outcome = Tuning::Short.start(&format!("attach -p {}", target.pid())).finish();
        outcome.failure("takes the bounds of its own code");
        target.process().assert_untouched();
    }
    let target = Target::start(build("self_reading").flags("-DWAY=4").program());
    Reopt::attach(target.pid(), "").finish().failure("through /proc/self/mem");
    target.process().assert_untouched();
}

/// The loader reads none of these sections, so the program runs whatever they hold.
#[test]
fn hostile_file() {
    let (folder, bytes) = (tempfile::tempdir().unwrap(), std::fs::read(build("held_lock").program()).unwrap());
    let image = Image::open(std::fs::File::open(build("held_lock").program()).unwrap()).unwrap();
    let section =
        |name| image.section(name).map(|at| (image.file_offset(at.start).unwrap(), at.end.0 - at.start.0)).unwrap();
    let headers = u64::from_le_bytes(*bytes[0x28..].first_chunk().unwrap());
    let parts = [section(".eh_frame"), section(".eh_frame_hdr"), (headers, bytes.len() as u64 - headers)];
    for (index, (start, len)) in parts.into_iter().enumerate() {
        let path = folder.path().join(index.to_string());
        // Another thread's fork would keep a file that this process had open for writing from being run.
        assert!(Command::new("cp").arg(build("held_lock").program()).arg(&path).status().unwrap().success());
        let file = std::fs::File::options().write(true).open(&path).unwrap();
        for at in (start + 12..start + len).step_by(7) {
            file.write_all_at(&[0xff - (at % 3) as u8 * 0x40], at).unwrap();
        }
        drop(file);
        wait_until("the file to be closed", || Command::new(&path).stdin(std::process::Stdio::null()).output().is_ok());
        let mut target = Target::start(&path);
        let outcome = Reopt::attach(target.pid(), "--keep").finish();
        let refused = ["no unwind entry", "unwind data cannot be moved", "its executable cannot be read"];
        let said = outcome.stdout.clone() + &outcome.stderr;
        assert!(matches!(outcome.status.code(), Some(0 | 1)) && refused.iter().any(|why| said.contains(why)), "{said}");
        target.ask("rounds");
        target.assert_same_output_as_untouched();
    }
}

#[test]
fn hostile_counters() {
    let mut target = Target::start(build("hostile_counters").program());
    let reopt = Reopt::optimize(target.pid(), "");
    assert!(target.ask_numbers("spoiled")[0] > 0);
    target.finish_unharmed(reopt);
}

#[test]
fn a_link_in_place_of_the_journal_is_not_followed() {
    let (target, victim) = (Target::start(build("held_lock").program()), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&victim, "precious").unwrap();
    Reopt::detach(target.pid()).success();
    let journal = format!("/run/reopt/{}.journal", target.pid());
    symlink(&victim, &journal).unwrap();
    let outcome = Reopt::attach(target.pid(), "--keep").finish();
    std::fs::remove_file(&journal).unwrap();
    outcome.failure(&format!("cannot use {journal}"));
    assert_eq!(std::fs::read_to_string(&victim).unwrap(), "precious");
    target.process().assert_untouched();
}
