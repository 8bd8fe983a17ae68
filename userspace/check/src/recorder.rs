//! The proof's only access to the [`World`], which notes each answer that it may rely on.
//!
//! An answer of "no" only makes the proof stricter, so it is not noted.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::assumptions::{Assumptions, CodeHash, Constant};
use crate::input::{Source, World};

pub(crate) fn decode(bytes: &[u8], at: u64) -> Option<Instruction> {
    Some(Decoder::with_ip(64, bytes, at, DecoderOptions::NONE).decode()).filter(|decoded| !decoded.is_invalid())
}

pub(crate) struct Recorder<'a> {
    world: &'a mut dyn World,
    instructions: FxHashMap<u64, Option<Instruction>>,
    code: BTreeMap<u64, Vec<u8>>,
    constants: FxHashMap<(u64, usize), Option<u64>>,
    triggers: BTreeSet<u64>,
    scratch: Option<Range<u64>>,
    links: FxHashSet<(u64, u64)>,
    exits: FxHashSet<(u64, u64)>,
}

impl<'a> Recorder<'a> {
    pub fn new(world: &'a mut dyn World) -> Self {
        let (instructions, code, constants, triggers, scratch, links, exits) = Default::default();
        Self { world, instructions, code, constants, triggers, scratch, links, exits }
    }

    pub fn instruction(&mut self, at: u64) -> Option<Instruction> {
        *self.instructions.entry(at).or_insert_with(|| {
            let mut bytes = self.world.code(at)?;
            let instruction = decode(&bytes, at)?;
            bytes.truncate(instruction.len());
            self.code.insert(at, bytes);
            Some(instruction)
        })
    }

    pub fn constant(&mut self, at: u64, len: usize) -> Option<u64> {
        *self.constants.entry((at, len)).or_insert_with(|| self.world.constant(at, len))
    }

    pub fn pause(&mut self) {
        self.world.pause();
    }

    pub fn is_trigger(&mut self, at: u64) -> bool {
        let is_trigger = self.world.is_trigger(at);
        self.triggers.extend(is_trigger.then_some(at));
        is_trigger
    }

    pub fn is_scratch(&mut self, bytes: Range<u64>) -> bool {
        let is_scratch = self.world.is_scratch(bytes.start) && self.world.is_scratch(bytes.end.wrapping_sub(1));
        if is_scratch {
            let known = self.scratch.get_or_insert(bytes.clone());
            *known = known.start.min(bytes.start)..known.end.max(bytes.end);
        }
        is_scratch
    }

    pub fn link(&mut self, at: u64) -> Option<u64> {
        self.world.link(at).inspect(|&original| _ = self.links.insert((original, at)))
    }

    pub fn stands_for(&mut self, at: u64) -> Option<u64> {
        self.world.stands_for(at).inspect(|&original| _ = self.exits.insert((original, at)))
    }

    pub fn finish(self, sources: &[Source]) -> Assumptions {
        let mut runs: Vec<(u64, Vec<u8>)> = Vec::new();
        for (at, bytes) in self.code {
            match runs.last_mut() {
                Some((start, run)) if at - *start == run.len() as u64 => run.extend(bytes),
                _ => runs.push((at, bytes)),
            }
        }
        let functions = sources.iter().map(|source| CodeHash::of(source.frame.range.start, source.bytes));
        let constants = self.constants.into_iter();
        Assumptions {
            constants: sorted(constants.filter_map(|((at, len), value)| Some(Constant { at, len, value: value? }))),
            code: sorted(functions.chain(runs.iter().map(|(at, bytes)| CodeHash::of(*at, bytes)))),
            triggers: sorted(self.triggers),
            scratch: self.scratch.unwrap_or_default(),
            links: sorted(self.links),
            exits: sorted(self.exits),
        }
    }
}

fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<T> = items.into_iter().collect();
    items.sort_unstable();
    items.dedup();
    items
}
