//! What to do with each launch of a program whose processes end too soon for a pilot, and whether that pays.
//!
//! Its first launches are sampled. A copy that counts is built from the samples, a few launches run that, and the code
//! from their counts goes into most others. The rest are left untouched, to measure by.

mod gain;

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use self::gain::Timing;
use crate::estimate::Speedup;
use crate::tuning::Tuning;

/// A launch must be this many times as long as its install, which is the inverse of a modest gain.
const WORK_PER_INSTALL: f64 = 10.0;
/// In seconds. No install is quick enough for less.
const LEAST_WORK: f64 = 0.12;
/// The typical launch is the mean of about this many, and is not known before the second number.
const RECENT_LAUNCHES: u64 = 16;
const FEWEST_LAUNCHES: u64 = 4;
const KEPT_TIMINGS: usize = 1024;
/// Code must be able to gain this much. That is judged once so many launches have gone untouched, and by the estimate
/// alone once there are the second number.
const LEAST_GAIN: f64 = 1.02;
const FEW_CONTROLS: usize = 8;
const MANY_CONTROLS: usize = 64;
/// Code from fewer rounds than this misses much of a large program, so its loss is not final.
const FULL_ROUNDS: u32 = 3;
/// Code that is dropped this often, with fewer than the second number of good launches between, is not built again.
const MOST_DROPS: u32 = 4;
const LAUNCHES_PER_DROP: usize = 100;
/// These are multiples of `learning_work`: the sampled time that is enough, and the counted time for the first code and in all.
const ENOUGH_SAMPLED: f64 = 5.0;
const FIRST_COUNTED: f64 = 2.0;
const ENOUGH_COUNTED: f64 = 30.0;
/// The share of a counted launch that goes to the probes.
const COUNTING_LOSS: f64 = 0.6;
/// The share of a sampled launch that goes to the samples.
pub const SAMPLING_LOSS: f64 = 0.04;
/// In seconds of CPU time: what a build is taken to cost before one has been made, and the most credit or debt.
const USUAL_BUILD: f64 = 3.0;
const MOST_CREDIT: f64 = 30.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    /// It is not even opened.
    Ignore,
    /// Only its CPU time is taken.
    Time,
    /// The same, in place of `Optimize`.
    Control,
    Sample,
    Count,
    Optimize,
}

/// Why a program is left alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    TooShort,
    NoGain,
    /// It runs with other libraries each time.
    Unsteady,
}

/// What the store has for a program.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stock {
    pub has_probes: bool,
    /// They are not in its profile yet.
    pub has_counts: bool,
    pub has_profile: bool,
    pub has_code: bool,
}

/// Times are CPU seconds.
#[derive(Clone, Copy, Debug)]
pub enum Entry {
    /// `command` stands for its arguments, and `setup` is what the install took.
    Ended { command: u64, treatment: Treatment, seconds: f64, setup: f64 },
    /// It was still running after `launch_life`.
    Outlived,
    /// With what a trial of the install took, if code was built.
    Built { seconds: f64, setup: Option<f64> },
    /// One of its libraries has changed, so it must be learned again.
    Outdated,
}

