//! Copies of whole functions, in their original order, with a count for every block and branch.

use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Environment;
use super::indirect::{Helpers, landing};
use super::observe::{Observation, Observer};
use super::probe::{Spare, check, count};
use super::sums::{self, Sum};
use crate::asm::{Asm, Label, To};
use crate::regs::Regs;
use crate::transfer::{Transfer, linked_exit};
use crate::{Block, EmitError, Exit, Fragment, Function};

/// Code without loops or calls burns fuel too, this much every this many blocks.
const STRAIGHT_FUEL: u8 = 16;
const STRAIGHT_BLOCKS: usize = 32;

/// What the emitter needs from the instrumented cache as a whole.
pub trait Linker {
    /// The address of a fresh counter, right after the last.
    fn counter(&mut self) -> u64;
    /// Whether some counts may be [`Sum`]s. Those miss a run that goes no further, such as a call that throws.
    fn allows_sums(&self) -> bool;
    fn starts_function(&self, at: u64) -> bool;
    /// A number below `MAX_SITES` for the indirect transfer at `at`, or zero if there are no more.
    fn site(&mut self, function: u64, at: u64) -> u32;
    /// The function's scope in the `TargetMap`.
    fn scope(&self, function: u64) -> u16;
    /// An earlier copy of the code at `original`.
    fn copy_of(&self, original: u64) -> Option<u64>;
    /// The address of a pointer to `original`, which can later be pointed at a copy.
    fn slot(&mut self, original: u64) -> u64;
    /// A second table of `pairs`, if callers and receivers are to be counted.
    fn observations(&self) -> Option<u64> {
        None
    }
    /// A number below `MAX_SITES` for an observation of the transfer at `at`, or zero if there are no more.
    fn observe(&mut self, _at: u64, _what: Observation) -> u32 {
        0
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CountedBlock {
    pub range: Range<u64>,
    /// A thread that enters the block at or after this address is not counted.
    pub counted_before: u64,
    /// The address of its first probe, which comes just before the copy of that instruction.
    pub probes: u64,
    /// Its count is a [`Sum`], so `probes` may be that copy itself.
    pub is_summed: bool,
    /// The addresses of the counters: of the block, and of not taking its conditional branch.
    pub runs: u64,
    pub not_taken: Option<u64>,
    /// Where its last instruction calls or jumps, if that is outside the function.
    pub outgoing: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CountedFunction {
    pub start: u64,
    /// One for each of the function's blocks.
    pub blocks: Vec<CountedBlock>,
}

pub struct Instrumented {
    pub fragment: Fragment,
    pub functions: Vec<CountedFunction>,
    /// Original addresses with their landings, for the `TargetMap`.
    pub landings: Vec<(u64, u64)>,
    /// Original addresses with the code that counts from there on.
    pub block_starts: Vec<(u64, u64)>,
    pub sums: Vec<Sum>,
}

pub fn emit(
    room: Range<u64>,
    environment: &Environment,
    functions: &[Function],
    linker: &mut dyn Linker,
) -> Result<Instrumented, EmitError> {
    let mut asm = Asm::new(room);
    let helpers = Helpers::emit(&mut asm, environment)?;
    let observer =
        linker.observations().map(|table| Observer::emit(&mut asm, table, environment.atomic)).transpose()?;
    let blocks = functions.iter().flat_map(|function| &function.blocks);
    let labels = blocks.map(|block| (block.start, asm.label())).collect();
    let (landings, probes, sums, first_counter) = Default::default();
    let mut emitter =
        Emitter { asm, environment, helpers, observer, labels, linker, landings, probes, sums, first_counter };
    let mut counted: Vec<_> = functions.iter().map(|function| emitter.function(function)).collect::<Result<_, _>>()?;
    let (fragment, addresses) = emitter.asm.finish()?;
    for (block, label) in counted.iter_mut().flat_map(|function| &mut function.blocks).zip(emitter.probes) {
        block.probes = addresses.address(label);
    }
    let landings = emitter.landings.into_iter().map(|(at, label)| (at, addresses.address(label))).collect();
    let targets = functions.iter().flat_map(|function| &function.blocks).filter(|block| block.is_target);
    let block_starts = targets.map(|block| (block.start, addresses.address(emitter.labels[&block.start]))).collect();
    Ok(Instrumented { fragment, functions: counted, landings, block_starts, sums: emitter.sums })
}

struct Emitter<'a> {
    asm: Asm,
    environment: &'a Environment,
    helpers: Helpers,
    observer: Option<Observer>,
    labels: FxHashMap<u64, Label>,
    linker: &'a mut dyn Linker,
    landings: Vec<(u64, Label)>,
    /// One for each block.
    probes: Vec<Label>,
    sums: Vec<Sum>,
    first_counter: Option<u64>,
}

impl Emitter<'_> {
    fn link(&mut self, function: &Function, original: u64) -> To {
        match self.labels.get(&original) {
            Some(label) => To::Label(*label),
            // An instruction that has to run in the original.
            None if function.contains(original) => To::Address(original),
            None => self.linker.copy_of(original).map_or_else(|| To::Slot(self.linker.slot(original)), To::Address),
        }
    }

    fn function(&mut self, function: &Function) -> Result<CountedFunction, EmitError> {
        self.asm.enter(&function.frame);
        for &target in function.jump_targets.iter().chain([&function.start()]) {
            if let Some(&block) = self.labels.get(&target) {
                self.landings.push((target, landing(&mut self.asm, target)));
                if target != function.start() || function.jump_targets.first() == Some(&target) {
                    self.asm.stands(target);
                    self.asm.jump(None, To::Label(block));
                }
            }
        }
        let counters: Vec<u64> = function.blocks.iter().map(|_| self.linker.counter()).collect();
        self.first_counter = self.first_counter.or(counters.first().copied());
        let successors = match self.linker.allows_sums() {
            true => sums::successors(function, |at| self.linker.starts_function(at)),
            false => Vec::new(),
        };
        let (mut blocks, mut fuel_due) = (Vec::with_capacity(counters.len()), 1);
        for (index, block) in function.blocks.iter().enumerate() {
            if index % STRAIGHT_BLOCKS == STRAIGHT_BLOCKS - 1 {
                fuel_due = STRAIGHT_FUEL;
            }
            self.asm.bind(self.labels[&block.start]);
            let successor = successors.get(index).copied().flatten();
            let counted_before =
                self.body(function, block, successor.is_none().then_some(counters[index]), &mut fuel_due);
            if let Some(observer) = self.observer {
                observer.probes(&mut self.asm, function, block, self.linker)?;
            }
            self.exit(function, block)?;
            self.asm.entries = true;
            let next = function.blocks.get(index + 1).filter(|next| next.start == block.end);
            let not_taken = block.is_conditional().then(|| match next {
                Some(next) if !next.is_target => counters[index + 1],
                _ => self.count_edge(function, block.end),
            });
            if let Some((successor, first)) = successor.zip(self.first_counter) {
                let number = |counter: u64| ((counter - first) / 8) as u32;
                let parts = [number(counters[successor]), not_taken.map_or(Sum::NO_PART, number)];
                self.sums.push(Sum { total: number(counters[index]), parts });
            }
            if block.continues() && next.is_none() {
                let onward = self.link(function, block.end);
                self.asm.stands(block.end);
                self.asm.jump(None, onward);
            }
            let outgoing = block.destination().map(|to| to.address).filter(|&to| !function.contains(to));
            blocks.push(CountedBlock {
                range: block.start..block.end,
                counted_before,
                probes: 0,
                is_summed: successor.is_some(),
                runs: counters[index],
                not_taken,
                outgoing,
            });
        }
        Ok(CountedFunction { start: function.start(), blocks })
    }

    /// Copies all but the block's last transfer, with the probes where they cost least. Returns where that is.
    fn body(&mut self, function: &Function, block: &Block, counter: Option<u64>, fuel_due: &mut u8) -> u64 {
        let (insns, body) = (function.insns(block), function.body(block));
        let (index, spare) = match insns.iter().position(|insn| insn.flags_dead()) {
            Some(index) => (index, Spare::Flags),
            None if block.is_call() && !Transfer::of(function, block).may_read_word_below() => {
                (body.len(), Spare::ReturnSlot)
            }
            None => (0, Spare::Nothing),
        };
        let at = insns[index].at;
        self.asm.copy(function, &body[..index]);
        self.probes.push(self.asm.bound_label());
        // Every cycle has a transfer that goes backward or is indirect.
        let closes_cycle = block.jump_target().is_some_and(|target| target < block.end);
        // After a recall, no thread may get into a function.
        if closes_cycle || block.start == function.start() || (*fuel_due > 0 && spare == Spare::Flags) {
            check(&mut self.asm, self.environment, at, std::mem::take(fuel_due).max(1), spare == Spare::Flags);
        }
        counter.inspect(|&counter| count(&mut self.asm, self.environment, at, counter, spare));
        self.asm.copy(function, &body[index..]);
        at
    }

    fn exit(&mut self, function: &Function, block: &Block) -> Result<(), EmitError> {
        if matches!(block.exit, Exit::IndirectCall | Exit::IndirectJump) {
            let last = function.last(block);
            let (site, scope) = (self.linker.site(function.start(), last.at), self.linker.scope(function.start()));
            return self.helpers.transfer(&mut self.asm, function, block, site, scope);
        }
        let Some(to) = block.destination() else {
            self.asm.exit(function, block, To::Address);
            return Ok(());
        };
        let link = self.link(function, to.address);
        linked_exit(&mut self.asm, function, block, to, link)
    }

    fn count_edge(&mut self, function: &Function, to: u64) -> u64 {
        let counter = self.linker.counter();
        let spare = if function.live_at(to).meets(Regs::FLAGS) { Spare::Nothing } else { Spare::Flags };
        count(&mut self.asm, self.environment, to, counter, spare);
        counter
    }
}
