//! Bursts of instrumented execution, spaced so that profiling stays within its share of the target's time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use reopt_policy::Budget;
use reopt_process::Sample;

use crate::counting::profiler::Profiler;
use crate::counting::watch::Watch;
use crate::error::Result;
use crate::patching::patcher::Layer;
use crate::patching::target::Target;

/// Threads that count at once fight over the counters' cache lines, so no more than this many do.
const MAX_THREADS: usize = 4;
const STACK_SLACK: u64 = 512 << 10;
/// The share of the program's time that closed gates are taken to cost.
const CLOSED_GATES_LOSS: f64 = 0.05;
const ALL_THREADS: Range<u64> = 0..u64::MAX;

pub(crate) struct Bursts {
    budget: Budget,
    never_rests: bool,
    /// The time of all stops that have been charged.
    stopped: Duration,
    /// Recent stack pointers by thread, if more threads run at once than may count.
    crowd: Vec<u64>,
    turn: usize,
    /// How long the target has run instrumented.
    pub open_time: Duration,
}

/// The samples of one burst.
#[derive(Default)]
pub(crate) struct Burst {
    /// From while it waited for its turn, and from threads that it did not admit.
    pub outside: Vec<Sample>,
    pub inside: Vec<Sample>,
}

impl Bursts {
    pub fn new(target: &Target, overhead: f64) -> Self {
        let (budget, (crowd, turn, open_time, stopped)) =
            (Budget::new(overhead, target.tuning.overhead_window), Default::default());
        Self { budget, never_rests: false, stopped, crowd, turn, open_time }
    }

    /// Counts even while the copy grows, which catches most of a phase that is soon over.
    pub fn unlimited(target: &Target) -> Self {
        Self { never_rests: true, ..Self::new(target, 2.0) }
    }

    /// The samples a second that can be afforded between bursts.
    pub fn resting_rate(&self) -> u64 {
        self.budget.resting_rate()
    }

    /// Takes in the samples that start a round. `parallelism` is the CPU time that the target uses per second.
    pub fn meet_threads(&mut self, now: Duration, samples: &[Sample], parallelism: f64) {
        self.budget.charge_samples(now, samples.len(), parallelism);
        // The stops of a trial have been paid for by its windows.
        self.stopped = Duration::MAX;
        self.crowd = crowd(samples, parallelism);
    }

    /// The stacks of the next few threads.
    fn admit(&mut self) -> Range<u64> {
        self.turn += 1;
        stacks_in_turn(&self.crowd, self.turn)
    }

    /// How much of `wanted` could run now, with no wait.
    pub fn affordable(&mut self, target: &Target, wanted: Duration) -> Option<Duration> {
        let stopped = target.remote.catcher.stops.total;
        self.budget.charge(target.now(), stopped.saturating_sub(std::mem::replace(&mut self.stopped, stopped)));
        self.budget.grant(target.now(), wanted)
    }

    /// Returns how long the burst may be.
    fn wait_for(&mut self, target: &mut Target, watch: &mut Watch, wanted: Duration) -> Result<Duration> {
        let (began, mut gates) = (Instant::now(), None);
        // Taking the gates out and putting them back costs two swaps of each module that has any.
        let swaps = 2 * target.modules_with(Layer::Gates) as u32;
        let stops = target.remote.catcher.stops;
        let price = (stops.total * swaps).div_f64(stops.count.max(1) as f64);
        let patience = target.tuning.gate_rest.max(price.div_f64(CLOSED_GATES_LOSS));
        loop {
            if let Some(granted) = self.affordable(target, wanted) {
                return gates.map_or(Ok(()), |gates| target.patch(Layer::Gates, gates, &[])).map(|()| granted);
            }
            if gates.is_none() && began.elapsed() > patience {
                gates = Some(target.patcher.layer(Layer::Gates));
                target.unpatch(&[Layer::Gates])?;
            }
            watch.nap(target, target.tuning.burst_poll * 10)?;
        }
    }

