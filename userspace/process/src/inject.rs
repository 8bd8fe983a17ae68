//! Making a stopped thread run system calls.
//!
//! The thread is pointed at a stub that makes the call, reloads every register that we or the call changed, and jumps
//! back. We normally take the thread back right after the call, but if we die at any step it finishes alone.

use std::sync::LazyLock;

use iced_x86::IcedError;
use iced_x86::code_asm::*;
use libc::user_regs_struct;
use nix::errno::Errno;
use nix::sys::ptrace;

use crate::effects;
use crate::error::{ProcessError, Result};
use crate::restartable::{RESTART_CODES, RESTART_WITH_BLOCK};
use crate::seccomp::Filters;
use crate::stopped::{self, Stop, Stopped};
use crate::syscall::Syscall;

/// The executable bytes that a stub needs.
pub const STUB_LEN: usize = 2 + 9 * 10 + 14;
/// `mov [r8], r9`, which must lie just before a stub that is to store.
pub const STORE: [u8; 3] = [0x4d, 0x89, 0x08];

/// What a system call returned.
pub type Returned = std::result::Result<u64, Errno>;

/// A stopped thread that is on a detour through a stub.
pub struct Detour<'a, 'b> {
    stopped: &'b mut Stopped<'a>,
    stub_at: u64,
    filters: Filters,
    /// We have lost track of the thread, which may yet run the stub.
    is_lost: bool,
    /// While signals are put off: the thread's own mask, once one has come.
    own_mask: Option<Option<u64>>,
}

/// A stub with zeros for its values. Assembling takes too long for a stop.
static BLANK_STUB: LazyLock<Vec<u8>> = LazyLock::new(|| blank_stub().expect("these instructions can be encoded"));

/// For before the first stop.
pub fn prepare_stubs() {
    LazyLock::force(&BLANK_STUB);
}

impl<'a> Stopped<'a> {
    /// Lets `work` run system calls. `stub_at` names `STUB_LEN` executable bytes that nothing uses, in one page that
    /// none of the calls moves. They are put back afterwards, unless the thread may still need them.
    pub fn detour<T>(&mut self, stub_at: u64, work: impl FnOnce(&mut Detour<'a, '_>) -> Result<T>) -> Result<T> {
        if dispatches_system_calls(self.tid()) {
            return Err(ProcessError::Dispatches);
        }
        let (process, filters) = (self.process, Filters::of(self.process, self.tid(), self.was_unconfined)?);
        let before = process.read_vec(stub_at, STUB_LEN)?;
        if is_stub(&before) {
            return Err(ProcessError::Busy("a thread may still be in a system call stub"));
        }
        process.write(stub_at, &stub(&self.registers))?;
        let mut detour = Detour { stopped: self, stub_at, filters, is_lost: false, own_mask: None };
        let outcome = work(&mut detour);
        if !detour.is_lost {
            detour.take_back()?;
            process.write(stub_at, &before)?;
        }
        outcome
    }
}

impl<'a> Detour<'a, '_> {
    pub fn stopped(&self) -> &Stopped<'a> {
        self.stopped
    }

    /// Checks that the thread's seccomp filters allow `call`, without making it.
    pub fn permits(&self, call: &Syscall) -> Result<()> {
        self.filters.check(call, self.stub_at + 2)
    }

    /// For calls that must not be left half done. A signal that comes meanwhile stays pending, unless it is SIGSTOP.
    /// Only then is the thread's mask changed, since our death would leave it so.
    pub fn without_signals<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.own_mask = Some(None);
        let outcome = work(self);
        if let Some(mut mask) = self.own_mask.take().flatten() {
            signal_mask(libc::PTRACE_SETSIGMASK, self.stopped.tid(), &mut mask).map_err(ended)?;
        }
        outcome
    }

    /// Fails with `Busy`, before the call, if a signal has come.
    pub fn call(&mut self, call: &Syscall) -> Result<Returned> {
        let outcome = self.try_call(call);
        match (self.stopped.stop, self.own_mask) {
            (Stop::Signal(signal), Some(None)) if outcome.is_err() && signal != libc::SIGSTOP && !self.is_lost => {
                self.put_off(signal).and_then(|()| self.try_call(call))
            }
            _ => outcome,
        }
    }

    /// The kernel queues a signal again if it is blocked by the time that it is passed on.
    fn put_off(&mut self, signal: i32) -> Result<()> {
        let (tid, mut own) = (self.stopped.tid(), 0);
        signal_mask(libc::PTRACE_GETSIGMASK, tid, &mut own).map_err(ended)?;
        self.own_mask = Some(Some(own));
        signal_mask(libc::PTRACE_SETSIGMASK, tid, &mut !0).map_err(ended)?;
        self.step(|id| {
            ptrace::interrupt(id)?;
            // SAFETY: it takes the signal as an integer and touches no memory. nix cannot pass on a real-time signal.
            Errno::result(unsafe { libc::ptrace(libc::PTRACE_CONT, tid, 0usize, signal as usize) }).map(drop)
        })
    }

    fn try_call(&mut self, call: &Syscall) -> Result<Returned> {
        self.permits(call)?;
        let interrupted = ProcessError::Busy("it is stopped or frozen, or signals keep arriving");
        if self.is_lost || !matches!(self.stopped.stop, Stop::Interrupt | Stop::Syscall) {
            return Err(interrupted);
        }
        let [a, b, c, d, e, f] = call.arguments;
        // The kernel unmaps the destination before it finds that the limit on address space has been reached.
        if call.number == libc::SYS_mremap && !self.stopped.process.may_grow_by(c) {
            return Ok(Err(Errno::ENOMEM));
        }
        let rip = self.stub_at - if call.stores { STORE.len() as u64 } else { 0 };
        let arguments = user_regs_struct { rdi: a, rsi: b, rdx: c, r10: d, r8: e, r9: f, ..self.stopped.registers };
        let registers = user_regs_struct { rip, rax: call.number as u64, orig_rax: u64::MAX, ..arguments };
        ptrace::setregs(self.stopped.tid, registers).map_err(ended)?;
        // One stop on entry to the call, and one on exit.
        for _ in 0..2 {
            self.step(|tid| ptrace::syscall(tid, None))?;
            if self.stopped.stop != Stop::Syscall {
                let is_our_fault = |info: libc::siginfo_t| info.si_signo == libc::SIGSEGV && info.si_code > 0;
                if call.stores && ptrace::getsiginfo(self.stopped.tid).is_ok_and(is_our_fault) {
                    self.stopped.stop = Stop::Interrupt;
                    return Ok(Err(Errno::EFAULT));
                }
                return Err(interrupted);
            }
        }
        let value = ptrace::getregs(self.stopped.tid).map_err(ended)?.rax;
        let returned =
            if (-4095..0).contains(&(value as i64)) { Err(Errno::from_raw(-(value as i32))) } else { Ok(value) };
        effects::note(self.stopped.process, call, returned.ok());
        Ok(returned)
    }

    fn step(&mut self, resume: impl FnOnce(nix::unistd::Pid) -> nix::Result<()>) -> Result<()> {
        self.is_lost = true;
        resume(self.stopped.tid).map_err(ended)?;
        (self.stopped.stop, self.is_lost) = (stopped::wait(self.stopped.tid)?, false);
        Ok(())
    }

    fn take_back(&mut self) -> Result<()> {
        // The kernel restarts an interrupted call only on its way out of signal handling, so stop there again.
        if self.stopped.stop == Stop::Syscall && self.stopped.is_in_system_call() {
            self.step(|tid| ptrace::interrupt(tid).and_then(|()| ptrace::cont(tid, None)))?;
        }
        self.stopped.set_registers(self.stopped.registers)
    }
}

