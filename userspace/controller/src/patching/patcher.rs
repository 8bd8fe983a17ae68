//! The five-byte patches in the program's own code: those that are wanted, and those that are there.

use std::collections::BTreeMap;

use reopt_rewrite::sites::{self, PATCH_LEN};

use super::journal::Patch;
use super::modules::Modules;

use super::text::{BREAKPOINT, Bytes, Change};

/// Where two layers want one instruction, the later wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Layer {
    /// Trigger calls that are removed.
    Triggers,
    /// Jumps to progress counters. An entry that covers one leads to a copy that is counted.
    Progress,
    /// Jumps to the gates of the instrumented copy.
    Gates,
    /// Jumps to optimized code.
    Entries,
    /// Jumps to the stubs that translate return addresses.
    Hooks,
    /// Jumps to the hooks on system calls.
    Tripwires,
    /// The jump that makes the loader wait for a swap.
    Latch,
}

impl Layer {
    /// Those that lead into no copy. They are the last to go.
    pub const HOOKS: [Self; 3] = [Self::Hooks, Self::Tripwires, Self::Latch];
}

/// By the address of their five bytes, which is an instruction's or the next.
pub(crate) type Patches = BTreeMap<u64, Bytes>;

#[derive(Clone, Default)]
pub(crate) struct Patcher {
    pub wanted: BTreeMap<Layer, Patches>,
    pub applied: BTreeMap<u64, Patch>,
    /// The optimized code has detours of its own.
    pub has_taps: bool,
}

impl Patcher {
    /// Makes `memory`, read from `start`, look as it would without our patches.
    pub fn hide_patches(&self, start: u64, memory: &mut [u8]) {
        hide(&self.applied, start, memory);
    }

    /// For patches that are written behind its back. Those of other layers have been left as they were.
    pub fn note_written(&mut self, layer: Layer, patches: impl Iterator<Item = Patch>) {
        let new = patches.filter(|patch| !self.applied.contains_key(&patch.at));
        let mut new: BTreeMap<u64, Patch> = new.map(|patch| (patch.at, patch)).collect();
        self.wanted.entry(layer).or_default().append(&mut new.values().map(|it| (it.at, it.patched)).collect());
        self.applied.append(&mut new);
    }

    pub fn layer(&self, layer: Layer) -> Patches {
        self.wanted.get(&layer).cloned().unwrap_or_default()
    }

    /// Whether some patches cost more than they give, and so must not outlive us.
    pub fn has_detours(&self) -> bool {
        self.has_taps
            || [Layer::Progress, Layer::Gates]
                .iter()
                .any(|layer| self.wanted.get(layer).is_some_and(|it| !it.is_empty()))
    }

    /// Whether there is nothing, or optimized code with no detours. Between two bursts there may be hooks alone.
    pub fn may_outlive_us(&self) -> bool {
        !self.has_detours() && (self.wanted.is_empty() || self.wanted.contains_key(&Layer::Entries))
    }

    /// Whether some patches lead into copies.
    pub fn uses_copies(&self) -> bool {
        [Layer::Gates, Layer::Entries].iter().any(|layer| self.wanted.contains_key(layer))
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

/// Makes `memory`, read from `start`, look as it would without `patches`.
pub(crate) fn hide(patches: &BTreeMap<u64, Patch>, start: u64, memory: &mut [u8]) {
    for patch in patches.range(start..start + memory.len() as u64).map(|(_, patch)| patch) {
        let offset = (patch.at - start) as usize;
        let len = PATCH_LEN.min(memory.len() - offset);
        if memory[offset..][..len] == patch.patched[..len] {
            memory[offset..][..len].copy_from_slice(&patch.original[..len]);
        }
    }
}

/// The first bytes of the instruction at `site`, as its file has them.
pub(crate) fn instruction(modules: &Modules, site: u64) -> Option<Vec<u8>> {
    modules.at(site)?.file_bytes(site, PATCH_LEN + 1)
}

/// The patch that makes the door at `site` lead to `to`.
pub(crate) fn door(modules: &Modules, site: u64, to: u64) -> Option<(u64, Bytes)> {
    sites::patch(site, &instruction(modules, site)?, to)
}

/// The changes that undo a patch, even if another tool has since put a uprobe on it. The kernel replaces only the first
/// byte, and when the uprobe goes it writes the file's first byte in front of whatever is there.
/// That is the patch's own, but for a trigger call and the latch, where what follows it does not matter then.
pub(crate) fn undoing(patch: &Patch) -> [Change; 3] {
    let ([ours, a, b, c, d], [first, e, f, g, h]) = (patch.patched, patch.original);
    [(ours, first), (BREAKPOINT, BREAKPOINT), (first, first)].map(|(now, then)| Change {
        at: patch.at,
        from: [now, a, b, c, d],
        to: [then, e, f, g, h],
    })
}
