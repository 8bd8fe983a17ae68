//! What the agent costs when it follows many processes.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use procfs::process::Process;

use super::optimizer;
use super::postgres::{self, Postgres};
use super::section::{Bench, Report, Section, Table};
use crate::job::{Job, PATIENCE};

pub const SECTION: Section = Section { name: "agent", title: "The agent", prepare: postgres::install, measure };
const CLIENTS: usize = 1000;
/// At the default overhead it would take over five minutes to optimize them. Neither limit matters after that.
const LIMITS: &str = "limits = { max_overhead = '100%', max_processes = 2000 }";
/// The agent keeps what it has built for half a minute, in case another process needs it.
const SETTLING: Duration = Duration::from_secs(35);
const MOST_PERCENT: f64 = 0.5;
const MOST_MEGABYTES: f64 = 100.0;

fn measure(bench: &Bench) -> Result<Report> {
    let folder = bench.sh.create_temp_dir()?;
    let (postgres, clients) = (Postgres::with_connections(bench, folder.path(), CLIENTS + 10)?, CLIENTS.to_string());
    let mut crowd = postgres.load(&["-c", &clients, "-R", &clients, "-P", "1"])?;
    crowd.wait_for("it has connected", |job| job.log().contains(" tps,").then_some(()))?;
    let _busy = postgres.load(&["-c", "1"])?;
    let (began, mut agent) = (Instant::now(), postgres.agent_with(&mut Command::new(&bench.reopt), LIMITS)?);
    // In steps, since all may take longer than one wait lasts.
    for wanted in (1..=10).map(|tenths| CLIENTS * tenths / 10) {
        let has_them = |job: &Job| (job.log().matches(r#""event":"optimized""#).count() >= wanted).then_some(());
        agent.wait_for("the backends are optimized", has_them)?;
    }
    let (optimizing, time) = (began.elapsed().as_secs_f64(), bench.time * 12);
    let percent = settled_percent(&agent, time)?;
    let resident = Process::new(agent.pid() as i32)?.status()?.vmrss.context("the agent has ended")? as f64 / 1024.0;
    let mut peak = optimizer::peak_megabytes(agent.pid())?;
    let mut table = Table::new(&format!("The agent with {} processes | Result", postgres.family()?.len()));
    table.row(format!("Optimizes {CLIENTS} of them, from cold, in | {optimizing:.0} s"));
    table.row(format!("Processes that have its code | {}", postgres.patched()?));
    table.row(format!("CPU, once settled | {percent:.2}% of one"));
    table.row(format!("Memory, once settled | {resident:.0} MB"));
    let began = Instant::now();
    agent.signal(Signal::SIGTERM)?;
    // On a busy machine this too may take longer than one wait lasts.
    while agent.ensure_alive().is_ok() && began.elapsed() < PATIENCE * 3 {
        peak = optimizer::peak_megabytes(agent.pid()).unwrap_or(peak);
        std::thread::sleep(Duration::from_millis(100));
    }
    agent.wait_for_success()?;
    table.row(format!("Restores all in | {:.1} s", began.elapsed().as_secs_f64()));
    table.row(format!("Peak memory, restoring included | {peak:.0} MB"));
    postgres.ensure_restored()?;
    let method = format!(
        "A PostgreSQL server has one busy client, and {CLIENTS} that make a transaction a second each. The store starts \
         empty, and `max_overhead` is 100%. The agent has settled once it has logged nothing for {SETTLING:?}. The CPU \
         time is over the next {time:?}, if it logs nothing then either, and memory is the resident set."
    );
    let is_over = percent >= MOST_PERCENT || peak >= MOST_MEGABYTES;
    let missed_goal = is_over.then(|| format!("the goal is under {MOST_PERCENT}% of a CPU and {MOST_MEGABYTES} MB"));
    let mut report = Report::new(table, method);
    report.missed_goal = missed_goal;
    Ok(report)
}

/// The share of a CPU that it uses over `time`, once it has settled.
fn settled_percent(agent: &Job, time: Duration) -> Result<f64> {
    let (began, mut logged, mut window) = (Instant::now(), (Instant::now(), 0), None);
    loop {
        ensure!(began.elapsed() < PATIENCE * 5, "the agent does not settle");
        std::thread::sleep(Duration::from_secs(1));
        let (now, used, len) = (Instant::now(), optimizer::cpu_seconds(agent.pid())?, agent.log().len());
        if len != logged.1 {
            (logged, window) = ((now, len), None);
        } else if now >= logged.0 + SETTLING {
            let (since, before) = *window.get_or_insert((now, used));
            if now >= since + time {
                return Ok((used - before) / (now - since).as_secs_f64() * 100.0);
            }
        }
    }
}
