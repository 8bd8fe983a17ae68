//! The births and deaths of processes that are not our children.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;
use nix::sys::signal::Signal;
use nix::sys::socket::{MsgFlags, NetlinkAddr, bind, recvfrom, send, setsockopt, sockopt};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::{Facts, Process};

/// The connector's channel for process events, and the request that opens it.
const CHANNEL: u32 = 1;
const LISTEN: u32 = 1;
/// The netlink and connector headers, in 32-bit words.
const HEADER_WORDS: usize = 9;
const BUFFER_BYTES: usize = 8 << 20;
/// So that a fork bomb cannot keep us here.
const MOST_AT_ONCE: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LifeEvent {
    Fork {
        parent: i32,
        child: i32,
    },
    Exec(i32),
    /// Its main thread has taken another name.
    Renamed(i32),
    /// A tracer has attached to one of its threads, or has let go of one.
    Traced(i32),
    /// `status` is as `wait` reports it. With 0, only the main thread may have ended. Each thread tells of a crash.
    Exit {
        pid: i32,
        status: i32,
    },
    /// Some events did not fit the buffer.
    Lost,
    /// More have happened by now, which the next call gives.
    Behind,
}

/// The kernel's process connector. It tells of every process, however short its life. The flag says that events
/// may still be getting lost.
pub struct LifeEvents(OwnedFd, AtomicBool);

impl LifeEvents {
    /// `None` without the right, or in a container that has its own process IDs.
    pub fn subscribe() -> Option<Self> {
        // Only the host's network namespace has the connector. A socket stays in the namespace where it was made, so a
        // thread goes there for it, and a pod keeps a network of its own.
        let from_host = || {
            let theirs = File::open("/proc/1/ns/net").ok()?;
            move_into_link_name_space(theirs.as_fd(), Some(LinkNameSpaceType::Network)).ok()?;
            Self::subscribe_here()
        };
        Self::subscribe_here().or_else(|| std::thread::Builder::new().spawn(from_host).ok()?.join().ok()?)
    }

    fn subscribe_here() -> Option<Self> {
        let kind = libc::SOCK_DGRAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        // SAFETY: socket takes integers and touches no memory. nix's wrapper does not know the protocol.
        let fd = Errno::result(unsafe { libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_CONNECTOR) }).ok()?;
        // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };
        bind(fd.as_raw_fd(), &NetlinkAddr::new(0, CHANNEL)).ok()?;
        // The default serves too, with more losses.
        let _ = setsockopt(&fd, sockopt::RcvBufForce, &BUFFER_BYTES);
        let request = [40, libc::NLMSG_DONE as u32, 0, 0, CHANNEL, CHANNEL, 0, 0, 4, LISTEN];
        send(fd.as_raw_fd(), request.map(u32::to_ne_bytes).as_flattened(), MsgFlags::empty()).ok()?;
        // The kernel acknowledges before `send` returns, and ignores those whose process IDs are not its own.
        let events = Self(fd, AtomicBool::new(false));
        std::iter::from_fn(|| events.receive().ok()).take(MOST_AT_ONCE).find(|&[what, ..]| what == 0)?;
        Some(events)
    }

    /// Asks to hear only of new programs, and of exits with a status other than 0. Before Linux 6.6 that changes nothing.
    pub fn only_programs_and_failures(self) -> Self {
        self.only(2 | 0x2000_0000)
    }

    /// The same for tracers.
    pub fn only_tracers(self) -> Self {
        self.only(0x100)
    }

    fn only(self, kinds: u32) -> Self {
        let request = [44, libc::NLMSG_DONE as u32, 0, 0, CHANNEL, CHANNEL, 0, 0, 8, LISTEN, kinds];
        // If it fails, we only hear of more.
        let _ = send(self.0.as_raw_fd(), request.map(u32::to_ne_bytes).as_flattened(), MsgFlags::empty());
        self
    }

    /// The kind of event, and the first words of its data.
    fn receive(&self) -> Result<[u32; 5], Errno> {
        let mut bytes = [0; 128];
        let (_, sender) = recvfrom::<NetlinkAddr>(self.0.as_raw_fd(), &mut bytes)?;
        let word = |index: usize| u32::from_ne_bytes(bytes.as_chunks().0[HEADER_WORDS + index]);
        let is_from_kernel = sender.is_some_and(|sender| sender.pid() == 0);
        Ok([if is_from_kernel { word(0) } else { u32::MAX }, word(4), word(5), word(6), word(7)])
    }

    /// What has happened since the last call. Threads are left out.
    pub fn drain(&self) -> Vec<LifeEvent> {
        let was_lost = self.1.swap(false, Ordering::Relaxed);
        let mut events = Vec::from_iter(was_lost.then_some(LifeEvent::Lost));
        for _ in 0..MOST_AT_ONCE {
            events.push(match self.receive().map(|words| words.map(|word| word as i32)) {
                Ok([1, _, parent, tid, child]) if tid == child => LifeEvent::Fork { parent, child },
                Ok([2, _, pid, ..]) => LifeEvent::Exec(pid),
                Ok([0x100, _, pid, ..]) => LifeEvent::Traced(pid),
                Ok([0x200, tid, pid, ..]) if tid == pid => LifeEvent::Renamed(pid),
                Ok([i32::MIN, tid, pid, status, _]) if tid == pid || crash_signal(status).is_some() => {
                    LifeEvent::Exit { pid, status }
                }
                Ok(_) => continue,
                Err(Errno::ENOBUFS) => LifeEvent::Lost,
                Err(_) => return events,
            });
        }
        // After an overflow the kernel drops events, and says no more, until the queue is empty.
        self.1.store(events.contains(&LifeEvent::Lost), Ordering::Relaxed);
        events.push(LifeEvent::Behind);
        events
    }
}

