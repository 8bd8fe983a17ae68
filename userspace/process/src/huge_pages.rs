//! Having the kernel move a process's data onto huge pages, from outside. It copies 2 MB, and holds up faults meanwhile.

use std::fs::{self, File};
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::process::{PRESENT, Process};
use crate::{HUGE_PAGE, PAGE, priority, thread_cpu_time};

const SETTINGS: &str = "/sys/kernel/mm/transparent_hugepage";
/// In a page map: no other process has the page, and it is not the zero page.
const EXCLUSIVE: u64 = 1 << 56;
/// The page's number, which is zero for a reader without `CAP_SYS_ADMIN`.
const FRAME: u64 = (1 << 55) - 1;
/// Among a page's flags. `MADV_FREE` clears it.
const SWAP_BACKED: u64 = 1 << 14;

/// The kernel would collapse even where the administrator has said "never".
pub fn are_huge_pages_allowed() -> bool {
    let is_never = |name| fs::read_to_string(format!("{SETTINGS}/{name}")).map(|text| text.contains("[never]"));
    is_never("enabled").is_ok_and(|never| !never) && !is_never("hugepages-2048kB/enabled").unwrap_or(false)
}

/// Memory of our own, with a whole huge page's room in it.
struct Scratch(NonNull<libc::c_void>);

impl Scratch {
    const LEN: NonZeroUsize = NonZeroUsize::new(2 * HUGE_PAGE as usize).expect("it is not zero");

    fn new() -> Result<Self, Errno> {
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the mapping is new.
        unsafe { mmap_anonymous(None, Self::LEN, access, MapFlags::MAP_PRIVATE) }.map(Self)
    }

    fn advise(&self, advice: i32) -> Result<(), Errno> {
        let start = (self.0.as_ptr() as u64).next_multiple_of(HUGE_PAGE);
        // SAFETY: the range lies in our mapping, into which nothing refers.
        Errno::result(unsafe { libc::madvise(start as *mut _, HUGE_PAGE as usize, advice) }).map(drop)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: nothing refers into it.
        let _ = unsafe { munmap(self.0, Self::LEN.get()) };
    }
}

/// Returns the CPU time of `collapse`. Nothing may keep us waiting while we hold a process's lock.
fn timed(collapse: impl FnOnce() -> Result<(), Errno>) -> Result<Duration, Errno> {
    // The kernel hands out the page that was freed last. So the search for one is done beforehand, and so is the first
    // touch, which in a virtual machine can take many milliseconds.
    let page = Scratch::new()?;
    page.advise(libc::MADV_HUGEPAGE).and_then(|()| page.advise(libc::MADV_POPULATE_WRITE))?;
    priority::raise();
    drop(page);
    let before = thread_cpu_time();
    let outcome = collapse().map(|()| thread_cpu_time().saturating_sub(before));
    priority::lower();
    outcome
}

/// What one collapse takes on this machine, as tried on memory of our own.
pub fn rehearse_collapse() -> Result<Duration, Errno> {
    let memory = Scratch::new()?;
    [libc::MADV_NOHUGEPAGE, libc::MADV_POPULATE_WRITE, libc::MADV_HUGEPAGE]
        .into_iter()
        .try_for_each(|advice| memory.advise(advice))?;
    timed(|| memory.advise(libc::MADV_COLLAPSE))
}

impl Process {
    /// Whether the huge page's room at `start` is filled with pages that it shares with nobody, and that the kernel could not
    /// just drop, as it can after `MADV_FREE`. Then one takes no more memory. Only root can tell.
    pub fn fills_huge_page(&self, start: u64) -> io::Result<bool> {
        let flags = File::open("/proc/kpageflags")?;
        let mut entries = self.page_map(start..start.saturating_add(HUGE_PAGE)).unwrap_or_default();
        entries.retain(|entry| !entry & (PRESENT | EXCLUSIVE) == 0);
        if entries.len() as u64 != HUGE_PAGE / PAGE {
            return Ok(false);
        }
        for frame in entries.into_iter().map(|entry| entry & FRAME) {
            if frame == 0 {
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            let mut word = [0; 8];
            flags.read_exact_at(&mut word, frame * 8)?;
            if u64::from_le_bytes(word) & SWAP_BACKED == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns the longest that it can have held up the process. `EINVAL` if that wants no huge pages there.
    pub fn collapse(&self, start: u64) -> Result<Duration, Errno> {
        let range = libc::iovec { iov_base: start as *mut _, iov_len: HUGE_PAGE as usize };
        timed(|| {
            let (pidfd, advice) = (self.pidfd.as_raw_fd(), libc::MADV_COLLAPSE);
            // SAFETY: the kernel only reads `range`, and the advice changes no byte.
            Errno::result(unsafe { libc::syscall(libc::SYS_process_madvise, pidfd, &raw const range, 1, advice, 0) })
                .map(drop)
        })
    }
}
