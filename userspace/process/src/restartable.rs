//! The waits that a thread can be taken out of and put back into with no difference to the program.
//!
//! Such a call has done nothing so far, and has either no timeout or one that the kernel carries over.

use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use libc::user_regs_struct;
use rustix::net::sockopt::{Timeout, socket_timeout};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use crate::process::Process;
use crate::threads::Call;

/// The kernel's codes for "restart this system call unless a signal handler runs".
pub(crate) const RESTART_CODES: [i64; 3] = [-512, -513, RESTART_NO_HANDLER];
pub(crate) const RESTART_NO_HANDLER: i64 = -514;
/// The code for "go on with `restart_syscall`".
pub(crate) const RESTART_WITH_BLOCK: i64 = -516;

/// Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Restart {
    /// The kernel makes the same call again.
    Plain,
    /// The kernel keeps the time that is left.
    Timed,
    /// The kernel would return EINTR, so it has to be told to make the call again.
    OnRequest,
}

pub(crate) fn restart_of(process: &Process, tid: i32, (number, arguments): Call) -> Option<Restart> {
    let timed_if = |is_timed: bool| Some(if is_timed { Restart::Timed } else { Restart::Plain });
    let file = || fs::metadata(format!("/proc/{}/task/{tid}/fd/{}", process.pid(), arguments[0] as i32)).ok();
    let is_untimed_socket = || file().is_some_and(|file| has_no_timeout(process, arguments[0] as i32, &file));
    match number {
        libc::SYS_pause | libc::SYS_rt_sigsuspend | libc::SYS_wait4 | libc::SYS_waitid => Some(Restart::Plain),
        libc::SYS_futex => match arguments[1] as i32 & libc::FUTEX_CMD_MASK {
            libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET => timed_if(arguments[3] != 0),
            _ => None,
        },
        libc::SYS_nanosleep | libc::SYS_clock_nanosleep | libc::SYS_restart_syscall => Some(Restart::Timed),
        libc::SYS_poll | libc::SYS_ppoll | libc::SYS_select | libc::SYS_pselect6 => Some(Restart::Timed),
        libc::SYS_epoll_wait | libc::SYS_epoll_pwait => ((arguments[3] as i32) < 0).then_some(Restart::OnRequest),
        libc::SYS_epoll_pwait2 => (arguments[3] == 0).then_some(Restart::OnRequest),
        libc::SYS_read | libc::SYS_readv => file()?.file_type().is_fifo().then_some(Restart::Plain),
        libc::SYS_accept | libc::SYS_accept4 => is_untimed_socket().then_some(Restart::Plain),
        _ => None,
    }
}

/// For a thread that our stop has ended a wait of with EINTR. If a signal handler runs first, it still ends so.
pub(crate) fn requested(registers: &user_regs_struct) -> Option<user_regs_struct> {
    let is_epoll = [libc::SYS_epoll_wait, libc::SYS_epoll_pwait, libc::SYS_epoll_pwait2].map(|number| number as u64);
    (is_epoll.contains(&registers.orig_rax) && registers.rax as i64 == -i64::from(libc::EINTR))
        .then_some(user_regs_struct { rax: RESTART_NO_HANDLER as u64, ..*registers })
}

/// Whether the descriptor is a socket that waits without end.
fn has_no_timeout(process: &Process, descriptor: i32, theirs: &fs::Metadata) -> bool {
    // Receiving a socket moves it into the receiver's network class.
    let classes = |process: &str| {
        let groups = fs::read(format!("/proc/{process}/cgroup")).unwrap_or_default();
        let is_class =
            |line: &&[u8]| ["net_cls", "net_prio"].iter().any(|name| String::from_utf8_lossy(line).contains(name));
        groups.split(|&byte| byte == b'\n').filter(is_class).collect::<Vec<_>>().concat()
    };
    let borrow = || pidfd_getfd(process, descriptor, PidfdGetfdFlags::empty()).ok().map(File::from);
    theirs.file_type().is_socket()
        && classes("self") == classes(&process.pid().to_string())
        // A thread can have descriptors of its own.
        && borrow().is_some_and(|ours| {
            ours.metadata().is_ok_and(|found| found.ino() == theirs.ino())
                && socket_timeout(&ours, Timeout::Recv) == Ok(None)
        })
}
