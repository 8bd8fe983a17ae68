//! Files in `/proc` that hold a name, which can be any bytes. `procfs` parses only text.

use std::io::Read;

use procfs::process::{MemoryMap, MemoryMaps, Stat, Status};
use procfs::{FromRead, ProcResult};

fn parse<T: FromRead>(path: String) -> Option<T> {
    T::from_read(String::from_utf8_lossy(&std::fs::read(path).ok()?).as_bytes()).ok()
}

/// `None` if there is no such process.
pub fn stat(pid: i32) -> Option<Stat> {
    parse(format!("/proc/{pid}/stat"))
}

pub(crate) fn thread_stat(pid: i32, tid: i32) -> Option<Stat> {
    parse(format!("/proc/{pid}/task/{tid}/stat"))
}

/// Of one thread. The main thread has the process's ID.
pub fn status(pid: i32, tid: i32) -> Option<Status> {
    parse(format!("/proc/{pid}/task/{tid}/status"))
}

/// Each mapping in `maps` or `smaps`, with its name. `procfs` gets no names, since it also gives some a meaning.
pub(crate) fn maps(directory: &procfs::process::Process, file: &str) -> ProcResult<Vec<(MemoryMap, Vec<u8>)>> {
    let (mut bytes, mut nameless, mut names) = (Vec::new(), Vec::new(), Vec::new());
    directory.open_relative(file)?.read_to_end(&mut bytes)?;
    for line in bytes.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
        // The other lines of `smaps` start with a capital.
        let is_mapping = !line[0].is_ascii_uppercase();
        let name = line.splitn(6, |&byte| byte == b' ').nth(5).filter(|_| is_mapping).unwrap_or_default();
        nameless.extend(line[..line.len() - name.len()].iter().chain(b"\n"));
        names.extend(is_mapping.then(|| name.trim_ascii_start().to_vec()));
    }
    Ok(MemoryMaps::from_read(&nameless[..])?.into_iter().zip(names).collect())
}
