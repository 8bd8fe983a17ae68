//! What the agent costs when it follows many processes.

use std::process::Command;
use std::time::Instant;

use anyhow::Result;
use nix::sys::signal::Signal;

use super::optimizer;
use super::postgres::{self, Postgres};
use super::section::{Bench, Report, Section, Table};
use crate::job::Job;

pub const SECTION: Section = Section { name: "agent", title: "The agent", prepare: postgres::install, measure };
const FOLLOWED: usize = 200;

fn measure(bench: &Bench) -> Result<Report> {
    let folder = bench.sh.create_temp_dir()?;
    let scratch = folder.path();
    let postgres = Postgres::start(bench, scratch)?;
    let mut crowd = postgres.load(&["-c", &FOLLOWED.to_string(), "-R", "1000", "-P", "1"])?;
    crowd.wait_for("it has connected", |job| job.log().contains(" tps,").then_some(()))?;
    let _busy = postgres.load(&["-c", "1"])?;
    let (began, mut agent) = (Instant::now(), postgres.agent(&mut Command::new(&bench.reopt))?);
    let processes = postgres.family()?.len();
    let has_all = |job: &Job| (job.log().matches(r#""event":"optimized""#).count() >= FOLLOWED).then_some(());
    agent.wait_for("the backends are optimized", has_all)?;
    let mut table = Table::new(&format!("The agent with {processes} processes | Result"));
    table.row(format!("Optimizes {FOLLOWED} of them, from cold, in | {:.0} s", began.elapsed().as_secs_f64()));
    let (began, before) = (Instant::now(), optimizer::cpu_seconds(agent.pid())?);
    std::thread::sleep(bench.time * 3);
    let share = (optimizer::cpu_seconds(agent.pid())? - before) / began.elapsed().as_secs_f64() * 100.0;
    let peak = optimizer::peak_megabytes(agent.pid())?;
    table.row(format!("Then uses | {share:.1}% of a CPU"));
    table.row(format!("Peak memory | {peak:.0} MB"));
    let began = Instant::now();
    agent.signal(Signal::SIGTERM).and_then(|()| agent.wait_for_success())?;
    table.row(format!("Restores all in | {:.1} s", began.elapsed().as_secs_f64()));
    postgres.ensure_restored()?;
    Ok(Report::new(
        table,
        format!(
            "A PostgreSQL server has one busy client, and {FOLLOWED} that share 1,000 transactions a second. The \
             store starts empty. The CPU time is over {:?}.",
            bench.time * 3
        ),
    ))
}
