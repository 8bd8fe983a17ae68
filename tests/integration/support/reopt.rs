//! Runs the `reopt` binary.

use std::ops::{Deref, DerefMut};
use std::process::Command;

use super::{Child, Outcome, Signal};

pub const REOPT: &str = env!("CARGO_BIN_EXE_reopt");

pub struct Reopt(pub Child);

impl Reopt {
    /// Spaces separate the arguments. No trial switches the optimized code off while a test looks at it.
    #[track_caller]
    pub fn start(arguments: &str) -> Self {
        Self(Child::spawn(Command::new(REOPT).env("REOPT_NO_TRIALS", "1").args(arguments.split_whitespace())))
    }

    #[track_caller]
    pub fn run(arguments: &str) -> Outcome {
        Self::start(arguments).finish()
    }

    /// The arguments of an attach that profiles without rests, and that outwaits a machine too loaded to run the
    /// target or to stop it promptly. `flags` override them.
    pub fn attach_arguments(pid: i32, flags: &str) -> String {
        let defaults = ["--wait", "--max-overhead 100%", "--max-pause 2s"].into_iter();
        let defaults = defaults.filter(|default| !flags.contains(default.split(' ').next().unwrap()));
        format!("attach -p {pid} {} {flags}", defaults.collect::<Vec<_>>().join(" "))
    }

    #[track_caller]
    pub fn attach(pid: i32, flags: &str) -> Self {
        Self::start(&Self::attach_arguments(pid, flags))
    }

    /// Attaches, and returns once optimized code is installed.
    #[track_caller]
    pub fn optimize(pid: i32, flags: &str) -> Self {
        let mut reopt = Self::attach(pid, flags);
        reopt.wait_until_optimized();
        reopt
    }

    /// `reopt detach`, again for as long as the machine is too loaded to stop the target within the default limit.
    #[track_caller]
    pub fn detach(pid: i32) -> Outcome {
        let attempt = || Some(Self::run(&format!("detach -p {pid}")));
        super::wait_for("a pause", || attempt().filter(|outcome| !outcome.stderr.contains("did not stop in time")))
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
