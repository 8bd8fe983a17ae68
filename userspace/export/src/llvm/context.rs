//! Splits a flat profile by calling context.
//!
//! Blocks are counted once for all callers, so each context gets the share of a function's counts that it has of the
//! function's entries. The shares come from counted contexts where the profile has them, and otherwise from sampled
//! stacks. What no context accounts for stays with the function alone, so the contexts always add up to the flat counts.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use reopt_profile::Location;

use super::generate::Generator;
use super::{Context, Key, Names, Samples, TextProfile};
use crate::{add, sum};

/// How many of a sampled stack's calls make up a context.
const SAMPLED_DEPTH: usize = 8;

/// One call instruction: the function that holds it, then those inlined there.
type Call = Vec<(String, Key)>;

/// How often each function was reached through each chain of calls, outermost first.
type Shares = BTreeMap<String, BTreeMap<Vec<Call>, u64>>;

struct Splitter<'a> {
    generator: &'a Generator<'a>,
    calls: BTreeMap<Location, Call>,
    /// The counted targets of a call, by the call before it.
    targets: BTreeMap<(Call, Call), Names>,
    output: TextProfile,
}

/// The part of a count that lies between two points on a scale from 0 to `total`. Adjacent parts lose nothing.
#[derive(Clone, Copy)]
struct Slice {
    from: u64,
    to: u64,
    total: u64,
}

impl Slice {
    fn of(self, count: u64) -> u64 {
        let up_to = |point: u64| (u128::from(count) * u128::from(point) / u128::from(self.total.max(1))) as u64;
        up_to(self.to) - up_to(self.from)
    }

    fn next(self, weight: u64) -> Slice {
        Slice { from: self.to, to: self.to.saturating_add(weight).min(self.total), total: self.total }
    }
}

pub(super) fn split(generator: &Generator, flat: &TextProfile) -> Result<TextProfile> {
    let output = TextProfile { has_contexts: true, ..TextProfile::default() };
    let mut splitter = Splitter { generator, calls: BTreeMap::new(), targets: BTreeMap::new(), output };
    let (counted, sampled) = (splitter.counted_shares()?, splitter.sampled_shares()?);
    for (Context { function, .. }, samples) in &flat.records {
        let (shares, entries) = match counted.get(function) {
            Some(shares) => (Some(shares), samples.head),
            None => (sampled.get(function), 0),
        };
        let total = sum(shares.into_iter().flat_map(BTreeMap::values).copied()).max(entries).max(1);
        let mut slice = Slice { from: 0, to: 0, total };
        for (chain, weight) in shares.into_iter().flatten() {
            slice = slice.next(*weight);
            splitter.add(chain, Vec::new(), function, samples, slice);
        }
        splitter.add(&[], Vec::new(), function, samples, slice.next(total));
    }
    Ok(splitter.output)
}

impl Splitter<'_> {
    /// The innermost calls that are in this module and have a known place, outermost first.
    fn chain(&mut self, innermost_first: impl Iterator<Item = Location>) -> Result<Vec<Call>> {
        let mut chain = Vec::new();
        for at in innermost_first.take_while(|at| at.module == self.generator.id) {
            if !self.calls.contains_key(&at) {
                let steps = self.generator.call_steps(self.instruction_start(at))?;
                self.calls.insert(at, steps.into_iter().map(|step| (step.function, step.key)).collect());
            }
            match &self.calls[&at] {
                call if call.is_empty() => break,
                call => chain.push(call.clone()),
            }
        }
        chain.reverse();
        Ok(chain)
    }

    /// A sampled stack knows a call by its last byte, and a probe by its first.
    fn instruction_start(&self, at: Location) -> u64 {
        let start = self.generator.symbols.function_start(at).unwrap_or(at.address);
        let before = self.generator.binary.instructions(start..at.address.saturating_add(1));
        before.last().map_or(at.address, |instruction| instruction.ip())
    }

    fn counted_shares(&mut self) -> Result<Shares> {
        let mut shares = Shares::new();
        for (calls, target, count) in self.generator.symbols.profile.contexts() {
            let Some(callee) = calls.last().and_then(|site| self.generator.callee(*site, target)) else { continue };
            let chain = self.chain(calls.iter().rev().copied())?;
            if let [.., before, last] = &chain[..] {
                let targets = self.targets.entry((before.clone(), last.clone())).or_default();
                add(targets.entry(callee.clone()).or_default(), count);
            }
            if target.module == self.generator.id {
                add(shares.entry(callee).or_default().entry(chain).or_default(), count);
            }
        }
        Ok(shares)
    }

    fn sampled_shares(&mut self) -> Result<Shares> {
        let mut shares = Shares::new();
        for (frames, count) in self.generator.symbols.profile.stacks() {
            // A recursive function is counted once, at its innermost frame.
            let mut seen = BTreeSet::new();
            for (depth, at) in frames.iter().enumerate().filter(|(_, at)| at.module == self.generator.id) {
                if let Some(function) = self.generator.function(*at).filter(|name| seen.insert(name.clone())) {
                    let chain = self.chain(frames[depth + 1..].iter().copied().take(SAMPLED_DEPTH))?;
                    add(shares.entry(function).or_default().entry(chain).or_default(), count);
                }
            }
        }
        Ok(shares)
    }

    /// Adds a slice of `function`, which `chain` called or in whose callee it was inlined through `inlined`.
    fn add(&mut self, chain: &[Call], inlined: Call, function: &str, samples: &Samples, slice: Slice) {
        if slice.from == slice.to {
            return;
        }
        let step = |key: Key| inlined.iter().cloned().chain([(function.to_owned(), key)]).collect::<Call>();
        let mut own = Samples::default();
        own.add_own(samples, &|count| slice.of(count));
        own.total = slice.of(samples.own_total());
        for (key, line) in &mut own.lines {
            if let Some(targets) = chain.last().and_then(|before| self.targets.get(&(before.clone(), step(*key)))) {
                let calls = sum(line.targets.values().copied());
                let mut part = Slice { from: 0, to: 0, total: sum(targets.values().copied()) };
                line.targets.clear();
                for (name, count) in targets {
                    part = part.next(*count);
                    line.targets.insert(name.clone(), part.of(calls));
                }
            }
            line.targets.retain(|_, count| *count > 0);
        }
        let calls = chain.iter().flatten().chain(&inlined).cloned();
        let excess = calls.clone().count().saturating_sub(reopt_profile::Profile::MAX_DEPTH - 1);
        let context = Context { calls: calls.skip(excess).collect(), function: function.to_owned() };
        self.output.records.entry(context).or_default().add_own(&own, &|count| count);
        for ((key, name), callee) in samples.inlined.iter().filter(|(_, callee)| callee.total > 0) {
            self.add(chain, step(*key), name, callee, slice);
        }
    }
}
