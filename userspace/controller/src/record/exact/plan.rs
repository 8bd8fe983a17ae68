//! Decodes whole modules, and finds every place at which a thread can arrive in their original code.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use reopt_rewrite::idioms::References;
use reopt_rewrite::{Function, Refusal};

use crate::counting::profiler::{Profiler, Requests};
use crate::patching::modules::Module;
use crate::patching::target::Target;
use crate::record::shape::{Shape, Shapes};

/// A function and its `.cold` part reveal each other's entries; in practice that takes two rounds.
const MAX_ROUNDS: usize = 8;

#[derive(Default)]
pub(super) struct Plan {
    pub shapes: Shapes,
    pub refused: Vec<(Range<u64>, Refusal)>,
    /// For each function: its start, its landing pads, and where its calls that run in the original return.
    pub roots: BTreeMap<u64, Vec<u64>>,
    pub pads: BTreeSet<u64>,
    /// Calls that run in the original, and after which nothing may be patched.
    pub stranded: BTreeSet<u64>,
    /// The functions that something other than the copy may call.
    pub exposed: BTreeSet<u64>,
    /// The ways into each function that decoding from its start does not reveal.
    entries: BTreeMap<u64, Vec<u64>>,
    /// More places after which to let threads in.
    gates: Vec<u64>,
}

impl Plan {
    /// `modules` are start addresses.
    pub fn make(target: &mut Target, modules: &[u64]) -> Self {
        let mut plan = Self::default();
        let chosen = modules.iter().filter_map(|start| target.modules.at(*start));
        let ranges =
            chosen.flat_map(|m| m.image.function_starts().filter_map(|start| m.function_at(start.loaded(m.bias))));
        let ends: BTreeMap<u64, u64> = ranges.map(|range| (range.start, range.end)).collect();
        let (mut pending, mut refused): (BTreeSet<u64>, BTreeMap<u64, Refusal>) =
            (ends.keys().copied().collect(), BTreeMap::new());
        for _ in 0..MAX_ROUNDS {
            for start in std::mem::take(&mut pending) {
                let shape = match Shape::decode(target, start, plan.entries.entry(start).or_default()) {
                    Ok(shape) => shape,
                    Err(refusal) => {
                        plan.shapes.remove(&start);
                        refused.insert(start, refusal);
                        continue;
                    }
                };
                let function = &shape.function;
                let pads: Vec<u64> =
                    function.frame.handlers.iter().flat_map(|handlers| handlers.landing_pads()).collect();
                let jumps = function.blocks.iter().filter_map(|block| block.destination()).map(|to| to.address);
                let cases = shape.tables.values().flat_map(|table| table.cases.iter().copied());
                let cases = cases.filter(|case| !function.jump_targets.contains(case));
                for to in jumps.filter(|to| !function.contains(*to)).chain(cases).chain(pads.iter().copied()) {
                    let owner = ends.range(..=to).next_back().filter(|(owner, end)| **owner < to && to < **end);
                    if let Some((owner, _)) = owner.filter(|(owner, _)| !refused.contains_key(owner))
                        && !plan.entries.entry(*owner).or_default().contains(&to)
                    {
                        plan.entries.entry(*owner).or_default().push(to);
                        pending.insert(*owner);
                    }
                }
                plan.pads.extend(pads);
                plan.shapes.insert(start, shape);
            }
        }
        refused.retain(|_, refusal| *refusal != Refusal::LinkerStub);
        plan.refused = refused.into_iter().map(|(start, refusal)| (start..ends[&start], refusal)).collect();
        let mut arrivals = Vec::new();
        for module in modules.iter().filter_map(|start| target.modules.at(*start)) {
            plan.expose(module, &mut arrivals);
        }
        plan.find_roots(&arrivals);
        plan
    }

    pub fn function_at(&self, at: u64) -> Option<u64> {
        self.shapes.range(..=at).next_back().filter(|(_, shape)| shape.function.contains(at)).map(|(start, _)| *start)
    }

