//! `cargo xtask bench`: paired runs that require identical answers. Each suite prints a Markdown table.

mod bolt;
mod families;
mod optimizer;
mod pgo;
mod plot;
mod race;
mod rebuild;
mod servers;
mod stock;
mod workloads;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use xshell::Shell;

use self::workloads::Workload;
use crate::host;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Suite {
    /// reopt on Debian's binaries
    Stock,
    /// reopt beside BOLT, on rebuilds with relocations
    Bolt,
    /// pgbench and sysbench
    Servers,
    /// A whole PostgreSQL server, warm starts, and the agent's cost
    Families,
    /// The speed without each pass
    Passes,
    /// clang and BOLT on SQLite, with reopt's profiles and with their own
    Pgo,
}

/// Measure speed-ups, as root on a quiet Debian 12 machine
#[derive(clap::Args)]
pub struct Args {
    /// [default: all]
    suites: Vec<Suite>,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    workloads: Vec<Workload>,
    /// Of the families suite [default: all]
    #[arg(long, value_delimiter = ',')]
    parts: Vec<families::Part>,
    /// How long each copy is measured
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..))]
    seconds: u64,
    /// Fresh processes per figure; the median counts
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    repeat: u32,
    /// Draw the stock suite's speed-ups in this SVG file
    #[arg(long)]
    plot: Option<PathBuf>,
    /// Measure this binary instead of building one
    #[arg(long)]
    reopt: Option<PathBuf>,
}

struct Bench<'a> {
    sh: &'a Shell,
    reopt: PathBuf,
    workloads: Vec<Workload>,
    time: Duration,
    repeat: u32,
    plot: Option<PathBuf>,
}

fn or_all<T: ValueEnum>(chosen: &[T]) -> Vec<T> {
    if chosen.is_empty() { T::value_variants() } else { chosen }.to_vec()
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    ensure!(host::sudo(sh)?.is_none(), "the benchmarks start servers as another user: run them as root");
    let reopt = args.reopt.clone().map_or_else(|| host::build_reopt(sh), Ok)?;
    let (workloads, time) = (or_all(&args.workloads), Duration::from_secs(args.seconds));
    let bench = &Bench { sh, reopt, workloads, time, repeat: args.repeat, plot: args.plot.clone() };
    for suite in or_all(&args.suites) {
        match suite {
            Suite::Stock => stock::run(bench),
            Suite::Bolt => bolt::run(bench),
            Suite::Servers => servers::run(bench),
            Suite::Families => families::run(bench, &or_all(&args.parts)),
            Suite::Passes => stock::passes(bench),
            Suite::Pgo => pgo::run(bench),
        }?;
        println!();
    }
    Ok(())
}
