//! First-level triggers: hearing which loops are hot, removing their calls, and putting them back later.
//!
//! A probed call costs microseconds. So a site is removed as soon as it is hot, all that have been hit are removed when
//! together they have spent a budget, and each time a site is put back it waits twice as long for the next.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use reopt_process::trigger::TriggerFeed;
use reopt_rewrite::sites::PATCH_LEN;
use rustc_hash::FxHashMap;

use crate::error::Result;
use crate::patching::modules::Module;
use crate::patching::patcher::Layer;
use crate::patching::target::Target;
use crate::patching::text::Bytes;
use crate::patching::trigger_calls::removal;

/// The budget, in thresholds.
const BUDGET: u64 = 8;
const FIRST_REST: Duration = Duration::from_secs(4);
const LONGEST_REST: Duration = Duration::from_secs(600);
/// Sites that are due this soon are put back together, in one swap.
const REARM_SLACK: Duration = Duration::from_secs(1);

fn starts_with_long_nop(bytes: &[u8]) -> bool {
    let prefixes = bytes.iter().take_while(|byte| matches!(byte, 0x66 | 0x2e)).count();
    bytes[prefixes..].starts_with(&[0x0f, 0x1f])
}

#[derive(Default)]
pub(crate) struct Triggers {
    feeds: Vec<TriggerFeed>,
    removed: BTreeMap<u64, Bytes>,
    due: BinaryHeap<Reverse<(Instant, u64)>>,
    rests: FxHashMap<u64, Duration>,
    /// The sites that have become hot since this was last taken.
    pub hot: Vec<u64>,
}

impl Triggers {
    /// Also returns why a trigger could not be probed.
    pub fn attach(target: &Target, threshold: u64) -> (Self, Option<String>) {
        let (mut triggers, mut problem, process) = (Self::default(), None, &target.process);
        for module in target.modules.iter().filter(|module| module.refusal.is_none() && module.selected.allows_any()) {
            let Some(trigger) = module.trigger else { continue };
            let Some(offset) = module.image.file_offset(module.svma(trigger)) else { continue };
            // Recent kernels turn a probe on a long NOP into a call, which would write into the red zone.
            if module.file_bytes(trigger, 15).is_none_or(|bytes| starts_with_long_nop(&bytes)) {
                problem = Some(format!("the trigger in {} starts with a long NOP", module.name()));
                continue;
            }
            let (path, budget) = (reopt_process::path_of(module.image.file()), threshold.saturating_mul(BUDGET));
            match TriggerFeed::attach(process.pid(), &path, offset, threshold, budget) {
                Ok(feed) => triggers.feeds.push(feed),
                Err(error) => problem = Some(error.to_string()),
            }
        }
        (triggers, problem)
    }

    pub fn is_active(&self) -> bool {
        !self.feeds.is_empty()
    }

    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.feeds.iter().map(AsFd::as_fd).collect()
    }

    /// Starts the back-off again, once the program has changed.
    pub fn hasten(&mut self) {
        let soon = Instant::now() + FIRST_REST;
        self.due = self.due.iter().map(|&Reverse((due, at))| Reverse((due.min(soon), at))).collect();
        self.rests.clear();
    }

    /// Removes the sites that are hot or over budget, and puts back those that are due.
    pub fn service(&mut self, target: &mut Target) -> Result<()> {
        let (now, mut spent, mut changed) = (Instant::now(), Vec::new(), false);
        for feed in &mut self.feeds {
            let hot = feed.take_hot();
            self.hot.extend(hot.iter().map(|returns_to| returns_to.wrapping_sub(PATCH_LEN as u64)));
            spent.extend(hot);
            if feed.budget_spent() {
                spent.extend(feed.counts().into_iter().filter(|&(_, count)| count > 0).map(|(site, _)| site));
                feed.reset_budget();
            }
        }
        for at in spent.into_iter().map(|returns_to| returns_to.wrapping_sub(PATCH_LEN as u64)) {
            let removal = |module: &Module| removal(module, at, module.file_bytes(at, PATCH_LEN)?.try_into().ok()?);
            let Some(removal) = target.modules.at(at).and_then(removal) else {
                // It cannot be removed, so it would be probed for ever. Samples take over.
                self.feeds.clear();
                continue;
            };
            if self.removed.insert(at, removal).is_none() {
                let rest =
                    self.rests.entry(at).and_modify(|rest| *rest = LONGEST_REST.min(*rest * 2)).or_insert(FIRST_REST);
                self.due.push(Reverse((now + *rest, at)));
                changed = true;
            }
        }
        if self.is_active() && self.due.peek().is_some_and(|Reverse((due, _))| *due <= now) {
            while let Some(&Reverse((due, at))) = self.due.peek()
                && due <= now + REARM_SLACK
            {
                self.due.pop();
                self.removed.remove(&at);
                self.feeds.iter_mut().for_each(|feed| feed.reset(at + PATCH_LEN as u64));
                changed = true;
            }
        }
        // A recall puts the calls back.
        if changed || (!self.removed.is_empty() && !target.patcher.wanted.contains_key(&Layer::Triggers)) {
            let still_loaded = |at: &u64, _: &mut Bytes| target.modules.at(*at).is_some_and(|m| m.trigger.is_some());
            self.removed.retain(still_loaded);
            target.patch(Layer::Triggers, self.removed.clone(), &[])?;
        }
        Ok(())
    }
}
