//! Making the target run one system call.
//!
//! The thread is pointed at a stub that makes the call, reloads every register that we or the call changed, and jumps
//! back. We normally take the thread back right after the call, but if we die at any step it finishes alone.

use std::time::{Duration, Instant};

use libc::user_regs_struct;
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;

use crate::pause::{Stop, Thread, nap, poll_stop};
use crate::restart::{RESTART_CODES, RESTART_WITH_BLOCK};
use crate::{Paused, ProcessError, Result, seccomp};

/// The executable bytes that a stub needs.
pub const STUB_LEN: usize = 2 + 9 * 10 + 14;
/// Giving up leaves the stub in place, so this outlasts any wait for a CPU.
const STEP_TIMEOUT: Duration = Duration::from_secs(30);
const USER_64_BIT_CODE: u64 = 0x33;

#[derive(Clone, Copy, Debug)]
pub struct Syscall {
    pub name: &'static str,
    pub number: i64,
    pub arguments: [u64; 6],
}

impl Syscall {
    /// Maps fresh private memory at exactly `at`, unless something is there. It is executable or writable, never both.
    pub fn map(at: u64, len: u64, executable: bool) -> Self {
        let protection = libc::PROT_READ | if executable { libc::PROT_EXEC } else { libc::PROT_WRITE };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED_NOREPLACE;
        let arguments = [at, len, protection as u64, flags as u64, u64::MAX, 0];
        Self { name: "mmap", number: libc::SYS_mmap, arguments }
    }

    /// Replaces writable memory of our own at `at` with fresh memory that outlives the process while we hold it open.
    pub fn share(at: u64, len: u64) -> Self {
        let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED;
        let arguments = [at, len, (libc::PROT_READ | libc::PROT_WRITE) as u64, flags as u64, u64::MAX, 0];
        Self { name: "mmap", number: libc::SYS_mmap, arguments }
    }

    /// Maps one executable page, anywhere.
    pub fn map_code_page() -> Self {
        let mut call = Self::map(0, crate::PAGE, true);
        call.arguments[3] = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
        call
    }

    pub fn unmap(at: u64, len: u64) -> Self {
        Self { name: "munmap", number: libc::SYS_munmap, arguments: [at, len, 0, 0, 0, 0] }
    }

    pub fn prefer_huge_pages(at: u64, len: u64) -> Self {
        Self { name: "madvise", number: libc::SYS_madvise, arguments: [at, len, libc::MADV_HUGEPAGE as u64, 0, 0, 0] }
    }
}

impl Paused<'_> {
    /// Checks that the target's seccomp filters allow `call`, without making it.
    pub fn permits(&self, stub_at: u64, call: &Syscall) -> Result<()> {
        let tid = self.threads[self.volunteer()?].tid;
        if dispatches_system_calls(tid) {
            return Err(ProcessError::Dispatches);
        }
        seccomp::check(self.target, tid, call, stub_at + 2)
    }

    /// Runs `call` in the target. `stub_at` names `STUB_LEN` executable bytes that nothing uses, in one page; they are
    /// put back afterwards.
    pub fn syscall(&mut self, stub_at: u64, call: &Syscall) -> Result<std::result::Result<u64, Errno>> {
        self.permits(stub_at, call)?;
        if self.positions().any(|(at, _)| at.wrapping_sub(stub_at) < STUB_LEN as u64) {
            return Err(ProcessError::Busy("a thread is still in a system call stub"));
        }
        let (target, index) = (self.target, self.volunteer()?);
        let thread = &mut self.threads[index];
        let before = target.read_vec(stub_at, STUB_LEN)?;
        target.write(stub_at, &stub(&thread.registers))?;
        // If this fails the thread may yet run the stub, which must then stay.
        let outcome = run(thread, stub_at, call)?;
        target.write(stub_at, &before)?;
        let value = outcome.ok_or(ProcessError::Busy("a signal arrived"))?;
        Ok(if (-4095..0).contains(&(value as i64)) { Err(Errno::from_raw(-(value as i32))) } else { Ok(value) })
    }

    fn volunteer(&self) -> Result<usize> {
        if self.threads.iter().any(|thread| thread.stop == Stop::Group) {
            return Err(ProcessError::Busy("it is stopped"));
        }
        let fit = |thread: &Thread| {
            thread.stop == Stop::Interrupt
                && thread.registers.cs == USER_64_BIT_CODE
                && !self.in_restartable_sequence(thread)
        };
        self.threads.iter().position(fit).ok_or(ProcessError::Busy("no thread is at a safe point"))
    }

    /// The kernel aborts such a sequence only if the thread resumes inside it, which a detour would hide.
    fn in_restartable_sequence(&self, thread: &Thread) -> bool {
        const GET_RSEQ_CONFIGURATION: usize = 0x420f;
        let mut configuration = [0u64; 3];
        // SAFETY: the kernel writes at most the given number of bytes, which is the size of `configuration`.
        unsafe { libc::syscall(libc::SYS_ptrace, GET_RSEQ_CONFIGURATION, thread.tid, 24usize, &raw mut configuration) };
        let field =
            |base: u64, offset: u64| (base != 0).then(|| self.target.read_u64(base.wrapping_add(offset)).ok())?;
        let inside = || {
            let sequence = field(configuration[0], 8)?;
            Some(thread.registers.rip.wrapping_sub(field(sequence, 8)?) < field(sequence, 16)?)
        };
        inside().unwrap_or(false)
    }
}