impl AsFd for LifeEvents {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The name of the signal behind a `wait` status, if it is one that a program gets from its own faults.
pub fn crash_signal(status: i32) -> Option<&'static str> {
    use Signal::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    let signal = Signal::try_from(status & 0x7f).ok()?;
    matches!(signal, SIGABRT | SIGBUS | SIGFPE | SIGILL | SIGSEGV | SIGSYS | SIGTRAP).then(|| signal.as_str())
}

impl Process {
    /// Its `wait` status. That is known while it is a zombie, and from Linux 6.15 on afterwards too.
    pub fn exit_status(&self) -> Option<i32> {
        const GET_INFO: u32 = 0xc040_ff0b;
        const INFO_EXIT: u32 = 8;
        let zombie = Facts::of(self.pid()).filter(|facts| facts.is_zombie && facts.start_ticks == self.start_ticks());
        zombie.map(|facts| facts.exit_status).or_else(|| {
            let mut info = [0u32; 16];
            info[0] = INFO_EXIT;
            // SAFETY: the request states the size of `info`, and the kernel reads and writes no more than that.
            let failed = unsafe { libc::ioctl(self.as_fd().as_raw_fd(), GET_INFO as _, &raw mut info) } != 0;
            (!failed && info[0] & INFO_EXIT != 0).then_some(info[15] as i32)
        })
    }

    /// Whether it has ended, as opposed to running another program.
    pub fn has_ended(&self) -> bool {
        let mut watched = [nix::poll::PollFd::new(self.as_fd(), nix::poll::PollFlags::POLLIN)];
        nix::poll::poll(&mut watched, nix::poll::PollTimeout::ZERO) == Ok(1)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_zombie_tells_its_crash() {
        let mut command = Command::new("sh");
        command.args(["-c", "ulimit -c 0; echo; read line; kill -SEGV $$"]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        let process = Process::open(child.id() as i32).unwrap();
        assert_eq!(process.exit_status(), None);
        child.stdin = None;
        while !process.has_ended() {
            std::thread::yield_now();
        }
        assert_eq!(process.exit_status().and_then(crash_signal), Some("SIGSEGV"));
        child.wait().unwrap();
        assert_eq!([libc::SIGKILL, libc::SIGTERM, 11 << 8].map(crash_signal), [None; 3]);
    }
}
