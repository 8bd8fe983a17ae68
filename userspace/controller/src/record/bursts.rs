//! The default way to record: find the hot code as `attach` does, then count it in short, evenly spaced bursts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use reopt_profile::Coverage;
use reopt_rewrite::Refusal;

use super::shape::{Shape, Shapes};
use super::{Session, TICK};
use crate::account::{Account, Purse};
use crate::counting::burst::{self, Burst, Bursts};
use crate::counting::hot_code;
use crate::counting::loops::{self, Judged, Loops};
use crate::counting::profiler::{Counts, Profiler, Snapshot};
use crate::counting::survey::{COVERED_EXIT_SHARE, MAX_STEPS, Survey};
use crate::error::Result;
use crate::optimizing::heat;

const SURVEY_FREQUENCY: u64 = 4999;
const STEADY_FREQUENCY: u64 = 499;
const BURST_TIME: Duration = Duration::from_millis(20);
/// The share of the overhead limit that the steady bursts take. The rest is for samples and for growing.
const BURST_SHARE: f64 = 0.7;
const GROW_EVERY: Duration = Duration::from_secs(1);
/// After the copy has grown by more than this factor, it grows again after the next burst.
const MUCH_GROWTH: f64 = 1.005;
/// If this share of the work before the steady bursts is in code that hardly ran after, it was a phase of its own.
const OWN_PHASE_SHARE: f64 = 0.25;
/// The steps that grow the copy favour the functions that were copied first, so they are left out of a recording
/// that counted this long after them.
const ENOUGH_STEADY_TIME: Duration = Duration::from_millis(100);

struct Tally {
    survey: Survey,
    bursts: Bursts,
    shapes: Shapes,
    /// How many entries each shape was decoded with.
    decoded: BTreeMap<u64, usize>,
    /// The functions that were copied before the steady bursts began.
    early: Option<BTreeSet<u64>>,
    /// The counters, and how long they had run: when the steady bursts began, and when they were last read.
    start: (Snapshot, Duration),
    latest: (Snapshot, Duration),
    loops: Loops,
    /// When the counters were last read.
    paths: Vec<Judged>,
}

