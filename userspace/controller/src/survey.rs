//! From a running program to exact counts of its working set: sample, copy, run a burst, follow the exits, repeat.

use std::time::{Duration, Instant};

use reopt_process::Sample;
use rustc_hash::FxHashMap;

use crate::burst::{Burst, Bursts};
use crate::explain::decisions;
use crate::loops::{self, Loops};
use crate::profiler::{Counts, Profiler, Snapshot, Wishes};
use crate::subject::Subject;
use crate::watch::Watch;
use crate::{Error, Result};

/// The CPU time over which the first samples are taken.
const SAMPLING_TIME: Duration = Duration::from_millis(600);
/// A process that uses less than `IDLE_SHARE` of a CPU for this long is idle.
const IDLE_TIME: Duration = Duration::from_secs(3);
const IDLE_SHARE: f64 = 0.02;
const ROUND_TIME: Duration = Duration::from_millis(25);
/// Exits from the copy per block run: below the first, counts are fair; twice below the second, the copy is complete.
const FAIR_EXIT_SHARE: f64 = 2e-3;
const COVERED_EXIT_SHARE: f64 = 3e-4;
const MAX_ROUNDS: usize = 24;
/// The counts that choose the layout are taken in slices, for longer the more code there is.
const SLICE_TIME: Duration = Duration::from_millis(50);
const FUNCTIONS_PER_SLICE: usize = 150;

pub(crate) struct HotCode {
    pub samples: Vec<Sample>,
    pub trigger_sites: Vec<u64>,
}

/// Watches until the target has done enough work to judge by. Changes nothing in it but its trigger calls.
pub(crate) fn find_hot_code(
    subject: &mut Subject,
    watch: &mut Watch,
    bursts: &mut Bursts,
    idle_fails: bool,
) -> Result<HotCode> {
    watch.take_samples();
    loop {
        let (began, before, mut used) = (Instant::now(), subject.tracee.target.cpu_time()?, Duration::ZERO);
        while used < subject.tracee.pace.time(SAMPLING_TIME) && began.elapsed() < IDLE_TIME {
            watch.nap(subject, Duration::from_millis(50))?;
            used = subject.tracee.target.cpu_time()?.saturating_sub(before);
        }
        let parallelism = used.div_duration_f64(began.elapsed());
        let hot = HotCode { samples: watch.take_samples(), trigger_sites: watch.triggers.hot.clone() };
        if parallelism >= IDLE_SHARE && !(hot.samples.is_empty() && hot.trigger_sites.is_empty()) {
            watch.triggers.hot.clear();
            bursts.meet_threads(&hot.samples, parallelism);
            subject
                .refresh(|_| false)
                .or_else(|error| if matches!(error, Error::ModuleChanged) { Ok(()) } else { Err(error) })?;
            return Ok(hot);
        }
        if idle_fails && parallelism < IDLE_SHARE {
            return Err(Error::Idle(subject.tracee.target.pid()));
        }
    }
}

#[derive(Default)]
pub(crate) struct Survey {
    pub profiler: Profiler,
    pub rounds: usize,
}

impl Survey {
    pub fn count(
        &mut self,
        subject: &mut Subject,
        watch: &mut Watch,
        bursts: &mut Bursts,
        hot: &HotCode,
    ) -> Result<Vec<Counts>> {
        let earlier_rounds = self.profiler.snapshot(&subject.tracee.target)?;
        let before = self.cover(subject, watch, bursts, hot)?;
        let slices = (self.profiler.function_count() / FUNCTIONS_PER_SLICE).clamp(6, 9);
        let slices = subject.tracee.pace.repeats(slices);
        let so_far = self.profiler.counts(&self.profiler.snapshot(&subject.tracee.target)?, &earlier_rounds, false);
        let mut loops = Loops::instrument(subject, &mut self.profiler, &so_far, &hot.trigger_sites)?;
        drop(so_far);
        for slice in 0..slices {
            loops.grant(&subject.tracee.target, slice, slices)?;
            self.burst(subject, watch, bursts, SLICE_TIME)?;
        }
        subject.refresh(|range| self.profiler.has_copies_in(range))?;
        // Early rounds favour the functions that were copied first, so they only say what can run.
        let mut counts = self.profiler.counts(&self.profiler.snapshot(&subject.tracee.target)?, &before, true);
        let judged = loops.judge(&subject.tracee.target)?;
        loops::add_paths(&mut counts, &judged);
        decisions::save(subject, &judged)?;
        Ok(counts)
    }

