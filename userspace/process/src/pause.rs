//! Stopping every thread of the target for a moment.
//!
//! Each pause runs on a thread of its own. The kernel detaches a thread's tracees when it ends, which is the only way
//! to let go of one that never stopped. Stops are observed without being consumed, so a signal on its way to the
//! target is still delivered if we die.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use libc::user_regs_struct;
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;

use crate::{ProcessError, Result, Target, restart, transfer};

const FIRST_STOP_PATIENCE: Duration = Duration::from_millis(500);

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

pub(crate) struct Thread {
    pub tid: i32,
    pub stop: Stop,
    pub registers: user_regs_struct,
}

/// The target with all its threads stopped. Dropping it lets them go.
pub struct Paused<'a> {
    pub(crate) target: &'a Target,
    pub(crate) threads: Vec<Thread>,
    began: Instant,
}

impl Target {
    /// Runs `work` while every thread is stopped. Gives up with `Busy` if they have not all stopped within `patience`.
    /// Also returns how long the target was held, whatever the outcome.
    pub fn pause<T: Send>(
        &self,
        patience: Duration,
        work: impl FnOnce(&mut Paused) -> Result<T> + Send,
    ) -> (Result<T>, Duration) {
        let _unstoppable = crate::events::NoJobControl::new();
        let _pausing = crate::signals::PAUSES.read();
        let tracer = || {
            crate::priority::raise();
            let mut paused = Paused { target: self, threads: Vec::new(), began: Instant::now() };
            let result = paused.stop_all(patience).and_then(|()| work(&mut paused));
            let began = paused.began;
            drop(paused);
            (result, began.elapsed())
        };
        let joined = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, tracer)?;
            Ok::<_, std::io::Error>(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        joined.unwrap_or_else(|error| (Err(ProcessError::system("starting a thread", error)), Duration::ZERO))
    }
}

impl Paused<'_> {
    fn stop_all(&mut self, patience: Duration) -> Result<()> {
        let mut known = HashSet::new();
        // A thread can start another until it stops, so look again until nothing is new.
        loop {
            let first_round = known.is_empty();
            let mut seized = Vec::new();
            for tid in self.target.threads()? {
                if known.insert(tid) && self.seize(tid)? {
                    seized.push(tid);
                }
            }
            if seized.is_empty() {
                break;
            }
            if first_round {
                self.began = Instant::now();
            }
            seized.retain(|&tid| ptrace::interrupt(Pid::from_raw(tid)).is_ok());
            self.collect(seized, patience)?;
        }
        if self.target.is_alive() && !self.threads.is_empty() { Ok(()) } else { Err(ProcessError::Gone) }
    }

    /// False if the thread has ended.
    fn seize(&self, tid: i32) -> Result<bool> {
        match ptrace::seize(Pid::from_raw(tid), ptrace::Options::PTRACE_O_TRACESYSGOOD) {
            Ok(()) => Ok(true),
            Err(Errno::ESRCH) => Ok(false),
            Err(_) if self.target.status_field(tid, "State").is_none_or(|state| state.starts_with(['Z', 'X'])) => {
                Ok(false)
            }
            Err(_) => Err(match self.target.tracer_of(tid) {
                Some(tracer) => ProcessError::Traced { pid: self.target.pid(), tracer },
                None => ProcessError::ptrace_denied(self.target.pid()),
            }),
        }
    }

    fn collect(&mut self, mut waiting: Vec<i32>, patience: Duration) -> Result<()> {
        let asked = Instant::now();
        loop {
            let polled = Instant::now();
            waiting.retain(|&tid| {
                let Some(stop) = poll_stop(tid) else { return true };
                if let Ok(mut registers) = ptrace::getregs(Pid::from_raw(tid)) {
                    mend(self.target, tid, &mut registers, restart::resume);
                    self.threads.push(Thread { tid, stop, registers });
                }
                false
            });
            if waiting.is_empty() {
                return Ok(());
            }
            // Until one thread stops none is held: they are waiting for a CPU or for the kernel, as they would anyway.
            if self.threads.is_empty() && asked.elapsed() < FIRST_STOP_PATIENCE {
                self.began = polled;
            } else if self.began.elapsed() > patience {
                self.release();
                self.release_stragglers(waiting);
                return Err(ProcessError::Busy("a thread did not stop in time"));
            }
            nap(asked);
        }
    }

    /// Threads that were merely slow to get a CPU still need their system calls restarted.
    fn release_stragglers(&mut self, mut waiting: Vec<i32>) {
        let (held, released) = (self.began.elapsed(), Instant::now());
        while !waiting.is_empty() && released.elapsed() < Duration::from_secs(1) {
            waiting.retain(|&tid| {
                let Some(stop) = poll_stop(tid) else { return true };
                if let Ok(mut registers) = ptrace::getregs(Pid::from_raw(tid)) {
                    mend(self.target, tid, &mut registers, restart::resume);
                    mend(self.target, tid, &mut registers, transfer::resume);
                }
                detach(tid, stop);
                false
            });
            nap(released);
        }
        // No thread was held during this wait.
        self.began = Instant::now().checked_sub(held).unwrap_or(self.began);
    }

    fn release(&mut self) {
        // While the main thread is traced, even an ignored signal interrupts the others' system calls.
        self.threads.sort_by_key(|thread| thread.tid != self.target.pid());
        for mut thread in self.threads.drain(..) {
            // As late as this, because the first pause is the one that installs the finisher.
            mend(self.target, thread.tid, &mut thread.registers, transfer::resume);
            detach(thread.tid, thread.stop);
        }
    }

    /// How long the target has been held.
    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn thread_count(&self) -> usize {
        self.threads.len()
    }

    pub fn target(&self) -> &Target {
        self.target
    }

    /// Each thread's instruction and stack pointers.
    pub fn positions(&self) -> impl Iterator<Item = (u64, u64)> + '_ {
        self.threads.iter().map(|thread| (thread.registers.rip, thread.registers.rsp))
    }

    /// Moves each thread that is between two instructions to where `relocate` says, given its instruction and stack
    /// pointers. Threads in a system call or about to take a signal stay.
    pub fn move_threads(&mut self, mut relocate: impl FnMut(u64, u64) -> Option<u64>) {
        for thread in &mut self.threads {
            let in_user_code = restart::call_number(&thread.registers) < 0 && !matches!(thread.stop, Stop::Signal(_));
            if in_user_code && let Some(rip) = relocate(thread.registers.rip, thread.registers.rsp) {
                let moved = user_regs_struct { rip, ..thread.registers };
                if ptrace::setregs(Pid::from_raw(thread.tid), moved).is_ok() {
                    thread.registers = moved;
                }
            }
        }
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.release();
    }
}

