//! Bursts of instrumented execution, rationed so that profiling stays within its share of the target's time.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use reopt_process::Sample;

use crate::Result;
use crate::patcher::Layer;
use crate::profiler::Profiler;
use crate::subject::Subject;
use crate::watch::Watch;

const WINDOW: Duration = Duration::from_secs(5);
/// The share of a burst that is taken to be lost, unless more of its samples than this are in probes.
const LEAST_LOSS: f64 = 0.75;
/// Fewer samples than this say nothing about that.
const LEAST_SAMPLES: usize = 20;
/// What a sample costs in a virtual machine with no counters. Elsewhere it is less.
const SAMPLE_COST: Duration = Duration::from_micros(20);
/// Between bursts, sampling gets this share of the allowance.
const SAMPLING_SHARE: f64 = 0.1;
/// The gates cost a few percent even while they are closed, so they come out in a wait that is longer than this.
const LONG_WAIT: Duration = Duration::from_millis(200);
const POLL: Duration = Duration::from_millis(4);
/// Threads that count at once fight over the counters' cache lines, so no more than this many do.
const MAX_THREADS: usize = 4;
const STACK_SLACK: u64 = 512 << 10;
const ALL_THREADS: Range<u64> = 0..u64::MAX;

pub(crate) struct Bursts {
    allowance: Duration,
    never_rests: bool,
    /// The share of the last burst that was lost.
    loss: f64,
    /// When each recent cost was paid.
    costs: VecDeque<(Instant, Duration)>,
    /// When pauses and sampling were last charged, and all pauses until then.
    charged: (Instant, Duration),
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
    pub fn new(overhead: f64) -> Self {
        let (costs, crowd, turn, open_time) = Default::default();
        let (allowance, charged) = (WINDOW.mul_f64(overhead), (Instant::now(), Duration::ZERO));
        Self { allowance, never_rests: false, loss: LEAST_LOSS, costs, charged, crowd, turn, open_time }
    }

    /// Counts even while the copy grows, which catches most of a phase that is soon over.
    pub fn unlimited() -> Self {
        Self { never_rests: true, ..Self::new(2.0) }
    }

    /// The samples a second that can be afforded between bursts.
    pub fn resting_rate(&self) -> u64 {
        let share = self.allowance.div_duration_f64(WINDOW);
        if share < 1.0 { (share * SAMPLING_SHARE / SAMPLE_COST.as_secs_f64()) as u64 } else { u64::MAX }
    }

    /// Takes in the samples that start a round. `parallelism` is the CPU time that the target uses per second.
    pub fn meet_threads(&mut self, samples: &[Sample], parallelism: f64) {
        self.charged.0 = Instant::now();
        self.costs.push_back((Instant::now(), SAMPLE_COST.mul_f64(samples.len() as f64 / parallelism.max(1.0))));
        let stacks: BTreeMap<i32, u64> = samples.iter().map(|sample| (sample.tid, sample.sp)).collect();
        self.crowd = if parallelism > MAX_THREADS as f64 { stacks.into_values().collect() } else { Vec::new() };
        self.crowd.sort_unstable();
    }

    /// The stacks of the next few threads.
    fn admit(&mut self) -> Range<u64> {
        self.turn += 1;
        let groups = self.crowd.chunks(MAX_THREADS);
        match groups.clone().nth(self.turn % groups.len().max(1)) {
            Some(group) => group[0].saturating_sub(STACK_SLACK)..group[group.len() - 1].saturating_add(STACK_SLACK),
            None => ALL_THREADS,
        }
    }

    fn available(&mut self, subject: &Subject) -> Duration {
        let (since, paused) = std::mem::replace(&mut self.charged, (Instant::now(), subject.tracee.total_pause));
        let sampled = self.allowance.mul_f64(SAMPLING_SHARE * since.elapsed().div_duration_f64(WINDOW).min(1.0));
        self.costs.push_back((Instant::now(), subject.tracee.total_pause - paused + sampled));
        self.costs.retain(|(paid, cost)| paid.elapsed() < WINDOW && !cost.is_zero());
        self.allowance.saturating_sub(self.costs.iter().map(|(_, cost)| *cost).sum())
    }

    fn wait_for(&mut self, subject: &mut Subject, watch: &mut Watch, needed: Duration) -> Result<()> {
        let (began, mut gates) = (Instant::now(), None);
        while self.available(subject) < needed {
            if gates.is_none() && began.elapsed() > LONG_WAIT {
                gates = Some(subject.patcher.layer(Layer::Entries));
                subject.patch(Layer::Entries, BTreeMap::new())?;
            }
            watch.nap(subject, POLL * 10)?;
        }
        gates.map_or(Ok(()), |gates| subject.patch(Layer::Entries, gates))
    }

