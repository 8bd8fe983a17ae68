//! What profiling costs a process, beside the limit that it was given.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::optimizer::{Optimizer, Stage};
use super::race::{Runner, median};
use super::section::{Bench, Report, Section, Table};
use super::workloads::Workload;

pub const SECTION: Section = Section { name: "overhead", title: "Overhead", prepare, measure };
/// Each of their rounds has the same answer.
const WORKLOADS: [Workload; 2] = [Workload::Sqlite, Workload::Postgres];
/// The time over which `--max-overhead` holds.
const WINDOW: Duration = Duration::from_secs(5);
const TARGET_TURN: Duration = Duration::from_millis(300);
const TWIN_TURN: Duration = Duration::from_millis(100);

/// One of the target's, with the twin's that follows it.
struct Turn {
    began: Instant,
    lost_seconds: f64,
}

fn prepare(bench: &Bench) -> Result<()> {
    WORKLOADS.iter().try_for_each(|workload| workload.stock(bench.sh).map(drop))
}

/// Rounds a second, each of which must answer `expected`.
fn rate(runner: &mut Runner, time: Duration, expected: &[String]) -> Result<f64> {
    let (before, mut rounds) = (runner.busy, 0.0);
    while runner.busy - before < time {
        ensure!(runner.round()?.1 == expected, "the answer has changed");
        rounds += 1.0;
    }
    Ok(rounds / (runner.busy - before).as_secs_f64())
}

/// The largest share of a `WINDOW` that was lost.
fn worst_loss(turns: &[Turn]) -> f64 {
    let lost_from = |first: &Turn| {
        let within = turns.iter().filter(|turn| (first.began..first.began + WINDOW).contains(&turn.began));
        within.map(|turn| turn.lost_seconds).sum::<f64>()
    };
    turns.iter().map(lost_from).fold(0.0, f64::max) / WINDOW.as_secs_f64()
}

/// The seconds until the code is installed, and the worst loss meanwhile. With no `limit` nothing is attached.
fn one_run(bench: &Bench, workload: Workload, limit: Option<&str>) -> Result<(f64, f64)> {
    let (program, scratch) = (workload.stock(bench.sh)?, bench.sh.create_temp_dir()?);
    let start = || Runner::start(workload.program(bench.sh, &program, scratch.path())?);
    let (mut twin, mut target) = (start()?, start()?);
    let expected = twin.round()?.1;
    let mut twin_before = rate(&mut twin, TWIN_TURN, &expected)?;
    let mut speed = |target: &mut Runner| -> Result<f64> {
        let (ours, twin_after) = (rate(target, TARGET_TURN, &expected)?, rate(&mut twin, TWIN_TURN, &expected)?);
        Ok(ours * 2.0 / (std::mem::replace(&mut twin_before, twin_after) + twin_after))
    };
    let usual = median((0..7).map(|_| speed(&mut target)).collect::<Result<Vec<_>>>()?);

    let attach = |limit| Optimizer::attach(&bench.reopt, target.pid(), &["--max-overhead", limit], scratch.path());
    let (attached, mut reopt, mut turns) = (Instant::now(), limit.map(attach).transpose()?, Vec::new());
    loop {
        let began = Instant::now();
        let lost_share = 1.0 - speed(&mut target)? / usual;
        // The last turn would gain from the optimized code.
        if reopt.as_mut().map_or(Ok(attached.elapsed() > WINDOW * 2), |reopt| reopt.has_reached(Stage::Trial))? {
            break;
        }
        turns.push(Turn { began, lost_seconds: lost_share * began.elapsed().as_secs_f64() });
    }
    let seconds = attached.elapsed().as_secs_f64();
    reopt.map(Optimizer::stop).transpose()?;
    Ok((seconds, worst_loss(&turns)))
}

fn measure(bench: &Bench) -> Result<Report> {
    let mut table = Table::new("Program | `--max-overhead` | Optimized after | Loss in the worst five seconds");
    for (workload, limit) in WORKLOADS.into_iter().flat_map(|one| [Some("10%"), Some("3%"), None].map(|at| (one, at))) {
        let runs = (0..bench.repeat).map(|_| one_run(bench, workload, limit)).collect::<Result<Vec<_>>>()?;
        let (seconds, loss) = (median(runs.iter().map(|run| run.0)), median(runs.iter().map(|run| run.1)));
        let setting = limit.map_or("Nothing attached |".to_owned(), |limit| format!("{limit} | {seconds:.1} s"));
        table.row(format!("{} | {setting} | {:.1}%", workload.name(), loss * 100.0));
    }
    Ok(Report::new(
        table,
        format!(
            "From the attach until the optimized code is installed, a [stock program](#stock-programs) works in turns \
             of {TARGET_TURN:?}, and its twin in turns of {TWIN_TURN:?} between them, on one CPU. The loss is against \
             the twin's speed before and after each turn, and the pair's ratio before the attach. The rows with \
             nothing attached show the noise."
        ),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worst_loss_is_that_of_one_window() {
        let start = Instant::now();
        let turn = |(second, lost_seconds)| Turn { began: start + Duration::from_secs(second), lost_seconds };
        assert_eq!(worst_loss(&[(0, 0.5), (6, 0.25), (8, 0.75), (10, 0.25), (11, 0.125)].map(turn)), 0.25);
    }
}
