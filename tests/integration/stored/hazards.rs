//! Code from the store keeps the promises of code that is made for its process.

use std::path::PathBuf;
use std::process::Command;

use super::Store;
use crate::hazards::rewriting::REWRITER;
use crate::support::{Build, Child, Process, Reopt, Server, Signal, Target, wait_until};

/// Has a pilot learn the program, and its family's install fill the store.
#[track_caller]
fn learn(store: &Store, mut command: Command) {
    let mut target = Target::start_command(&mut command);
    Reopt::keep(target.pid(), &format!("--children --store {}", store.path().display()));
    target.finish().success();
    assert_eq!(store.list()[0]["state"], "optimized");
}

/// Starts it anew under `reopt run`. The first is `reopt`, through which it is asked.
#[track_caller]
fn warm(program: PathBuf) -> (Target, Process, Store) {
    let store = Store::new();
    learn(&store, Command::new(&program));
    let mut target = Target::start_command(store.command("").arg(program));
    let process = target.process().children()[0];
    process.wait_until_patched();
    target.assert_works_on();
    (target, process, store)
}

/// A round that goes wrong prints a line more.
#[track_caller]
fn assert_ends_well(mut target: Target, program: PathBuf) {
    let results = |child: &mut Child| {
        let outcome = child.finish().success();
        outcome.stdout.lines().filter(|line| !line.starts_with("= ")).map(String::from).collect::<Vec<_>>()
    };
    assert_eq!(results(&mut target), results(&mut Child::spawn(&mut Command::new(program))));
}

#[test]
fn exceptions_backtraces_and_faults_work() {
    let unwinding = |flags| Build::new("hazards/unwinding.cpp").flags(flags);
    for build in
        [unwinding("-DTHREADS"), unwinding("-static"), unwinding("-no-pie"), Build::new("hazards/known_faults.c")]
    {
        let program = build.program();
        let (mut target, ..) = warm(program.clone());
        wait_until("the hazard to meet a copy", || target.ask_numbers("met")[0] > 0);
        target.assert_works_on();
        assert_ends_well(target, program);
    }
}

#[test]
fn no_call_misses_a_hook() {
    let program = Build::new("hazards/rewriter.c").flags(REWRITER).program();
    let (mut target, process, _store) = warm(program.clone());
    process.assert_runs_from_cache();
    assert_eq!(target.ask("fork slot"), "0");
    assert_eq!(target.ask("hook mprotect"), "0");
    process.assert_leaves_cache();
    assert_ends_well(target, program);
}

#[test]
fn a_breakpoint_withdraws_it() {
    let (mut target, process, _store) = warm(Build::new("hazards/foreign_breakpoint.c").program());
    let spare = target.ask_numbers("locate")[1];
    process.write(spare, &[0xcc]);
    wait_until("only the breakpoint to be left", || process.changed_text().len() == 1);
    target.assert_works_on();
}

#[test]
fn what_outlives_the_command_is_restored_and_detach_restores_what_a_kill_leaves() {
    let program = Build::new("attach/words.c").program();
    let (mut target, process, store) = warm(program.clone());
    target.signal(Signal::SIGKILL);
    wait_until("reopt to end", || !target.is_running());
    process.assert_runs_from_cache();
    Reopt::detach(process.0).success();
    process.assert_restored();
    process.signal(Signal::SIGKILL);

    let script = r#"sleep 1000 | "$0" > /dev/null 2>&1 & echo "$! $$"; read line; exit 0"#;
    let mut reopt = Child::spawn(store.command("").args(["sh", "-c", script]).arg(program));
    let ids: Vec<Process> = reopt.stdout_line(" ").split(' ').map(|id| Process(id.parse().unwrap())).collect();
    ids[0].wait_until_patched();
    let children = ids[1].children();
    reopt.send("");
    wait_until("reopt to end", || !reopt.is_running());
    ids[0].assert_restored();
    children.into_iter().for_each(|child| child.signal(Signal::SIGKILL));
}

#[test]
fn a_crash_blocks_the_build_and_its_forks_have_had_the_code() {
    let (store, mut command) = (Store::new(), Command::new(Server::program()));
    let mut server = Server::start_with(&mut command);
    server.child("busy");
    Reopt::keep(server.parent().0, &format!("--children --store {}", store.path().display()));
    server.finish();
    // Its parent does not wait for it, so its status can be read on any kernel.
    let script = r#"exec 3<&0; "$0" "$1" <&3 & exec sleep 1000"#;
    let mut server = Server::start_with(store.command("").args(["sh", "-c", script]).arg(Server::program()));
    let parent = server.parent().children()[0].children()[0];
    parent.wait_until_patched();
    let child = server.child("busy");
    child.assert_runs_from_cache();
    child.signal(Signal::SIGKILL);
    parent.signal(Signal::SIGSEGV);
    server.target.stderr_line("died of SIGSEGV");
    assert!(store.list().iter().any(|it| it["reason"] == "it has crashed while optimized"));
    server.target.signal(Signal::SIGTERM);
}
