//! What `reopt status` and `reopt top` show: one JSON file for each process, beside its journal.
//!
//! A controller keeps the file fresh through a [`Publisher`]. Readers take no lock and trust no file by itself: they
//! check that it describes the program that has the process ID now, and that its controller still runs.

mod bulletin;
mod heat;
mod identity;
mod probe;
mod publisher;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use reopt_process::Process;
use serde::{Deserialize, Serialize};

pub(crate) use self::bulletin::Board;
pub use self::bulletin::{Bulletin, Notice, bulletins};
pub(crate) use self::heat::Heat;
pub use self::identity::Identity;
pub use self::probe::Probe;
pub use self::publisher::Publisher;
use crate::error::{Error, Result};
use crate::patching::cache::{Cache, Role};
use crate::state_dir;

const EXTENSION: &str = "status";
const VERSION: u64 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Looking for hot code, or waiting for the process to get busy.
    #[default]
    Sampling,
    Counting,
    Optimizing,
    /// Optimized, and in a trial.
    Measuring,
    Optimized,
    /// The optimized code was slower or could not be measured, and is out of use.
    RolledBack,
    /// Optimized, and left so on purpose or by a `fork`.
    Kept,
    /// Its controller died.
    Abandoned,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sampling => "sampling",
            Self::Counting => "counting",
            Self::Optimizing => "optimizing",
            Self::Measuring => "measuring",
            Self::Optimized => "optimized",
            Self::RolledBack => "rolled_back",
            Self::Kept => "kept",
            Self::Abandoned => "abandoned",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub process: Identity,
    /// `None` once the code is kept or abandoned.
    pub controller: Option<Identity>,
    pub name: String,
    /// The executable's.
    pub build_id: String,
    pub phase: Phase,
    pub speedup: Option<reopt_policy::Speedup>,
    /// When that was measured, in seconds since 1970.
    pub speedup_measured_at: Option<u64>,
    pub share_in_cache: Option<f64>,
    pub functions_copied: usize,
    pub bytes_copied: u64,
    pub memory_added_bytes: u64,
    pub pauses: usize,
    pub longest_pause_seconds: f64,
    pub rollbacks: usize,
    /// Of its whole build, if it is a pilot.
    pub cpu_seconds_saved: Option<f64>,
    /// Hottest first.
    pub hottest: Vec<HotTrace>,
    /// Most first.
    pub deoptimizations: Vec<FailedGuesses>,
    pub skipped: Vec<crate::report::Skipped>,
}

/// The optimized code that stands for one function.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HotTrace {
    pub function: String,
    /// Of the latest samples.
    pub sample_share: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailedGuesses {
    pub function: String,
    pub reason: String,
    pub count: u64,
}

impl From<crate::report::Deoptimization> for FailedGuesses {
    fn from(crate::report::Deoptimization { function, reason, count }: crate::report::Deoptimization) -> Self {
        Self { function, reason: reason.to_owned(), count }
    }
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u64,
    #[serde(flatten)]
    status: T,
}

/// Every process that this user's `reopt` has a status for, by process ID, and the files that could not be read.
pub fn all() -> Result<(Vec<Status>, Vec<Error>)> {
    let folder = state_dir::ensure()?;
    let entries = fs::read_dir(&folder).map_err(|source| Error::State { path: folder.clone(), source })?;
    let (mut found, mut problems) = (Vec::new(), Vec::new());
    for path in entries.flatten().map(|entry| entry.path()).filter(|path| path.extension() == Some(EXTENSION.as_ref()))
    {
        match load(&path) {
            Ok(status) => found.extend(status),
            Err(problem) => problems.push(problem),
        }
    }
    found.sort_by_key(|status| status.process.pid);
    Ok((found, problems))
}

