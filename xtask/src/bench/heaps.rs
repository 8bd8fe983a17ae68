//! A program whose time goes to a large heap, with and without the `huge-data` pass.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::optimizer::Optimizer;
use super::race::{self, Runner, median};
use super::section::{Bench, Report, Section, Table, cells};
use super::workloads::{Program, Workload, driver};

pub const SECTION: Section = Section { name: "heaps", title: "A large heap", prepare, measure };
/// Each with its value of `PYTHONMALLOC`.
const ALLOCATORS: [(&str, &str); 2] = [("Python's own", "pymalloc"), ("glibc's", "malloc")];
/// The heap has settled once no huge page has come for this long.
const CALM: Duration = Duration::from_secs(8);

fn prepare(bench: &Bench) -> Result<()> {
    Workload::Python.stock(bench.sh).map(drop)
}

fn megabytes(bench: &Bench, runner: &Runner, field: &str) -> Result<f64> {
    let text = bench.sh.read_file(format!("/proc/{}/smaps_rollup", runner.pid()))?;
    let kilobytes = text.split_whitespace().skip_while(|word| *word != field).nth(1);
    Ok(kilobytes.with_context(|| format!("the kernel gives no {field}"))?.parse::<f64>()? / 1024.0)
}

/// For each optimized copy: its speed, its memory, what it has more than the untouched one, and the part on huge pages.
fn one_run(bench: &Bench, allocator: &str) -> Result<Vec<[f64; 4]>> {
    let (python, scratch) = (Workload::Python.stock(bench.sh)?, bench.sh.create_temp_dir()?);
    let words = [python.clone(), driver("accounts.py")].map(|path| path.to_string_lossy().into_owned());
    let arguments = || [format!("PYTHONMALLOC={allocator}")].into_iter().chain(words.clone()).collect();
    let program = || Workload::Python.program(bench.sh, &python, scratch.path());
    let start = || Runner::start(Program { path: "/usr/bin/env".into(), arguments: arguments(), ..program()? });
    let (mut runners, mut optimizers) = ([start()?, start()?, start()?], Vec::new());
    for (index, flags) in [(1, &["--disable-pass=huge-data"][..]), (2, &[])] {
        let mut reopt = Optimizer::attach(&bench.reopt, runners[index].pid(), flags, scratch.path())?;
        while !reopt.is_settled()? {
            race::lap(&mut runners)?;
        }
        optimizers.push(reopt);
    }
    let (mut huge, mut since) = (0.0, Instant::now());
    while since.elapsed() < CALM {
        race::lap(&mut runners)?;
        let now = megabytes(bench, &runners[2], "AnonHugePages:")?;
        if now > huge {
            (huge, since) = (now, Instant::now());
        }
    }
    let speeds = race::measure(&mut runners, bench.time)?;
    let figures = |(runner, speed): (&Runner, f64)| {
        let [plain, own] = [&runners[0], runner].map(|it| megabytes(bench, it, "Anonymous:"));
        let own = own?;
        Ok([speed, own, own - plain?, megabytes(bench, runner, "AnonHugePages:")?])
    };
    let figures = runners[1..].iter().zip(speeds).map(figures).collect();
    optimizers.into_iter().try_for_each(|reopt| reopt.stop().map(drop))?;
    figures
}

fn measure(bench: &Bench) -> Result<Report> {
    let mut table =
        Table::new("Allocator | `reopt attach` | Speed | Anonymous memory | More than untouched | On huge pages");
    for (owner, allocator) in ALLOCATORS {
        let runs = (0..bench.repeat).map(|_| one_run(bench, allocator)).collect::<Result<Vec<_>>>()?;
        for (row, name) in ["Without `huge-data`", "With it"].into_iter().enumerate() {
            let [speed, own, more, huge] = [0, 1, 2, 3].map(|column| median(runs.iter().map(|run| run[row][column])));
            table.row(format!("{owner} | {name} | {} | {own:.0} MB | {more:.0} MB | {huge:.0} MB", cells([speed])));
        }
    }
    Ok(Report::new(
        table,
        "Python looks up and updates random records, and no round repeats. Both processes take turns on one CPU with an \
         untouched one, and are measured after their first verdicts, once no more huge pages come. The memory includes \
         `reopt`'s code and counters. Python's own allocator [leaves holes](optimizations.md#huge-pages-for-data).",
    ))
}
