//! A wait that grows fourfold each time.

use std::time::Duration;

use crate::protocol::Time;

#[derive(Clone, Debug)]
pub(crate) struct Backoff {
    until: Time,
    first: Duration,
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { until: Time::ZERO, first, next: first, longest }
    }

    pub fn is_over(&self, now: Time) -> bool {
        now >= self.until
    }

    /// Returns how long the wait is.
    pub fn begin(&mut self, now: Time) -> Duration {
        let wait = self.next.min(self.longest);
        (self.until, self.next) = (now + wait, wait * 4);
        wait
    }

    /// Makes this wait last until it is shortened.
    pub fn suspend(&mut self) {
        self.until = Time::MAX;
    }

    /// Shortens this wait, and no later one.
    pub fn end_by(&mut self, time: Time) {
        self.until = self.until.min(time);
    }

    pub fn reset(&mut self) {
        (self.until, self.next) = (Time::ZERO, self.first);
    }
}
