//! Starting a program, and holding it once its libraries are loaded but before any of their code has run.
//!
//! The held process is not traced and not stopped, so it can be changed like any other idle process. It waits in a
//! stub that reads from a pipe, and goes on when the pipe closes: when we say so, or when we die.

use std::io::{self, PipeWriter};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use iced_x86::{IcedError, code_asm};
use libc::user_regs_struct;
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::{Facts, PAGE, Process, ProcessError, Result};

const BREAKPOINT: u8 = 0xcc;
const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// The loader's entry in glibc: `mov rdi, rsp`, then a call that returns when everything is relocated.
const LOADER_ENTRY: [u8; 4] = [0x48, 0x89, 0xe7, 0xe8];
const LOADER_ENTRY_LEN: u64 = 8;

pub struct Launched {
    child: Child,
    hold: Option<PipeWriter>,
}

/// What to do with a program that gains rights when it starts. Traced by anyone but root, it does not get them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Privileged {
    Refuse,
    HoldIfRoot,
}

fn failed(error: impl Into<io::Error>) -> ProcessError {
    ProcessError::system("starting the command", error.into())
}

impl Launched {
    /// Starts `command`, with no signal blocked, and holds it.
    pub fn spawn(command: Command, privileged: Privileged) -> Result<Self> {
        Self::start(command, privileged, true)
    }

    /// The same for a program that is wanted only for its loaded code. When it is let go, it ends without having begun.
    pub fn stand_in(command: Command) -> Result<Self> {
        Self::start(command, Privileged::Refuse, false)
    }

    fn start(mut command: Command, privileged: Privileged, may_begin: bool) -> Result<Self> {
        let (reader, writer) = io::pipe().map_err(failed)?;
        let pipe = reader.as_raw_fd();
        // SAFETY: between fork and exec the closure only makes three system calls, and allocates nothing.
        unsafe {
            command.pre_exec(move || {
                Errno::result(libc::fcntl(pipe, libc::F_SETFD, 0))?;
                SigSet::empty().thread_set_mask()?;
                Ok(ptrace::traceme()?)
            });
        }
        let name = command.get_program().to_string_lossy().into_owned();
        let child =
            command.spawn().map_err(|error| failed(io::Error::new(error.kind(), format!("{name}: {error}"))))?;
        let mut launched = Self { child, hold: Some(writer) };
        if let Err(error) = hold(Pid::from_raw(launched.pid()), pipe, privileged, may_begin) {
            launched.abandon();
            return Err(error);
        }
        Ok(launched)
    }

    /// Becomes `command`, with no signal blocked. Returns only if that fails.
    pub fn exec_instead(mut command: Command) -> io::Error {
        SigSet::empty().thread_set_mask().map_or_else(io::Error::from, |()| command.exec())
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    /// Lets the program begin.
    pub fn release(&mut self) {
        self.hold = None;
    }

    /// Whether it still runs some program. A process that is ending has none.
    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None)) && Facts::of(self.pid()).is_some_and(|facts| facts.has_program)
    }

    /// Ends a program that has not begun. One that has is left alone.
    pub fn abandon(&mut self) {
        if self.hold.is_some() {
            // Both fail only if it has already ended.
            let _ = self.child.kill().and_then(|()| self.child.wait());
        }
    }

    /// Waits for the program to end. After `grace`, if there is one, it is asked to with SIGTERM.
    pub fn wait(mut self, grace: Option<Duration>) -> Result<ExitStatus> {
        self.release();
        if let Some(deadline) = grace.map(|grace| Instant::now() + grace) {
            while self.child.try_wait().map_err(failed)?.is_none() {
                if Instant::now() >= deadline {
                    kill(Pid::from_raw(self.pid()), Signal::SIGTERM).map_err(failed)?;
                    break;
                }
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        self.child.wait().map_err(failed)
    }
}

/// Waits for the next trap, and passes on any other signal.
fn trap(pid: Pid) -> Result<user_regs_struct> {
    loop {
        match waitpid(pid, None).map_err(failed)? {
            WaitStatus::Stopped(_, Signal::SIGTRAP) => return ptrace::getregs(pid).map_err(failed),
            WaitStatus::Stopped(_, signal) => ptrace::cont(pid, signal).map_err(failed)?,
            _ => return Err(failed(io::Error::other("it ended before its libraries were loaded"))),
        }
    }
}

/// Runs `code`, which is put at `at` for the moment, from `registers` until it reaches its end.
fn run_until(process: &Process, at: u64, code: &[u8], registers: user_regs_struct) -> Result<user_regs_struct> {
    let (pid, before) = (Pid::from_raw(process.pid()), process.read_vec(at, code.len() + 1)?);
    process.write(at, &[code, &[BREAKPOINT]].concat())?;
    ptrace::setregs(pid, registers).and_then(|()| ptrace::cont(pid, None)).map_err(failed)?;
    let after = trap(pid)?;
    process.write(at, &before)?;
    Ok(user_regs_struct { rip: after.rip - 1, ..after })
}

/// The kernel has chosen the file, so this sees through the search path, links and a script's interpreter.
fn privilege(pid: Pid) -> io::Result<Option<&'static str>> {
    let exe = format!("/proc/{pid}/exe");
    let mode = std::fs::metadata(&exe)?.mode();
    let has_capabilities = rustix::fs::getxattr(&exe, "security.capability", &mut [0u8; 0]).is_ok();
    let signs = [
        (mode & libc::S_ISUID != 0, "is set-user-ID"),
        (mode & libc::S_ISGID != 0 && mode & libc::S_IXGRP != 0, "is set-group-ID"),
        (has_capabilities, "has file capabilities"),
    ];
    Ok(signs.into_iter().find_map(|(holds, sign)| holds.then_some(sign)))
}