    /// Finds the functions whose address is in the module's data, symbols or code, or that uncopied code calls. The
    /// other places that such code jumps to go into `arrivals`.
    fn expose(&mut self, module: &Module, arrivals: &mut Vec<u64>) {
        let mut found = Vec::new();
        for segment in &module.image.segments {
            let start = segment.start.loaded(module.bias);
            let bytes = module.image.read(segment.start, segment.file_size).unwrap_or_default();
            let words = bytes.get(start.wrapping_neg() as usize % 8..).unwrap_or_default().as_chunks().0;
            let pointers = words.iter().map(|word| u64::from_le_bytes(*word).wrapping_add(module.bias));
            found.extend(pointers.filter(|at| self.shapes.contains_key(at)));
            let end = start + bytes.len() as u64;
            let bounds =
                self.shapes.range(start..end).flat_map(|(at, shape)| [*at, shape.function.frame.range.end.min(end)]);
            let bounds: Vec<u64> = [start].into_iter().chain(bounds).chain([end]).collect();
            for piece in bounds.windows(2).filter(|piece| segment.executable && piece[0] < piece[1]) {
                let references =
                    References::of(&bytes[(piece[0] - start) as usize..(piece[1] - start) as usize], piece[0]);
                found.extend(references.taken);
                let function = self.shapes.get(&piece[0]).map(|shape| &shape.function);
                let is_uncopied =
                    |at: u64| function.is_none_or(|f| f.original_calls.iter().any(|call| call.start == at));
                arrivals
                    .extend(references.transfers.into_iter().filter(|(_, from)| is_uncopied(*from)).map(|(to, _)| to));
            }
        }
        self.exposed.extend(found.iter().chain(&*arrivals).filter(|at| self.shapes.contains_key(at)));
    }

    fn find_roots(&mut self, arrivals: &[u64]) {
        let arrivals: BTreeSet<u64> = arrivals.iter().chain(&self.pads).copied().collect();
        for (start, shape) in &self.shapes {
            let function = &shape.function;
            let mut roots = vec![*start];
            roots.extend(
                arrivals.range(start + 1..function.frame.range.end).filter(|at| function.block_index(**at).is_some()),
            );
            for call in function.original_calls.iter().filter(|call| function.contains(call.end)) {
                if !returns_to_code(function, call.end) {
                    self.stranded.insert(call.start);
                } else if !roots.contains(&call.end) {
                    roots.push(call.end);
                }
            }
            // A call too short to patch may come before the first instruction that is long enough.
            let short_calls = function.blocks.iter().take_while(|block| block.is_call());
            let short_calls = short_calls.take_while(|block| function.insns(block).iter().all(|insn| insn.len < 5));
            self.gates.extend(short_calls.map(|block| block.end).filter(|at| returns_to_code(function, *at)));
            self.roots.insert(*start, roots);
        }
    }

    /// Lets in the frames that are already running, at their threads' `positions` and where `stack_words` return to.
    pub fn add_ways_back(&mut self, positions: impl Iterator<Item = u64>, stack_words: &[u64]) {
        let function = |at: u64| self.function_at(at).map(|start| &self.shapes[&start].function);
        let is_return_point = |at: &&u64| {
            function(**at)
                .is_some_and(|f| f.blocks.iter().any(|b| b.is_call() && b.end == **at) && returns_to_code(f, **at))
        };
        let running = positions.filter(|at| function(*at).is_some_and(|function| function.locate(*at).is_some()));
        let found: BTreeSet<u64> = stack_words.iter().filter(is_return_point).copied().chain(running).collect();
        self.gates.extend(found);
    }

    pub fn requests(&self) -> Requests {
        let entries = self.shapes.keys().flat_map(|start| [start].into_iter().chain(&self.entries[start]));
        let gates = self.roots.values().flatten().chain(&self.gates);
        Requests { entries: entries.copied().collect(), gates: gates.copied().collect(), ..Requests::default() }
    }

    /// Forgets the functions that could be decoded a moment ago, but were then not copied.
    pub fn drop_uncopied(&mut self, target: &Target, profiler: &Profiler) {
        let copied: BTreeSet<u64> = profiler.copied().map(|(start, _)| start).collect();
        for (start, shape) in self.shapes.extract_if(.., |start, _| !copied.contains(start)) {
            let refusal = target.skipped.get(&start).map_or(Refusal::Modified, |(refusal, _)| *refusal);
            self.refused.push((shape.function.frame.range.clone(), refusal));
        }
    }
}

/// Whether what follows a call at `at` is code, as it need not be if the call never returns. It is if decoding from
/// there, without a gap, arrives exactly at an address for which the compiler wrote an unwind row, or at the
/// function's end.
fn returns_to_code(function: &Function, at: u64) -> bool {
    let frame = &function.frame;
    let known = frame.rows.get(frame.row_index(at) + 1).map_or(frame.range.end, |(start, _)| *start);
    let mut next = at;
    while next < known {
        let block = function.block_index(next).map(|index| &function.blocks[index]);
        if block.is_some_and(|block| function.insns(block).iter().any(|insn| insn.end() == known)) {
            return true;
        }
        let call = || function.original_calls.iter().find(|call| call.start == next).map(|call| call.end);
        let padding =
            || function.blocks.iter().map(|block| block.start).find(|start| (next + 1..next + 16).contains(start));
        // Compilers align the block after a jump or a return.
        let Some(after) = block.map(|block| block.end).or_else(call).or_else(|| padding().filter(|_| next > at)) else {
            return false;
        };
        next = after;
    }
    next == known
}
