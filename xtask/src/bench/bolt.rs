//! `reopt` beside BOLT, on the same binary and in the same run.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use super::optimizer::Optimizer;
use super::race::{self, Runner, geometric_mean, median};
use super::workloads::{self, Workload};
use super::{Bench, rebuild};
use crate::packages;

const BOLT: &str = "/usr/lib/llvm-22/bin/llvm-bolt";
const LAYOUT: &str = "-reorder-blocks=ext-tsp -reorder-functions=cdsort -split-functions -split-all-cold -split-eh";
/// BOLT is credited with the best of these, each added to `LAYOUT`, for each program.
const EXTRAS: [(&str, &str); 3] = [
    ("layout", ""),
    ("+ huge pages, PLT", "-hugify -plt=hot"),
    ("+ inlining, promotion", "-hugify -plt=hot -inline-small-functions -indirect-call-promotion=calls -peepholes=all"),
];
const TRAINING_ROUNDS: usize = 10;

/// The program as BOLT rewrites it with each of `EXTRAS`, from an instrumented run of the same work.
fn bolted(sh: &Shell, workload: Workload, program: &Path) -> Result<Vec<PathBuf>> {
    let outputs: Vec<PathBuf> = (0..EXTRAS.len()).map(|index| program.with_extension(format!("bolt{index}"))).collect();
    if outputs.iter().all(|output| output.exists()) {
        return Ok(outputs);
    }
    let scratch = sh.create_temp_dir()?;
    let (instrumented, profile) =
        (scratch.path().join("instrumented"), workloads::private_dir(scratch.path())?.join("profile"));
    cmd!(sh, "{BOLT} {program} -o {instrumented} -instrument -instrumentation-file={profile}").output()?;
    let mut runner = Runner::start(workload.program(sh, &instrumented, scratch.path())?)?;
    (0..TRAINING_ROUNDS).try_for_each(|_| runner.round().map(drop))?;
    runner.finish()?;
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

pub fn run(bench: &Bench) -> Result<()> {
    packages::install(bench.sh, &["bolt-22", "libbolt-22-dev"])?;
    let mut prepared = Vec::new();
    for &workload in &bench.workloads {
        if let Some(program) = rebuild::with_relocations(bench.sh, workload)? {
            // PostgreSQL's rebuild uses the package's `initdb`.
            if workload == Workload::Postgres {
                workload.stock(bench.sh)?;
            }
            prepared.push((workload, bolted(bench.sh, workload, &program)?, program));
        }
    }
    let names = EXTRAS.map(|(name, _)| name).join(" | ");
    println!("| program | reopt | BOLT's best | {names} |\n|{}", "---|".repeat(EXTRAS.len() + 3));
    let mut results = Vec::new();
    for (workload, bolted, program) in prepared {
        let runs =
            (0..bench.repeat).map(|_| one_run(bench, workload, &program, &bolted)).collect::<Result<Vec<_>>>()?;
        let medians: Vec<f64> = (0..=EXTRAS.len()).map(|column| median(runs.iter().map(|run| run[column]))).collect();
        let (ours, best) = (medians[0], medians[1..].iter().copied().fold(0.0, f64::max));
        let each: String = medians[1..].iter().map(|speed_up| format!(" {speed_up:.2}x |")).collect();
        println!("| {} | {ours:.2}x | {best:.2}x |{each}", workload.name());
        results.push((ours, best));
    }
    let (ours, best) =
        (geometric_mean(results.iter().map(|pair| pair.0)), geometric_mean(results.iter().map(|pair| pair.1)));
    println!(
        "| geometric mean | {ours:.3}x | {best:.3}x |{}\n\nreopt over BOLT: {:.3}",
        " |".repeat(EXTRAS.len()),
        ours / best
    );
    Ok(())
}
