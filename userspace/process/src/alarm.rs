//! A time limit for a system call that has none of its own.

use std::sync::LazyLock;
use std::time::Duration;

use nix::sys::signal::{SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use nix::unistd::gettid;

/// It is ignored by default, so handling it changes nothing else. The thread must block it.
pub(crate) const WAKE: Signal = Signal::SIGURG;

/// Rings for the thread that started it.
pub(crate) struct Alarm(#[expect(dead_code, reason = "dropping it stops it")] Timer);

impl Alarm {
    pub fn every(period: Duration) -> nix::Result<Self> {
        extern "C" fn nothing(_: libc::c_int) {}
        // SAFETY: the handler does nothing.
        static HANDLED: LazyLock<nix::Result<()>> = LazyLock::new(|| unsafe {
            sigaction(WAKE, &SigAction::new(SigHandler::Handler(nothing), SaFlags::empty(), SigSet::empty())).map(drop)
        });
        (*HANDLED)?;
        SigSet::from(WAKE).thread_block()?;
        let to_us = SigevNotify::SigevThreadId { signal: WAKE, thread_id: gettid().as_raw(), si_value: 0 };
        let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(to_us))?;
        timer.set(Expiration::Interval(period.into()), TimerSetTimeFlags::empty())?;
        Ok(Self(timer))
    }

    /// A system call in `call` fails with EINTR when this thread's alarm next rings.
    pub fn interrupting<T>(call: impl FnOnce() -> T) -> T {
        // Changing the mask of a valid signal cannot fail.
        let _ = SigSet::from(WAKE).thread_unblock();
        let outcome = call();
        let _ = SigSet::from(WAKE).thread_block();
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::io::{ErrorKind, Read};

    use super::*;

    #[test]
    fn it_ends_each_wait_that_would_last_for_ever() {
        let (_alarm, (mut reader, _writer)) =
            (Alarm::every(Duration::from_millis(5)).unwrap(), std::io::pipe().unwrap());
        for _ in 0..3 {
            assert_eq!(Alarm::interrupting(|| reader.read(&mut [0])).unwrap_err().kind(), ErrorKind::Interrupted);
        }
    }
}
