//! A round: from samples to counts to optimized code that is in use. Or else from a saved profile to that code.

use std::ops::Range;
use std::time::{Duration, Instant};

use reopt_policy::{Outcome, Time};
use reopt_process::PAGE;
use reopt_profile::Profile;
use reopt_rewrite::optimize;

use super::session::Session;
use crate::counting::burst::Bursts;
use crate::counting::outlook;
use crate::counting::profiler::Counts;
use crate::counting::survey::{self, HotCode, Survey};
use crate::error::{Error, Result};
use crate::inspect::explain::decisions;
use crate::inspect::status::Phase;
use crate::optimizing::phases::Finding;
use crate::optimizing::{heat, optimizer, warm};
use crate::patching::arena::Owner;
use crate::patching::target::Target;
use crate::patching::{hooks, libraries};
use crate::report::Progress;

const LOADER_POLL: Duration = Duration::from_millis(10);
const LOADER_PATIENCE: Duration = Duration::from_secs(10);
/// A program that has only just begun gets this long to bind its calls to libraries, which copies can then skip.
const HEAD_START: Duration = Duration::from_millis(50);
/// More counted code than this takes over a second to optimize.
const LARGE_BYTES: u64 = 600 << 10;
/// The share of the work that each stage then holds.
const STAGE_SHARES: [f64; 2] = [0.93, 0.999];

/// What one round leaves for the next, and each of its jobs for the one after.
pub(super) struct Rounds {
    bursts: Bursts,
    survey: Survey,
    copies: Copies,
    is_hooked: bool,
    /// When the instrumented copy was last used, until its counts have been cleared.
    counted_at: Option<Time>,
    /// When the latest began, and the CPU time that the process had used by then.
    pub began: (Time, Duration),
    hot: HotCode,
    /// Why that code is not worth counting.
    obstacle: Option<String>,
    pub counts: Vec<Counts>,
}

/// What the instrumented copy and the layouts were made from.
#[derive(Default)]
struct Copies {
    /// Each module that has copies, by its ID.
    modules: Vec<(usize, Range<u64>)>,
    call_free: bool,
    /// A round broke off, and may have left the instrumented copy half linked.
    is_spoiled: bool,
}

impl Rounds {
    pub fn new(target: &Target) -> Self {
        let (survey, copies, is_hooked, counted_at, began, hot, obstacle, counts) = Default::default();
        let bursts = Bursts::new(target, target.limits.overhead);
        Self { bursts, survey, copies, is_hooked, counted_at, began, hot, obstacle, counts }
    }

    fn begin(&mut self, session: &mut Session) -> Result<()> {
        (session.has_bad_guess, self.began) = (false, (session.target.now(), session.target.process.cpu_time()?));
        if self.is_hooked { session.layouts.switch_off(&mut session.target) } else { Ok(()) }
    }

    pub fn sample(&mut self, session: &mut Session) -> Result<()> {
        self.begin(session)?;
        session.enter(Phase::Sampling);
        let Session { target, watch, options, .. } = session;
        watch.sample_at(target, options.frequency)?;
        self.hot = survey::find_hot_code(target, watch, &mut self.bursts, !self.is_hooked && !options.wait)?;
        session.display.samples += self.hot.samples.len();
        self.obstacle = outlook::obstacle(target, &self.hot.samples).filter(|_| self.hot.trigger_sites.is_empty());
        match self.obstacle.clone().filter(|_| !self.is_hooked && !options.wait) {
            Some(why) => Err(Error::Unsupported { pid: target.process.pid(), why }),
            None => Ok(()),
        }
    }

    fn hook(&mut self, session: &mut Session) -> Result<()> {
        if !self.is_hooked {
            hooks::install(&mut session.target)?;
            if let Some(why) = &session.target.call_free {
                session.note(format!("copying only code that makes no calls: {why}"));
            }
            self.is_hooked = true;
        }
        Ok(())
    }

