//! The family's side of its launches: which of them the supervisor still follows, and what the others were left with.

use std::sync::Arc;

use reopt_policy::Mode;
use reopt_process::{Facts, LifeEvents, Lineage};
use rustc_hash::FxHashMap;

use super::census::Census;
use super::rule::{self, Rule};
use crate::engine::events::Event;
use crate::error::Result;
use crate::launches::builder::is_stand_in;
use crate::launches::program::Tally;
use crate::launches::supervisor::{Left, Source, Supervisor};
use crate::optimizing::installed::Installed;
use crate::options::Options;

/// No further up is an ancestor's rule looked for.
const MOST_ANCESTORS: usize = 32;
/// A daemon that forks and exits can slip through one scan.
const SCANS: usize = 3;

#[derive(Default)]
pub(super) struct Launches {
    supervisor: Option<Supervisor>,
    /// From earlier supervisors.
    left: Vec<Left>,
    events: Vec<Event>,
    /// Lineages of which no process has been seen, each with the scans that it has left.
    unseen: Vec<(Lineage, usize)>,
    installed: FxHashMap<Lineage, Arc<Installed>>,
}

impl Launches {
    /// Without a `source`, it follows the machine's processes that `rules` would optimize, if the kernel tells of them.
    pub fn start(&mut self, source: Option<Source>, rules: &[Rule], options: &Options) -> Result<()> {
        self.stop();
        if let Some(earlier) = self.supervisor.take() {
            self.left.extend(earlier.take_left());
            self.events.extend(earlier.take_events());
        }
        let Some(store) = options.store_for_code().filter(|_| rules.iter().any(|rule| rule.mode == Mode::Optimize))
        else {
            return Ok(());
        };
        let (rules, units) = (rules.to_vec(), rule::Units::default());
        let machine = || {
            Some(Source::Machine(
                LifeEvents::subscribe()?.only_programs_and_failures(),
                Box::new(move |pid| is_to_be_optimized(&rules, &units, pid)),
            ))
        };
        let start = |source| Supervisor::start(source, Arc::clone(store), options.clone());
        source.or_else(machine).map(start).transpose().map(|supervisor| self.supervisor = supervisor)
    }

    pub fn stop(&mut self) {
        self.supervisor.iter_mut().for_each(Supervisor::stop);
    }

    /// Has the census scan, and then know of those that were left before that.
    pub fn scan(&mut self, census: &mut Census, is_thorough: bool) {
        self.left.extend(self.supervisor.iter().flat_map(Supervisor::take_left));
        census.scan(is_thorough);
        for Left { lineage, installed } in self.left.drain(..) {
            self.unseen.push((lineage, SCANS));
            self.installed.extend(installed.map(|installed| (lineage, installed)));
        }
        self.unseen.retain_mut(|(lineage, scans)| {
            *scans -= 1;
            !census.touch_lineage(*lineage) && *scans > 0
        });
        self.installed.retain(|lineage, _| census.seen.values().any(|seen| seen.facts.lineage == *lineage));
    }

    pub fn set_full(&self, is_full: bool) {
        self.supervisor.iter().for_each(|supervisor| supervisor.set_full(is_full));
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        self.events.drain(..).chain(self.supervisor.iter().flat_map(Supervisor::take_events)).collect()
    }

    pub fn holds_back(&self, facts: &Facts) -> bool {
        self.supervisor.as_ref().is_some_and(|supervisor| supervisor.holds_back(facts))
    }

    /// How many may hold patches that the census does not know of.
    pub fn changed(&self) -> usize {
        self.left.len() + self.supervisor.as_ref().map_or(0, Supervisor::changed)
    }

    pub fn installed(&self, lineage: Lineage) -> Option<Arc<Installed>> {
        self.installed.get(&lineage).cloned()
    }

    pub fn tallies(&self) -> Vec<Tally> {
        self.supervisor.as_ref().map(Supervisor::tallies).unwrap_or_default()
    }
}

/// As the census would find, but for a process whose parent has ended.
fn is_to_be_optimized(rules: &[Rule], units: &rule::Units, pid: i32) -> bool {
    let Some(facts) = Facts::of(pid).filter(|facts| facts.parent != std::process::id() as i32) else { return false };
    let generations = if rules.iter().any(|rule| rule.children) { MOST_ANCESTORS } else { 0 };
    let ancestors = std::iter::successors(Some(facts.clone()), |child| Facts::of(child.parent)).skip(1);
    let inherited = ancestors.take(generations).filter_map(|ancestor| rule::matching(rules, units, &ancestor).1);
    let inherited = inherited.filter(|&index| rule::may_inherit(rules, index, &facts));
    rule::matching(rules, units, &facts).0.into_iter().chain(inherited).min().is_some_and(|it| {
        rules[it].mode == Mode::Optimize && rules[it].terms.suit_stored_code() && !is_stand_in(&facts)
    })
}
