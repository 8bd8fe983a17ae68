//! The recall: what the process does by itself, with no controller, once it can write to something that copies were made
//! from. It follows a plan that the controller keeps up to date, and does so once.

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::SPINS;
use super::system_calls::{Call, Shared};

/// Words in writable memory.
pub mod state {
    pub const LEN: u64 = 64;
    /// An address in what the program has made writable or replaced, or zero while it has not.
    pub const TOUCHED: u64 = 0;
    /// Not zero while the controller swaps pages or changes plans. The recall waits for that.
    pub const BUSY: u64 = 8;
    /// How many steps threads have taken on, and how many they have done.
    pub const CLAIMED: u64 = 16;
    pub const DONE: u64 = 24;
    /// Its first byte says which of the two `PLANS` holds.
    pub const WHICH: u64 = 32;
    pub const PLANS: u64 = 40;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Store {
        at: u64,
        value: u64,
    },
    /// Moves pages over others.
    Move {
        from: u64,
        len: u64,
        to: u64,
    },
    /// If the patch is there, gives its page the file's bytes again.
    Drop {
        at: u64,
        patch: [u8; crate::sites::PATCH_LEN],
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// A change to any of this sets it off.
    pub watched: Vec<std::ops::Range<u64>>,
    pub steps: Vec<Step>,
}

/// A plan starts with the number of its ranges, that of its steps and the address of those. The ranges follow.
const RANGES: i32 = 0;
const STEPS: i32 = 8;
const FIRST_STEP: i32 = 16;
const FIRST_RANGE: i32 = 24;
/// A step is a place, a length, a source and a value.
const STEP_SHIFT: u32 = 5;
const TO: i32 = 0;
const LEN: i32 = 8;
const FROM: i32 = 16;
const VALUE: i32 = 24;
const PAGE: i32 = 4096;

impl Plan {
    /// The number of its bytes.
    pub fn size(ranges: usize, steps: usize) -> u64 {
        (FIRST_RANGE as usize + ranges * 16 + (steps << STEP_SHIFT)) as u64
    }

