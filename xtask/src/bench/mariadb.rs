//! Client and server: two sysbench clients take turns, each with a MariaDB of its own, and one of those is optimized.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use xshell::cmd;

use super::optimizer::Optimizer;
use super::race::{median, pinned};
use super::section::{Bench, Report, Section, Table};
use super::workloads::{self, as_nobody};
use crate::packages;

pub const SECTION: Section = Section { name: "mariadb", title: "MariaDB", prepare, measure };
const TURN: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(60);

/// A server or a client, on the CPU that is measured.
struct Program {
    child: Child,
    log: PathBuf,
}

impl Program {
    fn start(log: PathBuf, arguments: impl FnOnce(&mut Command) -> &mut Command) -> Result<Self> {
        let (file, mut command) = (File::create(&log)?, pinned(true));
        let child = arguments(&mut command).current_dir("/").stdout(file.try_clone()?).stderr(file).spawn()?;
        Ok(Self { child, log })
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.child.id() as i32), signal)?)
    }

    fn log(&mut self) -> Result<String> {
        let log = fs::read_to_string(&self.log)?;
        ensure!(self.child.try_wait()?.is_none(), "a server or client has ended:\n{log}");
        Ok(log)
    }

    fn wait_for<T>(&mut self, mut probe: impl FnMut(&str) -> Option<T>) -> Result<T> {
        let began = Instant::now();
        loop {
            if let Some(found) = probe(&self.log()?) {
                return Ok(found);
            }
            ensure!(began.elapsed() < PATIENCE, "a server or client did not get ready:\n{}", self.log()?);
            std::thread::sleep(TURN);
        }
    }

    /// The throughput in each of a client's reports, which come once a second.
    fn reports(&mut self) -> Result<Vec<f64>> {
        let rate = |line: &str| line.split_once("tps: ")?.1.split(' ').next()?.parse().ok();
        Ok(self.log()?.lines().filter_map(rate).collect())
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // A server shuts down on this, and a client dies.
        let _ = self.signal(Signal::SIGTERM).and_then(|()| self.signal(Signal::SIGCONT));
        let _ = self.child.wait();
    }
}

/// The second client's throughput over the first's, once `server` is optimized. Both clients must be stopped.
fn compare(bench: &Bench, clients: &mut [Program], server: u32, scratch: &Path) -> Result<f64> {
    let lap = |clients: &[Program]| {
        clients.iter().try_for_each(|client| {
            client.signal(Signal::SIGCONT)?;
            std::thread::sleep(TURN);
            client.signal(Signal::SIGSTOP)
        })
    };
    let mut optimizer = Optimizer::attach(&bench.reopt, server, &[], scratch)?;
    while !optimizer.is_settled()? {
        lap(clients)?;
    }
    let (began, early) = (Instant::now(), [clients[0].reports()?.len(), clients[1].reports()?.len()]);
    while began.elapsed() < bench.time * 2 + Duration::from_secs(2) {
        lap(clients)?;
    }
    optimizer.stop()?;
    let (plain, optimized) = (clients[0].reports()?, clients[1].reports()?);
    Ok(median(
        plain.iter().skip(early[0] + 1).zip(optimized.iter().skip(early[1] + 1)).map(|(plain, ours)| ours / plain),
    ))
}

fn prepare(bench: &Bench) -> Result<()> {
    packages::install(bench.sh, &["mariadb-server-core", "mariadb-client-core", "sysbench"])
}

fn sysbench(bench: &Bench) -> Result<f64> {
    let sh = bench.sh;
    let scratch = sh.create_temp_dir()?;
    let (mut servers, mut clients) = (Vec::new(), Vec::new());
    for _ in 0..2 {
        let data = workloads::private_dir(scratch.path())?;
        let (place, socket, nobody) = (format!("--datadir={}", data.display()), data.join("socket"), as_nobody());
        cmd!(sh, "env {nobody...} mariadb-install-db --no-defaults {place}").quiet().output()?;
        let mut server = Program::start(data.with_extension("server"), |command| {
            let settings = ["--no-defaults", "--skip-networking", "--skip-grant-tables", &place];
            command
                .args(as_nobody())
                .arg("/usr/sbin/mariadbd")
                .args(settings)
                .arg(format!("--socket={}", socket.display()))
        })?;
        server.wait_for(|log| log.contains("ready for connections").then_some(()))?;
        let job = &[
            "oltp_read_only",
            "--mysql-db=test",
            "--table-size=20000",
            &format!("--mysql-socket={}", socket.display()),
        ];
        cmd!(sh, "sysbench {job...} prepare").quiet().output()?;
        let mut client = Program::start(data.with_extension("client"), |command| {
            command.arg("sysbench").args(job).args(["--time=3600", "--report-interval=1", "run"])
        })?;
        client.wait_for(|log| log.contains("tps: ").then_some(()))?;
        client.signal(Signal::SIGSTOP)?;
        servers.push(server);
        clients.push(client);
    }
    compare(bench, &mut clients, servers[1].child.id(), scratch.path())
}

fn measure(bench: &Bench) -> Result<Report> {
    let runs = (0..bench.repeat).map(|_| sysbench(bench)).collect::<Result<Vec<_>>>()?;
    let mut table = Table::new("Load | Throughput");
    table.row(format!("Read-only sysbench | {:.2}x", median(runs)));
    Ok(Report::new(
        table,
        format!(
            "Two single-connection clients take turns of {TURN:?}, each with a server of its own on a Unix socket, and \
             `reopt` is attached to one of those. Clients and servers share one CPU, so the client's and the kernel's \
             time are included."
        ),
    ))
}
