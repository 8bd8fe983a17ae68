//! The process that turns a program's samples into a copy that counts, and its counts into code.
//!
//! A launch would end before that is done. So it works on a *stand-in*: a process that has loaded the program and its
//! libraries, and that never runs it.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use reopt_policy::Failure;
use reopt_policy::launches::Entry;
use reopt_process::{Facts, ProcessError, Sample, own_cpu_time};
use reopt_profile::Profile;

use super::{callees, recipe};
use crate::counting::hot_code::HotCode;
use crate::counting::profiler::{Counts, Profiler};
use crate::counting::survey;
use crate::error::{Error, Result, TUNING_VARIABLE};
use crate::optimizing::layouts::Layouts;
use crate::optimizing::{heat, optimizer, warm};
use crate::options::{Limits, Options};
use crate::patching::cache::tape::Tape;
use crate::patching::patcher::Layer;
use crate::patching::target::Target;
use crate::patching::{hooks, images};
use crate::record::published;
use crate::stored::install::Sharing;
use crate::stored::kit::Kit;
use crate::stored::probes::{Key, Probes, Readings};
use crate::stored::program::{Dossier, Recipe, Samples};
use crate::stored::store::{Kind, Store};

/// The hidden command of `reopt` that runs it.
pub const COMMAND: &str = "build";
/// What it calls itself, so that no controller takes its stand-ins for launches.
const NAME: &CStr = c"reopt-build";
/// Each launch pays for all that is installed. Half of a compiler's counted code does all but this share of its work.
const LARGE_BYTES: u64 = 1 << 20;
const LARGE_SHARE: f64 = 0.997;

/// `None` if one is at work already. It may outlive us, and holds none of our streams. It works in the
/// program's `root` folder.
pub(super) fn start(store: &Store, build_id: &str, limits: &Limits, root: Option<&File>) -> Result<Option<Child>> {
    let Some(claim) = store.claim(build_id)? else { return Ok(None) };
    let mut command = Command::new("/proc/self/exe");
    command.arg0("reopt").args([COMMAND, build_id]).arg(store.folder());
    command.args([store.max_size(), limits.memory_bytes].map(|bytes| bytes.to_string()));
    if root.is_some() {
        // A relative path in `LD_LIBRARY_PATH` would load the container's libraries, with our rights.
        command.env_clear();
    }
    command.current_dir(root.map_or("/".into(), reopt_process::path_of));
    command
        .envs(std::env::var_os(TUNING_VARIABLE).and_then(|it| Some((TUNING_VARIABLE, std::path::absolute(it).ok()?))));
    let child = command.stdin(claim).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn();
    Ok(Some(child.map_err(|error| ProcessError::system("starting the builder", error))?))
}

pub(crate) fn is_stand_in(facts: &Facts) -> bool {
    Facts::of(facts.parent).is_some_and(|parent| parent.name.as_bytes() == NAME.to_bytes())
}

/// The builder's whole life. Its standard input is its claim. What goes wrong is noted in the dossier.
pub fn build(store: &Store, build_id: &str, options: &Options) -> Result<()> {
    reopt_process::become_independent(NAME);
    let Some(dossier) = store.load::<Dossier>(build_id, Kind::Dossier)? else { return Ok(()) };
    let Some(recipe) = &dossier.recipe else { return Ok(()) };
    let outcome = Builder { store, build_id, recipe, options }.run(&dossier);
    store.update(build_id, Kind::Dossier, |latest: Option<Dossier>| {
        let mut latest = latest.unwrap_or_else(|| dossier.clone());
        let setup = outcome.as_ref().ok().copied().flatten().map(|time| time.as_secs_f64());
        latest.history.add(Entry::Built { seconds: own_cpu_time().as_secs_f64(), setup }, options.limits.overhead);
        if matches!(outcome, Err(Error::Outdated(_))) {
            latest.history.add(Entry::Outdated, options.limits.overhead);
        }
        let is_lasting = |error: &&Error| {
            error.failure() == Failure::Lasting
                && !matches!(error, Error::Profile(_) | Error::Process(_) | Error::Outdated(_))
        };
        latest.refusal = outcome.as_ref().err().filter(is_lasting).map(|error| match error {
            Error::Unsupported { why, .. } => why.clone(),
            other => other.to_string(),
        });
        latest.setback = outcome.as_ref().err().filter(|_| latest.refusal.is_none()).map(Error::to_string);
        latest
    })?;
    store.evict(false).map(drop)
}

