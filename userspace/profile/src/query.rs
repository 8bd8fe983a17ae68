//! Questions about one instruction or function. `None` always means "not recorded".

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::profile::sum;
use crate::{
    CallCounts, Coverage, FunctionCounts, Kind, Location, Module, Profile, Site, Summary, SummaryBuilder, Tally,
};

/// How often something happened, out of how many chances.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probability {
    /// How often it happened.
    pub count: u64,
    /// How often it could have.
    pub total: u64,
}

impl Probability {
    /// The ratio, from 0 to 1, or `None` if there was never a chance.
    pub fn value(self) -> Option<f64> {
        (self.total > 0).then(|| self.count as f64 / self.total as f64)
    }
}

/// One destination of a switch. Table entries with the same target cannot be told apart, so they share a case.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Case {
    /// The table entries that lead here.
    pub indices: Vec<usize>,
    /// The first address of the case, or `None` for the default of a switch that checks no range.
    pub target: Option<u64>,
    /// Its share of the switch's executions.
    pub probability: Probability,
}

/// A call site's targets or receiver types.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Distribution {
    /// Those that were told apart, most frequent first.
    pub entries: Vec<(Location, Probability)>,
    /// The share of all the rest.
    pub others: Probability,
}

impl From<&Tally> for Distribution {
    fn from(tally: &Tally) -> Self {
        let total = tally.total();
        let mut entries: Vec<_> = tally.counts.iter().map(|(at, &count)| (*at, Probability { count, total })).collect();
        entries.sort_by_key(|(_, share)| Reverse(share.count));
        Distribution { entries, others: Probability { count: tally.others, total } }
    }
}

impl Profile {
    fn module_of(&self, at: Location) -> Option<&Module> {
        self.modules.get(at.module.0)
    }

    fn site(&self, at: Location) -> Option<&Site> {
        self.module_of(at)?.sites().get(&at.address)
    }

    /// Whether a zero recorded at `at` proves that nothing happened.
    fn is_complete(&self, at: Location) -> bool {
        let function = self.module_of(at).and_then(|module| module.function_at(at.address));
        function.is_none_or(|(_, function)| function.coverage == Coverage::Counted)
    }

    fn known(&self, at: Location, count: u64) -> Option<u64> {
        (count > 0 || self.is_complete(at)).then_some(count)
    }

    /// How often the instruction at `at` ran.
    pub fn execution_count(&self, at: Location) -> Option<u64> {
        let (_, block) = self.module_of(at)?.blocks().range(..=at.address).next_back()?;
        self.known(at, block.count).filter(|_| at.address < block.end)
    }

    /// How often the function that holds `at` was entered. Its own jumps to its first instruction are not entries.
    pub fn entry_count(&self, at: Location) -> Option<u64> {
        let module = self.module_of(at)?;
        let (start, function) = module.function_at(at.address)?;
        let entry = at.module.at(start);
        let branches = module.branches().range(start..function.end).map(|(_, branch)| branch);
        let branches = branches.filter(|branch| branch.target == start).map(|branch| branch.taken);
        let jumps = module.sites().range(start..function.end).filter(|(_, site)| !site.kind.is_call());
        let jumps = jumps.filter_map(|(_, site)| site.targets.as_ref()?.counts.get(&entry).copied());
        self.known(entry, self.execution_count(entry)?.saturating_sub(sum(branches.chain(jumps))))
    }

    /// How many timer samples found the instruction at `at` running.
    pub fn sample_count(&self, at: Location) -> Option<u64> {
        let all_sampled = self.kind != Kind::PartialSampled && !self.stacks.is_empty();
        self.running.get(&at).copied().or(all_sampled.then_some(0))
    }

    /// How often the conditional branch at `at` was taken.
    pub fn branch_probability(&self, at: Location) -> Option<Probability> {
        let branch = self.module_of(at)?.branches().get(&at.address)?;
        Some(Probability { count: branch.taken, total: self.known(at, sum([branch.taken, branch.not_taken]))? })
    }

    /// The cases of the switch whose indirect jump is at `at`, in table order. The last is always the default.
    ///
    /// The default includes the table entries that lead to it. Jumps whose target was not told apart count towards
    /// the total only.
    pub fn switch_probabilities(&self, at: Location) -> Option<Vec<Case>> {
        let site = self.site(at)?;
        let (switch, targets) = (site.switch.as_ref()?, site.targets.as_ref()?);
        let out_of_range = match switch.guard {
            Some((guard, default)) => {
                let guard = self.module_of(at)?.branches().get(&guard)?;
                if guard.target == default { guard.taken } else { guard.not_taken }
            }
            None => 0,
        };
        let total = self.known(at, sum([targets.total(), out_of_range]))?;
        let case = |target: Option<u64>, indices, extra| {
            let jumps = target.and_then(|target| targets.counts.get(&at.module.at(target)).copied());
            Case { indices, target, probability: Probability { count: sum([jumps.unwrap_or(0), extra]), total } }
        };
        let mut by_target: BTreeMap<u64, Vec<usize>> = BTreeMap::new();
        for (index, target) in switch.cases.iter().enumerate() {
            by_target.entry(*target).or_default().push(index);
        }
        let default = switch.guard.map(|(_, default)| default);
        let holes = default.and_then(|default| by_target.remove(&default)).unwrap_or_default();
        let mut cases: Vec<_> = by_target.into_iter().map(|(target, indices)| case(Some(target), indices, 0)).collect();
        cases.sort_by_key(|case| case.indices.first().copied());
        cases.push(case(default, holes, out_of_range));
        Some(cases)
    }