fn signal_mask(request: impl Into<i64>, tid: i32, mask: &mut u64) -> nix::Result<()> {
    // SAFETY: both requests read or write the given number of bytes, which is the size of `mask`.
    Errno::result(unsafe { libc::syscall(libc::SYS_ptrace, request.into(), tid, 8usize, std::ptr::from_mut(mask)) })
        .map(drop)
}

fn ended(_: Errno) -> ProcessError {
    ProcessError::Busy("a thread has ended")
}

/// With syscall user dispatch, as Wine uses, our call would reach the SIGSYS handler. Linux 6.4 and later tell.
fn dispatches_system_calls(tid: i32) -> bool {
    const GET_DISPATCH_CONFIGURATION: usize = 0x4211;
    let mut configuration = [0u64; 4];
    // SAFETY: the kernel writes at most the given number of bytes, which is the size of `configuration`.
    unsafe { libc::syscall(libc::SYS_ptrace, GET_DISPATCH_CONFIGURATION, tid, 32usize, &raw mut configuration) };
    configuration[0] != 0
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
    let (ip, result) = match (saved.orig_rax as i32, saved.rax as i64) {
        (0.., code) if RESTART_CODES.contains(&code) => (saved.rip.wrapping_sub(2), saved.orig_rax),
        (0.., RESTART_WITH_BLOCK) => (saved.rip.wrapping_sub(2), libc::SYS_restart_syscall as u64),
        _ => (saved.rip, saved.rax),
    };
    let values = [result, saved.rcx, saved.rdx, saved.rsi, saved.rdi, saved.r8, saved.r9, saved.r10, saved.r11];
    let mut code = BLANK_STUB.clone();
    code[2..].chunks_mut(10).zip(values).for_each(|(mov, value)| mov[2..].copy_from_slice(&value.to_le_bytes()));
    code[STUB_LEN - 8..].copy_from_slice(&ip.to_le_bytes());
    code
}

fn blank_stub() -> std::result::Result<Vec<u8>, IcedError> {
    let mut a = CodeAssembler::new(64)?;
    a.syscall()?;
    [rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11].into_iter().try_for_each(|register| a.mov(register, 0u64))?;
    jump_to(&mut a, 0)?;
    a.assemble(0)
}

/// A jump to anywhere, which needs no register.
pub(crate) fn jump_to(a: &mut CodeAssembler, address: u64) -> std::result::Result<(), IcedError> {
    let mut pointer = a.create_label();
    a.jmp(qword_ptr(pointer))?;
    a.set_label(&mut pointer)?;
    a.dq(&[address])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stub_reloads_each_register_and_jumps_back() {
        // SAFETY: the structure holds only integers.
        let saved = unsafe { std::mem::transmute::<[u64; 27], user_regs_struct>(std::array::from_fn(|at| !0 << at)) };
        let (code, mut a) = (stub(&saved), CodeAssembler::new(64).unwrap());
        a.syscall().unwrap();
        let low = [(rax, saved.rax), (rcx, saved.rcx), (rdx, saved.rdx), (rsi, saved.rsi), (rdi, saved.rdi)];
        let high = [(r8, saved.r8), (r9, saved.r9), (r10, saved.r10), (r11, saved.r11)];
        low.into_iter().chain(high).for_each(|(register, value)| a.mov(register, value).unwrap());
        jump_to(&mut a, saved.rip).unwrap();
        assert_eq!(code, a.assemble(0).unwrap());
        assert!(is_stub(&code));
    }
}
