//! Waiting for time to pass, for a request to quit, or for the target to exit.

use std::io::PipeWriter;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use crate::error::{ProcessError, Result};
use crate::process::Process;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    /// The time is up, or an extra descriptor is readable.
    Continue,
    Quit,
    TargetExited,
}

pub struct Events {
    /// Readable once it is time to quit.
    quit: OwnedFd,
}

/// Dropping it asks to quit.
pub struct Quitter(#[expect(dead_code, reason = "only its closing matters")] PipeWriter);

impl Events {
    /// From now on SIGINT, SIGTERM and SIGHUP only wake `wait`. Call it before starting any thread.
    pub fn catch_signals() -> Result<Self> {
        let quit = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
        let signals = quit.thread_block().and_then(|()| SignalFd::with_flags(&quit, SfdFlags::SFD_CLOEXEC));
        Ok(Self { quit: signals.map_err(|errno| ProcessError::system("catching signals", errno))?.into() })
    }

    /// For a thread that quits when another says so, and not on a signal.
    pub fn on_request() -> Result<(Self, Quitter)> {
        let (reader, writer) = std::io::pipe().map_err(|error| ProcessError::system("making a pipe", error))?;
        Ok((Self { quit: reader.into() }, Quitter(writer)))
    }

    /// Waits for up to `timeout`, or until `other` is readable. Returns whether it is time to quit.
    pub fn wait_for(&self, other: Option<BorrowedFd>, timeout: Duration) -> bool {
        self.wait_for_any(other.as_slice(), timeout)
    }

    pub fn wait_for_any(&self, others: &[BorrowedFd], timeout: Duration) -> bool {
        let watched = [self.quit.as_fd()].into_iter().chain(others.iter().copied());
        let mut watched: Vec<PollFd> = watched.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // An interrupted wait is merely a short one.
        let _ = ppoll(&mut watched, Some(timeout.into()), None);
        watched[0].any() == Some(true)
    }

    /// A request to quit stays pending, so every later wait reports it too.
    pub fn wait(&self, process: &Process, extra: &[BorrowedFd], timeout: Duration) -> Wake {
        let watched = [process.as_fd(), self.quit.as_fd()].into_iter().chain(extra.iter().copied());
        let mut watched: Vec<PollFd> = watched.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // An interrupted wait is merely a short one.
        let _ = ppoll(&mut watched, Some(timeout.into()), None);
        match (watched[0].any(), watched[1].any()) {
            (Some(true), _) => Wake::TargetExited,
            (_, Some(true)) => Wake::Quit,
            _ => Wake::Continue,
        }
    }
}

/// A descriptor that other threads can make readable.
pub struct Bell(EventFd);

impl Bell {
    pub fn new() -> Result<Self> {
        let made = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        made.map(Self).map_err(|errno| ProcessError::system("making an eventfd", errno))
    }

    pub fn ring(&self) {
        // It fails only if it is ringing already.
        let _ = self.0.write(1);
    }

    /// Waits for up to `timeout` for it to ring.
    pub fn wait(&self, timeout: Duration) {
        // An interrupted wait is merely a short one.
        let _ = ppoll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], Some(timeout.into()), None);
    }

    pub fn silence(&self) {
        // It fails only if it is silent already.
        let _ = self.0.read();
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
