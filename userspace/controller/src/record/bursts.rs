//! The default way to record: find the hot code as `attach` does, then count it in short, evenly spaced bursts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use reopt_profile::Coverage;
use reopt_rewrite::Refusal;

use super::book::{Shape, Shapes};
use super::{Session, TICK};
use crate::Result;
use crate::burst::Bursts;
use crate::loops::{self, Judged, Loops};
use crate::profiler::Snapshot;
use crate::survey::{self, Survey};

const SURVEY_FREQUENCY: u64 = 4999;
const STEADY_FREQUENCY: u64 = 499;
const BURST_TIME: Duration = Duration::from_millis(20);
/// The share of the overhead limit that `Bursts` may spend. It expects code that runs at a quarter of the speed, and
/// counting callers can make it slower than that.
const BURST_SHARE: f64 = 0.7;
const GROW_EVERY: Duration = Duration::from_secs(1);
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
        let mut progress = Progress {
            survey: Survey::default(),
            bursts: Bursts::new(self.options.limits.overhead * BURST_SHARE),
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
        self.watch.sample_at(&self.subject, STEADY_FREQUENCY)?;
        self.read_counters(progress)?;
        progress.start = (progress.survey.profiler.snapshot(&self.subject.tracee.target)?, progress.latest.1);
        progress.early = Some(progress.shapes.keys().copied().collect());
        let so_far = progress.survey.profiler.counts(&progress.start.0, &Snapshot::default(), false);
        progress.loops = Loops::instrument(&mut self.subject, &mut progress.survey.profiler, &so_far, &[])?;
        drop(so_far);
        let (period, mut grown) = (BURST_TIME.div_f64(self.options.limits.overhead * BURST_SHARE), Instant::now());
        loop {
            progress.loops.grant_turn(&self.subject.tracee.target)?;
            let (began, open_before) = (Instant::now(), progress.bursts.open_time);
            let burst = progress.survey.burst(&mut self.subject, &mut self.watch, &mut progress.bursts, BURST_TIME)?;
            let before = std::mem::take(&mut progress.latest.0);
            if let Err(error) = self.read_counters(progress) {
                progress.latest.0 = before;
                return Err(error);
            }
            if grown.elapsed() > GROW_EVERY {
                self.subject.refresh(|range| progress.survey.profiler.has_copies_in(range))?;
                self.exclude_others();
                let mut wishes = progress.survey.wish_for_samples(&self.subject, &burst);
                progress.survey.profiler.wish_for_exits(&mut self.subject, &progress.latest.0, &before, &mut wishes);
                progress.survey.profiler.grow(&mut self.subject, &wishes)?;
                grown = Instant::now();
            }
            let period = period.mul_f64((progress.bursts.open_time - open_before).div_duration_f64(BURST_TIME));
            while let Some(left) = period.checked_sub(began.elapsed()) {
                self.watch.nap(&mut self.subject, left.min(TICK))?;
            }
        }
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
        let (before, open_before) = if early.is_some() { &progress.start } else { &nothing };
        let mut counts = profiler.counts(now, before, true);
        loops::add_paths(&mut counts, &progress.paths);
        self.book.add_counts(&progress.shapes, &counts, false, |start| match early {
            Some(early) if early.contains(&start) => Coverage::Counted,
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
