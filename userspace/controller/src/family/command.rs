//! `attach` and `detach` for a family.

use std::num::NonZeroU64;
use std::os::fd::AsFd;
use std::time::Instant;

use reopt_process::ExecFeed;
use reopt_profile::Profile;

use super::following::{self, Family, Settings};
use super::rule::Rule;
use crate::engine::Wait;
use crate::engine::events::{Event, EventKind, Host, Overview};
use crate::error::{Error, Result};
use crate::launches::program::Tally;
use crate::launches::supervisor::Source;
use crate::optimizing::warm;
use crate::options::Options;
use crate::patching::journal::Journal;
use crate::report::{Ending, Progress};
use crate::stored::store::{Kind, Store};

pub struct Outcome {
    pub ending: Ending,
    pub overview: Overview,
    /// All that the pilots have counted.
    pub profile: Option<Profile>,
    /// Of the programs that were started meanwhile, if there is a store.
    pub programs: Vec<Tally>,
}

/// Keeps the family's profiles in the store, if there is one.
struct Keeper<'a> {
    store: Option<&'a Store>,
    /// Whoever names a running process wants it optimized, whatever has happened to its build before.
    heeds_blocks: bool,
    report: &'a mut dyn FnMut(Event),
}

impl Keeper<'_> {
    fn complain(&mut self, build_id: &str, error: Error) {
        let what = EventKind::Dropped(error.to_string());
        (self.report)(Event::new(0, "", build_id, what));
    }
}

impl Host for Keeper<'_> {
    fn hear(&mut self, event: Event) {
        if let (Some(store), EventKind::Profiled(_)) = (self.store, &event.what) {
            // That only lets later commands evict it.
            let _ = store.claim(&event.build_id);
        }
        let keep = |store: &Store| if store.hear(&event)? { store.evict(false).map(drop) } else { Ok(()) };
        self.store.map(keep).and_then(Result::err).into_iter().for_each(|error| self.complain(&event.build_id, error));
        (self.report)(event);
    }

    fn stored_profile(&mut self, build_id: &str) -> Option<Profile> {
        let store = self.store.filter(|store| !store.has(build_id, Kind::Blocked))?;
        store.load_profile(build_id).map_err(|error| self.complain(build_id, error)).ok()?
    }

    fn is_blocked(&self, build_id: &str) -> bool {
        self.heeds_blocks && self.store.is_some_and(|store| store.has(build_id, Kind::Blocked))
    }
}

/// Follows the processes that match `rule`. With a `feed`, that is the tree of a command that has only just started.
pub fn attach(
    rule: Rule,
    feed: Option<ExecFeed>,
    options: &Options,
    wait: Wait,
    report: &mut dyn FnMut(Event),
) -> Result<Outcome> {
    reopt_process::kernel::check()?;
    let (began, is_tree) = (Instant::now(), rule.process.is_some());
    let source = rule.process.zip(feed).map(|((pid, _), feed)| Source::Command(pid, feed));
    let (is_new, mut report) =
        (source.is_some(), Keeper { store: options.store.as_deref(), heeds_blocks: source.is_some(), report });
    let mut family = Family::new(Settings {
        rules: vec![rule],
        options: options.clone(),
        max_processes: usize::MAX,
        is_killed: false,
    })?;
    if !is_new {
        check_present(&mut family, &mut report)?;
    }
    family.launches.start(source, &family.settings.rules, options)?;
    let ending = loop {
        family.step(&mut report);
        if is_tree && family.records.census.matches().next().is_none() {
            break Ending::TargetGone;
        }
        let policy = family.engine.policy();
        let is_done = match options.duration {
            Some(duration) => began.elapsed() >= duration,
            None => options.keep && policy.has_verdict() && policy.is_settled() && has_met_all(&family),
        };
        if is_done || wait(family.as_fd(), family.period()) {
            break if options.keep && policy.has_code_to_keep() { Ending::Kept } else { Ending::Restored };
        }
    };
    match ending {
        Ending::Kept => family.keep(&mut report),
        _ => _ = family.leave(&mut report)?,
    }
    let mut profiles = family.engine.counted();
    let mut profile = profiles.next().cloned();
    for one in profiles {
        // All are instrumented, which is all that merging asks.
        let _ = profile.as_mut().map(|all| all.merge(one, NonZeroU64::MIN));
    }
    Ok(Outcome { ending, overview: family.overview(), profile, programs: family.launches.tallies() })
}

/// Restores every process that matches `rule`, and all that those have forked. Returns how many had patches, and how
/// many patches they had.
pub fn detach(rule: Rule) -> Result<(usize, usize)> {
    Family::new(Settings { rules: vec![rule], ..Settings::default() })?.restore_all(true, &mut |_| {})
}

/// Fails if there are matches and all are beyond reach, another controller's, or of other builds than the profile.
/// With `wait`, the right build may be still to come.
fn check_present(family: &mut Family, host: &mut dyn Host) -> Result<()> {
    family.records.census.scan(true);
    let check = |facts: &reopt_process::Facts| {
        let process = following::hold(facts)?;
        drop(Journal::open(&process)?);
        let profile = family.settings.options.profile.as_ref().filter(|_| !family.settings.options.wait);
        profile.map_or(Ok(()), |profile| warm::check_profile(profile, facts.pid))
    };
    let mut present: Vec<_> = family.records.census.matches().map(|seen| &seen.facts).collect();
    present.sort_unstable_by_key(|facts| (facts.start_ticks, facts.pid));
    let mut first_error = None;
    for facts in present {
        match check(facts) {
            Ok(()) => return Ok(()),
            Err(error) if error.is_gone() => {}
            // The oldest speaks for its family: the others may be too young to have been claimed.
            Err(error @ Error::Controlled(_)) if first_error.is_none() => return Err(error),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    if first_error.is_none() {
        let what = EventKind::Progress(Progress::Note("no process matches yet; waiting for one".into()));
        host.hear(Event::new(0, "", "", what));
    }
    first_error.map_or(Ok(()), Err)
}

/// Whether every match is a member, or was forked late enough to have had a member's code from birth.
fn has_met_all(family: &Family) -> bool {
    let latest = family
        .engine
        .members
        .values()
        .filter_map(|member| family.records.census.seen.get(&member.facts.pid)?.touched)
        .max();
    family.records.census.matches().all(|seen| {
        let pid = seen.facts.pid;
        family.engine.members.contains_key(&pid)
            || family.strangers.contains_key(&pid)
            || Some(seen.facts.start_ticks) > latest
    })
}
