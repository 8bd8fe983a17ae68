//! Telling a running program from a later one with the same process ID.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub pid: i32,
    pub start_ticks: u64,
    /// An `exec` keeps the ID and the start time, but makes a new stack.
    pub stack_start: u64,
}

impl Identity {
    /// `None` if the process has ended.
    pub fn of(pid: i32) -> Option<Self> {
        let stat = reopt_process::proc_file::stat(pid).filter(|stat| !matches!(stat.state, 'Z' | 'X'))?;
        Some(Self { pid, start_ticks: stat.starttime, stack_start: stat.startstack })
    }

    pub fn is_current(&self) -> bool {
        // The kernel shows a stack of zero to those who may not trace the process.
        Self::of(self.pid).is_some_and(|now| now == *self || now == Self { stack_start: 0, ..*self })
    }
}
