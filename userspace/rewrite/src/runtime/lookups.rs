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
const INDEX: i32 = 0;
const RESULT: i32 = 8;
const ENTRY: i32 = 16;
const DATA: i32 = 24;
const CALLBACK: i32 = 32;
const WRAPPER_LEN: i32 = 40;
/// How many words of an unwinder's structure may hold the address. The others may be stale, and point into the cache too.
const WORDS: i32 = 3;

/// For `dl_iterate_phdr`. An unwinder gives its callback a structure on the stack that holds the address which it looks
/// up. If that is in a fragment, the fragment is listed as one more object. Other callers see what they always did.
///
/// It comes last, since callers take the first object for the program, unless a module would be taken for it.
pub(super) fn list_objects(a: &mut CodeAssembler, directory: u64, real: u64) -> Result<(), IcedError> {
    const NEAR_BYTES: i32 = 64 << 10;
    let [mut next, mut plain, mut found, mut answered, mut callback] = [(); 5].map(|()| a.create_label());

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
    offer_fragments(a, (directory, real), true, [callback, answered])?;
    a.mov(rdi, qword_ptr(rsp + CALLBACK))?;
    a.mov(rsi, qword_ptr(rsp + DATA))?;
    a.mov(rax, real)?;
    a.call(rax)?;
    a.test(eax, eax)?;
    a.jnz(answered)?;
    offer_fragments(a, (directory, real), false, [callback, answered])?;
    a.set_label(&mut answered)?;
    a.lea(rsp, ptr(rsp + WRAPPER_LEN))?;
    a.ret()?;

    a.set_label(&mut callback)?;
    describe_fragment(a)
}

/// Lists each fragment that a word of the caller's data points into, if it `is_in_text`. Goes to `answered` with the
/// first result that is not zero, or else on with zero.
fn offer_fragments(
    a: &mut CodeAssembler,
    (directory, real): (u64, u64),
    is_in_text: bool,
    [callback, answered]: [CodeLabel; 2],
) -> Result<(), IcedError> {
    let (mut next, mut done) = (a.create_label(), a.create_label());
    a.mov(qword_ptr(rsp + INDEX), WORDS)?;
    a.set_label(&mut next)?;
    a.sub(qword_ptr(rsp + INDEX), 1)?;
    a.jb(done)?;
    a.mov(rcx, qword_ptr(rsp + INDEX))?;
    a.mov(rdx, qword_ptr(rsp + DATA))?;
    a.mov(rdx, qword_ptr(rdx + rcx * 8))?;
    find_entry(a, directory, rdx, next)?;
    a.cmp(byte_ptr(rax + entry::IS_IN_TEXT), i32::from(is_in_text))?;
    a.jne(next)?;
    a.mov(qword_ptr(rsp + ENTRY), rax)?;
    a.mov(qword_ptr(rsp + RESULT), 0)?;
    // From a callback of our own, so that the loader's lock is held as the caller's callback expects.
    a.lea(rdi, ptr(callback))?;
    a.mov(rsi, rsp)?;
    a.mov(rax, real)?;
    a.call(rax)?;
    a.mov(eax, dword_ptr(rsp + RESULT))?;
    a.test(eax, eax)?;
    a.jz(next)?;
    a.jmp(answered)?;
    a.set_label(&mut done)?;
    a.xor(eax, eax)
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
