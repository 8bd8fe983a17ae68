//! The few routines that stay in the target to make cache addresses look like ordinary code.
//!
//! They read the directory: an array of entries, one per fragment, that ends at the first whose `READY` byte is zero.

use std::ops::Range;
use std::sync::Arc;

use iced_x86::IcedError;
use iced_x86::code_asm::*;
use reopt_image::{Cfa, Frame, RSP};

use crate::asm::{Asm, To};
use crate::fragment::{PACKED_LEN, PACKED_RETURN};
use crate::{EmitError, Fragment, Function, callee, unwind};

pub(crate) const RED_ZONE: i32 = 128;

/// Hand-written code from this module. It copies no original, so the checker has nothing to compare it with.
#[derive(Clone)]
pub struct Routine(Fragment);

impl Routine {
    pub fn fragment(&self) -> &Fragment {
        &self.0
    }
}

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
    /// Written last.
    pub const READY: i32 = 56;
}

/// Leaves `rax` at the entry that holds `address`, or goes to `missing`.
fn find_entry(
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

/// A replacement for glibc's `_dl_find_object` that also answers for fragments, starting at the fragment's base.
/// `previous` is the routine that it replaces, and `anchor` any address in libc, whose link map it lends to fragments.
pub fn find_object_hook(room: Range<u64>, directory: u64, previous: u64, anchor: u64) -> Result<Routine, EmitError> {
    const MAP_START: i32 = 8;
    const MAP_END: i32 = 16;
    const EH_FRAME: i32 = 32;
    let mut asm = Asm::new(room);
    asm.enter(&Arc::new(Frame::leaf(0..1)));
    asm.routine(0, |a| {
        let mut missing = a.create_label();
        find_entry(a, directory, rdi, missing)?;
        a.push(rax)?;
        a.push(rsi)?;
        a.push(rsi)?;
        a.mov(rdi, anchor)?;
        a.mov(rax, previous)?;
        a.call(rax)?;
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
        a.mov(rax, previous)?;
        a.jmp(rax)
    })?;
    Ok(Routine(asm.finish()?.0))
}

/// A wrapper for `real`, a `dl_iterate_phdr`, that goes on to list each fragment as an object.
///
/// It lists them from a callback of its own, so that the loader's lock is held as callers expect. Their descriptions
/// are given as too short to hold the counts of loads and unloads, which keeps unwinders from caching them.
pub fn list_objects_hook(room: Range<u64>, directory: u64, real: u64) -> Result<Routine, EmitError> {
    // The wrapper's frame.
    const RESULT: i32 = 0;
    const DATA: i32 = 8;
    const CALLBACK: i32 = 16;
    // The callback's frame, which starts with a `dl_phdr_info`.
    const NAME: i32 = 8;
    const HEADERS: i32 = 16;
    const HEADER_COUNT: i32 = 24;
    const LOADS: i32 = 32;
    const UNLOADS: i32 = 40;
    const WRAPPER: i32 = 64;
    const ENTRY: i32 = 72;
    const FRAME_LEN: i32 = 88;
    let mut asm = Asm::new(room);
    asm.enter(&Arc::new(Frame::leaf(0..1)));
    asm.routine(0, |a| {
        let [mut answered, mut list, mut next, mut done] = [(); 4].map(|()| a.create_label());
        a.push(rdi)?;
        a.push(rsi)?;
        a.push(0)?;
        a.mov(rax, real)?;
        a.call(rax)?;
        a.test(eax, eax)?;
        a.jnz(answered)?;
        a.lea(rdi, ptr(list))?;
        a.mov(rsi, rsp)?;
        a.mov(rax, real)?;
        a.call(rax)?;
        a.mov(eax, dword_ptr(rsp + RESULT))?;
        a.set_label(&mut answered)?;
        a.lea(rsp, ptr(rsp + 24))?;
        a.ret()?;

        a.set_label(&mut list)?;
        a.lea(rsp, ptr(rsp - FRAME_LEN))?;
        a.mov(qword_ptr(rsp + WRAPPER), rdx)?;
        (0..WRAPPER).step_by(8).try_for_each(|field| a.mov(qword_ptr(rsp + field), 0))?;
        a.mov(qword_ptr(rsp + HEADER_COUNT), 2)?;
        for field in [LOADS, UNLOADS] {
            a.mov(rax, qword_ptr(rdi + field))?;
            a.mov(qword_ptr(rsp + field), rax)?;
        }
        a.mov(rax, directory - entry::LEN)?;
        a.set_label(&mut next)?;
        a.add(rax, entry::LEN as i32)?;
        a.cmp(byte_ptr(rax + entry::READY), 0)?;
        a.je(done)?;
        a.mov(rcx, qword_ptr(rax + entry::EH_FRAME_HDR))?;
        a.test(rcx, rcx)?;
        a.jz(next)?;
        a.mov(qword_ptr(rsp + ENTRY), rax)?;
        for (before, field) in [(unwind::NAME_BEFORE, NAME), (unwind::PROGRAM_HEADERS_BEFORE, HEADERS)] {
            a.lea(rax, ptr(rcx - before))?;
            a.mov(qword_ptr(rsp + field), rax)?;
        }
        a.mov(rdi, rsp)?;
        a.mov(esi, LOADS)?;
        a.mov(rcx, qword_ptr(rsp + WRAPPER))?;
        a.mov(rdx, qword_ptr(rcx + DATA))?;
        a.call(qword_ptr(rcx + CALLBACK))?;
        a.mov(rcx, qword_ptr(rsp + WRAPPER))?;
        a.mov(dword_ptr(rcx + RESULT), eax)?;
        a.test(eax, eax)?;
        a.mov(rax, qword_ptr(rsp + ENTRY))?;
        a.jz(next)?;
        a.set_label(&mut done)?;
        a.mov(eax, 1)?;
        a.lea(rsp, ptr(rsp + FRAME_LEN))?;
        a.ret()
    })?;
    Ok(Routine(asm.finish()?.0))
}

/// Where in a `latch_hook` the address of its byte is.
pub const LATCH_WORD: u64 = 3;

/// Replaces an empty function with one that waits while the byte at `word` is set. After a tenth of a second or so it
/// clears the byte itself.
pub fn latch_hook(room: Range<u64>, word: u64) -> Result<Routine, EmitError> {
    const SPINS: u32 = 4_000_000;
    let mut asm = Asm::new(room);
    asm.enter(&Arc::new(Frame::leaf(0..1)));
    asm.routine(0, |a| {
        let (mut wait, mut open) = (a.create_label(), a.create_label());
        a.push(rax)?;
        a.mov(rax, word)?;
        a.push(rcx)?;
        a.mov(ecx, SPINS)?;
        // Whoever sets the byte must see what the caller has stored, or else be seen here.
        a.mfence()?;
        a.set_label(&mut wait)?;
        a.cmp(byte_ptr(rax), 0)?;
        a.je(open)?;
        a.pause()?;
        a.dec(ecx)?;
        a.jnz(wait)?;
        a.mov(byte_ptr(rax), 0)?;
        a.set_label(&mut open)?;
        a.pop(rcx)?;
        a.pop(rax)?;
        a.ret()
    })?;
    Ok(Routine(asm.finish()?.0))
}

/// For a function that looks at its caller, such as `dlsym`: a stub that swaps a return address in the cache for the
/// original one, so that a call through a pointer or a tail call is seen to come from the right library. Returns the
/// instruction to patch, or `None` if the function has none before it first branches or uses the address.
pub fn caller_hook(room: Range<u64>, directory: u64, function: &Function) -> Result<Option<(u64, Routine)>, EmitError> {
    let Some(first) = function.block_index(function.start()) else { return Ok(None) };
    let body = function.body(&function.blocks[first]);
    let Some(index) = body.iter().position(|insn| insn.patchable) else { return Ok(None) };
    let (site, earlier) = (&body[index], &body[..index]);
    let too_late =
        earlier.iter().any(|insn| callee::touches_return_address(&function.instruction(insn), &function.frame));
    let (false, Cfa::Register { register: RSP, offset }) = (too_late, &function.frame.row_at(site.at).cfa) else {
        return Ok(None);
    };
    let return_address = qword_ptr(rsp + (RED_ZONE + 4 * 8 + offset - 8));
    let mut asm = Asm::new(room);
    asm.enter(&function.frame);
    asm.routine(site.at, |a| {
        let (mut next, mut done) = (a.create_label(), a.create_label());
        a.lea(rsp, ptr(rsp - RED_ZONE))?;
        a.pushfq()?;
        [rax, rcx, rdx].into_iter().try_for_each(|register| a.push(register))?;
        a.mov(rdx, return_address)?;
        find_entry(a, directory, rdx, done)?;
        a.sub(rdx, qword_ptr(rax + entry::START))?;
        a.mov(rcx, qword_ptr(rax + entry::SPANS_END))?;
        a.set_label(&mut next)?;
        a.cmp(rcx, qword_ptr(rax + entry::SPANS_START))?;
        a.jbe(done)?;
        a.sub(rcx, PACKED_LEN as i32)?;
        a.cmp(edx, dword_ptr(rcx))?;
        a.jne(next)?;
        a.cmp(byte_ptr(rcx + (PACKED_LEN as i32 - 1)), i32::from(PACKED_RETURN))?;
        a.jne(next)?;
        a.mov(rdx, qword_ptr(rcx + 4))?;
        a.shl(rdx, 8)?;
        a.shr(rdx, 8)?;
        a.mov(return_address, rdx)?;
        a.set_label(&mut done)?;
        [rdx, rcx, rax].into_iter().try_for_each(|register| a.pop(register))?;
        a.popfq()?;
        a.lea(rsp, ptr(rsp + RED_ZONE))
    })?;
    asm.copy(function, &[*site]);
    asm.stands(site.end());
    asm.jump(None, To::Address(site.end()));
    Ok(Some((site.at, Routine(asm.finish()?.0))))
}
