//! The scheduling of our own threads.

use rustix::thread::{CpuSet, sched_setaffinity};

/// Makes the calling thread real-time, if we have the right, so that neither the thread that it wakes nor other
/// programs stretch a stop. The thread must be short-lived and must sleep, not spin, when it waits.
pub(crate) fn raise() -> bool {
    let lowest = libc::sched_param { sched_priority: 1 };
    // SAFETY: both calls act on this thread alone, and the kernel only reads `lowest`. musl's wrapper for the second
    // always fails, hence the raw call.
    unsafe {
        libc::prctl(libc::PR_SET_TIMERSLACK, 1usize);
        libc::syscall(libc::SYS_sched_setscheduler, 0, libc::SCHED_FIFO, &raw const lowest) == 0
    }
}

/// Undoes `raise`.
pub(crate) fn lower() {
    let none = libc::sched_param { sched_priority: 0 };
    // SAFETY: both calls act on this thread alone, and the kernel only reads `none`.
    unsafe {
        if libc::syscall(libc::SYS_sched_getscheduler, 0) == libc::SCHED_FIFO.into() {
            libc::syscall(libc::SYS_sched_setscheduler, 0, libc::SCHED_OTHER, &raw const none);
        }
    }
}

/// Has the threads and processes that the calling thread starts begin with no raised weight. False if it is under some
/// other policy than the usual one, which somebody has chosen for it.
pub(crate) fn keep_from_children() -> bool {
    let (none, kept) = (libc::sched_param { sched_priority: 0 }, libc::SCHED_OTHER | libc::SCHED_RESET_ON_FORK);
    // SAFETY: both calls act on this thread alone, and the kernel only reads `none`.
    unsafe {
        libc::syscall(libc::SYS_sched_getscheduler, 0) | i64::from(libc::SCHED_RESET_ON_FORK) == kept.into()
            && libc::syscall(libc::SYS_sched_setscheduler, 0, kept, &raw const none) == 0
    }
}

/// Keeps the calling thread on one CPU, if it may run there.
pub(crate) fn pin(cpu: i32) -> bool {
    let Some(cpu) = usize::try_from(cpu).ok().filter(|&cpu| cpu < CpuSet::MAX_CPU) else { return false };
    let mut set = CpuSet::new();
    set.set(cpu);
    sched_setaffinity(None, &set).is_ok()
}
