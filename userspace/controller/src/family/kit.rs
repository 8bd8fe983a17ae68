//! Optimized code that is emitted and checked once, and installed in every process that has the same addresses.
//!
//! The checker's proof rests on the bytes of the original, on the slots and constants that it read, and on where the
//! copy and its counters lie. A kit records those, and serves only a process in which they are all the same.

use std::collections::BTreeMap;

use reopt_process::{Lineage, Mapping, PAGE, Process};
use reopt_profile::Profile;

use crate::arena::Region;
use crate::modules::Module;
use crate::optimizer::{self, Draft};
use crate::patcher::Bytes;
use crate::profiler::{Counts, Profiler};
use crate::subject::Subject;
use crate::traces::Traces;
use crate::{Options, Result, Skipped, attach, warm};

pub(super) struct Kit {
    /// Only a `fork` gives two processes the same relocated constants for certain.
    lineage: Lineage,
    modules: Vec<Loaded>,
    is_call_free: bool,
    draft: Draft,
    /// For each part: a function in it, and where its counters start.
    anchors: Vec<(u64, u64)>,
    skipped: Vec<Skipped>,
}

struct Loaded {
    text: Vec<Mapping>,
    is_permanent: bool,
    bindings: BTreeMap<u64, u64>,
}

/// What a process has once a kit is installed, and what the children that it forks from then on have too.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Fitting {
    pub lineage: Lineage,
    /// The first and last patch. They are made and removed in order, so a process that has both has all.
    ends: Vec<(u64, Bytes)>,
    pub functions: usize,
    pub bytes: u64,
    pub memory_added: u64,
    pub skipped: Vec<Skipped>,
    pub is_call_free: bool,
    /// The size of its libraries and caches, which tells when it has loaded another.
    pub code_size: Option<u64>,
}

impl Fitting {
    pub fn is_in(&self, target: &Process) -> bool {
        let is_there = |(at, bytes): &(u64, Bytes)| target.read_vec(*at, bytes.len()).is_ok_and(|now| now == bytes);
        !self.ends.is_empty() && self.ends.iter().all(is_there)
    }
}

impl Kit {
    /// The process must have its hooks.
    pub fn make(subject: &mut Subject, lineage: Lineage, profile: &Profile, options: &Options) -> Result<Self> {
        let counts = warm::counts(subject, profile);
        let functions: Vec<&Counts> = counts.iter().collect();
        let mut draft = optimizer::draft(subject, &functions, &optimizer::options(options, &counts), &[])?;
        let mut anchors = Vec::new();
        for part in &mut draft.parts {
            part.optimized.sites.retain(|&site| subject.may_patch(site));
            let is_here = |start: &&u64| {
                subject.modules.at(**start).and_then(|m| subject.cache.arena_reaching(&m.extent)) == Some(part.arena)
            };
            let function = draft.starts.iter().find(is_here).copied().unwrap_or(0);
            anchors.push((function, subject.cache.arenas[part.arena].room(Region::Data).start));
        }
        let loaded = |module: &Module| Loaded {
            text: module.text.clone(),
            is_permanent: module.permanent,
            bindings: module.bindings.clone(),
        };
        let (modules, skipped) = (subject.modules.iter().map(loaded).collect(), attach::skipped(subject, 0));
        Ok(Self { lineage, modules, is_call_free: subject.call_free.is_some(), draft, anchors, skipped })
    }

    /// Whether the kit is right for this process too, which must have its hooks. It reserves the arenas to find out.
    pub fn suits(&self, subject: &mut Subject, lineage: Lineage) -> Result<bool> {
        if lineage != self.lineage || subject.call_free.is_some() != self.is_call_free {
            return Ok(false);
        }
        for loaded in &self.modules {
            let Some(module) = loaded.text.first().and_then(|text| subject.modules.at(text.range.start)) else {
                return Ok(false);
            };
            let is_bound_alike = |(&slot, &value)| subject.tracee.target.read_u64(slot).is_ok_and(|now| now == value);
            let is_same = module.text == loaded.text && module.permanent == loaded.is_permanent;
            if !is_same || !loaded.bindings.iter().all(is_bound_alike) || !has_its_files_code(subject, module)? {
                return Ok(false);
            }
        }
        for (part, &(function, counters)) in self.draft.parts.iter().zip(&self.anchors) {
            let Some(arena) = subject.arena_at(function)? else { return Ok(false) };
            let (base, in_text) = (part.optimized.fragment.base, subject.room_in_text(arena));
            let room = |region| subject.cache.arenas[arena].room(region).start;
            let is_free = room(Region::Optimized) == base || in_text.is_some_and(|room| room.start == base);
            if !is_free || room(Region::Data) != counters {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Into the process that it was made for, or one that it `suits`.
    pub fn install(&self, subject: &mut Subject) -> Result<Fitting> {
        for loaded in &self.modules {
            // Each pause that patches a library which can be unloaded compares them again.
            if let Some(module) = loaded.text.first().and_then(|text| subject.modules.at_mut(text.range.start)) {
                module.bindings.extend(&loaded.bindings);
            }
        }
        let mut draft = self.draft.clone();
        for (part, &(function, _)) in draft.parts.iter_mut().zip(&self.anchors) {
            part.arena = subject.arena_at(function)?.unwrap_or(part.arena);
        }
        let mut traces = Traces::of_draft(subject, draft)?;
        traces.switch_on(subject, &Profiler::default())?;
        let patches = || traces.entry_patches().filter(|&(at, _)| !subject.is_hook_site(at));
        Ok(Fitting {
            lineage: self.lineage,
            ends: patches().min().into_iter().chain(patches().max()).collect(),
            functions: traces.functions(),
            bytes: traces.bytes(),
            memory_added: subject.cache.used_bytes(),
            skipped: self.skipped.clone(),
            is_call_free: self.is_call_free,
            code_size: subject.tracee.target.library_size(),
        })
    }
}

/// False if a debugger, a uprobe or the program has changed any of the module's code.
fn has_its_files_code(subject: &Subject, module: &Module) -> Result<bool> {
    let target = &subject.tracee.target;
    for mapping in &module.text {
        for page in target.private_pages(mapping.range.clone())?.into_iter().filter(|&at| !module.lends(at)) {
            let mut memory = target.read_vec(page, PAGE as usize)?;
            subject.patcher.hide_patches(page, &mut memory);
            if Some(memory) != module.file_bytes(page, PAGE as usize) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
