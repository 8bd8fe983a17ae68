//! From a running program to exact counts of its working set: sample, copy, run a burst, follow the exits, repeat.

use std::collections::VecDeque;
use std::time::Duration;

use reopt_policy::Haste;
use reopt_process::Sample;
use rustc_hash::FxHashMap;

use crate::counting::burst::{Burst, Bursts};
use crate::counting::hot_code::{self, HotCode};
use crate::counting::loops::{self, Judged, Loops};
use crate::counting::profiler::{Counts, GateBudget, Profiler, Requests, Snapshot};
use crate::counting::sampling::Sampling;
use crate::counting::watch::Watch;
use crate::error::Result;
use crate::patching::target::Target;
use crate::patching::{libraries, restore};

/// Exits from the copy per block run: below the first, counts are fair; twice below the second, the copy is complete.
const FAIR_EXIT_SHARE: f64 = 2e-3;
pub(crate) const COVERED_EXIT_SHARE: f64 = 3e-4;
pub(crate) const MAX_STEPS: usize = 24;
/// If this share of two bursts in a row goes to the originals of copied functions, there are too few gates,
const TOO_MUCH_OUTSIDE: f64 = 0.2;
/// and so there are if one function has this share, as that of a thread which does little.
const TOO_MUCH_IN_ONE: f64 = 0.05;
/// So few samples in one function can be chance, and so few in all say nothing.
const CHANCE_SAMPLES: f64 = 2.5;
const LEAST_REVIEWED: usize = 16;
/// If this share of two bursts in a row stays in optimized code, its taps do not serve, and it is switched off.
const UNTAPPED_SHARE: f64 = 0.75;
/// In a small program this much can be the one loop that matters, whose counts would then be far too low beside its callees'.
const SMALL_UNTAPPED_SHARE: f64 = 0.15;
/// Before this step, that can also be for want of copies.
const LEAKY_STEPS: usize = 6;
/// A function with this share of a burst outside the copy may have a frame that seldom returns.
const LONG_LIVED_SHARE: f64 = 0.02;
/// So little code is counted well enough by one round, in this many slices of half the length.
const FEW_FUNCTIONS: usize = 150;
pub(crate) const FEW_BLOCKS: usize = 1500;
const FEW_SLICES: usize = 4;
/// Threads are fetched if less than one part in this many of a burst is spent in the copy.
const FETCHING_PART: usize = 4;
const EXTRA_SLICES: usize = 8;
/// They end once three of them leave more than this of what was unseen.
const LEAST_PROGRESS: f64 = 0.9;
const KEPT_SAMPLES: usize = 20_000;

/// How much a round does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Effort {
    /// How often a copy that is no longer small may grow before it counts.
    pub steps: usize,
    pub slices: usize,
    /// A program that takes long to come round needs more of them: there can be `EXTRA_SLICES` more, while this share of
    /// its samples is in blocks that have not been seen to run. Code that threads keep leaving gains nothing.
    pub unseen: f64,
}

impl Effort {
    pub const THOROUGH: Self = Self { steps: MAX_STEPS, slices: 16, unseen: 0.03 };
    /// For the first round on a load, and for later ones.
    pub const FIRST: Self = Self { steps: 8, slices: 3, unseen: 0.04 };
    pub const LATER: Self = Self { steps: 4, slices: 10, ..Self::THOROUGH };
}

pub(crate) struct Counted {
    pub counts: Vec<Counts>,
    pub judged: Vec<Judged>,
    /// How long the target ran instrumented for these counts.
    pub time: Duration,
    pub is_small: bool,
    /// The program spends much time in code that has not been seen to run.
    pub is_partial: bool,
}

#[derive(Default)]
pub(crate) struct Survey {
    pub profiler: Profiler,
    /// How often the copy has grown in this round.
    pub steps: usize,
    /// The last burst was spent too much outside the copy.
    was_outside: bool,
    /// Threads still leave for code that is not copied yet, which more gates would not cure.
    is_leaky: bool,
    /// The copy was large and not complete when it last grew.
    is_growing: bool,
    /// Recent samples from between the bursts, which show all that the program does.
    between: VecDeque<u64>,
    /// Those from within bursts that have yet to show whether threads get into the copy.
    unreviewed: Vec<Sample>,
    /// Some have shown that in this round. Until then, a copy that no thread leaves may be one that none enters.
    is_reviewed: bool,
    /// The counters as they were last read, if growing has broken off. The target may have gone since.
    pub broken_off: Option<Snapshot>,
}

