//! Which processes belong to a family.

use std::cell::LazyCell;
use std::ffi::OsStr;
use std::fmt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use reopt_policy::Mode;
use reopt_process::{Facts, Membership, Process, proc_file};
use rustc_hash::FxHashMap;
use wildmatch::WildMatch;

use super::characters::characters;
use super::groups;
use super::pods::PodCondition;
use crate::error::Result;
use crate::options::Terms;

/// All the conditions that are given must hold. A rule with none matches nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    /// A process ID and start time.
    pub process: Option<(i32, u64)>,
    /// The process's name, or its executable's file name.
    pub name: Option<String>,
    pub exe: Option<String>,
    /// Those below it count too.
    pub cgroup: Option<String>,
    pub unit: Option<String>,
    pub pod: Option<PodCondition>,
    /// The descendants of a process that matches do too.
    pub children: bool,
    pub mode: Mode,
    pub terms: Terms,
}

/// Its conditions, as the agent's file has them.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let given = [("name", &self.name), ("exe", &self.exe), ("cgroup", &self.cgroup), ("unit", &self.unit)];
        let given = given.into_iter().filter_map(|(key, value)| Some(format!("{key} = {:?}", value.as_ref()?)));
        let all = self.process.map(|(pid, _)| format!("pid = {pid}")).into_iter().chain(given);
        let all = all.chain(self.pod.as_ref().map(PodCondition::to_string));
        f.write_str(&all.chain(self.children.then(|| "children = true".into())).collect::<Vec<_>>().join(", "))
    }
}

impl Rule {
    /// One process and its descendants.
    pub fn tree(pid: i32) -> Result<Self> {
        let start_ticks = Process::open(pid)?.start_ticks();
        Ok(Self { process: Some((pid, start_ticks)), children: true, ..Self::default() })
    }

    pub fn has_condition(&self) -> bool {
        self.process.is_some()
            || self.pod.is_some()
            || [&self.name, &self.exe, &self.cgroup, &self.unit].iter().any(|given| given.is_some())
    }
}

/// The names that units stand for. A package or an administrator can add an alias at any time.
#[derive(Default)]
pub(super) struct Units(Mutex<FxHashMap<String, (Instant, Vec<String>)>>);

impl Units {
    const LIFE: Duration = Duration::from_secs(5);

    fn has_member(&self, unit: &str, groups: &[Membership]) -> bool {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        known.retain(|_, (read, _)| read.elapsed() < Self::LIFE);
        let (_, names) = known.entry(unit.to_owned()).or_insert_with(|| (Instant::now(), groups::unit_names(unit)));
        groups::is_of_unit(groups, names)
    }
}

/// Whether a rule of an ancestor's may count for the process. Its own container must meet that rule's conditions on pods,
/// and must be known if any earlier rule has such conditions.
pub(super) fn may_inherit(rules: &[Rule], index: usize, facts: &Facts) -> bool {
    let cgroups = LazyCell::new(|| facts.cgroups());
    let verdict = |rule: &Rule| rule.pod.as_ref().map_or(Some(true), |pod| pod.holds(&cgroups));
    rules[..index].iter().all(|rule| verdict(rule).is_some()) && verdict(&rules[index]) == Some(true)
}

/// The first rule that the process matches, and the first that it matches and that covers its children. A rule that may
/// hold, for a container that is still unknown, may be an exception to those after it, so then none counts.
pub(super) fn matching(rules: &[Rule], units: &Units, facts: &Facts) -> (Option<usize>, Option<usize>) {
    let (exe, own_name) = (LazyCell::new(|| facts.executable()), LazyCell::new(|| proc_file::name(facts.pid)));
    let cgroups = LazyCell::new(|| facts.cgroups());
    let fits = |pattern: &str, text: Option<&OsStr>| {
        text.is_some_and(|text| WildMatch::new(pattern).matches(&characters(text)))
    };
    let is_called =
        |name: &str| fits(name, own_name.as_deref()) || fits(name, exe.as_deref().and_then(Path::file_name));
    let holds = |rule: &Rule| {
        rule.has_condition()
            && rule.process.is_none_or(|process| process == (facts.pid, facts.start_ticks))
            && rule.name.as_deref().is_none_or(is_called)
            && rule.exe.as_deref().is_none_or(|pattern| fits(pattern, exe.as_deref().map(Path::as_os_str)))
            && rule.cgroup.as_deref().is_none_or(|wanted| groups::is_within(&cgroups, wanted))
            && rule.unit.as_deref().is_none_or(|unit| units.has_member(unit, &cgroups))
    };
    let verdict = |rule: &Rule| match &rule.pod {
        _ if !holds(rule) => Some(false),
        Some(pod) => pod.holds(&cgroups),
        None => Some(true),
    };
    let first_from = |start: usize, for_children: bool| {
        let candidates = rules.iter().enumerate().skip(start).filter(|(_, rule)| rule.children || !for_children);
        let (index, found) = candidates.map(|(index, rule)| (index, verdict(rule))).find(|it| it.1 != Some(false))?;
        found.and(Some(index))
    };
    let first = first_from(0, false);
    (first, first.and_then(|first| first_from(first, true)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_for_pods_is_not_inherited_by_a_process_outside_them() {
        let own = Facts::of(std::process::id() as i32).unwrap();
        let pod = Some(PodCondition { namespace: Some("nowhere".into()), ..PodCondition::default() });
        let rules = [Rule { children: true, ..Rule::default() }, Rule { pod, children: true, ..Rule::default() }];
        assert_eq!([0, 1].map(|index| may_inherit(&rules, index, &own)), [true, false]);
    }

    #[test]
    fn every_condition_must_hold_and_the_first_rule_wins() {
        let own = Facts::of(std::process::id() as i32).unwrap();
        let named = Rule { name: Some(own.name.clone()), ..Rule::default() };
        let elsewhere = Rule { exe: Some("/nowhere/*".into()), children: true, ..named.clone() };
        let rules = [Rule::default(), elsewhere, named.clone(), Rule { children: true, ..named }];
        assert_eq!(matching(&rules, &Units::default(), &own), (Some(2), Some(3)));
        assert_eq!(matching(&rules[..2], &Units::default(), &own), (None, None));
    }
}
