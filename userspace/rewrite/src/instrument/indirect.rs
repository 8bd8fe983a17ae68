//! Indirect calls and jumps in the instrumented copy: counting their targets, and staying in the copy.

use std::collections::BTreeSet;
use std::sync::Arc;

use iced_x86::IcedError;
use iced_x86::code_asm::*;
use reopt_image::Frame;

use super::{Environment, control};
use crate::asm::{Asm, Label, To};
use crate::runtime::RED_ZONE;
use crate::transfer::Transfer;
use crate::{Block, EmitError, Function, Insn};

/// Both tables are open-addressed, with 16-byte entries and some extra at the end in place of wrapping around.
const INDEX_BITS: u32 = 17;
const MAX_PROBES: u32 = 32;
const ENTRIES: usize = (1 << INDEX_BITS) + 256;
const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
pub(super) const ADDRESS_BITS: u32 = 47;
const SITE_BITS: u32 = 64 - ADDRESS_BITS;

pub const PAIRS_LEN: u64 = ENTRIES as u64 * 16;
pub const MAX_SITES: u32 = 1 << SITE_BITS;
pub const MAX_SCOPE: u16 = (1 << 14) - 1;
/// A jump arrives with the stack pointer this much too low: the red zone, the target and the site.
const DEPTH: i32 = RED_ZONE + 16;
/// The length of the instruction with which a landing raises it again. Calls arrive after that.
const LANDING_LEN: i32 = 8;

/// The site, target and count of each entry in a copy of the pair table.
pub fn pairs(table: &[u8]) -> impl Iterator<Item = (u32, u64, u64)> + '_ {
    let entries = table.as_chunks::<16>().0.iter().map(|entry| u128::from_le_bytes(*entry));
    let used = entries.map(|entry| (entry as u64, (entry >> 64) as u64)).filter(|&(key, _)| key != 0);
    used.map(|(key, count)| ((key >> ADDRESS_BITS) as u32, key & ((1 << ADDRESS_BITS) - 1), count))
}

/// Our copy of the table that maps an original address to its landing in the instrumented copy.
pub struct TargetMap {
    entries: Vec<[u64; 2]>,
    dirty_pages: BTreeSet<usize>,
}

impl Default for TargetMap {
    fn default() -> Self {
        Self { entries: vec![[0; 2]; ENTRIES], dirty_pages: BTreeSet::new() }
    }
}

impl TargetMap {
    pub const LEN: u64 = PAIRS_LEN;
    const PER_PAGE: usize = 256;

    /// Only sites with the same `scope` use the entry, unless that is zero. After `dlclose` another library can have
    /// the same address, so one that can be unloaded gets a scope of its own. A full table loses the entry.
    pub fn insert(&mut self, original: u64, landing: u64, scope: u16) {
        let home = (original.wrapping_mul(MULTIPLIER) >> (64 - INDEX_BITS)) as usize;
        // The last entry stays empty, to end every search.
        if let Some(index) = (home..ENTRIES - 1).find(|&index| [0, original].contains(&self.entries[index][0])) {
            self.entries[index] = [original, landing | u64::from(scope) << 48];
            self.dirty_pages.insert(index / Self::PER_PAGE);
        }
    }

    /// Each original address that has no scope, with its landing.
    pub fn landings(&self) -> impl Iterator<Item = (u64, u64)> {
        self.entries.iter().filter(|it| it[0] != 0 && it[1] >> 48 == 0).map(|&[original, landing]| (original, landing))
    }

