//! Deciding whether a thread's seccomp filters allow a system call, by running them here first.

mod bpf;

use nix::errno::Errno;

use crate::error::{ProcessError, Result};
use crate::proc_file;
use crate::process::Process;
use crate::syscall::Syscall;

const GET_FILTER: usize = 0x420c;
const MAX_INSTRUCTIONS: usize = 4096;
const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

#[derive(Clone)]
pub(crate) struct Filters(Vec<Vec<libc::sock_filter>>);

impl Filters {
    /// The thread must be stopped. If it `had_none` a moment ago, a quick question is enough to see that it still has none.
    pub fn of(process: &Process, tid: i32, had_none: bool) -> Result<Self> {
        process.memo.or_read(|| Self::read(process, tid, had_none))
    }

    fn read(process: &Process, tid: i32, had_none: bool) -> Result<Self> {
        let mut programs = Vec::new();
        // SAFETY: with a null pointer the kernel writes nothing.
        let first = Errno::result(unsafe { libc::syscall(libc::SYS_ptrace, GET_FILTER, tid, 0usize, 0usize) });
        if had_none && first == Err(Errno::EINVAL) {
            return Ok(Self(programs));
        }
        match proc_file::status(process.pid(), tid).ok_or(ProcessError::Busy("a thread has ended"))?.seccomp {
            None | Some(0) => return Ok(Self(programs)),
            Some(2) => {}
            Some(_) => return Err(ProcessError::Seccomp("does not allow mmap, which the code cache needs".into())),
        }
        loop {
            let mut program = vec![libc::sock_filter { code: 0, jt: 0, jf: 0, k: 0 }; MAX_INSTRUCTIONS];
            // SAFETY: the kernel writes one filter, which it limits to MAX_INSTRUCTIONS instructions.
            let len = unsafe { libc::syscall(libc::SYS_ptrace, GET_FILTER, tid, programs.len(), program.as_mut_ptr()) };
            match Errno::result(len) {
                Ok(len) => program.truncate(len as usize),
                Err(Errno::ENOENT) if !programs.is_empty() => return Ok(Self(programs)),
                Err(errno) => {
                    let why =
                        format!("cannot be read ({errno}): that takes CAP_SYS_ADMIN and no filter on reopt itself");
                    return Err(ProcessError::Seccomp(why));
                }
            }
            programs.push(program);
        }
    }

    /// `next_instruction` is the address after the `syscall`.
    pub fn check(&self, call: &Syscall, next_instruction: u64) -> Result<()> {
        let mut data = vec![call.number as u32, AUDIT_ARCH_X86_64];
        data.extend([next_instruction].iter().chain(&call.arguments).flat_map(|&v| [v as u32, (v >> 32) as u32]));
        let allows = |program: &Vec<libc::sock_filter>| {
            let action = bpf::evaluate(program, &data).map(|verdict| verdict & libc::SECCOMP_RET_ACTION_FULL);
            matches!(action, Some(libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG))
        };
        match self.0.iter().all(allows) {
            true => Ok(()),
            false => Err(ProcessError::Seccomp(format!("does not allow {}, which the code cache needs", call.name))),
        }
    }
}
