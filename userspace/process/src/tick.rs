//! A signal that is sent once, at a moment when a given thread is running user code.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::time::TimeSpec;
use perf_event_open_sys::{bindings as perf, ioctls, perf_event_open};

/// How often the thread's clock looks whether it is in user code. In a virtual machine, each look takes some 20 µs.
const PERIOD_NANOSECONDS: u64 = 50_000;
const F_SETSIG: i32 = 10;
const F_SETOWN_EX: i32 = 15;
const F_OWNER_TID: i32 = 0;

pub(crate) struct Tick(OwnedFd);

impl Tick {
    /// Watches thread `tid`, on one `cpu` or on all, in order to send `signal` to thread `receiver`.
    pub fn new(tid: i32, cpu: Option<i32>, signal: Signal, receiver: i32) -> io::Result<Self> {
        let mut attributes = perf::perf_event_attr {
            size: size_of::<perf::perf_event_attr>() as u32,
            type_: perf::PERF_TYPE_SOFTWARE,
            config: perf::PERF_COUNT_SW_CPU_CLOCK.into(),
            ..Default::default()
        };
        attributes.__bindgen_anon_1.sample_period = PERIOD_NANOSECONDS;
        attributes.set_disabled(1);
        attributes.set_exclude_kernel(1);
        attributes.set_exclude_hv(1);
        let flags = perf::PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: `attributes` is a whole, initialised perf_event_attr that states its own size.
        let event = Errno::result(unsafe { perf_event_open(&raw mut attributes, tid, cpu.unwrap_or(-1), -1, flags) })?;
        // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
        let tick = Self(unsafe { OwnedFd::from_raw_fd(event) });
        let owner = [F_OWNER_TID, receiver];
        // SAFETY: the first request reads the two integers of `owner`, and the others take an integer by value.
        unsafe {
            Errno::result(libc::fcntl(event, F_SETOWN_EX, &raw const owner))?;
            Errno::result(libc::fcntl(event, F_SETSIG, signal as i32))?;
            Errno::result(libc::fcntl(event, libc::F_SETFL, libc::O_ASYNC))?;
        }
        Ok(tick)
    }

    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: it is an open perf event, and the request takes a number by value.
        Errno::result(unsafe { ioctls::REFRESH(self.0.as_raw_fd(), 1) })?;
        Ok(())
    }

    /// Whether a tick came to this thread, which must block `signal`, within `patience`.
    pub fn wait(signal: Signal, patience: Duration) -> bool {
        let (set, patience) = (SigSet::from(signal), TimeSpec::from(patience));
        // SAFETY: all zeros is a valid siginfo_t. The kernel writes only to it, and only reads the other two.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            libc::sigtimedwait(set.as_ref(), &raw mut info, patience.as_ref()) > 0 && Self::has_sent(&info)
        }
    }

    /// Whether a signal is from a descriptor, and not from a process.
    pub fn has_sent(info: &libc::siginfo_t) -> bool {
        // POLL_IN to POLL_HUP.
        (1..=6).contains(&info.si_code)
    }
}
