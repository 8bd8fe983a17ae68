//! Overwriting evicted traces.
//!
//! A trace that makes no calls has no return address on any stack. Only a thread's instruction pointer or a signal frame
//! can lead back into it. A signal handler can park its frame anywhere, so a process that has handlers keeps all its
//! traces. In any other, the threads' stacks are searched too, for the frames of libc's own signals and of handlers that
//! have removed themselves.

use std::ops::Range;

use reopt_process::{PAGE, Process};

use super::{TraceId, Traces};
use crate::Result;
use crate::cache::Slot;
use crate::subject::Subject;

/// How far above its stack pointer a thread is searched.
const STACK_PAGES: u64 = 16;

impl Traces {
    /// Finds the evicted traces that nothing can return into.
    pub(super) fn find_vacancies(&mut self, subject: &mut Subject) -> Result<()> {
        self.vacant.clear();
        if subject.tracee.target.catches_signals() {
            self.known.values_mut().for_each(|trace| trace.pinned = true);
        }
        let mut unseen: Vec<(TraceId, Vec<Range<u64>>)> = Vec::new();
        for (&id, trace) in self.known.iter().filter(|(id, trace)| !trace.pinned && !self.live.contains(id)) {
            unseen.push((id, trace.maps().map(|map| map.range.clone()).chain(trace.stubs.iter().cloned()).collect()));
        }
        if unseen.is_empty() {
            return Ok(());
        }
        let (time, cache) = (subject.tracee.batch_time(), &subject.cache);
        let held = subject.tracee.pause(|paused| {
            let mut held = Vec::new();
            for (at, stack) in paused.positions() {
                if paused.elapsed() > time {
                    return Ok(None);
                }
                held.extend(stack_words(paused.target(), stack).chain([at]).filter(|&word| cache.contains(word)));
            }
            Ok(Some(held))
        })?;
        if let Some(held) = held {
            unseen.retain(|(_, ranges)| !held.iter().any(|at| ranges.iter().any(|range| range.contains(at))));
            self.vacant = unseen.into_iter().map(|(id, _)| id).collect();
        }
        Ok(())
    }

    /// Smallest first.
    pub(super) fn vacancies(&self) -> Vec<Slot> {
        let parts = self.vacant.iter().flat_map(|id| &self.known[id].parts);
        let mut slots: Vec<Slot> = parts.map(|(slot, _)| slot.clone()).collect();
        slots.sort_unstable_by_key(|slot| slot.code.end - slot.code.start);
        slots
    }

    /// Forgets the vacant trace that starts at `base`, if there is one, and returns its space.
    pub(super) fn take_vacancy(&mut self, base: u64) -> Option<Slot> {
        let starts_there = |id: &TraceId| self.known[id].parts.iter().any(|(slot, _)| slot.code.start == base);
        let id = self.vacant.swap_remove(self.vacant.iter().position(starts_there)?);
        self.known.remove(&id)?.parts.pop().map(|(slot, _)| slot)
    }
}

fn stack_words(target: &Process, stack: u64) -> impl Iterator<Item = u64> {
    let pages = (0..STACK_PAGES).map(move |page| (stack / PAGE * PAGE).wrapping_add(page * PAGE));
    let pages = pages.map_while(|at| target.read_vec(at, PAGE as usize).ok());
    let words = |bytes: Vec<u8>| bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect::<Vec<_>>();
    pages.flat_map(words).skip((stack % PAGE / 8) as usize)
}
