//! A program under test. `tests/programs/rounds.h` describes what it is expected to say and hear.

use std::ffi::OsStr;
use std::ops::{Deref, DerefMut};
use std::process::Command;

use super::{Child, Outcome, Process, Reopt, wait_until};

const SEEDS: u64 = 8;
/// More than a test's instrumented code spans, and less than lies between that and optimized code.
const REGION_DISTANCE: u64 = 32 << 20;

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

    /// The answer to a command, as numbers.
    #[track_caller]
    pub fn ask_numbers(&mut self, command: &str) -> Vec<u64> {
        self.ask(command).split(' ').map(|number| number.parse().unwrap()).collect()
    }

    /// Waits until it has run a round with every seed.
    #[track_caller]
    pub fn assert_works_on(&mut self) {
        let goal = self.ask_numbers("rounds")[0] + SEEDS;
        wait_until("a round with every seed", || self.ask_numbers("rounds")[0] > goal);
    }

    /// Waits until the program's hazard has met both instrumented and optimized code, which lie apart.
    #[track_caller]
    pub fn assert_met_both_caches(&mut self) {
        wait_until("the hazard to meet both kinds of copy", || {
            let (mut places, mappings) = (self.ask_numbers("met").split_off(1), self.process().mappings());
            // A copy may have been unmapped since.
            places.retain(|place| mappings.iter().all(|map| map.name.is_empty() || !map.range.contains(place)));
            places.iter().any(|one| places.iter().any(|other| one.abs_diff(*other) >= REGION_DISTANCE))
        });
    }

    /// Interrupts `reopt`, whose outcome it returns, and checks that the text and the output are as without it.
    #[track_caller]
    pub fn finish_unharmed(self, reopt: Reopt) -> Outcome {
        let outcome = reopt.interrupt();
        self.process().assert_restored();
        self.assert_same_output_as_untouched();
        outcome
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
