//! Accounting for what a thread runs in the original before it meets a gate, so that counts can be exact.
//!
//! From a place where threads arrive in the original, each path ends at a gate, or *leaks*: it leaves the function
//! first. Where the paths form a tree, a gate's count belongs to every block on the one path to it. A leak's count is
//! what remains of the arrivals, which a uprobe counts. Where paths merge, only what is certain is credited.

use std::collections::VecDeque;

use reopt_rewrite::sites::{Door, Site};
use reopt_rewrite::{Exit, Function};
use rustc_hash::{FxHashMap, FxHashSet};

use super::gates::bypassed;
use super::snapshot::Snapshot;
use super::state::Profiler;

/// The paths from one place of arrival.
#[derive(Default)]
pub(crate) struct Approach {
    pub root: u64,
    /// The counters of the gates that it reaches.
    gates: Vec<u64>,
    /// The counters of the gates that more than one path reaches.
    shared_gates: Vec<u64>,
    /// The counters on the path to each leak.
    leaks: Vec<Vec<u64>>,
    /// Whether its paths meet those of another approach, so that gates do not tell which was taken.
    meets_another: bool,
    /// Where it jumps and calls in the original.
    pub onward: Vec<u64>,
}

impl Approach {
    pub fn has_leaks(&self) -> bool {
        !self.leaks.is_empty()
    }

    /// Whether threads have passed whose path is not known.
    pub fn was_ambiguous(&self, snapshot: &Snapshot) -> bool {
        self.shared_gates.iter().any(|gate| snapshot.get(*gate) > 0)
    }

    /// Credits the threads that arrived but met no gate. Returns whether their path is known.
    pub fn credit_leaks(&self, snapshot: &mut Snapshot, arrivals: u64) -> bool {
        let leaked = self.gates.iter().fold(arrivals, |left, gate| left.saturating_sub(snapshot.get(*gate)));
        let is_on_all = |counter: &&u64| self.leaks.iter().all(|leak| leak.contains(counter));
        for counter in self.leaks.first().into_iter().flatten().filter(is_on_all) {
            snapshot.word(*counter).into_iter().for_each(|word| *word = word.saturating_add(leaked));
        }
        arrivals == 0 || (!self.meets_another && (leaked == 0 || self.leaks.len() == 1))
    }
}

impl Profiler {
    /// Follows `function` from each of `roots`, and gives the gates there their credits anew.
    pub fn approaches(&mut self, function: &Function, roots: &[u64]) -> Vec<Approach> {
        let Some(copy) = self.functions.get(&function.start()).and_then(|tracked| tracked.copies.last()) else {
            return Vec::new();
        };
        let mut approaches: Vec<Approach> = Vec::new();
        // Which approach reached each block first, and the blocks that were reached again.
        let (mut owners, mut merges) = (FxHashMap::<usize, usize>::default(), FxHashSet::default());
        let (mut gated, mut leaking) = (Vec::new(), Vec::new());
        for &root in roots {
            let number = approaches.len();
            approaches.push(Approach { root, ..Approach::default() });
            let mut pending: VecDeque<Vec<usize>> =
                function.block_index(root).map(|index| vec![index]).into_iter().collect();
            if pending.is_empty() {
                approaches[number].leaks.push(Vec::new());
            }
            while let Some(path) = pending.pop_front() {
                let index = path[path.len() - 1];
                let block = &function.blocks[index];
                if let Some(&owner) = owners.get(&index) {
                    merges.insert(index);
                    approaches[number].meets_another |= owner != number;
                    approaches[owner].meets_another |= owner != number;
                    continue;
                }
                owners.insert(index, number);
                let gate = function.insns(block).iter().find(|insn| self.gate_credits.contains_key(&insn.at));
                gated.extend(gate.map(|insn| (number, Site { insn: *insn, path: path.clone() })));
                if gate.is_some_and(|insn| insn.door != Some(Door::Branch)) {
                    continue;
                }
                let taken = block.jump_target().filter(|_| gate.is_none());
                let next = block.continues().then_some(block.end).into_iter().chain(taken);
                let next: Vec<Option<usize>> = next.map(|at| function.block_index(at)).collect();
                // A call may never come back.
                if block.is_call() || matches!(block.exit, Exit::Return | Exit::IndirectJump) || next.contains(&None) {
                    leaking.push((number, Site { insn: *function.last(block), path: path.clone() }));
                    approaches[number].onward.extend(block.destination().map(|to| to.address));
                }
                pending.extend(next.into_iter().flatten().map(|next| [&path[..], &[next]].concat()));
            }
        }
        // Of a path with a merge on it: what follows the last merge, and the first block if nothing else leads here.
        let certain = |site: &Site, approach: &Approach| {
            let Some(last) = site.path.iter().rposition(|index| merges.contains(index)) else {
                return (bypassed(function, copy, site), true);
            };
            let mut counters = bypassed(function, copy, &Site { insn: site.insn, path: site.path[last..].to_vec() });
            let first = copy.blocks.iter().find(|block| block.range.start == approach.root);
            counters.extend(first.filter(|_| last > 0 && !approach.meets_another).map(|block| block.runs));
            (counters, false)
        };
        for (number, site) in gated {
            let (counters, is_only_path) = certain(&site, &approaches[number]);
            let (gate, credits) = &mut self.credits[self.gate_credits[&site.insn.at]];
            *credits = counters;
            approaches[number].gates.push(*gate);
            approaches[number].shared_gates.extend((!is_only_path).then_some(*gate));
        }
        for (number, site) in leaking {
            let (counters, is_only_path) = certain(&site, &approaches[number]);
            // Two ways to one leak are two leaks.
            approaches[number].leaks.extend(std::iter::repeat_n(counters, if is_only_path { 1 } else { 2 }));
        }
        approaches
    }

    /// The addresses of the control blocks.
    pub fn controls(&self) -> impl Iterator<Item = u64> {
        self.banks.values().map(|bank| bank.environment.control)
    }

    /// Whether indirect transfers to `at` stay in the copy.
    pub fn has_landing(&self, at: u64) -> bool {
        self.landed.contains(&at)
    }
}
