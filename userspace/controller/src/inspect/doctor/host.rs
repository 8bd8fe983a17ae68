//! The kernel, and our rights on it.

use std::fs;
use std::path::Path;

use reopt_process::{Capability, Process, ProcessError, Rights, Sampler, kernel};

use super::Check;
use crate::state_dir;

#[derive(Clone, Debug)]
pub(super) struct Host {
    release: String,
    rights: Rights,
    huge_pages: Option<String>,
    has_uprobes: bool,
    has_seccomp_filter: bool,
}

impl Host {
    pub fn read() -> Self {
        let text = |path: &str| fs::read_to_string(path).ok().map(|text| text.trim().to_owned());
        let own = reopt_process::proc_file::status(std::process::id() as i32, std::process::id() as i32);
        Self {
            release: text("/proc/sys/kernel/osrelease").unwrap_or_default(),
            rights: Rights::own(),
            huge_pages: text("/sys/kernel/mm/transparent_hugepage/enabled"),
            has_uprobes: Path::new("/sys/bus/event_source/devices/uprobe").exists(),
            has_seccomp_filter: own.is_some_and(|status| status.seccomp.is_some_and(|mode| mode != 0)),
        }
    }

    pub fn can_read_seccomp_filters(&self) -> bool {
        self.rights.have(Capability::SysAdmin) && !self.has_seccomp_filter
    }

    pub fn checks(&self) -> Vec<Check> {
        vec![self.kernel(), self.huge_pages(), self.triggers(), self.tracing()]
    }

    fn kernel(&self) -> Check {
        let (name, linux, (major, minor)) = ("kernel", format!("Linux {}", self.release), kernel::OLDEST_KERNEL);
        match kernel::is_supported(&self.release) {
            true => Check::ok(name, linux),
            false => {
                Check::problem(name, format!("{linux} is too old"), format!("boot Linux {major}.{minor} or later"))
            }
        }
    }

    fn huge_pages(&self) -> Check {
        let (name, finding) = ("huge pages", "the cache will be on small pages, which gains less");
        match &self.huge_pages {
            None => Check::warning(name, finding, "boot a kernel with CONFIG_TRANSPARENT_HUGEPAGE"),
            Some(modes) if modes.contains("[never]") => {
                Check::warning(name, finding, "echo madvise | sudo tee /sys/kernel/mm/transparent_hugepage/enabled")
            }
            Some(_) => Check::ok(name, "the cache may use them"),
        }
    }

    fn triggers(&self) -> Check {
        let (name, finding) = ("uprobes", "programs built by `reopt cc` will only be sampled");
        match (self.has_uprobes, self.rights.have(Capability::SysAdmin)) {
            (false, _) => Check::warning(name, finding, "boot a kernel with CONFIG_UPROBE_EVENTS"),
            (_, false) => Check::warning(name, finding, "run as root"),
            _ => Check::ok(name, "available for triggers"),
        }
    }

    fn tracing(&self) -> Check {
        let name = "tracing";
        match (self.rights.ptrace_scope, self.rights.have(Capability::SysPtrace)) {
            (3.., _) => Check::problem(
                name,
                "kernel.yama.ptrace_scope is 3, which forbids all tracing",
                "set it lower in /etc/sysctl.d, and reboot",
            ),
            (_, true) if self.rights.have(Capability::DacOverride) => Check::ok(name, "any process may be traced"),
            _ if self.rights.is_in_user_namespace => Check::warning(
                name,
                "only the processes of this user namespace may be traced",
                self.rights.remedy_for_tracing(true),
            ),
            (_, true) | (0, false) => {
                Check::warning(name, "only this user's processes may be traced", self.rights.remedy_for_tracing(true))
            }
            (scope, false) => Check::problem(
                name,
                format!("kernel.yama.ptrace_scope is {scope}, and reopt lacks CAP_SYS_PTRACE"),
                "run as root, or for your own processes: sudo sysctl kernel.yama.ptrace_scope=0",
            ),
        }
    }
}

fn own_process() -> reopt_process::Result<Process> {
    Process::open(std::process::id() as i32)
}

/// Tries it on ourselves.
pub(super) fn sampling() -> Check {
    let name = "sampling";
    match own_process().and_then(|process| Sampler::start(&process, 99)) {
        Ok(sampler) => Check::ok(name, format!("perf events work, with {}", sampler.clock.name())),
        Err(ProcessError::SamplingDenied { remedy, .. }) => Check::problem(name, "perf events are denied", remedy),
        Err(error) => Check::problem(
            name,
            error,
            "use a kernel with CONFIG_PERF_EVENTS; for a process in a container, run reopt on the host",
        ),
    }
}

/// Writes a read-only byte of our own over itself.
pub(super) fn code_writes() -> Check {
    static READ_ONLY: [u8; 1] = [1];
    let name = "patching";
    match own_process().and_then(|target| target.write(READ_ONLY.as_ptr().addr() as u64, &READ_ONLY)) {
        Ok(()) => Check::ok(name, "code can be written through /proc/PID/mem"),
        Err(_) => Check::problem(
            name,
            "code cannot be written through /proc/PID/mem",
            "mount /proc read-write, and boot with proc_mem.force_override=always",
        ),
    }
}

pub(super) fn state_folder() -> Check {
    match state_dir::ensure() {
        Ok(path) => Check::ok("journals", format!("kept in {}", path.display())),
        Err(error) => Check::problem("journals", error, "remove it or correct its owner and mode; reopt creates it"),
    }
}

#[cfg(test)]
mod tests {
    use super::super::Level::{self, Problem, Warning};
    use super::*;

    /// The checks that are not fine after one change to a good host.
    fn faults(change: impl FnOnce(&mut Host)) -> Vec<(&'static str, Level)> {
        let mut host = Host {
            release: "6.1.0-18-cloud-amd64".into(),
            rights: Rights { capabilities: u64::MAX, ptrace_scope: 1, ..Rights::default() },
            huge_pages: Some("always [madvise] never".into()),
            has_uprobes: true,
            has_seccomp_filter: false,
        };
        change(&mut host);
        let faulty = host.checks().into_iter().filter(|check| check.fix.is_some());
        faulty.map(|check| (check.name, check.level)).collect()
    }

    #[test]
    fn each_fault_of_a_host_is_found_and_has_a_fix() {
        assert_eq!(faults(|_| {}), []);
        assert_eq!(faults(|host| host.release = "4.19.0".into()), [("kernel", Problem)]);
        assert_eq!(faults(|host| host.release = "5.13-rc1".into()), [("kernel", Problem)]);
        assert_eq!(faults(|host| host.huge_pages = Some("always [never]".into())), [("huge pages", Warning)]);
        assert_eq!(faults(|host| host.has_uprobes = false), [("uprobes", Warning)]);
        assert_eq!(faults(|host| host.rights.ptrace_scope = 3), [("tracing", Problem)]);
        assert_eq!(faults(|host| host.rights.capabilities = 0), [("uprobes", Warning), ("tracing", Problem)]);
    }
}
