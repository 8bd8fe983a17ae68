//! A round: from samples to counts to optimized code that is in use.

mod prefetching;
mod warm_start;

use std::ops::Range;
use std::time::Duration;

use reopt_policy::{Haste, Outcome, Time};
use reopt_process::PAGE;
use reopt_rewrite::optimize;

use super::session::Session;
use crate::counting::burst::Bursts;
use crate::counting::hot_code::{self, HotCode};
use crate::counting::outlook;
use crate::counting::profiler::{self, Counts, FEW_MODULES};
use crate::counting::survey::{Counted, Effort, Survey};
use crate::error::{Error, Result};
use crate::inspect::explain::decisions;
use crate::inspect::status::Phase;
use crate::optimizing::phases::Finding;
use crate::optimizing::pool::Fresh;
use crate::optimizing::{heat, optimizer};
use crate::patching::arena::Owner;
use crate::patching::patcher::Layer;
use crate::patching::target::Target;
use crate::patching::{hooks, restore};
use crate::report::Progress;

/// What one round leaves for the next, and each of its jobs for the one after.
pub(super) struct Rounds {
    bursts: Bursts,
    survey: Survey,
    copies: Copies,
    is_hooked: bool,
    /// When the instrumented copy was last used, until its counts have been cleared.
    counted_at: Option<Time>,
    /// When the latest began.
    began: Time,
    series: Series,
    /// How long the latest counts took.
    counted_time: Duration,
    /// A job has failed, and may have left the optimized code in any state.
    pub must_withdraw: bool,
    /// Patches may lead to the instrumented copy.
    pub is_unfinished: bool,
    hot: HotCode,
    /// Why that code is not worth counting.
    obstacle: Option<String>,
    pub counts: Vec<Counts>,
}

