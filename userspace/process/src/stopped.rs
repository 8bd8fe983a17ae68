//! One thread in a ptrace stop.
//!
//! Stops are observed without being consumed, so a signal on its way to the thread is still delivered if we die.

use std::time::{Duration, Instant};

use libc::user_regs_struct;
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;

use crate::alarm::Alarm;
use crate::error::{ProcessError, Result};
use crate::process::Process;
use crate::threads::Position;

/// A thread that takes longer than this over one step may be frozen, and is asked to stop where it is.
const SLOW_STEP: Duration = Duration::from_millis(200);
/// Outlasts any wait for a CPU.
const LONGEST_STEP: Duration = Duration::from_secs(30);
const USER_64_BIT_CODE: u64 = 0x33;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    /// By our request.
    Interrupt,
    /// By job control. The thread goes back to that state when we let go.
    Group,
    /// About to receive this signal.
    Signal(i32),
    Syscall,
    Exited,
}

/// Dropping it lets the thread go.
pub struct Stopped<'a> {
    pub(crate) process: &'a Process,
    pub(crate) tid: Pid,
    pub(crate) stop: Stop,
    /// Those with which it is to go on.
    pub(crate) registers: user_regs_struct,
    /// Just before the stop, it was under no seccomp policy.
    pub(crate) was_unconfined: bool,
    began: Instant,
}

impl<'a> Stopped<'a> {
    /// For a thread that has been in this stop since `began` at the earliest.
    pub(crate) fn new(process: &'a Process, tid: Pid, stop: Stop, began: Instant) -> Option<Self> {
        Some(Self { process, tid, stop, registers: ptrace::getregs(tid).ok()?, was_unconfined: false, began })
    }

    pub(crate) fn with_registers(process: &'a Process, tid: Pid, stop: Stop, registers: user_regs_struct) -> Self {
        Self { process, tid, stop, registers, was_unconfined: false, began: Instant::now() }
    }

    pub fn process(&self) -> &'a Process {
        self.process
    }

    pub fn tid(&self) -> i32 {
        self.tid.as_raw()
    }

    /// How long it has been held.
    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn position(&self) -> Position {
        Position { ip: self.registers.rip, sp: self.registers.rsp }
    }

    pub fn thread_pointer(&self) -> u64 {
        self.registers.fs_base
    }

    pub(crate) fn is_in_system_call(&self) -> bool {
        self.registers.orig_rax as i32 >= 0
    }

    /// Whether it may be sent on a detour, or elsewhere.
    pub(crate) fn is_at_safe_point(&self) -> bool {
        self.stop == Stop::Interrupt && self.registers.cs == USER_64_BIT_CODE && !self.is_in_restartable_sequence()
    }

    /// Has a thread that is between two instructions go on at `ip`.
    pub fn move_to(&mut self, ip: u64) -> Result<()> {
        match self.is_in_system_call() {
            true => Ok(()),
            false => self.set_registers(user_regs_struct { rip: ip, ..self.registers }),
        }
    }

    pub(crate) fn set_registers(&mut self, registers: user_regs_struct) -> Result<()> {
        ptrace::setregs(self.tid, registers).map_err(|_| ProcessError::Busy("a thread has ended"))?;
        self.registers = registers;
        Ok(())
    }

    /// The kernel aborts such a sequence only if the thread resumes inside it, which a detour would hide.
    fn is_in_restartable_sequence(&self) -> bool {
        const GET_RSEQ_CONFIGURATION: usize = 0x420f;
        let mut configuration = [0u64; 3];
        // SAFETY: the kernel writes at most the given number of bytes, which is the size of `configuration`.
        unsafe { libc::syscall(libc::SYS_ptrace, GET_RSEQ_CONFIGURATION, self.tid(), 24usize, &raw mut configuration) };
        let field =
            |base: u64, offset: u64| (base != 0).then(|| self.process.read_u64(base.wrapping_add(offset)).ok())?;
        let inside = || {
            let sequence = field(configuration[0], 8)?;
            Some(self.registers.rip.wrapping_sub(field(sequence, 8)?) < field(sequence, 16)?)
        };
        inside().unwrap_or(false)
    }
}

