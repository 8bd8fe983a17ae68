//! What a stopped thread's file descriptor is, as far as restarting its system call depends on that.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::Duration;

use crate::Target;

const PSEUDO_TERMINALS: std::ops::RangeInclusive<u32> = 136..=143;

fn metadata(target: &Target, tid: i32, descriptor: i32) -> Option<fs::Metadata> {
    fs::metadata(format!("/proc/{}/task/{tid}/fd/{descriptor}", target.pid())).ok()
}

/// Whether it is a blocking pipe, socket or terminal, to which a write in two parts is as good as one.
pub(crate) fn is_blocking_stream(target: &Target, tid: i32, descriptor: i32) -> bool {
    let flags = || {
        let text = fs::read_to_string(format!("/proc/{}/task/{tid}/fdinfo/{descriptor}", target.pid())).ok()?;
        i32::from_str_radix(text.lines().find_map(|line| line.strip_prefix("flags:"))?.trim(), 8).ok()
    };
    let is_stream = |file: fs::Metadata| {
        let kind = file.file_type();
        kind.is_fifo()
            || kind.is_socket()
            || kind.is_char_device() && PSEUDO_TERMINALS.contains(&libc::major(file.rdev()))
    };
    metadata(target, tid, descriptor).is_some_and(is_stream)
        && flags().is_some_and(|flags| flags & libc::O_NONBLOCK == 0)
}

/// Our own descriptor for one of the target's sockets, held only to read its options.
pub(crate) struct Socket(File);

impl Socket {
    pub fn borrow(target: &Target, tid: i32, descriptor: i32) -> Option<Self> {
        let theirs = metadata(target, tid, descriptor).filter(|file| file.file_type().is_socket())?;
        // Receiving a socket moves it into the receiver's network class.
        let classes = |process: &str| {
            let groups = fs::read_to_string(format!("/proc/{process}/cgroup")).unwrap_or_default();
            groups.lines().filter(|line| line.contains("net_cls") || line.contains("net_prio")).collect::<String>()
        };
        if classes("self") != classes(&target.pid().to_string()) {
            return None;
        }
        // SAFETY: pidfd_getfd takes three integers and touches no memory.
        let ours = unsafe { libc::syscall(libc::SYS_pidfd_getfd, target.as_fd().as_raw_fd(), descriptor, 0) };
        // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
        let ours = (ours >= 0).then(|| unsafe { File::from_raw_fd(ours as RawFd) })?;
        // A thread can have descriptors of its own.
        (ours.metadata().ok()?.ino() == theirs.ino()).then_some(Self(ours))
    }

    fn option(&self, name: i32) -> Option<[u64; 2]> {
        let (mut value, mut len) = ([0u64; 2], 16);
        // SAFETY: the kernel writes at most `len` bytes, which is the size of `value`.
        let failed = unsafe {
            libc::getsockopt(self.0.as_raw_fd(), libc::SOL_SOCKET, name, value.as_mut_ptr().cast(), &raw mut len)
        };
        (failed == 0).then_some(value)
    }

    /// `name` is `SO_RCVTIMEO` or `SO_SNDTIMEO`.
    pub fn timeout(&self, name: i32) -> Option<Duration> {
        let [seconds, microseconds] = self.option(name)?;
        Duration::from_secs(seconds).checked_add(Duration::from_micros(microseconds)).filter(|time| !time.is_zero())
    }

    pub fn is_stream(&self) -> bool {
        self.option(libc::SO_TYPE) == Some([libc::SOCK_STREAM as u64, 0])
    }

    pub fn is_local(&self) -> bool {
        self.option(libc::SO_DOMAIN) == Some([libc::AF_UNIX as u64, 0])
    }
}
