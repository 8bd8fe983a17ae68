//! Which of our capabilities count, and what is missing when the kernel says no.

use std::fs;

use crate::proc_file;

#[derive(Clone, Copy)]
pub enum Capability {
    DacOverride = 1,
    SysPtrace = 19,
    SysAdmin = 21,
    Perfmon = 38,
}

#[derive(Clone, Debug, Default)]
pub struct Rights {
    /// The effective ones, whatever they are worth.
    pub capabilities: u64,
    pub is_in_user_namespace: bool,
    /// Yama's, or 0 without it.
    pub ptrace_scope: i32,
    pub perf_paranoia: Option<i32>,
    /// The security module that confines us, and as what.
    pub confinement: Option<String>,
}

fn text(path: &str) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim_end_matches(['\n', '\0']).to_owned())
}

/// Whether it is in another user namespace than the machine's own.
pub(crate) fn is_in_user_namespace(pid: i32) -> bool {
    text(&format!("/proc/{pid}/uid_map")).is_some_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// The security module that confines a process, and as what.
pub fn security_module(pid: i32) -> Option<String> {
    let profile = text(&format!("/proc/{pid}/attr/apparmor/current")).filter(|profile| profile.ends_with("(enforce)"));
    let is_enforcing = text("/sys/fs/selinux/enforce").is_some_and(|it| it == "1");
    let context = || text(&format!("/proc/{pid}/attr/current")).filter(|_| is_enforcing);
    profile.map(|it| format!("AppArmor, as {it}")).or_else(|| context().map(|it| format!("SELinux, as {it}")))
}

impl Rights {
    pub fn own() -> Self {
        let (pid, number) = (std::process::id() as i32, |path| text(path)?.parse().ok());
        Self {
            capabilities: proc_file::status(pid, pid).map_or(0, |status| status.capeff),
            is_in_user_namespace: is_in_user_namespace(pid),
            ptrace_scope: number("/proc/sys/kernel/yama/ptrace_scope").unwrap_or(0),
            perf_paranoia: number("/proc/sys/kernel/perf_event_paranoid"),
            confinement: security_module(pid),
        }
    }

    /// For the whole machine. One that is held in a user namespace counts only for that namespace's processes.
    pub fn have(&self, capability: Capability) -> bool {
        self.capabilities >> capability as u32 & 1 == 1 && !self.is_in_user_namespace
    }

    /// What would let us trace a process that we may not.
    pub fn remedy_for_tracing(&self, is_another_users: bool) -> String {
        let needed = [(Capability::SysPtrace, "CAP_SYS_PTRACE"), (Capability::DacOverride, "CAP_DAC_OVERRIDE")];
        let missing = needed.iter().take(1 + usize::from(is_another_users)).filter(|it| !self.have(it.0));
        let missing = missing.map(|it| it.1).collect::<Vec<_>>().join(" and ");
        match self.ptrace_scope {
            3.. => "kernel.yama.ptrace_scope is 3, which forbids all tracing until a reboot".to_owned(),
            _ if missing.is_empty() => self.other_cause(),
            _ if self.is_in_user_namespace => OUTSIDE.to_owned(),
            scope @ 1.. if !is_another_users => {
                format!("run as root or with {missing}, or lower kernel.yama.ptrace_scope from {scope} to 0")
            }
            _ => format!("run as root or with {missing}"),
        }
    }

    /// The same for perf events. Levels above 2 are Debian's and Ubuntu's, whose kernels do not ask for `CAP_PERFMON`.
    pub fn remedy_for_sampling(&self) -> String {
        match self.perf_paranoia {
            Some(level @ 3..) if !self.have(Capability::SysAdmin) => {
                let first = if self.is_in_user_namespace { OUTSIDE } else { "run as root or with CAP_SYS_ADMIN" };
                format!("{first}, or lower kernel.perf_event_paranoid from {level} to 2")
            }
            _ if self.have(Capability::SysAdmin) || self.have(Capability::Perfmon) => self.other_cause(),
            _ => {
                let first = if self.is_in_user_namespace { OUTSIDE } else { "run as root or with CAP_PERFMON" };
                let also = self.confinement.as_ref().map(|_| format!("; besides, {}", self.other_cause()));
                format!("{first}, and under no seccomp filter that denies perf_event_open{}", also.unwrap_or_default())
            }
        }
    }

    fn other_cause(&self) -> String {
        match &self.confinement {
            Some(module) => format!("reopt is confined by {module}: see the audit log for what its policy must allow"),
            None => "reopt has the capabilities, so a security module or a seccomp filter denies it: see the audit log"
                .to_owned(),
        }
    }
}

const OUTSIDE: &str = "run as root outside this user namespace, whose capabilities do not count";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remedy_names_only_what_is_missing() {
        let with = |capabilities| Rights { capabilities, ..Rights::default() };
        assert!(with(0).remedy_for_tracing(true).ends_with("with CAP_SYS_PTRACE and CAP_DAC_OVERRIDE"));
        assert!(with(0).remedy_for_tracing(false).ends_with("with CAP_SYS_PTRACE"));
        let debian = Rights { perf_paranoia: Some(3), ..with(1 << Capability::Perfmon as u32) };
        assert!(debian.remedy_for_sampling().contains("CAP_SYS_ADMIN, or lower kernel.perf_event_paranoid from 3"));
        let contained = Rights { is_in_user_namespace: true, ..with(u64::MAX) };
        assert!(contained.remedy_for_sampling().starts_with(OUTSIDE));
        let confined = Rights { confinement: Some("AppArmor, as docker-default (enforce)".into()), ..with(u64::MAX) };
        assert!(confined.remedy_for_tracing(true).contains("by AppArmor"));
        assert!(confined.remedy_for_sampling().contains("by AppArmor"));
        let docker = Rights { capabilities: 1 << Capability::SysPtrace as u32, ..confined }.remedy_for_sampling();
        assert!(docker.contains("with CAP_PERFMON") && docker.contains("by AppArmor"), "{docker}");
    }
}
