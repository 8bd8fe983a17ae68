//! Probes for recordings: who called the function that makes a call, and the class of a virtual call's receiver.
//!
//! Both are counted in a second table of `pairs`. Its value has room for one address, so an indirect call's target and
//! the return address are mixed into one, and `caller` takes them apart again.

use std::sync::Arc;

use iced_x86::code_asm::*;
use iced_x86::{IcedError, Register};
use reopt_image::{Cfa, Frame, RBP, RETURN_ADDRESS, RSP, Rule};

use super::Linker;
use super::indirect::{ADDRESS_BITS, count_pair};
use crate::asm::{Asm, Label, To};
use crate::runtime::RED_ZONE;
use crate::transfer::Transfer;
use crate::{Block, EmitError, Exit, Function, Insn, idioms};

const MIX: u64 = 0x9e37_79b9_7f4a_7c15;
/// The inverse of `MIX` modulo 2 to the 64.
const UNMIX: u64 = 0xf1de_83e1_9937_733d;
const _: () = assert!(MIX.wrapping_mul(UNMIX) == 1);
const PUSH_ZERO: [u8; 2] = [0x6a, 0];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Observation {
    /// The return address of the calling function, and the target if the call is indirect.
    Caller,
    /// The receiver's vtable pointer.
    Receiver,
}

/// The return address in a `Caller` value, supposing that the call went to `target`, which is zero for a direct call.
/// A wrong target gives what is as good as a random number.
pub fn caller(value: u64, target: u64) -> u64 {
    value.wrapping_sub(target).wrapping_mul(UNMIX) & ((1 << ADDRESS_BITS) - 1)
}

#[derive(Clone, Copy)]
pub(crate) struct Observer(Label);

impl Observer {
    pub fn emit(asm: &mut Asm, table: u64, atomic: bool) -> Result<Self, EmitError> {
        asm.enter(&Arc::new(Frame::leaf(0..1)));
        let label = asm.bound_label();
        asm.routine(0, |a| helper(a, table, atomic)).map(|()| Self(label))
    }

    /// Emits the probes that go before the last instruction of `block`. The first becomes that instruction's way in,
    /// so this turns `Asm::entries` off, and the caller turns it on again after the instruction.
    pub fn probes(
        self,
        asm: &mut Asm,
        function: &Function,
        block: &Block,
        linker: &mut dyn Linker,
    ) -> Result<(), EmitError> {
        let last = function.last(block);
        let mut site = |what| Some(linker.observe(last.at, what)).filter(|site| *site != 0);
        if let Some(push_return_address) = push_return_address(function, last).filter(|_| block.is_call())
            && let Some(site) = site(Observation::Caller)
        {
            begin(asm, last);
            match block.exit {
                Exit::IndirectCall => Transfer::of(function, block).push_target(asm)?,
                _ => push_first(asm, last, &PUSH_ZERO),
            }
            self.finish(asm, last, &push_return_address, site);
        }
        if let Some(register) = idioms::receiver(function, block)
            && let Some(site) = site(Observation::Receiver)
        {
            begin(asm, last);
            push_first(asm, last, &[0xff, if register == Register::RDI { 0x37 } else { 0x36 }]); // [rdi] or [rsi]
            self.finish(asm, last, &PUSH_ZERO, site);
        }
        Ok(())
    }

    fn finish(self, asm: &mut Asm, insn: &Insn, push_second: &[u8], site: u32) {
        asm.probe(insn.at, RED_ZONE as u16 + 8);
        asm.bytes(push_second);
        asm.probe(insn.at, RED_ZONE as u16 + 16);
        asm.bytes(&[0x68]); // push imm32
        asm.bytes(&site.to_le_bytes());
        asm.probe(insn.at, RED_ZONE as u16 + 24);
        asm.bare_call(To::Label(self.0));
        asm.move_stack(RED_ZONE + 24);
    }
}

fn begin(asm: &mut Asm, insn: &Insn) {
    asm.replaces(insn.at);
    asm.entries = false;
}

fn push_first(asm: &mut Asm, insn: &Insn, push: &[u8]) {
    asm.move_stack(-RED_ZONE);
    asm.probe(insn.at, RED_ZONE as u16);
    asm.bytes(push);
}

/// An instruction that pushes the function's return address, once the stack is one word below the red zone.
///
/// Hand-written unwind data can be wrong, and a wrong `rbp` would fault. So a frame pointer is trusted only after the
/// usual prologue, and a stack offset only within a page.
fn push_return_address(function: &Function, insn: &Insn) -> Option<Vec<u8>> {
    const SETS_FRAME_POINTER: [u8; 3] = [0x48, 0x89, 0xe5];
    let row = function.frame.row_at(insn.at);
    let (head, displacement): (&[u8], _) = match row.cfa {
        _ if !row.saved.contains(&(RETURN_ADDRESS, Rule::Offset(-8))) => return None,
        Cfa::Register { register: RSP, offset: offset @ 8..4096 } => (&[0xff, 0xb4, 0x24], offset + RED_ZONE),
        Cfa::Register { register: RBP, offset: 16 }
            if function.bytes.windows(3).take(64).any(|b| b == SETS_FRAME_POINTER) =>
        {
            (&[0xff, 0xb5], 8)
        }
        _ => return None,
    };
    Some([head, &displacement.to_le_bytes()].concat())
}

/// Counts the site and the two words above it on the stack.
fn helper(a: &mut CodeAssembler, table: u64, atomic: bool) -> Result<(), IcedError> {
    let (site, second, first) = (dword_ptr(rsp + 48), qword_ptr(rsp + 56), qword_ptr(rsp + 64));
    a.push(rax)?;
    a.lahf()?;
    a.seto(al)?;
    [rax, rcx, rdx, rsi].into_iter().try_for_each(|register| a.push(register))?;
    a.mov(rax, MIX)?;
    a.imul_2(rax, second)?;
    a.add(rax, first)?;
    a.shl(rax, 64 - ADDRESS_BITS)?;
    a.mov(edx, site)?;
    a.or(rdx, rax)?;
    a.rol(rdx, ADDRESS_BITS)?;
    count_pair(a, table, atomic)?;
    [rsi, rdx, rcx, rax].into_iter().try_for_each(|register| a.pop(register))?;
    // Overflows exactly if `seto` stored one.
    a.add(al, 0x7f)?;
    a.sahf()?;
    a.pop(rax)?;
    a.ret()
}