/// The rounds on one load.
#[derive(Default)]
struct Series {
    done: usize,
    /// Another is wanted at once.
    is_partial: bool,
    /// The latest was one such.
    is_sequel: bool,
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
        let (series, counted_time, must_withdraw, is_unfinished) = Default::default();
        let bursts = Bursts::new(target.tuning.burst_time);
        Self {
            bursts,
            survey,
            copies,
            is_hooked,
            counted_at,
            began,
            series,
            counted_time,
            must_withdraw,
            is_unfinished,
            hot,
            obstacle,
            counts,
        }
    }

    /// The next round is the first on its load.
    pub fn start_over(&mut self) {
        (self.series.done, self.series.is_partial) = (0, false);
    }

    pub fn switch_off(&mut self, session: &mut Session) -> Result<()> {
        self.survey.profiler.remove_taps(&mut session.target)?;
        session.layouts.switch_off(&mut session.target)
    }

    pub fn restore(&mut self, target: &mut Target) -> Result<()> {
        // A tap that stays is in code that is retired.
        let _ = self.survey.profiler.remove_taps(target);
        target.set_tapped(false);
        restore::restore(target)
    }

    fn begin(&mut self, session: &mut Session) -> Result<()> {
        (session.has_bad_guess, self.began, self.series.is_sequel) =
            (false, session.target.now(), self.series.is_partial);
        if self.must_withdraw && self.is_hooked {
            self.switch_off(session)?;
            self.start_over();
        }
        self.must_withdraw = false;
        session.target.purse.haste =
            if self.series.done == 0 || self.series.is_partial { Haste::Urgent } else { Haste::Brisk };
        Ok(())
    }

    pub fn sample(&mut self, session: &mut Session) -> Result<()> {
        self.begin(session)?;
        if let Some(code) = session.inherited.take_if(|_| session.layouts.shares) {
            self.take_over(session, &code)?;
        }
        session.enter(Phase::Sampling);
        let Session { target, watch, options, .. } = session;
        watch.sample_at(target, options.frequency)?;
        self.hot = hot_code::find(target, watch, &mut self.bursts, !self.is_hooked && !options.wait)?;
        session.display.samples += self.hot.samples.len();
        self.obstacle = outlook::obstacle(target, &self.hot.samples).filter(|_| self.hot.trigger_sites.is_empty());
        match self.obstacle.clone().filter(|_| !self.is_hooked && !options.wait) {
            Some(why) => return Err(Error::Unsupported { pid: target.process.pid(), why }),
            None => self.forget_stale_copies(session)?,
        }
        session.inherited.take().map_or(Ok(()), |code| self.start_from_store(session, &code))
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
    pub fn forget_stale_copies(&mut self, session: &mut Session) -> Result<()> {
        let (target, call_free) = (&session.target, session.target.call_free.is_some());
        let is_loaded =
            |(id, extent): &(usize, Range<u64>)| target.modules.at(extent.start).is_some_and(|m| m.id == *id);
        let is_stale = session.layouts.are_stale(target) || !self.copies.modules.iter().all(is_loaded);
        if self.copies.is_spoiled || is_stale || self.copies.call_free != call_free {
            if self.is_hooked {
                self.switch_off(session)?;
            }
            (self.survey, self.copies) = Default::default();
            session.layouts.forget();
            session.prefetches = Default::default();
            self.start_over();
        }
        self.copies.call_free = call_free;
        Ok(())
    }

    fn note_copies(&mut self, target: &Target, is_copied: impl Fn(&Self, &Range<u64>) -> bool) {
        let copied = target.modules.iter().filter(|module| is_copied(self, &module.extent));
        self.copies.modules = copied.map(|module| (module.id, module.extent.clone())).collect();
        self.copies.call_free = target.call_free.is_some();
    }

    /// Counts with the instrumented copy of earlier rounds, adding to it what is new.
    pub fn count(&mut self, session: &mut Session, is_thorough: bool) -> Result<()> {
        session.enter(Phase::Counting);
        let (samples, trigger_sites) = (self.hot.samples.len(), self.hot.trigger_sites.len());
        self.say(session, Progress::Counting { samples, trigger_sites });
        self.series.is_partial = false;
        if let Some(why) = self.obstacle.take() {
            outlook::copyable(&mut session.target, &self.hot.samples);
            session.note(format!("counting nothing for now: {why}"));
            self.say(session, Progress::Counted { functions: 0, pages: 0, steps: 0 });
            self.counts.clear();
            return Ok(());
        }
        self.hook(session)?;
        self.forget_stale_copies(session)?;
        self.counts = Vec::new();
        let is_thorough = is_thorough || session.options.cache_size.is_some() || session.target.process.follows_forks();
        let effort = match self.series.done {
            _ if is_thorough => Effort::THOROUGH,
            0 => Effort::FIRST,
            _ => Effort::LATER,
        };
        let Session { target, watch, layouts, .. } = session;
        let taps = profiler::affordable_taps(layouts.pool.functions(), &self.hot.callers);
        self.is_unfinished = true;
        self.survey.profiler.reopen(target)?;
        let counted = self.survey.count(target, watch, &mut self.bursts, (&self.hot, &taps), effort);
        self.counted_at = Some(target.now());
        let call_free = self.copies.call_free;
        self.note_copies(target, |rounds, extent| rounds.survey.profiler.has_copies_in(extent));
        self.copies.call_free = call_free;
        self.copies.is_spoiled = !matches!(counted, Ok(_) | Err(Error::Quit | Error::MemoryCap | Error::NearLimit(_)));
        let Counted { counts, judged, time, is_small, is_partial } = counted?;
        self.series.is_partial = is_partial && !is_thorough && self.series.done == 0;
        (self.counts, self.counted_time) = (counts, time);
        if !is_small && target.modules_with(Layer::Gates) <= FEW_MODULES {
            // So much code takes long to optimize, and this takes few swaps.
            target.unpatch(&[Layer::Gates])?;
        }
        decisions::save(target, &judged)?;
        let functions = self.counts.iter().filter(|function| !function.counts.blocks.is_empty()).count();
        self.say(session, Progress::Counted { functions, pages: pages(&self.counts), steps: self.survey.steps });
        Ok(())
    }

    /// Of the later rounds on a load, only new code is news.
    fn say(&self, session: &Session, progress: Progress) {
        if self.series.done == 0 {
            session.say(progress);
        }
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
        reopt_process::return_free_memory();
        let had_lost = session.has_lost;
        let sampled = session.sample_lightly();
        session.watch.rest();
        let changed = sampled.and_then(|()| Ok(installs && self.install(session)?));
        session.name_code();
        reopt_process::return_free_memory();
        let Session { target, layouts, display, .. } = session;
        // The counts outlive a process that has ended meanwhile.
        if changed.as_ref().err().is_none_or(Error::is_gone) {
            let added = display.profile.add(target, layouts, &self.counts, &self.hot.samples, self.bursts.open_time);
            // The next job hears of the other reasons itself.
            added.or_else(|error| if error.is_gone() || matches!(error, Error::Quit) { Ok(()) } else { Err(error) })?;
        }
        let (changed, common) = (changed?, heat::common_blocks(self.counts.iter().map(|function| &function.counts)));
        let finding = Finding { began: self.began, hot: &self.hot, common, changed, is_sequel: self.series.is_sequel };
        session.phases.learn(target, layouts, finding);
        session.watch.take_samples();
        session.watch.triggers.hot.clear();
        self.series.done += 1;
        Ok(built(session, changed || had_lost, self.series.is_partial))
    }

    /// Returns whether other layouts are live than before.
    fn install(&mut self, session: &mut Session) -> Result<bool> {
        let options = optimizer::options(&session.options, &self.counts);
        let (stalls, is_urgent) = self.stalls(session)?;
        let options = optimize::Options { banned: session.guesses.banned(), stalls, ..options };
        let had_code = session.layouts.functions() > 0;
        let fresh = Fresh { counts: &self.counts, time: self.counted_time, is_new_load: self.series.done == 0 };
        let changed = session.layouts.follow(&mut session.target, fresh, &options)?
            || (is_urgent && session.layouts.remake(&mut session.target, &options)?);
        let is_new = changed || session.has_lost || !had_code;
        self.switch_on(session)?;
        self.try_prefetches(session, options)?;
        if is_new || self.series.done == 0 {
            announce(session, is_new);
        }
        if had_code && changed {
            session.watch.triggers.hasten();
        }
        Ok(changed)
    }

    pub fn switch_on(&mut self, session: &mut Session) -> Result<()> {
        self.survey.profiler.remove_taps(&mut session.target)?;
        session.layouts.switch_on(&mut session.target, |at| self.survey.profiler.origin(at))?;
        self.is_unfinished = false;
        Ok(())
    }

    /// For when there is no memory for new code.
    pub fn resume(&mut self, session: &mut Session) -> Result<Outcome> {
        let had_lost = std::mem::take(&mut session.has_lost);
        if had_lost {
            session.set_speedup(None);
        }
        session.sample_lightly()?;
        self.switch_on(session).map(|()| built(session, had_lost, false))
    }
}

fn built(session: &Session, is_new: bool, is_partial: bool) -> Outcome {
    Outcome::Built { has_code: session.layouts.functions() > 0, is_new, learned: false, is_partial }
}

fn announce(session: &mut Session, is_new: bool) {
    std::mem::take(&mut session.target.notes).into_iter().for_each(|note| session.note(note));
    let (layouts, summary) = (&session.layouts, &mut session.display.summary);
    let (functions, bytes, patches) = (layouts.functions(), layouts.bytes(), layouts.patches());
    if functions > 0 {
        (summary.functions_copied, summary.bytes_copied, summary.patches) = (functions, bytes, patches);
    }
    if std::mem::take(&mut session.has_lost) {
        session.set_speedup(None);
    }
    session.say(if is_new { Progress::Optimized { functions, bytes, patches } } else { Progress::Unchanged });
}

fn pages(counts: &[Counts]) -> usize {
    let blocks = counts.iter().flat_map(|function| &function.counts.blocks);
    blocks.map(|block| block.range.start / PAGE).collect::<rustc_hash::FxHashSet<_>>().len()
}
