//! What can go wrong between us and the kernel, worded for the person who has to fix it.

use std::error::Error;
use std::os::unix::fs::MetadataExt;

use crate::Rights;

pub type Result<T> = std::result::Result<T, ProcessError>;

#[derive(Debug, thiserror::Error)]
pub enum ProcessError {
    #[error("no such process: {0}")]
    NoSuchProcess(i32),
    #[error("{tid} is a thread of process {pid}: give the process ID")]
    IsThread { tid: i32, pid: i32 },
    #[error("process {pid} runs no program to optimize: {why}")]
    NoProgram { pid: i32, why: &'static str },
    #[error("no permission to trace process {pid}: {remedy}")]
    PtraceDenied { pid: i32, remedy: String },
    #[error("no permission to sample process {pid}: {remedy}")]
    SamplingDenied { pid: i32, remedy: String },
    #[error(
        "sampling {threads} threads takes a descriptor for each on every CPU, which is more than reopt may open: raise \
         its hard limit (`ulimit -Hn`), or give it CAP_SYS_RESOURCE"
    )]
    TooManyThreads { threads: usize },
    #[error("process {pid} is already traced by process {tracer}: detach that debugger or tracer first")]
    Traced { pid: i32, tracer: i32 },
    #[error("the target has exited or replaced its program")]
    Gone,
    /// Nothing was changed, and the same request may succeed later.
    #[error("the target could not be paused: {0}")]
    Busy(&'static str),
    /// As with `Busy`.
    #[error("the target could not be paused: it is stopped, or asleep in a call that cannot be interrupted unnoticed")]
    Asleep,
    #[error("the program {0}, and tracing can take away the rights that this gives it")]
    Privileged(&'static str),
    #[error("Linux {0} is too old: reopt needs Linux 5.14 or later")]
    OldKernel(String),
    #[error("the target's seccomp policy {0}")]
    Seccomp(String),
    #[error("the target intercepts its own system calls, so it cannot be made to map a code cache")]
    Dispatches,
    #[error("{action} failed: {source}")]
    System { action: &'static str, source: Box<dyn Error + Send + Sync> },
}

impl ProcessError {
    pub fn system(action: &'static str, source: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::System { action, source: source.into() }
    }

    pub(crate) fn ptrace_denied(pid: i32) -> Self {
        // Its files belong to root if it has changed its user.
        let owner = std::fs::metadata(format!("/proc/{pid}/mem")).map(|file| file.uid());
        let remedy = Rights::own().remedy_for_tracing(owner.is_ok_and(|owner| owner != crate::effective_user()));
        Self::PtraceDenied { pid, remedy }
    }

    pub(crate) fn sampling_denied(pid: i32) -> Self {
        Self::SamplingDenied { pid, remedy: Rights::own().remedy_for_sampling() }
    }
}
