//! `attach` and `detach` for a family.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use reopt_profile::Profile;

use super::{Event, Family, Happening, Keeper, Overview, Rule, Settings, member};
use crate::{Ending, Error, Options, Progress, Result, warm};

/// Shorter than a service's, since new programs should not wait long for their code.
const TICK: Duration = Duration::from_millis(100);

pub struct Outcome {
    pub ending: Ending,
    pub overview: Overview,
    /// All that the pilots have counted.
    pub profile: Option<Profile>,
}

impl<F: FnMut(Event)> Keeper for F {
    fn hear(&mut self, event: Event) {
        self(event);
    }
}

/// Follows the processes that match `rule`. `wait` is to wait for up to the given time, and says when to leave.
pub fn attach(
    rule: Rule,
    options: &Options,
    wait: &mut dyn FnMut(Duration) -> bool,
    mut report: &mut dyn FnMut(Event),
) -> Result<Outcome> {
    let (began, is_tree) = (Instant::now(), rule.process.is_some());
    let mut family = Family::new(Settings { rules: vec![rule], options: options.clone(), max_processes: usize::MAX });
    family.check_present(&mut report)?;
    let ending = loop {
        let has_worked = family.step(&mut report);
        if is_tree && family.census.matches().next().is_none() {
            break Ending::TargetGone;
        }
        let has_optimized = family.builds.values().any(|build| build.processes > 0);
        let is_done = match options.duration {
            Some(duration) => began.elapsed() >= duration,
            None => {
                options.keep && has_optimized && family.pilots.is_empty() && !family.has_jobs() && family.has_met_all()
            }
        };
        if is_done || wait(if has_worked { Duration::ZERO } else { TICK }) {
            break if options.keep && has_optimized { Ending::Kept } else { Ending::Restored };
        }
    };
    match ending {
        Ending::Kept => family.keep(&mut report),
        _ => _ = family.leave(&mut report)?,
    }
    let mut profiles = family.builds.values().filter_map(|build| build.counted.as_deref());
    let mut profile = profiles.next().cloned();
    for one in profiles {
        // All are instrumented, which is all that merging asks.
        let _ = profile.as_mut().map(|all| all.merge(one, NonZeroU64::MIN));
    }
    Ok(Outcome { ending, overview: family.overview(), profile })
}

/// Restores every process that matches `rule`, and all that those have forked. Returns how many had patches, and how
/// many patches they had.
pub fn detach(rule: Rule) -> Result<(usize, usize)> {
    Family::new(Settings { rules: vec![rule], ..Settings::default() }).restore_all(true)
}

impl Family {
    /// Fails if there are matches and all are beyond reach, another controller's, or of other builds than the profile.
    /// With `wait`, the right build may be still to come.
    fn check_present(&mut self, keeper: &mut dyn Keeper) -> Result<()> {
        self.census.scan(true);
        let check = |facts: &reopt_process::Facts| {
            let target = member::hold(facts)?;
            drop(crate::journal::Journal::open(&target)?);
            let profile = self.settings.options.profile.as_ref().filter(|_| !self.settings.options.wait);
            profile.map_or(Ok(()), |profile| warm::check_profile(profile, facts.pid))
        };
        let mut present: Vec<_> = self.census.matches().map(|seen| &seen.facts).collect();
        present.sort_unstable_by_key(|facts| (facts.start_ticks, facts.pid));
        let mut first_error = None;
        for facts in present {
            match check(facts) {
                Ok(()) => return Ok(()),
                Err(error) if super::has_gone(&error) => {}
                // The oldest speaks for its family: the others may be too young to have been claimed.
                Err(error @ Error::Controlled(_)) if first_error.is_none() => return Err(error),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        if first_error.is_none() {
            let what = Happening::Progress(Progress::Note("no process matches yet; waiting for one".into()));
            keeper.hear(Event { pid: 0, name: String::new(), build_id: String::new(), what });
        }
        first_error.map_or(Ok(()), Err)
    }

    /// Whether every match is a member, or was forked late enough to have had a member's code from birth.
    fn has_met_all(&self) -> bool {
        let latest = self.members.values().filter_map(|member| self.census.seen.get(&member.facts.pid)?.touched).max();
        self.census.matches().all(|seen| {
            let pid = seen.facts.pid;
            self.members.contains_key(&pid)
                || self.strangers.contains_key(&pid)
                || Some(seen.facts.start_ticks) > latest
        })
    }
}
