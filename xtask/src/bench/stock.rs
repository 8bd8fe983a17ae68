//! `reopt` on the distribution's binaries: the speed-up, what it costs, and each pass's share in it.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;

use super::optimizer::Optimizer;
use super::race::{self, Runner, geometric_mean, median};
use super::workloads::Workload;
use super::{Bench, plot};

/// The gain has arrived once the median of this many laps shows it.
const ARRIVAL_LAPS: usize = 7;
const COLUMNS: &str = "| workload | speed-up | reopt's estimate | to 90% of the gain | longest pause | memory added \
    | code copied | controller CPU | once settled | controller memory |";

/// In the order of `COLUMNS`.
fn one_run(bench: &Bench, workload: Workload, program: &Path) -> Result<[f64; 9]> {
    let scratch = bench.sh.create_temp_dir()?;
    let start = || Runner::start(workload.program(bench.sh, program, scratch.path())?);
    let mut pair = [start()?, start()?];
    race::lap(&mut pair)?;
    let (mut optimizer, before) = (Optimizer::attach(&bench.reopt, pair[1].pid(), &[], scratch.path())?, pair[1].busy);
    let mut warm_up = Vec::new();
    while !optimizer.is_settled()? {
        warm_up.push(((pair[1].busy - before).as_secs_f64(), race::lap(&mut pair)?[0]));
    }
    let (began, cpu) = (Instant::now(), optimizer.cpu_seconds()?);
    let speed_up = race::measure(&mut pair, bench.time)?[0];
    let settled = (optimizer.cpu_seconds()? - cpu) / began.elapsed().as_secs_f64();
    let (peak, summary) = (optimizer.peak_megabytes()?, optimizer.stop()?);
    race::lap(&mut pair)?;
    let has_arrived = |laps: &&[(f64, f64)]| median(laps.iter().map(|lap| lap.1)) >= 1.0 + 0.9 * (speed_up - 1.0);
    let arrival = warm_up.windows(ARRIVAL_LAPS).find(has_arrived).map_or(f64::NAN, |laps| laps[ARRIVAL_LAPS / 2].0);
    let field = |pointer: &str| summary.pointer(pointer).and_then(serde_json::Value::as_f64).unwrap_or(f64::NAN);
    let (pause, added, copied) =
        (field("/longest_pause_seconds"), field("/memory_added_bytes"), field("/bytes_copied"));
    Ok([
        speed_up,
        field("/speedup/estimate"),
        arrival,
        pause * 1e3,
        added / 1_048_576.0,
        copied / 1024.0,
        cpu,
        settled * 100.0,
        peak,
    ])
}

pub fn run(bench: &Bench) -> Result<()> {
    let mut results = Vec::new();
    println!("{COLUMNS}\n|{}", "---|".repeat(10));
    for &workload in &bench.workloads {
        let program = workload.stock(bench.sh)?;
        let runs = (0..bench.repeat).map(|_| one_run(bench, workload, &program)).collect::<Result<Vec<_>>>()?;
        let [speed_up, estimate, arrival, _, added, copied, cpu, settled, peak] =
            std::array::from_fn(|column| median(runs.iter().map(|run| run[column])));
        let (name, pause) = (workload.name(), runs.iter().map(|run| run[3]).fold(0.0, f64::max));
        println!(
            "| {name} | {speed_up:.2}x | {estimate:.2}x | {arrival:.1} s | {pause:.1} ms | {added:.0} MB | {copied:.0} KB \
             | {cpu:.1} s | {settled:.1}% | {peak:.0} MB |"
        );
        results.push((name, speed_up));
    }
    println!("| geometric mean | {:.3}x |{}", geometric_mean(results.iter().map(|result| result.1)), " |".repeat(8));
    bench.plot.iter().try_for_each(|path| Ok(bench.sh.write_file(path, plot::bars(&results))?))
}

/// Each cell is the speed without one pass, over the speed with all.
pub fn passes(bench: &Bench) -> Result<()> {
    let (reopt, sh) = (&bench.reopt, bench.sh);
    let help = xshell::cmd!(sh, "{reopt} attach --help").read()?;
    let listed = help.split("[possible values: ").nth(1).and_then(|rest| rest.split(']').next()).unwrap_or_default();
    let passes: Vec<&str> = listed.split(',').map(str::trim).collect();
    println!("| without | {} |\n|{}", passes.join(" | "), "---|".repeat(passes.len() + 1));
    let row = |name: &str, cells: &[f64]| {
        println!("| {name} |{}", cells.iter().map(|cell| format!(" {cell:.2} |")).collect::<String>())
    };
    let mut rows = Vec::new();
    for &workload in &bench.workloads {
        let (program, scratch) = (workload.stock(sh)?, sh.create_temp_dir()?);
        let start = |_| Runner::start(workload.program(sh, &program, scratch.path())?);
        let mut runners = (0..=passes.len()).map(start).collect::<Result<Vec<_>>>()?;
        let mut rounds = vec![0; runners.len()];
        for (index, runner) in runners.iter_mut().enumerate() {
            let without = index.checked_sub(1).map(|pass| format!("--disable-pass={}", passes[pass]));
            let flags: Vec<&str> = ["--keep", "--max-overhead=100%"].into_iter().chain(without.as_deref()).collect();
            let mut optimizer = Optimizer::attach(reopt, runner.pid(), &flags, scratch.path())?;
            while !optimizer.is_settled()? {
                rounds[index] += runner.round().map(|_| 1)?;
            }
        }
        // Answers and heaps match only after equal numbers of rounds.
        for (runner, done) in runners.iter_mut().zip(&rounds) {
            (*done..rounds.iter().copied().fold(0, usize::max)).try_for_each(|_| runner.round().map(drop))?;
        }
        rows.push(race::measure(&mut runners, bench.time)?);
        row(&workload.name(), &rows[rows.len() - 1]);
    }
    row(
        "geometric mean",
        &(0..passes.len()).map(|pass| geometric_mean(rows.iter().map(|row| row[pass]))).collect::<Vec<_>>(),
    );
    Ok(())
}