    /// Grows the instrumented copy until threads stop leaving it. Returns the counters from when they had nearly stopped.
    pub fn cover(
        &mut self,
        subject: &mut Subject,
        watch: &mut Watch,
        bursts: &mut Bursts,
        hot: &HotCode,
    ) -> Result<Snapshot> {
        let mut wishes = Wishes::default();
        hot.samples.iter().for_each(|sample| *wishes.code.entry(sample.ip).or_default() += 1);
        wishes.gates = gates(subject, &wishes.code, 1);
        for &site in &hot.trigger_sites {
            wishes
                .gates
                .extend(subject.modules.function_at(site).into_iter().flat_map(|function| [function.start, site]));
        }
        let start = self.profiler.snapshot(&subject.tracee.target)?;
        let (mut before, mut baseline, mut quiet) = (start.clone(), start, 0);
        loop {
            self.profiler.grow(subject, &wishes)?;
            self.rounds += 1;
            if quiet >= 2
                || self.rounds >= subject.tracee.pace.repeats(MAX_ROUNDS)
                || self.profiler.function_count() == 0
            {
                return Ok(baseline);
            }
            let time = ROUND_TIME * (1 + self.profiler.function_count() / 2000) as u32;
            let burst = self.burst(subject, watch, bursts, time)?;
            subject.refresh(|range| self.profiler.has_copies_in(range))?;
            let now = self.profiler.snapshot(&subject.tracee.target)?;
            wishes = self.wish_for_samples(subject, &burst);
            let exits = self.profiler.wish_for_exits(subject, &now, &before, &mut wishes);
            quiet = if exits < COVERED_EXIT_SHARE { quiet + 1 } else { 0 };
            if exits > FAIR_EXIT_SHARE {
                baseline = now.clone();
            }
            before = now;
        }
    }

    pub fn burst(
        &self,
        subject: &mut Subject,
        watch: &mut Watch,
        bursts: &mut Bursts,
        time: Duration,
    ) -> Result<Burst> {
        let mut burst = bursts.run(subject, watch, &self.profiler, time, false)?;
        // Loops with no instruction to patch never come in by themselves.
        let inside = burst.inside.iter().filter(|sample| self.profiler.is_instrumented(sample.ip)).count();
        if inside * 2 <= burst.inside.len() {
            let again = bursts.run(subject, watch, &self.profiler, time / 2, true)?;
            burst.outside.extend(again.outside);
        }
        Ok(burst)
    }

    /// Code that ran outside the copy should be in it. If it did so during the burst, it needs a way in too.
    pub fn wish_for_samples(&self, subject: &Subject, burst: &Burst) -> Wishes {
        let originals = |samples: &[Sample]| {
            let mut found: FxHashMap<u64, usize> = FxHashMap::default();
            for sample in samples.iter().filter(|sample| !subject.cache.contains(sample.ip)) {
                *found.entry(sample.ip).or_default() += 1;
            }
            found
        };
        let escaped = originals(&burst.inside);
        let code = originals(&burst.outside).into_keys().chain(escaped.keys().copied()).map(|at| (at, 0)).collect();
        Wishes { code, entries: Vec::new(), gates: gates(subject, &escaped, 1) }
    }
}

/// The start of each sampled function, and its hottest addresses, which catch the frames that seldom return.
fn gates(subject: &Subject, samples: &FxHashMap<u64, usize>, minimum: usize) -> Vec<u64> {
    let mut by_function: FxHashMap<u64, Vec<(usize, u64)>> = FxHashMap::default();
    for (&at, &count) in samples {
        if let Ok(function) = subject.modules.function_at(at) {
            by_function.entry(function.start).or_default().push((count, at));
        }
    }
    let mut gates = Vec::new();
    for (start, mut addresses) in by_function {
        let total: usize = addresses.iter().map(|(count, _)| count).sum();
        addresses.sort_unstable_by(|a, b| b.cmp(a));
        gates.extend((total >= minimum).then_some(start));
        gates.extend(addresses.iter().take((total / 3).min(2)).map(|(_, at)| at));
    }
    gates
}