    /// Starts afresh if a library that has copies has gone, or if copies may no longer make calls.
    pub fn forget_stale_copies(&mut self, session: &mut Session) {
        let (target, call_free) = (&session.target, session.target.call_free.is_some());
        let is_loaded =
            |(id, extent): &(usize, Range<u64>)| target.modules.at(extent.start).is_some_and(|m| m.id == *id);
        let is_stale = session.layouts.are_stale(target) || !self.copies.modules.iter().all(is_loaded);
        if self.copies.is_spoiled || is_stale || self.copies.call_free != call_free {
            (self.survey, self.copies) = Default::default();
            session.layouts.forget();
        }
        self.copies.call_free = call_free;
    }

    fn note_copies(&mut self, target: &Target, is_copied: impl Fn(&Self, &Range<u64>) -> bool) {
        let copied = target.modules.iter().filter(|module| is_copied(self, &module.extent));
        self.copies.modules = copied.map(|module| (module.id, module.extent.clone())).collect();
        self.copies.call_free = target.call_free.is_some();
    }

    /// Counts with the instrumented copy of earlier rounds, adding to it what is new.
    pub fn count(&mut self, session: &mut Session) -> Result<()> {
        session.enter(Phase::Counting);
        session
            .say(Progress::Counting { samples: self.hot.samples.len(), trigger_sites: self.hot.trigger_sites.len() });
        if let Some(why) = self.obstacle.take() {
            self.forget_stale_copies(session);
            outlook::copyable(&mut session.target, &self.hot.samples);
            session.note(format!("counting nothing for now: {why}"));
            session.say(Progress::Counted { functions: 0, pages: 0, steps: 0 });
            self.counts.clear();
            return Ok(());
        }
        self.hook(session)?;
        self.forget_stale_copies(session);
        self.survey.steps = 0;
        self.survey.profiler.reopen(&mut session.target)?;
        let counted = self.survey.count(&mut session.target, &mut session.watch, &mut self.bursts, &self.hot);
        self.counted_at = Some(session.target.now());
        let call_free = self.copies.call_free;
        self.note_copies(&session.target, |rounds, extent| rounds.survey.profiler.has_copies_in(extent));
        self.copies.call_free = call_free;
        self.copies.is_spoiled = !matches!(counted, Ok(_) | Err(Error::Quit | Error::MemoryCap | Error::NearLimit(_)));
        let judged;
        (self.counts, judged) = counted?;
        decisions::save(&session.target, &judged)?;
        let functions = self.counts.iter().filter(|function| !function.counts.blocks.is_empty()).count();
        session.say(Progress::Counted { functions, pages: pages(&self.counts), steps: self.survey.steps });
        Ok(())
    }

    /// The owner of the instrumented copy, for `life` after it has counted. Then its counts are cleared, so it must have
    /// been dismissed.
    pub fn wanted_copy(&mut self, target: &mut Target, life: Duration) -> Result<Option<Owner>> {
        if self.counted_at.is_some_and(|at| target.now() >= at + life) {
            self.survey.profiler.clear_counts(target)?;
            self.counted_at = None;
        }
        Ok(self.counted_at.and(self.survey.profiler.owner))
    }

    /// Forgets the instrumented copy if one of these owners has it.
    pub fn drop_owners(&mut self, owners: &[Owner]) {
        if self.survey.profiler.owner.is_some_and(|owner| owners.contains(&owner)) {
            self.survey = Survey::default();
        }
    }

    /// For leaving, once the instrumented copy has been dismissed.
    pub fn discard_copy(&mut self, target: &mut Target) -> Result<()> {
        self.counted_at = None;
        std::mem::take(&mut self.survey).profiler.discard(target)
    }