impl Entry {
    /// What it is taken to have lost for the sake of later launches.
    pub fn learning_cost(self) -> f64 {
        match self {
            Self::Ended { treatment: Treatment::Count, seconds, setup, .. } => seconds * COUNTING_LOSS + setup,
            Self::Ended { treatment: Treatment::Sample, seconds, .. } => seconds * SAMPLING_LOSS,
            Self::Built { seconds, .. } => seconds,
            _ => 0.0,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    ended: u64,
    outlived: u64,
    typical: f64,
    install: f64,
    sampled: f64,
    counted: f64,
    /// What learning may still cost.
    credit: f64,
    /// How often code has been built from new counts.
    rounds: u32,
    drops: u32,
    /// These two are of the latest code.
    timings: VecDeque<Timing>,
    has_lost: bool,
}

impl History {
    /// `overhead` is the share of its time that a program may lose.
    pub fn add(&mut self, entry: Entry, overhead: f64) {
        match entry {
            Entry::Ended { command, treatment, seconds, setup } => {
                self.ended += 1;
                let lost = if treatment == Treatment::Count { seconds * COUNTING_LOSS } else { 0.0 };
                self.typical += (seconds - lost - self.typical) / self.ended.min(RECENT_LAUNCHES) as f64;
                self.credit += seconds * overhead * if self.rounds < FULL_ROUNDS { 0.5 } else { 0.2 };
                match treatment {
                    Treatment::Sample => self.sampled += seconds,
                    Treatment::Count => self.counted += seconds,
                    Treatment::Control => self.time(Timing { command, seconds, has_code: false }),
                    Treatment::Optimize => {
                        // A noisy machine only ever adds to it.
                        self.install = if self.install == 0.0 { setup } else { setup.min(self.install * 1.05) };
                        self.time(Timing { command, seconds: seconds + setup, has_code: true });
                    }
                    Treatment::Ignore | Treatment::Time => {}
                }
            }
            Entry::Outlived => self.outlived += 1,
            Entry::Built { setup: None, .. } => {}
            Entry::Built { setup: Some(setup), .. } => {
                self.rounds = if self.counted > 0.0 { self.rounds.saturating_add(1) } else { FULL_ROUNDS };
                (self.install, self.has_lost) = (setup, false);
                self.timings.clear();
            }
            Entry::Outdated => {
                let earlier =
                    if self.timings.len() < LAUNCHES_PER_DROP && self.outlived < self.ended { self.drops } else { 0 };
                (self.sampled, self.counted, self.rounds, self.drops) = (0.0, 0.0, 0, earlier + 1);
            }
        }
        self.credit = (self.credit - entry.learning_cost()).clamp(-MOST_CREDIT, MOST_CREDIT);
    }

    fn time(&mut self, timing: Timing) {
        self.timings.push_back(timing);
        self.timings.drain(..self.timings.len().saturating_sub(KEPT_TIMINGS));
        if !timing.has_code {
            let controls = self.timings.iter().filter(|timing| !timing.has_code).count();
            self.has_lost |= self.speedup().is_some_and(|Speedup { estimate, high, .. }| {
                (controls >= FEW_CONTROLS && high < LEAST_GAIN) || (controls >= MANY_CONTROLS && estimate < 1.0)
            });
        }
    }

    /// Net of the installs.
    pub fn speedup(&self) -> Option<Speedup> {
        gain::estimate(&self.timings)
    }

    /// The CPU seconds that an install takes, once there has been one.
    pub fn install_time(&self) -> Option<f64> {
        Some(self.install).filter(|&seconds| seconds > 0.0)
    }

    /// Whether its launches mostly end before a pilot would be of use.
    pub fn is_short_lived(&self) -> bool {
        self.ended > 4 * self.outlived + 1
    }

    pub fn verdict(&self) -> Option<Verdict> {
        let least = LEAST_WORK.max(self.install * WORK_PER_INSTALL);
        let is_too_short = self.ended >= FEWEST_LAUNCHES && self.typical < least && self.outlived * 32 < self.ended;
        match () {
            () if self.has_lost && self.rounds >= FULL_ROUNDS => Some(Verdict::NoGain),
            () if self.drops >= MOST_DROPS => Some(Verdict::Unsteady),
            () => is_too_short.then_some(Verdict::TooShort),
        }
    }

    /// `dice` is a random number. Only with `may_learn` is a launch sampled, and only with `may_count` too is it counted.
    pub fn treat(&self, stock: Stock, tuning: &Tuning, [may_learn, may_count]: [bool; 2], dice: u64) -> Treatment {
        let (work, one_in) = (tuning.learning_work.as_secs_f64(), |count: u64| dice.is_multiple_of(count));
        // Counting spends all the credit, so it has to stop before a build can be paid for.
        let wants_counts = match stock.has_code {
            true => self.credit > 0.0 && !self.has_counted_enough(tuning),
            false if stock.has_counts || stock.has_profile => {
                self.counted == 0.0 || (self.credit > 0.0 && self.counted < work * FIRST_COUNTED)
            }
            false => true,
        };
        match self.verdict() {
            Some(Verdict::NoGain | Verdict::Unsteady) => Treatment::Ignore,
            // It may be put to other work some day.
            Some(Verdict::TooShort) if one_in(if stock.has_code { 8 } else { 64 }) => Treatment::Time,
            Some(Verdict::TooShort) => Treatment::Ignore,
            None if may_learn && may_count && stock.has_probes && wants_counts && self.is_short_lived() => {
                Treatment::Count
            }
            None if stock.has_code && self.has_lost => Treatment::Time,
            None if stock.has_code && self.is_short_lived() && dice % 32 < self.controls_in_32() => Treatment::Control,
            None if stock.has_code => Treatment::Optimize,
            None if may_learn && !stock.has_probes && self.sampled < work * ENOUGH_SAMPLED => Treatment::Sample,
            None => Treatment::Time,
        }
    }

    /// A control costs what the code gains, and saves what it loses.
    fn controls_in_32(&self) -> u64 {
        match self.speedup() {
            Some(speedup) if speedup.low > LEAST_GAIN => 1,
            Some(speedup) if speedup.estimate >= LEAST_GAIN => 4,
            Some(_) => 20,
            None => 10,
        }
    }

    /// Whether to make a copy that counts.
    pub fn wants_probes(&self, stock: Stock, tuning: &Tuning) -> bool {
        let is_due = self.counted == 0.0 || (self.credit >= USUAL_BUILD && !self.has_counted_enough(tuning));
        !stock.has_probes && is_due && self.is_short_lived() && self.sampled >= tuning.learning_work.as_secs_f64()
    }

    pub fn has_counted_enough(&self, tuning: &Tuning) -> bool {
        self.counted >= tuning.learning_work.as_secs_f64() * ENOUGH_COUNTED
    }

    /// Whether to build now. A command that `has_ended` loses no time by it.
    pub fn wants_build(&self, stock: Stock, tuning: &Tuning, has_ended: bool) -> bool {
        let has_work = self.wants_probes(stock, tuning) || stock.has_counts || (stock.has_profile && !stock.has_code);
        let is_affordable = if has_ended { self.credit > 1.0 - MOST_CREDIT } else { self.credit >= USUAL_BUILD };
        self.verdict().is_none() && has_work && is_affordable
    }
}
