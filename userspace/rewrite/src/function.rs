//! A decoded function: its blocks, their instructions, and what is live where.

use std::ops::Range;
use std::sync::Arc;

use iced_x86::{Decoder, DecoderOptions, Instruction};
use reopt_image::Frame;

use crate::regs::{Effects, Regs};
use crate::sites::Door;

#[derive(Clone, Copy, Debug)]
pub struct Insn {
    pub at: u64,
    pub len: u8,
    /// The offset of its RIP-relative displacement, or zero.
    pub(crate) rip_field: u8,
    pub(crate) is_nop: bool,
    /// How a patch can make it lead elsewhere.
    pub door: Option<Door>,
    pub(crate) effects: Effects,
    /// What some path from here may read before overwriting it.
    pub(crate) live: Regs,
}

impl Insn {
    pub fn end(&self) -> u64 {
        self.at + u64::from(self.len)
    }

    pub fn flags_dead(&self) -> bool {
        !self.live.meets(Regs::FLAGS)
    }
}

/// Where a direct or bound transfer arrives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    pub address: u64,
    /// The code there is known to overwrite every flag before reading any.
    pub(crate) kills_flags: bool,
    /// The transfer goes through this pointer, which the program can overwrite, so `address` is only a guess.
    pub(crate) slot: Option<u64>,
}

/// How a block ends. Except for `Next`, its last instruction does it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// It runs into the next address. If no block starts there, that instruction runs in the original.
    Next,
    Jump(Destination),
    /// `condition` is the low four bits of the opcode.
    Branch {
        condition: u8,
        to: Destination,
    },
    /// `loop` or `jrcxz`, which have no long form and no inverse.
    CountBranch(Destination),
    Call(Destination),
    IndirectCall,
    IndirectJump,
    Return,
}

#[derive(Clone, Debug)]
pub struct Block {
    pub start: u64,
    pub end: u64,
    pub exit: Exit,
    pub(crate) insns: Range<u32>,
    /// Something other than the block before it can come here.
    pub(crate) is_target: bool,
}

impl Block {
    /// Where its last instruction jumps or calls, if that is known.
    pub fn destination(&self) -> Option<Destination> {
        match self.exit {
            Exit::Jump(to) | Exit::Branch { to, .. } | Exit::CountBranch(to) | Exit::Call(to) => Some(to),
            _ => None,
        }
    }

    /// The writable slot through which it calls or jumps.
    pub(crate) fn slot(&self) -> Option<u64> {
        self.destination()?.slot
    }

    pub fn is_call(&self) -> bool {
        matches!(self.exit, Exit::Call(_) | Exit::IndirectCall)
    }

    pub fn is_conditional(&self) -> bool {
        matches!(self.exit, Exit::Branch { .. } | Exit::CountBranch(_))
    }

    /// Whether control can go on to `end`, at once or after a call.
    pub fn continues(&self) -> bool {
        !matches!(self.exit, Exit::Jump(_) | Exit::IndirectJump | Exit::Return)
    }

    /// The target of its jump or branch.
    pub fn jump_target(&self) -> Option<u64> {
        self.destination().filter(|_| !self.is_call()).map(|to| to.address)
    }
}

pub struct Function {
    pub frame: Arc<Frame>,
    pub bytes: Vec<u8>,
    /// By start address. Two overlap where a branch skips a prefix.
    pub blocks: Vec<Block>,
    pub(crate) insns: Vec<Insn>,
    /// Blocks that an indirect jump is known or guessed to reach.
    pub jump_targets: Vec<u64>,
    /// The constant data that those guesses came from: each table's address and first bytes.
    pub(crate) tables: Vec<(u64, Vec<u8>)>,
    /// The instructions that load a word of read-only data just before an indirect jump, in order.
    pub(crate) constant_loads: Vec<u64>,
    /// Calls and system calls that must run in the original, as the instruction's range.
    pub original_calls: Vec<Range<u64>>,
    /// Some path makes a system call or switches stacks, and leaves the copy for that.
    pub(crate) has_rare_effects: bool,
    /// Its library, if that can be unloaded.
    pub(crate) unloadable: Option<usize>,
}

impl Function {
    pub fn start(&self) -> u64 {
        self.frame.range.start
    }

    pub fn contains(&self, at: u64) -> bool {
        self.frame.range.contains(&at)
    }

    pub fn block_index(&self, start: u64) -> Option<usize> {
        self.blocks.binary_search_by_key(&start, |block| block.start).ok()
    }

    /// The block that has an instruction at `at`, and that instruction's index in it.
    pub fn locate(&self, at: u64) -> Option<(usize, usize)> {
        let before = self.blocks.partition_point(|block| block.start <= at);
        (before.saturating_sub(2)..before).rev().find_map(|index| {
            Some((index, self.insns(&self.blocks[index]).binary_search_by_key(&at, |insn| insn.at).ok()?))
        })
    }

    /// Never empty.
    pub fn insns(&self, block: &Block) -> &[Insn] {
        &self.insns[block.insns.start as usize..block.insns.end as usize]
    }

