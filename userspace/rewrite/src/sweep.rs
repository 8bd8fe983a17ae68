//! Telling code from data without having seen it run, for counts that come from a file.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};

use crate::table_guess;

/// A function whose every byte belongs to exactly one instruction.
pub struct Sweep {
    pub range: Range<u64>,
    /// One bit for each byte.
    starts: Vec<u64>,
    /// Each direct jump out of it: the address after the jump, and its target.
    pub jumps_out: Vec<(u64, u64)>,
}

impl Sweep {
    /// `None` if the function may hold data: a byte decodes to nothing, control runs off its end, a branch leads into
    /// the middle of an instruction, or it takes an address inside itself.
    pub fn of(start: u64, bytes: &[u8]) -> Option<Self> {
        let range = start..start.checked_add(bytes.len() as u64)?;
        let mut sweep = Self { range, starts: vec![0; bytes.len().div_ceil(64)], jumps_out: Vec::new() };
        let mut decoder = Decoder::with_ip(64, bytes, start, DecoderOptions::NONE);
        let (mut instruction, mut targets, mut past_locks, mut ends) = (Instruction::default(), vec![], vec![], false);
        while decoder.can_decode() {
            decoder.decode_out(&mut instruction);
            let (at, flow) = (instruction.ip(), instruction.flow_control());
            let is_inside = |to: u64| to != start && sweep.range.contains(&to);
            if instruction.is_invalid() || reference(&instruction).is_some_and(is_inside) {
                return None;
            }
            sweep.starts[(at - start) as usize / 64] |= 1 << ((at - start) % 64);
            past_locks.extend(instruction.has_lock_prefix().then_some(at + 1));
            if matches!(flow, FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch) {
                match instruction.near_branch_target() {
                    to if sweep.range.contains(&to) => targets.push(to),
                    to => sweep.jumps_out.push((instruction.next_ip(), to)),
                }
            }
            if instruction.mnemonic() != Mnemonic::Nop {
                ends = flow != FlowControl::Next || instruction.mnemonic() == Mnemonic::Hlt;
            }
        }
        let is_sound = |to: &u64| sweep.has_instruction_at(*to) || past_locks.binary_search(to).is_ok();
        (ends && targets.iter().all(is_sound)).then_some(sweep)
    }

    /// The addresses in `wanted` that the code in `bytes` takes or reads. Data among it only adds to them.
    pub fn references(start: u64, bytes: &[u8], wanted: &Range<u64>) -> Vec<u64> {
        let (mut decoder, mut instruction) =
            (Decoder::with_ip(64, bytes, start, DecoderOptions::NONE), Instruction::default());
        let mut found = Vec::new();
        while decoder.can_decode() {
            decoder.decode_out(&mut instruction);
            found.extend(reference(&instruction).filter(|to| wanted.contains(to)));
        }
        found
    }

    pub fn has_instruction_at(&self, at: u64) -> bool {
        let offset = at.wrapping_sub(self.range.start);
        self.range.contains(&at) && self.starts[offset as usize / 64] >> (offset % 64) & 1 == 1
    }
}

fn reference(instruction: &Instruction) -> Option<u64> {
    let operand = instruction.is_ip_rel_memory_operand().then(|| instruction.ip_rel_memory_address());
    operand.or_else(|| table_guess::reference(instruction))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_byte_of_each_instruction_is_one() {
        // mov eax, 0xb8; je 0x1010; ret
        let sweep = Sweep::of(0x1000, &[0xb8, 0xb8, 0, 0, 0, 0x74, 9, 0xc3]).unwrap();
        let starts: Vec<u64> = (0xff0..0x1100).filter(|&at| sweep.has_instruction_at(at)).collect();
        assert_eq!((starts, sweep.jumps_out), (vec![0x1000, 0x1005, 0x1007], vec![(0x1007, 0x1010)]));
    }

    #[test]
    fn each_sign_of_data_refuses_the_function() {
        let invalid = &[0xc3, 0x06, 0xc3][..];
        let runs_off = &[0xc3, 0xb8, 1, 2, 3, 4];
        let enters_an_instruction = &[0x74, 1, 0xb8, 1, 2, 3, 4, 0xc3];
        // mov eax, [rip + 1]; ret; then what looks like mov eax, 1; ret
        let reads_itself = &[0x8b, 0x05, 1, 0, 0, 0, 0xc3, 0xb8, 1, 0, 0, 0, 0xc3];
        for bytes in [invalid, runs_off, enters_an_instruction, reads_itself] {
            assert!(Sweep::of(0x1000, bytes).is_none(), "{bytes:x?}");
        }
        // je past the prefix; lock inc dword [rdi]; ret
        assert!(Sweep::of(0x1000, &[0x74, 1, 0xf0, 0xff, 0x07, 0xc3]).is_some());
    }
}
