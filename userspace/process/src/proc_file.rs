//! Files in `/proc`, where `procfs` does not serve as it is. A name can be any bytes, and `procfs` parses only text.
//! And a process's folder is that of its main thread, which shows no memory, files or root once that thread has ended.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use procfs::process::{MemoryMap, MemoryMaps, Stat, StatFlags, Status};
use procfs::{FromRead, ProcError, ProcResult};

/// How often threads are listed, in a process whose threads all end before they can be asked.
const LISTINGS: usize = 8;

fn parse<T: FromRead>(path: impl AsRef<Path>) -> Option<T> {
    T::from_read(String::from_utf8_lossy(&std::fs::read(path).ok()?).as_bytes()).ok()
}

fn is_ending(stat: &Stat) -> bool {
    stat.flags & StatFlags::PF_EXITING.bits() != 0
}

pub(crate) fn is_live_thread(pid: i32, tid: i32) -> bool {
    thread_stat(pid, tid).is_some_and(|stat| !is_ending(&stat))
}

/// The main thread comes first, even if it has ended.
pub(crate) fn threads(pid: i32) -> std::io::Result<impl Iterator<Item = i32>> {
    Ok(std::fs::read_dir(format!("/proc/{pid}/task"))?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()))
}

/// What `read` finds in `/proc/ID`, for the ID of a thread that has not ended. It must fail for one that has.
pub fn through_live_thread<T, E>(pid: i32, read: impl Fn(i32) -> Result<T, E>) -> Result<T, E> {
    let error = match read(pid) {
        Err(error) if !is_live_thread(pid, pid) => error,
        outcome => return outcome,
    };
    for tid in (0..LISTINGS).filter_map(|_| threads(pid).ok()).flatten().filter(|&tid| tid != pid) {
        let outcome = read(tid);
        // Otherwise its ID may have passed to another process.
        if is_live_thread(pid, tid) {
            return outcome;
        }
    }
    Err(error)
}

/// `None` if there is no such process. It is a zombie only once all its threads have ended.
pub fn stat(pid: i32) -> Option<Stat> {
    let main: Stat = parse(format!("/proc/{pid}/stat"))?;
    if !is_ending(&main) || main.num_threads < 2 {
        return Some(main);
    }
    let read = |id| parse(format!("/proc/{id}/stat")).filter(|stat| !is_ending(stat)).ok_or(());
    let flags = main.flags & !StatFlags::PF_EXITING.bits();
    Some(match through_live_thread(pid, read) {
        Ok(live) => {
            let mut stat = main;
            (stat.state, stat.flags, stat.vsize) = (live.state, flags, live.vsize);
            (stat.startcode, stat.startstack) = (live.startcode, live.startstack);
            stat
        }
        Err(()) => main,
    })
}

/// A process's name exactly, where [`stat`] replaces the bytes that are not UTF-8.
pub fn name(pid: i32) -> Option<OsString> {
    let mut bytes = std::fs::read(format!("/proc/{pid}/comm")).ok()?;
    bytes.pop().map(|_line_break| OsString::from_vec(bytes))
}

pub(crate) fn thread_stat(pid: i32, tid: i32) -> Option<Stat> {
    parse(format!("/proc/{pid}/task/{tid}/stat"))
}

/// One of our own threads, as the others can see it.
pub struct OwnThread(PathBuf);

impl OwnThread {
    pub fn current() -> Option<Self> {
        std::fs::canonicalize("/proc/thread-self/stat").ok().map(Self)
    }

    /// Whether it has a CPU, or waits for nothing else.
    pub fn is_ready(&self) -> bool {
        parse(&self.0).is_some_and(|stat: Stat| stat.state == 'R')
    }
}

/// A thread's `stat`, for when each microsecond counts between reading it and acting on it.
pub(crate) struct Whereabouts(File, [u8; 1024]);

impl Whereabouts {
    pub fn open(pid: i32, tid: i32) -> Option<Self> {
        Some(Self(File::open(format!("/proc/{pid}/task/{tid}/stat")).ok()?, [0; 1024]))
    }

    /// Whether the thread runs on `cpu`, or waits for it.
    pub fn is_ready_on(&mut self, cpu: i32) -> bool {
        const FROM_STATE_TO_CPU: usize = 36;
        let len = self.0.read_at(&mut self.1, 0).unwrap_or(0);
        let after_name = self.1[..len].rsplit(|&byte| byte == b')').next().unwrap_or_default();
        let mut fields = after_name.split(|&byte| byte == b' ').skip(1);
        let number = |field| str::from_utf8(field).ok()?.parse().ok();
        fields.next() == Some(b"R") && fields.nth(FROM_STATE_TO_CPU - 1).and_then(number) == Some(cpu)
    }
}

/// Of one thread. The main thread has the process's ID.
pub fn status(pid: i32, tid: i32) -> Option<Status> {
    parse(format!("/proc/{pid}/task/{tid}/status"))
}

/// Each mapping in `maps` or `smaps`, with its name. `procfs` gets no names, since it also gives some a meaning.
pub(crate) fn maps(directory: &procfs::process::Process, file: &str) -> ProcResult<Vec<(MemoryMap, Vec<u8>)>> {
    let (mut bytes, mut nameless, mut names) = (Vec::new(), Vec::new(), Vec::new());
    directory.open_relative(file)?.read_to_end(&mut bytes)?;
    if bytes.is_empty() {
        return Err(ProcError::NotFound(None));
    }
    for line in bytes.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
        // The other lines of `smaps` start with a capital.
        let is_mapping = !line[0].is_ascii_uppercase();
        let name = line.splitn(6, |&byte| byte == b' ').nth(5).filter(|_| is_mapping).unwrap_or_default();
        nameless.extend(line[..line.len() - name.len()].iter().chain(b"\n"));
        names.extend(is_mapping.then(|| name.trim_ascii_start().to_vec()));
    }
    Ok(MemoryMaps::from_read(&nameless[..])?.into_iter().zip(names).collect())
}
