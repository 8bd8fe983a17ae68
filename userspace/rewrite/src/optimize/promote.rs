//! Indirect-call promotion: where a few targets take nearly all of a site's calls, compare and call them directly.
//!
//! ```text
//!     pushfq; lea rsp, [rsp + 8]      ; the flags wait in the word that the call will overwrite
//!     cmp operand, target; jne miss   ; once per target; a wide constant and memory are compared by halves
//!     call copy_of_target             ; which is known to overwrite the flags
//!     ...
//! miss:
//!     lea rsp, [rsp - 8]; popfq
//!     call operand
//! ```

use iced_x86::{Code, Encoder, Instruction, MemoryOperand, OpKind, Register};

use super::emit::Emitter;
use super::graph::{Edge, End, Goal, Graph, Node, NodeId};
use super::{Options, knob};
use crate::EmitError;
use crate::asm::cc;
use crate::regs::Regs;

pub(super) fn run(graph: &mut Graph, options: &Options) {
    for id in 0..graph.nodes.len() {
        let node = &graph.nodes[id];
        let (End::IndirectCall { next }, true) = (&node.end, node.count >= options.hot_count) else { continue };
        let usable = |&(target, count): &(u64, u64)| {
            let Goal::Node(callee) = graph.goal(target) else { return false };
            let callee = graph.function(&graph.nodes[callee]);
            // After `dlclose`, another library could pass the same guard.
            let outlives = callee.unloadable.is_none() || callee.unloadable == graph.function(node).unloadable;
            count * 20 >= node.count && outlives && !callee.live_at(target).meets(Regs::FLAGS)
        };
        let targets: Vec<_> =
            graph.targets(node).into_iter().filter(usable).take(knob("TARGETS", 3) as usize).collect();
        if targets.iter().map(|(_, count)| count).sum::<u64>() * 100 >= node.count * knob("COVER", 96)
            && !targets.is_empty()
        {
            promote(graph, id, &targets, *next);
        }
    }
}

fn promote(graph: &mut Graph, mut at: NodeId, targets: &[(u64, u64)], next: Edge) {
    for (index, &(target, count)) in targets.iter().enumerate() {
        let (hit, miss) = (graph.split_off(at, count), graph.duplicate(at));
        let (callee, missed) = (graph.goal(target), graph.nodes[at].count);
        graph.nodes[hit].end = End::Call { callee, next: Edge { count, ..next } };
        (graph.nodes[hit].is_after_guard, graph.nodes[miss].is_after_guard) = (true, true);
        let (hit_edge, miss_edge) = (Edge { to: Goal::Node(hit), count }, Edge { to: Goal::Node(miss), count: missed });
        graph.nodes[at].count += count;
        graph.nodes[at].end = End::Guard { target, first: index == 0, hit: hit_edge, miss: miss_edge };
        at = miss;
    }
}

impl Emitter<'_> {
    pub(super) fn guard(
        &mut self,
        node: &Node,
        target: u64,
        first: bool,
        hit: Edge,
        miss: Edge,
        next: Option<NodeId>,
    ) -> Result<(), EmitError> {
        let (function, last) = (self.graph.function(node), self.graph.last(node));
        let call = function.instruction(last);
        if first {
            self.asm.replaces(last.at);
            if knob("STRICT", 1) > 0 {
                self.asm.bytes(&[0x9c]);
                self.asm.probe(last.at, 8);
                self.asm.move_stack(8);
            }
        }
        self.asm.probe(last.at, 0);
        let short = i32::try_from(target).ok();
        if call.op0_kind() == OpKind::Register {
            let number = call.op0_register().number() as u8;
            match short {
                Some(value) => {
                    self.asm.bytes(&[&[0x48 | number >> 3, 0x81, 0xf8 | number & 7], &value.to_le_bytes()[..]].concat())
                }
                None => {
                    let constant = self.asm.constant(target);
                    self.asm.rip(&[0x48 | number >> 3 << 2, 0x3b, 0x05 | (number & 7) << 3], constant, &[]);
                }
            }
        } else if let Some(value) = short {
            self.compare_memory(&call, Code::Cmp_rm64_imm32, 0, value)?;
        } else {
            self.compare_memory(&call, Code::Cmp_rm32_imm32, 0, target as i32)?;
            self.asm.jump(Some(cc::NOT_EQUAL), self.to(miss.to));
            self.compare_memory(&call, Code::Cmp_rm32_imm32, 4, (target >> 32) as i32)?;
        }
        let (condition, taken, other) =
            if Some(miss.to) == next.map(Goal::Node) { (cc::EQUAL, hit, miss) } else { (cc::NOT_EQUAL, miss, hit) };
        self.asm.jump(Some(condition), self.to(taken.to));
        if Some(other.to) != next.map(Goal::Node) {
            self.asm.jump(None, self.to(other.to));
        }
        Ok(())
    }

    fn compare_memory(&mut self, call: &Instruction, code: Code, offset: i64, value: i32) -> Result<(), EmitError> {
        let displacement = call.memory_displacement64() as i64 + offset;
        if call.memory_base() == Register::RIP {
            let head: &[u8] = if code == Code::Cmp_rm64_imm32 { &[0x48, 0x81, 0x3d] } else { &[0x81, 0x3d] };
            self.asm.rip(head, crate::asm::Place::Address(displacement as u64), &value.to_le_bytes());
            return Ok(());
        }
        let size = if call.memory_base() == Register::None { 8 } else { u32::from(displacement != 0) };
        let operand = MemoryOperand::new(
            call.memory_base(),
            call.memory_index(),
            call.memory_index_scale(),
            displacement,
            size,
            false,
            call.segment_prefix(),
        );
        let mut encoder = Encoder::new(64);
        encoder.encode(&Instruction::with2(code, operand, value)?, 0)?;
        self.asm.bytes(&encoder.take_buffer());
        Ok(())
    }

    pub(super) fn restore_flags(&mut self, node: &Node) {
        if node.is_after_guard && knob("STRICT", 1) > 0 {
            let at = self.graph.last(node).at;
            self.asm.probe(at, 0);
            self.asm.move_stack(-8);
            self.asm.probe(at, 8);
            self.asm.bytes(&[0x9d]);
        }
    }
}
