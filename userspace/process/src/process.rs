//! A process that we hold on to: its identity, memory and `/proc` files.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;
use procfs::process::{LimitValue, MMPermissions, MemoryMap, StatFlags, Status, VmFlags};
use procfs::{ProcError, ProcResult};
use rustix::process::{PidfdFlags, pidfd_open};

use crate::error::{ProcessError, Result};
use crate::memo::Memo;
use crate::{PAGE, proc_file};

/// The name of the files in memory that hold stored code.
pub(crate) const STORED_CODE: &str = "reopt stored code";
/// In a page map.
pub(crate) const PRESENT: u64 = 1 << 63;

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
    /// Stored code, whose pages are shared until they are written to.
    Stored,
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

pub struct Process {
    pid: i32,
    directory: procfs::process::Process,
    pub(crate) pidfd: OwnedFd,
    /// Bound to the address space that the process had when we opened it, so no write can land after an `exec`.
    memory: File,
    start_ticks: u64,
    cpu_clock: ClockId,
    /// Its `statm`, once that has been read.
    sizes: OnceLock<Option<File>>,
    pub(crate) memo: Memo,
    /// Once it is followed with its forks: a perf event that counts their CPU time, and its own when that began.
    pub(crate) forks: OnceLock<(File, Duration)>,
}

