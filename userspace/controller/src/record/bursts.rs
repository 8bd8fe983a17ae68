//! The default way to record: find the hot code as `attach` does, then count it in short, evenly spaced bursts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use reopt_profile::Coverage;
use reopt_rewrite::Refusal;

use super::book::{Shape, Shapes};
use super::{Session, TICK};
use crate::burst::{Burst, Bursts};
use crate::loops::{self, Judged, Loops};
use crate::profiler::{Counts, Profiler, Snapshot};
use crate::survey::{self, COVERED_EXIT_SHARE, Survey};
use crate::{Result, heat};

const SURVEY_FREQUENCY: u64 = 4999;
const STEADY_FREQUENCY: u64 = 499;
const BURST_TIME: Duration = Duration::from_millis(20);
/// The share of the overhead limit that `Bursts` may spend. It expects code that runs at a quarter of the speed, and
/// counting callers can make it slower than that.
const BURST_SHARE: f64 = 0.7;
const GROW_EVERY: Duration = Duration::from_secs(1);
/// After the copy has grown by more than this factor, it grows again after the next burst.
const MUCH_GROWTH: f64 = 1.005;
/// If this share of the work before the steady bursts is in code that hardly ran after, it was a phase of its own.
const OWN_PHASE_SHARE: f64 = 0.25;
/// The rounds that grow the copy favour the functions that were copied first, so they are left out of a recording
/// that counted this long after them.
const ENOUGH_STEADY_TIME: Duration = Duration::from_millis(100);

