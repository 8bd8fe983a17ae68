//! Runs the `reopt` binary, with [`Tuning::Short`].

use std::ops::{Deref, DerefMut};
use std::process::Command;

use super::{Child, Outcome, Signal, Tuning};

pub const REOPT: &str = env!("CARGO_BIN_EXE_reopt");
pub const STEADY_METRIC: [&str; 2] = ["--metric-command", "echo 100"];

pub struct Reopt(pub Child);

impl Reopt {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self(Child::spawn(command))
    }

    /// Spaces separate the arguments.
    #[track_caller]
    pub fn start(arguments: &str) -> Self {
        Tuning::Short.start(arguments)
    }

    #[track_caller]
    pub fn run(arguments: &str) -> Outcome {
        Self::start(arguments).finish()
    }

    #[track_caller]
    pub fn attach(pid: i32, flags: &str) -> Self {
        Tuning::Short.attach(pid, flags)
    }

    /// See [`Tuning::optimize`].
    #[track_caller]
    pub fn optimize(pid: i32, flags: &str) -> Self {
        Tuning::Short.optimize(pid, flags)
    }

    /// See [`Tuning::attach_steady`].
    #[track_caller]
    pub fn attach_steady(pid: i32, flags: &str) -> Self {
        Tuning::Short.attach_steady(pid, flags)
    }

    /// See [`Tuning::settle`].
    #[track_caller]
    pub fn settle(pid: i32, flags: &str) -> Self {
        Tuning::Short.settle(pid, flags)
    }

    /// See [`Tuning::keep`].
    #[track_caller]
    pub fn keep(pid: i32, flags: &str) -> Outcome {
        Tuning::Short.keep(pid, flags)
    }

    #[track_caller]
    pub fn detach(pid: i32) -> Outcome {
        Self::run(&format!("detach -p {pid}"))
    }

    /// The next line of progress that contains `text`.
    #[track_caller]
    pub fn progress(&mut self, text: &str) -> String {
        self.stderr_line(text)
    }

    #[track_caller]
    pub fn wait_until_optimized(&mut self) -> String {
        self.progress("reopt: optimized ")
    }

    #[track_caller]
    pub fn wait_until_measured(&mut self) -> String {
        self.progress("measured a speed-up of ")
    }

    /// Ctrl-C, which must end it with status 0.
    #[track_caller]
    pub fn interrupt(mut self) -> Outcome {
        self.signal(Signal::SIGINT);
        self.finish().success()
    }
}

impl Deref for Reopt {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.0
    }
}

impl DerefMut for Reopt {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.0
    }
}
