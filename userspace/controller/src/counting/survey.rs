//! From a running program to exact counts of its working set: sample, copy, run a burst, follow the exits, repeat.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use reopt_process::Sample;
use rustc_hash::FxHashMap;

use crate::counting::burst::{Burst, Bursts};
use crate::counting::callers::Callers;
use crate::counting::loops::{self, Judged, Loops};
use crate::counting::profiler::{Counts, GateBudget, Profiler, Requests, Snapshot};
use crate::counting::watch::Watch;
use crate::error::{Error, Result};
use crate::patching::libraries;
use crate::patching::target::Target;

/// A process that uses less than this share of a CPU is idle.
const IDLE_SHARE: f64 = 0.02;
/// Exits from the copy per block run: below the first, counts are fair; twice below the second, the copy is complete.
const FAIR_EXIT_SHARE: f64 = 2e-3;
pub(crate) const COVERED_EXIT_SHARE: f64 = 3e-4;
const MAX_STEPS: usize = 24;
/// If this share of two bursts in a row goes to the originals of copied functions, there are too few gates,
const TOO_MUCH_OUTSIDE: f64 = 0.2;
/// and so there are if one function has this share, as that of a thread which does little.
const TOO_MUCH_IN_ONE: f64 = 0.05;
/// Before this step, that can also be for want of copies.
const LEAKY_STEPS: usize = 6;
/// A function with this share of a burst outside the copy may have a frame that seldom returns.
const LONG_LIVED_SHARE: f64 = 0.02;
/// The counts that choose the layout are taken in slices, for longer the more code there is.
const FUNCTIONS_PER_SLICE: usize = 150;
/// So little code is counted well enough in fewer slices, where more would mean a wait for the overhead's window.
const FEW_BLOCKS: usize = 1500;
const FEWEST_SLICES: usize = 2;
/// A program that takes long to come round needs more of them: while this share of its samples is in blocks that have
/// not been seen to run, there can be so many more.
const UNSEEN_SHARE: f64 = 0.03;
const EXTRA_SLICES: usize = 8;
const KEPT_SAMPLES: usize = 20_000;

#[derive(Default)]
pub(crate) struct HotCode {
    pub samples: Vec<Sample>,
    pub trigger_sites: Vec<u64>,
    /// Blocks whose calls lead to the samples.
    callers: Vec<u64>,
}

/// Watches until the target has done enough work to judge by. Changes nothing in it but its trigger calls.
pub(crate) fn find_hot_code(
    target: &mut Target,
    watch: &mut Watch,
    bursts: &mut Bursts,
    idle_fails: bool,
) -> Result<HotCode> {
    watch.take_samples();
    let mut callers = watch.sampler.is_some().then(|| Callers::start(target));
    loop {
        let (began, before, mut used) = (Instant::now(), target.process.cpu_time()?, Duration::ZERO);
        while used < target.tuning.sampling_time && began.elapsed() < target.tuning.idle_time {
            watch.nap(target, target.tuning.sampling_poll)?;
            callers.iter_mut().for_each(Callers::drain);
            used = target.process.cpu_time()?.saturating_sub(before);
        }
        let parallelism = used.div_duration_f64(began.elapsed());
        let samples = watch.take_samples();
        if parallelism >= IDLE_SHARE && !(samples.is_empty() && watch.triggers.hot.is_empty()) {
            let trigger_sites = std::mem::take(&mut watch.triggers.hot);
            bursts.meet_threads(target.now(), &samples, parallelism);
            watch.limit_sampling(bursts.resting_rate());
            libraries::catch_up(target)?;
            let callers = callers.map(|callers| callers.finish(target)).unwrap_or_default();
            return Ok(HotCode { samples, trigger_sites, callers });
        }
        if idle_fails && parallelism < IDLE_SHARE {
            return Err(Error::Idle(target.process.pid()));
        }
    }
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
    /// Recent samples from between the bursts, which show all that the program does.
    between: VecDeque<u64>,
}

impl Survey {
    pub fn count(
        &mut self,
        target: &mut Target,
        watch: &mut Watch,
        bursts: &mut Bursts,
        hot: &HotCode,
    ) -> Result<(Vec<Counts>, Vec<Judged>)> {
        let earlier_rounds = self.profiler.snapshot(&target.process)?;
        let before = self.cover(target, watch, bursts, hot)?;
        let mut slices = (self.profiler.function_count() / FUNCTIONS_PER_SLICE).clamp(6, 9);

        let so_far = self.profiler.counts(&self.profiler.snapshot(&target.process)?, &earlier_rounds, false);
        let mut loops = Loops::instrument(target, &mut self.profiler, &so_far, &hot.trigger_sites)?;
        if so_far.iter().map(|function| function.counts.blocks.len()).sum::<usize>() <= FEW_BLOCKS {
            let slice = target.tuning.counting_burst;
            let time = bursts.affordable(target, slice * (slices as u32 + 1)).unwrap_or_default();
            // The last is left for the stops and samples that come with the others.
            slices = (time.div_duration_f64(slice) as usize).saturating_sub(1).clamp(FEWEST_SLICES, slices);
        }
        drop(so_far);
        for slice in 0..slices {
            loops.grant(&target.process, slice, slices)?;
            self.burst(target, watch, bursts, target.tuning.counting_burst)?;
            self.profiler.patch_gates(target)?;
        }
        self.count_the_unseen(target, watch, bursts)?;
        libraries::refresh(target, |range| self.profiler.has_copies_in(range))?;
        // Early steps favour the functions that were copied first, so they only say what can run.
        let mut counts = self.profiler.counts(&self.profiler.snapshot(&target.process)?, &before, true);
        let judged = loops.judge(&target.process)?;
        loops::add_paths(&mut counts, &judged);
        Ok((counts, judged))
    }

