//! Hearing at once of each program that a process or its descendants start.
//!
//! An inherited perf event tells of them, and needs no root. Nothing is traced, filtered or preloaded for this, so
//! debuggers and set-user-ID programs work as they do alone. The kernel takes the event from the latter.

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use perf_event_open_sys::bindings as perf;

use crate::error::{ProcessError, Result};
use crate::ring::{self, Ring};

/// Holds some 500 forks, programs and exits.
const RING_BYTES: usize = 16 << 10;

pub struct ExecFeed(Vec<Ring>);

impl ExecFeed {
    /// For a process with one thread and no children yet.
    pub fn follow(pid: i32) -> Result<Self> {
        let mut attributes = ring::attributes(perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_DUMMY);
        attributes.set_inherit(1);
        attributes.set_comm(1);
        attributes.set_comm_exec(1);
        attributes.set_watermark(1);
        attributes.__bindgen_anon_2.wakeup_watermark = 1;
        let mut rings = Vec::new();
        for cpu in ring::cpus() {
            match ring::open(attributes, pid, cpu).and_then(|event| Ring::map(event, RING_BYTES)) {
                Ok(ring) => rings.push(ring),
                // The CPU is offline.
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    return Err(ProcessError::sampling_denied(pid));
                }
                Err(error) => return Err(ProcessError::system("perf_event_open", error)),
            }
        }
        Ok(Self(rings))
    }

    /// One is readable when there may be news.
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.0.iter().map(|ring| ring.event.as_fd()).collect()
    }

    /// The processes that have started a program since the last call.
    pub fn drain(&mut self) -> Vec<i32> {
        let mut watched: Vec<PollFd> =
            self.descriptors().into_iter().map(|it| PollFd::new(it, PollFlags::POLLIN)).collect();
        // If this fails, the next call finds out.
        let _ = poll(&mut watched, PollTimeout::ZERO);
        let has_hung_up = |it: &PollFd| it.revents().is_some_and(|flags| flags.contains(PollFlags::POLLHUP));
        let (is_over, mut pids) = (watched.iter().any(has_hung_up), Vec::new());
        for ring in &mut self.0 {
            ring.visit(|kind, flags, record| {
                if kind == perf::PERF_RECORD_COMM && u32::from(flags) & perf::PERF_RECORD_MISC_COMM_EXEC != 0 {
                    pids.extend(record.first().map(|ids| u64::from_le_bytes(*ids) as i32));
                }
            });
        }
        // No process has the event any more, and its descriptors would be readable for ever.
        self.0.retain(|_| !is_over);
        pids
    }
}
