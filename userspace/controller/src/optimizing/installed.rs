//! What is known of a process's optimized code once nobody works on the process.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use reopt_process::{Lineage, Process};

use crate::patching::hooks;
use crate::patching::journal::Patch;
use crate::patching::originals::{Originals, Sound};
use crate::patching::patcher::Layer;
use crate::patching::target::Target;
use crate::patching::text::Bytes;
use crate::report::Skipped;

/// What a process has once the code is installed, and what the children that it forks from then on have too.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Installed {
    pub lineage: Lineage,
    /// The first and last patch. Mappings are swapped in order, so a process that has both has all.
    ends: Vec<(u64, Bytes)>,
    patches: BTreeMap<u64, Patch>,
    originals: Arc<Originals>,
    /// What has been found right in any process that has this.
    sound: SharedSound,
    pub functions: usize,
    pub bytes: u64,
    pub memory_added: u64,
    pub skipped: Vec<Skipped>,
    pub is_call_free: bool,
    /// The size of its libraries and caches, which tells when it has loaded another.
    pub code_size: Option<u64>,
}

/// It only saves work, so any two are equal.
#[derive(Clone, Debug, Default)]
struct SharedSound(Arc<Mutex<Sound>>);

impl PartialEq for SharedSound {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Installed {
    /// `size` is the number of functions and of bytes.
    pub fn of(target: &Target, lineage: Lineage, originals: Arc<Originals>, (functions, bytes): (usize, u64)) -> Self {
        let entries = target.patcher.layer(Layer::Entries).into_iter();
        let mut entries =
            entries.filter(|(at, _)| target.patcher.applied.contains_key(at) && !hooks::is_site(target, *at));
        let first = entries.next();
        Self {
            lineage,
            ends: first.into_iter().chain(entries.next_back().or(first)).collect(),
            patches: target.patcher.applied.clone(),
            originals,
            sound: SharedSound::default(),
            functions,
            bytes,
            memory_added: target.cache.used_bytes(),
            skipped: Vec::new(),
            is_call_free: target.call_free.is_some(),
            code_size: target.process.code_size(),
        }
    }

    /// Whether the process has this, from its parent or from an install.
    pub fn is_in(&self, process: &Process, lineage: Lineage) -> bool {
        self.lineage == lineage && !self.ends.is_empty() && self.has_ends_in(process)
    }

    fn has_ends_in(&self, process: &Process) -> bool {
        self.ends.iter().all(|(at, bytes)| process.read_vec(*at, bytes.len()).is_ok_and(|now| now == bytes))
    }

    /// False once the process has recalled it, or another tool has changed what it was made from.
    pub fn still_serves(&self, process: &Process) -> bool {
        // No lock is held while the process's memory is read, which can wait.
        let lock = || self.sound.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut sound = std::mem::take(&mut *lock());
        let serves = self.has_ends_in(process) && self.originals.changed(process, &self.patches, &mut sound).is_none();
        *lock() = sound;
        serves
    }
}
