//! A file in memory that nobody can change, and giving a stopped process a descriptor of it.
//!
//! Processes of any user and container map it, so the seal is what keeps one from writing code that another runs. A
//! descriptor reaches a process through a socket of its own, which needs no path that it could see.

use std::fs::File;
use std::io::{self, IoSlice};
use std::mem::{MaybeUninit, offset_of};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use libc::{cmsghdr, msghdr};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use crate::error::Result;
use crate::inject::Detour;
use crate::process::STORED_CODE;
use crate::syscall::Syscall;

pub const HUGE_PAGE: u64 = 2 << 20;
/// The writable bytes that a process needs in order to receive a descriptor.
pub const MESSAGE_LEN: u64 = (CONTROL + CONTROL_LEN) as u64;
/// They hold a message's header, and then its control data.
const CONTROL: usize = size_of::<msghdr>();
const CONTROL_LEN: usize = size_of::<cmsghdr>() + 8;

pub struct Unsealed(File);

pub struct Sealed(File);

impl Unsealed {
    pub fn new(len: u64) -> io::Result<Self> {
        let file = File::from(memfd_create(STORED_CODE, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len(len).map(|()| Self(file))
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, offset)
    }

    /// Puts the whole huge pages within `range` on such, where the kernel can. Small pages serve too.
    pub fn gather(&self, range: Range<u64>) {
        let (start, end) = (range.start.next_multiple_of(HUGE_PAGE), range.end / HUGE_PAGE * HUGE_PAGE);
        let Some(len) = NonZeroUsize::new(end.saturating_sub(start) as usize) else { return };
        let room = len.saturating_add(HUGE_PAGE as usize);
        let (anywhere, here) = (MapFlags::MAP_PRIVATE, MapFlags::MAP_SHARED | MapFlags::MAP_FIXED);
        // SAFETY: the first mapping is new, the second lies within it, and nothing refers into either.
        unsafe {
            let Ok(whole) = mmap(None, room, ProtFlags::PROT_NONE, anywhere, &self.0, 0) else { return };
            let aligned = NonZeroUsize::new((whole.as_ptr() as usize).next_multiple_of(HUGE_PAGE as usize));
            if let Ok(view) = mmap(aligned, len, ProtFlags::PROT_READ, here, &self.0, start as i64) {
                libc::madvise(view.as_ptr(), len.get(), libc::MADV_COLLAPSE);
            }
            let _ = munmap(whole, room.get());
        }
    }

    pub fn seal(self) -> io::Result<Sealed> {
        fcntl_add_seals(&self.0, SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(Sealed(self.0))
    }
}

impl Sealed {
    /// Maps parts of it as private code, each over memory of ours and from its offset. Returns how many it has mapped.
    /// Nothing else may be running in the process. `scratch` names `MESSAGE_LEN` bytes.
    ///
    /// Within `without_signals`, only SIGSTOP or our death can leave it descriptors: up to three, until its next `exec`.
    pub fn map_into(&self, detour: &mut Detour, scratch: u64, parts: &[(Range<u64>, u64)]) -> Result<usize> {
        let mapping = |(range, offset): &(Range<u64>, u64), descriptor| {
            Syscall::map_code_from(range.start, range.end - range.start, descriptor, *offset)
        };
        let needed = [Syscall::socket_pair(scratch), Syscall::receive(4, scratch), Syscall::close(3)];
        let mut needed = needed.into_iter().chain(parts.iter().map(|part| mapping(part, 5)));
        if needed.any(|call| detour.permits(&call).is_err()) || detour.call(&Syscall::socket_pair(scratch))?.is_err() {
            return Ok(0);
        }
        let pair = detour.stopped().process().read_u64(scratch)?;
        let sockets = [pair & u64::from(u32::MAX), pair >> 32];
        let (descriptor, mut mapped) = (self.pass(detour, sockets, scratch)?, 0);
        while let Some((descriptor, part)) = descriptor.zip(parts.get(mapped))
            && detour.call(&mapping(part, descriptor))?.is_ok()
        {
            mapped += 1;
        }
        sockets.into_iter().chain(descriptor).try_for_each(|it| detour.call(&Syscall::close(it)).map(drop))?;
        Ok(mapped)
    }

    /// The descriptor that the process has for it, unless something forbids that.
    fn pass(&self, detour: &mut Detour, [one, other]: [u64; 2], scratch: u64) -> Result<Option<u64>> {
        let (process, files) = (detour.stopped().process(), [self.0.as_fd()]);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let socket = pidfd_getfd(process, one as i32, PidfdGetfdFlags::empty());
        if socket.and_then(|it| sendmsg(it, &[IoSlice::new(&[])], &mut control, SendFlags::DONTWAIT)).is_err() {
            return Ok(None);
        }
        let mut message = [0; MESSAGE_LEN as usize];
        message[offset_of!(msghdr, msg_control)..][..8].copy_from_slice(&(scratch + CONTROL as u64).to_le_bytes());
        message[offset_of!(msghdr, msg_controllen)] = CONTROL_LEN as u8;
        process.write(scratch, &message)?;
        let is_received = detour.call(&Syscall::receive(other, scratch))?.is_ok();
        process.read(scratch, &mut message)?;
        // Its length stays zero if the process has no descriptor free, or may not have this one.
        let has_descriptor = is_received && message[CONTROL + offset_of!(cmsghdr, cmsg_len)] != 0;
        let descriptor = message[CONTROL + size_of::<cmsghdr>()..].first_chunk().filter(|_| has_descriptor);
        Ok(descriptor.map(|bytes| u32::from_le_bytes(*bytes).into()))
    }
}
