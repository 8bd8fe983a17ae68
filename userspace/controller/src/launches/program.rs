//! One build of a program: what this command has learned of it, and what the store has.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use reopt_image::Image;
use reopt_policy::launches::{Entry, Stock, Treatment};
use reopt_policy::{Speedup, Tuning};
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::patching::images::FileKey;
use crate::stored::kit::Kit;
use crate::stored::listing::Stage;
use crate::stored::probes::{Probes, Readings};
use crate::stored::program::{Dossier, Recipe, Samples};
use crate::stored::store::{Kind, Store};

/// Code that suits none of so many launches in a row is built again.
const MOST_MISFITS: usize = 8;
/// The CPU seconds below which a program that has no verdict is not worth a file.
const NOTABLE_WORK: f64 = 0.25;
/// So long after its last launch its code leaves our memory, and its root folder is let go.
const KEEPING_CODE: Duration = Duration::from_secs(300);
const KEEPING_ROOT: Duration = Duration::from_secs(10);

pub(super) struct Program {
    pub build_id: String,
    pub name: String,
    store: Arc<Store>,
    overhead: f64,
    state: Mutex<State>,
    code: Cached<Kit>,
    probes: Cached<Probes>,
}

/// With the version of its file.
type Cached<T> = Mutex<Option<(FileKey, Arc<T>)>>;

#[derive(Default)]
struct State {
    dossier: Dossier,
    /// What the store does not have yet.
    entries: Vec<Entry>,
    samples: Samples,
    readings: Option<Readings>,
    recipe: Option<Recipe>,
    /// The latest recipe's root folder, if that is not ours.
    root: Option<Arc<File>>,
    last_launch: Option<Instant>,
    is_counting: bool,
    misfits: usize,
    /// Keeps its files parsed from one launch to the next.
    images: Vec<Arc<Image>>,
    launches: usize,
    optimized: usize,
    /// CPU seconds: of all launches that were timed, and of those with the code, their installs included.
    seconds: f64,
    optimized_seconds: f64,
    learning_seconds: f64,
}

