//! `attach --children` on a whole PostgreSQL server.

use std::time::Instant;

use anyhow::Result;
use nix::sys::signal::Signal;
use xshell::cmd;

use super::optimizer::Stage;
use super::postgres::{self, CLIENTS, Postgres};
use super::race::paired;
use super::section::{Bench, Report, Section, Table};

pub const SECTION: Section = Section { name: "pgbench", title: "A whole server", prepare: postgres::install, measure };

fn measure(bench: &Bench) -> Result<Report> {
    let (scratch, mut table) =
        (bench.sh.create_temp_dir()?, Table::new("PostgreSQL with `attach --children` | Result"));
    let (twin, ours) = (Postgres::start(bench, scratch.path())?, Postgres::start(bench, scratch.path())?);
    let (saved, load) = (scratch.path().join("family.profile").display().to_string(), ours.load(&["-c", "2"])?);
    let mut reopt = ours.attach(bench, &["--save", &saved])?;
    reopt.wait_for("its verdict", |job| (Stage::of(&job.log()) == Stage::Settled).then_some(()))?;
    drop(load);
    let steady = ("that connect after the attach", &["-T", "1"][..], 3);
    for (what, flags, pairs) in [steady, ("with a connection for each transaction", &["-C", "-t", "2"], 30)] {
        let rate = |is_ours: bool| if is_ours { &ours } else { &twin }.throughput(flags);
        table.row(format!("pgbench, {CLIENTS} clients {what} | {:.2}x", paired(bench.time.as_secs() * pairs, rate)?));
    }

    let mut load = ours.load(&["-c", CLIENTS, "-P", "1"])?;
    load.wait_for("it has connected", |job| job.log().contains(" tps,").then_some(()))?;
    let processes = ours.family()?.len();
    table.row(format!("Processes with patches | {} of {processes}", ours.patched()?));
    reopt.signal(Signal::SIGINT).and_then(|()| reopt.wait_for_success())?;
    ours.ensure_restored()?;

    let began = Instant::now();
    ours.attach(bench, &["--profile", &saved, "--keep"])?.wait_for_success()?;
    let seconds = began.elapsed().as_secs_f64();
    table.row(format!("Warm start under that load | {seconds:.1} s for {} processes", ours.patched()?));
    let (reopt, pid) = (&bench.reopt, ours.server.pid().to_string());
    cmd!(bench.sh, "{reopt} detach --children -p {pid}").quiet().read()?;
    ours.ensure_restored()?;
    Ok(Report::new(
        table,
        "Select-only pgbench at scale 5, on a Unix socket. `reopt` profiles the server while it has two earlier \
         clients. Each speed-up is the median over pairs of short runs against a twin server, in alternating order, \
         and includes the clients' and the kernel's time. A backend that lives for one transaction mostly runs \
         start-up code, which no pilot sees. The warm start is the time until `--profile --keep` exits. After Ctrl-C, \
         and after `reopt detach`, every private page of code must equal its file.",
    ))
}
