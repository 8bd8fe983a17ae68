//! The share of the program's time that profiling may cost.

use std::collections::VecDeque;
use std::time::Duration;

use crate::protocol::Time;

/// What a sample costs in a virtual machine with no counters. Elsewhere it is less.
const SAMPLE_COST: Duration = Duration::from_micros(20);
/// Between bursts, sampling gets this share of the allowance.
const SAMPLING_SHARE: f64 = 0.1;
/// The share of a burst that is taken to be lost, unless more of its samples than this are in probes.
const LEAST_LOSS: f64 = 0.75;
/// Fewer samples than this say nothing about that.
const LEAST_SAMPLES: usize = 20;
/// Far beyond any limit that could bind.
const MOST_SHARE: f64 = 1000.0;

pub struct Budget {
    window: Duration,
    allowance: Duration,
    /// The share of the last burst that was lost.
    loss: f64,
    /// When each recent cost was paid.
    costs: VecDeque<(Time, Duration)>,
    /// Until when sampling has been charged.
    sampled: Time,
}

impl Budget {
    /// `share` of any `window`.
    pub fn new(share: f64, window: Duration) -> Self {
        let share = if share > 0.0 { share.min(MOST_SHARE) } else { 0.0 };
        Self { window, allowance: window.mul_f64(share), loss: LEAST_LOSS, costs: VecDeque::new(), sampled: Time::ZERO }
    }

    /// The samples a second that can be afforded between bursts.
    pub fn resting_rate(&self) -> u64 {
        let share = self.allowance.div_duration_f64(self.window);
        if share < 1.0 { (share * SAMPLING_SHARE / SAMPLE_COST.as_secs_f64()) as u64 } else { u64::MAX }
    }

    pub fn charge(&mut self, now: Time, cost: Duration) {
        self.costs.extend((!cost.is_zero()).then_some((now, cost)));
    }

    /// For the samples that start a round. `parallelism` is the CPU time that the program uses per second.
    pub fn charge_samples(&mut self, now: Time, samples: usize, parallelism: f64) {
        self.sampled = now;
        self.charge(now, SAMPLE_COST.mul_f64(samples as f64 / parallelism.max(1.0)));
    }

    pub fn charge_burst(&mut self, now: Time, length: Duration, samples: usize, in_probes: usize) {
        if samples >= LEAST_SAMPLES {
            self.loss = LEAST_LOSS.max(in_probes.min(samples) as f64 / samples as f64);
        }
        self.charge(now, length.mul_f64(self.loss));
    }

    /// How long a burst of up to `wanted` may be now. `None` if it is to wait, since the rest is not worth a burst.
    pub fn grant(&mut self, now: Time, wanted: Duration) -> Option<Duration> {
        let unpaid = now.saturating_sub(std::mem::replace(&mut self.sampled, now));
        self.charge(now, self.allowance.mul_f64(SAMPLING_SHARE * unpaid.div_duration_f64(self.window).min(1.0)));
        self.costs.retain(|(paid, _)| now.saturating_sub(*paid) < self.window);
        let available = self.allowance.saturating_sub(self.costs.iter().map(|(_, cost)| *cost).sum());
        let needed = wanted.min(self.allowance).mul_f64(self.loss).min(self.allowance / 4);
        (available >= needed && !available.is_zero()).then(|| wanted.min(available.div_f64(self.loss)))
    }
}
