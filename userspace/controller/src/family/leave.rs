//! Restoring a whole family while it goes on forking.

use std::time::{Duration, Instant};

use reopt_process::{Facts, ProcessError};
use rustc_hash::FxHashSet;

use super::member::{self, State};
use super::{Family, Keeper, Mode, has_gone};
use crate::status::Phase;
use crate::{Error, Result};

/// A debugger may hold a member just now.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// A patched process can fork and end between a scan and our look at it, so one scan that finds nothing is too few.
const CLEAN_SCANS: usize = 2;

impl Family {
    fn land_pilots(&mut self, keeper: &mut dyn Keeper) {
        self.pilots.iter_mut().for_each(|pilot| pilot.recall());
        for mut pilot in std::mem::take(&mut self.pilots) {
            self.hear_pilot(&mut pilot, keeper);
            self.land(pilot, keeper);
        }
    }

    /// Leaves every member with its build's code.
    pub(super) fn keep(&mut self, keeper: &mut dyn Keeper) {
        self.land_pilots(keeper);
        // Processes that start meanwhile must not keep us.
        self.notice_deaths(keeper);
        while self.do_a_job(keeper) {}
        let publishers = self.members.values_mut().filter_map(|member| member.status.as_mut());
        publishers.for_each(|publisher| publisher.leave(Phase::Kept));
    }

    /// Restores every process that may hold our patches. Returns how many did, and how many patches they held.
    pub fn leave(&mut self, keeper: &mut dyn Keeper) -> Result<(usize, usize)> {
        self.land_pilots(keeper);
        for (&pid, member) in &mut self.members {
            if matches!(member.state, State::Unknown) {
                // It may have an earlier controller's patches.
                self.census.touch(pid, member.facts.start_ticks);
            }
            member.release(State::Unknown);
        }
        let left = self.restore_all(false);
        self.save_roster(keeper);
        left
    }

    /// With `matches_too`, also every process that matches a rule, and all that those have forked.
    pub(super) fn restore_all(&mut self, matches_too: bool) -> Result<(usize, usize)> {
        let (mut done, mut totals, mut clean_scans) = (FxHashSet::default(), (0, 0), 0);
        let (mut last_progress, mut hopeless) = (Instant::now(), None);
        while clean_scans < CLEAN_SCANS {
            self.life_events.iter().flat_map(|events| events.drain()).for_each(|event| self.census.hear(event));
            self.census.scan(true);
            let matches = self.census.matches().filter(|seen| matches_too && self.census.mode(seen) != Some(Mode::Off));
            for pid in matches.map(|seen| seen.facts.pid).collect::<Vec<_>>() {
                self.census.touch_with_heirs(pid);
            }
            let suspects = self.census.seen.values().filter(|seen| seen.touched.is_some() && seen.facts.has_program);
            let mut suspects: Vec<Facts> = suspects.map(|seen| seen.facts.clone()).collect();
            suspects.retain(|facts| !done.contains(&(facts.pid, facts.start_ticks)) && !facts.borrows_memory());
            suspects.sort_unstable_by_key(|facts| (facts.start_ticks, facts.pid));
            let mut failure = None;
            clean_scans += 1;
            for facts in suspects {
                match member::hold(&facts).and_then(|held| member::undo(&held, &self.settings.options, &mut self.cost))
                {
                    Ok(0) => {}
                    Ok(patches) => {
                        (totals, clean_scans, last_progress) = ((totals.0 + 1, totals.1 + patches), 0, Instant::now());
                    }
                    Err(error) if has_gone(&error) || Facts::of(facts.pid).is_none_or(|now| !now.is_same(&facts)) => {}
                    // It is another controller's now.
                    Err(Error::Controlled(_)) if !matches_too => {}
                    Err(error @ (Error::Controlled(_) | Error::Process(ProcessError::PtraceDenied { .. }))) => {
                        hopeless = hopeless.or(Some(error));
                    }
                    Err(error) => {
                        failure = failure.or(Some(Error::NotRestored { pid: facts.pid, cause: error.into() }));
                        continue;
                    }
                }
                done.insert((facts.pid, facts.start_ticks));
            }
            match failure {
                Some(error) if last_progress.elapsed() > PATIENCE => return Err(error),
                Some(_) => {
                    clean_scans = 0;
                    std::thread::sleep(RETRY_AFTER);
                }
                None => {}
            }
        }
        self.census.seen.values_mut().for_each(|seen| seen.touched = None);
        hopeless.map_or(Ok(totals), Err)
    }
}
