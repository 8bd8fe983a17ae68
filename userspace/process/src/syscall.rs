//! The system calls that a process is made to run.

use crate::PAGE;

const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
const EXECUTABLE: i32 = libc::PROT_READ | libc::PROT_EXEC;
const WRITABLE: i32 = libc::PROT_READ | libc::PROT_WRITE;

#[derive(Clone, Copy, Debug)]
pub struct Syscall {
    pub name: &'static str,
    pub number: i64,
    pub arguments: [u64; 6],
    /// The last argument is first stored at the address that the one before it holds.
    pub(crate) stores: bool,
}

impl Syscall {
    pub(crate) fn new<const N: usize>(name: &'static str, number: i64, given: [u64; N]) -> Self {
        let arguments = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
        Self { name, number, arguments, stores: false }
    }

    fn mmap(at: u64, len: u64, protection: i32, flags: i32) -> Self {
        Self::new("mmap", libc::SYS_mmap, [at, len, protection as u64, flags as u64, u64::MAX])
    }

    fn mremap(from: u64, len: u64, new_len: u64, flags: i32, to: u64) -> Self {
        Self::new("mremap", libc::SYS_mremap, [from, len, new_len, (libc::MREMAP_MAYMOVE | flags) as u64, to])
    }

    /// Maps fresh private memory at exactly `at`, unless something is there. It is executable or writable, never both.
    pub fn map(at: u64, len: u64, executable: bool) -> Self {
        Self::mmap(at, len, if executable { EXECUTABLE } else { WRITABLE }, PRIVATE | libc::MAP_FIXED_NOREPLACE)
    }

    /// Maps executable memory over a reservation of ours.
    pub fn map_code_over(at: u64, len: u64) -> Self {
        Self::mmap(at, len, EXECUTABLE, PRIVATE | libc::MAP_FIXED)
    }

    /// Replaces writable memory of our own at `at` with fresh memory that outlives the process while we hold it open.
    pub fn share(at: u64, len: u64) -> Self {
        Self::mmap(at, len, WRITABLE, libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED)
    }

    /// Makes a file in memory, whose name is the string at `name`.
    pub fn memory_file(name: u64) -> Self {
        Self::new("memfd_create", libc::SYS_memfd_create, [name, libc::MFD_CLOEXEC.into()])
    }

    /// Replaces writable memory of our own at `at` with a part of a file.
    pub fn share_file(at: u64, len: u64, descriptor: u64, offset: u64) -> Self {
        let mut call = Self::mmap(at, len, WRITABLE, libc::MAP_SHARED | libc::MAP_FIXED);
        call.arguments[4..].copy_from_slice(&[descriptor, offset]);
        call
    }

    /// Replaces code of our own at `at` with a part of a file, whose pages it shares until they are written to.
    pub(crate) fn map_code_from(at: u64, len: u64, descriptor: u64, offset: u64) -> Self {
        let mut call = Self::mmap(at, len, EXECUTABLE, libc::MAP_PRIVATE | libc::MAP_NORESERVE | libc::MAP_FIXED);
        call.arguments[4..].copy_from_slice(&[descriptor, offset]);
        call
    }

    /// Leaves two descriptors at `at`.
    pub(crate) fn socket_pair(at: u64) -> Self {
        let kind = libc::SOCK_DGRAM | libc::SOCK_CLOEXEC;
        Self::new("socketpair", libc::SYS_socketpair, [libc::AF_UNIX as u64, kind as u64, 0, at])
    }

    /// `header` is the address of a `msghdr`. It does not wait.
    pub(crate) fn receive(socket: u64, header: u64) -> Self {
        let flags = libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC;
        Self::new("recvmsg", libc::SYS_recvmsg, [socket, header, flags as u64])
    }

    pub fn close(descriptor: u64) -> Self {
        Self::new("close", libc::SYS_close, [descriptor])
    }

    /// Maps one executable page, anywhere.
    pub fn map_code_page() -> Self {
        Self::mmap(0, PAGE, EXECUTABLE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS)
    }

    /// Takes address space, anywhere, that the process cannot touch.
    pub fn reserve(len: u64) -> Self {
        Self::mmap(0, len, libc::PROT_NONE, PRIVATE)
    }

    /// Makes a mapping of ours part of its reservation again.
    pub fn reserve_over(at: u64, len: u64) -> Self {
        Self::mmap(at, len, libc::PROT_NONE, PRIVATE | libc::MAP_FIXED)
    }

    pub fn unmap(at: u64, len: u64) -> Self {
        Self::new("munmap", libc::SYS_munmap, [at, len])
    }

    /// Moves pages over whatever is at `to`, in one step. The mapping at `from` stays, and is empty again.
    pub fn move_pages(from: u64, len: u64, to: u64) -> Self {
        Self::mremap(from, len, len, libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP, to)
    }

    /// Moves a mapping of one page to `to`, and extends it to `len`.
    pub fn extend_page(from: u64, len: u64, to: u64) -> Self {
        Self::mremap(from, PAGE, len, libc::MREMAP_FIXED, to)
    }

    pub fn prefer_huge_pages(at: u64, len: u64) -> Self {
        Self::new("madvise", libc::SYS_madvise, [at, len, libc::MADV_HUGEPAGE as u64])
    }

    /// Frees private pages. They read as their file's bytes from then on, or else as zeros.
    pub fn discard(at: u64, len: u64) -> Self {
        Self::new("madvise", libc::SYS_madvise, [at, len, libc::MADV_DONTNEED as u64])
    }

    /// The same for shared memory, in all the processes that have it.
    pub fn discard_shared(at: u64, len: u64) -> Self {
        Self::new("madvise", libc::SYS_madvise, [at, len, libc::MADV_REMOVE as u64])
    }

    /// Wakes nobody, and fails with `EFAULT` if the page cannot be read.
    pub fn probe_page(at: u64) -> Self {
        let operation = libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG;
        Self::new("futex", libc::SYS_futex, [at, operation as u64, 0, 0, at + 4])
    }

    /// `new` and `old` are the addresses of the kernel's `sigaction`, or zero.
    pub fn signal_action(signal: u32, new: u64, old: u64) -> Self {
        Self::new("rt_sigaction", libc::SYS_rt_sigaction, [signal.into(), new, old, size_of::<u64>() as u64])
    }

    pub fn lock(at: u64, len: u64) -> Self {
        Self::new("mlock", libc::SYS_mlock, [at, len])
    }

    pub fn unlock(at: u64, len: u64) -> Self {
        Self::new("munlock", libc::SYS_munlock, [at, len])
    }

    pub fn make_executable(at: u64, len: u64) -> Self {
        Self::new("mprotect", libc::SYS_mprotect, [at, len, EXECUTABLE as u64])
    }

    /// Sets the protection of the page of data that holds `at`.
    pub fn protect(at: u64, writable: bool) -> Self {
        let protection = if writable { WRITABLE } else { libc::PROT_READ };
        Self::new("mprotect", libc::SYS_mprotect, [at / PAGE * PAGE, PAGE, protection as u64])
    }

    /// Stores an aligned word, which no other thread can see half of, and then protects its page.
    pub fn store_and_protect(at: u64, value: u64, writable: bool) -> Self {
        let mut call = Self { stores: true, ..Self::protect(at, writable) };
        call.arguments[4..].copy_from_slice(&[at, value]);
        call
    }
}