    /// Adds the counts to the pilot's profile, and first puts code for them in use if it `installs`.
    pub fn build(&mut self, session: &mut Session, installs: bool) -> Result<Outcome> {
        session.enter(Phase::Optimizing);
        let had_lost = session.has_lost;
        let changed = session.sample_lightly().and_then(|()| Ok(installs && self.install(session)?));
        session.name_code();
        let Session { target, layouts, display, .. } = session;
        // The counts outlive a process that has ended meanwhile.
        if changed.as_ref().err().is_none_or(Error::is_gone) {
            display.profile.add(target, layouts, &self.counts, &self.hot.samples, self.bursts.open_time);
        }
        let (changed, common) = (changed?, heat::common_blocks(self.counts.iter().map(|function| &function.counts)));
        session.phases.learn(target, layouts, Finding { began: self.began.0, hot: &self.hot, common, changed });
        session.watch.take_samples();
        session.watch.triggers.hot.clear();
        Ok(built(session, changed || had_lost))
    }

    /// Returns whether other layouts are live than before.
    fn install(&mut self, session: &mut Session) -> Result<bool> {
        let options = optimizer::options(&session.options, &self.counts);
        let options = optimize::Options { banned: session.guesses.banned(), ..options };
        let had_code = session.layouts.functions() > 0;
        let changed = session.layouts.follow(&mut session.target, &self.counts, &options)?;
        let is_new = changed || session.has_lost || !had_code;
        self.switch_on(session)?;
        announce(session, is_new);
        if had_code && changed {
            session.watch.triggers.hasten();
        }
        Ok(changed)
    }

    pub fn switch_on(&self, session: &mut Session) -> Result<()> {
        session.layouts.switch_on(&mut session.target, |at| self.survey.profiler.origin(at))
    }

    /// For when there is no memory for new code.
    pub fn resume(&self, session: &mut Session) -> Result<Outcome> {
        let had_lost = std::mem::take(&mut session.has_lost);
        session.display.summary.speedup.take_if(|_| had_lost);
        session.sample_lightly()?;
        self.switch_on(session).map(|()| built(session, had_lost))
    }

    /// Nothing is sampled or counted for this.
    pub fn build_from(&mut self, session: &mut Session, profile: &Profile) -> Result<Outcome> {
        self.begin(session)?;
        session.layouts.forget();
        wait_for_loader(session)?;
        session.enter(Phase::Optimizing);
        self.hook(session)?;
        self.counts = warm::counts(&mut session.target, profile);
        self.note_copies(&session.target, |rounds, extent| rounds.counts.iter().any(|it| extent.contains(&it.start)));
        match session.options.cache_size {
            Some(_) => _ = self.install(session)?,
            None => self.install_in_stages(session)?,
        }
        session.name_code();
        if let Err(error) = session.sample_lightly() {
            session.note(format!("the share of time in the cache is not measured: {error}"));
        }
        Ok(built(session, true))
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
            if session.layouts.is_on() {
                session.layouts.switch_off(&mut session.target)?;
            }
            session.layouts.supersede(&mut session.target, draft)?;
            self.switch_on(session)?;
            announce(session, true);
            session.watch.nap(&mut session.target, Duration::ZERO)?;
        }
        Ok(())
    }
}

fn built(session: &Session, is_new: bool) -> Outcome {
    Outcome::Built { has_code: session.layouts.functions() > 0, is_new, learned: false }
}

fn announce(session: &mut Session, is_new: bool) {
    std::mem::take(&mut session.target.notes).into_iter().for_each(|note| session.note(note));
    let (layouts, summary) = (&session.layouts, &mut session.display.summary);
    let (functions, bytes, patches) = (layouts.functions(), layouts.bytes(), layouts.patches());
    (summary.functions_copied, summary.bytes_copied, summary.patches) = (functions, bytes, patches);
    summary.speedup.take_if(|_| is_new);
    session.has_lost = false;
    session.say(if is_new { Progress::Optimized { functions, bytes, patches } } else { Progress::Unchanged });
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

fn pages(counts: &[Counts]) -> usize {
    let blocks = counts.iter().flat_map(|function| &function.counts.blocks);
    blocks.map(|block| block.range.start / PAGE).collect::<rustc_hash::FxHashSet<_>>().len()
}
