//! How soon a process has its speed-up again after it moves on to other code.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};

use super::optimizer::Optimizer;
use super::race::{median, pinned};
use super::section::{Bench, Report, Section, Table};
use super::workloads;

pub const SECTION: Section =
    Section { name: "phases", title: "Changes of phase", prepare: |bench| build(bench).map(drop), measure };
const PHASES: u32 = 3;
const STEP: Duration = Duration::from_millis(500);
const STEPS_PER_PHASE: usize = 44;
const FINAL_STEPS: usize = 7;

fn build(bench: &Bench) -> Result<PathBuf> {
    workloads::kernel(bench.sh, "phases", &[])
}

/// A running `kernels/phases.c`, which works all the time. It ends when its input does.
struct Worker {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Worker {
    fn start(bench: &Bench) -> Result<Self> {
        let mut child = pinned(true).arg(build(bench)?).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut worker = Self { answers: BufReader::new(child.stdout.take().context("it has no output")?), child };
        worker.rounds().map(|_| worker)
    }

    fn ask(&mut self, command: &str) -> Result<String> {
        writeln!(self.child.stdin.as_ref().context("it has no input")?, "{command}")?;
        let mut lines = (&mut self.answers).lines().map_while(Result::ok);
        lines.find_map(|line| line.strip_prefix("= ").map(str::to_owned)).context("the program has ended")
    }

    fn rounds(&mut self) -> Result<f64> {
        Ok(self.ask("rounds")?.parse()?)
    }
}

/// In each step of a phase.
fn speed_ups(twin: &mut Worker, target: &mut Worker) -> Result<Vec<f64>> {
    let mut rounds = vec![(twin.rounds()?, target.rounds()?)];
    for _ in 0..STEPS_PER_PHASE {
        std::thread::sleep(STEP);
        rounds.push((twin.rounds()?, target.rounds()?));
    }
    Ok(rounds.windows(2).map(|pair| (pair[1].1 - pair[0].1) / (pair[1].0 - pair[0].0).max(1.0)).collect())
}

/// Until the middle one of three steps is that high, so that no single step decides.
fn time_to_reach(speed_ups: &[f64], goal: f64) -> String {
    let step = speed_ups.windows(3).position(|steps| median(steps.iter().copied()) >= goal);
    step.map_or("never".to_owned(), |step| format!("{:.1} s", (step + 1) as f64 * STEP.as_secs_f64()))
}

fn measure(bench: &Bench) -> Result<Report> {
    let (mut twin, mut target, scratch) = (Worker::start(bench)?, Worker::start(bench)?, bench.sh.create_temp_dir()?);
    let reopt = Optimizer::attach(&bench.reopt, target.child.id(), &[], scratch.path())?;
    let mut table = Table::new("From | Final speed-up | A third of the gain after | 80% of it after");
    for phase in 0..PHASES {
        [&mut twin, &mut target].into_iter().try_for_each(|worker| worker.ask(&format!("phase {phase}")).map(drop))?;
        let speed_ups = speed_ups(&mut twin, &mut target)?;
        let last = median(speed_ups.iter().rev().take(FINAL_STEPS).copied());
        let [some, most] = [1.0 / 3.0, 0.8].map(|share| time_to_reach(&speed_ups, 1.0 + share * (last - 1.0)));
        let from = if phase == 0 { "The attach".to_owned() } else { format!("Change {phase}") };
        table.row(format!("{from} | {last:.2}x | {some} | {most}"));
    }
    reopt.stop()?;
    [twin, target].into_iter().try_for_each(|mut worker| worker.child.wait().map(drop))?;
    Ok(Report::new(
        table,
        format!(
            "`xtask/kernels/phases.c` has {PHASES} workloads that share no hot code, and are made to gain much from \
             layout. It shares one CPU with its twin, and the speed-up is the ratio of their rounds in each {STEP:?}. \
             A third of the gain shows once the new code is in, and 80% once its trial is over."
        ),
    ))
}
