//! `reopt` beside BOLT, on the same binary and in the same run.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use super::optimizer::Optimizer;
use super::race::{self, Runner, geometric_mean, median};
use super::rebuild;
use super::section::{Bench, Report, Section, Table, cells};
use super::workloads::{self, Workload};
use crate::packages;

pub const SECTION: Section =
    Section { name: "bolt", title: "Beside BOLT", prepare: |bench| build(bench).map(drop), measure };
const BOLT: &str = "/usr/lib/llvm-22/bin/llvm-bolt";
const LAYOUT: &str = "-reorder-blocks=ext-tsp -reorder-functions=cdsort -split-functions -split-all-cold -split-eh";
/// BOLT is credited with the best of these, each added to `LAYOUT`, for each program.
const EXTRAS: [(&str, &str); 3] = [
    ("BOLT's layout", ""),
    ("+ huge pages, PLT", "-hugify -plt=hot"),
    ("+ inlining, promotion", "-hugify -plt=hot -inline-small-functions -indirect-call-promotion=calls -peepholes=all"),
];
const TRAINING_ROUNDS: usize = 10;

/// The program as BOLT rewrites it with each of `EXTRAS`, from the run of an instrumented one that `train` makes.
pub fn bolted(sh: &Shell, program: &Path, train: &dyn Fn(&Path) -> Result<()>) -> Result<Vec<PathBuf>> {
    packages::install(sh, &["bolt-22", "libbolt-22-dev"])?;
    let outputs: Vec<PathBuf> = (0..EXTRAS.len()).map(|index| program.with_extension(format!("bolt{index}"))).collect();
    if outputs.iter().all(|output| output.exists()) {
        return Ok(outputs);
    }
    let scratch = sh.create_temp_dir()?;
    let (instrumented, profile) =
        (scratch.path().join("instrumented"), workloads::private_dir(scratch.path())?.join("profile"));
    cmd!(sh, "{BOLT} {program} -o {instrumented} -instrument -instrumentation-file={profile}").output()?;
    train(&instrumented)?;
    for (output, (_, extras)) in outputs.iter().zip(EXTRAS) {
        let flags = LAYOUT.split(' ').chain(extras.split_whitespace());
        cmd!(sh, "{BOLT} {program} -o {output} -data={profile} {flags...}").output()?;
    }
    Ok(outputs)
}

/// `reopt`'s speed-up, then BOLT's with each of `EXTRAS`.
fn one_run(bench: &Bench, workload: Workload, program: &Path, bolted: &[PathBuf]) -> Result<Vec<f64>> {
    let scratch = bench.sh.create_temp_dir()?;
    let builds = [program, program].into_iter().chain(bolted.iter().map(PathBuf::as_path));
    let start = |build| Runner::start(workload.program(bench.sh, build, scratch.path())?);
    let mut runners = builds.map(start).collect::<Result<Vec<_>>>()?;
    let mut optimizer = Optimizer::attach(&bench.reopt, runners[1].pid(), &["--keep"], scratch.path())?;
    while !optimizer.is_settled()? {
        race::lap(&mut runners)?;
    }
    race::measure(&mut runners, bench.time)
}

/// Each workload that can be rebuilt, with what BOLT makes of it and its plain build.
fn build(bench: &Bench) -> Result<Vec<(Workload, Vec<PathBuf>, PathBuf)>> {
    let mut prepared = Vec::new();
    for &workload in &bench.workloads {
        if let Some(program) = rebuild::with_relocations(bench.sh, workload)? {
            // PostgreSQL's rebuild uses the package's `initdb`.
            if workload == Workload::Postgres {
                workload.stock(bench.sh)?;
            }
            let train = |instrumented: &Path| {
                let scratch = bench.sh.create_temp_dir()?;
                let mut runner = Runner::start(workload.program(bench.sh, instrumented, scratch.path())?)?;
                (0..TRAINING_ROUNDS).try_for_each(|_| runner.round().map(drop))?;
                runner.finish()
            };
            prepared.push((workload, bolted(bench.sh, &program, &train)?, program));
        }
    }
    Ok(prepared)
}

fn measure(bench: &Bench) -> Result<Report> {
    let names = EXTRAS.map(|(name, _)| name).join(" | ");
    let (mut table, mut results) = (Table::new(&format!("Program | `reopt` | BOLT's best | {names}")), Vec::new());
    for (workload, bolted, program) in build(bench)? {
        let runs =
            (0..bench.repeat).map(|_| one_run(bench, workload, &program, &bolted)).collect::<Result<Vec<_>>>()?;
        let medians: Vec<f64> = (0..=EXTRAS.len()).map(|column| median(runs.iter().map(|run| run[column]))).collect();
        let (ours, best) = (medians[0], medians[1..].iter().copied().fold(0.0, f64::max));
        table.row(format!("{} | {} | {}", workload.name(), cells([ours, best]), cells(medians[1..].iter().copied())));
        results.push((ours, best));
    }
    let (ours, best) =
        (geometric_mean(results.iter().map(|pair| pair.0)), geometric_mean(results.iter().map(|pair| pair.1)));
    table.row(format!("Geometric mean | {}{}", cells([ours, best]), " |".repeat(EXTRAS.len())));
    Ok(Report::new(
        table,
        "Each program is built by GCC at `-O2` from Debian's sources, at a fixed address and with its relocations. The \
         plain build, the one that `attach --keep` has optimized and BOLT 22's take turns on one CPU, with the work of \
         the [stock programs](#stock-programs). BOLT gets an instrumented profile of the same work.",
    ))
}
