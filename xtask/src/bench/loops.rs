//! What path traces gain over layout by edge counts alone.

use std::path::Path;

use anyhow::Result;

use super::optimizer::Optimizer;
use super::race::pinned;
use super::section::{Bench, Report, Section, Table, cells};
use super::shop::{Comparison, Shop};
use super::workloads;
use crate::packages;

pub const SECTION: Section = Section { name: "loops", title: "Path traces", prepare, measure };
/// The tables of `kernels/correlated.c`, and how the six branches behave on each.
const ORDERS: [(&str, &str); 5] = [
    ("ALTERNATING", "Go together in two ways, in an order that a predictor learns"),
    ("THREE_KINDS", "The same in three ways"),
    ("RUNS", "Go together in three ways, each for 400 iterations in a row"),
    ("RANDOM", "Go together in two ways, in an order that cannot be predicted"),
    ("INDEPENDENT", "Do not go together, so the loop gets no trace"),
];
const BLOCK_ORDERS: [&str; 2] = ["simple", "stc"];
const TURNS_PER_SECOND: u32 = 2;

fn prepare(bench: &Bench) -> Result<()> {
    packages::install(bench.sh, &["gcc", "libc6-dev"])
}

/// Starts the program, and keeps it busy until `reopt` has optimized it and left. The constant metric keeps
/// code that loses too.
fn optimized(bench: &Bench, program: &Path, flags: &[&str]) -> Result<Shop> {
    let (mut shop, scratch) = (Shop::start(pinned(true).arg(program))?, bench.sh.create_temp_dir()?);
    let mut reopt = Optimizer::attach(
        &bench.reopt,
        shop.pid(),
        &[&["--keep", "--metric-command=echo 1"], flags].concat(),
        scratch.path(),
    )?;
    while !reopt.is_settled()? {
        shop.throughput()?;
    }
    Ok(shop)
}

fn measure(bench: &Bench) -> Result<Report> {
    let turns = bench.time.as_secs() as u32 * TURNS_PER_SECOND + 1;
    let mut table = Table::new("The six branches | `simple`: original | With traces | `stc`: original | With traces");
    for (order, behaviour) in ORDERS {
        let mut speeds = Vec::new();
        for algorithm in BLOCK_ORDERS {
            let flags = ["-s", &format!("-freorder-blocks-algorithm={algorithm}"), &format!("-DORDER={order}")];
            let program = workloads::kernel(bench.sh, "correlated", &flags)?;
            let mut by_edges = optimized(bench, &program, &["--path-iterations=0"])?;
            for mut other in [Shop::start(pinned(true).arg(&program))?, optimized(bench, &program, &[])?] {
                speeds.push(Comparison::measure(&mut by_edges, &mut other, turns)?.speed_up());
            }
        }
        table.row(format!("{behaviour} | {}", cells(speeds)));
    }
    Ok(Report::new(
        table,
        "`xtask/kernels/correlated.c` is one loop with six branches, built by `gcc -O2` with each of two values of \
         `-freorder-blocks-algorithm`. Each cell is the throughput against the same program optimized with \
         `--path-iterations 0`, in turns on one CPU. With `simple`, as at `-O1` and `-Os`, the paths share blocks. \
         With `stc`, as at `-O2`, GCC has already copied those, as a trace does.",
    ))
}
