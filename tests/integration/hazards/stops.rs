//! What having one thread stopped, and made to run system calls, must not change in a process that is at work.

use std::process::Command;

use super::{build, meet, survives};
use crate::support::{Build, REOPT, Reopt, Signal, Target, Tuning, wait_until};

/// A way to profile or optimize a process, with many stops, and leave it again.
#[derive(Clone, Copy)]
enum Visit {
    Attach,
    /// With no right to run in real time, `reopt` cannot preempt a thread, and has a signal sent to it instead.
    AttachBySignal,
    Record,
}

impl Visit {
    #[track_caller]
    fn start(self, arguments: &str) -> Reopt {
        let Self::AttachBySignal = self else { return Tuning::Restless.start(arguments) };
        let mut command = Tuning::Restless.command("prlimit");
        command.args(["--rtprio=0", "setpriv", "--bounding-set=-sys_nice", REOPT]);
        Reopt::spawn(command.args(arguments.split_whitespace()))
    }

    #[track_caller]
    fn pay(self, target: &mut Target) {
        let (pid, process) = (target.pid(), target.process());
        match self {
            Self::Attach | Self::AttachBySignal => {
                let mut reopt = self.start(&Tuning::Restless.attach_arguments(pid, ""));
                reopt.wait_until_optimized();
                target.assert_met_both_caches();
                process.wait_for_swaps(20);
                reopt.interrupt();
                process.assert_restored();
                // So short a round can count nothing on a busy machine, and then there is nothing to keep.
                let arguments = Tuning::Restless.attach_arguments(pid, "--keep --json");
                let mut runs = std::iter::repeat_with(|| self.start(&arguments).finish().success().json()).take(3);
                let summary = runs.find(|it| it["functions_copied"] != 0).expect("no round has counted anything");
                assert_eq!(summary["ending"], "kept", "{summary}");
                assert!(Reopt::detach(pid).success().stdout.starts_with("Restored"));
            }
            Self::Record => {
                let file = tempfile::NamedTempFile::new().unwrap();
                for flags in ["", "--exact"] {
                    let before = target.ask_numbers("met")[0];
                    let reopt = self.start(&format!("record -p {pid} {flags} -o {}", file.path().display()));
                    wait_until("it to be counted", || target.ask_numbers("met")[0] > before + 100);
                    reopt.interrupt();
                }
            }
        }
        process.assert_restored();
    }
}

fn start(name: &str, arguments: &[&str]) -> Target {
    Target::start_command(Command::new(build(name).program()).args(arguments))
}

fn no_sleeper_wakes(count: usize, visit: impl FnOnce(&mut Target)) {
    let mut target = start("sleepers", &[&count.to_string()]);
    let sleepers = target.process().sleepers("asleep", count);
    visit(&mut target);
    sleepers.assert_none_woke();
    target.assert_same_output_as_untouched();
}

#[test]
fn none_of_two_thousand_sleepers_wakes_on_defaults() {
    no_sleeper_wakes(2000, |target| {
        let mut reopt = Tuning::Default.optimize(target.pid(), "--json");
        target.assert_met_both_caches();
        reopt.progress("95% interval");
        assert!(reopt.interrupt().json()["pauses"].as_u64() > Some(0));
        target.process().assert_restored();
    });
}

#[test]
fn sleepers_under_attach() {
    no_sleeper_wakes(50, |target| Visit::Attach.pay(target));
}

#[test]
fn sleepers_under_attach_by_signal() {
    no_sleeper_wakes(50, |target| Visit::AttachBySignal.pay(target));
}

#[test]
fn sleepers_under_record() {
    no_sleeper_wakes(2000, |target| Visit::Record.pay(target));
}

#[test]
fn more_threads_than_descriptors_are_refused_with_the_remedy() {
    let target = start("sleepers", &["300"]);
    let mut command = Tuning::Short.command("prlimit");
    command.args(["--nofile=200", "setpriv", "--bounding-set=-sys_resource", REOPT, "attach", "-p"]);
    Reopt::spawn(command.arg(target.pid().to_string())).finish().failure("raise its hard limit");
    target.process().assert_untouched();
    target.assert_same_output_as_untouched();
}

/// A wait that is never woken cannot have been restarted either, so its timeout is exact.
fn blocking_calls(visit: Visit) {
    let mut target = start("blocking_calls", &[]);
    let calls = target.ask_numbers("count")[0];
    let sleepers = target.process().sleepers("long ", calls as usize);
    visit.pay(&mut target);
    let timeouts = target.ask_numbers("count")[1];
    wait_until("each call to time out again", || target.ask_numbers("count")[1] > timeouts + 1);
    sleepers.assert_none_woke();
    target.assert_same_output_as_untouched();
}

#[test]
fn blocking_calls_under_attach() {
    blocking_calls(Visit::Attach);
}

#[test]
fn blocking_calls_under_attach_by_signal() {
    blocking_calls(Visit::AttachBySignal);
}

#[test]
fn blocking_calls_under_record() {
    blocking_calls(Visit::Record);
}

/// `tests/programs/hazards/transfers.c` lists the ways.
fn transfers(way: &str, visit: Visit) {
    let mut target = start("transfers", &[way]);
    let before = target.ask_numbers("count")[0];
    visit.pay(&mut target);
    wait_until("more transfers of each kind", || target.ask_numbers("count")[0] > before + 2);
    target.assert_same_output_as_untouched();
}

#[test]
fn transfers_of_other_threads_under_attach() {
    transfers("aside", Visit::Attach);
}