impl Survey {
    /// Optimized code gets taps at `taps`, which stay until the profiler is told to remove them.
    pub fn count(
        &mut self,
        target: &mut Target,
        watch: &mut Watch,
        bursts: &mut Bursts,
        (hot, taps): (&HotCode, &[u64]),
        effort: Effort,
    ) -> Result<Counted> {
        let earlier_rounds = self.profiler.snapshot(&target.process)?;
        let (before, open_before) = self.cover(target, watch, bursts, (hot, taps), effort.steps)?;
        let mut last = self.profiler.snapshot(&target.process)?;
        let so_far = self.profiler.counts(&last, &earlier_rounds, false);
        let is_small = so_far.iter().map(|function| function.counts.blocks.len()).sum::<usize>() <= FEW_BLOCKS;
        let is_complete = is_small && !self.is_growing;
        let Effort { slices, unseen, .. } =
            if is_complete { Effort { slices: FEW_SLICES, ..Effort::THOROUGH } } else { effort };
        watch.rest();
        let mut loops = Loops::instrument(target, &mut self.profiler, &so_far, &hot.trigger_sites)?;
        drop(so_far);
        for slice in 0..slices {
            loops.grant(&target.process, slice, slices)?;
            let burst =
                self.burst(target, watch, bursts, target.tuning.counting_burst / if is_complete { 2 } else { 1 })?;
            if !is_complete && slice + 1 < slices {
                let (requests, exits) = self.look_back(target, &burst, &mut last)?;
                if exits > COVERED_EXIT_SHARE {
                    watch.rest();
                    self.profiler.grow(target, &requests)?;
                    continue;
                }
            }
            if self.was_outside && slice + 1 < slices {
                self.profiler.patch_gates(target)?;
            }
        }
        drop(last);
        let is_partial = !self.count_the_unseen(target, watch, bursts, unseen)? && !is_small;
        libraries::refresh(target, |range| self.profiler.has_copies_in(range))?;
        // Early steps favour the functions that were copied first, so they only say what can run.
        let mut counts = self.profiler.counts(&self.profiler.snapshot(&target.process)?, &before, true);
        let judged = loops.judge(&target.process)?;
        loops::add_paths(&mut counts, &judged);
        Ok(Counted { counts, judged, time: bursts.open_time - open_before, is_small, is_partial })
    }

    /// What the copy lacked in a burst, and the share of the blocks since `last` that left it. Brings `last` up to date.
    fn look_back(&mut self, target: &mut Target, burst: &Burst, last: &mut Snapshot) -> Result<(Requests, f64)> {
        libraries::refresh(target, |range| self.profiler.has_copies_in(range))?;
        let (now, mut requests) = (self.profiler.snapshot(&target.process)?, self.request_samples(target, burst));
        let exits = self.profiler.request_exits(target, &now, last, &mut requests);
        *last = now;
        Ok((requests, exits))
    }

    /// Returns false if it has not got below that `share`, and more slices would help.
    fn count_the_unseen(
        &mut self,
        target: &mut Target,
        watch: &mut Watch,
        bursts: &mut Bursts,
        share: f64,
    ) -> Result<bool> {
        let mut shares: Vec<f64> = Vec::new();
        for slice in 0..EXTRA_SLICES {
            libraries::refresh(target, |range| self.profiler.has_copies_in(range))?;
            let now = self.profiler.snapshot(&target.process)?;
            let is_unseen = |at: &u64| {
                let function = target.modules.function_at(*at).ok().filter(|_| target.live_copy(*at).is_none());
                function.is_some_and(|it| {
                    !target.skipped.contains_key(&it.start) && !self.profiler.has_run(&now, it.start, *at)
                })
            };
            let unseen: Vec<u64> = self.between.iter().copied().filter(is_unseen).collect();
            if unseen.len() as f64 <= self.between.len() as f64 * share {
                return Ok(true);
            }
            shares.push(unseen.len() as f64 / self.between.len() as f64);
            // Samples can be where no door leads, which more counting does not cure.
            if let [.., before, _, _, now] = shares[..]
                && now > before * LEAST_PROGRESS
            {
                return Ok(true);
            }
            // What is missing may be what the chosen gates do not lead to.
            self.profiler.gate_budget.take_if(|budget| slice % 2 == 1 && !budget.raise());
            let mut requests = Requests { code: unseen.into_iter().map(|at| (at, 0)).collect(), ..Requests::default() };
            self.profiler.request_exits(target, &now, &now, &mut requests);
            watch.rest();
            self.profiler.grow(target, &requests)?;
            self.profiler.patch_gates(target)?;
            self.burst(target, watch, bursts, target.tuning.counting_burst)?;
        }
        Ok(false)
    }

