//! A running `reopt attach`: how far it has got, and what it costs.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use procfs::process::Process;
use serde::Deserialize;

use super::race::pinned;
use crate::job::{Job, PATIENCE};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Starting,
    Sampling,
    /// Until the optimized code is installed.
    Counting,
    Trial,
    Settled,
}

impl Stage {
    /// The furthest that the progress messages in `log` show.
    pub fn of(log: &str) -> Self {
        let messages = [
            ("reopt: watching ", Self::Sampling),
            ("reopt: counting ", Self::Counting),
            ("reopt: optimized ", Self::Trial),
            ("measured a speed-up", Self::Settled),
            ("too little progress", Self::Settled),
            ("rolled back", Self::Settled),
        ];
        messages.iter().rfind(|(message, _)| log.contains(message)).map_or(Self::Starting, |(_, stage)| *stage)
    }
}

/// Of `attach --json`.
#[derive(Deserialize)]
pub struct Summary {
    pub speedup: Option<Speedup>,
    pub bytes_copied: u64,
    pub memory_added_bytes: u64,
    pub pauses: u64,
    pub longest_pause_seconds: f64,
}

#[derive(Deserialize)]
pub struct Speedup {
    pub estimate: f64,
}

pub struct Optimizer {
    job: Job,
    began: Instant,
    /// With `--keep` it exits once its code is in.
    keeps: bool,
}

impl Optimizer {
    /// It stays off the CPU that is measured.
    pub fn attach(reopt: &Path, pid: u32, flags: &[&str], scratch: &Path) -> Result<Self> {
        let mut command = pinned(false);
        command.arg(reopt).args(["attach", "--json", "--wait", "-p", &pid.to_string()]).args(flags);
        let job = Job::start(&mut command, &scratch.join(format!("reopt-{pid}.log")), Signal::SIGKILL)?;
        Ok(Self { job, began: Instant::now(), keeps: flags.contains(&"--keep") })
    }

    pub fn stage(&self) -> Stage {
        Stage::of(&self.job.log())
    }

    /// Fails once that has taken too long.
    pub fn has_reached(&mut self, stage: Stage) -> Result<bool> {
        self.job.ensure_alive()?;
        let has_reached = self.stage() >= stage;
        ensure!(has_reached || self.began.elapsed() < PATIENCE, "reopt never reaches {stage:?}:\n{}", self.job.log());
        Ok(has_reached)
    }

    /// Whether it has installed its code and finished with it. With `--keep`, whether it has left.
    pub fn is_settled(&mut self) -> Result<bool> {
        match self.has_reached(Stage::Settled) {
            Err(_) if self.keeps && self.job.ensure_alive().is_err() => self.job.wait_for_success().map(|()| true),
            answer => answer,
        }
    }

    pub fn pid(&self) -> u32 {
        self.job.pid()
    }

    /// `kill -9`, of `reopt`'s first process alone.
    pub fn kill(&mut self) -> Result<()> {
        ensure!(self.job.kill()?, "reopt had ended:\n{}", self.job.log());
        Ok(())
    }

    /// Ctrl-C.
    pub fn stop(mut self) -> Result<Summary> {
        self.job.signal(Signal::SIGINT)?;
        self.job.wait_for_success()?;
        let log = self.job.log();
        let summary = &log[log.rfind("\n{").with_context(|| format!("reopt printed no summary:\n{log}"))?..];
        Ok(Summary::deserialize(&mut serde_json::Deserializer::from_str(summary))?)
    }
}

pub fn cpu_seconds(pid: u32) -> Result<f64> {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid as i32))?;
    Ok(Duration::from(clock.now()?).as_secs_f64())
}

pub fn peak_megabytes(pid: u32) -> Result<f64> {
    Ok(Process::new(pid as i32)?.status()?.vmhwm.context("reopt has ended")? as f64 / 1024.0)
}
