//! Keeping track of the machine's processes: which match a rule, and which may have inherited our patches.

use std::path::Path;
use std::time::{Duration, Instant};

use reopt_policy::Mode;
use reopt_process::{Facts, LifeEvent, Lineage};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::rule::{self, Rule};

/// A new process is looked at in every scan for this long, since it is likely to `exec` or to change its cgroup.
const YOUTH: Duration = Duration::from_secs(2);
const RECHECK: Duration = Duration::from_secs(5);
/// Where the kernel tells of forks, programs, names and exits, only a move to another cgroup is left to find. So many
/// processes then have their turn in each `RECHECK`.
const TURNS: usize = 100;
/// Among more processes, the turns come half as often.
const MANY: usize = 800;
/// Listing so many processes takes as long as looking at one.
const LISTED_PER_LOOK: usize = 8;

/// A process that we have changed. Those that it forks from `since_ticks` on have the changes too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Touched {
    pub pid: i32,
    pub start_ticks: u64,
    pub lineage: Lineage,
    pub since_ticks: u64,
}

pub(super) struct Seen {
    pub facts: Facts,
    looked: Instant,
    /// The first rule that it matches itself, the first of those that covers children, and the first of an ancestor.
    own: Option<usize>,
    passed_on: Option<usize>,
    inherited: Option<usize>,
    /// Since when it may hold patches of ours.
    pub touched: Option<u64>,
}

fn first(a: Option<usize>, b: Option<usize>) -> Option<usize> {
    a.into_iter().chain(b).min()
}

impl Seen {
    /// The index of the rule that counts for it.
    pub fn rule(&self) -> Option<usize> {
        first(self.own, self.inherited)
    }

    fn is_of_interest(&self) -> bool {
        self.rule().is_some() || self.touched.is_some()
    }

    fn is_like(&self, other: &Self) -> bool {
        let verdicts = |it: &Self| (it.own, it.passed_on, it.inherited, it.touched);
        self.facts == other.facts && verdicts(self) == verdicts(other)
    }

    fn rule_for_children(&self) -> Option<usize> {
        first(self.passed_on, self.inherited)
    }
}

#[derive(Default)]
pub(super) struct Census {
    rules: Vec<Rule>,
    units: rule::Units,
    /// By ID and start time. No rule counts for these, nor for what they have forked from the given time on.
    pub exempt: FxHashMap<(i32, u64), u64>,
    pub seen: FxHashMap<i32, Seen>,
    /// The rules of processes that may be gone before any scan sees them, for the sake of their children.
    newborn: FxHashMap<i32, usize>,
    /// What a process gets that has lost its parent, by the lineage and earliest start of those who could have been it.
    orphans_rule: FxHashMap<Lineage, (u64, usize)>,
    orphans_touched: FxHashMap<Lineage, u64>,
    /// From an earlier controller, for the next scan.
    recalled: Vec<Touched>,
    /// It hears of all of the kernel's events before each scan.
    pub is_told: bool,
    /// Those that the next scan looks at, or all if events are missing.
    due: FxHashSet<i32>,
    has_missed_events: bool,
    must_list: bool,
    /// When a scan last listed all processes and gave them their turns.
    listed: Option<Instant>,
    /// Something has changed for a process that matches or is touched, or all have been listed. Its reader resets it.
    pub has_news: bool,
}

impl Census {
    pub fn set_rules(&mut self, rules: Vec<Rule>) {
        if rules != self.rules {
            self.rules = rules;
            self.newborn.clear();
            self.orphans_rule.clear();
            for seen in self.seen.values_mut() {
                (seen.own, seen.passed_on, seen.inherited) = (None, None, None);
            }
            self.due.extend(self.seen.keys());
            self.has_news = true;
        }
    }

    /// `None` if it matches no rule.
    pub fn mode(&self, seen: &Seen) -> Option<Mode> {
        self.rule(seen).map(|rule| rule.mode)
    }

