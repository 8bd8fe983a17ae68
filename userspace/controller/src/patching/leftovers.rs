//! Finding the patches that earlier runs have left in a process.

use std::collections::BTreeMap;

use reopt_process::{PAGE, Process};
use reopt_rewrite::runtime::CALL_DOOR_START;
use reopt_rewrite::sites::{self, CALL, JUMP, PATCH_LEN};

use super::cache::{Cache, Role};
use super::journal::Record;
use super::modules::Modules;

use super::text::{BREAKPOINT, Bytes, Change};
use super::trigger_calls;
use crate::error::Result;

/// The changes that would undo earlier runs' patches, in order. The journal lists them, but a forked child has
/// none and a journal can be damaged, so the code is also compared with its files.
pub(crate) fn find(process: &Process, modules: &Modules, cache: &Cache, records: &[Record]) -> Result<Vec<Change>> {
    let mut found = BTreeMap::new();
    for record in records {
        let Record::Patches { patches } = record else { continue };
        for patch in patches {
            // After an `exec` the journal describes another program.
            let same_file =
                || modules.at(patch.at)?.file_bytes(patch.at, PATCH_LEN).filter(|bytes| *bytes == patch.original);
            if process.read_vec(patch.at, PATCH_LEN).is_ok_and(|bytes| bytes == patch.patched) && same_file().is_some()
            {
                found.insert(patch.at, Change { at: patch.at, from: patch.patched, to: patch.original });
            }
        }
    }
    for module in modules.iter().filter(|module| !cache.arenas.is_empty() || module.trigger.is_some()) {
        for mapping in &module.text {
            for page in process.private_pages(mapping.range.clone())?.into_iter().filter(|&at| !module.lends(at)) {
                // A removed trigger call can reach into the next page.
                let len = (PAGE + PATCH_LEN as u64 - 1).min(mapping.range.end - page) as usize;
                let (Ok(memory), Some(file)) = (process.read_vec(page, len), module.file_bytes(page, len)) else {
                    continue;
                };
                let is_patch = |at, mut from: Bytes, to: Bytes| {
                    // Another tool may have put a uprobe on it.
                    if from[0] == BREAKPOINT && from[1..] != to[1..] {
                        from[0] = if to[0] == CALL { CALL } else { JUMP };
                    }
                    sites::leads_to(at, from).is_some_and(|place| leads_in(process, cache, [from[0], to[0]], place))
                        || trigger_calls::removal(module, at, to) == Some(from)
                };
                let listed: Vec<u64> = found.extract_if(page..page + PAGE, |_, _| true).map(|(at, _)| at).collect();
                let changes = undo_page(page, memory, &file, &listed, is_patch);
                found.extend(changes.into_iter().map(|change| (change.at, change)));
            }
        }
    }
    Ok(found.into_values().collect())
}

/// Whether bytes that start with `now`, where the file has `was`, and that lead to `place`, are a patch. A call of an
/// unwinder's that leads to a wrapper is none: it has to stay.
fn leads_in(process: &Process, cache: &Cache, [now, was]: [u8; 2], place: u64) -> bool {
    let Some(entry) = cache.entries.iter().find(|entry| entry.code.contains(&place)) else { return false };
    let is_stub = || process.read_vec(place, CALL_DOOR_START.len()).is_ok_and(|it| it == CALL_DOOR_START);
    match now {
        JUMP => true,
        CALL => was == CALL && (entry.role != Role::Support || is_stub()),
        _ => now == was,
    }
}

/// The changes, to be made in order, that undo the patches in one page: those at `listed`, and those that `is_patch`
/// knows by their bytes in `memory` and in `file`.
///
/// Where instructions start is not known here, so bytes that only overlap a patch can look like one too. That does no
/// harm, because every change puts back the file's bytes and none keeps another from being made.
fn undo_page(
    page: u64,
    mut memory: Vec<u8>,
    file: &[u8],
    listed: &[u64],
    is_patch: impl Fn(u64, Bytes, Bytes) -> bool,
) -> Vec<Change> {
    let window = |bytes: &[u8], start: usize| bytes.get(start..)?.first_chunk::<PATCH_LEN>().copied();
    let mut starts: Vec<usize> = listed.iter().map(|at| (at - page) as usize).collect();
    let mut unexplained = memory.clone();
    for (start, original) in starts.iter().filter_map(|&start| Some((start, window(file, start)?))) {
        unexplained[start..start + PATCH_LEN].copy_from_slice(&original);
    }
    let windows = unexplained.array_windows().zip(file.array_windows()).enumerate();
    let suspects = windows.filter(|&(start, (from, to))| from != to && is_patch(page + start as u64, *from, *to));
    starts.extend(suspects.map(|(start, _)| start));
    starts.sort_unstable();
    let mut changes = Vec::new();
    for (index, &start) in starts.iter().enumerate() {
        let (Some(from), Some(to)) = (window(&memory, start), window(file, start)) else { continue };
        // What the next change covers is left to it.
        let own = starts.get(index + 1).map_or(PATCH_LEN, |next| PATCH_LEN.min(next - start));
        if from[..own] != to[..own] {
            memory[start..start + PATCH_LEN].copy_from_slice(&to);
            changes.push(Change { at: page + start as u64, from, to });
        }
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_that_looks_like_a_jump_just_before_a_patch_does_not_split_it() {
        // sub ecx, ebp; je somewhere; int3 by a debugger
        let file = [0x29, 0xe9, 0x0f, 0x84, 0x36, 0xff, 0xff, 0xff, 0x90];
        let memory = [0x29, 0xe9, 0xe9, 0x11, 0x22, 0xf0, 0xf5, 0xff, 0xcc];
        for listed in [&[][..], &[0x1002]] {
            let changes = undo_page(0x1000, memory.to_vec(), &file, listed, |_, from, _| from[0] == 0xe9);
            let changes: Vec<_> = changes.iter().map(|change| (change.at, change.from, change.to)).collect();
            assert_eq!(changes, [(0x1002, [0xe9, 0x11, 0x22, 0xf0, 0xf5], [0x0f, 0x84, 0x36, 0xff, 0xff])]);
        }
    }

    #[test]
    fn overlapping_suspects_leave_no_patched_byte() {
        let (file, memory) = ([0x90; 10], [0xe9, 0xe9, 1, 0xe9, 2, 0xe9, 3, 4, 5, 6]);
        let mut page = memory;
        for change in undo_page(0, memory.to_vec(), &file, &[], |_, from, _| from[0] == 0xe9) {
            let bytes = page[change.at as usize..].first_chunk_mut().unwrap();
            assert_eq!(std::mem::replace(bytes, change.to), change.from);
        }
        assert_eq!(page, file);
    }
}
