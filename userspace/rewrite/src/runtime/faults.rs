//! Wrappers for the program's handlers of faults, which put the original's address and stack in the context.
//!
//! There is a stub for each handler, so that the kernel's record says which it is, and a handler that the program has
//! been given by some other way can still be called.

use std::ops::Range;
use std::sync::Arc;

use iced_x86::IcedError;
use iced_x86::code_asm::*;
use reopt_image::Frame;

use super::{Routine, directory};
use crate::EmitError;
use crate::asm::{Asm, Place};

/// SIGILL, SIGBUS, SIGFPE and SIGSEGV. Not SIGTRAP: a thread that steps itself would be sent back to a patch for ever.
pub const FAULTS: [u32; 4] = [4, 7, 8, 11];
/// Each has a word in the table, which is zero until it is taken and never changes after that.
pub const MOST_HANDLERS: u64 = 64;
const STUB_SHIFT: u32 = 4;
/// `mov r11, [rip + word]`
const LOAD_HANDLER: [u8; 3] = [0x4c, 0x8b, 0x1d];
const SIGACTION: u32 = 13;
/// Handlers up to this are the default action and ignoring.
pub const IGNORE: u64 = 1;

#[derive(Clone, Copy, Debug)]
pub struct Handlers {
    pub stubs: u64,
    pub table: u64,
}

impl Handlers {
    pub fn stub(&self, index: u64) -> u64 {
        self.stubs + (index << STUB_SHIFT)
    }

    /// If `bytes`, at `at`, are a stub of any run's: the word that holds its handler.
    pub fn word_of_stub(at: u64, bytes: &[u8]) -> Option<u64> {
        let distance = i32::from_le_bytes(*bytes.strip_prefix(&LOAD_HANDLER)?.first_chunk()?);
        Some(at.wrapping_add(LOAD_HANDLER.len() as u64 + 4).wrapping_add_signed(distance.into()))
    }
}

/// The stubs start at the fragment's base.
pub fn fault_wrappers(room: Range<u64>, directory: u64, table: u64) -> Result<Routine, EmitError> {
    const SAVED_STACK: i32 = 160;
    const SAVED_IP: i32 = 168;
    const FAULT_ADDRESS: i32 = 16;
    let mut asm = Asm::new(room);
    asm.enter(&Arc::new(Frame::leaf(0..1)));
    asm.probe(0, 0);
    let common = asm.label();
    for index in 0..MOST_HANDLERS {
        asm.rip(&LOAD_HANDLER, Place::Address(table + index * 8), &[]);
        asm.rip(&[0xe9], Place::Label(common), &[]);
        asm.bytes(&[0xcc; 4]);
    }
    asm.bind(common);
    asm.routine(0, |a| {
        let [mut pushed, mut go] = [(); 2].map(|()| a.create_label());
        // The kernel puts the context just above the return address. Another handler that calls this one does not.
        a.lea(r8, ptr(rsp + 8))?;
        a.cmp(r8, rdx)?;
        a.jne(go)?;
        a.mov(r9, rdi)?;
        a.mov(r10, rsi)?;
        a.mov(rdx, qword_ptr(r8 + SAVED_IP))?;
        a.push(r11)?;
        directory::to_original_instruction(a, directory)?;
        a.test(r11, r11)?;
        a.jz(pushed)?;
        // That word is in the red zone, which the kernel has left alone.
        a.sub(qword_ptr(r8 + SAVED_STACK), 8)?;
        a.mov(rax, qword_ptr(r8 + SAVED_STACK))?;
        a.mov(qword_ptr(rax), r11)?;
        a.set_label(&mut pushed)?;
        a.pop(r11)?;
        a.mov(rcx, rdx)?;
        a.mov(rax, qword_ptr(r8 + SAVED_IP))?;
        a.mov(qword_ptr(r8 + SAVED_IP), rcx)?;
        a.mov(rdi, r9)?;
        a.mov(rsi, r10)?;
        a.mov(rdx, r8)?;
        // For an illegal instruction or a division by zero, this is the instruction's address too.
        a.cmp(qword_ptr(rsi + FAULT_ADDRESS), rax)?;
        a.jne(go)?;
        a.mov(qword_ptr(rsi + FAULT_ADDRESS), rcx)?;
        a.set_label(&mut go)?;
        a.xor(eax, eax)?;
        a.jmp(r11)
    })?;
    Ok(Routine(asm.finish()?.0))
}

/// For just after `rt_sigaction`: shows the program its own old handler, and wraps its new one.
pub(super) fn after_sigaction(a: &mut CodeAssembler, Handlers { stubs, table }: Handlers) -> Result<(), IcedError> {
    const ACTION_LEN: i32 = 32;
    let [mut shown, mut next, mut found, mut wrapped, mut done] = [(); 5].map(|()| a.create_label());
    // Leaves the carry flag set, and the stub's offset in rax, if `handler` holds a stub.
    let is_stub = |a: &mut CodeAssembler, handler: AsmMemoryOperand| {
        a.mov(rax, handler)?;
        a.mov(rcx, stubs)?;
        a.sub(rax, rcx)?;
        a.cmp(rax, (MOST_HANDLERS << STUB_SHIFT) as i32)
    };
    a.test(rax, rax)?;
    a.jnz(done)?;
    a.mov(eax, FAULTS.iter().map(|signal| 1 << signal).sum::<u32>())?;
    a.cmp(edi, 32)?;
    a.jae(done)?;
    a.bt(eax, edi)?;
    a.jnc(done)?;
    a.mov(r8, table)?;
    a.test(rdx, rdx)?;
    a.jz(shown)?;
    is_stub(a, qword_ptr(rdx))?;
    a.jnc(shown)?;
    a.shr(eax, STUB_SHIFT)?;
    a.mov(rax, qword_ptr(r8 + rax * 8))?;
    a.mov(qword_ptr(rdx), rax)?;
    a.set_label(&mut shown)?;
    a.test(rsi, rsi)?;
    a.jz(done)?;

    a.lea(rsp, ptr(rsp - ACTION_LEN))?;
    a.xor(esi, esi)?;
    a.mov(rdx, rsp)?;
    a.mov(eax, SIGACTION)?;
    a.syscall()?;
    a.test(rax, rax)?;
    a.jnz(wrapped)?;
    is_stub(a, qword_ptr(rsp))?;
    a.jc(wrapped)?;
    a.mov(rdx, qword_ptr(rsp))?;
    a.cmp(rdx, IGNORE as i32)?;
    a.jbe(wrapped)?;
    a.xor(esi, esi)?;
    a.set_label(&mut next)?;
    a.xor(eax, eax)?;
    a.lock().cmpxchg(qword_ptr(r8 + rsi * 8), rdx)?;
    a.je(found)?;
    a.cmp(rax, rdx)?;
    a.je(found)?;
    a.inc(esi)?;
    a.cmp(esi, MOST_HANDLERS as i32)?;
    a.jb(next)?;
    a.jmp(wrapped)?;
    a.set_label(&mut found)?;
    a.shl(esi, STUB_SHIFT)?;
    a.add(rsi, rcx)?;
    a.mov(qword_ptr(rsp), rsi)?;
    a.mov(rsi, rsp)?;
    a.xor(edx, edx)?;
    a.mov(eax, SIGACTION)?;
    a.syscall()?;
    a.set_label(&mut wrapped)?;
    a.lea(rsp, ptr(rsp + ACTION_LEN))?;
    a.set_label(&mut done)?;
    a.nop()
}