    /// Its bytes for the address `at`.
    pub fn bytes(&self, at: u64) -> Vec<u8> {
        let (ranges, steps) = (self.watched.len() as u64, self.steps.len() as u64);
        let head = [ranges, steps, at + FIRST_RANGE as u64 + ranges * 16];
        let words = |step: &Step| match *step {
            Step::Store { at, value } => [at, 0, 0, value],
            Step::Move { from, len, to } => [to, len, from, 0],
            // Another tool's breakpoint may be on the first byte.
            Step::Drop { at, patch: [_, rest @ ..] } => [at + 1, PAGE as u64, 0, u32::from_le_bytes(rest).into()],
        };
        let ranges = self.watched.iter().flat_map(|range| [range.start, range.end]);
        head.into_iter().chain(ranges).chain(self.steps.iter().flat_map(words)).flat_map(u64::to_le_bytes).collect()
    }
}

/// The system calls that it makes.
const MUNMAP: u32 = 11;
const MREMAP: u32 = 25;
const MADVISE: u32 = 28;
const MLOCK: u32 = 149;
const MUNLOCK: u32 = 150;
const FUTEX: u32 = 202;

/// For just after `call`, whose arguments and result are in their registers. Changes those, `rcx`, `r11` and the flags.
pub(super) fn after(a: &mut CodeAssembler, shared: Shared, call: Call) -> Result<(), IcedError> {
    const PROT_WRITE: i32 = 2;
    const MAP_FIXED: i32 = 0x10;
    const MREMAP_FIXED: i32 = 2;
    let state = shared.state;
    let [mut not_map, mut not_remap, mut replaced, mut look, mut next, mut done] = [(); 6].map(|()| a.create_label());
    // From `look` on, the range is from rdi to r11, and r8 says whether it holds something else now.
    if matches!(call, Call::Map | Call::Any) {
        a.cmp(rax, rdi)?;
        a.jne(not_map)?;
        a.test(r10d, MAP_FIXED)?;
        a.jnz(replaced)?;
    }
    a.set_label(&mut not_map)?;
    a.nop()?;
    if matches!(call, Call::Remap | Call::Any) {
        a.cmp(rax, r8)?;
        a.jne(not_remap)?;
        a.test(r10d, MREMAP_FIXED)?;
        a.jz(not_remap)?;
        a.test(rax, rax)?;
        a.jz(not_remap)?;
        a.mov(rdi, r8)?;
        a.mov(rsi, rdx)?;
        a.jmp(replaced)?;
    }
    a.set_label(&mut not_remap)?;
    a.xor(r8d, r8d)?;
    if call == Call::Any {
        // It looks like an `mprotect` that has worked.
        a.test(rax, rax)?;
        a.jnz(done)?;
        a.cmp(edx, 16)?;
        a.jae(done)?;
    }
    if matches!(call, Call::Protect(_) | Call::Any) {
        a.test(edx, PROT_WRITE)?;
        a.jnz(look)?;
    }
    a.jmp(done)?;
    a.set_label(&mut replaced)?;
    a.mov(r8d, 1)?;
    a.set_label(&mut look)?;
    a.test(edi, PAGE - 1)?;
    a.jnz(done)?;
    if call == Call::Any {
        a.test(rdi, rdi)?;
        a.jz(done)?;
        a.mov(rax, rsi)?;
        a.shr(rax, 32)?;
        a.jnz(done)?;
    }
    a.lea(r11, ptr(rdi + rsi + (PAGE - 1)))?;
    a.and(r11, -PAGE)?;
    plan(a, state, rax)?;
    a.mov(rcx, qword_ptr(rax + RANGES))?;
    a.add(rax, FIRST_RANGE - 16)?;
    a.set_label(&mut next)?;
    a.add(rax, 16)?;
    a.sub(rcx, 1)?;
    a.jb(done)?;
    a.cmp(rdi, qword_ptr(rax + 8))?;
    a.jae(next)?;
    a.cmp(r11, qword_ptr(rax))?;
    a.jbe(next)?;

    a.mov(rax, qword_ptr(rax))?;
    a.cmp(rax, rdi)?;
    a.cmovb(rax, rdi)?;
    a.mov(r9, state)?;
    // Either the controller sees this, or we see that it is busy.
    a.xchg(qword_ptr(r9 + state::TOUCHED), rax)?;
    [rdi, rsi, rdx, r10].into_iter().try_for_each(|register| a.push(register))?;
    a.test(r8d, r8d)?;
    a.cmovz(r11, rdi)?;
    a.push(r11)?;
    a.push(rdi)?;
    follow_plan(a, shared)?;
    [rdi, r11, r10, rdx, rsi, rdi].into_iter().try_for_each(|register| a.pop(register))?;
    if let Call::Protect(number) = call {
        // A swap may have come between the call and its hook, and have brought back the old protection.
        a.mov(eax, number)?;
        a.syscall()?;
    }
    a.set_label(&mut done)?;
    a.nop()
}

/// Leaves the plan's address in `into`, and that of the state in `r9`.
fn plan(a: &mut CodeAssembler, state: u64, into: AsmRegister64) -> Result<(), IcedError> {
    a.mov(r9, state)?;
    a.movzx(into, byte_ptr(r9 + state::WHICH))?;
    a.and(into, 1)?;
    a.mov(into, qword_ptr(r9 + into * 8 + state::PLANS))
}

/// Spins until `is_over` has set the zero flag.
fn wait(
    a: &mut CodeAssembler,
    is_over: impl FnOnce(&mut CodeAssembler) -> Result<(), IcedError>,
) -> Result<(), IcedError> {
    let [mut again, mut over] = [(); 2].map(|()| a.create_label());
    a.mov(ecx, SPINS)?;
    a.set_label(&mut again)?;
    is_over(a)?;
    a.jz(over)?;
    a.pause()?;
    a.dec(ecx)?;
    a.jnz(again)?;
    a.set_label(&mut over)?;
    a.nop()
}

/// Threads share the steps, so each is made once. The two words at the top of the stack bound pages that are not to be
/// dropped, since they are no longer a file's.
fn follow_plan(a: &mut CodeAssembler, Shared { state, may_advise, .. }: Shared) -> Result<(), IcedError> {
    const MAYMOVE_DONTUNMAP: u32 = 5;
    const MAYMOVE_FIXED_DONTUNMAP: u32 = 7;
    const CMP_REQUEUE_PRIVATE: u32 = 4 | 128;
    const DONTNEED: u32 = 4;
    const EFAULT: i32 = -14;
    let [mut claim, mut not_store, mut not_move, mut is_files, mut made, mut all_claimed] =
        [(); 6].map(|()| a.create_label());
    wait(a, |a| a.cmp(byte_ptr(r9 + state::BUSY), 0))?;
    a.set_label(&mut claim)?;
    plan(a, state, rax)?;
    a.mov(ecx, 1)?;
    a.lock().xadd(qword_ptr(r9 + state::CLAIMED), rcx)?;
    a.cmp(rcx, qword_ptr(rax + STEPS))?;
    a.jae(all_claimed)?;
    a.shl(rcx, STEP_SHIFT)?;
    a.add(rcx, qword_ptr(rax + FIRST_STEP))?;
    a.mov(rdi, qword_ptr(rcx + TO))?;
    a.mov(rsi, qword_ptr(rcx + LEN))?;
    a.mov(rax, qword_ptr(rcx + FROM))?;
    a.mov(r9, qword_ptr(rcx + VALUE))?;
    a.test(rsi, rsi)?;
    a.jnz(not_store)?;
    a.mov(qword_ptr(rdi), r9)?;
    a.jmp(made)?;

    a.set_label(&mut not_store)?;
    a.test(rax, rax)?;
    a.jz(not_move)?;
    a.mov(r8, rdi)?;
    a.mov(rdi, rax)?;
    a.mov(rdx, rsi)?;
    a.mov(r10d, MAYMOVE_FIXED_DONTUNMAP)?;
    a.mov(eax, MREMAP)?;
    a.syscall()?;
    a.jmp(made)?;

    a.set_label(&mut not_move)?;
    a.cmp(rdi, qword_ptr(rsp))?;
    a.jb(is_files)?;
    a.cmp(rdi, qword_ptr(rsp + 8))?;
    a.jb(made)?;
    a.set_label(&mut is_files)?;
    // Its library may have gone. This wakes nobody, and says whether the page can be read.
    a.push(rdi)?;
    a.and(rdi, -PAGE)?;
    a.mov(esi, CMP_REQUEUE_PRIVATE)?;
    a.xor(edx, edx)?;
    a.xor(r10d, r10d)?;
    a.lea(r8, ptr(rdi + 4))?;
    a.mov(eax, FUTEX)?;
    a.syscall()?;
    a.pop(rcx)?;
    a.cmp(eax, EFAULT)?;
    a.je(made)?;
    a.cmp(dword_ptr(rcx), r9d)?;
    a.jne(made)?;
    a.mov(esi, PAGE)?;
    if may_advise {
        a.mov(edx, DONTNEED)?;
        a.mov(eax, MADVISE)?;
        a.syscall()?;
        a.test(eax, eax)?;
        a.jz(made)?;
        // The program has locked it in memory.
        for number in [MUNLOCK, MADVISE, MLOCK] {
            a.mov(eax, number)?;
            a.syscall()?;
        }
    } else {
        // Moving the page away leaves the file's too.
        a.mov(edx, PAGE)?;
        a.mov(r10d, MAYMOVE_DONTUNMAP)?;
        a.xor(r8d, r8d)?;
        a.mov(eax, MREMAP)?;
        a.syscall()?;
        a.test(eax, PAGE - 1)?;
        a.jnz(made)?;
        a.mov(rdi, rax)?;
        a.mov(eax, MUNMAP)?;
        a.syscall()?;
    }

    a.set_label(&mut made)?;
    a.mov(r9, state)?;
    a.lock().inc(qword_ptr(r9 + state::DONE))?;
    a.jmp(claim)?;
    a.set_label(&mut all_claimed)?;
    a.mov(rax, qword_ptr(rax + STEPS))?;
    wait(a, |a| a.cmp(qword_ptr(r9 + state::DONE), rax))
}
