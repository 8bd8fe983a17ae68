//! Taps: the gates of optimized code.
//!
//! A patch replaces one instruction of the optimized code with a jump to a stub. While the window is open, the stub passes
//! the thread to the instrumented copy. Otherwise it does the instruction's work and jumps back.

use std::ops::Range;

use super::probe::{compare_stack, with_flags};
use super::{Environment, control};
use crate::asm::{Asm, Place, To, cc};
use crate::sites::PATCH_LEN;
use crate::{Block, EmitError, Fragment, Function, Insn};

pub struct Tap<'a> {
    pub function: &'a Function,
    pub site: Insn,
    /// The same instruction in the optimized code, where that and the next are ways in,
    pub place: u64,
    /// and in the instrumented copy.
    pub instrumented: u64,
}

/// The instructions that could be tapped in the block that starts at `start`, the cheapest first.
pub fn tap_sites(function: &Function, start: u64) -> impl Iterator<Item = Insn> {
    // Where instructions overlap, an address does not say which of them a copy stands for.
    let is_apart =
        |it: &&Block| function.blocks.iter().filter(|other| other.start < it.end && it.start < other.end).count() == 1;
    let block = function.block_index(start).map(|index| &function.blocks[index]).filter(is_apart);
    let body = block.map_or(&[][..], |block| function.body(block));
    let long = body.iter().filter(|insn| usize::from(insn.len) >= PATCH_LEN && !insn.is_nop).copied();
    long.clone().filter(Insn::flags_dead).chain(long.filter(|insn| !insn.flags_dead()))
}

/// Also returns the address of each tap's stub.
pub fn emit_taps(room: Range<u64>, environment: &Environment, taps: &[Tap]) -> Result<(Fragment, Vec<u64>), EmitError> {
    let (mut asm, mut stubs) = (Asm::new(room), Vec::new());
    asm.entries = false;
    for &Tap { function, site, place, instrumented } in taps {
        asm.enter(&function.frame);
        stubs.push(asm.bound_label());
        with_flags(&mut asm, site.at, site.flags_dead(), [To::Address(instrumented)], |asm, [enter]| {
            let stay = asm.label();
            compare_stack(asm, environment.control + control::LOW);
            asm.jump(Some(cc::BELOW), To::Label(stay));
            compare_stack(asm, environment.control + control::HIGH);
            asm.jump(Some(cc::NOT_BELOW), To::Label(stay));
            asm.rip(&[0x48, 0x83, 0x3d], Place::Address(environment.control + control::FUEL), &[0]); // cmp
            asm.jump(Some(cc::NOT_SIGN), enter);
            asm.bind(stay);
        });
        asm.copy(function, &[site]);
        asm.stands(site.end());
        asm.jump(None, To::Address(place + u64::from(site.len)));
    }
    let (fragment, addresses) = asm.finish()?;
    Ok((fragment, stubs.into_iter().map(|label| addresses.address(label)).collect()))
}