struct Builder<'a> {
    store: &'a Store,
    build_id: &'a str,
    recipe: &'a Recipe,
    options: &'a Options,
}

impl Builder<'_> {
    /// Returns what an install takes, if it has built code.
    fn run(&self, Dossier { history, .. }: &Dossier) -> Result<Option<Duration>> {
        let (Self { store, build_id, options, .. }, stock) = (self, self.store.stock(self.build_id));
        let mut setup = Ok(None);
        if stock.has_counts || (stock.has_profile && !stock.has_code) {
            setup = self
                .with_stand_in(|target| self.make_code(target))
                .and_then(|kit| kit.map(|kit| self.keep(kit)).transpose());
            if stock.has_counts {
                // The next copy also has what this one's counts have shown to be missing.
                store.remove(build_id, &[Kind::Readings])?;
                if matches!(setup, Ok(Some(_))) {
                    store.remove(build_id, &[Kind::Probes, Kind::Key])?;
                }
            }
        }
        if !stock.has_counts && history.wants_probes(store.stock(build_id), &options.tuning) {
            let (mut probes, key) = self.with_stand_in(|target| self.make_probes(target))?;
            self.with_stand_in(|target| probes.install(target).map(drop))?;
            self.give_to_its_user(&mut probes.kit);
            store.save(build_id, Kind::Key, &key).and_then(|()| store.save(build_id, Kind::Probes, &probes))?;
        }
        setup
    }

    /// It is held, and has every call bound. Copies test what may be bound otherwise in a launch.
    fn with_stand_in<T: Send>(&self, work: impl FnOnce(&mut Target) -> Result<T> + Send) -> Result<T> {
        let mut stand_in = recipe::load(self.recipe)?;
        let outcome = Target::open_unpatched(stand_in.pid(), self.options.limits, self.options.tuning);
        let outcome = outcome.and_then(|mut target| {
            target.compared = None;
            let outcome = target.holding(work);
            target.journal.clear();
            outcome
        });
        stand_in.abandon();
        outcome
    }

    /// Adds the latest readings to the profile. `None` if there is no profile even so.
    fn profile(&self, target: &mut Target) -> Result<Option<Profile>> {
        let Self { store, build_id, .. } = self;
        let readings = store.load::<Readings>(build_id, Kind::Readings).ok().flatten();
        let key = readings.as_ref().and_then(|_| store.load::<Key>(build_id, Kind::Key).ok().flatten());
        let fresh =
            readings.zip(key).filter(|(readings, key)| readings.stamp == key.stamp).and_then(|(readings, key)| {
                let shifts = key.cast.shifts(&target.modules).ok()?;
                let counts =
                    key.legend.counts(readings.snapshot).into_iter().filter_map(|it| it.moved(|at| shifts.moved(at)));
                Some(published::profile_of(target, &counts.collect::<Vec<_>>()))
            });
        let Some(mut profile) = fresh.filter(|it| warm::check_build(it, 0, build_id).is_ok()) else {
            if !store.has(build_id, Kind::Key) {
                store.remove(build_id, &[Kind::Probes])?;
            }
            return store.load_profile(build_id);
        };
        match store.load_profile(build_id) {
            // Both are instrumented, which is all that merging asks.
            Ok(known) => known.iter().for_each(|known| _ = profile.merge(known, std::num::NonZeroU64::MIN)),
            // It may be a newer reopt's, so it stays. These counts serve for now.
            Err(_) => return Ok(Some(profile)),
        }
        store.save_profile(build_id, &profile).map(|()| Some(profile))
    }

    fn make_code(&self, target: &mut Target) -> Result<Option<Kit>> {
        Kit::leave_margins(target);
        hooks::install(target)?;
        let Some(profile) = self.profile(target)? else { return Ok(None) };
        let counts = warm::counts(target, &profile);
        drop(profile);
        let is_large = counts.iter().map(|function| heat::size(&function.counts)).sum::<u64>() > LARGE_BYTES;
        let functions: Vec<&Counts> =
            if is_large { warm::densest(&counts, LARGE_SHARE) } else { counts.iter().collect() };
        let draft = optimizer::draft(target, &functions, &optimizer::options(self.options, &counts))?;
        if draft.bytes() == 0 {
            return Err(Error::NotStorable("none of what it runs can be copied".into()));
        }
        target.cache.tape = Some(Tape::default());
        let layouts = Layouts::of_draft(target, draft)?;
        let tape = target.cache.tape.take().unwrap_or_default();
        Kit::new(target, tape, layouts.entry_patches().collect()).map(Some)
    }

    /// Stores code once it has been seen to suit processes with other addresses. Returns what an install takes.
    fn keep(&self, mut kit: Kit) -> Result<Duration> {
        let install = || {
            self.with_stand_in(|target| {
                let before = reopt_process::thread_cpu_time();
                kit.install(target, Sharing::Everything)
                    .map(|_| reopt_process::thread_cpu_time().saturating_sub(before))
            })
        };
        // The first also makes the pages that they share.
        let setup = install()?.min(install()?);
        self.give_to_its_user(&mut kit);
        self.store.save(self.build_id, Kind::Code, &kit).map(|()| setup)
    }

    fn give_to_its_user(&self, kit: &mut Kit) {
        kit.user = self.recipe.sandbox.map_or(kit.user, |sandbox| sandbox.user);
    }

    fn make_probes(&self, target: &mut Target) -> Result<(Probes, Key)> {
        let Self { store, build_id, .. } = self;
        hooks::install(target)?;
        let samples = store.load::<Samples>(build_id, Kind::Samples).ok().flatten().unwrap_or_default();
        let (placed, all) = (placed(target, &samples), samples.0.values().flat_map(|it| it.values()).count());
        if placed.len() * 2 <= all {
            store.remove(build_id, &[Kind::Samples])?;
            return Err(Error::Outdated("what was sampled".into()));
        }
        let mut requests = survey::first_requests(target, &HotCode { samples: placed, ..HotCode::default() });
        let start = |at: &u64| Some(target.modules.function_at(*at).ok()?.start);
        let mut wanted: BTreeSet<u64> = requests.code.keys().filter_map(start).collect();
        // The others get no patches, so the profile need not be trusted.
        let (counted, called) = match store.load_profile(build_id) {
            Ok(Some(profile)) => warm::reached(&target.modules, &profile),
            _ => Default::default(),
        };
        wanted.extend(called.iter().chain(&counted));
        let guessed = callees::likely(&target.modules, wanted.difference(&counted).copied().collect(), wanted.clone());
        wanted.into_iter().chain(guessed).for_each(|start| _ = requests.code.entry(start).or_default());
        let mut arenas = Vec::new();
        for &at in requests.code.keys() {
            arenas.extend(target.modules.function_at(at).is_ok().then(|| target.arena_at(at)).transpose()?.flatten());
        }
        arenas.sort_unstable();
        arenas.dedup();
        let mut profiler = Profiler::default();
        target.cache.tape = Some(Tape::default());
        arenas.into_iter().try_for_each(|arena| profiler.add_paged_bank(target, arena).map(drop))?;
        profiler.grow(target, &requests)?;
        let tape = target.cache.tape.take().unwrap_or_default();
        let portable = profiler.into_portable().filter(|_| target.modules_with(Layer::Gates) > 0);
        let (wiring, legend) =
            portable.ok_or_else(|| Error::NotStorable("none of what it runs can be copied".into()))?;
        let (kit, stamp) =
            (Kit::new(target, tape, target.patcher.layer(Layer::Gates))?, RandomState::new().hash_one(0));
        let key = Key { stamp, cast: kit.cast.clone(), legend };
        Ok((Probes { stamp, kit, wiring }, key))
    }
}

/// The samples that are in the stand-in's files, at its addresses.
fn placed(target: &Target, samples: &Samples) -> Vec<Sample> {
    const MOST_AT_ONE_ADDRESS: u32 = 64;
    let mut all = Vec::new();
    for module in target.modules.iter() {
        let Some(offsets) = images::key(module.image.file()).and_then(|file| samples.0.get(&file)) else { continue };
        for mapping in &module.text {
            let len = mapping.range.end - mapping.range.start;
            for (offset, &count) in offsets.range(mapping.file_offset..mapping.file_offset + len) {
                let sample = Sample { tid: 0, ip: mapping.range.start + (offset - mapping.file_offset), sp: 0 };
                all.extend(std::iter::repeat_n(sample, count.min(MOST_AT_ONE_ADDRESS) as usize));
            }
        }
    }
    all
}