    fn count_the_unseen(&mut self, target: &mut Target, watch: &mut Watch, bursts: &mut Bursts) -> Result<()> {
        for _ in 0..EXTRA_SLICES {
            libraries::refresh(target, |range| self.profiler.has_copies_in(range))?;
            let now = self.profiler.snapshot(&target.process)?;
            let is_unseen = |at: &u64| {
                let function = target.modules.function_at(*at).map(|function| function.start);
                function
                    .is_ok_and(|start| !target.skipped.contains_key(&start) && !self.profiler.has_run(&now, start, *at))
            };
            let unseen: Vec<u64> = self.between.iter().copied().filter(is_unseen).collect();
            if unseen.len() as f64 <= self.between.len() as f64 * UNSEEN_SHARE {
                break;
            }
            // What is missing may be what the chosen gates do not lead to.
            self.profiler.gate_budget = None;
            let mut requests = Requests { code: unseen.into_iter().map(|at| (at, 0)).collect(), ..Requests::default() };
            self.profiler.request_exits(target, &now, &now, &mut requests);
            self.profiler.grow(target, &requests)?;
            self.burst(target, watch, bursts, target.tuning.counting_burst)?;
        }
        Ok(())
    }

    /// Grows the instrumented copy until threads stop leaving it. Returns the counters from when they had nearly stopped.
    pub fn cover(
        &mut self,
        target: &mut Target,
        watch: &mut Watch,
        bursts: &mut Bursts,
        hot: &HotCode,
    ) -> Result<Snapshot> {
        self.between = hot.samples.iter().map(|sample| sample.ip).collect();
        let mut requests = Requests::default();
        hot.samples.iter().for_each(|sample| *requests.code.entry(sample.ip).or_default() += 1);
        requests.gates = gates(target, &requests.code);
        for &site in hot.trigger_sites.iter().chain(&hot.callers) {
            requests
                .gates
                .extend(target.modules.function_at(site).into_iter().flat_map(|function| [function.start, site]));
        }
        let start = self.profiler.snapshot(&target.process)?;
        // Only samples can show that the gates are too few.
        let has_budget = !hot.samples.is_empty() && !self.profiler.atomic;
        self.profiler.gate_budget =
            has_budget.then(|| GateBudget::new(shares_outside(target, &hot.samples), start.clone()));
        let (mut before, mut quiet_since, mut baseline, mut quiet) = (start.clone(), start.clone(), start, 0);
        loop {
            bursts.beside(target, &mut self.profiler, |target, profiler| profiler.grow(target, &requests))?;
            self.steps += 1;
            if quiet >= 2 || self.steps >= MAX_STEPS || self.profiler.function_count() == 0 {
                return Ok(baseline);
            }
            let time = target.tuning.growth_burst * (1 + self.profiler.function_count() / 2000) as u32;
            let burst = self.burst(target, watch, bursts, time)?;
            libraries::refresh(target, |range| self.profiler.has_copies_in(range))?;
            let now = self.profiler.snapshot(&target.process)?;
            requests = self.request_samples(target, &burst);
            let exits = self.profiler.request_exits(target, &now, &before, &mut requests);
            self.is_leaky = exits > COVERED_EXIT_SHARE && self.steps < LEAKY_STEPS;
            requests.gates.extend(self.profiler.rare_blocks(&now, LONG_LIVED_SHARE));
            let wants_gates = self.was_outside && self.profiler.gate_budget.is_some();
            quiet = if exits < COVERED_EXIT_SHARE && !wants_gates { quiet + 1 } else { 0 };
            match quiet {
                0 => quiet_since = now.clone(),
                1 => {}
                _ => self.profiler.settle_gates(&now, &quiet_since),
            }
            if exits > FAIR_EXIT_SHARE || wants_gates {
                baseline = now.clone();
            }
            before = now;
        }
    }

    pub fn burst(
        &mut self,
        target: &mut Target,
        watch: &mut Watch,
        bursts: &mut Bursts,
        time: Duration,
    ) -> Result<Burst> {
        let mut burst = bursts.run(target, watch, &self.profiler, time, false)?;
        // Loops with no instruction to patch never come in by themselves.
        let inside = burst.inside.iter().filter(|sample| self.profiler.is_instrumented(sample.ip)).count();
        if inside * 2 <= burst.inside.len() {
            let again = bursts.run(target, watch, &self.profiler, time / 2, true)?;
            burst.outside.extend(again.outside);
        }
        self.review_gates(target, &burst);
        self.between.extend(burst.outside.iter().map(|sample| sample.ip).filter(|&at| !target.cache.contains(at)));
        self.between.drain(..self.between.len().saturating_sub(KEPT_SAMPLES));
        Ok(burst)
    }

    /// Takes effect when the gates are next patched.
    fn review_gates(&mut self, target: &Target, burst: &Burst) {
        let outside = shares_outside(target, &burst.inside);
        let copied = outside.iter().filter(|&(&start, _)| self.profiler.has_copies_in(&(start..start + 1)));
        let mut shares = copied.map(|(_, &share)| share);
        let is_outside = shares.clone().sum::<f64>() > TOO_MUCH_OUTSIDE || shares.any(|share| share > TOO_MUCH_IN_ONE);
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
        let code = originals(&burst.outside).into_keys().chain(escaped.keys().copied()).map(|at| (at, 0)).collect();
        Requests { code, entries: Vec::new(), gates: gates(target, &escaped) }
    }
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
