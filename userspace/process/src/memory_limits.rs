//! The limits that more memory in a process counts against, and how much is left under each.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use procfs::process::{LimitValue, Limits, MountInfo};
use procfs::{Current, FromRead, Meminfo};

use crate::process::Process;

const CAP_IPC_LOCK: u64 = 1 << 14;
const STRICT_OVERCOMMIT: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryLimit {
    AddressSpace,
    /// On private memory that can be written.
    Data,
    /// On locked memory, for a process that has locked most of what it maps, and so may lock what is added.
    Locked,
    /// `mlockall` fails unless the whole address space fits the limit on locked memory, as it does now.
    Lockable,
    /// The tightest of its control group and those above.
    Cgroup,
    /// The machine's, on private memory that can be written.
    Overcommit,
    /// On the number of its mappings.
    Mappings,
}

impl Process {
    /// Each limit that applies, with the bytes or mappings that are left under it.
    pub fn memory_left(&self) -> crate::Result<Vec<(MemoryLimit, u64)>> {
        self.memo.or_read(|| self.read_memory_left())
    }

    fn read_memory_left(&self) -> crate::Result<Vec<(MemoryLimit, u64)>> {
        let mappings = self.mappings()?.len() as u64;
        let overcommit = || {
            let memory = Meminfo::current().ok()?;
            Some(memory.commit_limit?.saturating_sub(memory.committed_as))
        };
        let is_strict = number(Path::new("/proc/sys/vm/overcommit_memory")) == Some(STRICT_OVERCOMMIT);
        let most_mappings = number(Path::new("/proc/sys/vm/max_map_count"));
        let others = [
            (MemoryLimit::Cgroup, self.left_in_cgroups()),
            (MemoryLimit::Overcommit, is_strict.then(overcommit).flatten()),
            (MemoryLimit::Mappings, most_mappings.map(|most| most.saturating_sub(mappings))),
        ];
        let all = self.left_under_rlimits().into_iter().flatten().chain(others);
        Ok(all.filter_map(|(limit, left)| Some((limit, left?))).collect())
    }

    fn left_under_rlimits(&self) -> Option<[(MemoryLimit, Option<u64>); 4]> {
        let (limits, status) = (Limits::from_file(format!("/proc/{}/limits", self.pid())).ok()?, self.status()?);
        let soft = |value| if let LimitValue::Value(bytes) = value { Some(bytes) } else { None };
        let [size, data, locked] = [status.vmsize, status.vmdata, status.vmlck].map(|kb| kb.unwrap_or(0) * 1024);
        // A capability counts only in the machine's own user namespace.
        let is_exempt = status.capeff & CAP_IPC_LOCK != 0 && !crate::rights::is_in_user_namespace(self.pid());
        let lock = soft(limits.max_locked_memory.soft_limit).filter(|_| !is_exempt);
        Some([
            (MemoryLimit::AddressSpace, soft(limits.max_address_space.soft_limit).map(|it| it.saturating_sub(size))),
            (MemoryLimit::Data, soft(limits.max_data_size.soft_limit).map(|it| it.saturating_sub(data))),
            (MemoryLimit::Locked, lock.filter(|_| locked > size / 2).map(|it| it.saturating_sub(locked))),
            (MemoryLimit::Lockable, lock.and_then(|it| it.checked_sub(size))),
        ])
    }

    pub fn left_in_cgroups(&self) -> Option<u64> {
        // A main thread that has ended is in no group.
        let groups = fs::read(format!("/proc/{}/cgroup", self.threads().ok()?.first()?)).ok()?;
        let mounts = fs::read("/proc/self/mountinfo").ok()?;
        let mounts: Vec<MountInfo> =
            String::from_utf8_lossy(&mounts).lines().filter_map(|line| MountInfo::from_line(line).ok()).collect();
        groups.split(|&byte| byte == b'\n').flat_map(|line| folders(line, &mounts)).filter_map(|it| left_in(&it)).min()
    }
}

/// For a line of `/proc/PID/cgroup` that may govern memory: the group's folder and those above it, as far as we see them.
fn folders(line: &[u8], mounts: &[MountInfo]) -> Vec<PathBuf> {
    let [_, controllers, path] = line.splitn(3, |&byte| byte == b':').collect::<Vec<_>>()[..] else {
        return Vec::new();
    };
    let has_memory = controllers.split(|&byte| byte == b',').any(|name| name == b"memory");
    let serves = |mount: &&MountInfo| match &mount.fs_type[..] {
        "cgroup2" => controllers.is_empty(),
        "cgroup" => has_memory && mount.super_options.contains_key("memory"),
        _ => false,
    };
    let mut found = Vec::new();
    for mount in mounts.iter().filter(serves) {
        let Ok(below) = Path::new(OsStr::from_bytes(path)).strip_prefix(&mount.root) else { continue };
        found.extend(below.ancestors().map(|group| mount.mount_point.join(group)));
    }
    found
}

/// Cached files count as free, since the kernel drops them before it kills.
fn left_in(group: &Path) -> Option<u64> {
    let least = |names: &[&str]| names.iter().filter_map(|name| number(&group.join(name))).min();
    // Version 1 writes "no limit" as a number.
    let limit = least(&["memory.max", "memory.high", "memory.limit_in_bytes"]).filter(|&limit| limit < 1 << 62)?;
    let statistics = fs::read_to_string(group.join("memory.stat")).unwrap_or_default();
    let field = |name: &str| statistics.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok());
    let cached = |list: &str| field(&format!("total_{list} ")).or_else(|| field(&format!("{list} "))).unwrap_or(0);
    let used = least(&["memory.current", "memory.usage_in_bytes"]).unwrap_or(0);
    Some(limit.saturating_sub(used.saturating_sub(cached("active_file") + cached("inactive_file"))))
}

fn number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_2_group_is_bound_by_the_tightest_group_above_it() {
        let root = tempfile::tempdir().unwrap();
        for (group, max, high, used) in
            [("a", "9000", "max", 5000), ("a/b", "max", "8000", 100), ("a/b/c", "max", "max", 50)]
        {
            let group = root.path().join(group);
            fs::create_dir(&group).unwrap();
            let statistics = "anon 7\ninactive_file 20\nactive_file 10\n";
            for (name, text) in [("max", max), ("high", high), ("current", &used.to_string()), ("stat", statistics)] {
                fs::write(group.join(format!("memory.{name}")), format!("{text}\n")).unwrap();
            }
        }
        let mount = format!("30 25 0:26 /pod {} rw - cgroup2 cgroup2 rw", root.path().display());
        let mounts = [MountInfo::from_line(&mount).unwrap()];
        let left: Vec<_> = folders(b"0::/pod/a/b/c", &mounts).iter().map(|group| left_in(group)).collect();
        assert_eq!(left, [None, Some(7930), Some(4030), None]);
        assert!(folders(b"3:cpu:/pod/a", &mounts).is_empty());
    }
}
