//! Giving back what a pilot no longer needs, while its optimized code runs.

use std::collections::BTreeSet;
use std::time::Duration;

use super::round::Rounds;
use super::session::Session;
use crate::error::Result;
use crate::optimizing::meter::Meter;
use crate::optimizing::reclaim::{self, LEAST_SLICE, Reclaimer};
use crate::patching::arena::Owner;

/// A search gets this part of the time while it lasts.
const SEARCH_PART: u32 = 10;

/// It searches only while the layouts are on. Only then is it sure that no patch leads to the instrumented copy, and do
/// new frames show how stacks move.
#[derive(Default)]
pub(super) struct Tidier(Reclaimer);

impl Tidier {
    /// For each tick of watching.
    pub fn step(&mut self, session: &mut Session, rounds: &mut Rounds, meter: &Meter) -> Result<()> {
        let Session { target, layouts, options, .. } = session;
        if !layouts.is_on() {
            self.0 = Reclaimer::default();
            return Ok(());
        }
        let mut in_use = layouts.wanted_owners(target);
        in_use.extend(rounds.wanted_copy(target, options.tuning.copy_life)?.into_iter().chain(meter.owner));
        let dead = self.0.advance(target, &in_use, LEAST_SLICE.max(options.tuning.watch_tick / SEARCH_PART))?;
        give_back(session, rounds, &dead)
    }

    /// For just before leaving. It gives up on a process that is too large or too idle to be searched quickly.
    pub fn finish(&mut self, session: &mut Session, rounds: &mut Rounds, meter: &Meter) -> Result<()> {
        let Session { target, layouts, options, .. } = session;
        self.0 = Reclaimer::default();
        if !layouts.is_on() || rounds.is_unfinished {
            return Ok(());
        }
        rounds.wanted_copy(target, Duration::ZERO)?;
        let in_use: BTreeSet<Owner> = layouts.live_owners().chain(meter.owner).collect();
        let dead = Reclaimer::search_now(target, &in_use, options.tuning.last_search)?;
        give_back(session, rounds, &dead)
    }
}

fn give_back(session: &mut Session, rounds: &mut Rounds, dead: &[Owner]) -> Result<()> {
    if !dead.is_empty() {
        session.layouts.drop_owners(dead);
        rounds.drop_owners(dead);
        reclaim::give_back(&mut session.target, dead)?;
        session.guesses.forget_unused(&session.target);
        session.name_code();
    }
    Ok(())
}
