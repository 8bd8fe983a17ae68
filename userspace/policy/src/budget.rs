//! The share of the program's time that all our work may cost, as its clients would measure it.
//!
//! Costs and savings are in seconds of the whole service: one that loses a tenth of its speed for a second has paid 0.1 s.

use std::collections::VecDeque;
use std::time::Duration;

use crate::protocol::Time;

/// A cost is known only once it has been paid, and then only roughly, so this much of the allowance is held back.
const RESERVE: f64 = 0.2;
/// This share of what optimized code has saved may be spent again.
const REINVESTED: f64 = 0.6;
/// Each cost is followed by a rest, so that no request meets many. Where the CPUs have time to spare, queues drain quickly,
/// and spending may run at this many times its share. With savings it is no faster than `MOST_PACE`.
const PACE: f64 = 2.5;
const MOST_PACE: f64 = 0.3;
/// A longer rest earns no more credit than one of this length.
const BRIEF: Duration = Duration::from_millis(15);
/// Work that is not urgent gets the first part of the share, or the second of the savings if that is more.
const BRISK: (f64, f64) = (0.5, 0.75);
const LEISURELY: (f64, f64) = (0.4, 0.33);
const LEISURELY_SPAN: Duration = Duration::from_secs(1);
/// What falls within this time shares an entry.
const GRAIN: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Haste {
    /// Most of the gain is still to be had, or the code may be losing.
    #[default]
    Urgent,
    /// The work costs as much at any pace, and adds to the gain once it is done.
    Brisk,
    /// It adds nothing to the gain.
    Leisurely,
}

struct Entry {
    at: Time,
    cost: f64,
    saved: f64,
}

pub struct Budget {
    share: f64,
    window: Duration,
    entries: VecDeque<Entry>,
    /// Since when work has been waiting, and when it last asked.
    waiting: Option<(Time, Time)>,
    /// What has yet to be rested for, as of when, and how much of it goes in a second.
    debt: (f64, Time),
    pace: f64,
    /// The CPUs have no time to spare.
    pub is_saturated: bool,
}

impl Budget {
    /// `share` of any `window`. One or more is no limit.
    pub fn new(share: f64, window: Duration) -> Self {
        let (entries, waiting, debt, is_saturated) = Default::default();
        Self { share, window, entries, waiting, debt, pace: share, is_saturated }
    }

    pub fn share(&self) -> f64 {
        self.share
    }

    /// What has been paid counts against the new share too.
    pub fn set_share(&mut self, share: f64) {
        self.share = share;
    }

    /// `saved` is negative for code that loses.
    pub fn note(&mut self, now: Time, cost: f64, saved: f64) {
        self.debt = ((self.debt_at(now) + cost).min(self.pace * self.window.as_secs_f64()), now);
        match self.entries.back_mut().filter(|last| now < last.at + GRAIN) {
            Some(last) => (last.cost, last.saved) = (last.cost + cost, last.saved + saved),
            None => self.entries.push_back(Entry { at: now, cost, saved }),
        }
        while self.entries.pop_front_if(|first| now > first.at + self.window.max(LEISURELY_SPAN)).is_some() {}
    }

    fn debt_at(&self, now: Time) -> f64 {
        let rested = now.saturating_sub(self.debt.1).as_secs_f64();
        (self.debt.0 - rested * self.pace).max(-self.pace * BRIEF.as_secs_f64())
    }

    /// What was paid and saved within `span`, as shares of it.
    fn rates(&self, now: Time, span: Duration) -> (f64, f64) {
        let recent = self.entries.iter().rev().take_while(|entry| now < entry.at + span);
        let (cost, saved) = recent.fold((0.0, 0.0), |(cost, saved), entry| (cost + entry.cost, saved + entry.saved));
        (cost / span.as_secs_f64(), saved.max(0.0) / span.as_secs_f64())
    }

    /// Whether a few milliseconds may be spent now.
    pub fn allows(&mut self, now: Time, haste: Haste) -> bool {
        let since = self.waiting.filter(|&(_, asked)| now < asked + LEISURELY_SPAN).map_or(now, |(since, _)| since);
        // All that is left then is the cost of waiting itself, which only the end of the work can stop.
        if now > since + self.window + BRIEF {
            self.entries.clear();
            self.debt = (0.0, now);
        }
        let has_room = self.has_room(now, haste);
        self.waiting = (!has_room).then_some((since, now));
        has_room
    }

    fn has_room(&mut self, now: Time, haste: Haste) -> bool {
        let [(cost, saved), (lately, gain)] = [self.window, LEISURELY_SPAN].map(|span| self.rates(now, span));
        let (usable, earned) = (self.share * (1.0 - RESERVE), gain * REINVESTED);
        let pace = if self.is_saturated { usable } else { self.share * PACE } + earned;
        (self.debt, self.pace) = ((self.debt_at(now), now), pace.min(MOST_PACE.max(self.share)));
        let parts = match haste {
            Haste::Urgent => None,
            Haste::Brisk => Some(BRISK),
            Haste::Leisurely => Some(LEISURELY),
        };
        let is_paced = self.debt.0 <= 0.0
            && parts.is_none_or(|(of_share, of_gain)| lately < f64::max(self.share * of_share, gain * of_gain));
        self.share >= 1.0 || (is_paced && cost < usable + saved * REINVESTED)
    }
}
