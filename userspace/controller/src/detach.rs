//! Putting a process's code back, whether we patched it or an earlier run did.

use std::collections::BTreeMap;

use reopt_process::{PAGE, STUB_LEN, is_stub};
use reopt_rewrite::instrument::control;
use reopt_rewrite::sites::{self, PATCH_LEN};

use crate::cache::Role;
use crate::journal::Record;
use crate::patcher::{self, Bytes, Change, Layer};
use crate::subject::Subject;
use crate::{Limits, Result, tracee, triggers};

/// Undoes what `--keep` or a killed controller left. Returns the number of patches that it removed.
pub fn detach(pid: i32) -> Result<usize> {
    let (mut subject, records) = Subject::open(pid, Limits::default())?;
    subject.undo(&records)
}

impl Subject {
    /// Undoes what earlier runs left, given their journal's records. Returns the number of patches that it removed.
    pub fn undo(&mut self, records: &[Record]) -> Result<usize> {
        let (hooks, others): (Vec<Change>, Vec<Change>) =
            self.leftovers(records)?.into_iter().partition(|change| self.is_hook_site(change.at));
        patcher::rewrite(&mut self.tracee, &others, |_| true, |_, _| {})?;
        self.evacuate()?;
        patcher::rewrite(&mut self.tracee, &hooks, |_| true, |_, _| {})?;
        self.erase_stubs()?;
        crate::record::Published::remove(self.tracee.target.pid());
        crate::status::remove(self.tracee.target.pid());
        self.tracee.journal.clear();
        Ok(hooks.len() + others.len())
    }

    /// Removes this run's patches, and gets the threads out of the caches.
    pub fn restore(&mut self) -> Result<()> {
        // First, or removing an entry would write the trigger's NOP that it covers.
        self.patch(Layer::Triggers, BTreeMap::new())?;
        self.patch(Layer::Progress, BTreeMap::new())?;
        self.withdraw()?;
        self.patch(Layer::Hooks, BTreeMap::new())?;
        self.tracee.journal.clear();
        Ok(())
    }

    /// Stops using the instrumented and the optimized code.
    pub fn withdraw(&mut self) -> Result<()> {
        self.patch(Layer::Entries, BTreeMap::new())?;
        self.evacuate()
    }

    /// Makes every twin and instrumented function leave at its next check. No patch may lead to a gate any more.
    pub fn dismiss_twins(&self) -> Result<()> {
        for entry in self.cache.entries.iter().filter(|entry| entry.role == Role::Control) {
            let set = |word: u64, value: u64| self.tracee.target.write(entry.code.start + word, &value.to_le_bytes());
            set(control::FUEL, (i64::MIN / 2) as u64)?;
            set(control::HIGH, 0)?;
            set(control::LEAVING, 1)?;
            set(control::LOW, 0)?;
        }
        Ok(())
    }

    /// Once no patch leads into the caches: sends what is still running there back to the original.
    fn evacuate(&mut self) -> Result<()> {
        self.dismiss_twins()?;
        let was_optimized = self.cache.entries.iter().any(|entry| entry.role == Role::Optimized);
        self.cache.retire_optimized(&mut self.tracee)?;
        if was_optimized { self.move_out_of_retired() } else { Ok(()) }
    }

    /// A loop without calls leaves retired code only if its thread is moved.
    pub fn move_out_of_retired(&mut self) -> Result<()> {
        let mut maps: Vec<reopt_rewrite::CodeMap> = Vec::new();
        for _ in 0..16 {
            let retired: Vec<_> = self.cache.entries.iter().filter(|entry| entry.role == Role::Retired).collect();
            let stuck = self.tracee.pause(|paused| {
                paused.move_threads(|at, _| maps.iter().find_map(|map| map.origin(at)).filter(|o| o.1).map(|o| o.0));
                let positions = paused.positions().map(|(at, _)| at);
                Ok(positions.filter(|at| retired.iter().any(|entry| entry.code.contains(at))).collect::<Vec<_>>())
            })?;
            if stuck.is_empty() {
                break;
            }
            for at in stuck {
                if !maps.iter().any(|map| map.range.contains(&at)) {
                    maps.extend(self.cache.map_at(&self.tracee.target, at));
                }
            }
            std::thread::sleep(self.tracee.rest());
        }
        Ok(())
    }

    /// The changes that would undo earlier runs' patches, in order. The journal lists them, but a forked child has
    /// none and a journal can be damaged, so the code is also compared with its files.
    pub fn leftovers(&self, records: &[Record]) -> Result<Vec<Change>> {
        let target = &self.tracee.target;
        let mut found = BTreeMap::new();
        for record in records {
            let Record::Patches { patches } = record else { continue };
            for patch in patches {
                // After an `exec` the journal describes another program.
                let same_file = || {
                    self.modules.at(patch.at)?.file_bytes(patch.at, PATCH_LEN).filter(|bytes| *bytes == patch.original)
                };
                if target.read_vec(patch.at, PATCH_LEN).is_ok_and(|bytes| bytes == patch.patched)
                    && same_file().is_some()
                {
                    found.insert(patch.at, Change { at: patch.at, from: patch.patched, to: patch.original });
                }
            }
        }
        for module in self.modules.iter().filter(|module| !self.cache.arenas.is_empty() || module.trigger.is_some()) {
            for mapping in &module.text {
                for page in target.private_pages(mapping.range.clone())?.into_iter().filter(|&at| !module.lends(at)) {
                    // A removed trigger call can reach into the next page.
                    let len = (PAGE + PATCH_LEN as u64 - 1).min(mapping.range.end - page) as usize;
                    let (Ok(memory), Some(file)) = (target.read_vec(page, len), module.file_bytes(page, len)) else {
                        continue;
                    };
                    let is_patch = |at, from, to| {
                        sites::jump_target(at, from).is_some_and(|to| self.cache.has_code_at(to))
                            || triggers::is_removed_call(module, at, from, to)
                    };
                    let listed: Vec<u64> = found.extract_if(page..page + PAGE, |_, _| true).map(|(at, _)| at).collect();
                    let changes = undo_page(page, memory, &file, &listed, is_patch);
                    found.extend(changes.into_iter().map(|change| (change.at, change)));
                }
            }
        }
        Ok(found.into_values().collect())
    }

    /// Clears the padding that a controller killed in the middle of a system call left its stub in. A stub is known by
    /// its shape, so that a damaged journal or a `fork` loses none.
    pub fn erase_stubs(&mut self) -> Result<()> {
        for module in self.modules.iter().filter(|module| module.permanent) {
            let Some(at) = tracee::padding(module) else { continue };
            let Some(original) = module.file_bytes(at, STUB_LEN) else { continue };
            let memory = self.tracee.target.read_vec(at, STUB_LEN)?;
            if memory != original && is_stub(&memory) {
                self.tracee.pause(|paused| {
                    if paused.positions().any(|(ip, _)| ip.wrapping_sub(at) < STUB_LEN as u64) {
                        return Err(reopt_process::ProcessError::Busy("a thread is still in a system call stub"));
                    }
                    paused.target().write(at, &original)
                })?;
            }
        }
        Ok(())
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
