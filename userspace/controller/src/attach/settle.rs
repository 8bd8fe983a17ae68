//! Watching optimized code until it is time for another round.

use std::time::{Duration, Instant};

use super::Run;
use crate::{Progress, Result, guesses};

pub(super) const TICK: Duration = Duration::from_millis(250);
/// How often to look for libraries that have come or gone.
const REFRESH_TIME: Duration = Duration::from_secs(2);

impl Run<'_> {
    fn guesses_fail(&mut self) -> Result<bool> {
        let failing = self.guesses.judge(&self.subject, &mut self.published, self.traces.guesses())?;
        for guess in &failing {
            self.traces.discredit(guess);
            let (reason, place) = (guesses::reason(guess.kind), self.subject.modules.describe(guess.site));
            (self.report)(Progress::Note(format!(
                "the guess about a {reason} in {} keeps failing",
                place.escape_debug()
            )));
        }
        Ok(!failing.is_empty())
    }

    /// Watches until the program has moved on.
    pub(super) fn settle(&mut self) -> Result<()> {
        let mut refreshed = Instant::now();
        loop {
            self.watch.nap(&mut self.subject, TICK)?;
            self.phases.note(&self.subject, &self.traces, &self.watch.take_samples());
            let sites = std::mem::take(&mut self.watch.triggers.hot);
            if self.watch.sampler.is_none() {
                self.phases.note_triggers(&self.traces, &sites);
            }
            if refreshed.elapsed() > REFRESH_TIME {
                self.subject.refresh(|range| self.traces.has_copies_in(range))?;
                refreshed = Instant::now();
            }
            if !self.is_capped && (self.guesses_fail()? || self.phases.wants_round()) {
                self.watch.triggers.hot = sites;
                return Ok(());
            }
        }
    }
}
