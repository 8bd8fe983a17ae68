//! The main job: real programs run from the cache, print what they would have, and get their code back.

mod keeping;

use std::process::Command;

use crate::support::{Build, Child, REOPT, Reopt, Signal, Target, Tuning, wait_until};

pub fn words() -> Target {
    Target::start(Build::new("attach/words.c").program())
}

/// Returns the names of the files that were patched.
#[track_caller]
fn optimize_and_compare(target: Target, flags: &str) -> Vec<String> {
    let reopt = Reopt::settle(target.pid(), flags);
    target.process().assert_runs_from_cache();
    let patched = target.process().patched_files();
    target.process().assert_no_writable_code();
    target.finish_unharmed(reopt);
    patched
}

#[test]
fn c_program_and_its_libc() {
    assert_eq!(optimize_and_compare(words(), ""), ["libc.so.6", "words"]);
}

#[test]
fn each_of_many_hot_libraries_is_optimized_for_a_few_stops() {
    const LIBRARIES: usize = 80;
    let (folder, plugin) = (tempfile::tempdir().unwrap(), Build::new("hazards/plugin.c").flags("-DCONSTANT=70001"));
    let (plugin, paths) =
        (plugin.library("plugin.so"), (0..LIBRARIES).map(|it| folder.path().join(format!("{it}.so"))));
    let copies = paths.inspect(|path| _ = std::fs::copy(&plugin, path).unwrap());
    let target = Target::start_command(Command::new(Build::new("attach/many_libraries.c").program()).args(copies));
    let reopt = Reopt::optimize(target.pid(), "--json");
    let summary = target.finish_unharmed(reopt).json();
    assert!(summary["functions_copied"].as_u64().unwrap() as usize >= LIBRARIES * 9 / 10, "{summary}");
    assert!(summary["pauses"].as_u64().unwrap() as usize <= LIBRARIES * 8, "{summary}");
}

#[test]
fn c_program_at_a_fixed_address() {
    let program = Build::new("attach/words.c").flags("-no-pie -fno-pie").program();
    assert!(optimize_and_compare(Target::start(program), "").contains(&"words".into()));
}

#[test]
fn threaded_cxx_program_and_its_library() {
    let library = Build::new("attach/library.c").library("libcollatz.so");
    let program = Build::new("attach/containers.cpp").link(&library).program();
    assert!(optimize_and_compare(Target::start(program), "").contains(&"libcollatz.so".into()));
}

#[test]
fn stripped_program_found_through_its_triggers_alone() {
    let target = Target::start(Build::new("attach/words.c").with_triggers().program());
    let mut reopt = Reopt::attach(target.pid(), "-F 0");
    reopt.progress("using its triggers");
    assert!(reopt.progress("counting the code behind 0 samples").contains("hot trigger"));
    reopt.wait_until_optimized();
    target.process().assert_runs_from_cache();
    target.finish_unharmed(reopt);
}

#[test]
fn without_bpf_rights_samples_serve() {
    let target = Target::start(Build::new("attach/words.c").with_triggers().program());
    let mut command = Tuning::Short.command("setpriv");
    command.args(["--bounding-set=-bpf,-sys_admin", REOPT]);
    let mut reopt = Reopt::spawn(command.args(Tuning::Short.attach_arguments(target.pid(), "").split_whitespace()));
    assert!(reopt.progress("not using the program's triggers, only samples").contains("CAP_BPF"));
    reopt.wait_until_optimized();
    target.process().assert_runs_from_cache();
    target.finish_unharmed(reopt);
}

#[test]
fn threads_in_loops_that_never_return_move_in_and_out() {
    let target = Target::start(Build::new("attach/endless_loops.c").program());
    let reopt = Reopt::optimize(target.pid(), "");
    wait_until("both threads to be in the cache", || target.process().share_in_cache() == 1.0);
    reopt.interrupt();
    target.process().assert_text_is_original();
    target.process().assert_leaves_cache();
    target.assert_same_output_as_untouched();
}