/// With syscall user dispatch, as Wine uses, our call would reach the target's SIGSYS handler. Linux 6.4 and later tell.
fn dispatches_system_calls(tid: i32) -> bool {
    const GET_DISPATCH_CONFIGURATION: usize = 0x4211;
    let mut configuration = [0u64; 4];
    // SAFETY: the kernel writes at most the given number of bytes, which is the size of `configuration`.
    unsafe { libc::syscall(libc::SYS_ptrace, GET_DISPATCH_CONFIGURATION, tid, 32usize, &raw mut configuration) };
    configuration[0] != 0
}

/// Returns the call's result, or `None` if a signal came first. Either way the thread is back where it was.
fn run(thread: &mut Thread, stub_at: u64, call: &Syscall) -> Result<Option<u64>> {
    let (pid, saved) = (Pid::from_raw(thread.tid), thread.registers);
    let gone = |_| ProcessError::Gone;
    let [rdi, rsi, rdx, r10, r8, r9] = call.arguments;
    let (rip, rax, orig_rax) = (stub_at, call.number as u64, u64::MAX);
    ptrace::setregs(pid, user_regs_struct { rip, rax, orig_rax, rdi, rsi, rdx, r10, r8, r9, ..saved }).map_err(gone)?;
    let mut outcome = None;
    // One stop on entry to the call, and one on exit.
    for leaving in [false, true] {
        ptrace::syscall(pid, None).map_err(gone)?;
        thread.stop = wait(thread.tid)?;
        if thread.stop != Stop::Syscall {
            break;
        }
        if leaving {
            outcome = Some(ptrace::getregs(pid).map_err(gone)?.rax);
            // The kernel restarts an interrupted call only on its way out of signal handling, so stop there again.
            ptrace::interrupt(pid).and_then(|()| ptrace::cont(pid, None)).map_err(gone)?;
            thread.stop = wait(thread.tid)?;
        }
    }
    ptrace::setregs(pid, saved).map_err(gone)?;
    Ok(outcome)
}

fn wait(tid: i32) -> Result<Stop> {
    let began = Instant::now();
    loop {
        match poll_stop(tid) {
            Some(Stop::Exited) => return Err(ProcessError::Gone),
            Some(stop) => return Ok(stop),
            None if began.elapsed() > STEP_TIMEOUT => {
                return Err(ProcessError::system("a system call in the target", Errno::ETIMEDOUT));
            }
            None => nap(began),
        }
    }
}

/// Whether `code` has the shape of a stub, whatever registers it restores.
pub fn is_stub(code: &[u8]) -> bool {
    let loads = |middle: &[u8]| middle.chunks(10).all(|mov| mov[0] & !1 == 0x48 && mov[1] & !7 == 0xb8);
    code.len() == STUB_LEN
        && code.starts_with(&[0x0f, 0x05])
        && loads(&code[2..STUB_LEN - 14])
        && code[STUB_LEN - 14..].starts_with(&[0xff, 0x25, 0, 0, 0, 0])
}

/// `syscall`, then code that resumes the thread as the kernel would have. It uses no stack and changes no flag.
fn stub(saved: &user_regs_struct) -> Vec<u8> {
    let (rip, rax) = match (saved.orig_rax as i64, saved.rax as i64) {
        (0.., code) if RESTART_CODES.contains(&code) => (saved.rip.wrapping_sub(2), saved.orig_rax),
        (0.., RESTART_WITH_BLOCK) => (saved.rip.wrapping_sub(2), libc::SYS_restart_syscall as u64),
        _ => (saved.rip, saved.rax),
    };
    let low = [(0, rax), (1, saved.rcx), (2, saved.rdx), (6, saved.rsi), (7, saved.rdi)];
    let high = [(8, saved.r8), (9, saved.r9), (10, saved.r10), (11, saved.r11)];
    let mut code = vec![0x0f, 0x05];
    for (register, value) in low.into_iter().chain(high) {
        // mov register, value
        code.extend([0x48 | register >> 3, 0xb8 | register & 7]);
        code.extend(value.to_le_bytes());
    }
    // jmp [rip]
    code.extend([0xff, 0x25, 0, 0, 0, 0]);
    code.extend(rip.to_le_bytes());
    code
}
