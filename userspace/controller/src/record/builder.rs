//! Enters what was counted at addresses in the process into a profile, which knows only addresses in files.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use reopt_profile::{Branch, Coverage, Kind, Location, ModuleId, Profile, Site, SiteKind, Switch, Tally};
use reopt_rewrite::instrument::{self, Observation};
use reopt_rewrite::{BlockCount, Exit, FunctionCounts};
use rustc_hash::FxHashMap;

use super::shape::Shapes;
use super::thrown::{self, Flow};
use crate::counting::profiler::{Counts, Observed};
use crate::patching::modules::{Module, Modules};
use crate::patching::origins::Origins;
use crate::patching::target::Target;

pub(super) fn path(module: &Module) -> &Path {
    reopt_process::without_deleted_mark(&module.path)
}

pub(super) struct ProfileBuilder {
    pub profile: Profile,
    /// Leave out the branches and calls of blocks that never ran, which are most of a large profile.
    pub omits_cold_sites: bool,
    /// The end, load bias and identity of each module that was loaded, by its start.
    places: BTreeMap<u64, (u64, u64, ModuleId)>,
    met: BTreeSet<usize>,
}

impl ProfileBuilder {
    pub fn new(kind: Kind) -> Self {
        Self { profile: Profile::new(kind), omits_cold_sites: false, places: BTreeMap::new(), met: BTreeSet::new() }
    }

    /// Adds the modules that are new. One that has gone keeps its addresses until another takes them.
    pub fn meet(&mut self, modules: &Modules) {
        for module in modules.iter().filter(|module| self.met.insert(module.id)) {
            let id = self.profile.add_file(&module.build_id(), path(module));
            if module.is_main {
                self.profile[id].set_main();
            }
            self.places.retain(|start, (end, ..)| *end <= module.extent.start || module.extent.end <= *start);
            self.places.insert(module.extent.start, (module.extent.end, module.bias, id));
        }
    }

    pub fn locate(&self, at: u64) -> Option<Location> {
        let (_, (end, bias, id)) = self.places.range(..=at).next_back()?;
        (at < *end).then(|| id.at(at.wrapping_sub(*bias)))
    }

    pub fn add_function(&mut self, range: Range<u64>, coverage: Coverage) {
        if let Some(start) = self.locate(range.start) {
            let function = reopt_profile::Function::new(start.address + (range.end - range.start), coverage);
            self.profile[start.module].add_function(start.address, function);
        }
    }

    /// Adds the functions that could not be copied, with the reasons.
    pub fn add_skipped(&mut self, target: &Target) {
        for (start, (refusal, _)) in &target.skipped {
            let function = target.modules.at(*start).and_then(|module| module.function_at(*start));
            let is_known = |at: Location| self.profile[at.module].function_at(at.address).is_some();
            if let Some(range) = function.filter(|_| !self.locate(*start).is_some_and(is_known)) {
                self.add_function(range, Coverage::Unknown(refusal.to_string()));
            }
        }
    }

    /// Adds the stacks of `sampled` that have a frame in a module that `is_chosen`.
    pub fn add_stacks(&mut self, sampled: &Profile, is_chosen: impl Fn(&reopt_profile::Module) -> bool) {
        self.profile.sample_period = sampled.sample_period;
        let mut ids = BTreeMap::new();
        for (theirs, module) in sampled.modules() {
            let ours = self.profile.add_file(module.build_id(), module.file());
            ids.insert(theirs, (ours, is_chosen(module)));
            for (start, function) in module.functions() {
                if self.profile[ours].function_at(*start).is_none() {
                    self.profile[ours].add_function(*start, function.clone());
                }
            }
        }
        for (frames, count) in sampled.stacks().filter(|(frames, _)| frames.iter().any(|at| ids[&at.module].1)) {
            self.profile
                .add_stack(&frames.iter().map(|at| ids[&at.module].0.at(at.address)).collect::<Vec<_>>(), count);
        }
    }