    /// Grows the instrumented copy until threads stop leaving it, or for `steps`. Returns the counters from when they had
    /// nearly stopped, and how long the target had run instrumented by then.
    pub fn cover(
        &mut self,
        target: &mut Target,
        watch: &mut Watch,
        bursts: &mut Bursts,
        found: (&HotCode, &[u64]),
        steps: usize,
    ) -> Result<(Snapshot, Duration)> {
        let mut last = self.profiler.snapshot(&target.process)?;
        let covered = self.grow_from(target, watch, bursts, found, (steps, &mut last));
        self.broken_off = covered.is_err().then_some(last);
        covered
    }

    fn grow_from(
        &mut self,
        target: &mut Target,
        watch: &mut Watch,
        bursts: &mut Bursts,
        (hot, taps): (&HotCode, &[u64]),
        (steps, last): (usize, &mut Snapshot),
    ) -> Result<(Snapshot, Duration)> {
        self.between = hot.samples.iter().map(|sample| sample.ip).collect();
        (self.unreviewed, self.is_reviewed) = (Vec::new(), false);
        let mut requests = first_requests(target, hot);
        // Only samples can show that the gates are too few.
        let has_budget = !hot.samples.is_empty() && !self.profiler.atomic;
        self.profiler.gate_budget =
            has_budget.then(|| GateBudget::new(shares_outside(target, &hot.samples), last.clone()));
        let (mut quiet_since, mut baseline, mut quiet) = (last.clone(), (last.clone(), bursts.open_time), 0);
        let mut untapped = 0;
        // What a fork runs just once is few of its blocks, and much of its time.
        let covered = COVERED_EXIT_SHARE / if target.process.follows_forks() { 10.0 } else { 1.0 };
        for step in 1.. {
            watch.rest();
            bursts.beside(target, &mut self.profiler, |target, profiler| profiler.grow(target, &requests))?;
            if step == 1 {
                self.profiler.add_taps(target, taps)?;
            }
            let (functions, time) = (self.profiler.function_count(), target.tuning.growth_burst);
            (self.steps, self.is_growing) = (step, quiet < 2 && functions > FEW_FUNCTIONS);
            if quiet >= 2 || functions == 0 || step >= if self.is_growing { steps } else { MAX_STEPS } {
                break;
            }
            let burst = self.burst(target, watch, bursts, time * (1 + functions / 2000) as u32)?;
            let exits;
            (requests, exits) = self.look_back(target, &burst, last)?;
            let optimized = burst.inside.iter().filter(|sample| target.live_origin(sample.ip).is_some()).count();
            let most = if functions <= FEW_FUNCTIONS { SMALL_UNTAPPED_SHARE } else { UNTAPPED_SHARE };
            // A round that can wait takes long, and only refines code that gains. It is not worth that gain.
            let is_untapped =
                target.purse.haste == Haste::Urgent && optimized as f64 > burst.inside.len() as f64 * most;
            untapped = if is_untapped { untapped + 1 } else { 0 };
            if untapped == 2 {
                self.profiler.remove_taps(target)?;
                restore::withdraw(target)?;
                self.profiler.reopen(target)?;
                requests.gates.extend(first_requests(target, hot).gates);
            }
            self.is_leaky = exits > COVERED_EXIT_SHARE && step < LEAKY_STEPS;
            requests.gates.extend(self.profiler.rare_blocks(last, LONG_LIVED_SHARE));
            let wants_gates = untapped > 0 || (self.was_outside && self.profiler.gate_budget.is_some());
            quiet = if exits < covered && !wants_gates && self.is_reviewed { quiet + 1 } else { 0 };
            match quiet {
                0 => quiet_since = last.clone(),
                1 => {}
                _ => self.profiler.settle_gates(last, &quiet_since),
            }
            if exits > FAIR_EXIT_SHARE || wants_gates {
                baseline = (last.clone(), bursts.open_time);
            }
        }
        Ok(baseline)
    }