struct Progress {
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
        let mut progress = Progress {
            survey: Survey::default(),
            bursts: if overhead < 1.0 { Bursts::new(overhead * BURST_SHARE) } else { Bursts::unlimited() },
            shapes: Shapes::new(),
            decoded: BTreeMap::new(),
            early: None,
            start: Default::default(),
            latest: Default::default(),
            loops: Loops::default(),
            paths: Vec::new(),
        };
        self.watch.sample_at(&self.subject, SURVEY_FREQUENCY)?;
        self.begin()?;
        let outcome = self.run_bursts(&mut progress);
        self.end();
        // If the target has gone, the previous reading stands.
        let _ = self.read_counters(&mut progress);
        self.enter_bursts(&progress);
        outcome
    }

    fn run_bursts(&mut self, progress: &mut Progress) -> Result<()> {
        let hot = survey::find_hot_code(&mut self.subject, &mut self.watch, &mut progress.bursts, false)?;
        self.install_hooks()?;
        self.exclude_others();
        let main = self.subject.modules.iter().find(|module| module.is_main).map_or(0, |module| module.extent.start);
        if let Some(arena) = self.subject.arena_at(main)? {
            progress.survey.profiler.observe_calls(&mut self.subject, arena)?;
        }
        progress.survey.cover(&mut self.subject, &mut self.watch, &mut progress.bursts, &hot)?;
        self.read_counters(progress)?;
        progress.start = (progress.survey.profiler.snapshot(&self.subject.tracee.target)?, progress.latest.1);
        progress.early = Some(progress.shapes.keys().copied().collect());
        let so_far = progress.survey.profiler.counts(&progress.start.0, &Snapshot::default(), false);
        progress.loops = Loops::instrument(&mut self.subject, &mut progress.survey.profiler, &so_far, &[])?;
        drop(so_far);
        let (period, mut grown) = (BURST_TIME.div_f64(self.options.limits.overhead * BURST_SHARE), Instant::now());
        let (mut is_behind, mut unused) = (true, Burst::default());
        loop {
            progress.loops.grant_turn(&self.subject.tracee.target)?;
            let (began, open_before) = (Instant::now(), progress.bursts.open_time);
            let mut burst =
                progress.survey.burst(&mut self.subject, &mut self.watch, &mut progress.bursts, BURST_TIME)?;
            let (counted, before) = (progress.bursts.open_time - open_before, std::mem::take(&mut progress.latest.0));
            if let Err(error) = self.read_counters(progress) {
                progress.latest.0 = before;
                return Err(error);
            }
            unused.inside.append(&mut burst.inside);
            unused.outside.append(&mut burst.outside);
            if is_behind || grown.elapsed() > GROW_EVERY {
                is_behind = self.grow(progress, &std::mem::take(&mut unused), &before)?;
                self.watch.sample_at(&self.subject, if is_behind { SURVEY_FREQUENCY } else { STEADY_FREQUENCY })?;
                self.watch.limit_sampling(progress.bursts.resting_rate());
                grown = Instant::now();
            }
            let period = period.mul_f64(counted.div_duration_f64(BURST_TIME));
            while let Some(left) = period.checked_sub(began.elapsed()) {
                self.watch.nap(&mut self.subject, left.min(TICK))?;
            }
        }
    }

    /// Adds what has run outside the copy since `before`. Returns whether that was much, as when the program moves on.
    fn grow(&mut self, progress: &mut Progress, samples: &Burst, before: &Snapshot) -> Result<bool> {
        let Progress { survey, bursts, latest: (now, _), .. } = progress;
        self.subject.refresh(|range| survey.profiler.has_copies_in(range))?;
        self.exclude_others();
        let (mut wishes, known) = (survey.wish_for_samples(&self.subject, samples), survey.profiler.function_count());
        let exits = survey.profiler.wish_for_exits(&mut self.subject, now, before, &mut wishes);
        bursts.beside(&mut self.subject, &mut survey.profiler, |subject, profiler| profiler.grow(subject, &wishes))?;
        Ok(exits > COVERED_EXIT_SHARE || survey.profiler.function_count() as f64 > known as f64 * MUCH_GROWTH)
    }

    fn exclude_others(&mut self) {
        let others =
            self.subject.modules.iter().filter(|module| module.refusal.is_none() && !self.options.chooses(module));
        for start in others.map(|module| module.extent.start).collect::<Vec<_>>() {
            self.subject.modules.at_mut(start).into_iter().for_each(|module| module.refusal = Some(Refusal::NotChosen));
        }
    }

    /// Reads the counters, and decodes the functions that they belong to while the target is still there.
    fn read_counters(&mut self, progress: &mut Progress) -> Result<()> {
        let profiler = &progress.survey.profiler;
        let snapshot = profiler.snapshot(&self.subject.tracee.target)?;
        progress.paths = progress.loops.judge(&self.subject.tracee.target)?;
        self.book.meet(&self.subject.modules);
        for (start, entries) in profiler.copied() {
            if progress.decoded.insert(start, entries.len()) != Some(entries.len()) {
                progress.shapes.extend(Shape::decode(&mut self.subject, start, entries).map(|shape| (start, shape)));
            }
        }
        progress.latest = (snapshot, progress.bursts.open_time);
        Ok(())
    }

    fn enter_bursts(&mut self, progress: &Progress) {
        let (profiler, (now, open_time), nothing) = (&progress.survey.profiler, &progress.latest, Default::default());
        let early = progress.early.as_ref().filter(|_| *open_time >= progress.start.1 + ENOUGH_STEADY_TIME);
        let has_moved_on = early.is_some() && left_behind(profiler, &progress.start.0, now) > OWN_PHASE_SHARE;
        let (before, open_before) = if early.is_some() && !has_moved_on { &progress.start } else { &nothing };
        let mut counts = profiler.counts(now, before, true);
        loops::add_paths(&mut counts, &progress.paths);
        self.book.add_counts(&progress.shapes, &counts, false, |start| match early {
            Some(early) if early.contains(&start) && !has_moved_on => Coverage::Counted,
            Some(_) => Coverage::Partial("it was found in the middle of the recording".into()),
            None => Coverage::Partial("the recording ended before all hot code was found".into()),
        });
        self.book.add_observations(&progress.shapes, &counts, &profiler.observed(now, before), &self.layouts);
        self.book.add_skipped(&self.subject);
        let share = |lasted: Duration| (*open_time - *open_before).div_duration_f64(lasted).min(1.0);
        self.book.profile.duty_cycle = self.lasted.map(share);
        if early.is_none() {
            let what = if counts.is_empty() { "nothing was counted" } else { "counts are lower bounds" };
            (self.note)(format!("{what}, as the target did too little work: record for longer, or use --exact"));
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
