//! `reopt gdb` on a live process and on a core, with frames in the cache.

use std::path::Path;
use std::process::Command;

use super::{nested, run};
use crate::support::{Build, Child, REOPT, Reopt, Target, wait_for};

const SOURCE: &str = include_str!("../../programs/watching/nested.c");

fn gdb(arguments: &[&str]) -> Command {
    let mut command = Command::new(REOPT);
    command.args(["gdb", "-nx", "-batch"]).args(arguments).env_remove("DEBUGINFOD_URLS");
    command
}

/// Each frame's function and source line.
fn frames(output: &str) -> Vec<(String, usize)> {
    let frame = |line: &str| {
        let (function, rest) = line.split_once(" (").unwrap();
        let function = function.split_once(" in ").map_or(function[3..].trim(), |(_, name)| name);
        (function.to_owned(), rest.rsplit(':').next().unwrap().parse().unwrap_or(0))
    };
    output.split_once("BACKTRACE\n").unwrap().1.lines().filter(|line| line.starts_with('#')).map(frame).collect()
}

#[track_caller]
fn assert_shows_the_crash(output: &str) {
    let line = |text: &str| SOURCE.lines().position(|line| line.contains(text)).unwrap() + 1;
    let frames = frames(output);
    let plain: Vec<_> = frames.iter().map(|(name, line)| (name.trim_end_matches(" [reopt]"), *line)).collect();
    let expected = [("inner", "the fault"), ("middle", "call of inner"), ("outer", "call of middle")];
    assert!(plain.starts_with(&expected.map(|(name, text)| (name, line(text)))), "{output}");
    assert_eq!(plain[3].0, "run_rounds", "{output}");
    assert!(frames[0].0.ends_with("[reopt]") && plain.iter().all(|(name, _)| *name != "??"), "{output}");
}

fn optimized() -> Target {
    let target = Target::start(nested());
    // An inlined copy would return to its caller's original, which leaves only one frame in the cache.
    Reopt::attach(target.pid(), "--keep --disable-pass inline --max-memory 16M").finish().success();
    target
}

#[test]
fn a_crash_in_the_cache_has_a_whole_backtrace_live_and_in_a_core() {
    let (mut target, folder) = (optimized(), tempfile::tempdir().unwrap());
    let core = folder.path().join("core");
    let (pid, save) = (target.pid().to_string(), format!("generate-core-file {}", core.display()));
    let backtrace = ["-ex", r"echo BACKTRACE\n", "-ex", "backtrace"];
    let mut live = gdb(&["-p", &pid, "-ex", "continue"]);
    let mut live = Child::spawn(live.args(backtrace).args(["-ex", &save, "-ex", "kill"]));
    live.stdout_line("reopt: loaded");
    target.send("crash");
    let output = live.finish().success().stdout;
    assert_shows_the_crash(&output);
    assert!(output.contains("middle [reopt]"), "{output}");

    assert_shows_the_crash(&run(gdb(&backtrace).arg(nested()).arg(&core)).stdout);
    let mut plain = Command::new("gdb");
    let plain = run(plain.args(["-nx", "-batch"]).args(backtrace).args([&*nested(), Path::new(&core)]));
    assert_eq!(frames(&plain.stdout)[0].0, "??", "gdb needs no help");
}

fn backtrace_in_cache(target: &Target) -> String {
    Reopt::attach(target.pid(), "--keep").finish().success();
    let pid = target.pid().to_string();
    let stopped_in_cache = || {
        let output = run(&mut gdb(&["-p", &pid, "-ex", r"echo BACKTRACE\n", "-ex", "backtrace"])).stdout;
        output.contains("[reopt]").then_some(output)
    };
    wait_for("a frame in the cache", stopped_in_cache)
}

#[test]
fn a_cxx_frame_has_its_demangled_name() {
    let output = backtrace_in_cache(&Target::start(Build::new("watching/named.cpp").unstripped().program()));
    assert!(output.contains("shop::Till::total(unsigned long) [reopt]"), "{output}");
}

#[test]
fn a_stripped_program_is_unwound_to_its_start() {
    let target = crate::attach::words();
    let output = backtrace_in_cache(&target);
    assert!(output.contains("__libc_start_main"), "{output}");
    target.assert_same_output_as_untouched();
}