/// Gives the CPU to a thread that needs it in order to stop; for longer if it has been waiting `since` long ago.
pub(crate) fn nap(since: Instant) {
    std::thread::sleep((since.elapsed() / 8).clamp(Duration::from_micros(10), Duration::from_micros(300)));
}

/// Gives a stopped thread the registers that `resume` has for it, if it has any.
fn mend(target: &Target, tid: i32, registers: &mut user_regs_struct, resume: Resume) {
    // Setting them fails only if the thread was killed.
    if let Some(mended) =
        resume(target, tid, registers).filter(|mended| ptrace::setregs(Pid::from_raw(tid), *mended).is_ok())
    {
        *registers = mended;
    }
}

type Resume = fn(&Target, i32, &user_regs_struct) -> Option<user_regs_struct>;

pub(crate) fn poll_stop(tid: i32) -> Option<Stop> {
    let flags = libc::WSTOPPED | libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
    // SAFETY: all zeros is a valid siginfo_t, waitid writes only to it, and it fills the fields read here or leaves
    // them zero. nix's wrapper cannot report real-time signals.
    let (failed, pid, code, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let failed = libc::waitid(libc::P_PID, tid as libc::id_t, &raw mut info, flags) != 0;
        (failed, info.si_pid(), info.si_code, info.si_status())
    };
    match (code, status >> 8, status & 0xff) {
        _ if failed => Some(Stop::Exited),
        _ if pid == 0 => None,
        (libc::CLD_TRAPPED | libc::CLD_STOPPED, libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Some(Stop::Interrupt),
        (libc::CLD_TRAPPED | libc::CLD_STOPPED, libc::PTRACE_EVENT_STOP, _) => Some(Stop::Group),
        (libc::CLD_TRAPPED, _, signal) if signal == libc::SIGTRAP | 0x80 => Some(Stop::Syscall),
        (libc::CLD_TRAPPED, _, signal) => Some(Stop::Signal(signal)),
        (libc::CLD_STOPPED, ..) => None,
        _ => Some(Stop::Exited),
    }
}

fn detach(tid: i32, stop: Stop) {
    let signal = if let Stop::Signal(signal) = stop { signal } else { 0 };
    // SAFETY: PTRACE_DETACH takes the signal as an integer and touches no memory. nix's wrapper cannot pass on
    // real-time signals. It fails only if the thread was killed.
    unsafe { libc::ptrace(libc::PTRACE_DETACH, tid, 0usize, signal as usize) };
}
