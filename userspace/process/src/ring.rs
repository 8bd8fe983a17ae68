//! Perf events, and the buffer in which the kernel leaves their records.

use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use perf_event_open_sys::{bindings as perf, perf_event_open};

use crate::PAGE;

/// For an event that needs no right to watch the kernel.
pub(crate) fn attributes(kind: u32, config: u32) -> perf::perf_event_attr {
    let size = size_of::<perf::perf_event_attr>() as u32;
    let mut attributes = perf::perf_event_attr { size, type_: kind, config: config.into(), ..Default::default() };
    attributes.set_exclude_kernel(1);
    attributes.set_exclude_hv(1);
    attributes
}

/// A `cpu` of -1 is any.
pub(crate) fn open(mut attributes: perf::perf_event_attr, tid: i32, cpu: i32) -> io::Result<OwnedFd> {
    // SAFETY: `attributes` is a whole, initialised perf_event_attr that states its own size.
    let event = unsafe { perf_event_open(&raw mut attributes, tid, cpu, -1, perf::PERF_FLAG_FD_CLOEXEC.into()) };
    if event < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(event) })
}

/// Those that are offline too.
pub(crate) fn cpus() -> std::ops::Range<i32> {
    // SAFETY: sysconf takes an integer and touches no memory.
    0..unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }.max(1) as i32
}

/// One page of control fields, then the records.
pub(crate) struct Ring {
    pub event: OwnedFd,
    base: NonNull<libc::c_void>,
    bytes: usize,
}

// SAFETY: the mapping belongs to no thread, and only `&mut self` reaches it.
unsafe impl Send for Ring {}

impl Ring {
    pub fn map(event: OwnedFd, bytes: usize) -> io::Result<Self> {
        let len = NonZeroUsize::new(PAGE as usize + bytes).ok_or(io::ErrorKind::InvalidInput)?;
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping at an address that the kernel chooses disturbs nothing.
        let base = unsafe { mmap(None, len, protection, MapFlags::MAP_SHARED, &event, 0) }?;
        Ok(Self { event, base, bytes })
    }

    /// Passes on the type, the flags and the other words of each new record.
    pub fn visit(&mut self, mut visit: impl FnMut(u32, u16, &[[u8; 8]])) {
        let bytes = self.take();
        let mut rest = bytes.as_chunks::<8>().0;
        while let Some(header) = rest.first().map(|word| u64::from_le_bytes(*word))
            && let Some((record, after)) = rest.split_at_checked(((header >> 48) as usize / 8).max(1))
        {
            rest = after;
            visit(header as u32, (header >> 32) as u16, &record[1..]);
        }
    }

    fn take(&mut self) -> Vec<u8> {
        let control = self.base.as_ptr().cast::<perf::perf_event_mmap_page>();
        // SAFETY: the mapping starts with this structure and lives as long as `self`. Both fields are aligned, and the
        // kernel reads and writes them atomically.
        let (head, tail) = unsafe {
            (AtomicU64::from_ptr(&raw mut (*control).data_head), AtomicU64::from_ptr(&raw mut (*control).data_tail))
        };
        let (start, end) = (tail.load(Ordering::Relaxed), head.load(Ordering::Acquire));
        let (offset, len) = (start as usize % self.bytes, (end.wrapping_sub(start) as usize).min(self.bytes));
        let before_wrap = len.min(self.bytes - offset);
        // SAFETY: both parts lie inside the mapping, and the kernel leaves them alone until the tail moves.
        let bytes = unsafe {
            let records = self.base.as_ptr().cast::<u8>().add(PAGE as usize);
            let first = std::slice::from_raw_parts(records.add(offset), before_wrap);
            [first, std::slice::from_raw_parts(records, len - before_wrap)].concat()
        };
        tail.store(end, Ordering::Release);
        bytes
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and no reference into it outlives `take`.
        let _ = unsafe { munmap(self.base, PAGE as usize + self.bytes) };
    }
}
