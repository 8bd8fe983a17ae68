//! Deciding whether a thread's seccomp filters allow a system call, by running them here first.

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
        let action = evaluate(&program, &data).map(|verdict| verdict & libc::SECCOMP_RET_ACTION_FULL);
        if !matches!(action, Some(libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG)) {
            return Err(denied());
        }
    }
    Ok(())
}

/// Runs classic BPF on `struct seccomp_data`. Jumps only go forward, so it ends. `None` is anything unexpected.
fn evaluate(program: &[libc::sock_filter], data: &[u32]) -> Option<u32> {
    let (mut a, mut x, mut scratch, mut next) = (0u32, 0u32, [0u32; 16], 0usize);
    loop {
        let &libc::sock_filter { code, jt, jf, k } = program.get(next)?;
        next += 1;
        let code = u32::from(code);
        let operand = if code & libc::BPF_X != 0 { x } else { k };
        let loaded = || match code & 0xe0 {
            libc::BPF_IMM => Some(k),
            libc::BPF_ABS if k % 4 == 0 => data.get(k as usize / 4).copied(),
            libc::BPF_MEM => scratch.get(k as usize).copied(),
            libc::BPF_LEN => Some(data.len() as u32 * 4),
            _ => None,
        };
        match code & 7 {
            libc::BPF_LD => a = loaded()?,
            libc::BPF_LDX => x = loaded()?,
            libc::BPF_ST => *scratch.get_mut(k as usize)? = a,
            libc::BPF_STX => *scratch.get_mut(k as usize)? = x,
            libc::BPF_ALU => a = arithmetic(code & 0xf0, a, operand)?,
            libc::BPF_JMP if code & 0xf0 == libc::BPF_JA => next = next.checked_add(k as usize)?,
            libc::BPF_JMP => next += usize::from(if holds(code & 0xf0, a, operand)? { jt } else { jf }),
            libc::BPF_RET => return Some(if code & 0x10 != 0 { a } else { k }),
            _ if code & 0x80 != 0 => a = x,
            _ => x = a,
        }
    }
}

fn arithmetic(operation: u32, a: u32, b: u32) -> Option<u32> {
    match operation {
        libc::BPF_ADD => Some(a.wrapping_add(b)),
        libc::BPF_SUB => Some(a.wrapping_sub(b)),
        libc::BPF_MUL => Some(a.wrapping_mul(b)),
        libc::BPF_DIV => a.checked_div(b),
        libc::BPF_OR => Some(a | b),
        libc::BPF_AND => Some(a & b),
        libc::BPF_XOR => Some(a ^ b),
        libc::BPF_LSH => a.checked_shl(b),
        libc::BPF_RSH => a.checked_shr(b),
        libc::BPF_NEG => Some(a.wrapping_neg()),
        _ => None,
    }
}

fn holds(condition: u32, a: u32, b: u32) -> Option<bool> {
    match condition {
        libc::BPF_JEQ => Some(a == b),
        libc::BPF_JGT => Some(a > b),
        libc::BPF_JGE => Some(a >= b),
        libc::BPF_JSET => Some(a & b != 0),
        _ => None,
    }
}
