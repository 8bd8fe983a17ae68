//! Files in `/proc` that hold a name, which can be any bytes. `procfs` parses only text.

use procfs::FromRead;
use procfs::process::{Stat, Status};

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
