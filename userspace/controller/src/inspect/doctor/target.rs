//! What stands in the way of optimizing one process.

use reopt_process::{Events, ProcessError};

use super::Check;
use super::host::Host;
use super::worth::{self, Worth};
use crate::error::{Error, Result};
use crate::options::Limits;
use crate::patching::target::Target;

pub(super) fn examine(pid: i32, host: &Host, checks: &mut Vec<Check>) -> Option<Worth> {
    try_examine(pid, host, checks).map_err(|error| checks.push(explain(pid, error))).ok()
}

fn try_examine(pid: i32, host: &Host, checks: &mut Vec<Check>) -> Result<Worth> {
    let events = Events::catch_signals()?;
    let mut target = Target::open_to_read(pid, Limits::default(), reopt_policy::Tuning::default())?;
    let (process, status) = (&target.process, target.process.status());
    checks.push(Check::ok("process", format!("{} is a native x86-64 program, and untraced", process.name())));
    if status.as_ref().is_some_and(|status| status.state.starts_with('T')) {
        checks.push(Check::problem("state", "it is stopped", format!("kill -CONT {pid}")));
    }
    checks.extend(status.and_then(|status| seccomp(status.seccomp?, host)));
    match target.cache.check_limits(process, &target.modules) {
        Err(Error::NearLimit(why)) => {
            checks.push(Check::problem("memory", format!("an attach refuses it: {why}"), "raise or remove that limit"))
        }
        outcome => outcome?,
    }
    if process.entry_point().is_some_and(|entry| process.is_locked(entry)) {
        let finding = "it locks its memory; if it locks future mappings too, an attach refuses it";
        checks.push(Check::warning("memory", finding, "turn off the program's option that calls mlockall"));
    }
    let (worth, obstacle) = worth::estimate(&mut target, events)?;
    checks.push(match &target.call_free {
        Some(why) => {
            Check::warning("calls", format!("only code that makes no calls can be copied: {why}"), "expect little gain")
        }
        None => Check::ok("calls", "its unwinders will find the copies, so code that makes calls can be copied"),
    });
    let refusal =
        |why| Check::problem("hot code", format!("an attach refuses it: {why}"), "ask again under another load");
    checks.extend(obstacle.map(refusal));
    Ok(worth)
}

/// Filters can be read only from a stopped thread, so only an attach knows what they allow.
fn seccomp(mode: u32, host: &Host) -> Option<Check> {
    let name = "seccomp";
    Some(match mode {
        0 => return None,
        2 if host.can_read_seccomp_filters() => Check::warning(
            name,
            "it has a filter; an attach refuses it, unharmed, if that denies executable mappings or mremap",
            "if so, allow mmap and mremap: for a systemd unit, in SystemCallFilter",
        ),
        2 => Check::problem(name, "its filter cannot be read", "run as root, outside any container or sandbox"),
        _ => Check::problem(name, "it is in strict mode, and cannot map a cache", "start it without that sandbox"),
    })
}

fn explain(pid: i32, error: Error) -> Check {
    let problem =
        |finding: &dyn ToString, fix: &dyn ToString| Check::problem("process", finding.to_string(), fix.to_string());
    match &error {
        Error::Process(ProcessError::PtraceDenied { remedy, .. }) => problem(&"no permission to trace it", remedy),
        Error::Process(ProcessError::SamplingDenied { remedy, .. }) => problem(&"no permission to sample it", remedy),
        Error::Process(ProcessError::IsThread { pid, .. }) => problem(&"that is a thread", &format!("use -p {pid}")),
        Error::Process(ProcessError::Traced { tracer, .. }) => {
            problem(&format!("process {tracer} traces it"), &"detach that debugger or tracer")
        }
        Error::Process(ProcessError::NoSuchProcess(_) | ProcessError::Gone) => {
            problem(&error, &"give the ID that `ps` shows here, which differs from the one inside a container")
        }
        Error::Controlled(_) => problem(&"another reopt is attached", &format!("watch it with `reopt top -p {pid}`")),
        Error::AlreadyOptimized(_) => problem(&"it is already optimized", &format!("reopt detach -p {pid}")),
        Error::NotX86_64(_) | Error::Unsupported { .. } | Error::Process(ProcessError::NoProgram { .. }) => {
            problem(&error, &"choose another process")
        }
        _ => problem(&error, &"correct any problem above, and run doctor again"),
    }
}
