//! What the cache takes, the program cannot have: limits on memory, locking, and the address space beside the cache.

use std::path::PathBuf;
use std::process::Command;

use super::{build, meet, meet_with};
use crate::support::{Cgroup, Reopt, Target, Tuning};

const MB: u64 = 1 << 20;

fn program(flags: &str) -> PathBuf {
    build("memory_limits").flags(flags).program()
}

/// Without the capability that lifts the limit on locked memory.
fn limited(limit: &str, flags: &str) -> Target {
    let arguments = ["--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock", "prlimit", limit];
    Target::start_command(Command::new("setpriv").args(arguments).arg(program(flags)))
}

#[track_caller]
fn assert_refused(target: &Target, reason: &str) {
    let size = target.process().status_bytes("VmSize");
    Reopt::attach(target.pid(), "").finish().failure(reason);
    let doctor = Reopt::run(&format!("doctor -p {}", target.pid()));
    assert!(doctor.stdout.contains(reason), "{doctor:?}");
    target.process().assert_untouched();
    assert_eq!(target.process().status_bytes("VmSize"), size);
}

#[test]
fn a_process_near_a_limit_is_left_alone() {
    for (limit, flags, reason, command, answer) in [
        (format!("--data={}", 256 * MB), "", "ulimit -d", "take 250", "250"),
        (format!("--as={}", 2048 * MB), "", "ulimit -v", "take 2030", "2030"),
        (format!("--memlock={}", 8 * MB), "-DLOCKS", "ulimit -l", "lock", "0"),
    ] {
        let mut target = limited(&limit, flags);
        assert_refused(&target, reason);
        assert_eq!(target.ask(command), answer);
        target.assert_same_output_as_untouched();
    }
}

#[test]
fn a_process_with_room_under_its_limit_keeps_nearly_all_of_it() {
    for (limit, megabytes) in [("--data", 1024), ("--as", 8192)] {
        let mut target = limited(&format!("{limit}={}", megabytes * MB), "");
        let reopt = Reopt::optimize(target.pid(), "");
        target.assert_met_both_caches();
        let wanted = (megabytes - megabytes / 100).to_string();
        assert_eq!(target.ask(&format!("take {wanted}")), wanted);
        target.finish_unharmed(reopt);
    }
}

#[test]
fn a_limit_on_locked_memory_does_not_bind_a_program_that_cannot_lock_it_all() {
    let mut target = limited(&format!("--memlock={}", 8 * MB), "");
    let reopt = Reopt::optimize(target.pid(), "");
    target.assert_met_both_caches();
    target.finish_unharmed(reopt);
}

#[test]
fn a_process_near_the_limit_of_its_cgroup_is_left_alone() {
    let group = Cgroup::with_memory(&format!("reopt-test-memory-{}", std::process::id()), 256 * MB);
    let mut target = Target::start(program(""));
    group.add(target.process());
    assert_eq!(target.ask("touch 200"), "200");
    assert_refused(&target, "cgroup's memory limit");
    assert_eq!(target.ask("touch 48"), "48");
    target.assert_same_output_as_untouched();

    let mut target = Target::start(program(""));
    group.add(target.process());
    let reopt = Reopt::optimize(target.pid(), "");
    target.assert_met_both_caches();
    assert_eq!(target.ask("touch 240"), "240");
    target.finish_unharmed(reopt);
}

#[test]
fn a_later_mlockall_locks_little_on_defaults() {
    let (mut target, reopt) = meet_with(Tuning::Default, program("-DLOCKS"));
    target.ask("lock");
    let resident = target.process().status_bytes("VmRSS");
    assert!(resident < 16 * MB, "{resident}");
    target.process().wait_for_swaps(2);
    target.finish_unharmed(reopt);
}

#[test]
fn the_cache_goes_round_what_the_program_maps_beside_it() {
    let (mut target, reopt) = meet(program(""));
    reopt.interrupt();
    let (process, text) = (target.process(), target.process().executable_text().range);
    // Next to the executable's cache come its header, its instrumented code and its optimized code.
    let near: Vec<_> = process.caches().into_iter().filter(|it| it.start.abs_diff(text.start) < 2048 * MB).collect();
    let after_counting = near.iter().skip(1).take_while(|it| it.start < near[0].start + 32 * MB).last().unwrap().end;
    target.ask(&format!("map {} {MB}", after_counting + 4096));
    let reopt = Reopt::settle(target.pid(), "");
    process.assert_runs_from_cache();
    assert!(process.read(after_counting + 4096, MB as usize).iter().all(|&byte| byte == 0x5a));
    target.finish_unharmed(reopt);
}
