//! Each optimization pass's share in the speed-up.

use anyhow::{Context, Result};
use xshell::cmd;

use super::optimizer::Optimizer;
use super::race::{self, Runner, geometric_mean};
use super::section::{Bench, Report, Section, Table, cells};
use super::stock::prepare;
use super::workloads::Workload;

pub const SECTION: Section = Section { name: "passes", title: "Each pass", prepare, measure };

/// The speed without each of `passes`, over the speed with all.
fn speeds_without(bench: &Bench, workload: Workload, passes: &[&str]) -> Result<Vec<f64>> {
    let (program, scratch) = (workload.stock(bench.sh)?, bench.sh.create_temp_dir()?);
    let start = |_| Runner::start(workload.program(bench.sh, &program, scratch.path())?);
    let mut runners = (0..=passes.len()).map(start).collect::<Result<Vec<_>>>()?;
    let mut rounds = vec![0; runners.len()];
    for (index, runner) in runners.iter_mut().enumerate() {
        let without = index.checked_sub(1).map(|pass| format!("--disable-pass={}", passes[pass]));
        let flags: Vec<&str> = ["--keep", "--metric-command=echo 1", "--max-overhead=100%"]
            .into_iter()
            .chain(without.as_deref())
            .collect();
        let mut optimizer = Optimizer::attach(&bench.reopt, runner.pid(), &flags, scratch.path())?;
        while !optimizer.is_settled()? {
            rounds[index] += runner.round().map(|_| 1)?;
        }
    }
    // Answers and heaps match only after equal numbers of rounds.
    for (runner, done) in runners.iter_mut().zip(&rounds) {
        (*done..rounds.iter().copied().fold(0, usize::max)).try_for_each(|_| runner.round().map(drop))?;
    }
    race::measure(&mut runners, bench.time)
}

fn measure(bench: &Bench) -> Result<Report> {
    let reopt = &bench.reopt;
    let help = cmd!(bench.sh, "{reopt} attach --help").read()?;
    let listed = help.split("[possible values: ").nth(1).and_then(|rest| rest.split(']').next());
    let passes: Vec<&str> = listed.context("reopt's help lists no passes")?.split(',').map(str::trim).collect();
    let columns = bench.workloads.iter().map(|&workload| speeds_without(bench, workload, &passes));
    let columns = columns.collect::<Result<Vec<_>>>()?;
    let names: Vec<String> = bench.workloads.iter().map(|workload| workload.name()).collect();
    let mut table = Table::new(&format!("Without | {} | Geometric mean", names.join(" | ")));
    for (index, pass) in passes.iter().enumerate() {
        let speeds = || columns.iter().map(|column| column[index]);
        table.row(format!("`{pass}` | {}", cells(speeds().chain([geometric_mean(speeds())]))));
    }
    Ok(Report::new(
        table,
        "Each cell is the speed without one [pass](optimizations.md), over the speed with all. Each has a process of \
         its own, optimized with `--keep --max-overhead 100%`, and all of a program's take turns on one CPU. Like \
         processes differ by a few percent, so a cell that close to 1 shows nothing.",
    ))
}
