//! The machine's processes as `/proc` shows them to anyone who asks, without holding on to any.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::time::{ClockId, clock_gettime};

use procfs::process::{Stat, StatFlags};

use crate::TICK;
use crate::cgroups::Membership;
use crate::{proc_file, without_deleted_mark};

/// Where `exec` put the code and the stack. A `fork` keeps both, so all the processes that descend from one `exec` share
/// a lineage.
pub type Lineage = (u64, u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Facts {
    pub pid: i32,
    pub parent: i32,
    /// At most 15 bytes.
    pub name: String,
    pub start_ticks: u64,
    pub lineage: Lineage,
    /// It still runs the program of the process that forked it.
    pub is_fork: bool,
    /// False for a kernel thread and for a process that has ended.
    pub has_program: bool,
    pub is_zombie: bool,
    /// The ID is that of a thread other than a main one.
    pub is_thread: bool,
    /// As `wait` reports it, once it is a zombie.
    pub exit_status: i32,
}

pub fn all_processes() -> Vec<i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// The time since boot, in the unit of [`Facts::start_ticks`].
pub fn ticks_now() -> u64 {
    clock_gettime(ClockId::CLOCK_BOOTTIME)
        .map_or(0, |time| (Duration::from(time).as_millis() / TICK.as_millis()) as u64)
}

/// Lets us hold many processes, and sample many threads. Only `CAP_SYS_RESOURCE` gets past the hard limit.
pub fn allow_many_descriptors() {
    /// The default of `fs.nr_open`.
    const MANY: u64 = 1 << 20;
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let allow = |count| setrlimit(Resource::RLIMIT_NOFILE, count, count);
        // Too low a limit shows up later, as an error that names it.
        let _ = allow(hard.max(MANY)).or_else(|_| allow(hard));
    }
}

fn live_thread(pid: i32) -> i32 {
    proc_file::through_live_thread(pid, |id| proc_file::is_live_thread(pid, id).then_some(id).ok_or(())).unwrap_or(pid)
}

impl Facts {
    /// `None` if there is no such process.
    pub fn of(pid: i32) -> Option<Self> {
        proc_file::stat(pid).map(Self::from_stat)
    }

    fn from_stat(stat: Stat) -> Self {
        let (flags, is_zombie) = (StatFlags::from_bits_retain(stat.flags), matches!(stat.state, 'Z' | 'X'));
        Self {
            pid: stat.pid,
            parent: stat.ppid,
            name: stat.comm,
            start_ticks: stat.starttime,
            lineage: (stat.startcode, stat.startstack),
            is_fork: flags.contains(StatFlags::PF_FORKNOEXEC),
            has_program: !flags.contains(StatFlags::PF_KTHREAD) && !is_zombie && stat.vsize > 0,
            is_zombie,
            is_thread: stat.exit_signal == Some(-1),
            exit_status: stat.exit_code.unwrap_or(0),
        }
    }

    pub fn age(&self) -> Duration {
        TICK * u32::try_from(ticks_now().saturating_sub(self.start_ticks)).unwrap_or(u32::MAX)
    }

    /// Whether both describe one process running one program.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.pid, self.start_ticks, self.lineage) == (other.pid, other.start_ticks, other.lineage)
    }

    /// The executable's path, as the process sees it.
    pub fn executable(&self) -> Option<PathBuf> {
        let link = proc_file::through_live_thread(self.pid, |id| fs::read_link(format!("/proc/{id}/exe"))).ok()?;
        Some(without_deleted_mark(&link).to_owned())
    }

    pub fn cgroups(&self) -> Vec<Membership> {
        crate::cgroups::memberships(live_thread(self.pid))
    }

    /// Whether it runs in its parent's memory, as after `vfork`.  Changing it would change the parent.
    pub fn borrows_memory(&self) -> bool {
        const KCMP_VM: usize = 1;
        // SAFETY: kcmp takes integers and touches no memory.
        let compare =
            |one: i32, other: i32| unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0usize, 0usize) };
        self.is_fork && compare(live_thread(self.pid), live_thread(self.parent)) == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pose_as_fields() {
        let own = fs::read_to_string("/proc/self/stat").unwrap();
        let hostile = format!("7 (a) Z 1 (b){}", own.rsplit_once(')').unwrap().1);
        let facts = Facts::from_stat(procfs::FromRead::from_read(hostile.as_bytes()).unwrap());
        assert_eq!((facts.name.as_str(), facts.has_program), ("a) Z 1 (b", true));
        assert_eq!(facts.parent, std::os::unix::process::parent_id() as i32);
    }
}
