//! Optimized code for which nothing is counted: from a saved profile, or from the pilot's family.

use std::ops::Range;
use std::time::{Duration, Instant};

use reopt_policy::Outcome;
use reopt_profile::Profile;

use super::{Rounds, Session, announce, built};
use crate::counting::profiler::Counts;
use crate::engine::shared::SharedCode;
use crate::error::{Error, Result};
use crate::inspect::status::Phase;
use crate::optimizing::pool::Fresh;
use crate::optimizing::{heat, optimizer, warm};
use crate::patching::libraries;

/// The share of the samples that a stored profile must have counts for.
const LEAST_KNOWN: f64 = 0.5;
const LOADER_POLL: Duration = Duration::from_millis(10);
const LOADER_PATIENCE: Duration = Duration::from_secs(10);
/// A program that has only just begun gets this long to bind its calls to libraries, which copies can then skip.
const HEAD_START: Duration = Duration::from_millis(50);
/// More counted code than this takes over a second to optimize.
const LARGE_BYTES: u64 = 600 << 10;
/// The share of the work that each stage then holds.
const STAGE_SHARES: [f64; 2] = [0.93, 0.999];

impl Rounds {
    /// Gives a lone process the code of a stored profile, if that knows most of what it has just been seen to run.
    pub(super) fn start_from_store(&mut self, session: &mut Session, code: &SharedCode) -> Result<()> {
        let known = warm::share_counted(&session.target.modules, &code.profile, &self.hot.samples);
        if known >= LEAST_KNOWN && self.obstacle.is_none() {
            session.note("starting from the stored profile".into());
            session.enter(Phase::Optimizing);
            session.watch.rest();
            self.take_over(session, code)?;
            session.name_code();
            announce(session, true);
        }
        Ok(())
    }

    /// Gives a pilot the code that its siblings have, or would have.
    pub(super) fn take_over(&mut self, session: &mut Session, code: &SharedCode) -> Result<()> {
        self.hook(session)?;
        let layouts = code.layouts(&mut session.target, &session.options)?;
        self.counts = warm::counts(&mut session.target, &code.profile);
        let time = code.profile.duration.zip(code.profile.duty_cycle).and_then(|(lasted, duty)| {
            Duration::try_from_secs_f64(lasted.as_secs_f64() * duty).ok().filter(|time| !time.is_zero())
        });
        let shares = std::mem::replace(&mut session.layouts, layouts).shares;
        session.layouts.shares = shares;
        let time = time.unwrap_or(Duration::from_secs(1));
        session.layouts.seed(&session.target, Fresh { counts: &self.counts, time, is_new_load: true });
        self.note_copies(&session.target, |rounds, extent| rounds.counts.iter().any(|it| extent.contains(&it.start)));
        self.switch_on(session)
    }

    pub fn build_from(&mut self, session: &mut Session, profile: &Profile) -> Result<Outcome> {
        self.must_withdraw = true;
        self.begin(session)?;
        session.layouts.forget();
        wait_for_loader(session)?;
        session.enter(Phase::Optimizing);
        if let Some(code) = session.inherited.take() {
            self.take_over(session, &code)?;
            announce(session, true);
        } else {
            self.hook(session)?;
            (self.counts, self.counted_time) = (warm::counts(&mut session.target, profile), Duration::from_secs(1));
            let has_counts =
                |rounds: &Self, extent: &Range<u64>| rounds.counts.iter().any(|it| extent.contains(&it.start));
            self.note_copies(&session.target, has_counts);
            match session.options.cache_size {
                Some(_) => _ = self.install(session)?,
                None => self.install_in_stages(session)?,
            }
        }
        session.name_code();
        if let Err(error) = session.sample_lightly() {
            session.note(format!("the share of time in the cache is not measured: {error}"));
        }
        Ok(built(session, true, false))
    }

    /// A large program gets its densest code first, and runs that while the whole is made.
    fn install_in_stages(&self, session: &mut Session) -> Result<()> {
        let is_large = self.counts.iter().map(|function| heat::size(&function.counts)).sum::<u64>() > LARGE_BYTES;
        let stages: Vec<Vec<&Counts>> = match is_large {
            true => STAGE_SHARES.iter().map(|&share| warm::densest(&self.counts, share)).collect(),
            false => vec![self.counts.iter().collect()],
        };
        let options = optimizer::options(&session.options, &self.counts);
        for functions in stages {
            let draft = optimizer::draft(&mut session.target, &functions, &options)?;
            session.layouts.supersede(&mut session.target, draft)?;
            session.layouts.switch_on(&mut session.target, |_| None)?;
            announce(session, true);
            session.watch.nap(&mut session.target, Duration::ZERO)?;
        }
        Ok(())
    }
}

fn wait_for_loader(session: &mut Session) -> Result<()> {
    let (began, target) = (Instant::now(), &mut session.target);
    loop {
        libraries::catch_up(target)?;
        let age = reopt_process::Facts::of(target.process.pid()).map(|facts| facts.age());
        if age.is_none_or(|age| age >= HEAD_START) && libraries::are_relocated(target)? {
            return Ok(());
        }
        if began.elapsed() > LOADER_PATIENCE {
            return Err(Error::Starting);
        }
        session.watch.nap(target, LOADER_POLL)?;
    }
}
