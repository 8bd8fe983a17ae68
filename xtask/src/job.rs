//! A process that we started, with its output in a file. Dropping it ends it.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Whatever takes longer hangs.
pub const PATIENCE: Duration = Duration::from_secs(120);
pub const BUG: &str = "bug in reopt";

/// The lines in which ended jobs have reported a bug in `reopt`. A job that is dropped cannot return an error.
static BUGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

fn bugs() -> MutexGuard<'static, Vec<String>> {
    BUGS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Fails if a job that was dropped since the last call has reported a bug in `reopt`.
pub fn ensure_no_bugs() -> Result<()> {
    let lines = std::mem::take(&mut *bugs());
    ensure!(lines.is_empty(), "{}", lines.join("\n"));
    Ok(())
}

/// Runs a command, however long it takes. It must succeed, and report no bug in `reopt`.
pub fn run_clean(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("cannot start {command:?}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success() && !said.contains(BUG), "{command:?} has ended with {}:\n{said}", output.status);
    Ok(())
}

pub struct Job {
    name: String,
    child: Child,
    log: PathBuf,
    /// Ends it and its children at once.
    last_signal: Signal,
}

impl Job {
    pub fn start(command: &mut Command, log: &Path, last_signal: Signal) -> Result<Self> {
        let (name, file) = (command.get_program().to_string_lossy().into_owned(), File::create(log)?);
        let child = command.stdin(Stdio::piped()).stdout(file.try_clone()?).stderr(file).spawn();
        Ok(Self { child: child.with_context(|| format!("cannot start {name}"))?, name, log: log.into(), last_signal })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    fn log_end(&self) -> String {
        let log = self.log();
        log.lines().skip(log.lines().count().saturating_sub(40)).collect::<Vec<_>>().join("\n")
    }

    pub fn ensure_alive(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            Some(status) => bail!("{} has ended with {status}:\n{}", self.name, self.log_end()),
            None => Ok(()),
        }
    }

    /// Fails if its output has any of `complaints`.
    pub fn ensure_log_lacks(&self, complaints: &[&str]) -> Result<()> {
        match self.log().lines().find(|line| complaints.iter().any(|complaint| line.contains(complaint))) {
            Some(line) => bail!("{} says: {line}", self.name),
            None => Ok(()),
        }
    }

    /// Polls until `probe` has an answer, for as long as the process lives.
    pub fn wait_for<T>(&mut self, what: &str, mut probe: impl FnMut(&Self) -> Option<T>) -> Result<T> {
        let began = Instant::now();
        loop {
            self.ensure_alive()?;
            if let Some(answer) = probe(self) {
                return Ok(answer);
            }
            ensure!(began.elapsed() < PATIENCE, "{} hangs before {what}:\n{}", self.name, self.log_end());
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        self.ensure_alive()?;
        Ok(kill(Pid::from_raw(self.pid() as i32), signal)?)
    }

    /// Sends SIGKILL, and says whether that is what ended it.
    pub fn kill(&mut self) -> Result<bool> {
        self.child.kill()?;
        Ok(self.wait()?.signal() == Some(Signal::SIGKILL as i32))
    }

    /// Closes its input, and waits for its end.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        drop(self.child.stdin.take());
        let began = Instant::now();
        loop {
            if let Some(status) = self.child.try_wait()? {
                return Ok(status);
            }
            ensure!(began.elapsed() < PATIENCE, "{} hangs:\n{}", self.name, self.log_end());
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn wait_for_success(&mut self) -> Result<()> {
        let status = self.wait()?;
        ensure!(status.success(), "{} has ended with {status}:\n{}", self.name, self.log_end());
        Ok(())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.signal(self.last_signal).is_ok() && self.wait().is_err() {
            let _ = self.child.kill();
        }
        bugs().extend(self.log().lines().filter(|line| line.contains(BUG)).map(String::from));
    }
}

/// Runs a client to its successful end, and returns its trimmed output.
pub fn ask(command: impl Into<Command>, dir: &Path) -> Result<String> {
    let mut job = Job::start(&mut command.into(), &dir.join("ask.log"), Signal::SIGKILL)?;
    job.wait_for_success().map(|()| job.log().trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reported_bug_fails_though_the_command_succeeds() {
        let folder = xshell::Shell::new().unwrap().create_temp_dir().unwrap();
        for (message, is_clean) in [("reopt: optimized", true), ("reopt: this is a bug in reopt: leaving", false)] {
            let says = || {
                let mut command = Command::new("sh");
                command.args(["-c", &format!("echo '{message}' >&2")]);
                command
            };
            ask(says(), folder.path()).unwrap();
            assert_eq!((ensure_no_bugs().is_ok(), run_clean(&mut says()).is_ok()), (is_clean, is_clean));
        }
    }
}
