//! What being stopped, and being made to run a system call, must not change.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use reopt_process::Syscall;

use super::{build, meet, survives};
use crate::support::{PATIENCE, Reopt, Signal, Target, wait_until};

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Each call must time out although it is stopped, and made to map a page, far more often than its timeout.
#[track_caller]
fn waits_survive_stops(calls: &[&str]) {
    let mut target = Target::start(build("interrupted_wait").program());
    let (padding, done) = (target.ask_numbers("padding")[0], AtomicBool::new(false));
    let process = reopt_process::Target::open(target.pid()).unwrap();
    std::thread::scope(|scope| {
        let stopper = scope.spawn(|| {
            let mut pages = 0;
            while !done.load(Relaxed) {
                let (mapped, _) = process.pause(PATIENCE, |paused| paused.syscall(padding, &Syscall::map_code_page()));
                pages += usize::from(matches!(mapped, Ok(Ok(_))));
                std::thread::sleep(Duration::from_millis(10));
            }
            pages
        });
        let stop = SetOnDrop(&done);
        for call in calls {
            assert_eq!(target.ask(call), "timed out", "{call}");
        }
        drop(stop);
        assert!(stopper.join().unwrap() > calls.len());
    });
    target.process().assert_text_is_original();
    target.finish().success();
}

#[test]
fn interrupted_wait_that_the_kernel_does_not_restart() {
    waits_survive_stops(&["epoll_wait", "epoll_pwait2", "sigtimedwait", "io_getevents", "semtimedop", "recv", "send"]);
}

#[test]
fn interrupted_wait_that_the_kernel_restarts() {
    waits_survive_stops(&["read", "nanosleep", "futex", "poll", "select"]);
}

#[test]
fn short_transfer() {
    let (mut target, reopt) = meet(build("short_transfer").flags("-fexceptions").program());
    target.ask("sip");
    reopt.interrupt();
    target.ask("sip");
    Reopt::attach(target.pid(), "--keep").finish().success();
    target.ask("sip");
    Reopt::detach(target.pid()).success();
    assert_eq!(target.ask("finish"), "write 4194304 send 4194304 recv 4194304 epoll_wait 1 cleaned 1");
    target.assert_same_output_as_untouched();
}

#[test]
fn held_lock() {
    survives(build("held_lock"));
}

#[test]
fn signals_and_threads_during_stops() {
    let (mut target, reopt) = meet(build("signals_during_stop").program());
    reopt.interrupt();
    assert_eq!(target.ask("signals"), "all came");
    target.assert_same_output_as_untouched();
}

#[test]
fn a_stopped_process_stays_stopped() {
    let (mut target, reopt) = meet(build("signals_during_stop").program());
    let process = target.process();
    target.signal(Signal::SIGSTOP);
    wait_until("it to stop", || process.status("State").starts_with('T'));
    reopt.interrupt();
    process.assert_text_is_original();
    // On its way from our stop back to its own it is briefly runnable.
    wait_until("it to be stopped still", || process.status("State").starts_with('T'));
    target.signal(Signal::SIGCONT);
    assert_eq!(target.ask("signals"), "all came");
    target.assert_same_output_as_untouched();
}

#[test]
fn a_thread_that_will_not_stop_times_the_pause_out() {
    let mut target = Target::start(build("signals_during_stop").program());
    assert_eq!(target.ask("stick"), "stuck");
    let mut reopt = Reopt::attach(target.pid(), "--max-pause 200ms");
    reopt.progress("a thread did not stop in time");
    target.process().assert_untouched();
    target.send("unstick");
    reopt.wait_until_optimized();
    target.assert_met_both_caches();
    assert_eq!(target.ask("signals"), "all came");
    target.finish_unharmed(reopt);
}
