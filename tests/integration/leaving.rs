//! Leaving works whatever has become of the process, and of the state folder.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Command;

use reopt_profile::Profile;

use crate::support::{Build, Process, Reopt, Signal, StateFolder, Target, Tuning, wait_for, wait_until};

fn program() -> PathBuf {
    Build::new("leaving/changing.c").unstripped().program()
}

fn optimized() -> Target {
    let target = Target::start(program());
    Reopt::keep(target.pid(), "");
    assert!(target.process().is_patched());
    target
}

/// A descendant that was forked with patches.
fn heir(target: &mut Target, kind: &str) -> Process {
    wait_for("a child with patches", || {
        let child = Process(target.ask(kind).parse().unwrap());
        if child.is_patched() {
            return Some(child);
        }
        child.signal(Signal::SIGKILL);
        None
    })
}

#[test]
fn a_name_and_a_mapped_file_that_are_not_utf_8_hinder_nothing() {
    let (mut target, folder) = (optimized(), tempfile::tempdir().unwrap());
    target.ask("rename");
    target.ask(&format!("map {}/data", folder.path().display()));
    assert_eq!(Reopt::run(&format!("status --json -p {}", target.pid())).success().json()["phase"], "kept");
    Reopt::detach(target.pid()).success();
    target.process().assert_restored();
    let reopt = Reopt::optimize(target.pid(), "");
    target.finish_unharmed(reopt);
}

#[test]
fn any_path_is_matched_by_its_bytes_and_survives_a_profile() {
    let folder = tempfile::tempdir().unwrap();
    let name = |byte: u8| [format!("odd{}", std::process::id()).as_bytes(), b"\n\\012", &[byte]].concat();
    let (path, saved) = (folder.path().join(OsStr::from_bytes(&name(0xe9))), folder.path().join("saved"));
    assert!(Command::new("cp").arg(program()).arg(&path).status().unwrap().success());
    let target = Target::start(&path);
    Reopt::keep(target.pid(), &format!("--save {}", saved.display()));
    let profile = Profile::load(&saved).unwrap();
    assert_eq!(profile.modules().find(|(_, module)| module.is_main()).unwrap().1.file(), path);
    let report = Reopt::run(&format!("report {}", saved.display())).success();
    assert!(report.stdout.contains("churn") && !report.stderr.contains("cannot be read"), "{report:?}");

    let detach = |byte| Reopt::spawn(Tuning::Short.reopt("detach --name").arg(OsStr::from_bytes(&name(byte)))).finish();
    assert!(detach(0xe8).success().stdout.starts_with("No matching process"));
    assert!(detach(0xe9).success().stdout.starts_with("Restored 1 process"));
    target.process().assert_restored();
    target.assert_same_output_as_untouched();
}

#[test]
fn a_process_whose_main_thread_has_ended_is_restored_and_optimized_again() {
    let mut target = optimized();
    let worker = Process(target.ask("end").parse().unwrap());
    wait_until("the main thread to end", || target.process().status("State").starts_with('Z'));
    assert!(Reopt::detach(target.pid()).success().stdout.starts_with("Restored"));
    worker.assert_restored();

    let reopt = Reopt::settle(target.pid(), "");
    worker.wait_until_patched();
    let met = target.ask_numbers("met")[0];
    wait_until("calls from the cache", || target.ask_numbers("met")[0] > met);
    assert!(reopt.interrupt().stdout.contains("runs its own code again"));
    worker.assert_restored();
    target.assert_same_output_as_untouched();
}

#[test]
fn a_state_folder_that_cannot_be_written_keeps_patches_out_and_lets_them_go() {
    let mut target = optimized();
    let pid = target.pid();
    StateFolder::ReadOnly.start(&format!("detach -p {pid}")).finish().success();
    target.process().assert_restored();
    Reopt::run(&format!("status -p {pid}")).failure("is not optimized");
    for folder in [StateFolder::ReadOnly, StateFolder::Impossible] {
        folder.start(&format!("attach --wait -p {pid}")).finish().failure("Read-only file system");
        target.process().assert_restored();
    }

    Reopt::keep(pid, "");
    assert!(StateFolder::Impossible.start(&format!("detach -p {pid}")).finish().success().stdout.contains("Restored"));
    target.process().assert_restored();
    target.assert_works_on();
    target.assert_same_output_as_untouched();
}

#[test]
fn a_journal_larger_than_any_memory_does_not_stop_detach() {
    let target = optimized();
    let journal = format!("/run/reopt/{}.journal", target.pid());
    fs::File::options().write(true).open(&journal).unwrap().set_len(1 << 40).unwrap();
    Reopt::detach(target.pid()).success();
    target.process().assert_restored();
    assert!(!fs::exists(journal).unwrap());
    target.assert_same_output_as_untouched();
}

#[test]
fn controllers_with_different_state_folders_exclude_each_other() {
    let target = Target::start(program());
    let reopt = Reopt::settle(target.pid(), "");
    for command in ["attach --wait", "detach"] {
        StateFolder::Empty.start(&format!("{command} -p {}", target.pid())).finish().failure("by another reopt");
    }
    target.process().wait_until_patched();
    reopt.interrupt();
    let mut other = StateFolder::Empty.start(&format!("attach --wait -p {}", target.pid()));
    other.progress("watching");
    Reopt::detach(target.pid()).failure("by another reopt");
    target.finish_unharmed(other);
}

#[test]
fn ctrl_c_restores_the_children_that_were_forked_meanwhile_and_no_other() {
    let mut target = Target::start(program());
    let elder = Process(target.ask("fork").parse().unwrap());
    Reopt::keep(elder.0, "");
    let reopt = Reopt::settle(target.pid(), "");
    let heirs = [heir(&mut target, "fork"), heir(&mut target, "orphan")];
    reopt.interrupt();
    for process in heirs.into_iter().chain([target.process()]) {
        process.assert_restored();
        process.assert_leaves_cache();
    }
    assert!(elder.is_patched(), "it was optimized by itself, and forked before");
    Reopt::detach(elder.0).success();
    target.assert_same_output_as_untouched();
}

#[test]
fn children_are_restored_when_a_recording_ends_and_when_their_parent_does() {
    let (mut target, saved) = (Target::start(program()), tempfile::NamedTempFile::new().unwrap());
    let reopt = Reopt::start(&format!("record -p {} -d 1h -o {}", target.pid(), saved.path().display()));
    target.process().wait_until_patched();
    let child = heir(&mut target, "orphan");
    reopt.interrupt();
    child.assert_text_is_original();
    child.signal(Signal::SIGKILL);

    let mut reopt = Reopt::settle(target.pid(), "");
    let child = heir(&mut target, "fork");
    target.signal(Signal::SIGKILL);
    reopt.finish().success();
    child.assert_restored();
}
