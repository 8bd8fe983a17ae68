//! Wrappers that make backtraces give the original's addresses, and leave their own frame out.

use std::sync::Arc;

use iced_x86::IcedError;
use iced_x86::code_asm::*;
use reopt_image::{Cfa, Frame, RBP, RETURN_ADDRESS, Row, Rule};

use super::directory::to_original;
use crate::EmitError;
use crate::asm::Asm;

/// For `_Unwind_Backtrace`. While the caller's callback runs, the context holds the original's address.
///
/// Each unwinder has its own layout for a context. The first frame is the wrapper's, whose address is known, so that
/// frame shows which word it is in.
pub(super) fn walk_frames(a: &mut CodeAssembler, directory: u64, real: u64) -> Result<(), IcedError> {
    /// One more than that word's offset. Zero before the first frame, and negative if there is no such word.
    const WORD: i32 = 0;
    const DATA: i32 = 8;
    const CALLBACK: i32 = 16;
    /// No context is shorter, and none has the word further in.
    const SEARCHED_BYTES: i32 = 160;
    let [mut back, mut filter, mut search, mut found, mut pass_on, mut known] = [(); 6].map(|()| a.create_label());
    a.push(rdi)?;
    a.push(rsi)?;
    a.push(0)?;
    a.lea(rdi, ptr(filter))?;
    a.mov(rsi, rsp)?;
    a.mov(rax, real)?;
    a.call(rax)?;
    a.set_label(&mut back)?;
    a.lea(rsp, ptr(rsp + 24))?;
    a.ret()?;

    a.set_label(&mut filter)?;
    a.mov(rax, qword_ptr(rsi + WORD))?;
    a.test(rax, rax)?;
    a.jg(known)?;
    a.js(pass_on)?;
    a.lea(r11, ptr(back))?;
    a.set_label(&mut search)?;
    a.cmp(r11, qword_ptr(rdi + rax))?;
    a.je(found)?;
    a.add(eax, 8)?;
    a.cmp(eax, SEARCHED_BYTES)?;
    a.jb(search)?;
    a.mov(qword_ptr(rsi + WORD), -1)?;
    a.set_label(&mut pass_on)?;
    a.mov(rax, qword_ptr(rsi + CALLBACK))?;
    a.mov(rsi, qword_ptr(rsi + DATA))?;
    a.jmp(rax)?;
    a.set_label(&mut found)?;
    a.inc(eax)?;
    a.mov(qword_ptr(rsi + WORD), rax)?;
    a.xor(eax, eax)?;
    a.ret()?;

    a.set_label(&mut known)?;
    a.lea(r8, ptr(rdi + rax - 1))?;
    a.mov(r9, rdi)?;
    a.mov(r10, rsi)?;
    a.mov(rdx, qword_ptr(r8))?;
    [r8, rdx, rdx].into_iter().try_for_each(|register| a.push(register))?;
    to_original(a, directory)?;
    a.mov(qword_ptr(r8), rdx)?;
    a.mov(rdi, r9)?;
    a.mov(rsi, qword_ptr(r10 + DATA))?;
    a.call(qword_ptr(r10 + CALLBACK))?;
    [rdx, rdx, rcx].into_iter().try_for_each(|register| a.pop(register))?;
    a.mov(qword_ptr(rcx), rdx)?;
    a.ret()
}

/// For `backtrace`. The wrapper's frame takes an entry, so a full array takes a longer one on the stack.
pub(super) fn backtrace(asm: &mut Asm, directory: u64, real: u64) -> Result<(), EmitError> {
    let saved = vec![(RBP, Rule::Offset(-16)), (RETURN_ADDRESS, Rule::Offset(-8))];
    let row = Row { cfa: Cfa::Register { register: RBP, offset: 16 }, saved, args_size: 0 };
    asm.routine(0, |a| a.push(rbp).and_then(|()| a.mov(rbp, rsp)))?;
    asm.enter(&Arc::new(Frame { rows: vec![(0, Arc::new(row))], ..Frame::leaf(0..1) }));
    asm.routine(0, |a| fill_array(a, directory, real))?;
    asm.enter(&Arc::new(Frame::leaf(0..1)));
    asm.routine(0, |a| a.ret())
}

fn fill_array(a: &mut CodeAssembler, directory: u64, real: u64) -> Result<(), IcedError> {
    const ARRAY: i32 = -8;
    const SIZE: i32 = -16;
    /// Up to this size there is no first try in the caller's array. A crash handler's stack has room for that much.
    const SHORT: i32 = 64;
    let [mut in_place, mut on_stack, mut grow, mut filled, mut next, mut all, mut done] =
        [(); 7].map(|()| a.create_label());
    let call_real = |a: &mut CodeAssembler| a.mov(rax, real).and_then(|()| a.call(rax));
    a.mov(esi, esi)?;
    a.push(rdi)?;
    a.push(rsi)?;
    a.test(esi, esi)?;
    a.jle(in_place)?;
    a.cmp(esi, SHORT)?;
    a.jle(on_stack)?;
    a.set_label(&mut in_place)?;
    call_real(a)?;
    a.mov(r8, qword_ptr(rbp + ARRAY))?;
    a.test(eax, eax)?;
    a.jle(done)?;
    a.cmp(eax, dword_ptr(rbp + SIZE))?;
    a.jl(filled)?;

    // A word at a time, so that it cannot step over a guard page.
    a.set_label(&mut on_stack)?;
    a.mov(rsi, qword_ptr(rbp + SIZE))?;
    a.lea(rcx, ptr(rsi + 2))?;
    a.and(rcx, -2)?;
    a.set_label(&mut grow)?;
    a.push(rax)?;
    a.dec(rcx)?;
    a.jnz(grow)?;
    a.mov(rdi, rsp)?;
    a.inc(esi)?;
    call_real(a)?;
    a.mov(r8, rsp)?;
    a.test(eax, eax)?;
    a.jle(done)?;

    a.set_label(&mut filled)?;
    a.lea(r10d, ptr(rax - 1))?;
    a.mov(r9, qword_ptr(rbp + ARRAY))?;
    a.xor(r11d, r11d)?;
    a.set_label(&mut next)?;
    a.cmp(r11, r10)?;
    a.jae(all)?;
    a.mov(rdx, qword_ptr(r8 + r11 * 8 + 8))?;
    to_original(a, directory)?;
    a.mov(qword_ptr(r9 + r11 * 8), rdx)?;
    a.inc(r11)?;
    a.jmp(next)?;
    a.set_label(&mut all)?;
    a.mov(eax, r10d)?;
    a.set_label(&mut done)?;
    a.leave()
}
