//! Progress counters: stubs that count one instruction, wherever it runs.
//!
//! A patch replaces the instruction, in the original and in each copy, with a jump to a stub that counts, does the
//! instruction's work and jumps back. The count then means the same whichever code is in use.

use std::ops::Range;

use super::Environment;
use super::probe::{Spare, count};
use crate::asm::{Asm, To};
use crate::{EmitError, Exit, Fragment, Function, Insn, sites};

pub struct ProgressCounter<'a> {
    pub function: &'a Function,
    pub site: Insn,
    pub counter: u64,
    /// The addresses of the instruction and of its copies.
    pub places: &'a [u64],
}

/// The instructions that can be counted in the block at the start of `range`. Passes rewrite blocks that end in an
/// indirect transfer, so those have none.
pub fn progress_sites(function: &Function, range: &Range<u64>) -> Vec<Insn> {
    let Some(block) = function.block_index(range.start).map(|index| &function.blocks[index]) else { return Vec::new() };
    let is_plain = !matches!(block.exit, Exit::IndirectCall | Exit::IndirectJump);
    let fits = |insn: &&Insn| is_plain && sites::door(function, insn).is_some() && insn.at < range.end;
    function.body(block).iter().filter(fits).copied().collect()
}

/// Whether `bytes`, at `place`, do just what `insn` does.
pub fn is_copy_of(function: &Function, insn: &Insn, place: u64, bytes: &[u8]) -> bool {
    let mut expected = function.bytes_of(insn).to_vec();
    if insn.rip_field != 0
        && let Some(field) = expected[insn.rip_field.into()..].first_chunk_mut()
    {
        *field = u32::from_le_bytes(*field).wrapping_add(insn.at.wrapping_sub(place) as u32).to_le_bytes();
    }
    bytes == expected
}

/// Pairs but `patches` are in the form that the checker takes.
pub struct ProgressStubs {
    pub fragment: Fragment,
    /// Each place, and the stub to which its patch should jump.
    pub patches: Vec<(u64, u64)>,
    /// Each stub's original instruction, and the stub.
    pub entries: Vec<(u64, u64)>,
    /// Each stub, and the address after its place.
    pub detours: Vec<(u64, u64)>,
    /// The address after an original instruction, and that after one of its places. Sorted by the second.
    pub exits: Vec<(u64, u64)>,
}

pub fn emit_progress(room: Range<u64>, counters: &[ProgressCounter]) -> Result<ProgressStubs, EmitError> {
    let environment = Environment { control: 0, pairs: 0, targets: 0, atomic: false };
    let (mut asm, mut stubs) = (Asm::new(room), Vec::new());
    asm.entries = false;
    for &ProgressCounter { function, site, counter, places } in counters {
        asm.enter(&function.frame);
        for &place in places {
            stubs.push((site, place, asm.bound_label()));
            count(&mut asm, &environment, site.at, counter, Spare::Nothing);
            asm.copy(function, &[site]);
            asm.stands(site.end());
            asm.jump(None, To::Address(place + u64::from(site.len)));
        }
    }
    let (fragment, addresses) = asm.finish()?;
    let (mut patches, mut entries, mut detours, mut exits) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (site, place, label) in stubs {
        let (stub, after) = (addresses.address(label), place + u64::from(site.len));
        patches.push((place, stub));
        entries.push((site.at, stub));
        detours.push((stub, after));
        exits.push((site.end(), after));
    }
    exits.sort_unstable_by_key(|&(_, after)| after);
    Ok(ProgressStubs { fragment, patches, entries, detours, exits })
}
