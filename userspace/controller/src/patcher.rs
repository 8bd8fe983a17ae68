//! The five-byte patches in the target's own code: journalled, compared with memory, and written while it is stopped.

use std::collections::BTreeMap;

use reopt_process::{PAGE, Process};
use reopt_rewrite::sites::PATCH_LEN;

use crate::Result;
use crate::journal::Patch;
use crate::modules::{self, Modules};
use crate::tracee::Tracee;

pub(crate) type Bytes = [u8; PATCH_LEN];

/// Where two layers want one instruction, the later wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Layer {
    /// NOPs over trigger calls.
    Triggers,
    /// Jumps to progress counters. An entry that covers one leads to a copy that is counted.
    Progress,
    /// Jumps to gates or to optimized code.
    Entries,
    /// Jumps to the stubs that translate return addresses.
    Hooks,
}

/// Write `to` at `at`, if `from` is there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Change {
    pub at: u64,
    pub from: Bytes,
    pub to: Bytes,
}

#[derive(Default)]
pub(crate) struct Patcher {
    wanted: BTreeMap<Layer, BTreeMap<u64, Bytes>>,
    applied: BTreeMap<u64, Patch>,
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

    pub fn layer(&self, layer: Layer) -> BTreeMap<u64, Bytes> {
        self.wanted.get(&layer).cloned().unwrap_or_default()
    }

    /// Replaces a layer's patches. One whose instruction somebody else has changed is left out.
    pub fn set(
        &mut self,
        tracee: &mut Tracee,
        modules: &Modules,
        layer: Layer,
        patches: BTreeMap<u64, Bytes>,
    ) -> Result<()> {
        let earlier = self.wanted.insert(layer, patches).unwrap_or_default();
        let wanted: BTreeMap<u64, Bytes> = self.wanted.values().flatten().map(|(&at, &bytes)| (at, bytes)).collect();
        let undone = self.applied.values().filter(|patch| !wanted.contains_key(&patch.at));
        let mut changes: Vec<Change> = undone.map(|p| Change { at: p.at, from: p.patched, to: p.original }).collect();
        let mut added = BTreeMap::new();
        for (&at, &patched) in &wanted {
            let current = self.applied.get(&at);
            let from_file = || modules.at(at)?.file_bytes(at, PATCH_LEN)?.try_into().ok();
            if current.is_none_or(|patch| patch.patched != patched)
                && let Some(original) = current.map(|patch| patch.original).or_else(from_file)
            {
                added.insert(at, Patch { at, original, patched });
                changes.push(Change { at, from: current.map_or(original, |patch| patch.patched), to: patched });
            }
        }
        if let Err(error) = tracee.journal.record_patches(added.values(), self.applied.values()) {
            // Taking the other layers out must not depend on the journal too.
            self.wanted.insert(layer, earlier);
            return Err(error);
        }
        let replaced = self.applied.values().filter(|patch| wanted.get(&patch.at) != Some(&patch.patched));
        changes.extend(replaced.flat_map(under_uprobe));
        changes.sort_by_key(|change| change.at);
        copy_pages_early(&tracee.target, modules, added.keys().copied())?;
        let patched: Vec<_> = modules.iter().filter(|m| added.range(m.extent.clone()).next().is_some()).collect();
        let unchanged = |target: &Process| modules::still_loaded(target, &patched);
        rewrite(tracee, &changes, unchanged, |change, written| match added.get(&change.at) {
            Some(patch) if written && change.to == patch.patched => _ = self.applied.insert(change.at, *patch),
            Some(_) => {}
            None => _ = self.applied.remove(&change.at),
        })
    }

    /// Drops every wish for a patch in code that has gone. Those applied are undone by the next `set`, if still there.
    pub fn forget(&mut self, range: &std::ops::Range<u64>) {
        self.wanted.values_mut().for_each(|layer| layer.retain(|at, _| !range.contains(at)));
    }
}

/// Undoes a patch on which another tool has since put a uprobe. The kernel replaces only the first byte, and when the
/// uprobe goes it writes the file's first byte in front of whatever is there.
fn under_uprobe(patch: &Patch) -> [Change; 2] {
    const BREAKPOINT: u8 = 0xcc;
    let ([_, a, b, c, d], [first, e, f, g, h]) = (patch.patched, patch.original);
    [BREAKPOINT, first].map(|byte| Change { at: patch.at, from: [byte, a, b, c, d], to: [byte, e, f, g, h] })
}

/// The first write to a page of a file copies it, which need not happen during a pause. Writing back a byte just read
/// is harmless only where nothing else can be mapped in between.
fn copy_pages_early(target: &Process, modules: &Modules, sites: impl Iterator<Item = u64>) -> Result<()> {
    let mut sites: Vec<u64> = sites.filter(|&at| modules.is_permanent(at)).collect();
    sites.dedup_by_key(|at| *at / PAGE);
    for at in sites {
        target.write(at, &target.read_vec(at, 1)?)?;
    }
    Ok(())
}

/// Makes `changes`, which are sorted and each within one page, and tells `done` which took effect.
pub(crate) fn rewrite(
    tracee: &mut Tracee,
    changes: &[Change],
    check: impl Fn(&Process) -> bool + Sync,
    mut done: impl FnMut(&Change, bool) + Send,
) -> Result<()> {
    let pages: Vec<&[Change]> = changes.chunk_by(|a, b| a.at / PAGE == b.at / PAGE).collect();
    tracee.in_batches(&pages, check, |target, page| {
        let start = page[0].at;
        // A page that cannot be read has been unmapped, with whatever we had put there.
        let mut bytes =
            target.read_vec(start, (page[page.len() - 1].at - start) as usize + PATCH_LEN).unwrap_or_default();
        let mut apply = |change: &Change| {
            let found = bytes.get_mut((change.at - start) as usize..).and_then(<[u8]>::first_chunk_mut);
            found.filter(|found| **found == change.from).map(|found| *found = change.to).is_some()
        };
        let written: Vec<bool> = page.iter().map(&mut apply).collect();
        if written.contains(&true) {
            target.write(start, &bytes)?;
        }
        page.iter().zip(written).for_each(|(change, written)| done(change, written));
        Ok(())
    })
}
