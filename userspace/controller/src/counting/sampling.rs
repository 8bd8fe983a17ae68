//! Taking samples at a given rate, at the least cost.
//!
//! While a perf event is on, the kernel sets a timer at each context switch of its thread. In a virtual machine, that alone
//! can take a quarter of a server's time. So where threads switch often, samples are taken fast, in short slices.
//! An event that is off still adds to each switch, so between slices that are far apart there is none.

use std::time::{Duration, Instant};

use reopt_process::{Clock, Process, Sample, Sampler, StackSample, StackSampler, thread_cpu_time};
use rustc_hash::FxHashMap;

use crate::error::Result;

/// What these cost in a virtual machine with no counters. Elsewhere it is less.
const SAMPLE_COST: Duration = Duration::from_micros(20);
const SWITCH_COST: Duration = Duration::from_micros(16);
const SWITCH_COST_WHILE_OFF: Duration = Duration::from_nanos(1200);
/// Slices are used where context switches would cost this share of the time.
const COSTLY: f64 = 0.02;
const FREQUENCY_IN_SLICES: u64 = 9_973;
/// A slice takes at least this long, and this many times as long as it takes to begin one.
const LEAST_SLICE: Duration = Duration::from_millis(2);
const TIME_PER_SETUP: u32 = 10;
/// One stack is taken for this many samples.
const SAMPLES_PER_STACK: u64 = 19;
/// How often the context switches are counted, and in how many threads at first and later.
const REVIEW: Duration = Duration::from_secs(1);
const FIRST_THREADS: usize = 256;
const LATER_THREADS: usize = 4;

/// The samples a second that take this share of a thread's time.
pub(crate) fn rate_for(share: f64) -> u64 {
    (share / SAMPLE_COST.as_secs_f64()) as u64
}

/// The share of its time that a process loses while it is sampled at `rate`.
pub(crate) fn loss(process: &Process, rate: u64) -> Result<f64> {
    Ok(rate as f64 * SAMPLE_COST.as_secs_f64() + Switches::of(process)?.loss())
}

pub(crate) struct Sampling {
    /// The most samples a second, and how many are wanted now.
    pub frequency: u64,
    rate: u64,
    /// `None` while it is closed.
    sampler: Option<Sampler>,
    pub clock: Clock,
    /// The sampler's own frequency, and the CPU time that it takes to open.
    fastest: u64,
    opening: Duration,
    /// What it held when it was closed.
    kept: Vec<Sample>,
    last_slice: Instant,
    stacks: Option<StackSampler>,
    switches: Switches,
    is_sliced: bool,
    /// A new sampler would miss the forks that have been born already.
    must_stay_open: bool,
    /// The time that is owed to slices, as of when.
    owed: (Duration, Instant),
    setup: Duration,
    /// The time for which the process has been slowed to a halt, in effect.
    unpaid: Duration,
}

/// How often the threads that work are switched.
struct Switches {
    per_second: f64,
    seen: FxHashMap<i32, (Duration, u64)>,
    /// Those that have been sampled since.
    working: Vec<i32>,
    reviewed: Instant,
}

impl Switches {
    fn of(process: &Process) -> Result<Self> {
        let working = process.threads()?.into_iter().take(FIRST_THREADS).collect();
        let mut switches = Self { per_second: 0.0, seen: FxHashMap::default(), working, reviewed: Instant::now() };
        switches.review(process);
        Ok(switches)
    }

    /// A thread that is new counts with its whole life.
    fn review(&mut self, process: &Process) {
        let now: FxHashMap<_, _> = self.working.drain(..).filter_map(|tid| Some((tid, process.turns(tid)?))).collect();
        let (mut time, mut turns) = (Duration::ZERO, 0);
        for (tid, (used, count)) in &now {
            let before = self.seen.get(tid).copied().unwrap_or_default();
            (time, turns) = (time + used.saturating_sub(before.0), turns + count.saturating_sub(before.1));
        }
        if time >= LEAST_SLICE * 10 {
            (self.per_second, self.seen) = (turns as f64 / time.as_secs_f64(), now);
        }
        self.reviewed = Instant::now();
    }

    fn loss(&self) -> f64 {
        self.per_second * SWITCH_COST.as_secs_f64()
    }

    fn loss_while_off(&self) -> f64 {
        self.per_second * SWITCH_COST_WHILE_OFF.as_secs_f64()
    }
}

impl Sampling {
    pub fn start(process: &Process, frequency: u64) -> Result<Self> {
        let (switches, began) = (Switches::of(process)?, thread_cpu_time());
        let sampler = Sampler::start(process, frequency.max(FREQUENCY_IN_SLICES))?;
        let mut sampling = Self {
            frequency,
            rate: frequency,
            clock: sampler.clock,
            fastest: sampler.frequency,
            sampler: Some(sampler),
            opening: thread_cpu_time().saturating_sub(began),
            kept: Vec::new(),
            last_slice: Instant::now(),
            stacks: None,
            switches,
            is_sliced: false,
            must_stay_open: process.follows_forks(),
            owed: (Duration::ZERO, Instant::now()),
            setup: Duration::ZERO,
            unpaid: Duration::ZERO,
        };
        sampling.limit(frequency);
        Ok(sampling)
    }