    /// The instructions before the one that ends the block.
    pub(crate) fn body(&self, block: &Block) -> &[Insn] {
        let insns = self.insns(block);
        if block.exit == Exit::Next { insns } else { &insns[..insns.len() - 1] }
    }

    pub fn last(&self, block: &Block) -> &Insn {
        &self.insns[block.insns.end as usize - 1]
    }

    pub fn bytes_of(&self, insn: &Insn) -> &[u8] {
        &self.bytes[(insn.at - self.start()) as usize..][..usize::from(insn.len)]
    }

    pub fn instruction(&self, insn: &Insn) -> Instruction {
        Decoder::with_ip(64, self.bytes_of(insn), insn.at, DecoderOptions::NONE).decode()
    }

    /// Forgets each block whose place in `is_kept` is false. What is live in the others stays as it was found.
    pub(crate) fn keep_blocks(&mut self, is_kept: &[bool]) {
        let kept = || self.blocks.iter().zip(is_kept).filter(|(_, is_kept)| **is_kept).map(|(block, _)| block);
        let mut insns = Vec::with_capacity(kept().map(|block| block.insns.len()).sum());
        let mut blocks = Vec::with_capacity(kept().count());
        for block in kept() {
            let first = insns.len() as u32;
            insns.extend(self.insns(block));
            blocks.push(Block { insns: first..insns.len() as u32, ..block.clone() });
        }
        (self.blocks, self.insns) = (blocks, insns);
    }

    /// Whether it can get from its start to a return with no instruction of `avoided`.
    pub(crate) fn returns_without(&self, avoided: &[u64]) -> bool {
        let (mut pending, mut seen) = (vec![self.start()], rustc_hash::FxHashSet::default());
        while let Some(at) = pending.pop() {
            if avoided.contains(&at) || !seen.insert(at) {
                continue;
            }
            pending.extend(self.original_calls.iter().filter(|call| call.start == at).map(|call| call.end));
            let Some(block) = self.block_index(at).map(|index| &self.blocks[index]) else { continue };
            match block.exit {
                Exit::Return => return true,
                Exit::IndirectJump => pending.extend(&self.jump_targets),
                _ => pending.extend(block.jump_target().into_iter().chain(block.continues().then_some(block.end))),
            }
        }
        false
    }

    /// What is live on arriving at `at`. Where nothing was decoded, everything is.
    pub(crate) fn live_at(&self, at: u64) -> Regs {
        self.block_index(at).map_or(Regs::ALL, |index| self.insns(&self.blocks[index])[0].live)
    }

    /// A register is dead only where decoded code overwrites it on every path. A call or return proves nothing, as
    /// compilers and hand-written code keep values in registers that the ABI calls dead.
    pub(crate) fn compute_liveness(&mut self) {
        enum Flow {
            Into(usize),
            Needs(Regs),
        }
        let beyond = |to: Destination| match to.kills_flags && to.slot.is_none() {
            true => Regs::ALL.without(Regs::FLAGS),
            false => Regs::ALL,
        };
        let flow = |at: u64, outside: Regs| self.block_index(at).map_or(Flow::Needs(outside), Flow::Into);
        let successors = |block: &Block| match block.exit {
            Exit::Next => [flow(block.end, Regs::ALL), Flow::Needs(Regs::NONE)],
            Exit::Jump(to) => [flow(to.address, beyond(to)), Flow::Needs(Regs::NONE)],
            Exit::Branch { to, .. } | Exit::CountBranch(to) => {
                [flow(to.address, beyond(to)), flow(block.end, Regs::ALL)]
            }
            Exit::Call(to) => [Flow::Needs(beyond(to)), Flow::Needs(Regs::NONE)],
            Exit::IndirectCall | Exit::IndirectJump | Exit::Return => [Flow::Needs(Regs::ALL), Flow::Needs(Regs::NONE)],
        };
        let flows: Vec<[Flow; 2]> = self.blocks.iter().map(successors).collect();
        let mut predecessors = vec![Vec::new(); flows.len()];
        for (index, flow) in flows.iter().enumerate().flat_map(|(index, pair)| pair.iter().map(move |f| (index, f))) {
            if let Flow::Into(successor) = flow {
                predecessors[*successor].push(index);
            }
        }
        let mut pending: Vec<usize> = (0..flows.len()).collect();
        while let Some(index) = pending.pop() {
            let mut live = flows[index].iter().fold(Regs::NONE, |live, flow| match flow {
                Flow::Into(successor) => live | self.insns[self.blocks[*successor].insns.start as usize].live,
                Flow::Needs(needed) => live | *needed,
            });
            let range = self.blocks[index].insns.start as usize..self.blocks[index].insns.end as usize;
            let before = self.insns[range.start].live;
            for insn in self.insns[range].iter_mut().rev() {
                live = live.without(insn.effects.kills) | insn.effects.reads;
                insn.live = live;
            }
            if live != before {
                pending.extend(&predecessors[index]);
            }
        }
    }
}