#[test]
fn transfers_of_other_threads_under_record() {
    transfers("aside", Visit::Record);
}

#[test]
fn transfers_of_the_busy_thread_under_attach() {
    transfers("busy", Visit::Attach);
}

#[test]
fn transfers_of_the_busy_thread_under_attach_by_signal() {
    transfers("busy", Visit::AttachBySignal);
}

#[test]
fn transfers_of_the_busy_thread_under_record() {
    transfers("busy", Visit::Record);
}

#[test]
fn a_thread_that_runs_on_while_we_are_held_up_is_stopped_before_its_transfer() {
    let target = start("transfers", &["traced"]);
    let mut command = Tuning::Restless.reopt(&Tuning::Restless.attach_arguments(target.pid(), ""));
    command.env("LD_PRELOAD", Build::new("death/sabotage.c").library("sabotage.so")).env("SABOTAGE", "stall 3");
    let mut reopt = Reopt::spawn(&mut command);
    reopt.wait_until_optimized();
    assert!(target.finish_unharmed(reopt).stderr.matches("sabotaged").count() > 3);
}

#[test]
fn workers_that_block_every_signal_under_attach() {
    transfers("masked", Visit::Attach);
}

#[test]
fn workers_that_block_every_signal_under_record() {
    transfers("masked", Visit::Record);
}

#[test]
fn handlers_for_sigurg_and_sigwinch_under_attach() {
    transfers("handled", Visit::Attach);
}

#[test]
fn handlers_for_sigurg_and_sigwinch_under_record() {
    transfers("handled", Visit::Record);
}

/// No signal can serve, so `reopt` may well get nowhere. It must not use one all the same.
#[test]
fn blocked_and_handled_signals_are_not_sent() {
    for way in ["masked", "handled"] {
        let mut target = start("transfers", &[way]);
        let mut reopt = Visit::AttachBySignal.start(&Tuning::Restless.attach_arguments(target.pid(), ""));
        reopt.progress("counting the code");
        target.process().samples(1000);
        target.ask("count");
        reopt.interrupt();
        target.process().assert_text_is_original();
        target.assert_same_output_as_untouched();
    }
}

fn uring_worker(visit: Visit) {
    let mut target = start("uring_worker", &[]);
    let worker = target.process().sleepers("iou-wrk-", 1);
    visit.pay(&mut target);
    worker.assert_none_woke();
    assert_eq!(target.ask("seven b"), "7");
    target.assert_same_output_as_untouched();
}

#[test]
fn uring_worker_under_attach() {
    uring_worker(Visit::Attach);
}

#[test]
fn uring_worker_under_record() {
    uring_worker(Visit::Record);
}

/// A tracer that waits for the wrong thread deadlocks with an exec, which waits for it to reap the others.
/// Starts `reopt` again for as long as it ends before the program has seen it often enough.
fn exec_in_thread(visit: Visit, who: &str, arguments: &str) {
    for sighting in [1, 2, 5] {
        let mut target = start("exec_in_thread", &[who, &sighting.to_string()]);
        wait_until("the program to start anew", || {
            visit.start(&format!("{arguments} -p {}", target.pid())).finish().success();
            target.stdout_line_so_far("ready").is_some()
        });
        target.assert_works_on();
        assert!(target.process().runs_free());
        assert!(Reopt::detach(target.pid()).success().stdout.contains("no patches"));
        target.process().assert_restored();
        assert_eq!(target.finish().success().stderr, "");
    }
}

/// The program's busy threads leave no CPU to spare, so within a budget a short attach may make no stop at all.
const SHORT_ATTACH: &str = "attach --wait -d 5s --max-overhead 100%";

#[test]
fn exec_in_thread_under_attach() {
    exec_in_thread(Visit::Attach, "other", SHORT_ATTACH);
}

/// Only here does a thread run on while it is traced.
#[test]
fn exec_in_thread_under_attach_by_signal() {
    for who in ["self", "other"] {
        exec_in_thread(Visit::AttachBySignal, who, SHORT_ATTACH);
    }
}

#[test]
fn exec_in_thread_under_record() {
    let file = tempfile::NamedTempFile::new().unwrap();
    exec_in_thread(Visit::Record, "other", &format!("record -d 1s -o {}", file.path().display()));
}

#[test]
fn held_lock() {
    survives(build("held_lock"));
}

#[test]
fn signals_and_threads_during_stops() {
    let mut target = start("signals_during_stop", &[]);
    Visit::Attach.pay(&mut target);
    assert_eq!(target.ask("signals"), "all came");
    target.assert_same_output_as_untouched();
}

#[test]
fn a_stopped_process_is_restored_and_stays_stopped() {
    let (mut target, reopt) = meet(build("signals_during_stop").program());
    let process = target.process();
    process.stop();
    reopt.interrupt();
    process.assert_text_is_original();
    // A thread that was held just then is briefly runnable on its way back to its own stop.
    wait_until("it to be stopped still", || process.threads().values().all(|thread| thread.state == 'T'));
    target.signal(Signal::SIGCONT);
    assert_eq!(target.ask("signals"), "all came");
    target.assert_same_output_as_untouched();
}

#[test]
fn a_thread_that_cannot_stop_holds_nothing_up() {
    let mut target = start("signals_during_stop", &[]);
    assert_eq!(target.ask("stick"), "stuck");
    Visit::Attach.pay(&mut target);
    target.send("unstick");
    assert_eq!(target.ask("signals"), "all came");
    target.assert_same_output_as_untouched();
}