    /// Lets the target run instrumented until it has used `cpu_time`, however long that takes. With `fetch`, threads
    /// are moved into the copy instead of waiting for them to meet a gate.
    pub fn run(
        &mut self,
        subject: &mut Subject,
        watch: &mut Watch,
        profiler: &Profiler,
        cpu_time: Duration,
        fetch: bool,
    ) -> Result<Burst> {
        let cpu_time = subject.tracee.pace.time(cpu_time);
        let (mut burst, mut spent) = (Burst::default(), Duration::ZERO);
        while spent < cpu_time {
            self.wait_for(subject, watch, (cpu_time - spent).mul_f64(self.loss).min(self.allowance / 4))?;
            burst.outside.append(&mut watch.take_samples());
            watch.limit_sampling(u64::MAX);
            let (stacks, began) = (self.admit(), Instant::now());
            let goal = (cpu_time - spent).min(self.available(subject).div_f64(self.loss));
            profiler.open(&subject.tracee.target, &stacks)?;
            let fetched = if fetch { profiler.move_threads_in(subject, &stacks) } else { Ok(()) };
            let used = fetched.and_then(|()| self.open_for(subject, watch, profiler, &stacks, goal));
            profiler.close(&subject.tracee.target)?;
            watch.limit_sampling(self.resting_rate());
            // With several threads, time lost by each at once is lost once.
            let used = used?.min(began.elapsed());
            spent += used;
            self.open_time += used;
            let (inside, outside): (Vec<_>, Vec<_>) =
                watch.take_samples().into_iter().partition(|sample| stacks.contains(&sample.sp));
            if inside.len() >= LEAST_SAMPLES {
                let in_probes = inside.iter().filter(|sample| profiler.is_probe(sample.ip)).count();
                self.loss = LEAST_LOSS.max(in_probes as f64 / inside.len() as f64);
            }
            self.costs.push_back((Instant::now(), used.mul_f64(self.loss)));
            burst.inside.extend(inside);
            burst.outside.extend(outside);
        }
        Ok(burst)
    }

    /// Runs `work`. If there is no limit, the target runs instrumented meanwhile.
    pub fn beside<T>(
        &mut self,
        subject: &mut Subject,
        profiler: &mut Profiler,
        work: impl FnOnce(&mut Subject, &mut Profiler) -> Result<T>,
    ) -> Result<T> {
        if !self.never_rests {
            return work(subject, profiler);
        }
        let (stacks, began) = (self.admit(), Instant::now());
        profiler.open(&subject.tracee.target, &stacks)?;
        let outcome = work(subject, profiler);
        profiler.close(&subject.tracee.target)?;
        self.open_time += began.elapsed();
        outcome
    }

    fn open_for(
        &self,
        subject: &mut Subject,
        watch: &mut Watch,
        profiler: &Profiler,
        stacks: &Range<u64>,
        goal: Duration,
    ) -> Result<Duration> {
        let (began, before) = (Instant::now(), subject.tracee.target.cpu_time()?);
        loop {
            profiler.open(&subject.tracee.target, stacks)?;
            // An idle target needs no close watching.
            watch.nap(subject, POLL.max(began.elapsed() / 50).min(POLL * 10))?;
            let used = subject.tracee.target.cpu_time()?.saturating_sub(before);
            if used.min(began.elapsed()) >= goal {
                return Ok(used);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_of_threads_takes_turns_and_a_few_all_count() {
        let samples: Vec<_> = (1..=10).map(|tid| Sample { tid, ip: 0, sp: tid as u64 * (8 << 20) }).collect();
        let mut bursts = Bursts::new(0.1);
        bursts.meet_threads(&samples, 3.5);
        assert_eq!(bursts.admit(), ALL_THREADS);
        bursts.meet_threads(&samples, 9.0);
        let admitted = |stacks: Range<u64>| samples.iter().filter(|s| stacks.contains(&s.sp)).map(|s| s.tid).collect();
        let mut turns: Vec<Vec<i32>> = (0..3).map(|_| admitted(bursts.admit())).collect();
        turns.sort();
        assert_eq!(turns, [vec![1, 2, 3, 4], vec![5, 6, 7, 8], vec![9, 10]]);
    }
}
