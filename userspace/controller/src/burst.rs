//! Bursts of instrumented execution, rationed so that profiling stays within its share of the target's time.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use reopt_process::Sample;

use crate::Result;
use crate::profiler::Profiler;
use crate::subject::Subject;
use crate::watch::Watch;

const WINDOW: Duration = Duration::from_secs(5);
/// The share of a burst that is taken to be lost: instrumented code runs at a quarter of the speed or better.
const LOSS: f64 = 0.75;
const POLL: Duration = Duration::from_millis(4);
/// Threads that count at once fight over the counters' cache lines, so no more than this many do.
const MAX_THREADS: usize = 4;
const STACK_SLACK: u64 = 512 << 10;
const ALL_THREADS: Range<u64> = 0..u64::MAX;

pub(crate) struct Bursts {
    allowance: Duration,
    /// When each recent cost was paid.
    costs: VecDeque<(Instant, Duration)>,
    paused_before: Duration,
    /// Recent stack pointers by thread, if more threads run at once than may count.
    crowd: Vec<u64>,
    turn: usize,
    /// How long the target has run instrumented.
    pub open_time: Duration,
}

/// The samples of one burst.
pub(crate) struct Burst {
    /// From while it waited for its turn, and from threads that it did not admit.
    pub outside: Vec<Sample>,
    pub inside: Vec<Sample>,
}

impl Bursts {
    pub fn new(overhead: f64) -> Self {
        let (costs, paused_before, crowd, turn, open_time) = Default::default();
        Self { allowance: WINDOW.mul_f64(overhead), costs, paused_before, crowd, turn, open_time }
    }

    /// `parallelism` is the CPU time that the target uses per second.
    pub fn meet_threads(&mut self, samples: &[Sample], parallelism: f64) {
        let stacks: std::collections::BTreeMap<i32, u64> =
            samples.iter().map(|sample| (sample.tid, sample.sp)).collect();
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
        let paused =
            subject.tracee.total_pause - std::mem::replace(&mut self.paused_before, subject.tracee.total_pause);
        self.costs.push_back((Instant::now(), paused));
        self.costs.retain(|(paid, cost)| paid.elapsed() < WINDOW && !cost.is_zero());
        self.allowance.saturating_sub(self.costs.iter().map(|(_, cost)| *cost).sum())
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
        let (mut burst, mut spent) = (Burst { outside: Vec::new(), inside: Vec::new() }, Duration::ZERO);
        while spent < cpu_time {
            while self.available(subject) < (cpu_time - spent).mul_f64(LOSS).min(self.allowance / 4) {
                watch.nap(subject, POLL * 10)?;
            }
            burst.outside.append(&mut watch.take_samples());
            let (stacks, began) = (self.admit(), Instant::now());
            let goal = (cpu_time - spent).min(self.available(subject).div_f64(LOSS));
            profiler.open(&subject.tracee.target, &stacks)?;
            let fetched = if fetch { profiler.move_threads_in(subject, &stacks) } else { Ok(()) };
            let used = fetched.and_then(|()| self.open_for(subject, watch, profiler, &stacks, goal));
            profiler.close(&subject.tracee.target)?;
            // With several threads, time lost by each at once is lost once.
            let used = used?.min(began.elapsed());
            spent += used;
            self.open_time += used;
            self.costs.push_back((Instant::now(), used.mul_f64(LOSS)));
            for sample in watch.take_samples() {
                if stacks.contains(&sample.sp) { &mut burst.inside } else { &mut burst.outside }.push(sample);
            }
        }
        Ok(burst)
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