    pub fn rule(&self, seen: &Seen) -> Option<&Rule> {
        seen.rule().filter(|_| self.exempt.is_empty() || !self.is_exempt(seen)).map(|index| &self.rules[index])
    }

    fn is_exempt<'a>(&'a self, seen: &'a Seen) -> bool {
        const MOST_GENERATIONS: usize = 16;
        let forker = |child: &&Seen| self.seen.get(&child.facts.parent).filter(|_| child.facts.is_fork);
        let since = |it: &Seen| self.exempt.get(&(it.facts.pid, it.facts.start_ticks));
        let mut forkers = std::iter::successors(Some(seen), forker).take(MOST_GENERATIONS);
        since(seen).is_some() || forkers.any(|it| since(it).is_some_and(|&since| seen.facts.start_ticks >= since))
    }

    pub fn matches(&self) -> impl Iterator<Item = &Seen> {
        self.seen.values().filter(|seen| seen.facts.has_program && self.mode(seen).is_some())
    }

    pub fn hear(&mut self, event: LifeEvent) {
        match event {
            LifeEvent::Fork { parent, child } => {
                let known = self.seen.get(&parent).and_then(Seen::rule_for_children);
                match first(known, self.newborn.get(&parent).copied()) {
                    Some(rule) => self.newborn.insert(child, rule),
                    None => self.newborn.remove(&child),
                };
                self.look_again(child);
            }
            LifeEvent::Exec(pid) | LifeEvent::Renamed(pid) => self.look_again(pid),
            LifeEvent::Exit { pid, .. } => {
                self.newborn.remove(&pid);
                self.look_again(pid);
            }
            LifeEvent::Traced(_) => {}
            LifeEvent::Behind => self.has_missed_events = true,
            LifeEvent::Lost => {
                self.newborn.clear();
                self.has_missed_events = true;
            }
        }
    }

    pub fn look_again(&mut self, pid: i32) {
        self.due.insert(pid);
    }

    /// Has the next scan find every new process, even one whose event is still to come.
    pub fn list_again(&mut self) {
        (self.must_list, self.has_news) = (true, true);
    }

    pub fn touch(&mut self, pid: i32, since_ticks: u64) {
        self.has_news = true;
        self.seen.entry(pid).and_modify(|seen| seen.touched = seen.touched.or(Some(since_ticks)));
        if let Some(seen) = self.seen.get(&pid) {
            self.orphans_touched.entry(seen.facts.lineage).or_insert(since_ticks);
        }
    }

    /// For a process that somebody may have changed at any time in its life.
    pub fn touch_with_heirs(&mut self, pid: i32) {
        let Some(Seen { facts: root, touched, .. }) = self.seen.get(&pid) else { return };
        if touched.is_some_and(|since| since <= root.start_ticks) {
            return;
        }
        let is_kin =
            |facts: &&Facts| facts.is_fork && facts.lineage == root.lineage && facts.start_ticks >= root.start_ticks;
        let mut kin: Vec<&Facts> = self.seen.values().map(|seen| &seen.facts).filter(is_kin).collect();
        kin.sort_unstable_by_key(|facts| (facts.start_ticks, facts.pid));
        let (since_ticks, mut heirs) = (root.start_ticks, FxHashSet::from_iter([pid]));
        for facts in kin {
            let is_orphan = self.seen.get(&facts.parent).is_none_or(|parent| parent.facts.lineage != facts.lineage);
            if is_orphan || heirs.contains(&facts.parent) {
                heirs.insert(facts.pid);
            }
        }
        for heir in heirs {
            self.seen.entry(heir).and_modify(|seen| seen.touched = Some(since_ticks));
        }
        self.has_news = true;
        self.note_orphans();
    }

    /// For a process that was changed as it started, and for all that it has forked. Returns whether there is any.
    pub fn touch_lineage(&mut self, lineage: Lineage) -> bool {
        for seen in self.seen.values_mut().filter(|seen| seen.facts.lineage == lineage) {
            (seen.touched, self.has_news) = (Some(0), true);
            self.orphans_touched.insert(lineage, 0);
        }
        self.orphans_touched.contains_key(&lineage)
    }

    /// For when an earlier controller may have changed whatever matches a rule, and left no list of it. Each is then
    /// looked into before it counts as clean.
    pub fn touch_matches(&mut self) {
        // The kernel shows a stack of zero to those who may not trace a process, and so could not have changed it.
        let traceable = self.matches().map(|seen| &seen.facts).filter(|facts| facts.lineage.1 != 0);
        let mut matches: Vec<(u64, i32)> = traceable.map(|facts| (facts.start_ticks, facts.pid)).collect();
        matches.sort_unstable();
        matches.into_iter().for_each(|(_, pid)| self.touch_with_heirs(pid));
    }

    /// For a process that was restored before the latest scan, which has therefore seen all its patched children.
    pub fn mark_clean(&mut self, pid: i32) {
        self.has_news |= self.seen.get_mut(&pid).and_then(|seen| seen.touched.take()).is_some();
    }

    pub fn recall(&mut self, touched: Vec<Touched>) {
        self.orphans_touched.extend(touched.iter().map(|known| (known.lineage, known.since_ticks)));
        self.recalled = touched;
    }

    /// All that may hold patches and could not be found again from their parents.
    pub fn touched(&self) -> Vec<Touched> {
        let entry = |Seen { facts, touched, .. }: &Seen| {
            let parent = self.seen.get(&facts.parent).filter(|parent| parent.facts.lineage == facts.lineage);
            let is_heir = parent.and_then(|parent| parent.touched).is_some_and(|since| since <= facts.start_ticks);
            let (pid, start_ticks, lineage) = (facts.pid, facts.start_ticks, facts.lineage);
            touched.filter(|_| !is_heir).map(|since_ticks| Touched { pid, start_ticks, lineage, since_ticks })
        };
        let mut all: Vec<Touched> = self.seen.values().filter_map(entry).collect();
        all.sort_unstable();
        all
    }

    /// Finds the new processes, and looks again at those that are due, or at all if `is_thorough`.
    pub fn scan(&mut self, is_thorough: bool) {
        let (now, own_pid) = (Instant::now(), std::process::id() as i32);
        let (is_thorough, mut due) =
            (std::mem::take(&mut self.has_missed_events) | is_thorough, std::mem::take(&mut self.due));
        let rest = if self.seen.len() > MANY { RECHECK * 2 } else { RECHECK };
        let has_turns = !self.is_told || self.listed.is_none_or(|at| now >= at + rest);
        if has_turns {
            due.extend(self.turns(now));
            (self.listed, self.has_news) = (Some(now), true);
        }
        let mut gone = Vec::new();
        let is_cheaper = due.len() * LISTED_PER_LOOK > self.seen.len();
        if std::mem::take(&mut self.must_list) || is_thorough || has_turns || is_cheaper {
            let pids: FxHashSet<i32> = reopt_process::all_processes().into_iter().collect();
            gone.extend(self.seen.keys().filter(|pid| !pids.contains(pid)));
            due = pids
                .into_iter()
                .filter(|pid| is_thorough || due.contains(pid) || !self.seen.contains_key(pid))
                .collect();
        }
        let mut found = Vec::new();
        for pid in due.into_iter().filter(|&pid| pid != own_pid) {
            match Facts::of(pid) {
                Some(facts) if facts.is_thread => gone.push(pid),
                Some(facts) => found.push(facts),
                // One that could not be read just now keeps what is known of it.
                None if Path::new(&format!("/proc/{pid}")).exists() => self.look_again(pid),
                None => gone.push(pid),
            }
        }
        // Parents before their children.
        found.sort_unstable_by_key(|facts| (facts.start_ticks, facts.pid));
        for facts in found {
            let seen = self.judge(facts, now);
            if let Some(rule) = seen.rule_for_children().filter(|_| seen.facts.has_program) {
                let known = self.orphans_rule.entry(seen.facts.lineage).or_insert((seen.facts.start_ticks, rule));
                *known = (known.0.min(seen.facts.start_ticks), known.1.min(rule));
            }
            self.due.extend((seen.facts.age() < YOUTH).then_some(seen.facts.pid));
            self.has_news |= match self.seen.get(&seen.facts.pid) {
                Some(earlier) => (earlier.is_of_interest() || seen.is_of_interest()) && !earlier.is_like(&seen),
                None => seen.is_of_interest(),
            };
            if self.seen.get(&seen.facts.pid).is_some_and(|it| it.rule_for_children() != seen.rule_for_children()) {
                let children = self.seen.values().filter(|it| it.facts.parent == seen.facts.pid);
                self.due.extend(children.map(|child| child.facts.pid));
            }
            self.seen.insert(seen.facts.pid, seen);
        }
        self.recalled.clear();
        for pid in gone {
            self.has_news |= self.seen.remove(&pid).is_some_and(|seen| seen.is_of_interest());
        }
        if !self.has_news && !is_thorough {
            return;
        }
        let lineages: FxHashSet<Lineage> = self.seen.values().map(|seen| seen.facts.lineage).collect();
        self.orphans_rule.retain(|lineage, _| lineages.contains(lineage));
        self.note_orphans();
    }

    /// Those to look at although nothing has been heard of them.
    fn turns(&self, now: Instant) -> Vec<i32> {
        let all = self.seen.values().filter(|seen| !self.is_told || seen.facts.has_program || seen.facts.is_zombie);
        let mut all: Vec<(Instant, i32)> = all.map(|seen| (seen.looked, seen.facts.pid)).collect();
        if self.is_told {
            all.sort_unstable();
            all.truncate(TURNS);
        } else {
            // The spread keeps the work of a large machine out of any one scan.
            all.retain(|&(looked, pid)| now >= looked + RECHECK + Duration::from_millis(pid as u64 % 64 * 16));
        }
        all.into_iter().map(|(_, pid)| pid).collect()
    }

    fn note_orphans(&mut self) {
        self.orphans_touched.clear();
        for seen in self.seen.values() {
            if let Some(since) = seen.touched {
                self.orphans_touched.entry(seen.facts.lineage).and_modify(|at| *at = since.min(*at)).or_insert(since);
            }
        }
    }

    fn judge(&self, facts: Facts, now: Instant) -> Seen {
        let earlier = self.seen.get(&facts.pid).filter(|seen| seen.facts.start_ticks == facts.start_ticks);
        // A parent that has just ended shows no lineage any more.
        let parent = self.seen.get(&facts.parent).filter(|parent| parent.facts.start_ticks <= facts.start_ticks);
        let forker = parent.filter(|parent| facts.is_fork && parent.facts.lineage == facts.lineage);
        let is_orphan = facts.is_fork && forker.is_none();
        let as_orphan = self.orphans_rule.get(&facts.lineage).filter(|(at, _)| is_orphan && *at <= facts.start_ticks);
        let inherited = [
            earlier.and_then(|seen| seen.inherited),
            parent.and_then(Seen::rule_for_children),
            self.newborn.get(&facts.pid).copied(),
            as_orphan.map(|&(_, rule)| rule),
        ];
        let recalled = self.recalled.iter().find(|known| {
            (known.pid, known.start_ticks, known.lineage) == (facts.pid, facts.start_ticks, facts.lineage)
        });
        let from_forker = match forker {
            Some(forker) => forker.touched,
            None => self.orphans_touched.get(&facts.lineage).copied().filter(|_| is_orphan),
        };
        let touched = match earlier {
            Some(seen) => seen.touched.filter(|_| seen.facts.lineage == facts.lineage),
            None => recalled.map(|known| known.since_ticks).or(from_forker.filter(|&at| at <= facts.start_ticks)),
        };
        let (own, passed_on) =
            if facts.has_program { rule::matching(&self.rules, &self.units, &facts) } else { (None, None) };
        let inherited = inherited.into_iter().flatten().filter(|&it| rule::may_inherit(&self.rules, it, &facts)).min();
        Seen { facts, looked: now, own, passed_on, inherited, touched }
    }
}
