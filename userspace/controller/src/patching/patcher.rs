//! The five-byte patches in the program's own code: those that are wanted, and those that are there.

use std::collections::BTreeMap;

use reopt_rewrite::sites::PATCH_LEN;

use super::journal::Patch;
use super::modules::Modules;
use super::spare::BREAKPOINT;
use super::text::{Bytes, Change};

/// Where two layers want one instruction, the later wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Layer {
    /// NOPs over trigger calls.
    Triggers,
    /// Jumps to progress counters. An entry that covers one leads to a copy that is counted.
    Progress,
    /// Jumps to the gates of the instrumented copy.
    Gates,
    /// Jumps to optimized code.
    Entries,
    /// Jumps to the stubs that translate return addresses.
    Hooks,
    /// The jump that makes the loader wait for a swap.
    Latch,
}

pub(crate) type Patches = BTreeMap<u64, Bytes>;

#[derive(Default)]
pub(crate) struct Patcher {
    pub wanted: BTreeMap<Layer, Patches>,
    pub applied: BTreeMap<u64, Patch>,
}

impl Patcher {
    /// Makes `memory`, read from `start`, look as it would without our patches.
    pub fn hide_patches(&self, start: u64, memory: &mut [u8]) {
        for patch in self.applied.range(start..start + memory.len() as u64).map(|(_, patch)| patch) {
            if let Some(bytes) = memory[(patch.at - start) as usize..].first_chunk_mut()
                && *bytes == patch.patched
            {
                *bytes = patch.original;
            }
        }
    }

    pub fn layer(&self, layer: Layer) -> Patches {
        self.wanted.get(&layer).cloned().unwrap_or_default()
    }

    /// Whether some patches cost more than they give, and so must not outlive us.
    pub fn has_detours(&self) -> bool {
        [Layer::Progress, Layer::Gates].iter().any(|layer| self.wanted.get(layer).is_some_and(|it| !it.is_empty()))
    }

    /// What should be there.
    pub fn goal(&self, modules: &Modules) -> BTreeMap<u64, Patch> {
        let patch = |(&at, &patched): (&u64, &Bytes)| {
            let from_file = || modules.at(at)?.file_bytes(at, PATCH_LEN)?.try_into().ok();
            let original = self.applied.get(&at).map(|patch| patch.original).or_else(from_file)?;
            Some((at, Patch { at, original, patched }))
        };
        self.wanted.values().flatten().filter_map(patch).collect()
    }

    /// Drops every patch in code that has gone.
    pub fn forget(&mut self, range: &std::ops::Range<u64>) {
        self.wanted.values_mut().for_each(|layer| layer.retain(|at, _| !range.contains(at)));
    }
}

/// The changes that undo a patch, even if another tool has since put a uprobe on it. The kernel replaces only the first
/// byte, and when the uprobe goes it writes the file's first byte in front of whatever is there.
pub(crate) fn undoing(patch: &Patch) -> [Change; 3] {
    let ([ours, a, b, c, d], [first, e, f, g, h]) = (patch.patched, patch.original);
    [(ours, first), (BREAKPOINT, BREAKPOINT), (first, first)].map(|(now, then)| Change {
        at: patch.at,
        from: [now, a, b, c, d],
        to: [then, e, f, g, h],
    })
}
