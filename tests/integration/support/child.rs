//! A process that a test started: its input, its output line by line, and its end. Dropping it kills it, and
//! fails the test if it has reported a bug in `reopt`.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{PATIENCE, wait_for};

pub struct Child {
    name: String,
    child: std::process::Child,
    stdout: Stream,
    stderr: Stream,
}

#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

struct Stream {
    lines: Receiver<String>,
    seen: String,
}

impl Stream {
    fn new(pipe: impl Read + Send + 'static) -> Self {
        let (sender, lines) = channel();
        let mut pipe = BufReader::new(pipe).split(b'\n').map_while(Result::ok);
        std::thread::spawn(move || pipe.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned())));
        Self { lines, seen: String::new() }
    }

    fn find(&mut self, wanted: impl Fn(&str) -> bool) -> Result<String, RecvTimeoutError> {
        self.find_within(*PATIENCE, wanted)
    }

    fn find_within(&mut self, time: Duration, wanted: impl Fn(&str) -> bool) -> Result<String, RecvTimeoutError> {
        let deadline = Instant::now() + time;
        loop {
            let line = self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now()))?;
            self.seen.extend([&line, "\n"]);
            if wanted(&line) {
                return Ok(line);
            }
        }
    }

    fn so_far(&mut self) -> String {
        self.seen.extend(self.lines.try_iter().map(|line| line + "\n"));
        self.seen.clone()
    }
}

impl Child {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let (stdout, stderr) = (Stream::new(child.stdout.take().unwrap()), Stream::new(child.stderr.take().unwrap()));
        Self { name: format!("{command:?}"), child, stdout, stderr }
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    #[track_caller]
    pub fn send(&mut self, line: &str) {
        let sent = self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes());
        sent.unwrap_or_else(|error| panic!("cannot send {line:?}: {error}"));
    }

    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "{} has ended before {signal}", self.name);
        kill(Pid::from_raw(self.pid()), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// The next line of standard output that contains `text`.
    #[track_caller]
    pub fn stdout_line(&mut self, text: &str) -> String {
        match self.stdout.find(|line| line.contains(text)) {
            Ok(line) => line,
            Err(error) => panic!("{} printed no {text:?}: {error}", self.name),
        }
    }

    /// Like [`Self::stdout_line`], if there is one already.
    pub fn stdout_line_so_far(&mut self, text: &str) -> Option<String> {
        self.stdout.find_within(Duration::ZERO, |line| line.contains(text)).ok()
    }

    /// The next line of standard error that contains `text`.
    #[track_caller]
    pub fn stderr_line(&mut self, text: &str) -> String {
        match self.stderr.find(|line| line.contains(text)) {
            Ok(line) => line,
            Err(error) => panic!("{} said no {text:?}: {error}", self.name),
        }
    }

    /// Sends SIGKILL, and waits for its end.
    #[track_caller]
    pub fn kill(&mut self) -> Outcome {
        self.signal(Signal::SIGKILL);
        self.finish()
    }

    /// Closes its input and waits for its end. The outcome holds all its output, the lines already read too.
    #[track_caller]
    pub fn finish(&mut self) -> Outcome {
        drop(self.child.stdin.take());
        let status = wait_for(&format!("the end of {}", self.name), || self.child.try_wait().unwrap());
        for stream in [&mut self.stdout, &mut self.stderr] {
            assert_eq!(stream.find(|_| false), Err(RecvTimeoutError::Disconnected), "its output is still open");
        }
        Outcome { status, stdout: self.stdout.so_far(), stderr: self.stderr.so_far() }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let (stdout, stderr) = (self.stdout.so_far(), self.stderr.so_far());
            eprintln!("--- {} ({:?})\n{stdout}{stderr}", self.name, self.child.try_wait());
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
        let output = self.stdout.so_far() + &self.stderr.so_far();
        assert!(std::thread::panicking() || !output.contains("bug in reopt"), "{}:\n{output}", self.name);
    }
}

impl Outcome {
    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.status.success(), "{}\n{}{}", self.status, self.stdout, self.stderr);
        self
    }

    /// It must have ended with status 1 and one error, which contains `text`.
    #[track_caller]
    pub fn failure(self, text: &str) -> Self {
        let errors: Vec<&str> = self.stderr.lines().filter(|line| line.starts_with("reopt: error: ")).collect();
        assert!(self.status.code() == Some(1) && matches!(errors[..], [error] if error.contains(text)), "{self:?}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}
