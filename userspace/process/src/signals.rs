//! Signals for a controller with several threads, any of which may be holding a process.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use crate::error::{ProcessError, Result};

/// Held for reading while a thread is stopped.
static STOPPING: RwLock<()> = RwLock::new(());

const STOPS: [Signal; 3] = [Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU];

/// Signals that only wake [`wait`](Self::wait). It must be made before any thread.
pub struct Signals(SignalFd);

#[derive(Clone, Copy, Debug)]
pub struct Caught {
    number: i32,
    /// `None` for the kernel.
    sender: Option<i32>,
}

impl Signals {
    /// SIGINT, SIGTERM, SIGHUP, and the stops of job control.
    pub fn for_service() -> Result<Self> {
        Self::catch([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP].into_iter().chain(STOPS).collect())
    }

    pub fn all() -> Result<Self> {
        Self::catch(SigSet::all())
    }

    fn catch(set: SigSet) -> Result<Self> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let caught = set.thread_block().and_then(|()| SignalFd::with_flags(&set, flags));
        caught.map(Self).map_err(|errno| ProcessError::system("catching signals", errno))
    }

    /// Waits for a signal, for one of `others` to be readable, or for `timeout`.
    pub fn wait(&self, others: &[BorrowedFd], timeout: Duration) -> Option<Caught> {
        let watched = others.iter().copied().chain([self.0.as_fd()]);
        let mut watched: Vec<PollFd> = watched.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // An interrupted wait is merely a short one.
        let _ = ppoll(&mut watched, Some(timeout.into()), None);
        let info = self.0.read_signal().ok()??;
        let sender = (info.ssi_code != libc::SI_KERNEL).then_some(info.ssi_pid as i32);
        Some(Caught { number: info.ssi_signo as i32, sender })
    }
}

impl Caught {
    pub fn is_hangup(self) -> bool {
        self.number == libc::SIGHUP
    }

    /// If it asks us to stop, as Ctrl-Z does: stops as soon as we hold no thread, and returns true once continued.
    pub fn obey_stop(self) -> bool {
        let is_stop = STOPS.iter().any(|&stop| stop as i32 == self.number);
        if is_stop {
            let _nobody_stopped = STOPPING.write().unwrap_or_else(PoisonError::into_inner);
            // Raising a valid signal cannot fail.
            let _ = raise(Signal::SIGSTOP);
        }
        is_stop
    }

    /// Sends it on to a child that has not been waited for, unless it concerns us alone or the child has had it too.
    pub fn pass_on(self, child: i32) {
        let is_ours = self.number == libc::SIGCHLD || self.sender == Some(std::process::id() as i32);
        // A terminal signals its whole foreground group, except that a hang-up goes to the session's leader.
        let to_both = [libc::SIGINT, libc::SIGQUIT, libc::SIGWINCH, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];
        let has_it = self.sender.map_or(to_both.contains(&self.number), |sender| sender == child);
        if !is_ours && !has_it {
            // SAFETY: kill takes two integers and touches no memory. nix's wrapper cannot send real-time signals.
            unsafe { libc::kill(child, self.number) };
        }
    }
}

/// Keeps Ctrl-Z and terminal output from stopping us while it lives, as they must not while we hold a thread.
pub(crate) struct NoJobControl {
    mask: Option<SigSet>,
    _stopping: RwLockReadGuard<'static, ()>,
}

impl NoJobControl {
    pub(crate) fn new() -> Self {
        let mask = SigSet::from_iter(STOPS).thread_swap_mask(SigmaskHow::SIG_BLOCK).ok();
        Self { mask, _stopping: STOPPING.read().unwrap_or_else(PoisonError::into_inner) }
    }
}

impl Drop for NoJobControl {
    fn drop(&mut self) {
        // Setting a mask that the kernel gave us cannot fail.
        let _ = self.mask.map(|before| before.thread_set_mask());
    }
}
