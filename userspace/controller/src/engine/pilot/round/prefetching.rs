//! The part of a round that gives prefetches to the loops which wait for memory.

use reopt_rewrite::optimize::{Options, Pass, Stalls};

use super::{Rounds, Session};
use crate::error::Result;
use crate::patching::target::Target;

impl Rounds {
    /// What the round's samples and the earlier ones show, and whether that is worth new code by itself.
    pub(super) fn stalls(&self, session: &mut Session) -> Result<(Stalls, bool)> {
        let Session { target, layouts, prefetches, options, .. } = session;
        // Trying them takes code for the whole working set.
        if options.disabled_passes.contains(&Pass::Prefetch) || options.cache_size.is_some() {
            return Ok((Stalls::default(), false));
        }
        let samples: Vec<u64> = self.hot.samples.iter().map(|it| layouts.origin(it.ip).unwrap_or(it.ip)).collect();
        let is_urgent = prefetches.note(target, layouts, &samples, (&self.counts, self.counted_time))?;
        Ok((prefetches.stalls(true), is_urgent))
    }

    /// If the code in use has dials: finds their distances, and replaces it by code that has those built in.
    pub(super) fn try_prefetches(&mut self, session: &mut Session, options: Options) -> Result<()> {
        let (dials, window) = (session.layouts.dials(), session.options.tuning.trial_slice * 2);
        if dials.is_empty() {
            return Ok(());
        }
        let Session { target, watch, prefetches, .. } = session;
        for (site, distance, gain) in
            prefetches.range(target, &dials, |target: &mut Target| watch.nap(target, window))?
        {
            let (place, gain) = (session.target.modules.describe(site), gain.estimate);
            let place = place.escape_debug();
            session
                .note(format!("a loop in {place} runs {gain:.2}x as fast with a prefetch {distance} iterations ahead"));
        }
        let options = Options { stalls: session.prefetches.stalls(false), ..options };
        session.layouts.remake(&mut session.target, &options)?;
        self.switch_on(session)
    }
}
