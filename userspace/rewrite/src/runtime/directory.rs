//! The directory, which our routines read: an array of entries, one per fragment, that ends at the first whose `READY`
//! byte is zero.

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use crate::fragment::{PACKED_COPIED, PACKED_LEN, PACKED_RETURN, PACKED_UNPUSHED};

/// A directory entry: eight 64-bit words.
pub mod entry {
    pub const LEN: u64 = 64;
    pub const START: i32 = 0;
    pub const END: i32 = 8;
    pub const EH_FRAME_HDR: i32 = 16;
    pub const SPANS_START: i32 = 24;
    pub const SPANS_END: i32 = 32;
    /// For the controller.
    pub const ROLE: i32 = 40;
    /// Whether the fragment lies within a module.
    pub const IS_IN_TEXT: i32 = 48;
    /// Its first byte is written last. Without that byte, the word is to be added to each original address in the
    /// span table. It is zero but in stored code, which so has the same table in each process.
    pub const READY: i32 = 56;
    pub const SHIFT_MASK: i32 = !0xff;
}

/// Leaves `rax` at the entry that holds `address`, or goes to `missing`.
pub(super) fn find_entry(
    a: &mut CodeAssembler,
    directory: u64,
    address: AsmRegister64,
    missing: CodeLabel,
) -> Result<(), IcedError> {
    let mut next = a.create_label();
    a.mov(rax, directory - entry::LEN)?;
    a.set_label(&mut next)?;
    a.add(rax, entry::LEN as i32)?;
    a.cmp(byte_ptr(rax + entry::READY), 0)?;
    a.je(missing)?;
    a.cmp(address, qword_ptr(rax + entry::START))?;
    a.jb(next)?;
    a.cmp(address, qword_ptr(rax + entry::END))?;
    a.jae(next)
}

/// Replaces an address of a copy, in `rdx`, with the original's. Changes `rax`, `rcx`, `rsi`, `rdi` and the flags.
pub(super) fn to_original(a: &mut CodeAssembler, directory: u64) -> Result<(), IcedError> {
    translate(a, directory, false)
}

/// The same for an instruction that has yet to run, and only if a thread can go on from the original's in its place.
/// `r11` is then zero, or a return address that must be pushed first.
pub(super) fn to_original_instruction(a: &mut CodeAssembler, directory: u64) -> Result<(), IcedError> {
    translate(a, directory, true)
}

fn translate(a: &mut CodeAssembler, directory: u64, is_exact: bool) -> Result<(), IcedError> {
    const KIND: i32 = PACKED_LEN as i32 - 1;
    let [mut halve, mut found, mut earlier, mut chosen, mut taken, mut keep, mut done] =
        [(); 7].map(|()| a.create_label());
    let mut copied = a.create_label();
    // Leaves the original address of the span at `rcx` in `rsi`.
    let load_original = |a: &mut CodeAssembler| {
        a.mov(rsi, qword_ptr(rcx + 4))?;
        a.shl(rsi, 8)?;
        a.shr(rsi, 8)?;
        // A routine of ours stands for no address.
        a.jz(keep)?;
        a.mov(rdi, qword_ptr(rax + entry::READY))?;
        a.and(rdi, entry::SHIFT_MASK)?;
        a.add(rsi, rdi)?;
        a.shl(rsi, 8)?;
        a.shr(rsi, 8)
    };
    if is_exact {
        a.xor(r11d, r11d)?;
    }
    find_entry(a, directory, rdx, done)?;
    a.sub(rdx, qword_ptr(rax + entry::START))?;
    a.mov(rcx, qword_ptr(rax + entry::SPANS_START))?;
    a.mov(rsi, qword_ptr(rax + entry::SPANS_END))?;
    a.sub(rsi, rcx)?;
    a.jbe(keep)?;
    // The number of spans: a division by 12.
    const { assert!(PACKED_LEN == 12) };
    a.mov(edi, 0xaaaa_aaab_u32)?;
    a.imul_2(rsi, rdi)?;
    a.shr(rsi, 35)?;

    // The last span that starts at or before the offset is among `rsi` spans from `rcx`.
    a.set_label(&mut halve)?;
    a.mov(rdi, rsi)?;
    a.shr(rdi, 1)?;
    a.jz(found)?;
    a.sub(rsi, rdi)?;
    a.lea(rdi, ptr(rdi + rdi * 2))?;
    a.lea(rdi, ptr(rcx + rdi * 4))?;
    a.cmp(edx, dword_ptr(rdi))?;
    a.cmovae(rcx, rdi)?;
    a.jmp(halve)?;

    a.set_label(&mut found)?;
    if is_exact {
        let mut framed = a.create_label();
        a.cmp(byte_ptr(rcx + KIND), i32::from(PACKED_UNPUSHED))?;
        a.jne(framed)?;
        load_original(a)?;
        a.lea(r11, ptr(rsi + 1))?;
        a.sub(rcx, PACKED_LEN as i32)?;
        load_original(a)?;
        a.jmp(copied)?;
        a.set_label(&mut framed)?;
        a.cmp(byte_ptr(rcx + KIND), i32::from(PACKED_COPIED))?;
        a.je(chosen)?;
        a.cmp(byte_ptr(rcx + KIND), i32::from(PACKED_RETURN))?;
        a.ja(keep)?;
        a.cmp(edx, dword_ptr(rcx))?;
        a.jne(keep)?;
    } else {
        // A return point is an empty span, before others that start there too.
        a.lea(rdi, ptr(rcx + PACKED_LEN as i32))?;
        a.set_label(&mut earlier)?;
        a.sub(rdi, PACKED_LEN as i32)?;
        a.cmp(rdi, qword_ptr(rax + entry::SPANS_START))?;
        a.jb(chosen)?;
        a.cmp(edx, dword_ptr(rdi))?;
        a.jne(chosen)?;
        a.cmp(byte_ptr(rdi + KIND), i32::from(PACKED_RETURN))?;
        a.jne(earlier)?;
        a.mov(rcx, rdi)?;
    }

    a.set_label(&mut chosen)?;
    load_original(a)?;
    a.cmp(byte_ptr(rcx + KIND), i32::from(PACKED_COPIED))?;
    a.jne(taken)?;
    a.set_label(&mut copied)?;
    a.sub(edx, dword_ptr(rcx))?;
    a.add(rsi, rdx)?;
    a.set_label(&mut taken)?;
    a.mov(rdx, rsi)?;
    a.jmp(done)?;
    a.set_label(&mut keep)?;
    a.add(rdx, qword_ptr(rax + entry::START))?;
    a.set_label(&mut done)?;
    a.nop()
}