    /// The offset and contents of each page that has changed since the last call.
    pub fn take_changes(&mut self) -> Vec<(u64, Vec<u8>)> {
        let page = |index: usize| {
            let words = self.entries[index * Self::PER_PAGE..][..Self::PER_PAGE].as_flattened();
            ((index * Self::PER_PAGE * 16) as u64, words.iter().flat_map(|word| word.to_le_bytes()).collect())
        };
        std::mem::take(&mut self.dirty_pages).into_iter().map(page).collect()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Helpers {
    call: Label,
    jump: Label,
}

impl Helpers {
    pub fn emit(asm: &mut Asm, environment: &Environment) -> Result<Self, EmitError> {
        asm.enter(&Arc::new(Frame::leaf(0..1)));
        let mut one = |is_call| {
            let label = asm.bound_label();
            asm.routine(0, |a| helper(a, environment, is_call)).map(|()| label)
        };
        Ok(Self { call: one(true)?, jump: one(false)? })
    }

    /// Only counts the target that `Transfer::push_target` has pushed for the jump `insn`, and gives the stack back.
    pub fn count_jump(self, asm: &mut Asm, insn: &Insn, site: u32, scope: u16) {
        push_site(asm, insn, site, scope);
        asm.bare_call(To::Label(self.jump));
        asm.move_stack(DEPTH);
    }

    /// Stands for the indirect call or jump that ends `block`.
    pub fn transfer(
        self,
        asm: &mut Asm,
        function: &Function,
        block: &Block,
        site: u32,
        scope: u16,
    ) -> Result<(), EmitError> {
        let (insn, is_call) = (function.last(block), block.is_call());
        asm.replaces(insn.at);
        Transfer::of(function, block).push_target(asm)?;
        push_site(asm, insn, site, scope);
        asm.bare_call(To::Label(if is_call { self.call } else { self.jump }));
        if is_call {
            asm.move_stack(DEPTH);
            // It faults if the target is no address at all.
            asm.stands(insn.at);
            asm.bytes(&[0xff, 0x54, 0x24, 0xf8]); // call [rsp - 8]
            asm.returns(insn);
        } else {
            asm.bytes(&JUMP_TO_RESULT);
            asm.move_stack(DEPTH);
            asm.stands(insn.at);
            asm.relocated(function, insn);
        }
        Ok(())
    }
}

fn push_site(asm: &mut Asm, insn: &Insn, site: u32, scope: u16) {
    asm.probe(insn.at, RED_ZONE as u16 + 8);
    asm.bytes(&[0x68]); // push imm32
    asm.bytes(&(site | u32::from(scope) << SITE_BITS).to_le_bytes());
    asm.probe(insn.at, DEPTH as u16);
}

/// `jmp [rsp + 8]`
const JUMP_TO_RESULT: [u8; 4] = [0xff, 0x64, 0x24, 0x08];

/// Where indirect transfers to `original` arrive. The code that follows must stand for it.
pub(super) fn landing(asm: &mut Asm, original: u64) -> Label {
    let label = asm.bound_label();
    asm.probe(original, DEPTH as u16);
    asm.move_stack(DEPTH);
    label
}

/// Leaves `rsi` at the first entry to try for the key in `rdx`.
fn home_entry(a: &mut CodeAssembler, table: u64) -> Result<(), IcedError> {
    a.mov(rax, MULTIPLIER)?;
    a.imul_2(rax, rdx)?;
    a.shr(rax, 64 - INDEX_BITS)?;
    a.shl(eax, 4)?;
    a.mov(rsi, table)?;
    a.add(rsi, rax)
}

/// Counts the key in `rdx`, unless the table is full there. Changes `rax`, `rcx`, `rsi` and the flags.
pub(super) fn count_pair(a: &mut CodeAssembler, table: u64, atomic: bool) -> Result<(), IcedError> {
    let [mut probe, mut next, mut found, mut counted] = [(); 4].map(|()| a.create_label());
    home_entry(a, table)?;
    a.mov(ecx, MAX_PROBES)?;
    a.set_label(&mut probe)?;
    a.mov(rax, qword_ptr(rsi))?;
    a.cmp(rax, rdx)?;
    a.je(found)?;
    a.test(rax, rax)?;
    a.jnz(next)?;
    a.lock().cmpxchg(qword_ptr(rsi), rdx)?;
    a.jmp(probe)?;
    a.set_label(&mut next)?;
    a.add(rsi, 16)?;
    a.dec(ecx)?;
    a.jnz(probe)?;
    a.jmp(counted)?;
    a.set_label(&mut found)?;
    if atomic { a.lock().inc(qword_ptr(rsi + 8)) } else { a.inc(qword_ptr(rsi + 8)) }?;
    a.set_label(&mut counted)
}

/// Counts the site and target on the stack, and says where to go. A call's answer goes in the word that the call will
/// overwrite. A jump's replaces the target; without a landing it is the rest of the site, which jumps as the original.
fn helper(a: &mut CodeAssembler, environment: &Environment, is_call: bool) -> Result<(), IcedError> {
    let (return_address, site, target) = (qword_ptr(rsp + 40), dword_ptr(rsp + 48), qword_ptr(rsp + 56));
    let answer = if is_call { qword_ptr(rsp + (64 + RED_ZONE - 8)) } else { target };
    let [mut search, mut allowed, mut done] = [(); 3].map(|()| a.create_label());
    a.push(rax)?;
    a.lahf()?;
    a.seto(al)?;
    [rax, rcx, rdx, rsi].into_iter().try_for_each(|register| a.push(register))?;

    a.mov(edx, site)?;
    a.shl(rdx, ADDRESS_BITS)?;
    a.or(rdx, target)?;
    count_pair(a, environment.pairs, environment.atomic)?;

    a.mov(rdx, target)?;
    if is_call {
        a.mov(answer, rdx)?;
    } else {
        a.mov(rax, return_address)?;
        a.add(rax, JUMP_TO_RESULT.len() as i32)?;
        a.mov(answer, rax)?;
    }
    a.mov(rax, environment.control)?;
    a.cmp(rsp, qword_ptr(rax + control::LOW))?;
    a.jb(done)?;
    a.sub(qword_ptr(rax + control::FUEL), 1)?;
    a.js(done)?;

    home_entry(a, environment.targets)?;
    a.set_label(&mut search)?;
    a.mov(rax, qword_ptr(rsi))?;
    a.add(rsi, 16)?;
    a.test(rax, rax)?;
    a.jz(done)?;
    a.cmp(rax, rdx)?;
    a.jne(search)?;
    a.mov(rax, qword_ptr(rsi - 8))?;
    // A later attach may have taken over the table while this thread was held up.
    a.cmp(rdx, qword_ptr(rsi - 16))?;
    a.jne(done)?;
    a.mov(rcx, rax)?;
    a.shr(rcx, 48)?;
    a.jz(allowed)?;
    a.mov(edx, site)?;
    a.shr(edx, SITE_BITS)?;
    a.cmp(ecx, edx)?;
    a.jne(done)?;
    a.set_label(&mut allowed)?;
    a.shl(rax, 16)?;
    a.shr(rax, 16)?;
    if is_call {
        a.add(rax, LANDING_LEN)?;
    }
    a.mov(answer, rax)?;

    a.set_label(&mut done)?;
    [rsi, rdx, rcx, rax].into_iter().try_for_each(|register| a.pop(register))?;
    // Overflows exactly if `seto` stored one.
    a.add(al, 0x7f)?;
    a.sahf()?;
    a.pop(rax)?;
    a.ret()
}
