//! How soon a process has its speed-up again after it moves on to other code.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::optimizer::Optimizer;
use super::race::median;
use super::section::{Bench, Report, Section, Table};
use super::worker::Worker;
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
    let (program, scratch) = (build(bench)?, bench.sh.create_temp_dir()?);
    let (mut twin, mut target) = (Worker::start(&program)?, Worker::start(&program)?);
    let reopt = Optimizer::attach(&bench.reopt, target.pid(), &[], scratch.path())?;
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
    [twin, target].into_iter().try_for_each(Worker::finish)?;
    Ok(Report::new(
        table,
        format!(
            "`xtask/kernels/phases.c` has {PHASES} workloads that share no hot code, and are made to gain much from \
             layout. It shares one CPU with its twin, and the speed-up is the ratio of their rounds in each {STEP:?}. \
             A third of the gain shows once the new code is in, and 80% once its trial is over."
        ),
    ))
}
