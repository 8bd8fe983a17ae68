//! The profile as a whole: its modules, and the records that span them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::ops::{Index, IndexMut};
use std::path::Path;
use std::time::Duration;

use crate::Module;

/// How a profile's counts were obtained.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// Counters in the code counted executions.
    Instrumented,
    /// A timer sampled the whole program, so code without samples is cold.
    Sampled,
    /// A timer sampled part of the program, so nothing is known of code without samples.
    PartialSampled,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Kind::Instrumented => "instrumented",
            Kind::Sampled => "sampled",
            Kind::PartialSampled => "partial sampled",
        })
    }
}

/// Names a module within the profile that gave out this value. Index that profile with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ModuleId(pub(crate) usize);

impl ModuleId {
    /// The location of an ELF virtual address in this module.
    pub fn at(self, address: u64) -> Location {
        Location { module: self, address }
    }
}

/// An address in a module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Location {
    /// The module.
    pub module: ModuleId,
    /// The virtual address in its ELF file.
    pub address: u64,
}

/// What a program did while it was recorded. Every `add_` method adds to what is already there.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Profile {
    /// How the counts were obtained.
    pub kind: Kind,
    /// How long the recording lasted.
    pub duration: Option<Duration>,
    /// The share of the duration, from 0 to 1, in which counters ran. Counts are stored unscaled.
    pub duty_cycle: Option<f64>,
    /// The CPU time that one stack sample stands for.
    pub sample_period: Option<Duration>,
    pub(crate) modules: Vec<Module>,
    pub(crate) stacks: BTreeMap<Vec<Location>, u64>,
    pub(crate) contexts: BTreeMap<(Vec<Location>, Location), u64>,
    /// Samples by the address that was running. Derived from `stacks`.
    pub(crate) running: BTreeMap<Location, u64>,
    /// Samples by the calls that were in progress. Derived from `stacks`.
    pub(crate) calling: BTreeMap<Location, u64>,
    by_build: BTreeMap<(String, OsString), ModuleId>,
}

impl Profile {
    /// The most frames that a stack or a calling context keeps. Outer ones are dropped.
    pub const MAX_DEPTH: usize = 1024;

    /// A profile in which nothing is recorded.
    pub fn new(kind: Kind) -> Self {
        Profile {
            kind,
            duration: None,
            duty_cycle: None,
            sample_period: None,
            modules: Vec::new(),
            stacks: BTreeMap::new(),
            contexts: BTreeMap::new(),
            running: BTreeMap::new(),
            calling: BTreeMap::new(),
            by_build: BTreeMap::new(),
        }
    }

    /// Finds the module with this build ID, or adds it. A module whose build ID is empty is known by its path.
    pub fn add_module(&mut self, build_id: &str, path: &str) -> ModuleId {
        self.add_file(build_id, Path::new(path))
    }

    /// Like [`add_module`](Self::add_module), for a path that can be any bytes.
    pub fn add_file(&mut self, build_id: &str, path: &Path) -> ModuleId {
        let key = (build_id.to_owned(), if build_id.is_empty() { path.into() } else { OsString::new() });
        *self.by_build.entry(key).or_insert_with(|| {
            self.modules.push(Module::new(build_id, path));
            ModuleId(self.modules.len() - 1)
        })
    }

    /// The modules, in the order in which they were added.
    pub fn modules(&self) -> impl Iterator<Item = (ModuleId, &Module)> {
        self.modules.iter().enumerate().map(|(index, module)| (ModuleId(index), module))
    }

    /// Adds samples of a stack, innermost frame first.
    ///
    /// The first frame is the instruction that was running. Each other is a return address minus one, which is the
    /// last byte of its call.
    pub fn add_stack(&mut self, frames: &[Location], count: u64) {
        let frames = &frames[..frames.len().min(Self::MAX_DEPTH)];
        let Some((leaf, callers)) = frames.split_first() else { return };
        add(self.running.entry(*leaf).or_default(), count);
        let mut callers = callers.to_vec();
        callers.sort_unstable();
        callers.dedup();
        for caller in callers {
            add(self.calling.entry(caller).or_default(), count);
        }
        add(self.stacks.entry(frames.to_vec()).or_default(), count);
    }

    /// The sampled stacks, in the form of [`add_stack`](Self::add_stack), with their numbers of samples.
    pub fn stacks(&self) -> impl Iterator<Item = (&[Location], u64)> {
        self.stacks.iter().map(|(frames, count)| (frames.as_slice(), *count))
    }

    /// Adds calls of `target` made through a chain of call instructions, outermost first.
    ///
    /// The chain's last call is the one that reached `target`. Its first need not be in the program's entry
    /// point, and if that call was not counted itself, it is known by its last byte.
    pub fn add_context(&mut self, calls: &[Location], target: Location, count: u64) {
        let calls = &calls[calls.len().saturating_sub(Self::MAX_DEPTH)..];
        add(self.contexts.entry((calls.to_vec(), target)).or_default(), count);
    }

    /// The calling contexts, in the form of [`add_context`](Self::add_context).
    pub fn contexts(&self) -> impl Iterator<Item = (&[Location], Location, u64)> {
        self.contexts.iter().map(|((calls, target), count)| (calls.as_slice(), *target, *count))
    }
}

impl Index<ModuleId> for Profile {
    type Output = Module;

    fn index(&self, id: ModuleId) -> &Module {
        &self.modules[id.0]
    }
}

impl IndexMut<ModuleId> for Profile {
    fn index_mut(&mut self, id: ModuleId) -> &mut Module {
        &mut self.modules[id.0]
    }
}

pub(crate) fn add(total: &mut u64, count: u64) {
    *total = total.saturating_add(count);
}

pub(crate) fn sum(counts: impl IntoIterator<Item = u64>) -> u64 {
    counts.into_iter().fold(0, u64::saturating_add)
}
