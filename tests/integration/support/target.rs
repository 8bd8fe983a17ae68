//! A program under test. `tests/programs/rounds.h` describes what it is expected to say and hear.

use std::ffi::OsStr;
use std::ops::{Deref, DerefMut};
use std::process::Command;

use super::{Child, Process};

pub struct Target {
    child: Child,
    command: Command,
}

impl Target {
    #[track_caller]
    pub fn start(program: impl AsRef<OsStr>) -> Self {
        Self::start_command(&mut Command::new(program))
    }

    /// Returns once it has printed `ready`.
    #[track_caller]
    pub fn start_command(command: &mut Command) -> Self {
        let mut child = Child::spawn(command);
        child.stdout_line("ready");
        Self { child, command: std::mem::replace(command, Command::new("")) }
    }

    pub fn process(&self) -> Process {
        Process(self.pid())
    }

    /// Sends a command, and returns its answer: the rest of the next line that starts `= `.
    #[track_caller]
    pub fn ask(&mut self, command: &str) -> String {
        self.send(command);
        self.stdout_line("= ").split_once("= ").unwrap().1.to_owned()
    }

    /// Ends it, runs it again with no input and no `reopt`, and compares all that the two printed apart from answers.
    #[track_caller]
    pub fn assert_same_output_as_untouched(mut self) {
        let results = |child: &mut Child| {
            let outcome = child.finish().success();
            let lines = outcome.stdout.lines().filter(|line| !line.starts_with("= "));
            (lines.map(String::from).collect::<Vec<_>>(), outcome.stderr)
        };
        let touched = results(&mut self.child);
        assert!(touched.0.len() > 1, "it printed no results to compare");
        assert_eq!(touched, results(&mut Child::spawn(&mut self.command)));
    }
}

impl Deref for Target {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.child
    }
}

impl DerefMut for Target {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.child
    }
}
