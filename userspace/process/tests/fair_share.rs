//! A thread among many rivals on one CPU.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use reopt_process::{FairShare, thread_cpu_time};
use rustix::process::getpriority_process;
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

#[test]
fn a_crowded_thread_raises_its_weight_and_its_children_do_not_inherit_that() {
    let (mut cpus, is_done) = (CpuSet::new(), AtomicBool::new(false));
    cpus.set(sched_getcpu());
    sched_setaffinity(None, &cpus).unwrap();
    rustix::process::setpriority_process(None, 0).expect("this test needs CAP_SYS_NICE");
    let (own, child) = std::thread::scope(|scope| {
        for _ in 0..12 {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let mut share = FairShare::default();
        while getpriority_process(None) == Ok(0) && thread_cpu_time() < Duration::from_secs(1) {
            share.adjust();
        }
        is_done.store(true, Ordering::Relaxed);
        (getpriority_process(None).unwrap(), Command::new("nice").output().unwrap().stdout)
    });
    assert!(own < 0, "it is at {own}; this test needs CAP_SYS_NICE");
    assert_eq!(child, b"0\n");
}
