//! Writing one process's status. It holds no descriptor, so a controller can have one for each of many processes.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use reopt_policy::Speedup;

use super::{Identity, Phase, Status, Stored, VERSION};
use crate::error::Result;
use crate::patching::target::Target;
use crate::state_dir;

const PERIOD: Duration = Duration::from_secs(1);

/// Dropping it removes the status, unless it was left with [`leave`](Self::leave).
pub struct Publisher {
    path: PathBuf,
    status: Status,
    written: Option<Instant>,
}

impl Publisher {
    /// Writes nothing until the first update.
    pub fn new(pid: i32, name: String, build_id: String) -> Result<Self> {
        let status = Status {
            process: Identity::of(pid).ok_or(reopt_process::ProcessError::Gone)?,
            controller: Identity::of(std::process::id() as i32),
            name,
            build_id,
            ..Status::default()
        };
        Ok(Self { path: super::path(&state_dir::ensure()?, pid), status, written: None })
    }

    pub(crate) fn of(target: &Target) -> Result<Self> {
        let (process, main) = (&target.process, target.modules.iter().find(|module| module.is_main));
        Self::new(process.pid(), process.name(), main.map(|module| module.build_id()).unwrap_or_default())
    }

    pub fn status(&self) -> &Status {
        &self.status
    }

    /// Whether figures that take work to gather are worth gathering again.
    pub fn is_due(&self) -> bool {
        self.written.is_none_or(|at| at.elapsed() >= PERIOD)
    }

    /// Changes the status, and writes it if that made a difference.
    pub fn update(&mut self, change: impl FnOnce(&mut Status)) {
        let before = self.status.clone();
        change(&mut self.status);
        if self.written.replace(Instant::now()).is_none() || self.status != before {
            // Readers then keep the previous status. Optimizing matters more than publishing.
            let _ = self.write();
        }
    }

    /// Makes the status outlive us, for a process that stays patched.
    pub fn leave(&mut self, phase: Phase) {
        self.update(|status| (status.phase, status.controller) = (phase, None));
    }

    fn write(&self) -> std::io::Result<()> {
        let draft = self.path.with_extension("status-draft");
        fs::write(&draft, serde_json::to_vec(&Stored { version: VERSION, status: &self.status })?)?;
        fs::rename(&draft, &self.path)
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        if self.status.controller.is_some() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Status {
    pub(crate) fn set_speedup(&mut self, measured: Option<(Speedup, SystemTime)>) {
        self.speedup = measured.map(|(speedup, _)| speedup);
        self.speedup_measured_at = measured.and_then(|(_, at)| Some(at.duration_since(UNIX_EPOCH).ok()?.as_secs()));
    }

    pub fn speedup_age(&self) -> Option<Duration> {
        UNIX_EPOCH.checked_add(Duration::from_secs(self.speedup_measured_at?))?.elapsed().ok()
    }

    /// Takes the figures that every process under control has.
    pub(crate) fn note_costs(&mut self, target: &Target) {
        self.memory_added_bytes = target.cache.used_bytes();
        self.pauses = target.remote.catcher.stops.count;
        self.longest_pause_seconds = target.remote.catcher.stops.longest.as_secs_f64();
    }
}
