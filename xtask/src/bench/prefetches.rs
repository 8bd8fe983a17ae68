//! Libraries' loops that wait for memory, with and without the `prefetch` pass.

use anyhow::Result;

use super::optimizer::Optimizer;
use super::race::{self, Runner, median};
use super::section::{Bench, Report, Section, Table, cells};
use super::workloads::{Program, Workload, driver};
use crate::packages;

pub const SECTION: Section = Section { name: "prefetches", title: "Prefetches", prepare, measure };
/// Each with its argument for the driver.
const LOADS: [(&str, &str); 3] = [
    ("pandas: a hash join on 8 million serial numbers", "8000000"),
    ("The same on scattered keys, of which a fifth match", "40000000"),
    ("SciPy: a breadth-first search of 64 million edges", "search"),
];

fn prepare(bench: &Bench) -> Result<()> {
    packages::install(bench.sh, &["python3-pandas", "python3-scipy"])
}

/// The speed without the pass and with it, and the second over the first.
fn one_run(bench: &Bench, load: &str) -> Result<[f64; 3]> {
    let (python, scratch) = (Workload::Python.stock(bench.sh)?, bench.sh.create_temp_dir()?);
    let arguments = || vec![driver("gathers.py").to_string_lossy().into_owned(), load.to_owned()];
    let program = || Workload::Python.program(bench.sh, &python, scratch.path());
    let start = || Runner::start(Program { arguments: arguments(), ..program()? });
    let (mut runners, mut optimizers) = ([start()?, start()?, start()?], Vec::new());
    for (index, flags) in [(1, &["--disable-pass=prefetch"][..]), (2, &[])] {
        let mut reopt = Optimizer::attach(&bench.reopt, runners[index].pid(), flags, scratch.path())?;
        let mut rounds = 0;
        while !reopt.is_settled()? {
            rounds += runners[index].round().map(|_| 1)?;
        }
        // Answers match only after equal numbers of rounds.
        for other in (0..runners.len()).filter(|&other| other != index) {
            (0..rounds).try_for_each(|_| runners[other].round().map(drop))?;
        }
        optimizers.push(reopt);
    }
    let speeds = race::measure(&mut runners, bench.time)?;
    optimizers.into_iter().try_for_each(|reopt| reopt.stop().map(drop))?;
    Ok([speeds[0], speeds[1], speeds[1] / speeds[0]])
}

fn measure(bench: &Bench) -> Result<Report> {
    let mut table = Table::new("Program | Without `prefetch` | With it | From prefetches");
    for (name, load) in LOADS {
        let runs = (0..bench.repeat).map(|_| one_run(bench, load)).collect::<Result<Vec<_>>>()?;
        table.row(format!("{name} | {}", cells([0, 1, 2].map(|column| median(runs.iter().map(|run| run[column]))))));
    }
    Ok(Report::new(
        table,
        "Debian's libraries work on random data from `xtask/workloads/gathers.py`, and no round repeats. Both processes \
         take turns on one CPU with an untouched one, and are measured after their first verdicts. Both can get huge \
         pages for their data.",
    ))
}
