//! The guardian: a small process of ours that restores what a killed controller cannot.
//!
//! A process never needs it in order to be right. But gates and progress counters each cost a detour, and would stay
//! until `reopt detach`. So while a process has those, the guardian knows of it through a pipe, which our death closes.

use std::collections::BTreeMap;
use std::io::{BufRead, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, PoisonError};

use reopt_process::Process;

/// The hidden command of `reopt` that runs it.
pub const COMMAND: &str = "guard";

static GUARDIAN: Mutex<Option<Child>> = Mutex::new(None);

/// The process is restored if we die while this lives.
pub(crate) struct Guard(i32);

impl Guard {
    pub fn new(process: &Process) -> Self {
        tell(&format!("{} {}\n", process.pid(), process.start_ticks()));
        Self(process.pid())
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            tell(&format!("{}\n", self.0));
        }
    }
}

/// Without a guardian, a kill costs speed and nothing else, so its failure does not end a run.
fn tell(line: &str) {
    let mut guardian = GUARDIAN.lock().unwrap_or_else(PoisonError::into_inner);
    if guardian.as_mut().is_none_or(|child| !matches!(child.try_wait(), Ok(None))) {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("reopt").args([COMMAND, &std::process::id().to_string()]).current_dir("/");
        *guardian = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok();
    }
    if let Some(pipe) = guardian.as_mut().and_then(|child| child.stdin.as_mut()) {
        let _ = pipe.write_all(line.as_bytes());
    }
}

/// In the guardian: waits for the pipe to close. Returns the ID and start time of each process that is still guarded.
pub(crate) fn listen() -> BTreeMap<i32, u64> {
    let mut guarded = BTreeMap::new();
    for line in std::io::stdin().lock().lines().map_while(Result::ok) {
        match line.split_once(' ').map(|(pid, start)| (pid.parse(), start.parse())) {
            Some((Ok(pid), Ok(start))) => _ = guarded.insert(pid, start),
            _ => guarded.retain(|pid, _| Ok(*pid) != line.parse()),
        }
    }
    guarded
}
