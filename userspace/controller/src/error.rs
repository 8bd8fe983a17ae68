//! Why a run ends early.

use std::path::PathBuf;

use reopt_policy::Failure;
use reopt_process::{Errno, Process, ProcessError};
use reopt_rewrite::EmitError;

pub(crate) const TUNING_VARIABLE: &str = "REOPT_TUNING";

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Process(#[from] ProcessError),
    #[error(transparent)]
    Profile(#[from] reopt_profile::Error),
    #[error("process {0} is not an x86-64 program")]
    NotX86_64(i32),
    #[error("process {pid} cannot be optimized: {why}")]
    Unsupported { pid: i32, why: String },
    #[error("process {pid} cannot be recorded: {why}")]
    NotRecorded { pid: i32, why: String },
    #[error("process {0} is already optimized: run `reopt detach -p {0}` first")]
    AlreadyOptimized(i32),
    #[error("process {0} is already optimized by another reopt, which is still running: stop that one first")]
    Controlled(i32),
    #[error("process {0} is idle: it used under 2% of a CPU. Attach while it is working, or pass --wait")]
    Idle(i32),
    #[error("process {0} has not been optimized, so there is nothing to explain: run `reopt attach -p {0}` first")]
    NothingToExplain(i32),
    #[error("the profile does not suit process {pid}: {why}")]
    WrongProfile { pid: i32, why: String },
    #[error("its code cannot be stored: {0}")]
    NotStorable(String),
    #[error("the stored code does not suit it: {0}")]
    Misfit(String),
    #[error("{0} has changed since its code was stored")]
    Outdated(String),
    #[error("it had begun its work before it could be held")]
    Late,
    #[error("the loader has not finished with the target's libraries")]
    Starting,
    #[error("another agent is running with {0}")]
    AgentRunning(String),
    #[error("this is a bug in reopt: the thread that worked on the process has panicked")]
    Panicked,
    #[error("{} names {path}, which cannot be used: {why}", TUNING_VARIABLE)]
    Tuning { path: PathBuf, why: String },
    #[error("cannot use {path}: {source}")]
    State { path: PathBuf, source: std::io::Error },
    #[error("the undo journal {path} has format version {version}, which needs a newer reopt")]
    NewerJournal { path: PathBuf, version: u64 },
    #[error("the memory that reopt may add to the target is used up (see --max-memory)")]
    MemoryCap,
    #[error("the target has no memory to spare: {0}")]
    NearLimit(String),
    #[error("the target refused memory for a code cache: {0}")]
    CacheRefused(String),
    #[error("some of its code was unloaded or changed")]
    ModuleChanged,
    #[error("this is a bug in reopt: {0}")]
    Emit(EmitError),
    #[error("this is a bug in reopt: {0}")]
    FailedCheck(reopt_check::Fault),
    #[error("process {pid} still runs patched code, which is safe: {cause}. Run `reopt detach -p {pid}` later")]
    NotRestored { pid: i32, cause: Box<Error> },
    /// Not a failure: we were asked to leave, or the time is up.
    #[error("interrupted")]
    Quit,
}

impl From<EmitError> for Error {
    fn from(error: EmitError) -> Self {
        if matches!(error, EmitError::Full) { Self::MemoryCap } else { Self::Emit(error) }
    }
}

impl Error {
    pub(crate) fn is_gone(&self) -> bool {
        self.failure() == Failure::Gone
    }

    /// What it means for the next attempt.
    pub(crate) fn failure(&self) -> Failure {
        use ProcessError::{Asleep, Busy, Gone, IsThread, NoProgram, NoSuchProcess, Traced};
        match self {
            Self::Process(Gone | NoSuchProcess(_) | NoProgram { .. } | IsThread { .. }) => Failure::Gone,
            Self::Quit => Failure::Cancelled,
            Self::Process(Asleep) => Failure::Asleep,
            Self::Starting | Self::Late | Self::ModuleChanged => Failure::Loading,
            Self::Process(Busy(_) | Traced { .. }) => Failure::Passing,
            Self::Controlled(_) | Self::AlreadyOptimized(_) | Self::NotRestored { .. } | Self::State { .. } => {
                Failure::Passing
            }
            Self::MemoryCap | Self::NearLimit(_) => Failure::MemoryCap,
            _ => Failure::Lasting,
        }
    }

    pub(crate) fn from_mmap(process: &Process, errno: Errno) -> Self {
        Self::CacheRefused(match errno {
            Errno::EACCES | Errno::EPERM => {
                let module = reopt_process::security_module(process.pid());
                let hint = module.map(|it| format!("; it is confined by {it}: see the audit log")).unwrap_or_default();
                format!("its security policy denies new executable memory{hint}")
            }
            _ => format!("mmap failed with {errno}"),
        })
    }

    pub(crate) fn from_mremap(errno: Errno) -> Self {
        Self::CacheRefused(match errno {
            Errno::EACCES | Errno::EPERM => "its code is sealed (mseal), or its security policy denies mremap".into(),
            _ => format!("mremap failed with {errno}"),
        })
    }
}
