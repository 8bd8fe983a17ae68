//! Deciding whether a thread's seccomp filters allow a system call, by running them here first.

mod bpf;

use nix::errno::Errno;

use crate::{ProcessError, Result, Syscall, Target};

const GET_FILTER: usize = 0x420c;
const MAX_INSTRUCTIONS: usize = 4096;
const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

/// The thread must be stopped. `next_instruction` is the address after the `syscall`.
pub(crate) fn check(target: &Target, tid: i32, call: &Syscall, next_instruction: u64) -> Result<()> {
    let denied = || ProcessError::Seccomp(format!("does not allow {}, which the code cache needs", call.name));
    // Asking for the first filter's length is much quicker than reading the thread's status, and this runs in pauses.
    // SAFETY: with a null pointer the kernel writes nothing.
    let first = Errno::result(unsafe { libc::syscall(libc::SYS_ptrace, GET_FILTER, tid, 0usize, 0usize) });
    // Strict mode allows no call that could be restarted.
    if first == Err(Errno::EINVAL) && call.number == libc::SYS_restart_syscall {
        return Ok(());
    }
    match target.status_field(tid, "Seccomp").as_deref() {
        None | Some("0") => return Ok(()),
        Some("2") => {}
        Some(_) => return Err(denied()),
    }
    let mut data = vec![call.number as u32, AUDIT_ARCH_X86_64];
    data.extend([next_instruction].iter().chain(&call.arguments).flat_map(|&v| [v as u32, (v >> 32) as u32]));
    for index in 0usize.. {
        let mut program = vec![libc::sock_filter { code: 0, jt: 0, jf: 0, k: 0 }; MAX_INSTRUCTIONS];
        // SAFETY: the kernel writes one filter, which it limits to MAX_INSTRUCTIONS instructions.
        let len = unsafe { libc::syscall(libc::SYS_ptrace, GET_FILTER, tid, index, program.as_mut_ptr()) };
        match Errno::result(len) {
            Ok(len) => program.truncate(len as usize),
            Err(Errno::ENOENT) if index > 0 => break,
            Err(errno) => {
                let why = format!("cannot be read ({errno}): that takes CAP_SYS_ADMIN and no filter on reopt itself");
                return Err(ProcessError::Seccomp(why));
            }
        }
        let action = bpf::evaluate(&program, &data).map(|verdict| verdict & libc::SECCOMP_RET_ACTION_FULL);
        if !matches!(action, Some(libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG)) {
            return Err(denied());
        }
    }
    Ok(())
}
