//! One run of the user's `--metric-command`.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

const LONGEST_RUN: Duration = Duration::from_secs(30);
const MOST_OUTPUT: u64 = 256;

/// Dropping it ends the command, and all that it has started, if it still runs.
pub(crate) struct Metric {
    child: Child,
    output: File,
    began: Instant,
}

impl Metric {
    pub fn start(command: &str) -> Result<Self, String> {
        let start = || {
            let output = File::from(memfd_create("metric", MFdFlags::MFD_CLOEXEC)?);
            let mut shell = Command::new("/bin/sh");
            shell.args(["-c", command]).stdin(Stdio::null()).stdout(output.try_clone()?).process_group(0);
            io::Result::Ok(Self { child: shell.spawn()?, output, began: Instant::now() })
        };
        start().map_err(|error| format!("could not start: {error}"))
    }

    /// The figure that it printed, once it has ended. An error completes the words "the command".
    pub fn poll(&mut self) -> Result<Option<f64>, String> {
        match self.child.try_wait().map_err(|error| format!("could not be waited for: {error}"))? {
            None if self.began.elapsed() > LONGEST_RUN => Err(format!("ran for over {LONGEST_RUN:?}")),
            None => Ok(None),
            Some(status) if !status.success() => Err(format!("failed ({status})")),
            Some(_) => {
                let mut bytes = Vec::new();
                let read = self.output.rewind().and_then(|()| (&self.output).take(MOST_OUTPUT).read_to_end(&mut bytes));
                read.map_err(|error| format!("left output that cannot be read: {error}"))?;
                let text = String::from_utf8_lossy(&bytes);
                let figure = text.trim().parse::<f64>().ok().filter(|figure| figure.is_finite() && *figure >= 0.0);
                figure.map(Some).ok_or_else(|| format!("printed {:?}, not one number of zero or more", text.trim()))
            }
        }
    }
}

impl Drop for Metric {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            // Until it is waited for, its ID cannot pass to another process. Either call fails only if it has ended.
            let _ = killpg(Pid::from_raw(self.child.id() as i32), Signal::SIGKILL);
            let _ = self.child.wait();
        }
    }
}
