//! What a thread is doing, as far as `/proc` tells. Asking wakes nobody.

use std::fs;

use procfs::process::{Stat, StatFlags};

use crate::proc_file;
use crate::process::Process;

/// The kernel's own threads within a process: io_uring's and vhost's workers. They never run user code.
const KERNEL_WORKER: u32 = 0x10 | 0x4000;

/// A thread's instruction and stack pointers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub ip: u64,
    pub sp: u64,
}

/// A system call's number and arguments.
pub(crate) type Call = (i64, [u64; 6]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    /// On a CPU or waiting for one.
    Runnable,
    /// Asleep, stopped or frozen, and in a system call unless its number is negative.
    Still(Position, Call),
}

/// A process in which nothing runs.
pub struct Stillness<'a> {
    process: &'a Process,
    threads: Vec<i32>,
}

impl Stillness<'_> {
    pub fn lasts(&self) -> bool {
        !self.threads.iter().any(|&tid| self.process.is_runnable(tid))
    }
}

impl Process {
    /// `None` for a thread that has ended or that is the kernel's.
    pub(crate) fn user_thread(&self, tid: i32) -> Option<Stat> {
        let not_ours = KERNEL_WORKER | StatFlags::PF_EXITING.bits();
        proc_file::thread_stat(self.pid(), tid).filter(|stat| stat.flags & not_ours == 0)
    }

    pub(crate) fn is_runnable(&self, tid: i32) -> bool {
        self.user_thread(tid).is_some_and(|stat| stat.state == 'R')
    }

    pub(crate) fn is_asleep(&self, tid: i32) -> bool {
        self.user_thread(tid).is_some_and(|stat| stat.state == 'S')
    }

    /// Whether it waits for something that is soon there, as a rule: a page, a disk or a lock of the kernel's.
    pub(crate) fn is_held_up(&self, tid: i32) -> bool {
        // A page that another process supplies, through FUSE or userfaultfd, is waited for in an ordinary sleep.
        let is_in_fault = || matches!(self.activity(tid), Some(Activity::Still(_, (..0, _)))) && !self.is_frozen(tid);
        self.user_thread(tid).is_some_and(|stat| stat.state == 'D' || (stat.state == 'S' && is_in_fault()))
    }

    /// Whether it sleeps in the freezer, where the kernel has names for its functions. It would make no call for us.
    pub(crate) fn is_frozen(&self, tid: i32) -> bool {
        let place = fs::read_to_string(format!("/proc/{}/task/{tid}/wchan", self.pid()));
        place.is_ok_and(|place| ["do_freezer_trap", "get_signal"].iter().any(|name| place.starts_with(name)))
    }

    pub(crate) fn has_thread(&self, tid: i32) -> bool {
        fs::exists(format!("/proc/{}/task/{tid}", self.pid())).unwrap_or(false)
    }

    /// `None` for a thread that has ended. `procfs` cannot read the line of one that is in no system call.
    pub(crate) fn activity(&self, tid: i32) -> Option<Activity> {
        let line = fs::read_to_string(format!("/proc/{}/task/{tid}/syscall", self.pid())).ok()?;
        let mut words = line.split_whitespace();
        let Ok(number) = words.next()?.parse() else { return Some(Activity::Runnable) };
        let words: Vec<u64> = words.filter_map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
        let (arguments, &[sp, ip]) = words.split_last_chunk()?;
        Some(Activity::Still(Position { ip, sp }, (number, arguments.try_into().unwrap_or_default())))
    }

    /// Whether the thread exists, and can run user code.
    pub fn has_user_thread(&self, tid: i32) -> bool {
        self.user_thread(tid).is_some()
    }

    /// `None` unless every thread but `held` is asleep, stopped or frozen just now.
    pub fn stillness(&self, held: Option<i32>) -> Option<Stillness<'_>> {
        let mut threads = self.threads().ok()?;
        threads.retain(|&tid| Some(tid) != held);
        let mut stillness = Stillness { process: self, threads };
        stillness.lasts().then(|| {
            // The threads of a stopped process all go on together.
            let first = stillness.threads.first().and_then(|&tid| self.user_thread(tid));
            if first.is_some_and(|stat| stat.state == 'T') {
                stillness.threads.truncate(1);
            }
            stillness
        })
    }
}
