//! A running `reopt attach`, and what it costs.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::race::pinned;

/// After installing, `reopt` switches its code on and off for a while, and then says one of these.
pub const VERDICTS: [&str; 3] = ["measured a speed-up", "too little progress", "rolled back"];
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Optimizer {
    child: Child,
    log: PathBuf,
    began: Instant,
}

impl Optimizer {
    pub fn attach(reopt: &Path, pid: u32, flags: &[&str], scratch: &Path) -> Result<Self> {
        let (log, mut command) = (scratch.join(format!("reopt-{pid}.log")), pinned(false));
        command.arg(reopt).args(["attach", "--json", "--wait", "-p", &pid.to_string()]).args(flags);
        let child = command.stdout(Stdio::piped()).stderr(File::create(&log)?).spawn()?;
        Ok(Self { child, log, began: Instant::now() })
    }

    /// Whether it has installed its code and finished with it. With `--keep`, whether it has left.
    pub fn is_settled(&mut self) -> Result<bool> {
        let log = fs::read_to_string(&self.log)?;
        if let Some(status) = self.child.try_wait()? {
            ensure!(status.success(), "reopt ended with {status}:\n{log}");
            return Ok(true);
        }
        ensure!(self.began.elapsed() < PATIENCE, "reopt does not settle:\n{log}");
        Ok(VERDICTS.iter().any(|verdict| log.contains(verdict)))
    }

    pub fn cpu_seconds(&self) -> Result<f64> {
        cpu_seconds(self.child.id())
    }

    pub fn peak_megabytes(&self) -> Result<f64> {
        peak_megabytes(self.child.id())
    }

    /// Ctrl-C. Returns its summary.
    pub fn stop(mut self) -> Result<serde_json::Value> {
        Command::new("sh").args(["-c", &format!("kill -INT {}", self.child.id())]).status()?;
        let summary = self.child.stdout.take().map(serde_json::from_reader);
        ensure!(self.child.wait()?.success(), "reopt failed:\n{}", fs::read_to_string(&self.log)?);
        Ok(summary.context("reopt has no output")??)
    }
}

impl Drop for Optimizer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn cpu_seconds(pid: u32) -> Result<f64> {
    const TICKS_PER_SECOND: f64 = 100.0;
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    Ok(fields.skip(11).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()? / TICKS_PER_SECOND)
}

pub fn peak_megabytes(pid: u32) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let kilobytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    Ok(kilobytes.context("reopt has ended")?.parse::<f64>()? / 1024.0)
}