    pub fn burst(
        &mut self,
        target: &mut Target,
        watch: &mut Watch,
        bursts: &mut Bursts,
        time: Duration,
    ) -> Result<Burst> {
        let mut burst = bursts.run(target, watch, &self.profiler, time, false)?;
        self.unreviewed.extend(&burst.inside);
        // Where samples are taken in slices, a burst can have none.
        if self.unreviewed.len() >= LEAST_REVIEWED || !watch.sampler.as_ref().is_some_and(Sampling::needs_slices) {
            let samples = std::mem::take(&mut self.unreviewed);
            // Loops with no instruction to patch never come in by themselves.
            let inside = samples.iter().filter(|sample| self.profiler.is_instrumented(sample.ip)).count();
            if inside * FETCHING_PART <= samples.len() {
                burst.outside.extend(bursts.run(target, watch, &self.profiler, time / 2, true)?.outside);
            }
            self.review_gates(target, &samples);
            self.is_reviewed = true;
        }
        hot_code::to_originals(target, &mut burst.outside);
        self.between.extend(burst.outside.iter().map(|sample| sample.ip).filter(|&at| !target.cache.contains(at)));
        self.between.drain(..self.between.len().saturating_sub(KEPT_SAMPLES));
        Ok(burst)
    }

    /// Takes effect when the gates are next patched.
    fn review_gates(&mut self, target: &Target, samples: &[Sample]) {
        let outside = shares_outside(target, samples);
        let copied = outside.iter().filter(|&(&start, _)| self.profiler.has_copies_in(&(start..start + 1)));
        let mut shares = copied.map(|(_, &share)| share);
        let is_outside = shares.clone().sum::<f64>() > TOO_MUCH_OUTSIDE
            || shares.any(|share| share > TOO_MUCH_IN_ONE && share * samples.len() as f64 > CHANCE_SAMPLES);
        let Some(gate_budget) = &mut self.profiler.gate_budget else { return };
        (gate_budget.outside, gate_budget.is_settled) = (outside, gate_budget.is_settled && !is_outside);
        let is_lasting = std::mem::replace(&mut self.was_outside, is_outside) && is_outside;
        if is_lasting && !self.is_leaky && !gate_budget.raise() {
            self.profiler.gate_budget = None;
        }
    }

    /// Code that ran outside the copy should be in it. If it did so during the burst, it needs a way in too.
    pub fn request_samples(&self, target: &Target, burst: &Burst) -> Requests {
        let originals = |samples: &[Sample]| {
            let mut found: FxHashMap<u64, usize> = FxHashMap::default();
            for sample in samples.iter().filter(|sample| !target.cache.contains(sample.ip)) {
                *found.entry(sample.ip).or_default() += 1;
            }
            found
        };
        let escaped = originals(&burst.inside);
        let optimized = burst.inside.iter().filter_map(|sample| Some(target.live_origin(sample.ip)?.0));
        let code = originals(&burst.outside).into_keys().chain(escaped.keys().copied()).chain(optimized);
        let code = code.map(|at| (at, 0)).collect();
        Requests { code, entries: Vec::new(), gates: gates(target, &escaped) }
    }
}

pub(crate) fn first_requests(target: &Target, hot: &HotCode) -> Requests {
    let mut requests = Requests::default();
    hot.samples.iter().for_each(|sample| *requests.code.entry(sample.ip).or_default() += 1);
    requests.gates = gates(target, &requests.code);
    for &site in hot.trigger_sites.iter().chain(&hot.callers) {
        requests.gates.extend(target.modules.function_at(site).into_iter().flat_map(|function| [function.start, site]));
    }
    // Threads that are in optimized code meet no gate.
    for at in requests.gates.extract_if(.., |at| target.live_copy(*at).is_some()) {
        requests.code.entry(at).or_default();
    }
    requests
}

/// By function, the share of `samples` that is in its original.
fn shares_outside(target: &Target, samples: &[Sample]) -> FxHashMap<u64, f64> {
    let mut shares = FxHashMap::default();
    for function in samples.iter().filter_map(|sample| target.modules.function_at(sample.ip).ok()) {
        *shares.entry(function.start).or_default() += 1.0 / samples.len() as f64;
    }
    shares
}

/// The start of each sampled function, and its hottest addresses, which catch the frames that seldom return.
fn gates(target: &Target, samples: &FxHashMap<u64, usize>) -> Vec<u64> {
    let mut by_function: FxHashMap<u64, Vec<(usize, u64)>> = FxHashMap::default();
    for (&at, &count) in samples {
        if let Ok(function) = target.modules.function_at(at) {
            by_function.entry(function.start).or_default().push((count, at));
        }
    }
    let mut gates = Vec::new();
    for (start, mut addresses) in by_function {
        let total: usize = addresses.iter().map(|(count, _)| count).sum();
        addresses.sort_unstable_by(|a, b| b.cmp(a));
        gates.push(start);
        gates.extend(addresses.iter().take((total / 3).min(2)).map(|(_, at)| at));
    }
    gates
}
