//! A process that we hold on to: its identity, memory and `/proc` files.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use nix::errno::Errno;
use nix::unistd::Pid;
use procfs::process::{LimitValue, MMPermissions, MMapPath, Process, VmFlags};

use crate::{PAGE, ProcessError, Result};

const KERNEL_THREAD: u32 = 0x0020_0000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<u64>,
    pub writable: bool,
    pub executable: bool,
    pub shared: bool,
    pub file_offset: u64,
    pub backing: Backing,
}

#[derive(Clone, Debug, Eq)]
pub enum Backing {
    /// A file is the same file while its device and inode are, whatever happens to its path.
    File {
        id: (i32, i32, u64),
        path: PathBuf,
    },
    Anonymous,
    Heap,
    Stack,
    Kernel,
}

impl PartialEq for Backing {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File { id, .. }, Self::File { id: other, .. }) => id == other,
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        }
    }
}

pub struct Target {
    pid: i32,
    process: Process,
    pidfd: OwnedFd,
    /// Bound to the address space that the process had when we opened it, so no write can land after an `exec`.
    memory: File,
    start_ticks: u64,
    pub(crate) transfer_finisher: OnceLock<u64>,
}

impl Target {
    pub fn open(pid: i32) -> Result<Self> {
        let process = Process::new(pid).map_err(|_| ProcessError::NoSuchProcess(pid))?;
        let status = process.status().map_err(|_| ProcessError::NoSuchProcess(pid))?;
        if status.tgid != pid {
            return Err(ProcessError::IsThread { tid: pid, pid: status.tgid });
        }
        // SAFETY: pidfd_open takes two integers and touches no memory.
        let pidfd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) });
        let pidfd = pidfd.map_err(|errno| match errno {
            Errno::ESRCH => ProcessError::NoSuchProcess(pid),
            other => ProcessError::system("pidfd_open (Linux 5.3 or later)", other),
        })?;
        // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
        let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd as RawFd) };
        let stat = process.stat().map_err(|_| ProcessError::NoSuchProcess(pid))?;
        if stat.flags & KERNEL_THREAD != 0 {
            return Err(ProcessError::NoProgram { pid, why: "it is a kernel thread" });
        }
        if matches!(stat.state, 'Z' | 'X') {
            return Err(ProcessError::NoProgram { pid, why: "its main thread has exited" });
        }
        let memory = OpenOptions::new().read(true).write(true).open(format!("/proc/{pid}/mem"));
        let memory = memory.map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => ProcessError::ptrace_denied(pid),
            ErrorKind::NotFound => ProcessError::NoSuchProcess(pid),
            _ => ProcessError::system("opening the target's memory", error),
        })?;
        // `process` holds the directory open, so this fails if the number went to another process meanwhile.
        process.stat().map_err(|_| ProcessError::NoSuchProcess(pid))?;
        Ok(Self { pid, process, pidfd, memory, start_ticks: stat.starttime, transfer_finisher: OnceLock::new() })
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// With the process ID, names one process for as long as the machine stays up.
    pub fn start_ticks(&self) -> u64 {
        self.start_ticks
    }

    pub fn name(&self) -> String {
        self.process.stat().map(|stat| stat.comm).unwrap_or_default()
    }

    /// False once the process has exited or replaced its program.
    pub fn is_alive(&self) -> bool {
        // A read of an unmapped address fails while the address space exists, and is empty afterwards.
        !matches!(self.memory.read_at(&mut [0], 0), Ok(0))
    }

    fn failure(
        &self,
        action: &'static str,
        error: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> ProcessError {
        if self.is_alive() { ProcessError::system(action, error) } else { ProcessError::Gone }
    }

    pub fn read(&self, at: u64, bytes: &mut [u8]) -> Result<()> {
        self.memory.read_exact_at(bytes, at).map_err(|error| self.failure("reading the target's memory", error))
    }

    pub fn read_vec(&self, at: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read(at, &mut bytes).map(|()| bytes)
    }

    pub fn read_u64(&self, at: u64) -> Result<u64> {
        let mut bytes = [0; 8];
        self.read(at, &mut bytes).map(|()| u64::from_le_bytes(bytes))
    }

    /// Writes whatever the page's protection. A write within one page happens whole or not at all, even if we are
    /// killed, but a running thread may see part of it.
    pub fn write(&self, at: u64, bytes: &[u8]) -> Result<()> {
        self.memory.write_all_at(bytes, at).map_err(|error| {
            self.failure("writing the target's memory (is the kernel's proc_mem.force_override off?)", error)
        })
    }

    /// Writes only where the target itself could.
    pub(crate) fn write_data(&self, at: u64, bytes: &[u8]) -> bool {
        let remote = [nix::sys::uio::RemoteIoVec { base: at as usize, len: bytes.len() }];
        nix::sys::uio::process_vm_writev(Pid::from_raw(self.pid), &[io::IoSlice::new(bytes)], &remote)
            == Ok(bytes.len())
    }

    /// From now on a pause sends a thread whose blocking transfer it cut short to the routine at `at`.
    pub fn finish_transfers_at(&self, at: u64) {
        self.transfer_finisher.get_or_init(|| at);
    }

    /// Whether the mapping that holds `at` is locked in memory.
    pub fn is_locked(&self, at: u64) -> bool {
        let locked = |map: &procfs::process::MemoryMap| {
            (map.address.0..map.address.1).contains(&at) && map.extension.vm_flags.contains(VmFlags::LO)
        };
        // Reading smaps walks all its page tables, so that is left for a process that locks something.
        self.process.status().is_ok_and(|status| status.vmlck.is_some_and(|kilobytes| kilobytes > 0))
            && self.process.smaps().is_ok_and(|maps| maps.iter().any(locked))
    }

    pub fn mappings(&self) -> Result<Vec<Mapping>> {
        let maps = self.process.maps().map_err(|error| self.failure("reading the target's mappings", error))?;
        if !self.is_alive() {
            return Err(ProcessError::Gone);
        }
        let convert = |map: procfs::process::MemoryMap| Mapping {
            range: map.address.0..map.address.1,
            writable: map.perms.contains(MMPermissions::WRITE),
            executable: map.perms.contains(MMPermissions::EXECUTE),
            shared: map.perms.contains(MMPermissions::SHARED),
            file_offset: map.offset,
            backing: match map.pathname {
                MMapPath::Path(path) if map.inode != 0 => Backing::File { id: (map.dev.0, map.dev.1, map.inode), path },
                MMapPath::Heap => Backing::Heap,
                MMapPath::Stack => Backing::Stack,
                MMapPath::Vdso | MMapPath::Vvar | MMapPath::Vsyscall => Backing::Kernel,
                _ => Backing::Anonymous,
            },
        };
        Ok(maps.into_iter().map(convert).collect())
    }

    /// A path that opens the file behind a mapping, even in a container or after the file was deleted.
    pub fn mapped_path(&self, mapping: &Mapping) -> PathBuf {
        format!("/proc/{}/map_files/{:x}-{:x}", self.pid, mapping.range.start, mapping.range.end).into()
    }

    pub fn open_mapped(&self, mapping: &Mapping) -> io::Result<File> {
        let Backing::File { id: (.., inode), path } = &mapping.backing else { return Err(ErrorKind::NotFound.into()) };
        // Opening a device can have effects, so look before opening.
        let open = |path: PathBuf, flags: i32| match fs::metadata(&path)?.is_file() {
            true => OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | flags).open(path),
            false => Err(ErrorKind::InvalidInput.into()),
        };
        // `map_files` needs CAP_SYS_ADMIN. Without it the path serves, if it still names the same file.
        open(self.mapped_path(mapping), 0).or_else(|error| {
            let inside = PathBuf::from(format!("/proc/{}/root", self.pid)).join(path.strip_prefix("/").unwrap_or(path));
            let file = open(inside, libc::O_NOFOLLOW)?;
            if file.metadata()?.ino() == *inode { Ok(file) } else { Err(error) }
        })
    }

    /// The pages of a file mapping that have been written to, and so may differ from the file.
    pub fn private_pages(&self, range: Range<u64>) -> Result<Vec<u64>> {
        const PRESENT_OR_SWAPPED: u64 = 3 << 62;
        const FILE_PAGE: u64 = 1 << 61;
        let mut entries = vec![0; ((range.end - range.start) / PAGE * 8) as usize];
        File::open(format!("/proc/{}/pagemap", self.pid))
            .and_then(|file| file.read_exact_at(&mut entries, range.start / PAGE * 8))
            .map_err(|error| self.failure("reading the target's page map", error))?;
        let entries = entries.as_chunks::<8>().0.iter().map(|entry| u64::from_le_bytes(*entry));
        let pages = range.step_by(PAGE as usize).zip(entries);
        Ok(pages
            .filter(|(_, bits)| bits & PRESENT_OR_SWAPPED != 0 && bits & FILE_PAGE == 0)
            .map(|(at, _)| at)
            .collect())
    }

    pub fn threads(&self) -> Result<Vec<i32>> {
        let entries = fs::read_dir(format!("/proc/{}/task", self.pid));
        let entries = entries.map_err(|error| self.failure("listing the target's threads", error))?;
        Ok(entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect())
    }

    /// The text after `key:` in a thread's status file.
    pub(crate) fn status_field(&self, tid: i32, key: &str) -> Option<String> {
        let status = fs::read(format!("/proc/{}/task/{tid}/status", self.pid)).ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim().to_owned()))
    }

    pub(crate) fn tracer_of(&self, tid: i32) -> Option<i32> {
        self.status_field(tid, "TracerPid")?.parse().ok().filter(|&tracer| tracer != 0)
    }

    /// Fails if a debugger or another tracer holds any thread.
    pub fn ensure_untraced(&self) -> Result<()> {
        match self.threads()?.into_iter().find_map(|tid| self.tracer_of(tid)) {
            Some(tracer) => Err(ProcessError::Traced { pid: self.pid, tracer }),
            None => Ok(()),
        }
    }

    /// Whether a thread is in uninterruptible sleep, as during disk I/O or `vfork`, and so cannot be stopped just now.
    pub fn has_unstoppable_thread(&self) -> bool {
        let asleep = |tid| self.status_field(tid, "State").is_some_and(|state| state.starts_with('D'));
        self.threads().is_ok_and(|threads| threads.into_iter().any(asleep))
    }

    /// Whether it has a handler for any signal but the two that libc keeps for itself, or we cannot tell.
    pub fn catches_signals(&self) -> bool {
        const LIBC_SIGNALS: u64 = 0b11 << 31;
        let caught = self.status_field(self.pid, "SigCgt").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
        caught.is_none_or(|mask| mask & !LIBC_SIGNALS != 0)
    }

    /// In kilobytes, all its code but the executable's. It changes when a library comes or goes.
    pub fn library_size(&self) -> Option<u64> {
        self.status_field(self.pid, "VmLib")?.split(' ').next()?.parse().ok()
    }

    pub fn has_shadow_stack(&self) -> bool {
        self.status_field(self.pid, "x86_Thread_features").is_some_and(|features| features.contains("shstk"))
    }

    /// The address of the main program's first instruction.
    pub fn entry_point(&self) -> Option<u64> {
        self.process.auxv().ok()?.get(&libc::AT_ENTRY).copied()
    }

    pub fn open_executable(&self) -> io::Result<File> {
        File::open(format!("/proc/{}/exe", self.pid))
    }

    /// The libraries that `LD_PRELOAD` named when the process started.
    pub fn preloads(&self) -> Vec<PathBuf> {
        let environment = self.process.environ().unwrap_or_default();
        let list = environment.get(std::ffi::OsStr::new("LD_PRELOAD")).map(|list| list.to_string_lossy());
        list.unwrap_or_default().split([' ', ':']).filter(|name| !name.is_empty()).map(PathBuf::from).collect()
    }

    /// The soft limits on the main stack and on the address space. `None` is unlimited.
    pub fn stack_and_address_limits(&self) -> (Option<u64>, Option<u64>) {
        let value = |limit| if let LimitValue::Value(bytes) = limit { Some(bytes) } else { None };
        let Ok(limits) = self.process.limits() else { return (None, None) };
        (value(limits.max_stack_size.soft_limit), value(limits.max_address_space.soft_limit))
    }

    /// The CPU time of all its threads, past and present.
    pub fn cpu_time(&self) -> Result<Duration> {
        let time = nix::time::clock_getcpuclockid(Pid::from_raw(self.pid)).and_then(nix::time::clock_gettime);
        time.map(Duration::from).map_err(|error| self.failure("reading the target's CPU time", error))
    }
}

/// Readable once the process has exited.
impl AsFd for Target {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_deleted_or_renamed_is_the_same_file() {
        let file = |inode, path: &str| Backing::File { id: (8, 1, inode), path: path.into() };
        assert_eq!(file(7, "/lib/libc.so.6"), file(7, "/lib/libc.so.6 (deleted)"));
        assert_ne!(file(7, "/lib/libc.so.6"), file(9, "/lib/libc.so.6"));
        assert_ne!(file(7, "/lib/libc.so.6"), Backing::Anonymous);
    }
}