fn hold(pid: Pid, pipe: i32, privileged: Privileged, may_begin: bool) -> Result<()> {
    let mut registers = trap(pid)?;
    // While breakpoints are in its code the child cannot do without us. It has done nothing yet that could be lost.
    ptrace::setoptions(pid, ptrace::Options::PTRACE_O_EXITKILL).map_err(failed)?;
    if (privileged == Privileged::Refuse || crate::effective_user() != 0)
        && let Some(sign) = privilege(pid).map_err(failed)?
    {
        return Err(ProcessError::Privileged(sign));
    }
    let process = Process::open(pid.as_raw())?;
    let entry = process.entry_point().ok_or(ProcessError::Gone)?;
    if registers.rip != entry {
        let is_glibc = process.read_vec(registers.rip, LOADER_ENTRY.len())? == LOADER_ENTRY;
        let loaded = if is_glibc { registers.rip + LOADER_ENTRY_LEN } else { entry };
        registers = run_until(&process, loaded, &[], registers)?;
    }
    let (rdx, r10) = ((libc::PROT_READ | libc::PROT_EXEC) as u64, (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64);
    let map =
        user_regs_struct { rax: libc::SYS_mmap as u64, rdi: 0, rsi: PAGE, rdx, r10, r8: u64::MAX, r9: 0, ..registers };
    let page = run_until(&process, registers.rip, &SYSCALL, map)?.rax;
    if (-4095..0).contains(&(page as i64)) {
        return Err(failed(Errno::from_raw(-(page as i32))));
    }
    process
        .write(page, &waiting_stub(pipe, &registers, may_begin).map_err(|error| failed(io::Error::other(error)))?)?;
    ptrace::setregs(pid, user_regs_struct { rip: page, ..registers }).map_err(failed)?;
    ptrace::detach(pid, None).map_err(failed)
}

/// Reads from the pipe until it closes, closes it, and goes on with the `saved` registers or else exits.
fn waiting_stub(pipe: i32, saved: &user_regs_struct, goes_on: bool) -> std::result::Result<Vec<u8>, IcedError> {
    use code_asm::{CodeAssembler, eax, r11, rax, rcx, rdi, rdx, rsi};
    let mut a = CodeAssembler::new(64)?;
    let mut read = a.create_label();
    a.set_label(&mut read)?;
    let arguments = [(rax, libc::SYS_read as u64), (rdi, pipe as u64), (rsi, saved.rsp - 256), (rdx, 1)];
    arguments.into_iter().try_for_each(|(register, value)| a.mov(register, value))?;
    a.syscall()?;
    a.cmp(eax, -libc::EINTR)?;
    a.je(read)?;
    a.mov(rax, if goes_on { libc::SYS_close } else { libc::SYS_exit_group } as u64)?;
    a.syscall()?;
    let changed =
        [(rax, saved.rax), (rcx, saved.rcx), (rdx, saved.rdx), (rsi, saved.rsi), (rdi, saved.rdi), (r11, saved.r11)];
    changed.into_iter().try_for_each(|(register, value)| a.mov(register, value))?;
    crate::inject::jump_to(&mut a, saved.rip)?;
    a.assemble(0)
}
