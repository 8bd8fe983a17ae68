//! A server that restarts under the agent, and starts with code from its store.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use procfs::process::{MMPermissions, Process};

use super::postgres::{self, CLIENTS, Postgres};
use super::race::{median, paired};
use super::section::{Bench, Report, Section, Table};

pub const SECTION: Section = Section { name: "restarts", title: "A restart", prepare: postgres::install, measure };
const RESTARTS: u64 = 9;

fn measure(bench: &Bench) -> Result<Report> {
    let (scratch, mut table) = (bench.sh.create_temp_dir()?, Table::new("PostgreSQL under the agent | Result"));
    let mut servers = [Postgres::start(bench, scratch.path())?, Postgres::start(bench, scratch.path())?];
    let (mut agent, load) = (servers[1].agent(&mut Command::new(&bench.reopt))?, servers[1].load(&["-c", "2"])?);
    agent.wait_for("its verdict", |job| job.log().contains(r#""event":"measured""#).then_some(()))?;
    std::thread::sleep(Duration::from_secs(1));
    drop(load);

    let mut warm = 0;
    let first_second = paired(RESTARTS, |is_ours| {
        let server = &mut servers[usize::from(is_ours)];
        // A program whose processes all end within 5 s is no service.
        std::thread::sleep(Duration::from_secs(2));
        server.restart()?;
        warm += u64::from(server.family()?[0].is_patched()?);
        server.throughput(&["-T", "1"])
    })?;
    table.row(format!("Restarts after which it had its code when it was ready | {warm} of {RESTARTS}"));
    table.row(format!("pgbench, in the first second after that | {first_second:.2}x"));
    let later = paired(RESTARTS, |is_ours| servers[usize::from(is_ours)].throughput(&["-T", "1"]))?;
    table.row(format!("Later | {later:.2}x"));
    let (mut seen, began, load) = (agent.log().len(), Instant::now(), servers[1].load(&["-C", "-c", CLIENTS])?);
    for event in ["profiling", "profiled", "measured"].map(|name| format!(r#""event":"{name}""#)) {
        seen += agent.wait_for(&format!("{event} for short connections"), |job| job.log()[seen..].find(&event))?;
    }
    let learning = began.elapsed().as_secs_f64();
    std::thread::sleep(Duration::from_secs(8));
    drop(load);
    for stage in [format!("after {learning:.0} s of that load"), "after another restart".into()] {
        let connecting = paired(RESTARTS * 9, |is_ours| servers[usize::from(is_ours)].throughput(&["-C", "-t", "4"]))?;
        table.row(format!("With a connection for each transaction, {stage} | {connecting:.2}x"));
        servers.iter_mut().try_for_each(Postgres::restart)?;
    }

    let [twin, ours] = [private_megabytes(&servers[0])?, private_megabytes(&servers[1])?];
    let most = |all: &[f64]| all.iter().copied().fold(0.0, f64::max);
    let added = [median(ours.iter().copied()) - median(twin.iter().copied()), most(&ours) - most(&twin)];
    table.row(format!(
        "Private memory added: the median process, and the largest | {:.2} MB, {:.2} MB",
        added[0], added[1]
    ));
    agent.signal(Signal::SIGTERM).and_then(|()| agent.wait_for_success())?;
    ensure!(!agent.log().contains(r#""event":"crashed""#), "{}", agent.log());
    servers[1].ensure_restored()?;
    Ok(Report::new(
        table,
        format!(
            "The agent learns from two clients, and the server then restarts. The load is that of [a whole \
             server](#a-whole-server), with {CLIENTS} clients. Each speed-up is the median over pairs of runs against a \
             twin, which restarts too. The load with a connection for each transaction is `pgbench -C`, and is \
             measured once the agent has counted and tried it. Private memory is what a process has written to its private mappings and shares \
             with no other, under that load."
        ),
    ))
}

/// Of each of its processes.
fn private_megabytes(server: &Postgres) -> Result<Vec<f64>> {
    let mut load = server.load(&["-c", CLIENTS, "-P", "1"])?;
    load.wait_for("it has connected", |job| job.log().contains(" tps,").then_some(()))?;
    let of = |pid: u32| -> Result<f64> {
        let maps =
            Process::new(pid as i32)?.smaps()?.into_iter().filter(|map| map.perms.contains(MMPermissions::PRIVATE));
        Ok(maps.filter_map(|map| map.extension.map.get("Private_Dirty").copied()).sum::<u64>() as f64 / 1_048_576.0)
    };
    server.family()?.iter().map(|process| of(process.0)).collect()
}