    /// Whether its threads switch so often that samples are taken in slices.
    pub fn needs_slices(&self) -> bool {
        self.switches.loss() >= COSTLY
    }

    /// Samples at no more than `rate` from now on.
    pub fn limit(&mut self, rate: u64) {
        self.owe();
        self.rate = rate.min(self.frequency);
        self.is_sliced = self.needs_slices() && self.rate < self.fastest;
        self.sampler.iter_mut().for_each(|sampler| sampler.limit(if self.is_sliced { u64::MAX } else { self.rate }));
        self.switch(!self.is_sliced);
    }

    /// Finds none if stacks cannot be sampled, which costs only time. `take_stacks` is needed every 50 ms.
    pub fn start_stacks(&mut self, process: &Process) {
        let rate = if self.is_sliced { self.fastest } else { self.rate };
        self.stacks = StackSampler::start_small(process, rate.div_ceil(SAMPLES_PER_STACK)).ok();
        self.switch(!self.is_sliced);
    }

    pub fn take_stacks(&mut self) -> Vec<StackSample> {
        self.stacks.as_mut().map(StackSampler::drain).unwrap_or_default()
    }

    pub fn stop_stacks(&mut self) {
        self.stacks = None;
    }

    fn switch(&mut self, on: bool) {
        self.sampler.iter_mut().for_each(|sampler| sampler.switch(on));
        self.stacks.iter_mut().for_each(|stacks| stacks.switch(on));
    }

    /// The share of its time that the process loses while samples are taken at `rate`.
    fn loss(&self, rate: u64) -> f64 {
        // A timer that is due after the kernel's own next tick need not be set.
        let added = rate as f64 * SAMPLE_COST.as_secs_f64() + self.switches.loss() * (rate as f64 / 1000.0).min(1.0);
        added / (1.0 + added)
    }

    /// Slices get as much time as makes them cost what the rate would with no context switches.
    fn owe(&mut self) {
        let passed = std::mem::replace(&mut self.owed.1, Instant::now()).elapsed();
        if self.is_sliced {
            let duty = self.rate as f64 * SAMPLE_COST.as_secs_f64() / self.loss(self.fastest);
            self.owed.0 += passed.mul_f64(duty.min(1.0));
            self.unpaid += passed.mul_f64(if self.sampler.is_some() { self.switches.loss_while_off() } else { 0.0 });
        } else {
            self.unpaid += passed.mul_f64(self.loss(self.rate));
        }
    }

    /// Begins a wait of up to `time` with a slice, if one is due. `wait` is called for that alone.
    pub fn slice(&mut self, process: &Process, time: Duration, wait: impl FnOnce(Duration)) {
        if self.switches.reviewed.elapsed() >= REVIEW {
            self.switches.review(process);
            self.limit(self.rate);
        }
        self.owe();
        let least = LEAST_SLICE.max(self.setup * TIME_PER_SETUP);
        let is_due = self.is_sliced && self.owed.0 >= least && !time.is_zero();
        if self.sampler.is_none() && (is_due || !self.is_sliced) {
            self.reopen(process);
        }
        if is_due {
            let began = Instant::now();
            self.switch(true);
            self.setup = began.elapsed();
            wait(self.owed.0.min(time));
            self.switch(false);
            self.unpaid += began.elapsed().mul_f64(self.loss(self.fastest));
            // What no wait has had room for is not made up later.
            self.owed.0 = self.owed.0.saturating_sub(began.elapsed()).min(least);
            self.last_slice = Instant::now();
        }
        self.rest(self.last_slice.elapsed() + time);
    }

    /// Closes the sampler, if having it for this long with no slice would cost more than that and opening it again.
    pub fn rest(&mut self, time: Duration) {
        let may_close = self.is_sliced && self.stacks.is_none() && !self.must_stay_open;
        if may_close && time.mul_f64(self.switches.loss_while_off()) > self.opening * 2 {
            self.owe();
            self.kept.extend(self.sampler.take().into_iter().flat_map(|mut sampler| sampler.drain()));
        }
    }

    /// After a failure there are no samples until the next try.
    fn reopen(&mut self, process: &Process) {
        let began = thread_cpu_time();
        self.sampler = Sampler::start(process, self.fastest).ok();
        self.opening = thread_cpu_time().saturating_sub(began);
        self.limit(self.rate);
    }

    pub fn drain(&mut self) -> Vec<Sample> {
        let mut samples = std::mem::take(&mut self.kept);
        samples.extend(self.sampler.iter_mut().flat_map(Sampler::drain));
        for sample in &samples {
            if self.switches.working.len() < LATER_THREADS && !self.switches.working.contains(&sample.tid) {
                self.switches.working.push(sample.tid);
            }
        }
        samples
    }

    /// For how long, in effect, sampling has halted the process since the last call.
    pub fn take_cost(&mut self) -> Duration {
        std::mem::take(&mut self.unpaid)
    }
}
