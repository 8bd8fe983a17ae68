//! Processes in which nothing runs: asleep, stopped or frozen.

use tempfile::NamedTempFile;

use super::build;
use crate::support::{Held, Process, Reopt, Server, Target, Tuning, wait_for};

/// The program, at work, and the flags that optimize it at once from its profile.
fn profiled() -> (Target, String, NamedTempFile) {
    let (target, file) = (Target::start(build("idle_wait").program()), NamedTempFile::new().unwrap());
    Reopt::keep(target.pid(), &format!("--save {}", file.path().display()));
    Reopt::detach(target.pid()).success();
    (target, format!("--profile {}", file.path().display()), file)
}

#[track_caller]
fn keep_and_detach(process: Process, flags: &str) {
    Reopt::keep(process.0, flags);
    assert!(process.is_patched());
    Reopt::detach(process.0).success();
    process.assert_restored();
}

/// No thread of it can be borrowed, since a timed `epoll_wait` fails or starts afresh once it is interrupted.
#[test]
fn detach_leaves_a_timed_epoll_wait_exact_on_defaults() {
    let mut target = Target::start(build("idle_wait").program());
    let (pid, process) = (target.pid(), target.process());
    Tuning::Default.attach(pid, "--keep").finish().success();
    assert_eq!(target.ask("input"), "waiting");
    let sleeper = process.sleepers("asleep", 1);
    assert!(process.is_patched());
    Tuning::Default.start(&format!("detach -p {pid}")).finish().success();
    process.assert_text_is_original();
    sleeper.assert_none_woke();
    assert_eq!(target.ask("go on"), "done");
    process.assert_leaves_cache();
    target.assert_same_output_as_untouched();
}

#[test]
fn nothing_is_installed_at_the_cost_of_a_timed_epoll_wait() {
    let (mut target, profile, _file) = profiled();
    assert_eq!(target.ask("input"), "waiting");
    let sleeper = target.process().sleepers("asleep", 1);
    Reopt::attach(target.pid(), &format!("{profile} -d 500ms")).finish().success();
    target.process().assert_text_is_original();
    sleeper.assert_none_woke();
    assert_eq!(target.ask("go on"), "done");
    keep_and_detach(target.process(), &profile);
    target.assert_same_output_as_untouched();
}

#[test]
fn a_borrowed_thread_goes_back_to_its_wait() {
    let (mut target, profile, _file) = profiled();
    for call in ["read", "epoll_wait", "accept", "wait4"] {
        assert_eq!(target.ask(call), "waiting");
        target.process().sleepers("asleep", 1);
        keep_and_detach(target.process(), &profile);
        assert_eq!(target.ask("go on"), "done", "{call}");
    }
    target.assert_same_output_as_untouched();
}

/// The visits go on until the call returns, so a timeout that started afresh with each would never end.
#[test]
fn a_borrowed_thread_keeps_its_timeout() {
    let (mut target, profile, _file) = profiled();
    let mut milliseconds = 400;
    for call in ["nanosleep", "futex", "poll", "select"] {
        wait_for("three visits to fit in one wait", || {
            assert_eq!(target.ask(&format!("{call} {milliseconds}")), "waiting");
            let mut visits = 0;
            wait_for(&format!("{call} to time out"), || {
                keep_and_detach(target.process(), &profile);
                visits += 1;
                target.stdout_line_so_far("= done")
            });
            milliseconds *= if visits > 3 { 1 } else { 2 };
            (visits > 3).then_some(())
        });
    }
    target.assert_same_output_as_untouched();
}

#[test]
fn stopped_and_frozen_members_hold_up_neither_a_family_nor_its_restoring() {
    let mut server = Server::start();
    let [parent, stopped, frozen] = [server.parent(), server.child("busy"), server.child("busy")];
    let reopt = Reopt::start(&format!("attach -p {} --children", parent.0));
    [stopped, frozen].into_iter().for_each(Process::assert_runs_from_cache);
    [parent, stopped, frozen].into_iter().for_each(Process::wait_until_patched);
    let held = Held::new([stopped, frozen]);
    let started = server.child("exec");
    started.assert_runs_from_cache();
    held.assert_not_waited_for(|| reopt.interrupt());
    [parent, stopped, frozen, started].into_iter().for_each(Process::assert_text_is_original);
    held.release();
    server.finish();
}

#[test]
fn members_that_are_stopped_or_frozen_from_the_start_are_passed_over() {
    let mut server = Server::start();
    let [parent, stopped, frozen] = [server.parent(), server.child("busy"), server.child("busy")];
    let (held, busy) = (Held::new([stopped, frozen]), server.child("busy"));
    // A wait for the budget would look like one for them.
    let reopt = Reopt::start(&format!("attach -p {} --children --max-overhead 100%", parent.0));
    parent.wait_until_patched();
    busy.assert_runs_from_cache();
    // By its turn, all that are older have had theirs.
    held.assert_not_waited_for(|| server.child("exec").wait_until_patched());
    [stopped, frozen].into_iter().for_each(Process::assert_untouched);
    held.assert_not_waited_for(|| reopt.interrupt());
    [parent, busy].into_iter().for_each(Process::assert_restored);
    held.release();
    server.finish();
}

#[test]
fn detach_and_record_restore_stopped_and_frozen_processes() {
    let (mut server, file) = (Server::start(), NamedTempFile::new().unwrap());
    let members = [(); 4].map(|()| server.child("busy"));
    let [kept, recorded] = [[members[0], members[1]], [members[2], members[3]]];
    kept.into_iter().for_each(|process| drop(Reopt::keep(process.0, "")));
    let first = Held::new(kept);
    let recorders = recorded.map(|process| {
        let recorder = Reopt::start(&format!("record --exact -p {} -o {}", process.0, file.path().display()));
        process.assert_runs_from_cache();
        recorder
    });
    let second = Held::new(recorded);
    assert!(members.iter().all(|member| member.is_patched()));
    first.assert_not_waited_for(|| kept.map(|process| Reopt::detach(process.0).success()));
    second.assert_not_waited_for(|| recorders.map(Reopt::interrupt));
    members.into_iter().for_each(Process::assert_text_is_original);
    first.release();
    second.release();
    server.finish();
}
