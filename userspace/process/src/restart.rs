//! Hiding our stop from a thread that it woke out of a wait.
//!
//! The kernel restarts most calls by itself, with the time that they have left. Those in `FAIL_ON_STOP` we restart, and
//! they begin their timeouts again. So that frequent stops cannot put a timeout off for ever, the first restart leaves
//! the time in the upper half of the call's number, which the kernel ignores and which the thread's next call
//! overwrites. A stop that finds the whole timeout gone since then ends the call as the timeout would have.

use std::sync::OnceLock;
use std::time::Duration;

use libc::user_regs_struct;
use nix::time::{ClockId, clock_gettime};

use crate::descriptor::Socket;
use crate::{Syscall, Target, seccomp};

/// The kernel's codes for "restart this system call unless a signal handler runs".
pub(crate) const RESTART_CODES: [i64; 3] = [-512, -513, RESTART_NO_HANDLER];
pub(crate) const RESTART_NO_HANDLER: i64 = -514;
/// The code for "go on with `restart_syscall`".
pub(crate) const RESTART_WITH_BLOCK: i64 = -516;
const SYS_IO_PGETEVENTS: i64 = 333;
/// Stamps are milliseconds, and wrap before they could make the number negative.
const STAMPS: u64 = (1 << 31) - 1;

/// Calls that a mere stop can end with EINTR before they have done anything, where the kernel does not restart them.
const FAIL_ON_STOP: [i64; 21] = [
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_io_getevents,
    libc::SYS_io_uring_enter,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_connect,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_recvmmsg,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
];

/// The system call that a stopped thread is in, or a negative number.
pub(crate) fn call_number(registers: &user_regs_struct) -> i64 {
    i64::from(registers.orig_rax as i32)
}

pub(crate) fn arguments(registers: &user_regs_struct) -> [u64; 6] {
    [registers.rdi, registers.rsi, registers.rdx, registers.r10, registers.r8, registers.r9]
}

/// The registers with which a thread goes on as if it had not been stopped, if they differ from those that it has. If a
/// signal handler runs first, its call still ends with EINTR.
pub(crate) fn resume(target: &Target, tid: i32, registers: &user_regs_struct) -> Option<user_regs_struct> {
    let (number, result) = (call_number(registers), registers.rax as i64);
    let restarted = user_regs_struct { rax: RESTART_NO_HANDLER as u64, ..*registers };
    if number >= 0 && result == RESTART_WITH_BLOCK {
        // A seccomp filter may kill for a call that the program never makes itself. The program's own is safe.
        let call =
            Syscall { name: "restart_syscall", number: libc::SYS_restart_syscall, arguments: arguments(registers) };
        return seccomp::check(target, tid, &call, registers.rip).is_err().then_some(restarted);
    }
    let failed = result == -i64::from(libc::EINTR) && FAIL_ON_STOP.contains(&number);
    if !failed && (number, result) != (SYS_IO_PGETEVENTS, RESTART_NO_HANDLER) {
        return None;
    }
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).ok().filter(|_| kernel_ignores_upper_half());
    let Some(now) = now.map(|now| Duration::from(now).as_millis() as u64 % STAMPS + 1) else { return Some(restarted) };
    let stamp = registers.orig_rax >> 32 & STAMPS;
    if stamp == 0 {
        return Some(user_regs_struct { orig_rax: now << 32 | number as u64, ..restarted });
    }
    let waited = Duration::from_millis((now + STAMPS - stamp) % STAMPS);
    Some(match timeout(target, tid, registers) {
        Some((timeout, errno)) if waited > timeout => user_regs_struct { rax: -i64::from(errno) as u64, ..*registers },
        _ => restarted,
    })
}

/// True from Linux 5.14 on.
fn kernel_ignores_upper_half() -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    // SAFETY: this is getpid, or else no call at all.
    *ANSWER.get_or_init(|| unsafe { libc::syscall(1 << 32 | libc::SYS_getpid) } > 0)
}

/// How long the thread's call waits, and the error with which it then ends, or zero.
fn timeout(target: &Target, tid: i32, registers: &user_regs_struct) -> Option<(Duration, i32)> {
    const EXTENDED_ARGUMENT: u64 = 1 << 3;
    const ABSOLUTE_OR_REGISTERED: u64 = 3 << 5;
    let word = |base: u64, offset: u64| target.read_u64(base.checked_add(offset).filter(|_| base != 0)?).ok();
    let timespec = |at: u64| Duration::from_secs(word(at, 0)?).checked_add(Duration::from_nanos(word(at, 8)?));
    let socket = |option| Socket::borrow(target, tid, registers.rdi as i32)?.timeout(option);
    Some(match call_number(registers) {
        libc::SYS_epoll_wait | libc::SYS_epoll_pwait => {
            (Duration::from_millis(u64::try_from(registers.r10 as i32).ok()?), 0)
        }
        libc::SYS_epoll_pwait2 => (timespec(registers.r10)?, 0),
        libc::SYS_io_getevents | SYS_IO_PGETEVENTS => (timespec(registers.r8)?, 0),
        libc::SYS_semtimedop => (timespec(registers.r10)?, libc::EAGAIN),
        libc::SYS_rt_sigtimedwait => (timespec(registers.rdx)?, libc::EAGAIN),
        libc::SYS_io_uring_enter
            if registers.r10 & (EXTENDED_ARGUMENT | ABSOLUTE_OR_REGISTERED) == EXTENDED_ARGUMENT =>
        {
            (timespec(word(registers.r8, 16)?)?, libc::ETIME)
        }
        libc::SYS_io_uring_enter | libc::SYS_semop => return None,
        libc::SYS_connect => {
            let socket = Socket::borrow(target, tid, registers.rdi as i32)?;
            (socket.timeout(libc::SO_SNDTIMEO)?, if socket.is_local() { libc::EAGAIN } else { libc::EINPROGRESS })
        }
        libc::SYS_write | libc::SYS_writev | libc::SYS_sendto | libc::SYS_sendmsg | libc::SYS_sendmmsg => {
            (socket(libc::SO_SNDTIMEO)?, libc::EAGAIN)
        }
        _ => (socket(libc::SO_RCVTIMEO)?, libc::EAGAIN),
    })
}
