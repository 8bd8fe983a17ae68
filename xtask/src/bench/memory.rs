//! Whether memory stays bounded in a process that never stops adapting.

use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use procfs::process::{MMPermissions, MMapPath, Process};

use super::race::pinned;
use super::section::{Bench, Report, Section, Table};
use super::worker::Worker;
use super::workloads;
use crate::host;
use crate::job::Job;

pub const SECTION: Section =
    Section { name: "memory", title: "Memory over many changes", prepare: |bench| build(bench).map(drop), measure };
/// After how many changes there is a row.
const ROWS: [usize; 4] = [10, 100, 500, 1000];
/// So low that a cache which only grew would reach it.
const CAP: &str = "64M";
const CHANGES_PER_TRIAL: usize = 50;
const CAPPED: &str = "optimizing no more";
const MB: f64 = (1 << 20) as f64;

fn build(bench: &Bench) -> Result<PathBuf> {
    workloads::program(bench.sh, "tests/programs/adapting/loads.c", &["-pthread"])
}

/// The private memory that it has mapped and can run or write, in bytes.
fn mapped(pid: u32) -> Result<u64> {
    let maps = Process::new(pid as i32)?.maps()?.into_iter().filter(|map| map.pathname == MMapPath::Anonymous);
    let usable = maps.filter(|map| map.perms.intersects(MMPermissions::WRITE | MMPermissions::EXECUTE));
    Ok(usable.map(|map| map.address.1 - map.address.0).sum())
}

/// Waits until the log, from byte `from` on, shows the end of a round. Returns whether that put other code in use, in
/// which case it also waits for `more`.
fn wait_for_round(reopt: &mut Job, from: usize, more: &str) -> Result<bool> {
    let outcome = |log: &str| match log.split_once("reopt: optimized ") {
        Some((_, rest)) => rest.contains(more).then_some(true),
        None => (log.contains("still suits") || log.contains(CAPPED)).then_some(false),
    };
    let is_new = reopt.wait_for("the end of a round", |job| outcome(job.log().get(from..)?))?;
    reopt.ensure_log_lacks(&[CAPPED]).map(|()| is_new)
}

fn measure(bench: &Bench) -> Result<Report> {
    let (mut target, scratch) = (Worker::start(&build(bench)?)?, bench.sh.create_temp_dir()?);
    let (pid, own, mut command) = (target.pid(), mapped(target.pid())?, pinned(false));
    command.arg(&bench.reopt).args(["attach", "--wait", "--max-overhead", "50%", "--max-memory", CAP]);
    command.args(["-p", &pid.to_string()]).env("REOPT_TUNING", host::root().join("tests/tuning/changing.toml"));
    let mut reopt = Job::start(&mut command, &scratch.path().join("reopt.log"), Signal::SIGKILL)?;
    wait_for_round(&mut reopt, 0, "")?;
    let mut table = Table::new("Changes | Mapped in the process, at most | `reopt`'s own peak");
    let (mut changes, mut peaks) = (0, Vec::new());
    for row in ROWS {
        let mut peak = 0;
        while changes < row {
            let from = reopt.log().len();
            target.ask("next")?;
            let verdict = if changes % CHANGES_PER_TRIAL == 0 { "95% interval" } else { "" };
            let is_new = wait_for_round(&mut reopt, from, verdict).with_context(|| format!("at change {changes}"))?;
            (changes, peak) = (changes + usize::from(is_new), peak.max(mapped(pid)?.saturating_sub(own)));
        }
        let controller = super::optimizer::peak_megabytes(reopt.pid())?;
        table.row(format!("Up to {row} | {:.1} MB | {controller:.0} MB", peak as f64 / MB));
        peaks.push(peak);
    }
    reopt.signal(Signal::SIGINT)?;
    reopt.wait_for_success()?;
    target.finish()?;
    let mut report = Report::new(
        table,
        format!(
            "`tests/programs/adapting/loads.c` runs other functions and branches at each change, which counts if it \
             gets another layout. The next comes once that is in, and every {CHANGES_PER_TRIAL}th waits for a trial. \
             `reopt` runs with `--max-memory {CAP}` and the time constants of `tests/tuning/changing.toml`. The process's \
             mappings are read after each change."
        ),
    );
    let has_grown = peaks[peaks.len() - 1] > peaks[1] + peaks[1] / 4;
    report.missed_goal = has_grown.then(|| "the memory keeps growing".to_owned());
    Ok(report)
}