impl Drop for Stopped<'_> {
    fn drop(&mut self) {
        detach(self.tid, self.stop);
    }
}

pub(crate) fn detach(tid: Pid, stop: Stop) {
    let signal = if let Stop::Signal(signal) = stop { signal } else { 0 };
    // SAFETY: PTRACE_DETACH takes the signal as an integer and touches no memory. nix's wrapper cannot pass on
    // real-time signals. It fails only if the thread was killed, or has been let go already.
    unsafe { libc::ptrace(libc::PTRACE_DETACH, tid.as_raw(), 0usize, signal as usize) };
}

/// Traces a thread without disturbing it. False if it has ended.
pub(crate) fn seize(process: &Process, tid: Pid) -> Result<bool> {
    match ptrace::seize(tid, ptrace::Options::PTRACE_O_TRACESYSGOOD) {
        Ok(()) => Ok(true),
        Err(Errno::ESRCH) => Ok(false),
        Err(_) => match process.tracer_of(tid.as_raw()) {
            Some(tracer) => Err(ProcessError::Traced { pid: process.pid(), tracer }),
            None if process.user_thread(tid.as_raw()).is_none() => Ok(false),
            None => Err(ProcessError::ptrace_denied(process.pid())),
        },
    }
}

/// Waits for a stop that is on its way. The calling thread must have an [`Alarm`].
///
/// Looking again and again would keep taking the CPU from the thread that needs it in order to stop.
pub(crate) fn wait(tid: Pid) -> Result<Stop> {
    let (began, mut is_interrupted) = (Instant::now(), false);
    loop {
        match Alarm::interrupting(|| stop_of(tid, 0)) {
            Some(Stop::Exited) => return Err(ProcessError::Busy("a thread has ended")),
            Some(stop) => return Ok(stop),
            None if began.elapsed() > LONGEST_STEP => return Err(ProcessError::Busy("a thread does not run")),
            None if began.elapsed() > SLOW_STEP && !is_interrupted => is_interrupted = ptrace::interrupt(tid).is_ok(),
            None => nap(began),
        }
    }
}

/// Gives the CPU to a thread that needs it in order to stop; for longer if we have been waiting `since` long ago.
pub(crate) fn nap(since: Instant) {
    std::thread::sleep((since.elapsed() / 8).clamp(Duration::from_micros(15), Duration::from_millis(2)));
}

pub(crate) fn poll(tid: Pid) -> Option<Stop> {
    stop_of(tid, libc::WNOHANG)
}

fn stop_of(tid: Pid, flags: i32) -> Option<Stop> {
    let flags = flags | libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT | libc::__WALL;
    // SAFETY: all zeros is a valid siginfo_t, waitid writes only to it, and it fills the fields read here or leaves
    // them zero. nix's wrapper cannot report real-time signals.
    let (outcome, pid, code, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let outcome = Errno::result(libc::waitid(libc::P_PID, tid.as_raw() as libc::id_t, &raw mut info, flags));
        (outcome, info.si_pid(), info.si_code, info.si_status())
    };
    match (code, status >> 8, status & 0xff) {
        _ if outcome.is_err_and(|errno| errno != Errno::EINTR) => Some(Stop::Exited),
        _ if pid == 0 => None,
        (libc::CLD_TRAPPED | libc::CLD_STOPPED, libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Some(Stop::Interrupt),
        (libc::CLD_TRAPPED | libc::CLD_STOPPED, libc::PTRACE_EVENT_STOP, _) => Some(Stop::Group),
        (libc::CLD_TRAPPED, _, signal) if signal == libc::SIGTRAP | 0x80 => Some(Stop::Syscall),
        (libc::CLD_TRAPPED, _, signal) => Some(Stop::Signal(signal)),
        (libc::CLD_STOPPED, ..) => None,
        _ => Some(Stop::Exited),
    }
}
