//! A control group of a test's own.

use std::fs;
use std::path::PathBuf;

use super::{Process, wait_until};

pub struct Cgroup(pub PathBuf);

impl Cgroup {
    #[track_caller]
    pub fn new(name: &str) -> Self {
        let mounts = fs::read_to_string("/proc/mounts").unwrap();
        Self::within(mounts.lines().find(|line| line.contains(" cgroup2 ")).expect("cgroup2 is mounted"), name)
    }

    /// In whichever version of control groups governs memory here.
    #[track_caller]
    pub fn with_memory(name: &str, bytes: u64) -> Self {
        let mounts = fs::read_to_string("/proc/mounts").unwrap();
        let old = mounts.lines().find(|line| line.contains(" cgroup ") && line.contains("memory"));
        let (group, limit) = match old {
            Some(mount) => (Self::within(mount, name), "memory.limit_in_bytes"),
            None => (Self::new(name), "memory.max"),
        };
        if !group.0.join(limit).exists() {
            fs::write(group.0.with_file_name("cgroup.subtree_control"), "+memory").unwrap();
        }
        fs::write(group.0.join(limit), bytes.to_string()).unwrap();
        group
    }

    #[track_caller]
    fn within(mount: &str, name: &str) -> Self {
        let path = PathBuf::from(mount.split(' ').nth(1).unwrap()).join(name);
        fs::create_dir(&path).unwrap();
        Self(path)
    }

    #[track_caller]
    pub fn add(&self, process: Process) {
        fs::write(self.0.join("cgroup.procs"), process.0.to_string()).unwrap();
    }

    /// Moves a process in, and freezes it as `docker pause` does.
    #[track_caller]
    pub fn freeze(&self, process: Process) {
        self.add(process);
        fs::write(self.0.join("cgroup.freeze"), "1").unwrap();
        self.wait_until_frozen();
    }

    #[track_caller]
    pub fn wait_until_frozen(&self) {
        wait_until("a frozen group", || fs::read_to_string(self.0.join("cgroup.events")).unwrap().contains("frozen 1"));
    }

    pub fn thaw(&self) {
        fs::write(self.0.join("cgroup.freeze"), "0").unwrap();
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = fs::write(self.0.join("cgroup.kill"), "1");
        }
        wait_until("the control group to empty", || fs::remove_dir(&self.0).is_ok());
    }
}
