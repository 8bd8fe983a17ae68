//! Wrappers for the functions through which unwinders find tables. They answer for fragments too.

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::directory::{entry, find_entry};
use crate::unwind;

/// For `_dl_find_object`. A fragment borrows the link map of the module that holds `real`.
pub(super) fn find_object(a: &mut CodeAssembler, directory: u64, real: u64) -> Result<(), IcedError> {
    const MAP_START: i32 = 8;
    const MAP_END: i32 = 16;
    const EH_FRAME: i32 = 32;
    let mut missing = a.create_label();
    find_entry(a, directory, rdi, missing)?;
    a.push(rax)?;
    a.push(rsi)?;
    a.push(rsi)?;
    a.mov(rdi, real)?;
    a.call(rdi)?;
    a.pop(rsi)?;
    a.pop(rsi)?;
    a.pop(rcx)?;
    a.mov(qword_ptr(rsi), 0)?;
    for (from, to) in [(entry::START, MAP_START), (entry::END, MAP_END), (entry::EH_FRAME_HDR, EH_FRAME)] {
        a.mov(rax, qword_ptr(rcx + from))?;
        a.mov(qword_ptr(rsi + to), rax)?;
    }
    a.xor(eax, eax)?;
    a.ret()?;
    a.set_label(&mut missing)?;
    a.mov(rax, real)?;
    a.jmp(rax)
}

/// The frame of the wrapper for `dl_iterate_phdr`.
const RESULT: i32 = 8;
const ENTRY: i32 = 16;
const DATA: i32 = 24;
const CALLBACK: i32 = 32;
const WRAPPER_LEN: i32 = 40;

/// For `dl_iterate_phdr`. An unwinder gives its callback a structure on the stack that holds the address which it looks
/// up. If that is in a fragment, the fragment is listed as one more object. Other callers see what they always did.
///
/// It comes last, since callers take the first object for the program, unless a module would be taken for it.
pub(super) fn list_objects(a: &mut CodeAssembler, directory: u64, real: u64) -> Result<(), IcedError> {
    const NEAR_BYTES: i32 = 64 << 10;
    const WORDS: i32 = 3;
    let [mut next, mut plain, mut found, mut ours, mut answered, mut callback] = [(); 6].map(|()| a.create_label());
    let call_real = |a: &mut CodeAssembler| a.mov(rax, real).and_then(|()| a.call(rax));
    a.mov(rax, rsi)?;
    a.sub(rax, rsp)?;
    a.cmp(rax, NEAR_BYTES)?;
    a.jae(plain)?;
    a.mov(r10d, WORDS)?;
    a.set_label(&mut next)?;
    a.sub(r10d, 1)?;
    a.jb(plain)?;
    a.mov(r11, qword_ptr(rsi + r10 * 8))?;
    find_entry(a, directory, r11, next)?;
    a.jmp(found)?;
    a.set_label(&mut plain)?;
    a.mov(rax, real)?;
    a.jmp(rax)?;

    a.set_label(&mut found)?;
    [rdi, rsi, rax, rax, rax].into_iter().try_for_each(|register| a.push(register))?;
    a.cmp(byte_ptr(rax + entry::IS_IN_TEXT), 0)?;
    a.jne(ours)?;
    call_real(a)?;
    a.test(eax, eax)?;
    a.jnz(answered)?;
    // From a callback of its own, so that the loader's lock is held as the caller's callback expects.
    a.set_label(&mut ours)?;
    a.mov(qword_ptr(rsp + RESULT), 0)?;
    a.lea(rdi, ptr(callback))?;
    a.mov(rsi, rsp)?;
    call_real(a)?;
    a.mov(eax, dword_ptr(rsp + RESULT))?;
    a.test(eax, eax)?;
    a.jnz(answered)?;
    a.mov(rcx, qword_ptr(rsp + ENTRY))?;
    a.cmp(byte_ptr(rcx + entry::IS_IN_TEXT), 0)?;
    a.je(answered)?;
    a.mov(rdi, qword_ptr(rsp + CALLBACK))?;
    a.mov(rsi, qword_ptr(rsp + DATA))?;
    call_real(a)?;
    a.set_label(&mut answered)?;
    a.lea(rsp, ptr(rsp + WRAPPER_LEN))?;
    a.ret()?;

    a.set_label(&mut callback)?;
    describe_fragment(a)
}

/// A callback that shows the wrapper's fragment to the caller's callback. The description is given as too short to hold
/// the counts of loads and unloads, which keeps unwinders from caching it.
fn describe_fragment(a: &mut CodeAssembler) -> Result<(), IcedError> {
    // Its frame starts with a `dl_phdr_info`.
    const NAME: i32 = 8;
    const HEADERS: i32 = 16;
    const HEADER_COUNT: i32 = 24;
    const LOADS: i32 = 32;
    const UNLOADS: i32 = 40;
    const WRAPPER: i32 = 64;
    const FRAME_LEN: i32 = 72;
    a.lea(rsp, ptr(rsp - FRAME_LEN))?;
    a.mov(qword_ptr(rsp + WRAPPER), rdx)?;
    (0..WRAPPER).step_by(8).try_for_each(|field| a.mov(qword_ptr(rsp + field), 0))?;
    a.mov(qword_ptr(rsp + HEADER_COUNT), 2)?;
    for field in [LOADS, UNLOADS] {
        a.mov(rax, qword_ptr(rdi + field))?;
        a.mov(qword_ptr(rsp + field), rax)?;
    }
    a.mov(rcx, qword_ptr(rdx + ENTRY))?;
    a.mov(rcx, qword_ptr(rcx + entry::EH_FRAME_HDR))?;
    for (before, field) in [(unwind::NAME_BEFORE, NAME), (unwind::PROGRAM_HEADERS_BEFORE, HEADERS)] {
        a.lea(rax, ptr(rcx - before))?;
        a.mov(qword_ptr(rsp + field), rax)?;
    }
    a.mov(rdi, rsp)?;
    a.mov(esi, LOADS)?;
    a.mov(rcx, rdx)?;
    a.mov(rdx, qword_ptr(rcx + DATA))?;
    a.call(qword_ptr(rcx + CALLBACK))?;
    a.mov(rcx, qword_ptr(rsp + WRAPPER))?;
    a.mov(dword_ptr(rcx + RESULT), eax)?;
    a.mov(eax, 1)?;
    a.lea(rsp, ptr(rsp + FRAME_LEN))?;
    a.ret()
}
