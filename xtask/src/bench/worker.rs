//! A running program with the main loop of `tests/programs/rounds.h`. It works all the time, and ends when its input does.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Stdio};

use anyhow::{Context, Result, ensure};

use super::race::pinned;

pub struct Worker {
    child: Child,
    answers: BufReader<ChildStdout>,
    /// It prints one for each seed, and another whenever a round goes wrong.
    results: usize,
}

const SEEDS: usize = 8;

impl Worker {
    pub fn start(program: &Path) -> Result<Self> {
        let mut child = pinned(true).arg(program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(child.stdout.take().context("it has no output")?);
        let mut worker = Self { child, answers, results: 0 };
        worker.rounds().map(|_| worker)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn ask(&mut self, command: &str) -> Result<String> {
        writeln!(self.child.stdin.as_ref().context("it has no input")?, "{command}")?;
        let lines = (&mut self.answers).lines().map_while(Result::ok).filter(|line| line != "ready");
        let mut lines = lines.inspect(|line| self.results += usize::from(!line.starts_with("= ")));
        lines.find_map(|line| line.strip_prefix("= ").map(str::to_owned)).context("the program has ended")
    }

    pub fn rounds(&mut self) -> Result<f64> {
        Ok(self.ask("rounds")?.parse()?)
    }

    /// Fails unless all its rounds were right.
    pub fn finish(mut self) -> Result<()> {
        self.rounds()?;
        ensure!(self.child.wait()?.success() && self.results == SEEDS, "the program has gone wrong");
        Ok(())
    }
}