    /// Where the call or jump at `at` went.
    pub fn call_targets(&self, at: Location) -> Option<Distribution> {
        self.distribution(at, self.site(at)?.targets.as_ref()?)
    }

    /// The classes of the receivers of the virtual call at `at`, each as the address that its vtable pointer holds.
    pub fn type_profile(&self, at: Location) -> Option<Distribution> {
        self.distribution(at, self.site(at)?.receivers.as_ref()?)
    }

    fn distribution(&self, at: Location, tally: &Tally) -> Option<Distribution> {
        self.known(at, tally.total()).map(|_| tally.into())
    }

    /// Whether an exception has left through the call at `at`.
    pub fn has_thrown(&self, at: Location) -> Option<bool> {
        self.site(at)?.thrown.filter(|&thrown| thrown || self.is_complete(at))
    }

    /// The deoptimizations of the function that holds `at`, by reason. A reason that is absent never occurred.
    pub fn deoptimizations(&self, at: Location) -> Option<&BTreeMap<String, u64>> {
        self.module_of(at)?.function_at(at.address)?.1.deoptimizations.as_ref()
    }

    /// The counts by which a [`Summary`] judges the function that holds `at`.
    ///
    /// In a sampled profile each sampled instruction is a block, the entry count is the samples of the first one,
    /// and a call's own count is the samples taken while it was in progress.
    pub fn function_counts(&self, at: Location) -> Option<FunctionCounts> {
        let module = self.module_of(at)?;
        let (start, function) = module.function_at(at.address)?;
        if self.kind == Kind::Instrumented {
            let blocks = module.blocks().range(start..function.end).map(|(_, block)| block.count);
            let calls = module.sites().range(start..function.end).filter(|(_, site)| site.kind.is_call());
            let calls = calls.map(|(address, _)| self.call_counts(at.module.at(*address)));
            let entry = self.entry_count(at).or_else(|| blocks.clone().any(|count| count > 0).then_some(0));
            return Some(FunctionCounts::new(entry, blocks.collect(), calls.collect()));
        }
        let range = at.module.at(start)..at.module.at(function.end);
        let blocks: Vec<u64> = self.running.range(range.clone()).map(|(_, count)| *count).collect();
        let calls: Vec<_> = self.calling.range(range).map(|(_, count)| CallCounts::new(None, Some(*count))).collect();
        let seen = self.kind == Kind::Sampled || !blocks.is_empty() || !calls.is_empty();
        Some(FunctionCounts::new(seen.then(|| blocks.first().copied().unwrap_or(0)), blocks, calls))
    }

    /// The counts by which a [`Summary`] judges the call at `at`.
    ///
    /// Samples know a call by its last byte, so where the profile has no record of the instruction, pass that.
    pub fn call_counts(&self, at: Location) -> CallCounts {
        let site = self.site(at);
        let own = match self.kind {
            Kind::Instrumented => site.and_then(|site| site.targets.as_ref()).map(Tally::total),
            _ => self.calling.get(&site.map_or(at, |site| at.module.at(site.end.saturating_sub(1)))).copied(),
        };
        CallCounts::new(self.execution_count(at), own)
    }

    /// Summarizes the counts of all modules: blocks if the profile is instrumented, else samples by instruction.
    pub fn summary(&self) -> Summary {
        let mut builder = SummaryBuilder::new(self.kind);
        for (id, module) in self.modules() {
            for start in module.functions().keys() {
                if let Some(entry) = self.function_entry(id.at(*start)) {
                    builder.add_function(entry);
                }
            }
            for (start, block) in module.blocks().iter().filter(|_| self.kind == Kind::Instrumented) {
                match module.functions().contains_key(start) {
                    true => builder.add_count(block.count),
                    false => builder.add_internal_count(block.count),
                }
            }
        }
        if self.kind != Kind::Instrumented {
            self.running.values().for_each(|count| builder.add_count(*count));
        }
        builder.build()
    }

    /// The entry count of a function that the profile has something to say about.
    fn function_entry(&self, start: Location) -> Option<u64> {
        let counts = self.function_counts(start)?;
        counts.entry.filter(|_| !counts.blocks.is_empty())
    }
}
