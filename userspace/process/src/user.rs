//! Acting on files with another user's rights.

use std::io;

use nix::errno::Errno;
use nix::unistd::{Gid, Uid, geteuid, setfsgid, setfsuid};

pub fn effective_user() -> u32 {
    geteuid().as_raw()
}

/// Runs `work` with no more rights to files than this user and group have. Only root has more to give up.
pub fn as_user<T: Send>(user: u32, group: u32, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    if !geteuid().is_root() || user == 0 {
        return work();
    }
    let lowered = || {
        // SAFETY: an empty list is not read. Unlike libc's wrapper, the system call changes this thread alone.
        Errno::result(unsafe { libc::syscall(libc::SYS_setgroups, 0usize, 0usize) })?;
        // These report no failure, but a second call returns what the first has set.
        let set = || (setfsgid(Gid::from_raw(group)).as_raw(), setfsuid(Uid::from_raw(user)).as_raw());
        set();
        if set() == (group, user) { work() } else { Err(Errno::EPERM.into()) }
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, lowered)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