impl Session<'_> {
    pub(super) fn count_in_bursts(&mut self) -> Result<()> {
        let overhead = self.options.limits.overhead;
        if overhead < 1.0 {
            let account = Account::new(overhead, self.options.tuning.overhead_window);
            self.target.purse = Purse::new(account, Arc::clone(&self.watch.events), Some(&self.target.process));
        }
        let mut tally = Tally {
            survey: Survey::default(),
            bursts: if overhead < 1.0 { Bursts::new(BURST_TIME) } else { Bursts::unlimited() },
            shapes: Shapes::new(),
            decoded: BTreeMap::new(),
            early: None,
            start: Default::default(),
            latest: Default::default(),
            loops: Loops::default(),
            paths: Vec::new(),
        };
        self.watch.sample_at(&self.target, SURVEY_FREQUENCY)?;
        self.begin()?;
        let outcome = self.run_bursts(&mut tally);
        self.end();
        // If the target has gone, the previous reading stands.
        if self.read_counters(&mut tally).is_err()
            && let Some(snapshot) = tally.survey.broken_off.take()
        {
            self.keep_reading(&mut tally, snapshot);
        }
        self.enter_bursts(&tally);
        outcome
    }

    fn run_bursts(&mut self, tally: &mut Tally) -> Result<()> {
        let hot = hot_code::find(&mut self.target, &mut self.watch, &mut tally.bursts, false)?;
        self.install_hooks()?;
        self.exclude_others();
        let main = self.target.modules.iter().find(|module| module.is_main).map_or(0, |module| module.extent.start);
        if let Some(arena) = self.target.arena_at(main)? {
            tally.survey.profiler.observe_calls(&mut self.target, arena)?;
        }
        tally.survey.cover(&mut self.target, &mut self.watch, &mut tally.bursts, (&hot, &[]), MAX_STEPS)?;
        self.read_counters(tally)?;
        tally.start = (tally.survey.profiler.snapshot(&self.target.process)?, tally.latest.1);
        tally.early = Some(tally.shapes.keys().copied().collect());
        let so_far = tally.survey.profiler.counts(&tally.start.0, &Snapshot::default(), false);
        tally.loops = Loops::instrument(&mut self.target, &mut tally.survey.profiler, &so_far, &[])?;
        drop(so_far);
        let (period, mut grown) = (BURST_TIME.div_f64(self.options.limits.overhead * BURST_SHARE), Instant::now());
        let (mut is_behind, mut unused) = (true, Burst::default());
        loop {
            tally.loops.grant_turn(&self.target.process)?;
            let (began, open_before) = (Instant::now(), tally.bursts.open_time);
            let mut burst = tally.survey.burst(&mut self.target, &mut self.watch, &mut tally.bursts, BURST_TIME)?;
            let (counted, before) = (tally.bursts.open_time - open_before, std::mem::take(&mut tally.latest.0));
            if let Err(error) = self.read_counters(tally) {
                tally.latest.0 = before;
                return Err(error);
            }
            unused.inside.append(&mut burst.inside);
            unused.outside.append(&mut burst.outside);
            if is_behind || grown.elapsed() > GROW_EVERY {
                is_behind = self.grow(tally, &std::mem::take(&mut unused), &before)?;
                self.watch.sample_at(&self.target, if is_behind { SURVEY_FREQUENCY } else { STEADY_FREQUENCY })?;
                self.watch.limit_sampling(burst::resting_rate(&self.target));
                grown = Instant::now();
            }
            let period = period.mul_f64(counted.div_duration_f64(BURST_TIME));
            while let Some(left) = period.checked_sub(began.elapsed()) {
                self.watch.nap(&mut self.target, left.min(TICK))?;
            }
        }
    }

    /// Adds what has run outside the copy since `before`. Returns whether that was much, as when the program moves on.
    fn grow(&mut self, tally: &mut Tally, samples: &Burst, before: &Snapshot) -> Result<bool> {
        let Tally { survey, bursts, latest: (now, _), .. } = tally;
        crate::patching::libraries::refresh(&mut self.target, |range| survey.profiler.has_copies_in(range))?;
        self.exclude_others();
        let (mut requests, known) = (survey.request_samples(&self.target, samples), survey.profiler.function_count());
        let exits = survey.profiler.request_exits(&mut self.target, now, before, &mut requests);
        bursts.beside(&mut self.target, &mut survey.profiler, |target, profiler| profiler.grow(target, &requests))?;
        Ok(exits > COVERED_EXIT_SHARE || survey.profiler.function_count() as f64 > known as f64 * MUCH_GROWTH)
    }

    fn exclude_others(&mut self) {
        let others =
            self.target.modules.iter().filter(|module| module.refusal.is_none() && !self.options.chooses(module));
        for start in others.map(|module| module.extent.start).collect::<Vec<_>>() {
            self.target.modules.at_mut(start).into_iter().for_each(|module| module.refusal = Some(Refusal::NotChosen));
        }
    }

    /// Reads the counters, and decodes the functions that they belong to while the target is still there.
    fn read_counters(&mut self, tally: &mut Tally) -> Result<()> {
        let snapshot = tally.survey.profiler.snapshot(&self.target.process)?;
        tally.paths = tally.loops.judge(&self.target.process)?;
        self.keep_reading(tally, snapshot);
        Ok(())
    }

    fn keep_reading(&mut self, tally: &mut Tally, snapshot: Snapshot) {
        self.builder.meet(&self.target.modules);
        for (start, entries) in tally.survey.profiler.copied() {
            if tally.decoded.insert(start, entries.len()) != Some(entries.len()) {
                tally.shapes.extend(Shape::decode(&mut self.target, start, entries).map(|shape| (start, shape)));
            }
        }
        tally.latest = (snapshot, tally.bursts.open_time);
    }

    fn enter_bursts(&mut self, tally: &Tally) {
        let (profiler, (now, open_time), nothing) = (&tally.survey.profiler, &tally.latest, Default::default());
        let early = tally.early.as_ref().filter(|_| *open_time >= tally.start.1 + ENOUGH_STEADY_TIME);
        let has_moved_on = early.is_some() && left_behind(profiler, &tally.start.0, now) > OWN_PHASE_SHARE;
        let (before, open_before) = if early.is_some() && !has_moved_on { &tally.start } else { &nothing };
        let mut counts = profiler.counts(now, before, true);
        loops::add_paths(&mut counts, &tally.paths);
        self.builder.add_counts(&tally.shapes, &counts, false, |start| match early {
            Some(early) if early.contains(&start) && !has_moved_on => Coverage::Counted,
            Some(_) => Coverage::Partial("it was found in the middle of the recording".into()),
            None => Coverage::Partial("the recording ended before all hot code was found".into()),
        });
        self.builder.add_observations(&tally.shapes, &counts, &profiler.observed(now, before), &self.origins);
        self.builder.add_skipped(&self.target);
        let share = |lasted: Duration| (*open_time - *open_before).div_duration_f64(lasted).min(1.0);
        self.builder.profile.duty_cycle = self.lasted.map(share);
        if early.is_none() {
            let is_empty = counts.iter().all(|function| function.counts.blocks.is_empty());
            let what = if is_empty { "nothing was counted" } else { "counts are lower bounds" };
            let why = match tally.survey.profiler.function_count() {
                0 => "the target did too little work",
                _ => "the recording ended before all hot code was copied",
            };
            (self.note)(format!("{what}, as {why}: record for longer, or use --exact"));
        }
    }
}

/// The share of the work before `start` that is in functions which have done under a tenth of that since.
fn left_behind(profiler: &Profiler, start: &Snapshot, now: &Snapshot) -> f64 {
    let work = |all: Vec<Counts>| all.into_iter().map(|function| heat::work(&function.counts));
    let (early, late) = (profiler.counts(start, &Snapshot::default(), false), profiler.counts(now, start, false));
    let (mut behind, mut total) = (0.0, 1.0);
    for (early, late) in work(early).zip(work(late)) {
        (behind, total) = (behind + if late * 10.0 < early { early } else { 0.0 }, total + early);
    }
    behind / total
}
