//! `reopt` on loads that never repeat: adapting, beside one broad profile and a profile of another load.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;

use super::mix::{self, ROUNDS_PER_FASHION, SOURCES};
use super::optimizer::{self, Optimizer};
use super::race::{self, Runner, geometric_mean, median, pinned};
use super::section::{Bench, Report, Section, Table, cells};
use super::workloads::{Program, Workload};
use crate::job::Job;

pub const SECTION: Section = Section { name: "mixes", title: "Loads that never repeat", prepare, measure };
/// In units of `--seconds`.
const WARM_UP_TIMES: u32 = 9;
const SETTLED_TIMES: u32 = 3;
const RECORDING_TIMES: u32 = 2;

struct Run {
    /// Settled and net, then settled with the broad profile, and net with the other load's.
    speeds: [f64; 4],
    settled_cpu_share: f64,
    peak_megabytes: f64,
}

fn chosen<'a>(bench: &'a Bench) -> impl Iterator<Item = Workload> + 'a {
    mix::WORKLOADS.into_iter().filter(|workload| bench.workloads.contains(workload))
}

/// With no `rounds_per_fashion`, it repeats its stock round.
fn program(bench: &Bench, workload: Workload, scratch: &Path, rounds_per_fashion: Option<u64>) -> Result<Program> {
    let stock = workload.program(bench.sh, &workload.stock(bench.sh)?, scratch)?;
    match rounds_per_fashion {
        Some(rounds) => mix::apply(bench.sh, workload, stock, rounds),
        None => Ok(stock),
    }
}

fn prepare(bench: &Bench) -> Result<()> {
    let scratch = bench.sh.create_temp_dir()?;
    chosen(bench).try_for_each(|workload| program(bench, workload, scratch.path(), Some(1)).map(drop))
}

/// Returns the profile's path.
fn record(bench: &Bench, program: Program, scratch: &Path) -> Result<String> {
    let (mut runner, mut command) = (Runner::start(program)?, pinned(false));
    let (pid, began) = (runner.pid().to_string(), Instant::now());
    let path = scratch.join(format!("{pid}.profile")).display().to_string();
    command.arg(&bench.reopt).args(["record", "--max-overhead", "100%", "-F", "0", "-p", &pid, "-o", &path]);
    let mut job = Job::start(&mut command, &scratch.join("record.log"), Signal::SIGKILL)?;
    while began.elapsed() < bench.time * RECORDING_TIMES {
        runner.round()?;
    }
    job.signal(Signal::SIGINT).and_then(|()| job.wait_for_success()).map(|()| path)
}

fn one_run(bench: &Bench, workload: Workload) -> Result<Run> {
    let folder = bench.sh.create_temp_dir()?;
    let scratch = folder.path();
    let attach = |flags: &[&str]| -> Result<([Runner; 2], Optimizer)> {
        let start = || Runner::start(program(bench, workload, scratch, Some(ROUNDS_PER_FASHION))?);
        let mut pair = [start()?, start()?];
        race::lap(&mut pair)?;
        pair.iter_mut().for_each(|runner| runner.busy = Duration::ZERO);
        Optimizer::attach(&bench.reopt, pair[1].pid(), flags, scratch).map(|reopt| (pair, reopt))
    };
    // Each copy runs for half of the time.
    let speed = |pair: &mut [Runner; 2], times: u32| race::measure(pair, bench.time * times / 2).map(|it| it[0]);
    let net = |pair: [Runner; 2]| pair[0].busy.div_duration_f64(pair[1].busy);

    let (mut pair, reopt) = attach(&[])?;
    speed(&mut pair, WARM_UP_TIMES)?;
    let settled_from = pair[0].rounds;
    let (began, cpu) = (Instant::now(), optimizer::cpu_seconds(reopt.pid())?);
    let settled = speed(&mut pair, SETTLED_TIMES)?;
    let settled_cpu_share = (optimizer::cpu_seconds(reopt.pid())? - cpu) / began.elapsed().as_secs_f64();
    let peak_megabytes = optimizer::peak_megabytes(reopt.pid())?;
    let adapting = reopt.stop().map(|_| net(pair))?;

    let broad = record(bench, program(bench, workload, scratch, Some(1))?, scratch)?;
    let (mut pair, mut reopt) = attach(&["--profile", &broad, "--keep"])?;
    while !reopt.is_settled()? {
        race::lap(&mut pair)?;
    }
    pair.iter_mut().for_each(|runner| runner.rounds = settled_from);
    let frozen = speed(&mut pair, SETTLED_TIMES)?;
    drop((reopt, pair));

    let other = record(bench, program(bench, workload, scratch, None)?, scratch)?;
    let (mut pair, reopt) = attach(&["--profile", &other])?;
    speed(&mut pair, SETTLED_TIMES)?;
    let stale = reopt.stop().map(|_| net(pair))?;
    Ok(Run { speeds: [settled, adapting, frozen, stale], settled_cpu_share, peak_megabytes })
}

fn measure(bench: &Bench) -> Result<Report> {
    let [warm_up, settled, recording] =
        [WARM_UP_TIMES, SETTLED_TIMES, RECORDING_TIMES].map(|times| (bench.time * times).as_secs());
    let mut table = Table::new(&format!(
        "Program | Settled | Net, first {} s | One broad profile | Another load's profile \
         | `reopt`'s CPU meanwhile | Its peak memory",
        warm_up + settled
    ));
    let mut rows: Vec<[f64; 4]> = Vec::new();
    for workload in chosen(bench) {
        let runs = (0..bench.repeat).map(|_| one_run(bench, workload)).collect::<Result<Vec<_>>>()?;
        let speeds = std::array::from_fn(|column| median(runs.iter().map(|run| run.speeds[column])));
        let cpu = median(runs.iter().map(|run| run.settled_cpu_share * 100.0));
        let peak = median(runs.iter().map(|run| run.peak_megabytes));
        table.row(format!("{} | {} | {cpu:.1}% | {peak:.0} MB", workload.name(), cells(speeds)));
        rows.push(speeds);
    }
    let means = (0..4).map(|column| geometric_mean(rows.iter().map(|row| row[column])));
    table.row(format!("Geometric mean | {} | |", cells(means)));
    Ok(Report::new(
        table,
        format!(
            "The [stock programs](#stock-programs), measured in the same way. The databases draw from 30 kinds of \
             statement, whose popularity changes every {ROUNDS_PER_FASHION} rounds, and LLVM goes through {SOURCES} \
             files. *Settled* and the CPU time cover the last {settled} s, in which `reopt` may still be adapting. The \
             *broad profile* is {recording} s of `record` with the popularity changing in each round, and is measured \
             on the same rounds after `--profile --keep`. *Another load's profile* is of the stock round, and its figure is net over the \
             first {settled} s of `--profile`."
        ),
    ))
}
