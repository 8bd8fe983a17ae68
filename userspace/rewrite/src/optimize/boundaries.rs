//! The `jump-boundaries` pass. The microcode that mends the Skylake family's jump erratum makes code slow wherever a jump,
//! call or return crosses a 32-byte boundary or ends at one. A comparison that fuses with a jump counts as part of it.

use iced_x86::{Decoder, DecoderOptions, Mnemonic};

use super::emit::Emitter;
use super::graph::{End, Goal, Node, NodeId};
use crate::{EmitError, Exit};

/// Intel's models of family 6, from Skylake to Comet Lake and Cooper Lake.
const MODELS: [u32; 7] = [0x4e, 0x55, 0x5e, 0x8e, 0x9e, 0xa5, 0xa6];

/// `signature` is what `cpuid` gives in `eax` for leaf 1. No other maker uses these numbers.
pub fn is_skylake(signature: u32) -> bool {
    signature >> 8 & 0xf == 6 && MODELS.contains(&(signature >> 12 & 0xf0 | signature >> 4 & 0xf))
}

impl Emitter<'_> {
    pub(super) fn minds_boundaries(&self, node: &Node) -> bool {
        self.least_count_to_pad.is_some_and(|least| node.count >= least)
    }

    /// Copies all but the node's last instruction. Returns what to pass to `end_clear` after that one.
    pub(super) fn copy_body(&mut self, node: &Node, next: Option<NodeId>) -> Result<Option<usize>, EmitError> {
        let (function, block, body) = (self.graph.function(node), self.graph.block(node), self.graph.body(node));
        let jumps = match node.end {
            End::Branch { .. } | End::Call { .. } | End::IndirectCall { .. } | End::Leave => true,
            End::Goto(edge) => Some(edge.to) != next.map(Goal::Node),
            _ => false,
        };
        if !jumps || node.after_guard.is_some() || !self.minds_boundaries(node) {
            return self.instructions(node, 0..body.len()).map(|()| None);
        }
        let fuses = matches!(node.end, End::Branch { .. })
            && node.edits().probes.is_empty()
            && body.last().is_some_and(|insn| {
                use Mnemonic::*;
                let mnemonic = Decoder::new(64, function.bytes_of(insn), DecoderOptions::NONE).decode().mnemonic();
                matches!(mnemonic, Cmp | Test | Add | Sub | And | Inc | Dec)
            });
        let (early, fused) = body.split_at(body.len() - usize::from(fuses));
        self.instructions(node, 0..early.len())?;
        let jump = if block.exit == Exit::Next { block.end } else { self.graph.last(node).at };
        self.asm.stands(fused.first().map_or(jump, |insn| insn.at));
        let begun = self.asm.begin_clear();
        self.instructions(node, early.len()..body.len()).map(|()| Some(begun))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_skylake_family_has_the_erratum() {
        // Skylake, Cascade Lake, Coffee Lake and Comet Lake; Broadwell, Ice Lake, Sapphire Rapids, Zen 2 and Zen 3.
        assert!([0x506e3, 0x50657, 0x906ea, 0xa0655].into_iter().all(super::is_skylake));
        assert!(![0x406f1, 0x606a6, 0x806f8, 0x830f10, 0xa00f11].into_iter().any(super::is_skylake));
    }
}
