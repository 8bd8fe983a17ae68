//! Telling code from data without having seen it run, for counts that come from a file.
//!
//! That bytes decode, and that control could reach them, proves little: a table can lie behind a branch that is always
//! taken, or a call that never returns. So an instruction is *proved* only if it is the function's first, if the linker
//! has made it for this very address, or if it must run after one that is proved.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind};

use crate::{Function, table_guess};

/// A function whose every byte belongs to exactly one instruction.
pub struct Sweep {
    pub range: Range<u64>,
    /// One bit for each byte.
    starts: Vec<u64>,
    proved: Vec<u64>,
    /// Each direct jump out of it: the address after the jump, and its target.
    pub jumps_out: Vec<(u64, u64)>,
}

impl Sweep {
    /// `None` if the function may hold data: a byte decodes to nothing, control runs off its end, a branch leads into
    /// the middle of an instruction, or it takes an address inside itself. The two questions are about addresses in
    /// the rest of its file.
    pub fn of(
        start: u64,
        bytes: &[u8],
        starts_function: &dyn Fn(u64) -> bool,
        is_data: &dyn Fn(u64) -> bool,
    ) -> Option<Self> {
        let range = start..start.checked_add(bytes.len() as u64)?;
        let bits = vec![0; bytes.len().div_ceil(64)];
        let mut sweep = Self { range, starts: bits.clone(), proved: bits, jumps_out: Vec::new() };
        // Each instruction, and the one that must run next.
        let (mut sequels, mut proved) = (Vec::new(), vec![start]);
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
            proved.extend(is_linked(&instruction, &sweep.range, starts_function, is_data).then_some(at));
            match flow {
                FlowControl::Next if instruction.mnemonic() != Mnemonic::Hlt => {
                    sequels.push((at, instruction.next_ip()))
                }
                FlowControl::UnconditionalBranch => sequels.push((at, instruction.near_branch_target())),
                _ => {}
            }
            if instruction.mnemonic() != Mnemonic::Nop {
                ends = flow != FlowControl::Next || instruction.mnemonic() == Mnemonic::Hlt;
            }
        }
        let is_sound = |to: &u64| sweep.has_instruction_at(*to) || past_locks.binary_search(to).is_ok();
        if !ends || !targets.iter().all(is_sound) {
            return None;
        }
        while let Some(at) = proved.pop() {
            if sweep.has_instruction_at(at) && !sweep.is_proved(at) {
                sweep.proved[(at - start) as usize / 64] |= 1 << ((at - start) % 64);
                proved.extend(sequels.binary_search_by_key(&at, |&(from, _)| from).map(|index| sequels[index].1));
            }
        }
        Some(sweep)
    }

    /// Whether one of the instructions in `bytes` has `value` as an immediate or an absolute address.
    pub fn has_operand(bytes: &[u8], value: u64) -> bool {
        Decoder::new(64, bytes, DecoderOptions::NONE).into_iter().any(|instruction| {
            (!instruction.is_ip_rel_memory_operand()
                && instruction.op_kinds().any(|kind| kind == OpKind::Memory)
                && instruction.memory_displacement64() == value)
                || (0..instruction.op_count()).any(|operand| instruction.try_immediate(operand).ok() == Some(value))
        })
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
        self.has(&self.starts, at)
    }

    pub fn is_proved(&self, at: u64) -> bool {
        self.has(&self.proved, at)
    }

    /// Leaves only proved instructions of `function` to be patched.
    pub fn restrict(&self, function: &mut Function) {
        function.insns.iter_mut().for_each(|insn| insn.door = insn.door.filter(|_| self.is_proved(insn.at)));
    }

    fn has(&self, bits: &[u64], at: u64) -> bool {
        let offset = at.wrapping_sub(self.range.start);
        self.range.contains(&at) && bits[offset as usize / 64] >> (offset % 64) & 1 == 1
    }
}

/// Whether it holds a 32-bit distance that makes sense from where it stands, as a table's bytes would not.
fn is_linked(
    instruction: &Instruction,
    function: &Range<u64>,
    starts_function: &dyn Fn(u64) -> bool,
    is_data: &dyn Fn(u64) -> bool,
) -> bool {
    let to = instruction.near_branch_target();
    if instruction.is_ip_rel_memory_operand() {
        is_data(instruction.ip_rel_memory_address())
    } else if function.contains(&to) {
        instruction.is_jcc_near() && to.abs_diff(instruction.next_ip()) > i8::MAX as u64
    } else {
        let is_long = instruction.is_call_near() || instruction.is_jmp_near() || instruction.is_jcc_near();
        is_long && to != instruction.next_ip() && starts_function(to)
    }
}

fn reference(instruction: &Instruction) -> Option<u64> {
    let operand = instruction.is_ip_rel_memory_operand().then(|| instruction.ip_rel_memory_address());
    operand.or_else(|| table_guess::reference(instruction))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn swept(bytes: &[u8]) -> Option<Sweep> {
        Sweep::of(0x1000, bytes, &|at| at == 0x2000, &|at| at >= 0x3000)
    }

    #[test]
    fn only_what_is_linked_or_must_follow_is_proved() {
        let table = &[0xb8, 1, 2, 3, 4][..];
        let parts: [(&[u8], bool); 11] = [
            (&[0x31, 0xc0], true), // xor eax, eax
            (&[0x74, 5], true),    // je past the table
            (table, false),
            (&[0xe8, 0xf2, 0x0f, 0, 0], true), // call 0x2000
            (table, false),
            (&[0xe8, 0xf2, 0x0f, 0, 0], false), // call 0x200a
            (&[0x8b, 5, 0, 0x10, 0, 0], false), // mov eax, [0x201e]
            (&[0x8b, 5, 0, 0x20, 0, 0], true),  // mov eax, [0x3024]
            (&[0xeb, 5], true),                 // jmp past the table
            (table, false),
            (&[0xc3], true),
        ];
        let (sweep, mut at) = (swept(&parts.map(|(bytes, _)| bytes).concat()).unwrap(), 0x1000);
        for (bytes, is_proved) in parts {
            assert_eq!(sweep.is_proved(at), is_proved, "{at:#x}");
            at += bytes.len() as u64;
        }
    }

    #[test]
    fn only_the_first_byte_of_each_instruction_is_one() {
        // mov eax, 0xb8; je 0x1010; ret
        let sweep = swept(&[0xb8, 0xb8, 0, 0, 0, 0x74, 9, 0xc3]).unwrap();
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
            assert!(swept(bytes).is_none(), "{bytes:x?}");
        }
        // je past the prefix; lock inc dword [rdi]; ret
        assert!(swept(&[0x74, 1, 0xf0, 0xff, 0x07, 0xc3]).is_some());
    }
}