/// What one command has done for one program.
#[derive(Clone, Debug)]
pub struct Tally {
    pub name: String,
    pub stage: Stage,
    pub launches: usize,
    pub optimized: usize,
    pub speedup: Option<Speedup>,
    pub install_seconds: Option<f64>,
    /// Net of installs and of counting. `None` while the gain is not known.
    pub cpu_seconds_saved: Option<f64>,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Program {
    /// Also returns why its history is lost, if it is.
    pub fn open(store: Arc<Store>, build_id: String, name: String, overhead: f64) -> (Self, Option<Error>) {
        let (dossier, loss) = store.load(&build_id, Kind::Dossier).map_or_else(|it| (None, Some(it)), |it| (it, None));
        let state = Mutex::new(State { dossier: dossier.unwrap_or_default(), ..State::default() });
        (Self { build_id, name, store, overhead, state, code: Cached::default(), probes: Cached::default() }, loss)
    }

    fn stock(&self, state: &State) -> Stock {
        let stock = self.store.stock(&self.build_id);
        Stock { has_counts: stock.has_counts || state.readings.is_some(), ..stock }
    }

    /// For a new launch. After `Count`, no other gets that until `end_counting`.
    pub fn choose(&self, tuning: &Tuning, may_learn: bool) -> Treatment {
        let mut state = lock(&self.state);
        (state.launches, state.last_launch) = (state.launches + 1, Some(Instant::now()));
        if state.dossier.refusal.is_some() || self.store.has(&self.build_id, Kind::Blocked) {
            return Treatment::Ignore;
        }
        let (rights, dice) = ([may_learn, !state.is_counting], RandomState::new().hash_one(state.launches));
        let treatment = state.dossier.history.treat(self.stock(&state), tuning, rights, dice);
        state.is_counting |= treatment == Treatment::Count;
        treatment
    }

    pub fn end_counting(&self) {
        lock(&self.state).is_counting = false;
    }

    pub fn is_short_lived(&self) -> bool {
        lock(&self.state).dossier.history.is_short_lived()
    }

    /// The age up to which its processes are launches.
    pub fn launch_life(&self, tuning: &Tuning) -> Duration {
        tuning.launch_life * if self.is_short_lived() { 12 } else { 1 }
    }

    pub fn code(&self) -> Result<Option<Arc<Kit>>> {
        self.load(&self.code, Kind::Code)
    }

    pub fn probes(&self) -> Result<Option<Arc<Probes>>> {
        self.load(&self.probes, Kind::Probes)
    }

    fn load<T: DeserializeOwned>(&self, cached: &Cached<T>, kind: Kind) -> Result<Option<Arc<T>>> {
        let mut cached = lock(cached);
        let version = self.store.version(&self.build_id, kind);
        if cached.as_ref().map(|(known, _)| *known) != version {
            *cached = None;
            *cached = version.zip(self.store.load(&self.build_id, kind)?.map(Arc::new));
        }
        Ok(cached.as_ref().map(|(_, value)| Arc::clone(value)))
    }

    /// Returns whether it had none.
    pub fn keep_parsed(&self, images: Vec<Arc<Image>>) -> bool {
        std::mem::replace(&mut lock(&self.state).images, images).is_empty()
    }

    pub fn note_fit(&self) {
        lock(&self.state).misfits = 0;
    }

    /// Returns whether its code has been dropped for that.
    pub fn note_misfit(&self, error: &Error) -> bool {
        let mut state = lock(&self.state);
        state.misfits += 1;
        if state.misfits < MOST_MISFITS && !matches!(error, Error::Outdated(_)) {
            return false;
        }
        state.misfits = 0;
        let had_any = [Kind::Code, Kind::Probes].into_iter().any(|kind| self.store.has(&self.build_id, kind));
        let is_dropped = had_any && self.store.remove(&self.build_id, &Kind::BUILT).is_ok();
        drop(state);
        is_dropped.then(|| self.add(Entry::Outdated)).is_some()
    }

    pub fn note_recipe(&self, recipe: Recipe, root: Option<File>) {
        let mut state = lock(&self.state);
        (state.recipe, state.root) = (Some(recipe), root.map(Arc::new));
    }

    pub fn root(&self) -> Option<Arc<File>> {
        lock(&self.state).root.clone()
    }

    /// Frees what only further launches would need, if there has long been none.
    pub fn tidy(&self) {
        let mut state = lock(&self.state);
        let Some(rest) = state.last_launch.map(|at| at.elapsed()) else { return };
        state.root.take_if(|_| rest > KEEPING_ROOT);
        if rest > KEEPING_CODE {
            (state.images, state.last_launch) = Default::default();
            drop(state);
            (*lock(&self.code), *lock(&self.probes)) = (None, None);
        }
    }

    pub fn add_samples(&self, samples: &Samples) {
        lock(&self.state).samples.add(samples);
    }

    pub fn add_readings(&self, new: Readings) {
        let mut state = lock(&self.state);
        state.readings = Some(new.add_to(state.readings.take()));
    }

    pub fn note_optimized(&self) {
        lock(&self.state).optimized += 1;
    }

    pub fn add(&self, entry: Entry) {
        let mut state = lock(&self.state);
        state.dossier.history.add(entry, self.overhead);
        state.entries.push(entry);
        if let Entry::Ended { treatment, seconds, setup, .. } = entry {
            state.seconds += seconds;
            state.optimized_seconds += if treatment == Treatment::Optimize { seconds + setup } else { 0.0 };
            state.learning_seconds += entry.learning_cost();
        }
    }

    /// Adds what is new to what other commands have stored meanwhile. Returns whether it is time to build.
    pub fn save(&self, tuning: &Tuning, has_ended: bool) -> Result<bool> {
        let (store, id, mut state) = (&self.store, &self.build_id, lock(&self.state));
        let is_notable = || {
            let is_known = [Kind::Dossier, Kind::Profile].into_iter().any(|kind| store.has(id, kind));
            is_known || state.seconds >= NOTABLE_WORK || state.dossier.history.verdict().is_some()
        };
        if !state.entries.is_empty() && is_notable() {
            let (entries, samples) = (std::mem::take(&mut state.entries), std::mem::take(&mut state.samples));
            let (readings, recipe) = (state.readings.take(), state.recipe.take());
            if let Some(readings) = readings {
                store.update(id, Kind::Readings, |old| readings.add_to(old))?;
            }
            state.dossier = store.update(id, Kind::Dossier, |old: Option<Dossier>| {
                let mut dossier = Dossier { name: self.name.clone(), ..old.unwrap_or_default() };
                entries.into_iter().for_each(|entry| dossier.history.add(entry, self.overhead));
                Dossier { recipe: recipe.or(dossier.recipe), ..dossier }
            })?;
            if !samples.0.is_empty() && state.dossier.history.verdict().is_none() {
                store.update(id, Kind::Samples, |old: Option<Samples>| {
                    let mut all = old.unwrap_or_default();
                    all.add(&samples);
                    all
                })?;
            }
        } else if !has_ended {
            return Ok(false);
        }
        let Dossier { recipe, refusal, history, .. } = &state.dossier;
        let is_loadable = recipe.as_ref().is_some_and(|it| it.sandbox.is_none() || state.root.is_some());
        let can_build = is_loadable && refusal.is_none() && !store.has(id, Kind::Blocked);
        Ok(can_build && history.wants_build(store.stock(id), tuning, has_ended))
    }

    pub fn tally(&self) -> Tally {
        let state = lock(&self.state);
        let (history, speedup) = (&state.dossier.history, state.dossier.history.speedup());
        let gain = speedup.map(|it| it.estimate - 1.0).or((state.optimized_seconds == 0.0).then_some(0.0));
        Tally {
            name: self.name.clone(),
            stage: self.store.stage(&self.build_id, &state.dossier),
            launches: state.launches,
            optimized: state.optimized,
            speedup,
            install_seconds: history.install_time(),
            cpu_seconds_saved: gain.map(|gain| gain * state.optimized_seconds - state.learning_seconds),
        }
    }
}
