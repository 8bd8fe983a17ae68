//! Drives `tests/programs/families/server.c`, under a name that no other process has.

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use nix::sys::signal::kill;
use nix::unistd::Pid;

use super::{Build, Process, Signal, Target, wait_until};

pub struct Server {
    pub name: String,
    pub target: Target,
}

impl Server {
    pub fn program() -> PathBuf {
        Build::new("families/server.c").program()
    }

    pub fn unique_name() -> String {
        static STARTED: AtomicU32 = AtomicU32::new(0);
        format!("fam{}-{}", std::process::id(), STARTED.fetch_add(1, Ordering::Relaxed))
    }

    #[track_caller]
    pub fn start() -> Self {
        Self::start_with(&mut Command::new(Self::program()))
    }

    /// The name is added to `command`.
    #[track_caller]
    pub fn start_with(command: &mut Command) -> Self {
        let name = Self::unique_name();
        Self { target: Target::start_command(command.arg(&name)), name }
    }

    pub fn parent(&self) -> Process {
        self.target.process()
    }

    #[track_caller]
    pub fn child(&mut self, role: &str) -> Process {
        Process(self.target.ask(role).parse().unwrap())
    }

    /// Every result of every child must have been right.
    #[track_caller]
    pub fn finish(mut self) {
        assert_eq!(self.target.finish().success().stderr, "");
    }
}

impl Process {
    /// Whether its executable's code is changed, as opposed to that of a library.
    #[track_caller]
    pub fn is_patched(self) -> bool {
        self.patched_files().iter().any(|name| !name.contains(".so"))
    }

    #[track_caller]
    pub fn wait_until_patched(self) {
        // The call that maps the first page is made from a stub in the text, which is there for a moment and is no patch.
        let has_cache = || self.caches().iter().any(|cache| cache.end - cache.start > 4096);
        wait_until("a process to be patched", || has_cache() && self.is_patched());
    }

    #[track_caller]
    pub fn wait_until_restored(self) {
        wait_until("a process to be restored", || self.changed_text().is_empty());
    }

    #[track_caller]
    pub fn signal(self, signal: Signal) {
        kill(Pid::from_raw(self.0), signal).unwrap();
    }

    /// Sends SIGSTOP, and waits until it has taken effect.
    #[track_caller]
    pub fn stop(self) {
        self.signal(Signal::SIGSTOP);
        wait_until("a process to stop", || self.status("State").starts_with('T'));
    }

    /// Its children that are alive just now.
    pub fn children(self) -> Vec<Self> {
        let list = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.0)).unwrap();
        list.split_whitespace().map(|pid| Self(pid.parse().unwrap())).collect()
    }
}
