//! Classic BPF, as far as seccomp filters use it.

/// Runs classic BPF on `struct seccomp_data`. Jumps only go forward, so it ends. `None` is anything unexpected.
pub(crate) fn evaluate(program: &[libc::sock_filter], data: &[u32]) -> Option<u32> {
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