    /// Adds the counted functions. Only with `is_exact` does a call that seems not to have returned prove anything.
    pub fn add_counts(
        &mut self,
        shapes: &Shapes,
        counts: &[Counts],
        is_exact: bool,
        coverage: impl Fn(u64) -> Coverage,
    ) {
        let flows = counts.iter().filter_map(|found| Some(Flow::new(shapes.get(&found.start)?, &found.counts)));
        let flows: Vec<Flow> = flows.collect();
        let thrown = thrown::judge(&flows, is_exact);
        for flow in &flows {
            let function = &flow.shape.function;
            let Some(start) = self.locate(function.start()) else { continue };
            self.add_function(function.frame.range.clone(), coverage(function.start()));
            let file = |at: u64| at.wrapping_sub(function.start()).wrapping_add(start.address);
            for (block, count) in function.blocks.iter().zip(&flow.blocks) {
                let last = function.last(block).at;
                self.profile[start.module].add_block(file(block.start)..file(block.end), count.runs);
                if count.runs == 0 && self.omits_cold_sites {
                    continue;
                }
                if let Some(target) = block.jump_target().filter(|_| block.is_conditional()) {
                    let branch = Branch::new(file(target), file(block.end), count.taken, count.runs - count.taken);
                    self.profile[start.module].add_branch(file(last), branch);
                } else if let Some((kind, targets)) = self.targets(block.exit, last, count, flow.counts) {
                    let mut site = Site::new(kind, file(block.end));
                    site.targets = Some(targets);
                    site.thrown = thrown.get(&last).copied();
                    site.switch = flow.shape.tables.get(&last).map(|table| {
                        let guard = table.guard.map(|(branch, default)| (file(branch), file(default)));
                        Switch::new(table.cases.iter().map(|case| file(*case)).collect(), guard)
                    });
                    self.profile[start.module].add_site(file(last), site);
                }
            }
            for found in &flow.counts.loops {
                let mut counted = reopt_profile::Loop::new(found.iterations, found.exits);
                for path in &found.paths {
                    counted.add_path(path.blocks.iter().map(|at| file(*at)).collect(), path.value, path.count);
                }
                self.profile[start.module].add_loop(file(found.header), counted);
            }
            // Such a call has no counter, but it runs as often as the copy leaves for it.
            for call in function.original_calls.iter().filter(|call| flow.arrivals.contains_key(&call.start)) {
                self.profile[start.module].add_block(file(call.start)..file(call.end), flow.arrivals[&call.start]);
            }
        }
    }

    fn targets(&self, exit: Exit, at: u64, count: &BlockCount, counts: &FunctionCounts) -> Option<(SiteKind, Tally)> {
        let (kind, targets) = match exit {
            Exit::Call(to) => (SiteKind::Call, vec![(to.address, count.runs)]),
            Exit::Jump(to) => (SiteKind::Jump, vec![(to.address, count.runs)]),
            Exit::IndirectCall => (SiteKind::IndirectCall, counts.ranked_targets(at)),
            Exit::IndirectJump => (SiteKind::IndirectJump, counts.ranked_targets(at)),
            _ => return None,
        };
        Some((kind, self.tally(targets, count.runs)))
    }

    /// Addresses in no file, and what a full table lost, are the others.
    fn tally(&self, seen: impl IntoIterator<Item = (u64, u64)>, runs: u64) -> Tally {
        let mut tally = Tally::default();
        for (at, count) in seen {
            self.locate(at).into_iter().for_each(|location| tally.add(location, count));
        }
        tally.others = runs.saturating_sub(tally.total());
        tally
    }

    /// Adds receivers and calling contexts to the sites that `add_counts` has added.
    pub fn add_observations(&mut self, shapes: &Shapes, counts: &[Counts], observed: &Observed, origins: &Origins) {
        let blocks =
            shapes.values().flat_map(|shape| shape.function.blocks.iter().map(|block| (&shape.function, block)));
        let calls =
            blocks.filter(|(_, block)| block.is_call()).map(|(function, block)| (function.last(block).at, block));
        let calls: FxHashMap<u64, _> = calls.collect();
        let by_return: FxHashMap<u64, u64> = calls.iter().map(|(at, block)| (block.end, *at)).collect();
        let targets: FxHashMap<u64, &[(u64, u64)]> =
            counts.iter().flat_map(|found| &found.counts.targets).map(|(at, targets)| (*at, &targets[..])).collect();
        for (&(at, what), values) in observed {
            let Some(here) = self.locate(at) else { continue };
            let Some(known) = self.profile[here.module].sites().get(&here.address) else { continue };
            if what == Observation::Receiver {
                let mut site = Site::new(known.kind, known.end);
                site.thrown = known.thrown;
                let runs = self.profile.execution_count(here).unwrap_or(0);
                site.receivers = Some(self.tally(values.iter().map(|(vtable, count)| (*vtable, *count)), runs));
                self.profile[here.module].add_site(here.address, site);
                continue;
            }
            // Each target, with the number that the probe mixed in for it.
            let candidates: Vec<(u64, u64)> = match calls.get(&at).and_then(|block| block.destination()) {
                Some(to) => vec![(to.address, 0)],
                None => targets.get(&at).into_iter().copied().flatten().map(|(to, _)| (*to, *to)).collect(),
            };
            for (value, count) in values {
                let found = candidates.iter().find_map(|(target, mixed)| {
                    let returns_to = origins.return_address(instrument::caller(*value, *mixed));
                    self.locate(returns_to).and(self.locate(*target)).map(|target| (returns_to, target))
                });
                if let Some((returns_to, target)) = found {
                    let caller = self.locate(by_return.get(&returns_to).copied().unwrap_or(returns_to - 1));
                    self.profile.add_context(&caller.into_iter().chain([here]).collect::<Vec<_>>(), target, *count);
                }
            }
        }
    }
}
