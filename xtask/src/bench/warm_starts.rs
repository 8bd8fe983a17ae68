//! Optimizing from a saved profile: a server's process, and a compiler under `reopt run`.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::optimizer::Optimizer;
use super::race::{self, Runner, paired};
use super::section::{Bench, Report, Section, Table};
use super::workloads::{self, Workload};
use crate::packages;

pub const SECTION: Section = Section { name: "warm-starts", title: "Warm starts", prepare, measure };
/// Values of `SIZE` in `warm_start.cpp`.
const SHORT_COMPILE: u32 = 1;
const LONG_COMPILE: u32 = 7;

fn prepare(bench: &Bench) -> Result<()> {
    Workload::Postgres.stock(bench.sh)?;
    packages::install(bench.sh, &["clang-22", "g++"])
}

fn measure(bench: &Bench) -> Result<Report> {
    let (scratch, mut table) = (bench.sh.create_temp_dir()?, Table::new("From a profile | Speed-up"));
    postgres(bench, scratch.path(), &mut table)?;
    clang(bench, scratch.path(), &mut table)?;
    Ok(Report::new(
        table,
        "PostgreSQL is the [stock program](#stock-programs), and its time is until `attach --profile --keep` exits. \
         The compiles alternate with plain ones, start-up included, and must give equal object files. Their profile \
         is a `record` of another compile. A short compile gains little: its code takes seconds to build, and one \
         recording misses much of a program that changes phase every second.",
    ))
}

/// `--keep` exits once the code is in, so what the process has at that time is what is measured afterwards.
fn postgres(bench: &Bench, scratch: &Path, table: &mut Table) -> Result<()> {
    let (sh, saved) = (bench.sh, scratch.join("single.profile").display().to_string());
    let start = |_| Runner::start(Workload::Postgres.program(sh, &Workload::Postgres.stock(sh)?, scratch)?);
    let (mut runners, mut took) = ((0..3).map(start).collect::<Result<Vec<_>>>()?, Duration::ZERO);
    for (index, flag) in [(1, "--save"), (2, "--profile")] {
        let (began, mut rounds) = (Instant::now(), 0);
        let mut optimizer = Optimizer::attach(&bench.reopt, runners[index].pid(), &["--keep", flag, &saved], scratch)?;
        while !optimizer.is_settled()? {
            runners[index].round()?;
            rounds += 1;
        }
        took = began.elapsed();
        // Rounds change the table, so all must have had as many.
        for other in (0..3).filter(|&other| other != index) {
            (0..rounds).try_for_each(|_| runners[other].round().map(drop))?;
        }
    }
    let speeds = race::measure(&mut runners, bench.time / 2)?;
    let (cold, warm, seconds) = (speeds[0], speeds[1], took.as_secs_f64());
    table.row(format!("One PostgreSQL process | {warm:.2}x after {seconds:.2} s, against {cold:.2}x from cold"));
    Ok(())
}

fn clang(bench: &Bench, scratch: &Path, table: &mut Table) -> Result<()> {
    let (source, saved) = (workloads::driver("warm_start.cpp"), scratch.join("clang.profile").display().to_string());
    let reopt = bench.reopt.display().to_string();
    let compile = |before: &[&str], seed: u32, size: u32| -> Result<(f64, Vec<u8>)> {
        let (object, words) =
            (scratch.join("compiled.o"), [before, &["clang++-22", "-std=c++17", "-O2", "-w", "-c"]].concat());
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).args([format!("-DSEED={seed}"), format!("-DSIZE={size}")]).arg(&source);
        let began = Instant::now();
        crate::job::run_clean(command.arg("-o").arg(&object))?;
        Ok((began.elapsed().as_secs_f64(), fs::read(object)?))
    };
    compile(&[&reopt, "record", "--max-overhead", "100%", "-F", "0", "-o", &saved, "--"], 2, LONG_COMPILE)?;
    let warm = [&reopt, "run", "--profile", &saved, "--"];
    for (size, pairs) in [(SHORT_COMPILE, 7), (LONG_COMPILE, 3)] {
        let (plain, expected) = compile(&[], 1, size)?;
        let speed = |is_ours: bool| {
            let (seconds, object) = compile(if is_ours { &warm } else { &[] }, 1, size)?;
            ensure!(object == expected, "the compiler's output differs");
            Ok(seconds.recip())
        };
        table.row(format!("`reopt run`, a clang compile of {plain:.0} s | {:.2}x", paired(pairs, speed)?));
    }
    Ok(())
}
