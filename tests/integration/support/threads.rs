//! The threads of a process, and whether anything has woken those that sleep.

use std::collections::BTreeMap;
use std::fs;

use super::{Process, wait_for};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Thread {
    pub name: String,
    pub state: char,
    pub is_traced: bool,
    /// How often it has left a processor. A thread that is woken, or stopped, leaves one again.
    pub switches: u64,
}

/// Threads that are in a blocking call which nothing should end.
pub struct Sleepers {
    process: Process,
    threads: BTreeMap<i32, Thread>,
}

impl Process {
    /// A size from its status file, such as `VmData`.
    #[track_caller]
    pub fn status_bytes(self, key: &str) -> u64 {
        self.status(key).strip_suffix(" kB").unwrap().parse::<u64>().unwrap() << 10
    }

    /// By their IDs.
    #[track_caller]
    pub fn threads(self) -> BTreeMap<i32, Thread> {
        let thread = |entry: fs::DirEntry| {
            let status = fs::read_to_string(entry.path().join("status")).ok()?;
            let field = |key| status.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
            let count = |key| field(key)?.parse::<u64>().ok();
            let thread = Thread {
                name: field("Name:")?.into(),
                state: field("State:")?.chars().next()?,
                is_traced: field("TracerPid:")? != "0",
                switches: count("voluntary_ctxt_switches:")? + count("nonvoluntary_ctxt_switches:")?,
            };
            Some((entry.file_name().to_str()?.parse().ok()?, thread))
        };
        fs::read_dir(format!("/proc/{}/task", self.0)).unwrap().filter_map(|entry| thread(entry.ok()?)).collect()
    }

    /// Whether no thread is traced or stopped.
    #[track_caller]
    pub fn runs_free(self) -> bool {
        self.threads().values().all(|thread| !thread.is_traced && !matches!(thread.state, 'T' | 't'))
    }

    /// Waits until `count` threads whose names start with `prefix` have gone to sleep.
    #[track_caller]
    pub fn sleepers(self, prefix: &str, count: usize) -> Sleepers {
        let mut last = BTreeMap::new();
        let threads = wait_for(&format!("{count} threads to sleep"), || {
            let mut now = self.threads();
            now.retain(|_, thread| thread.name.starts_with(prefix) && thread.state == 'S');
            let earlier = std::mem::replace(&mut last, now);
            (earlier.len() == count && earlier == last).then_some(earlier)
        });
        Sleepers { process: self, threads }
    }
}

impl Sleepers {
    #[track_caller]
    pub fn assert_none_woke(&self) {
        let now = self.process.threads();
        let woken = self.threads.iter().filter(|(id, thread)| now.get(id) != Some(thread));
        let woken: Vec<_> = woken.map(|(id, thread)| (thread, now.get(id))).collect();
        assert!(woken.is_empty(), "{} threads were woken, such as {:#?}", woken.len(), &woken[..woken.len().min(3)]);
    }
}
