//! Bursts of instrumented execution: short, so that no request waits long, and each when the budget allows.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use reopt_process::Sample;

use crate::counting::profiler::Profiler;
use crate::counting::sampling;
use crate::counting::watch::Watch;
use crate::error::Result;
use crate::patching::pacing;
use crate::patching::patcher::Layer;
use crate::patching::target::Target;

/// Threads that count at once fight over the counters' cache lines, so no more than this many do.
const MAX_THREADS: usize = 4;
const STACK_SLACK: u64 = 512 << 10;
/// The share of a burst that is taken to be lost, unless more of the samples than this are in probes.
const LEAST_LOSS: f64 = 0.75;
/// Fewer samples than this say nothing about that.
const LEAST_SAMPLES: usize = 100;
/// Between bursts, sampling gets this part of the overhead that is allowed.
const RESTING_PART: f64 = 0.04;
/// A burst is at least this many times as long as it takes to begin one, which grows with the number of threads.
const TIME_PER_SETUP: u32 = 10;
/// How often the fuel is renewed.
const REFUELLING: Duration = Duration::from_millis(4);
/// Where forks count, it is those that are born in a burst, each to its end. So a burst takes in several, and as much time
/// again is left for their work.
const FORKS_TIME: Duration = Duration::from_millis(25);
const ALL_THREADS: Range<u64> = 0..u64::MAX;

pub(crate) struct Bursts {
    longest: Duration,
    /// The samples in bursts, and how many of them were in probes.
    probing: (usize, usize),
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
    /// Each takes up to `longest` of the target's CPU time.
    pub fn new(longest: Duration) -> Self {
        let (probing, crowd, turn, open_time) = Default::default();
        Self { longest, probing, crowd, turn, open_time }
    }

    /// Counts even while the copy grows, which catches most of a phase that is soon over.
    pub fn unlimited() -> Self {
        Self::new(Duration::MAX)
    }

    /// Takes in the samples that start a round. `parallelism` is the CPU time that the target uses per second.
    pub fn meet_threads(&mut self, samples: &[Sample], parallelism: f64) {
        self.crowd = crowd(samples, parallelism);
    }

    /// The stacks of the next few threads.
    fn admit(&mut self) -> Range<u64> {
        self.turn += 1;
        stacks_in_turn(&self.crowd, self.turn)
    }

    fn loss(&self) -> f64 {
        LEAST_LOSS.max(self.probing.1 as f64 / self.probing.0.max(LEAST_SAMPLES) as f64)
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
        let with_forks = target.process.follows_forks();
        let (cpu_time, longest) =
            if with_forks { (cpu_time.max(FORKS_TIME), FORKS_TIME) } else { (cpu_time, self.longest) };
        while spent < cpu_time - cpu_time / 8 {
            wait_for_budget(target, watch)?;
            burst.outside.append(&mut watch.take_samples());
            let preparing = Instant::now();
            watch.limit_sampling(u64::MAX);
            let goal = longest.max(preparing.elapsed() * TIME_PER_SETUP).min(cpu_time - spent);
            let (stacks, began, before) = (self.admit(), Instant::now(), target.process.work_time()?);

            profiler.open(target, &stacks)?;
            let fetched = if fetch { profiler.move_threads_in(target, &stacks) } else { Ok(()) };
            let outcome = fetched.and_then(|()| keep_open(target, watch, profiler, &stacks, goal));
            profiler.close(target)?;
            let (used, lasted) = (target.process.work_time()?.saturating_sub(before), began.elapsed());
            let outcome = outcome.and_then(|()| if with_forks { watch.nap(target, FORKS_TIME) } else { Ok(()) });
            watch.limit_sampling(resting_rate(target));
            outcome?;
            spent += used.min(lasted);
            self.open_time += used.min(lasted);
            let samples = watch.take_samples();
            // A fork keeps the window as it was at its birth.
            let admitted = with_forks.then(|| {
                samples.iter().filter(|it| profiler.is_instrumented(it.ip)).map(|it| it.tid).collect::<BTreeSet<_>>()
            });
            let is_inside =
                |it: &Sample| admitted.as_ref().map_or(stacks.contains(&it.sp), |all| all.contains(&it.tid));
            let (inside, outside): (Vec<_>, Vec<_>) = samples.into_iter().partition(is_inside);
            self.probing.0 += inside.len();
            self.probing.1 += inside.iter().filter(|sample| profiler.is_probe(sample.ip)).count();
            target.purse.pay(used.min(lasted * MAX_THREADS as u32).mul_f64(self.loss()));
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
        if self.longest != Duration::MAX {
            return work(target, profiler);
        }
        let (stacks, began) = (self.admit(), Instant::now());
        profiler.open(target, &stacks)?;
        let outcome = work(target, profiler);
        profiler.close(target)?;
        self.open_time += began.elapsed();
        outcome
    }
}

/// The samples a second that can be afforded between bursts.
pub(crate) fn resting_rate(target: &Target) -> u64 {
    let share = target.purse.share();
    if share < 1.0 { sampling::rate_for(share * RESTING_PART) } else { u64::MAX }
}

fn wait_for_budget(target: &mut Target, watch: &mut Watch) -> Result<()> {
    let (began, mut gates) = (Instant::now(), None);
    // Taking the gates out and putting them back costs two swaps of each module that has any. The new pages are cold
    // in the processor's caches, which like our own work for a swap goes by their number.
    let (swaps, stops) = (2 * target.modules_with(Layer::Gates) as u32, target.remote.catcher.stops);
    let price = (stops.total * swaps).div_f64(stops.count.max(1) as f64) + target.swap_time * 2;
    let is_worthwhile = |target: &Target| {
        began.elapsed() > target.tuning.gate_rest && began.elapsed().mul_f64(target.purse.gate_loss) >= price
    };
    while !target.purse.allows() {
        if gates.is_none() && is_worthwhile(target) {
            gates = Some(target.patcher.layer(Layer::Gates));
            target.unpatch(&[Layer::Gates])?;
        }
        watch.nap(target, pacing::POLL)?;
    }
    gates.map_or(Ok(()), |gates| target.patch(Layer::Gates, gates, &[]))
}

/// Returns once the target has used `goal` of CPU time.
fn keep_open(
    target: &mut Target,
    watch: &mut Watch,
    profiler: &Profiler,
    stacks: &Range<u64>,
    goal: Duration,
) -> Result<()> {
    let (began, before, mut left) = (Instant::now(), target.process.work_time()?, goal);
    loop {
        // An idle target needs no close watching.
        watch.nap(target, left.min(REFUELLING).max((began.elapsed() / 10).min(REFUELLING * 10)))?;
        let used = target.process.work_time()?.saturating_sub(before).min(began.elapsed());
        if used >= goal / 2 + goal / 4 {
            return Ok(());
        }
        left = goal - used;
        profiler.open(target, stacks)?;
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
