//! What copies rely on: that the modules that they were made from stay as they were.

use std::collections::BTreeMap;

use reopt_process::{PAGE, ProcessError};
use reopt_rewrite::sites::PATCH_LEN;

use super::arena::{Owner, Region};
use super::cache::Role;
use super::journal::Patch;
use super::patcher::{Layer, Patches};
use super::recall::{self, State};
use super::target::Target;
use crate::error::{Error, Result};

impl Target {
    /// From now on, the process recalls all copies if it makes one of the modules that hold `places` writable.
    pub fn rely_on(&mut self, places: impl IntoIterator<Item = u64>) -> Result<()> {
        self.ensure_current()?;
        let mut is_new = false;
        for at in places {
            is_new |= self.modules.at_mut(at).is_some_and(|it| !std::mem::replace(&mut it.is_relied_on, true));
        }
        if is_new {
            self.recall.iter_mut().try_for_each(|recall| recall.watch(&self.process, &self.modules))?;
            // It may have done so just before. What was writable all along has not been taken for constant.
            let mappings = self.process.mappings()?;
            let writable =
                self.modules.iter().filter(|it| it.is_relied_on).flat_map(|it| it.writable_constants(&mappings));
            for at in writable.filter(|&at| !self.modules.is_writable(at)).collect::<Vec<_>>() {
                self.modules.at_mut(at).into_iter().for_each(|module| module.is_outdated = true);
            }
        }
        self.ensure_current()
    }

    /// Fails until the modules are refreshed, once no copy that was made of them may be used.
    pub fn ensure_current(&mut self) -> Result<()> {
        self.heed_recall();
        if self.modules.iter().any(|module| module.is_outdated) { Err(Error::ModuleChanged) } else { Ok(()) }
    }

    /// Catches up with a recall that the process has made.
    pub fn heed_recall(&mut self) {
        let Some(touched) = self.recall.as_ref().and_then(|recall| recall.outcome(&self.process)) else { return };
        // Or else it has put other memory where an unloaded library was.
        if self.modules.at(touched).is_some_and(|module| module.permanent || module.is_still_loaded(&self.process)) {
            self.modules.note_rewritten(touched);
            // It may have copied patches with its code. If this fails, the process has gone.
            let _ = self.cache.keep_for_good(&self.process, self.hook_owner);
        }
        self.modules.iter_mut().for_each(|module| module.is_outdated |= module.is_relied_on);
        let is_there = |at: u64, patch: &Patch| {
            self.process
                .read_vec(at, PATCH_LEN)
                .is_ok_and(|now| now[1..] == patch.patched[1..] && now != patch.original)
        };
        self.patcher.applied.retain(|&at, patch| is_there(at, patch));
        self.patcher.wanted.retain(|layer, _| *layer == Layer::Latch);
        self.drop_recall();
    }

    /// Writes words that a recall would write too, unless there has been one.
    pub fn steer(&self, words: impl IntoIterator<Item = (u64, u64)>) -> Result<()> {
        let write = || words.into_iter().try_for_each(|(at, value)| self.process.write(at, &value.to_le_bytes()));
        match self.recall.as_ref().map(|recall| State::hold(Some(recall.state), &self.process, write)) {
            None | Some(Err(ProcessError::Busy(_))) => Err(Error::ModuleChanged),
            Some(outcome) => Ok(outcome?),
        }
    }

    pub fn drop_recall(&mut self) {
        self.swapper.recall = None;
        self.swapper.discard(self.recall.take().and_then(|recall| recall.image).map(|image| image.spare));
    }

    /// Makes the recall's plan right both for the patches that are there and for `goal`.
    pub fn update_recall(&mut self, goal: &BTreeMap<u64, Patch>) -> Result<()> {
        self.update_recall_without(goal, &[])
    }

    /// The same, for when these owners are about to give back what they have.
    pub fn update_recall_without(&mut self, goal: &BTreeMap<u64, Patch>, dead: &[Owner]) -> Result<()> {
        let Self { cache, modules, patcher, recall: Some(recall), .. } = &*self else { return Ok(()) };
        let controls = cache.entries.iter().filter(|entry| entry.role == Role::Control).map(|entry| entry.code.start);
        let controls: Vec<u64> =
            controls.filter(|&at| cache.owner_at(at).is_some_and(|it| !dead.contains(&it))).collect();
        let hooks: Patches = Layer::HOOKS.into_iter().flat_map(|layer| patcher.layer(layer)).collect();
        // The program may be about to hook what a hook of ours is in. Only the loader's latch stays.
        let latch = patcher.layer(Layer::Latch);
        let stays = |at: u64| hooks.contains_key(&at) && (latch.contains_key(&at) || !self.can_drop(recall::page(at)));
        let mut drops = Vec::new();
        // One patch tells whether its page is still there, but the page may have either set.
        for patches in [&patcher.applied, goal] {
            let mut firsts: Vec<&Patch> = patches.values().filter(|patch| !stays(patch.at)).collect();
            firsts.dedup_by_key(|patch| recall::page(patch.at));
            drops.append(&mut firsts);
        }
        let (steps, arena) = (recall.steps_for(&controls, drops, &hooks), recall.arena);
        if let Some(len) = recall.need(&steps, modules) {
            let start = self.take(arena, Region::Counting, len, self.hook_owner)?;
            self.recall.iter_mut().for_each(|recall| recall.use_memory(start, len));
        }
        self.recall.as_mut().map_or(Ok(()), |recall| recall.write(&self.process, &self.modules, steps))
    }

    /// Leaves out the patches that a recall could not take out without harm.
    pub fn keep_recallable(&self, patches: &mut Patches) {
        let mut last = None;
        patches.retain(|&at, _| {
            let page = recall::page(at);
            last.take_if(|(known, _)| *known != page);
            last.get_or_insert_with(|| (page, self.can_drop(page))).1
        });
    }

    /// Whether a page holds nothing that would be lost with it, but for our patches and for breakpoints.
    fn can_drop(&self, page: u64) -> bool {
        let file = self.modules.at(page + PAGE - 1).and_then(|module| module.file_bytes(page, PAGE as usize));
        let Some((file, mut memory)) = file.zip(self.process.read_vec(page, PAGE as usize).ok()) else { return false };
        self.patcher.hide_patches(page, &mut memory);
        memory == file || file.iter().zip(memory).all(|(&was, is)| is == was || is == super::text::BREAKPOINT)
    }
}
