//! `reopt` on a plain build, beside the best rebuild of the same source, on loads that never repeat.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::mix::{self, ROUNDS_PER_FASHION};
use super::optimizer::Optimizer;
use super::race::{self, Runner, median};
use super::section::{Bench, Report, Section, Table};
use super::workloads::Workload;
use super::{bolt, rebuild};

pub const SECTION: Section =
    Section { name: "rebuilds", title: "Beside the best rebuild", prepare: |bench| builds(bench).map(drop), measure };
/// No measured round or fashion has such a number.
const FIRST_TRAINING_ROUND: u64 = 1 << 40;
const TRAINING_ROUNDS: usize = 150;
/// In units of `--seconds`, for each copy.
const WARM_UP_TIMES: u32 = 4;

struct Builds {
    workload: Workload,
    plain: PathBuf,
    /// With PGO and LTO, and then what BOLT makes of that in each way.
    rebuilt: Vec<PathBuf>,
}

fn start(bench: &Bench, workload: Workload, build: &Path, scratch: &Path, rounds_per_fashion: u64) -> Result<Runner> {
    Runner::start(mix::apply(bench.sh, workload, workload.program(bench.sh, build, scratch)?, rounds_per_fashion)?)
}

fn builds(bench: &Bench) -> Result<Vec<Builds>> {
    let build = |workload: Workload| {
        // PostgreSQL's rebuild uses the package's `initdb`.
        workload.stock(bench.sh)?;
        let train = |instrumented: &Path| {
            let scratch = bench.sh.create_temp_dir()?;
            let mut runner = start(bench, workload, instrumented, scratch.path(), 1)?;
            runner.rounds = FIRST_TRAINING_ROUND;
            (0..TRAINING_ROUNDS).try_for_each(|_| runner.round().map(drop))?;
            runner.finish()
        };
        let plain = rebuild::with_relocations(bench.sh, workload)?.context("it cannot be built from source")?;
        let guided = rebuild::guided(bench.sh, workload, &train)?;
        let bolted = bolt::bolted(bench.sh, &guided, &train)?;
        Ok(Builds { workload, plain, rebuilt: [guided].into_iter().chain(bolted).collect() })
    };
    [Workload::Postgres, Workload::Sqlite].into_iter().filter(|it| bench.workloads.contains(it)).map(build).collect()
}

fn fastest<'a>(bench: &Bench, Builds { workload, rebuilt, .. }: &'a Builds) -> Result<&'a Path> {
    let scratch = bench.sh.create_temp_dir()?;
    let runners = rebuilt.iter().map(|build| start(bench, *workload, build, scratch.path(), 1));
    let speeds = race::measure(&mut runners.collect::<Result<Vec<_>>>()?, bench.time / 2)?;
    let best = [1.0].into_iter().chain(speeds).zip(rebuilt).max_by(|a, b| a.0.total_cmp(&b.0));
    Ok(best.context("there is no rebuild")?.1)
}

/// The speed-ups of `reopt` and of the rebuild, and the first over the second.
fn one_run(bench: &Bench, builds: &Builds, best: &Path) -> Result<[f64; 3]> {
    let scratch = bench.sh.create_temp_dir()?;
    let start = |build| start(bench, builds.workload, build, scratch.path(), ROUNDS_PER_FASHION);
    let mut runners = [start(&builds.plain)?, start(&builds.plain)?, start(best)?];
    let reopt = Optimizer::attach(&bench.reopt, runners[1].pid(), &[], scratch.path())?;
    race::measure(&mut runners, bench.time * WARM_UP_TIMES)?;
    let speeds = race::measure(&mut runners, bench.time)?;
    reopt.stop().map(|_| [speeds[0], speeds[1], speeds[0] / speeds[1]])
}

fn measure(bench: &Bench) -> Result<Report> {
    let mut table = Table::new("Program | `reopt attach` | PGO, LTO and BOLT | `reopt` against that");
    for builds in builds(bench)? {
        let best = fastest(bench, &builds)?;
        let runs = (0..bench.repeat).map(|_| one_run(bench, &builds, best)).collect::<Result<Vec<_>>>()?;
        let cells = [0, 1, 2].map(|column| {
            let all = || runs.iter().map(|run| run[column]);
            format!("{:.2}x ({:.2} to {:.2})", median(all()), all().fold(f64::MAX, f64::min), all().fold(0.0, f64::max))
        });
        table.row(format!("{} | {}", builds.workload.name(), cells.join(" | ")));
    }
    Ok(Report::new(
        table,
        format!(
            "Each program is built by GCC at `-O2` from Debian's sources, at a fixed address. The rebuild adds \
             profile-guided and link-time optimization, and is the fastest of that alone and of three settings of BOLT 22 \
             on top. Each profile is of {TRAINING_ROUNDS} other rounds of the [mix](#loads-that-never-repeat), in as many \
             fashions. The plain build, the one that `reopt` is attached to and the rebuild take turns on one CPU, and are \
             measured after {} s of work each. Cells give the median and the range.",
            (bench.time * WARM_UP_TIMES).as_secs()
        ),
    ))
}
