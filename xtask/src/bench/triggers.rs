//! What a build by `reopt cc` costs when nothing is attached, and gains when `reopt` is.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use xshell::cmd;

use super::optimizer::Optimizer;
use super::race::pinned;
use super::section::{Bench, Report, Section, Table};
use super::shop::{self, Comparison, Shop};
use crate::packages;

pub const SECTION: Section =
    Section { name: "triggers", title: "Triggers", prepare: |bench| build(bench).map(drop), measure };
const TURNS_PER_SECOND: u32 = 10;

/// The name of the clang, and the shop built by it and by `reopt cc`.
fn build(&Bench { sh, ref reopt, .. }: &Bench) -> Result<(String, [PathBuf; 2])> {
    let clang = format!("clang-{}", packages::install_clang(sh)?);
    let _clang = sh.push_env("REOPT_CLANG", &clang);
    let runtime = cmd!(sh, "{reopt} cc -print-file-name=reopt-runtime.o").read()?;
    // The runtime's folder is named after the pass and the clang, so a change to either rebuilds SQLite.
    let variant = runtime.rsplit('/').nth(1).unwrap_or_default();
    let triggered = shop::build(sh, variant, &format!("{} cc", reopt.display()), &[format!("-Clink-arg={runtime}")])?;
    let plain = shop::build(sh, &clang, &clang, &[])?;
    Ok((clang, [plain, triggered]))
}

fn measure(bench: &Bench) -> Result<Report> {
    let ((clang, programs), scratch) = (build(bench)?, bench.sh.create_temp_dir()?);
    let turns = bench.time.as_secs() as u32 * TURNS_PER_SECOND + 1;
    let mut plain = Shop::start(pinned(true).arg(&programs[0]))?;
    let mut triggered = Shop::start(pinned(true).arg(&programs[1]))?;
    let mut table = Table::new(&format!("SQLite by `reopt cc` | Against `{clang}`"));
    let mut compare = |when: &str, triggered: &mut Shop| -> Result<()> {
        table.row(format!("Throughput {when} | {:.2}x", Comparison::measure(&mut plain, triggered, turns)?.speed_up()));
        Ok(())
    };
    compare("with nothing attached", &mut triggered)?;
    let mut reopt = Optimizer::attach(&bench.reopt, triggered.pid(), &[], scratch.path())?;
    while !reopt.is_settled()? {
        triggered.throughput()?;
    }
    compare("with `reopt` attached", &mut triggered)?;
    reopt.stop()?;
    compare("after it has left", &mut triggered)?;
    let megabytes = |program: &PathBuf| fs::metadata(program).map(|file| file.len() as f64 / 1e6);
    table.row(format!("File size | {:.2} MB against {:.2} MB", megabytes(&programs[1])?, megabytes(&programs[0])?));
    Ok(Report::new(
        table,
        "Both are stripped builds of an order-entry workload on SQLite. They take turns on one CPU with the same \
         answers, and the median ratio counts. The larger file has the cache space and the block map.",
    ))
}