/// The status of one process, or `None` if it runs its own code and nothing is attached to it.
pub fn of(pid: i32) -> Result<Option<Status>> {
    if let Some(status) = load(&path(&state_dir::ensure()?, pid))? {
        return Ok(Some(status));
    }
    // A forked child has its parent's optimized code, and no file.
    let process = Process::open(pid)?;
    let cache = Cache::adopt(&process, u64::MAX)?;
    let live = cache.entries.iter().filter(|entry| entry.role == Role::Optimized);
    let bytes_copied: u64 = live.map(|entry| entry.code.end.saturating_sub(entry.code.start)).sum();
    Ok(Identity::of(pid).filter(|_| bytes_copied > 0).map(|identity| Status {
        process: identity,
        name: process.name(),
        phase: Phase::Kept,
        bytes_copied,
        memory_added_bytes: cache.used_bytes(),
        ..Status::default()
    }))
}

/// For a process that runs its own code again.
pub fn remove(pid: i32) {
    if let Ok(folder) = state_dir::ensure() {
        // A leftover goes with its process.
        let _ = fs::remove_file(path(&folder, pid));
    }
}

fn path(folder: &Path, pid: i32) -> PathBuf {
    folder.join(format!("{pid}.{EXTENSION}"))
}

fn load(path: &Path) -> Result<Option<Status>> {
    match fs::read(path).and_then(|bytes| parse(&bytes)) {
        Ok(status) => Ok(as_of_now(status).filter(|status| !is_undone(status))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(source) => Err(Error::State { path: path.to_owned(), source }),
    }
}

fn parse(bytes: &[u8]) -> std::io::Result<Status> {
    #[derive(Deserialize)]
    struct Anything {}
    match serde_json::from_slice::<Stored<Anything>>(bytes)?.version {
        VERSION => Ok(serde_json::from_slice::<Stored<Status>>(bytes)?.status),
        other => Err(std::io::Error::other(format!("it has format version {other}, which needs a newer reopt"))),
    }
}

/// A `detach` that could not write to this folder, or that has another, leaves the file. So the process is asked.
fn is_undone(status: &Status) -> bool {
    let is_retired = |cache: Cache| cache.entries.iter().all(|entry| entry.role != Role::Optimized);
    let cache = || Cache::adopt(&Process::open(status.process.pid)?, u64::MAX);
    status.phase == Phase::Kept && cache().is_ok_and(is_retired)
}

fn as_of_now(mut status: Status) -> Option<Status> {
    if status.controller.take_if(|controller| !controller.is_current()).is_some() {
        status.phase = Phase::Abandoned;
    }
    status.process.is_current().then_some(status)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn own() -> Identity {
        Identity::of(std::process::id() as i32).unwrap()
    }

    #[test]
    fn the_version_1_sample_opens() {
        let status = parse(include_bytes!("../../samples/v1.status")).unwrap();
        assert_eq!((status.process.pid, status.name.as_str(), status.phase), (4242, "sqlite3", Phase::Optimized));
        assert_eq!(status.speedup.map(|speedup| speedup.low), Some(1.25));
        assert_eq!(status.hottest, [HotTrace { function: "sqlite3VdbeExec".into(), sample_share: 0.5 }]);
        assert_eq!((status.deoptimizations[0].count, status.skipped[0].functions), (7, 2));
    }

    #[test]
    fn a_newer_version_is_named() {
        let error = parse(br#"{"version": 7, "phase": 3}"#).unwrap_err();
        assert!(error.to_string().contains("format version 7"), "{error}");
    }

    #[test]
    fn a_reused_process_id_has_no_status_and_is_no_controller() {
        let earlier = Identity { start_ticks: own().start_ticks - 1, ..own() };
        let read = |process, controller| {
            let status = Status { process, controller: Some(controller), phase: Phase::Optimized, ..Status::default() };
            as_of_now(status).map(|status| (status.phase, status.controller))
        };
        assert_eq!(read(own(), own()), Some((Phase::Optimized, Some(own()))));
        assert_eq!(read(own(), earlier), Some((Phase::Abandoned, None)));
        assert_eq!(read(earlier, own()), None);
    }
}
