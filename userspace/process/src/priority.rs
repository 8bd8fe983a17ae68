//! Keeping the CPU while a thread of the process waits for us.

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

/// Keeps the calling thread on one CPU, if it may run there.
pub(crate) fn pin(cpu: i32) -> bool {
    let Some(cpu) = usize::try_from(cpu).ok().filter(|&cpu| cpu < CpuSet::MAX_CPU) else { return false };
    let mut set = CpuSet::new();
    set.set(cpu);
    sched_setaffinity(None, &set).is_ok()
}
