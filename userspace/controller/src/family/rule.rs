//! Which processes belong to a family.

use std::cell::LazyCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use reopt_policy::Mode;
use reopt_process::{Facts, Process, proc_file};
use wildmatch::WildMatch;

use crate::error::Result;

/// All the conditions that are given must hold. A rule with none matches nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    /// A process ID and start time.
    pub process: Option<(i32, u64)>,
    /// The process's name, or its executable's file name.
    pub name: Option<String>,
    pub exe: Option<String>,
    /// Those below it count too.
    pub cgroup: Option<String>,
    pub unit: Option<String>,
    /// The descendants of a process that matches do too.
    pub children: bool,
    pub mode: Mode,
}

impl Rule {
    /// One process and its descendants.
    pub fn tree(pid: i32) -> Result<Self> {
        let start_ticks = Process::open(pid)?.start_ticks();
        Ok(Self { process: Some((pid, start_ticks)), children: true, ..Self::default() })
    }

    /// A name or a path as conditions hold it. Wildcards match characters, so each byte that is not UTF-8 becomes one of
    /// its own, from the last plane for private use.
    pub fn characters(name: &OsStr) -> String {
        let stand_in = |&byte: &u8| char::from_u32(0x10_0000 + u32::from(byte));
        let chunks = name.as_bytes().utf8_chunks();
        chunks.flat_map(|chunk| chunk.valid().chars().chain(chunk.invalid().iter().filter_map(stand_in))).collect()
    }

    pub fn has_condition(&self) -> bool {
        self.process.is_some() || [&self.name, &self.exe, &self.cgroup, &self.unit].iter().any(|given| given.is_some())
    }
}

/// The first rule that the process matches, and the first that it matches and that covers its children.
pub(super) fn matching(rules: &[Rule], facts: &Facts) -> (Option<usize>, Option<usize>) {
    let (exe, own_name) = (LazyCell::new(|| facts.executable()), LazyCell::new(|| proc_file::name(facts.pid)));
    let cgroups = LazyCell::new(|| facts.cgroups().iter().map(|path| Rule::characters(path)).collect::<Vec<_>>());
    let fits = |pattern: &str, text: Option<&OsStr>| {
        text.is_some_and(|text| WildMatch::new(pattern).matches(&Rule::characters(text)))
    };
    let is_called =
        |name: &str| fits(name, own_name.as_deref()) || fits(name, exe.as_deref().and_then(Path::file_name));
    let holds = |rule: &Rule| {
        rule.has_condition()
            && rule.process.is_none_or(|process| process == (facts.pid, facts.start_ticks))
            && rule.name.as_deref().is_none_or(is_called)
            && rule.exe.as_deref().is_none_or(|pattern| fits(pattern, exe.as_deref().map(Path::as_os_str)))
            && rule.cgroup.as_deref().is_none_or(|wanted| cgroups.iter().any(|path| is_within(path, wanted)))
            && rule.unit.as_deref().is_none_or(|unit| cgroups.iter().any(|path| is_of_unit(path, unit)))
    };
    let first = rules.iter().position(holds);
    (first, first.and_then(|first| (first..rules.len()).find(|&index| rules[index].children && holds(&rules[index]))))
}

fn parts(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|part| !part.is_empty())
}

/// `wanted` is a path as `/proc/PID/cgroup` shows it, or one in the mounted hierarchy.
fn is_within(path: &str, wanted: &str) -> bool {
    let mounts = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup/systemd", "/sys/fs/cgroup"];
    let wanted = mounts.iter().find_map(|mount| Path::new(wanted).strip_prefix(mount).ok()?.to_str()).unwrap_or(wanted);
    let mut found = parts(path);
    parts(wanted).all(|pattern| found.next().is_some_and(|part| WildMatch::new(pattern).matches(part)))
}

/// systemd names a unit's control group after it. A name with no suffix is a service, or any instance of one.
fn is_of_unit(path: &str, unit: &str) -> bool {
    let names = match [".service", ".scope", ".slice"].iter().any(|suffix| unit.ends_with(suffix)) {
        true => vec![unit.to_owned()],
        false => vec![format!("{unit}.service"), format!("{unit}@*.service")],
    };
    parts(path).any(|part| names.iter().any(|name| WildMatch::new(name).matches(part)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATH: &str = "/system.slice/system-postgresql.slice/postgresql@15-main.service";

    #[test]
    fn a_cgroup_covers_those_below_it_and_no_namesake() {
        for wanted in ["/system.slice", "system.slice/", "/sys/fs/cgroup/system.slice", "/*/system-post*", PATH] {
            assert!(is_within(PATH, wanted), "{wanted}");
        }
        for wanted in ["/system", "/system-postgresql.slice", &format!("{PATH}/below"), "/sys/fs/cgroup/user.slice"] {
            assert!(!is_within(PATH, wanted), "{wanted}");
        }
    }

    #[test]
    fn a_unit_is_known_by_its_whole_name_or_its_template() {
        for unit in ["postgresql", "postgresql@15-main", "postgresql@15-main.service", "system.slice"] {
            assert!(is_of_unit(PATH, unit), "{unit}");
        }
        for unit in ["postgres", "postgresql@15", "system", "postgresql@14-main.service"] {
            assert!(!is_of_unit(PATH, unit), "{unit}");
        }
    }

    #[test]
    fn every_condition_must_hold_and_the_first_rule_wins() {
        let own = Facts::of(std::process::id() as i32).unwrap();
        let named = Rule { name: Some(own.name.clone()), ..Rule::default() };
        let elsewhere = Rule { exe: Some("/nowhere/*".into()), children: true, ..named.clone() };
        let rules = [Rule::default(), elsewhere, named.clone(), Rule { children: true, ..named }];
        assert_eq!(matching(&rules, &own), (Some(2), Some(3)));
        assert_eq!(matching(&rules[..2], &own), (None, None));
    }
}
