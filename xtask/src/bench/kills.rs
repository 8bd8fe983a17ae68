//! The speed at which `kill -9` of `reopt` leaves a process.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::optimizer::{Optimizer, Stage};
use super::race::{self, Runner, median};
use super::section::{Bench, Report, Section, Table};
use super::workloads::Workload;
use crate::torture::victim::Victim;

pub const SECTION: Section =
    Section { name: "kills", title: "After a kill", prepare: |bench| WORKLOAD.stock(bench.sh).map(drop), measure };
const WORKLOAD: Workload = Workload::Sqlite;
/// Each stage, and the milliseconds into it at which `reopt` is killed.
const MOMENTS: [(Stage, &str, &[u64]); 4] = [
    (Stage::Sampling, "Sampling", &[50, 200, 400]),
    (Stage::Counting, "Counting", &[100, 250, 450, 700, 1000]),
    (Stage::Trial, "In a trial", &[150, 500, 1000, 1700, 2500]),
    (Stage::Settled, "Settled", &[200, 2000]),
];
const GRACE: Duration = Duration::from_secs(1);

struct Kill {
    /// In which it fell, which is a later one if the stage that it was meant for was over.
    stage: Stage,
    /// Against the twin, before the attach and after the kill.
    before: f64,
    after: f64,
    is_patched: bool,
}

fn race_for(pair: &mut [Runner], time: Duration) -> Result<()> {
    let began = Instant::now();
    while began.elapsed() < time {
        race::lap(pair)?;
    }
    Ok(())
}

fn kill(bench: &Bench, stage: Stage, delay: Duration) -> Result<Kill> {
    let (program, scratch) = (WORKLOAD.stock(bench.sh)?, bench.sh.create_temp_dir()?);
    let start = || Runner::start(WORKLOAD.program(bench.sh, &program, scratch.path())?);
    let mut pair = [start()?, start()?];
    let before = race::measure(&mut pair, bench.time / 3)?[0];
    let mut reopt = Optimizer::attach(&bench.reopt, pair[1].pid(), &[], scratch.path())?;
    while !reopt.has_reached(stage)? {
        race::lap(&mut pair)?;
    }
    // From another thread, so that it can fall inside a round.
    std::thread::scope(|scope| {
        let killer = scope.spawn(|| {
            std::thread::sleep(delay);
            reopt.kill()
        });
        race_for(&mut pair, delay + GRACE)?;
        killer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;
    let after = race::measure(&mut pair, bench.time / 3)?[0];
    let (stage, is_patched) = (reopt.stage(), Victim(pair[1].pid()).is_patched()?);
    eprintln!("  {stage:?} after {delay:?}: {before:.3}x before, {after:.3}x after, patched: {is_patched}");
    Ok(Kill { stage, before, after, is_patched })
}

fn worst(speeds: impl Iterator<Item = f64>) -> f64 {
    speeds.fold(f64::INFINITY, f64::min)
}

fn summarize(name: &str, kills: &[&Kill]) -> String {
    format!(
        "{name} | {} | {} | {:.2}x | {:.2}x | {:.2}x",
        kills.len(),
        kills.iter().filter(|kill| kill.is_patched).count(),
        median(kills.iter().map(|kill| kill.after)),
        worst(kills.iter().map(|kill| kill.after)),
        worst(kills.iter().map(|kill| kill.after / kill.before)),
    )
}

fn measure(bench: &Bench) -> Result<Report> {
    let moments = MOMENTS.iter().flat_map(|&(stage, _, delays)| delays.iter().map(move |&delay| (stage, delay)));
    let kills = moments.map(|(stage, delay)| kill(bench, stage, Duration::from_millis(delay)));
    let kills = kills.collect::<Result<Vec<_>>>()?;
    let mut table = Table::new("Killed while | Kills | Left patched | Median speed | Worst | Worst, corrected");
    for (stage, name, _) in MOMENTS {
        let own: Vec<&Kill> = kills.iter().filter(|kill| kill.stage == stage).collect();
        if !own.is_empty() {
            table.row(summarize(name, &own));
        }
    }
    table.row(summarize("All", &kills.iter().collect::<Vec<_>>()));
    let before = || kills.iter().map(|kill| kill.before);
    Ok(Report::new(
        table,
        format!(
            "For each kill a fresh [stock SQLite](#stock-programs) and its twin take turns on one CPU, with identical \
             answers throughout. `reopt` gets SIGKILL, and nobody runs `reopt detach`. The speed is the median ratio \
             over {:.1?}, from {GRACE:?} after the kill. Before the attach the pairs' ratios were {:.2}x to {:.2}x, \
             and the last column divides each speed by its own pair's.",
            bench.time / 3 * 2,
            worst(before()),
            before().fold(0.0, f64::max),
        ),
    ))
}
