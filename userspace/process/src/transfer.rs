//! Finishing a blocking `write`, `send` or `recv(MSG_WAITALL)` that our stop has cut short.
//!
//! The kernel returns the bytes moved so far, which a program without signal handlers may never have seen happen. So
//! the thread is sent to the *finisher*, a routine in the target that makes the call again for the rest and returns the
//! total. It starts with `syscall`, and finds the first call's buffer, length and return address at the stack pointer,
//! just below the red zone. One change of registers sends the thread there, so our death at any step is harmless.

use libc::user_regs_struct;

use crate::descriptor::{self, Socket};
use crate::restart::{RESTART_NO_HANDLER, arguments, call_number};
use crate::{Syscall, Target, seccomp};

const RED_ZONE: u64 = 128;
const SYSCALL: [u8; 2] = [0x0f, 0x05];

/// The registers with which the thread finishes its transfer, if it was in one.
pub(crate) fn resume(target: &Target, tid: i32, registers: &user_regs_struct) -> Option<user_regs_struct> {
    let (number, done, descriptor) = (call_number(registers), registers.rax, registers.rdi as i32);
    let flags = registers.r10 as i32 & !libc::MSG_NOSIGNAL;
    let wants_all = match number {
        libc::SYS_write => true,
        libc::SYS_sendto => flags & !libc::MSG_MORE == 0,
        libc::SYS_recvfrom => flags == libc::MSG_WAITALL,
        _ => false,
    };
    if !wants_all || done as i64 <= 0 || done >= registers.rdx {
        return None;
    }
    let after_call = target.transfer_finisher.get()? + SYSCALL.len() as u64;
    let is_cut = target.read_vec(registers.rip.wrapping_sub(2), 2).is_ok_and(|bytes| bytes == SYSCALL)
        && descriptor::is_blocking_stream(target, tid, descriptor)
        && (number != libc::SYS_recvfrom || Socket::borrow(target, tid, descriptor)?.is_stream());
    // As if the stop had come before the finisher's call did anything: a signal handler still makes it return.
    let mut rest = user_regs_struct {
        rip: after_call,
        rax: RESTART_NO_HANDLER as u64,
        orig_rax: number as u64,
        rsi: registers.rsi.wrapping_add(done),
        rdx: registers.rdx - done,
        ..*registers
    };
    let call = Syscall { name: "the rest of a transfer", number, arguments: arguments(&rest) };
    if !is_cut || seccomp::check(target, tid, &call, after_call).is_err() {
        return None;
    }
    if registers.rip != after_call {
        let frame = [registers.rsi, registers.rdx, registers.rip].map(u64::to_le_bytes);
        rest.rsp = registers.rsp.checked_sub(RED_ZONE + size_of_val(&frame) as u64)?;
        target.write_data(rest.rsp, frame.as_flattened()).then_some(())?;
    }
    Some(rest)
}