impl Process {
    pub fn open(pid: i32) -> Result<Self> {
        let directory = procfs::process::Process::new(pid).map_err(|_| ProcessError::NoSuchProcess(pid))?;
        let status = proc_file::status(pid, pid).ok_or(ProcessError::NoSuchProcess(pid))?;
        if status.tgid != pid {
            return Err(ProcessError::IsThread { tid: pid, pid: status.tgid });
        }
        let id = rustix::process::Pid::from_raw(pid).ok_or(ProcessError::NoSuchProcess(pid))?;
        let pidfd = pidfd_open(id, PidfdFlags::empty()).map_err(|errno| match errno {
            rustix::io::Errno::SRCH => ProcessError::NoSuchProcess(pid),
            other => crate::kernel::check().err().unwrap_or(ProcessError::system("pidfd_open", other)),
        })?;
        let stat = proc_file::stat(pid).ok_or(ProcessError::NoSuchProcess(pid))?;
        if stat.flags & StatFlags::PF_KTHREAD.bits() != 0 {
            return Err(ProcessError::NoProgram { pid, why: "it is a kernel thread" });
        }
        if matches!(stat.state, 'Z' | 'X') {
            return Err(ProcessError::NoProgram { pid, why: "it has exited" });
        }
        let memory = proc_file::through_live_thread(pid, |id| {
            let memory = OpenOptions::new().read(true).write(true).open(format!("/proc/{id}/mem"))?;
            // That of a thread that has ended can be opened, and holds nothing.
            if proc_file::is_live_thread(pid, id) { Ok(memory) } else { Err(io::Error::from(ErrorKind::NotFound)) }
        });
        let memory = memory.map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => ProcessError::ptrace_denied(pid),
            ErrorKind::NotFound => ProcessError::NoSuchProcess(pid),
            _ if error.raw_os_error() == Some(libc::ESRCH) => ProcessError::NoSuchProcess(pid),
            _ => ProcessError::system("opening the target's memory", error),
        })?;
        // `directory` holds the directory open, so this fails if the number went to another process meanwhile.
        directory.stat().map_err(|_| ProcessError::NoSuchProcess(pid))?;
        let cpu_clock = clock_getcpuclockid(Pid::from_raw(pid)).map_err(|_| ProcessError::NoSuchProcess(pid))?;
        let (sizes, memo, forks) = Default::default();
        Ok(Self { pid, directory, pidfd, memory, start_ticks: stat.starttime, cpu_clock, sizes, memo, forks })
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// With the process ID, names one process for as long as the machine stays up.
    pub fn start_ticks(&self) -> u64 {
        self.start_ticks
    }

    pub fn name(&self) -> String {
        self.directory.stat().map(|stat| stat.comm).unwrap_or_default()
    }

    /// The device and inode of its root folder, unless that is ours too.
    pub fn foreign_root(&self) -> Result<Option<(u64, u64)>> {
        let identity = |path: &str| fs::metadata(path).map(|found| (found.dev(), found.ino()));
        let theirs = proc_file::through_live_thread(self.pid, |id| identity(&format!("/proc/{id}/root")));
        Ok(Some(theirs.map_err(|_| ProcessError::Gone)?).filter(|&theirs| identity("/").ok() != Some(theirs)))
    }

    /// Of those that have ended, and that it has waited for.
    pub fn cpu_time_of_children(&self) -> Duration {
        let ticks = proc_file::stat(self.pid).map_or(0, |stat| stat.cutime.saturating_add(stat.cstime));
        crate::TICK * u32::try_from(ticks).unwrap_or(u32::MAX)
    }

    /// False once the process has exited or replaced its program.
    pub fn is_alive(&self) -> bool {
        // A read of an unmapped address fails while the address space exists, and is empty afterwards.
        !matches!(self.memory.read_at(&mut [0], 0), Ok(0))
    }

    /// Reads from the folder of a thread that has not ended. `read` must fail in that of one that has.
    fn in_live_folder<T>(&self, read: impl Fn(&procfs::process::Process) -> ProcResult<T>) -> ProcResult<T> {
        proc_file::through_live_thread(self.pid, |id| match id == self.pid {
            true => read(&self.directory),
            false => read(&procfs::process::Process::new(id)?),
        })
    }

    pub(crate) fn failure(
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

    /// Whether the mapping that holds `at` is locked in memory.
    pub fn is_locked(&self, at: u64) -> bool {
        self.locked_ranges().iter().any(|range| range.contains(&at))
    }

    pub fn locked_ranges(&self) -> Vec<Range<u64>> {
        // Reading smaps walks all its page tables, so that is left for a process that locks something.
        let locks = self.status().is_some_and(|status| status.vmlck.is_some_and(|kilobytes| kilobytes > 0));
        let maps = locks.then(|| self.in_live_folder(|folder| proc_file::maps(folder, "smaps")).ok());
        let maps = maps.flatten().into_iter().flatten();
        let maps = maps.map(|(map, _)| map);
        maps.filter(|map| map.extension.vm_flags.contains(VmFlags::LO))
            .map(|map| map.address.0..map.address.1)
            .collect()
    }

    pub fn mappings(&self) -> Result<Vec<Mapping>> {
        self.memo.or_read(|| self.read_mappings())
    }

    fn read_mappings(&self) -> Result<Vec<Mapping>> {
        let maps = self
            .in_live_folder(|folder| proc_file::maps(folder, "maps"))
            .map_err(|error| self.failure("reading the target's mappings", error))?;
        if !self.is_alive() {
            return Err(ProcessError::Gone);
        }
        let convert = |(map, name): (MemoryMap, Vec<u8>)| Mapping {
            range: map.address.0..map.address.1,
            writable: map.perms.contains(MMPermissions::WRITE),
            executable: map.perms.contains(MMPermissions::EXECUTE),
            shared: map.perms.contains(MMPermissions::SHARED),
            file_offset: map.offset,
            backing: match &name[..] {
                _ if name.strip_prefix(b"/memfd:").is_some_and(|it| it.starts_with(STORED_CODE.as_bytes())) => {
                    Backing::Stored
                }
                [b'/', ..] if map.inode != 0 => {
                    // `maps` shows a line break as these characters, which a name can hold too.
                    let is_ambiguous = name.windows(4).any(|part| part == br"\012");
                    let link = is_ambiguous.then(|| self.with_mapped(&(map.address.0..map.address.1), fs::read_link));
                    let path = link.and_then(io::Result::ok).unwrap_or_else(|| OsString::from_vec(name).into());
                    Backing::File { id: (map.dev.0, map.dev.1, map.inode), path }
                }
                b"[heap]" => Backing::Heap,
                b"[stack]" => Backing::Stack,
                b"[vdso]" | b"[vvar]" | b"[vsyscall]" => Backing::Kernel,
                _ => Backing::Anonymous,
            },
        };
        Ok(maps.into_iter().map(convert).collect())
    }

    /// The pages that have been written to, and so may differ from the file that they map.
    pub fn private_pages(&self, range: Range<u64>) -> Result<Vec<u64>> {
        Ok(self.resident_pages(range)?.into_iter().filter_map(|(at, is_private)| is_private.then_some(at)).collect())
    }

    /// The pages that are mapped in or swapped out, each with whether it has been written to.
    pub fn resident_pages(&self, range: Range<u64>) -> Result<Vec<(u64, bool)>> {
        const SWAPPED: u64 = 1 << 62;
        const OF_FILE: u64 = 1 << 61;
        let entries = (range.start..).step_by(PAGE as usize).zip(self.page_map(range)?);
        let resident = entries.filter(|(_, entry)| entry & (PRESENT | SWAPPED) != 0);
        Ok(resident.map(|(at, entry)| (at, entry & SWAPPED != 0 || entry & OF_FILE == 0)).collect())
    }

    /// `procfs` takes many times as long as the kernel does, which tells in a large library's text.
    pub(crate) fn page_map(&self, range: Range<u64>) -> Result<Vec<u64>> {
        let mut entries = vec![[0; 8]; range.end.div_ceil(PAGE).saturating_sub(range.start / PAGE) as usize];
        let map = self.in_live_folder(|folder| {
            let map = folder.open_relative("pagemap")?;
            // That of a thread that has ended holds nothing.
            Ok(map.read_exact_at(&mut [0; 8], 0).map(|()| map)?)
        });
        let read = map.and_then(|map| Ok(map.read_exact_at(entries.as_flattened_mut(), range.start / PAGE * 8)?));
        read.map_err(|error| self.failure("reading the target's page map", error))?;
        Ok(entries.into_iter().map(u64::from_le_bytes).collect())
    }

    /// The main thread comes first, unless it has ended.
    pub fn threads(&self) -> Result<Vec<i32>> {
        let threads = proc_file::threads(self.pid);
        let mut threads: Vec<i32> =
            threads.map_err(|error| self.failure("listing the target's threads", error))?.collect();
        if threads.len() > 1 && !proc_file::is_live_thread(self.pid, self.pid) {
            threads.retain(|&tid| tid != self.pid);
        }
        Ok(threads)
    }

    /// That of its main thread, or of another if that has ended.
    pub fn status(&self) -> Option<Status> {
        let read = |id| proc_file::status(self.pid, id).filter(|status| status.vmsize.is_some()).ok_or(());
        self.memo.or_read(|| proc_file::through_live_thread(self.pid, read)).ok()
    }

    pub(crate) fn tracer_of(&self, tid: i32) -> Option<i32> {
        proc_file::status(self.pid, tid).map(|status| status.tracerpid).filter(|&tracer| tracer != 0)
    }

    /// Fails if a debugger or another tracer holds any thread.
    pub fn ensure_untraced(&self) -> Result<()> {
        match self.threads()?.into_iter().find_map(|tid| self.tracer_of(tid)) {
            Some(tracer) => Err(ProcessError::Traced { pid: self.pid, tracer }),
            None => Ok(()),
        }
    }

    /// Whether it has a handler for any signal but the two that libc keeps for itself, or we cannot tell.
    pub fn catches_signals(&self) -> bool {
        const LIBC_SIGNALS: u64 = 0b11 << 31;
        self.status().is_none_or(|status| status.sigcgt & !LIBC_SIGNALS != 0)
    }

    /// In kilobytes, all its code that cannot be written. It changes when a library comes or goes, or is unprotected.
    pub fn code_size(&self) -> Option<u64> {
        self.status().and_then(|status| Some(status.vmexe? + status.vmlib?))
    }

    /// The pages that it has mapped, less its private data and its stack. A change in `code_size` shows here too, at a
    /// tenth of the cost. `None` once its main thread has ended.
    pub fn size_without_data(&self) -> Option<u64> {
        let (file, mut text) = (self.sizes.get_or_init(|| self.directory.open_relative("statm").ok()), [0; 160]);
        let len = file.as_ref()?.read_at(&mut text, 0).ok()?;
        let mut fields = str::from_utf8(&text[..len]).ok()?.split(' ');
        let (all, data): (u64, u64) = (fields.next()?.parse().ok()?, fields.nth(4)?.parse().ok()?);
        all.checked_sub(data).filter(|&pages| pages > 0)
    }

    pub fn has_shadow_stack(&self) -> bool {
        // `procfs` does not know this field.
        let read = |id| {
            let status = fs::read(format!("/proc/{id}/status")).map_err(drop)?;
            if status.windows(7).any(|word| word == b"VmSize:") { Ok(status) } else { Err(()) }
        };
        let status = proc_file::through_live_thread(self.pid, read).unwrap_or_default();
        String::from_utf8_lossy(&status)
            .lines()
            .any(|line| line.starts_with("x86_Thread_features:") && line.contains("shstk"))
    }

    /// The address of the main program's first instruction.
    pub fn entry_point(&self) -> Option<u64> {
        self.in_live_folder(|folder| folder.auxv()?.remove(&libc::AT_ENTRY).ok_or(ProcError::NotFound(None))).ok()
    }

    pub fn open_executable(&self) -> io::Result<File> {
        proc_file::through_live_thread(self.pid, |id| File::open(format!("/proc/{id}/exe")))
    }

    /// The value that an environment variable had when the process started.
    pub fn variable(&self, name: &str) -> Option<OsString> {
        self.in_live_folder(|folder| folder.environ()?.remove(OsStr::new(name)).ok_or(ProcError::NotFound(None))).ok()
    }

    /// The libraries that `LD_PRELOAD` named when the process started.
    pub fn preloads(&self) -> Vec<PathBuf> {
        let list = self.variable("LD_PRELOAD").unwrap_or_default();
        let names = list.as_bytes().split(|byte| b" :".contains(byte)).filter(|name| !name.is_empty());
        names.map(|name| OsStr::from_bytes(name).into()).collect()
    }

    /// The soft limits on the main stack and on the address space. `None` is unlimited.
    pub fn stack_and_address_limits(&self) -> (Option<u64>, Option<u64>) {
        let value = |limit| if let LimitValue::Value(bytes) = limit { Some(bytes) } else { None };
        let Ok(limits) = self.directory.limits() else { return (None, None) };
        (value(limits.max_stack_size.soft_limit), value(limits.max_address_space.soft_limit))
    }

    /// Whether its limit on address space allows for this much more.
    pub(crate) fn may_grow_by(&self, bytes: u64) -> bool {
        let mut quick = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the kernel writes only to `quick`. This is many times faster than `/proc`, but needs more rights.
        let is_known = unsafe { libc::prlimit(self.pid, libc::RLIMIT_AS, std::ptr::null(), &raw mut quick) } == 0;
        let limit = if is_known {
            Some(quick.rlim_cur).filter(|&limit| limit != libc::RLIM_INFINITY)
        } else {
            self.stack_and_address_limits().1
        };
        limit.is_none_or(|limit| {
            self.status().and_then(|it| it.vmsize).is_some_and(|kilobytes| kilobytes * 1024 + bytes <= limit)
        })
    }

    /// A thread's CPU time, and how often it has been given a CPU.
    pub fn turns(&self, tid: i32) -> Option<(Duration, u64)> {
        let found = self.directory.task_from_tid(tid).and_then(|task| task.schedstat()).ok()?;
        Some((Duration::from_nanos(found.sum_exec_runtime), found.pcount))
    }

    /// The CPU time of all its threads, past and present.
    pub fn cpu_time(&self) -> Result<Duration> {
        self.cpu_clock.now().map(Duration::from).map_err(|error| self.failure("reading the target's CPU time", error))
    }
}

/// Readable once the process has exited.
impl AsFd for Process {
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
