//! Giving back code that is no longer used, once nothing can return into it.

mod search;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use reopt_policy::Time;
use reopt_rewrite::{Refusal, unwinder};

use self::search::{Findings, Search, Step};
use crate::error::Result;
use crate::patching::arena::Owner;
use crate::patching::cache::Role;
use crate::patching::modules::Module;
use crate::patching::target::Target;

/// The rest after a search is at least this many times the work that it took.
const REST_PER_WORK: u32 = 20;
/// It doubles with each search that frees nothing, this many times.
const MOST_DOUBLINGS: u32 = 6;
/// A process that nobody watches is searched once its cache is this full.
const SWEPT_FULLNESS: f64 = 0.125;
/// A search runs for at least this long at a time, and then rests as long.
pub(crate) const LEAST_SLICE: Duration = Duration::from_millis(5);
const CONTEXT_FUNCTIONS: [&str; 2] = ["swapcontext", "makecontext"];

#[derive(Default)]
pub(crate) struct Reclaimer {
    running: Option<Running>,
    next_search: Time,
    doublings: u32,
    /// Those that the last search was for.
    searched: BTreeSet<Owner>,
}

struct Running {
    search: Search,
    /// Nothing has led into their code since the search began.
    candidates: BTreeSet<Owner>,
    /// Entries of the directory that were empty by then.
    empty_entries: Vec<usize>,
    work: Duration,
}

impl Reclaimer {
    /// Searches on for about `time`, if a search is due. Returns the owners that are not `in_use` and have been found dead.
    /// The caller forgets them, and gives them back.
    pub fn advance(&mut self, target: &mut Target, in_use: &BTreeSet<Owner>, time: Duration) -> Result<Vec<Owner>> {
        let (began, entered) = (Instant::now(), std::mem::take(&mut target.cache.entered));
        let mut running = match self.running.take() {
            Some(mut running) => {
                running.candidates.retain(|owner| !entered.contains(owner) && !in_use.contains(owner));
                running
            }
            None => match self.begin(target, in_use) {
                Some(running) => running,
                None => return Ok(Vec::new()),
            },
        };
        let step = match running.search.advance(target, time) {
            Err(error) if error.is_gone() => return Err(error),
            outcome => outcome.unwrap_or(Step::Failed),
        };
        running.work += began.elapsed();
        let (work, dead) = match step {
            Step::Unfinished => {
                self.running = Some(running);
                return Ok(Vec::new());
            }
            Step::Failed => (running.work, Vec::new()),
            Step::Finished(findings) => {
                if !findings.is_in_routine {
                    target.cache.reuse_entries(&running.empty_entries);
                }
                (running.work, dead(target, running.candidates, &findings))
            }
        };
        self.doublings = if dead.is_empty() { MOST_DOUBLINGS.min(self.doublings + 1) } else { 0 };
        self.next_search = target.now() + target.tuning.search_rest.max(work * REST_PER_WORK);
        Ok(dead)
    }

    /// Makes one whole search at once. It gives up after `time`, and on a process that stands still.
    pub fn search_now(target: &mut Target, in_use: &BTreeSet<Owner>, time: Duration) -> Result<Vec<Owner>> {
        let (began, mut reclaimer) = (Instant::now(), Self::default());
        let mut last_ran = (began, target.process.cpu_time()?);
        loop {
            let dead = reclaimer.advance(target, in_use, LEAST_SLICE)?;
            let cpu_time = target.process.cpu_time()?;
            if cpu_time != last_ran.1 {
                last_ran = (Instant::now(), cpu_time);
            }
            let is_idle = last_ran.0.elapsed() >= target.tuning.last_search;
            if reclaimer.running.is_none() || is_idle || began.elapsed() >= time {
                return Ok(dead);
            }
            std::thread::sleep(LEAST_SLICE);
        }
    }

    fn begin(&mut self, target: &Target, in_use: &BTreeSet<Owner>) -> Option<Running> {
        let waited = target.now().checked_sub(self.next_search)?;
        let (cache, is_wary) = (&target.cache, switches_stacks(target));
        let mut candidates: BTreeSet<Owner> = cache.holdings().into_keys().collect();
        candidates.remove(&target.hook_owner);
        // Code that the program has moved may hold an earlier run's patches.
        if target.modules.iter().any(Module::has_remapped_code) {
            candidates.retain(|&owner| !cache.is_inherited(owner));
        }
        candidates.retain(|&owner| !(in_use.contains(&owner) || (is_wary && can_be_parked(target, owner))));
        // An earlier run may have died before it retired its code.
        for entry in cache.entries.iter().filter(|entry| entry.role == Role::Optimized) {
            cache.owner_at(entry.code.start).filter(|&it| cache.is_inherited(it)).map(|it| candidates.remove(&it));
        }
        let is_due = waited >= target.tuning.search_rest * ((1 << self.doublings) - 1);
        if candidates.is_empty() || (candidates.is_subset(&self.searched) && !is_due) {
            return None;
        }
        self.searched = candidates.clone();
        let (search, empty_entries) = (Search::new(target), cache.empty_entries());
        Some(Running { search, candidates, empty_entries, work: Duration::ZERO })
    }
}

