//! Keeping the CPU while the target waits for us.

/// Makes the calling thread real-time, if we have the right, so that neither the threads that it wakes nor other
/// programs stretch a pause. The thread must be short-lived and must sleep, not spin, when it waits.
pub(crate) fn raise() {
    let lowest = libc::sched_param { sched_priority: 1 };
    // SAFETY: both calls act on this thread alone, and the kernel only reads `lowest`. musl's wrapper for the second
    // always fails, hence the raw call.
    unsafe {
        libc::prctl(libc::PR_SET_TIMERSLACK, 1usize);
        libc::syscall(libc::SYS_sched_setscheduler, 0, libc::SCHED_FIFO, &raw const lowest);
    }
}
