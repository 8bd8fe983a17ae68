//! The CPU time that optimized code has saved, net of what it took to get there.

use std::time::Duration;

#[derive(Clone, Copy, Debug, Default)]
pub struct Savings {
    /// Of the code in use, on the present load.
    speedup: Option<f64>,
    /// The CPU time of optimized code whose speed-up is not known yet.
    unvalued: Duration,
    net_seconds: f64,
    cost_seconds: f64,
}

impl Savings {
    /// For CPU time that was used with optimized code on.
    pub fn work(&mut self, time: Duration) {
        match self.speedup {
            Some(speedup) => self.net_seconds += time.as_secs_f64() * (speedup - 1.0),
            None => self.unvalued += time,
        }
    }

    pub fn pay(&mut self, seconds: f64) {
        self.net_seconds -= seconds;
        self.cost_seconds += seconds;
    }

    /// A figure also values the work since the one before lost its force. With `None`, work that has none is worth nothing.
    pub fn set_speedup(&mut self, speedup: Option<f64>) {
        self.speedup = speedup;
        let unvalued = std::mem::take(&mut self.unvalued);
        self.work(if speedup.is_some() { unvalued } else { Duration::ZERO });
    }

    pub fn cost_seconds(&self) -> f64 {
        self.cost_seconds
    }

    /// Negative until the costs have been earned back.
    pub fn net_seconds(&self) -> f64 {
        self.net_seconds
    }
}
