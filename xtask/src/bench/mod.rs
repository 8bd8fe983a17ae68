//! `cargo xtask bench`: paired runs that require identical answers. Each fills one section of the results page.

mod agent;
mod bolt;
mod builds;
mod heaps;
mod kills;
mod links;
mod loops;
mod machine;
mod memory;
mod mix;
mod mixes;
mod optimizer;
mod page;
mod passes;
mod peak;
mod pgbench;
mod pgo;
mod phases;
mod plot;
mod postgres;
mod prefetches;
pub mod race;
mod rebuild;
mod rebuilds;
mod restarts;
mod section;
mod servers;
mod shop;
mod stock;
mod stops;
mod triggers;
mod warm_starts;
mod worker;
pub mod workloads;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser};
use xshell::Shell;

use self::page::Page;
use self::section::{Bench, Section};
use self::workloads::Workload;
use crate::host;

/// In the order of the page.
const SECTIONS: [Section; 21] = [
    stock::SECTION,
    mixes::SECTION,
    rebuilds::SECTION,
    peak::SECTION,
    pgbench::SECTION,
    restarts::SECTION,
    builds::SECTION,
    heaps::SECTION,
    prefetches::SECTION,
    links::SECTION,
    stops::SECTION,
    kills::SECTION,
    warm_starts::SECTION,
    agent::SECTION,
    phases::SECTION,
    memory::SECTION,
    passes::SECTION,
    loops::SECTION,
    triggers::SECTION,
    bolt::SECTION,
    pgo::SECTION,
];
/// The one section that another command measures. Its text is entered by hand, and kept as any other's is.
const TORTURE: (&str, &str) = ("Torture", "cargo xtask torture");
const DEFAULT_SECONDS: u64 = 5;

/// Measure sections of docs/results.md and keep the others, as root on a quiet Debian 12 machine
#[derive(clap::Args)]
pub struct Args {
    #[arg(
        value_parser = PossibleValuesParser::new(SECTIONS.map(|section| PossibleValue::new(section.name).help(section.title))),
        default_values = ["stock", "mixes", "peak", "pgbench", "restarts", "builds", "links", "stops", "kills"],
    )]
    sections: Vec<String>,
    /// Only install and build what the sections need, which takes no quiet machine
    #[arg(long)]
    prepare: bool,
    /// Of the sections stock, mixes, rebuilds, passes and bolt [default: all]
    #[arg(long, value_delimiter = ',')]
    workloads: Vec<Workload>,
    /// How long each copy is measured
    #[arg(long, default_value_t = DEFAULT_SECONDS, value_parser = clap::value_parser!(u64).range(1..))]
    seconds: u64,
    /// Fresh processes for each figure of stock, mixes, rebuilds, peak, heaps, prefetches, bolt and pgo; the median counts
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    repeat: u32,
    /// The page to write, from the top of the checkout
    #[arg(long, value_name = "FILE", default_value = "docs/results.md")]
    page: PathBuf,
    /// Measure this binary instead of building one
    #[arg(long, value_name = "FILE")]
    reopt: Option<PathBuf>,
}

impl Args {
    /// The command that measures `section` again in the same way.
    fn command(&self, section: &Section) -> String {
        let workloads: Vec<String> = self.workloads.iter().map(|workload| workload.name()).collect();
        let flags = [
            (!workloads.is_empty()).then(|| format!(" --workloads {}", workloads.join(","))),
            (self.seconds != DEFAULT_SECONDS).then(|| format!(" --seconds {}", self.seconds)),
            (self.repeat != 1).then(|| format!(" --repeat {}", self.repeat)),
        ];
        section.command() + &flags.into_iter().flatten().collect::<String>()
    }
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    ensure!(host::sudo(sh)?.is_none(), "the benchmarks start servers as another user: run them as root");
    let bench = &Bench {
        sh,
        reopt: args.reopt.as_ref().map_or_else(|| host::build_reopt(sh), |path| Ok(std::path::absolute(path)?))?,
        workloads: if args.workloads.is_empty() { Workload::value_variants() } else { &args.workloads }.to_vec(),
        time: Duration::from_secs(args.seconds),
        repeat: args.repeat,
        page: host::root().join(&args.page),
    };
    let chosen = || SECTIONS.iter().filter(|section| args.sections.iter().any(|name| name == section.name));
    chosen().try_for_each(|section| (section.prepare)(bench))?;
    if args.prepare {
        return Ok(());
    }
    let (mut page, machine) = (Page::default(), machine::describe()?);
    SECTIONS.iter().for_each(|section| page.declare(section.title, &section.command()));
    page.declare(TORTURE.0, TORTURE.1);
    if bench.page.exists() {
        page.keep(&sh.read_file(&bench.page)?);
    }

    // A quiet machine is dear, so one failure costs no other section.
    let mut failures = Vec::new();
    for section in chosen() {
        let began = Instant::now();
        let measured = (section.measure)(bench);
        match crate::job::ensure_no_bugs().and(measured) {
            Ok(report) => {
                let text = report.text(&args.command(section), &machine);
                println!("## {}\n\n{text}\n", section.title);
                page.set(section.title, text);
                sh.write_file(&bench.page, page.render())?;
                failures.extend(report.missed_goal.map(|goal| format!("{}: {goal}", section.name)));
            }
            Err(error) => failures.push(format!("{} keeps its old text: {error:#}", section.name)),
        }
        eprintln!("xtask: {} took {:.0} s", section.name, began.elapsed().as_secs_f64());
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
