//! The profile of a running `reopt attach`: a snapshot that `reopt_profile::Live` reads, and the file of `--save`.

use std::fs::{self, File};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use reopt_process::Sample;
use reopt_profile::{Coverage, Function, Kind, Live, Location, Profile};

use super::builder::ProfileBuilder;
use super::shape::{Shape, Shapes};
use crate::counting::profiler::Counts;
use crate::error::{Error, Result};
use crate::optimizing::layouts::Layouts;
use crate::patching::pacing::Pauses;
use crate::patching::target::Target;
use crate::state_dir;

/// A round is written down in pieces of this many functions.
const DECODED_AT_ONCE: usize = 32;

pub(crate) struct Published {
    profile: Profile,
    pid: i32,
    path: PathBuf,
    /// Held for as long as we live, which tells readers that the snapshot is not a leftover.
    _lock: File,
    began: Instant,
    /// The functions that were last optimized, with their ends.
    installed: Vec<(Location, u64)>,
}

/// A profile of these counts alone.
pub(crate) fn profile_of(target: &mut Target, counts: &[Counts]) -> Profile {
    let mut builder = ProfileBuilder::new(Kind::Instrumented);
    builder.meet(&target.modules);
    builder.omits_cold_sites = true;
    counts.chunks(DECODED_AT_ONCE).for_each(|counts| _ = enter(target, &mut builder, counts));
    builder.profile
}

/// Returns the functions that have run.
fn enter(target: &mut Target, builder: &mut ProfileBuilder, counts: &[Counts]) -> Shapes {
    let ran = counts.iter().filter(|found| !found.counts.blocks.is_empty());
    let shapes = ran.filter_map(|found| Some((found.start, Shape::decode(target, found.start, &found.entries).ok()?)));
    let shapes: Shapes = shapes.collect();
    builder.add_counts(&shapes, counts, false, |_| Coverage::Counted);
    shapes
}

impl Published {
    pub fn new(target: &Target) -> Result<Self> {
        state_dir::ensure()?;
        let path = Live::path(target.process.pid() as u32);
        let lock = File::create(Live::lock_path(&path)).and_then(|file| file.lock().map(|()| file));
        let lock = lock.map_err(|source| Error::State { path: Live::lock_path(&path), source })?;
        let mut builder = ProfileBuilder::new(Kind::Instrumented);
        builder.meet(&target.modules);
        // Until the first round, readers find the modules with nothing recorded.
        let _ = builder.profile.save(&path);
        Ok(Self {
            profile: Profile::new(Kind::Instrumented),
            pid: target.process.pid(),
            path,
            _lock: lock,
            began: Instant::now(),
            installed: Vec::new(),
        })
    }

    /// Adds one round of counting, and the samples that chose its code. `open_time` is that of all rounds so far.
    pub fn add(
        &mut self,
        target: &mut Target,
        layouts: &Layouts,
        counts: &[Counts],
        samples: &[Sample],
        open_time: Duration,
    ) -> Result<()> {
        let mut builder = ProfileBuilder::new(Kind::Instrumented);
        builder.meet(&target.modules);
        builder.omits_cold_sites = true;
        let (mut copied, mut pauses) = (Vec::new(), Pauses(Ok(())));
        for counts in counts.chunks(DECODED_AT_ONCE) {
            // What has been counted is written down even if it is time to leave.
            pauses.pause(target);
            let shapes = enter(target, &mut builder, counts);
            let ranges = shapes.values().map(|shape| shape.function.frame.range.clone());
            copied.extend(ranges.filter(|range| layouts.way_in(range.start).is_some()));
        }
        builder.add_skipped(target);
        for at in samples.iter().filter_map(|sample| builder.locate(sample.ip)).collect::<Vec<_>>() {
            builder.profile.add_stack(&[at], 1);
        }
        let located =
            copied.into_iter().filter_map(|range| Some((builder.locate(range.start)?, range.end - range.start)));
        let located: Vec<_> =
            located.map(|(at, len)| (builder.profile[at.module].build_id().to_owned(), at.address, len)).collect();
        if self.profile.duration.is_none() {
            self.profile = builder.profile;
        } else {
            // Both are instrumented, which is all that merging asks.
            let _ = self.profile.merge(&builder.profile, NonZeroU64::MIN);
        }
        let place = |(build_id, start, len): (String, u64, u64)| {
            (self.profile.add_module(&build_id, "").at(start), start + len)
        };
        self.installed = located.into_iter().map(place).collect();
        self.profile.duration = Some(self.began.elapsed());
        self.profile.duty_cycle = Some(open_time.div_duration_f64(self.began.elapsed()).min(1.0));
        self.note_installed(None);
        pauses.0
    }

    /// Counts a deoptimization of every optimized function.
    pub fn withdrawn(&mut self, reason: &str) {
        self.note_installed(Some(reason));
        self.installed.clear();
    }

    /// The same, for a run that starts again after `error`.
    pub fn interrupted(&mut self, error: &Error) {
        self.withdrawn(if matches!(error, Error::ModuleChanged) { "library change" } else { "target unavailable" });
    }

    /// Counts the failures of one kind of guess in the function that holds `site`.
    pub fn guess_failed(&mut self, target: &Target, site: u64, reason: &str, count: u64) {
        let (Some(module), Ok(range)) = (target.modules.at(site), target.modules.function_at(site)) else { return };
        let mut function = Function::counted(module.svma(range.end).0);
        function.add_deoptimizations(reason, count);
        let id = self.profile.add_module(&module.build_id(), "");
        self.profile[id].add_function(module.svma(range.start).0, function);
    }

    fn note_installed(&mut self, reason: Option<&str>) {
        for (start, end) in &self.installed {
            let mut function = Function::counted(*end);
            function.deoptimizations = Some(reason.map(|reason| (reason.to_owned(), 1)).into_iter().collect());
            self.profile[start.module].add_function(start.address, function);
        }
        if !self.installed.is_empty() {
            // Readers then keep the previous snapshot. Optimizing matters more than publishing.
            let _ = self.profile.save(&self.path);
        }
    }

    /// Removes the snapshot of a process whose journal we hold.
    pub fn remove(pid: i32) {
        let path = Live::path(pid as u32);
        // A leftover is harmless, since nobody holds its lock.
        let _ = fs::remove_file(&path).and(fs::remove_file(Live::lock_path(&path)));
    }

    pub fn profile(&self) -> &Profile {
        &self.profile
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        Self::remove(self.pid);
    }
}
