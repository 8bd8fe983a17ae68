//! Overwriting evicted layouts.
//!
//! A layout that makes no calls has no return address on any stack. Only a thread's instruction pointer or a signal frame
//! can lead back into it. A signal handler can park its frame anywhere, so a process that has handlers keeps all its
//! layouts. In any other, the threads' stacks are searched too, for the frames of libc's own signals and of handlers that
//! have removed themselves.

use std::ops::Range;

use reopt_process::{PAGE, Position, Process};

use super::{LayoutId, Layouts};
use crate::error::Result;
use crate::patching::cache::Slot;
use crate::patching::target::Target;

/// How far above its stack pointer a thread is searched.
const STACK_PAGES: u64 = 16;

impl Layouts {
    /// Finds the evicted layouts that nothing can return into.
    pub(super) fn find_vacancies(&mut self, target: &mut Target) -> Result<()> {
        self.vacant.clear();
        if target.process.catches_signals() {
            self.known.values_mut().for_each(|layout| layout.pinned = true);
        }
        let mut unseen: Vec<(LayoutId, Vec<Range<u64>>)> = Vec::new();
        for (&id, layout) in self.known.iter().filter(|(id, layout)| !layout.pinned && !self.live.contains(id)) {
            unseen.push((id, layout.maps().map(|map| map.range.clone()).chain(layout.stubs.iter().cloned()).collect()));
        }
        if unseen.is_empty() {
            return Ok(());
        }
        // Nothing leads into an evicted layout, so a thread that has once been seen clear of it stays so.
        let Target { process, remote, cache, .. } = target;
        for tid in process.threads()? {
            let words = |Position { ip, sp }| {
                stack_words(process, sp).chain([ip]).filter(|&word| cache.contains(word)).collect::<Vec<_>>()
            };
            match remote.catcher.look(process, tid, words)? {
                Some(held) => {
                    unseen.retain(|(_, ranges)| !held.iter().any(|at| ranges.iter().any(|it| it.contains(at))))
                }
                None if process.has_user_thread(tid) => return Ok(()),
                None => {}
            }
        }
        self.vacant = unseen.into_iter().map(|(id, _)| id).collect();
        Ok(())
    }

    /// Smallest first.
    pub(super) fn vacancies(&self) -> Vec<Slot> {
        let parts = self.vacant.iter().flat_map(|id| &self.known[id].parts);
        let mut slots: Vec<Slot> = parts.map(|(slot, _)| slot.clone()).collect();
        slots.sort_unstable_by_key(|slot| slot.code.end - slot.code.start);
        slots
    }

    /// Forgets the vacant layout that starts at `base`, if there is one, and returns its space.
    pub(super) fn take_vacancy(&mut self, base: u64) -> Option<Slot> {
        let starts_there = |id: &LayoutId| self.known[id].parts.iter().any(|(slot, _)| slot.code.start == base);
        let id = self.vacant.swap_remove(self.vacant.iter().position(starts_there)?);
        self.known.remove(&id)?.parts.pop().map(|(slot, _)| slot)
    }
}

fn stack_words(process: &Process, stack: u64) -> impl Iterator<Item = u64> {
    let pages = (0..STACK_PAGES).map(move |page| (stack / PAGE * PAGE).wrapping_add(page * PAGE));
    let pages = pages.map_while(|at| process.read_vec(at, PAGE as usize).ok());
    let words = |bytes: Vec<u8>| bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect::<Vec<_>>();
    pages.flat_map(words).skip((stack % PAGE / 8) as usize)
}