#[test]
fn a_thread_that_does_little_is_counted_and_optimized_too() {
    let mut target = Target::start(Build::new("attach/minor_thread.c").program());
    let reopt = Reopt::optimize(target.pid(), "");
    target.assert_met_both_caches();
    target.finish_unharmed(reopt);
}

#[test]
fn a_thread_that_starts_after_the_attach_is_found() {
    let mut target = Target::start(Build::new("attach/late_threads.c").program());
    let mut reopt = Reopt::attach(target.pid(), "");
    reopt.progress(", 1 thread)");
    target.send("start");
    reopt.wait_until_optimized();
    target.process().assert_runs_from_cache();
    target.finish_unharmed(reopt);
}

#[test]
fn sigterm_restores_and_summarizes() {
    let target = words();
    let mut reopt = Reopt::settle(target.pid(), "--json");
    target.process().assert_runs_from_cache();
    target.process().samples(1000);
    reopt.signal(Signal::SIGTERM);
    let summary = reopt.finish().success().json();
    assert_eq!(summary["ending"], "restored");
    for figure in ["share_in_cache", "functions_copied", "bytes_copied", "longest_pause_seconds"] {
        assert!(summary[figure].as_f64().unwrap() > 0.0, "{summary}");
    }
    target.process().assert_text_is_original();
    target.process().assert_leaves_cache();
    target.assert_same_output_as_untouched();
}

#[test]
fn a_duration_restores_at_whatever_stage_it_ends() {
    let target = words();
    let optimized_within = |milliseconds: u64| {
        let outcome = Reopt::attach(target.pid(), &format!("-d {milliseconds}ms")).finish().success();
        assert!(outcome.stdout.contains("runs its own code again"), "{outcome:?}");
        target.process().assert_text_is_original();
        outcome.stderr.contains("reopt: optimized ")
    };
    assert!((0..10).any(|step| optimized_within(250 << step)));
    target.assert_same_output_as_untouched();
}

#[test]
fn keep_leaves_it_optimized_until_detach() {
    let target = words();
    let detach = || Reopt::detach(target.pid()).success().stdout;
    assert!(Reopt::attach(target.pid(), "--keep").finish().success().stdout.contains("stays optimized"));
    target.process().assert_runs_from_cache();
    let patched = target.process().changed_text();
    Reopt::attach(target.pid(), "").finish().failure("is already optimized: run `reopt detach");
    assert_eq!(target.process().changed_text(), patched);
    assert!(detach().starts_with("Restored process"));
    target.process().assert_text_is_original();
    target.process().assert_leaves_cache();
    assert!(detach().contains("has no patches to remove"));
    target.assert_same_output_as_untouched();
}

#[test]
fn the_targets_exit_ends_reopt() {
    for stage in ["counting the code", "reopt: optimized "] {
        let target = words();
        let mut reopt = Reopt::attach(target.pid(), "--json");
        reopt.progress(stage);
        target.assert_same_output_as_untouched();
        assert_eq!(reopt.finish().success().json()["ending"], "target_gone");
    }
}

#[test]
fn a_debugger_can_attach_between_stops_and_reopt_waits_for_it() {
    let target = words();
    let mut reopt = Reopt::optimize(target.pid(), "");
    let mut gdb = Child::spawn(Command::new("gdb").args(["-q", "-nx", "--readnever"]));
    // It can run into one of reopt's stops.
    wait_until("gdb to attach", || {
        gdb.send(&format!("attach {}\necho tried\\n", target.pid()));
        gdb.stdout_line("tried");
        target.process().status("TracerPid") == gdb.pid().to_string()
    });
    gdb.send("stepi 50\necho stepped\\n");
    gdb.stdout_line("stepped");
    reopt.signal(Signal::SIGINT);
    gdb.send("detach");
    gdb.finish().success();
    reopt.finish().success();
    target.process().assert_text_is_original();
    target.assert_same_output_as_untouched();
}
