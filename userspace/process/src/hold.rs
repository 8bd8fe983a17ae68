//! Keeping a process's only thread in one stop through many steps, each of which would otherwise have to catch it.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;

use libc::user_regs_struct;
use nix::sys::ptrace;
use nix::unistd::Pid;

use crate::listing::Facts;
use crate::process::Process;
use crate::stopped::{self, Stop, Stopped};
use crate::{memo, priority};

/// It is of use only to the thread that has made it. Dropping it lets the process go.
pub struct Hold {
    pub(crate) tid: Pid,
    stop: Stop,
    registers: user_regs_struct,
    was_unconfined: bool,
    known: Arc<memo::Facts>,
}

impl Hold {
    /// Takes over from `stopped`, which must not be used again. `None` if anything else can run in the process's memory.
    /// Meanwhile `process`, through which all calls must be made, reads each fact about itself once.
    pub fn of(stopped: &Stopped, process: &Process) -> Option<Self> {
        let Stopped { tid, stop, registers, was_unconfined, .. } = *stopped;
        // Too much work follows for a real-time thread.
        priority::lower();
        let children = std::fs::read_to_string(format!("/proc/{tid}/task/{tid}/children")).ok()?;
        let mut children = children.split_whitespace().filter_map(|child| Facts::of(child.parse().ok()?));
        let is_alone = process.threads().ok()? == [tid.as_raw()] && !children.any(|child| child.borrows_memory());
        is_alone.then(|| Self { tid, stop, registers, was_unconfined, known: process.memo.begin() })
    }

    /// Lets the thread run to the end of its next `mprotect`, for as long as it makes its calls from `code`. `None` if it
    /// makes one from elsewhere, or a signal comes. It has been let go then.
    pub fn after_protecting(mut self, code: &Range<u64>) -> Option<Self> {
        memo::forget_all(&self.known);
        // One stop on entry to each call, and one on exit.
        for is_exit in [false, true].into_iter().cycle() {
            if !code.contains(&self.registers.rip) {
                return None;
            }
            ptrace::syscall(self.tid, None).ok()?;
            self.stop = stopped::wait(self.tid).ok()?;
            self.registers = ptrace::getregs(self.tid).ok().filter(|_| self.stop == Stop::Syscall)?;
            if is_exit && self.registers.orig_rax == libc::SYS_mprotect as u64 {
                break;
            }
        }
        Some(self)
    }

    pub(crate) fn lend<T>(&mut self, process: &Process, work: impl FnOnce(&mut Stopped) -> T) -> T {
        let mut stopped = ManuallyDrop::new(Stopped::with_registers(process, self.tid, self.stop, self.registers));
        stopped.was_unconfined = self.was_unconfined;
        let outcome = work(&mut stopped);
        (self.stop, self.registers) = (stopped.stop, stopped.registers);
        outcome
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        stopped::detach(self.tid, self.stop);
    }
}
