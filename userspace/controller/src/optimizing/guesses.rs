//! Deoptimization: watching how often the optimized code's guards fail, and giving up the guesses that keep failing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use reopt_rewrite::optimize::{Guess, GuessKind};

use crate::error::Result;
use crate::patching::target::Target;
use crate::record::published::Published;
use crate::report::Deoptimization;

/// Failures per CPU-second that cost less than a hundredth of it.
const HARMLESS_RATE: f64 = 1_000_000.0;
/// The counts are for a second of slowed code. This turns failures in them into a generous rate.
const EXPECTED_TO_RATE: f64 = 20.0;
/// A site whose guess has failed this many times is no longer guessed about.
const STRIKES: u32 = 2;

#[derive(Default)]
pub(crate) struct Guesses {
    /// Each counter's value when it was last read.
    seen: BTreeMap<u64, u64>,
    judged_at: Duration,
    /// The counters that rose too fast in the last period. One burst of failures is not worth a round.
    suspects: BTreeSet<u64>,
    strikes: BTreeMap<(u64, GuessKind), u32>,
    /// By function name.
    failures: BTreeMap<(String, GuessKind), u64>,
}

pub(crate) fn reason(kind: GuessKind) -> &'static str {
    match kind {
        GuessKind::CallTarget => "call target",
        GuessKind::JumpTable => "jump table",
    }
}

impl Guesses {
    /// Reads the counters, if they are due. Returns the guesses that have begun to fail.
    pub fn judge<'a>(
        &mut self,
        target: &Target,
        published: &mut Published,
        live: impl Iterator<Item = &'a [Guess]>,
    ) -> Result<Vec<Guess>> {
        let now = target.process.cpu_time()?;
        let elapsed = now.saturating_sub(self.judged_at);
        if elapsed < target.tuning.guess_period {
            return Ok(Vec::new());
        }
        self.judged_at = now;
        let is_failing = |(guess, failures): &(Guess, u64)| {
            *failures as f64 / elapsed.as_secs_f64() > HARMLESS_RATE + guess.expected_failures as f64 * EXPECTED_TO_RATE
        };
        let mut failing: Vec<Guess> =
            self.read(target, published, live)?.into_iter().filter(is_failing).map(|(guess, _)| guess).collect();
        let earlier = std::mem::replace(&mut self.suspects, failing.iter().map(|guess| guess.counter).collect());
        failing.retain(|guess| earlier.contains(&guess.counter));
        for guess in &failing {
            *self.strikes.entry((guess.site, guess.kind)).or_default() += 1;
        }
        Ok(failing)
    }

    /// Adds up the failures since the last reading, and returns them. Each group's counters are next to each other.
    pub fn read<'a>(
        &mut self,
        target: &Target,
        published: &mut Published,
        live: impl Iterator<Item = &'a [Guess]>,
    ) -> Result<Vec<(Guess, u64)>> {
        let mut recent = Vec::new();
        for group in live {
            let Some(first) = group.iter().map(|guess| guess.counter).min() else { continue };
            let words = target.process.read_vec(first, group.len() * 8)?;
            for guess in group {
                let word = words.as_chunks().0.get((guess.counter - first) as usize / 8);
                let total = word.map_or(0, |word| u64::from_le_bytes(*word));
                let new = total.saturating_sub(self.seen.insert(guess.counter, total).unwrap_or(0));
                if new > 0 {
                    let function = target.modules.function_at(guess.site).map_or(guess.site, |function| function.start);
                    let failures = self.failures.entry((target.modules.describe(function), guess.kind)).or_default();
                    *failures = failures.saturating_add(new);
                    published.guess_failed(target, guess.site, reason(guess.kind), new);
                    recent.push((*guess, new));
                }
            }
        }
        Ok(recent)
    }

    /// Forgets the counters that have been given back, since new ones may get their addresses.
    pub fn forget_unused(&mut self, target: &Target) {
        self.seen.retain(|&counter, _| target.cache.contains(counter));
        self.suspects.retain(|&counter| target.cache.contains(counter));
    }

    pub fn banned(&self) -> BTreeSet<(u64, GuessKind)> {
        self.strikes.iter().filter(|(_, strikes)| **strikes >= STRIKES).map(|(guess, _)| *guess).collect()
    }

    /// Most failures first.
    pub fn totals(&self) -> Vec<Deoptimization> {
        let total = |((function, kind), &count): (&(String, GuessKind), &u64)| Deoptimization {
            function: function.clone(),
            reason: reason(*kind),
            count,
        };
        let mut totals: Vec<Deoptimization> = self.failures.iter().map(total).collect();
        totals.sort_by_key(|total| std::cmp::Reverse(total.count));
        totals
    }
}