    /// Lets the target run instrumented until it has used `cpu_time`, however long that takes. With `fetch`, threads
    /// are moved into the copy instead of waiting for them to meet a gate.
    pub fn run(
        &mut self,
        target: &mut Target,
        watch: &mut Watch,
        profiler: &Profiler,
        cpu_time: Duration,
        fetch: bool,
    ) -> Result<Burst> {
        let (mut burst, mut spent) = (Burst::default(), Duration::ZERO);
        while spent < cpu_time {
            let goal = self.wait_for(target, watch, cpu_time - spent)?;
            burst.outside.append(&mut watch.take_samples());
            watch.limit_sampling(u64::MAX);
            let (stacks, began) = (self.admit(), Instant::now());

            profiler.open(target, &stacks)?;
            let fetched = if fetch { profiler.move_threads_in(target, &stacks) } else { Ok(()) };
            let used = fetched.and_then(|()| self.open_for(target, watch, profiler, &stacks, goal));
            profiler.close(target)?;
            watch.limit_sampling(self.resting_rate());
            // With several threads, time lost by each at once is lost once.
            let used = used?.min(began.elapsed());
            spent += used;
            self.open_time += used;
            let (inside, outside): (Vec<_>, Vec<_>) =
                watch.take_samples().into_iter().partition(|sample| stacks.contains(&sample.sp));
            let in_probes = inside.iter().filter(|sample| profiler.is_probe(sample.ip)).count();
            self.budget.charge_burst(target.now(), used, inside.len(), in_probes);
            burst.inside.extend(inside);
            burst.outside.extend(outside);
        }
        Ok(burst)
    }

    /// Runs `work`. If there is no limit, the target runs instrumented meanwhile.
    pub fn beside<T>(
        &mut self,
        target: &mut Target,
        profiler: &mut Profiler,
        work: impl FnOnce(&mut Target, &mut Profiler) -> Result<T>,
    ) -> Result<T> {
        if !self.never_rests {
            return work(target, profiler);
        }
        let (stacks, began) = (self.admit(), Instant::now());
        profiler.open(target, &stacks)?;
        let outcome = work(target, profiler);
        profiler.close(target)?;
        self.open_time += began.elapsed();
        outcome
    }

    fn open_for(
        &self,
        target: &mut Target,
        watch: &mut Watch,
        profiler: &Profiler,
        stacks: &Range<u64>,
        goal: Duration,
    ) -> Result<Duration> {
        let (began, before) = (Instant::now(), target.process.cpu_time()?);
        loop {
            profiler.open(target, stacks)?;
            // An idle target needs no close watching.
            let poll = target.tuning.burst_poll;
            watch.nap(target, (began.elapsed() / 50).clamp(poll, poll * 10))?;
            let used = target.process.cpu_time()?.saturating_sub(before);
            if used.min(began.elapsed()) >= goal {
                return Ok(used);
            }
        }
    }
}

fn crowd(samples: &[Sample], parallelism: f64) -> Vec<u64> {
    let stacks: BTreeMap<i32, u64> = samples.iter().map(|sample| (sample.tid, sample.sp)).collect();
    let mut crowd: Vec<u64> = stacks.into_values().filter(|_| parallelism > MAX_THREADS as f64).collect();
    crowd.sort_unstable();
    crowd
}

fn stacks_in_turn(crowd: &[u64], turn: usize) -> Range<u64> {
    let groups = crowd.chunks(MAX_THREADS);
    match groups.clone().nth(turn % groups.len().max(1)) {
        Some(group) => group[0].saturating_sub(STACK_SLACK)..group[group.len() - 1].saturating_add(STACK_SLACK),
        None => ALL_THREADS,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_of_threads_takes_turns_and_a_few_all_count() {
        let samples: Vec<_> = (1..=10).map(|tid| Sample { tid, ip: 0, sp: tid as u64 * (8 << 20) }).collect();
        assert_eq!(stacks_in_turn(&crowd(&samples, 3.5), 1), ALL_THREADS);
        let admitted = |stacks: Range<u64>| samples.iter().filter(|s| stacks.contains(&s.sp)).map(|s| s.tid).collect();
        let mut turns: Vec<Vec<i32>> =
            (0..3).map(|turn| admitted(stacks_in_turn(&crowd(&samples, 9.0), turn))).collect();
        turns.sort();
        assert_eq!(turns, [vec![1, 2, 3, 4], vec![5, 6, 7, 8], vec![9, 10]]);
    }
}