/// Gives back what earlier installs have left in a member of a family, once that is much, or if forks would pay for it.
pub(crate) fn sweep(target: &mut Target, in_use: &BTreeSet<Owner>) -> Result<()> {
    if !target.swapper.is_for_forks && target.cache.fullness(&target.process, &target.modules)? < SWEPT_FULLNESS {
        return Ok(());
    }
    let dead = Reclaimer::search_now(target, in_use, target.tuning.member_search)?;
    give_back(target, &dead)
}

/// Fails only if the process has gone. What else stays listed as theirs is searched for again.
pub(crate) fn give_back(target: &mut Target, dead: &[Owner]) -> Result<()> {
    if dead.is_empty() {
        return Ok(());
    }
    let planned = target.update_recall_without(&Default::default(), dead);
    let (cache, mut mapper, _) = target.space();
    match planned.and_then(|()| cache.give_back(&mut mapper, dead)) {
        Err(error) if error.is_gone() => Err(error),
        _ => Ok(()),
    }
}

fn dead(target: &Target, mut candidates: BTreeSet<Owner>, findings: &Findings) -> Vec<Owner> {
    let is_wary = findings.is_moving || switches_stacks(target);
    candidates.retain(|&owner| !(findings.held.contains(&owner) || (is_wary && can_be_parked(target, owner))));
    let kept_stubs = target.cache.links.iter().filter(|(stubs, _)| !candidates.contains(stubs));
    let linked: BTreeSet<Owner> = kept_stubs.map(|&(_, owner)| owner).collect();
    let dead: Vec<Owner> = candidates.difference(&linked).copied().collect();
    if target.cache.arenas.iter().all(|arena| arena.can_give_back(&dead)) { dead } else { Vec::new() }
}

/// Whether a frame can stay in the owner's code while other code runs: at a call, or in a loop that a signal interrupts.
fn can_be_parked(target: &Target, owner: Owner) -> bool {
    let is_stubs = target.cache.links.range((owner, Owner::LASTING)..).next().is_some_and(|link| link.0 == owner);
    !is_stubs && (target.cache.makes_calls(owner) || target.process.catches_signals())
}

/// Whether it is known to have coroutines. It may then keep a parked stack where no search finds it: packed, or in a file.
pub(super) fn switches_stacks(target: &Target) -> bool {
    // Every C library has `longjmp`, and OpenSSL can run jobs on stacks of their own, which it never moves.
    let is_common = |module: &Module| unwinder::is_c_library(&module.image) || module.name().starts_with("libcrypto.");
    let has_contexts = |module: &Module| {
        let is_linked = |name: &&str| module.is_main && module.image.symbol_named(name).is_some();
        !is_common(module) && CONTEXT_FUNCTIONS.iter().any(|name| module.image.imports(name) || is_linked(name))
    };
    // A switch that is written by hand often has no unwind entry.
    let may_switch = |refusal: &Refusal| matches!(refusal, Refusal::SwitchesStack | Refusal::NoUnwindEntry);
    let mut switchers = target.skipped.iter().filter(|(_, (refusal, _))| may_switch(refusal));
    target.modules.iter().any(has_contexts) || switchers.any(|(&at, _)| !target.modules.at(at).is_some_and(is_common))
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::process::{Command, Stdio};

    use super::*;

    fn with_target(test: impl FnOnce(&mut Target)) {
        let mut child = Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        child.stdin.as_mut().unwrap().write_all(b"x").unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        test(&mut Target::open(child.id() as i32, Default::default(), Default::default()).unwrap().0);
        child.wait().unwrap();
    }

    #[test]
    fn a_sample_in_our_own_stubs_says_nothing_of_the_program() {
        with_target(|target| {
            for at in [target.remote.padding.unwrap(), target.remote.prepare(&target.process).unwrap()] {
                target.skip(at, target.modules.function_at(at).unwrap_err(), 1);
            }
            assert!(!switches_stacks(target) && target.skipped.is_empty(), "{:x?}", target.skipped);
        });
    }

    #[test]
    fn a_linker_stub_does_not_hide_code_without_an_unwind_entry() {
        with_target(|target| {
            let start = target.modules.iter().find(|module| module.is_main).unwrap().extent.start;
            target.skip(start + 1, Refusal::LinkerStub, 1);
            assert!(!switches_stacks(target));
            target.skip(start + 2, Refusal::NoUnwindEntry, 1);
            assert!(switches_stacks(target));
        });
    }
}
