//! Database servers that sysbench saturates, each with its client on a CPU of its own.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use nix::sys::signal::Signal;
use xshell::cmd;

use super::postgres::{self, Postgres};
use super::race::on_cpus;
use super::section::Bench;
use super::workloads::{self, as_nobody};
use crate::job::{self, Job};
use crate::packages;

pub const THREADS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    MariaDB,
    PostgreSQL,
}

enum Running {
    MariaDB(Job),
    PostgreSQL(Postgres),
}

pub struct Server {
    running: Running,
    cpu: String,
    data: PathBuf,
    /// How sysbench reaches it.
    address: Vec<String>,
}

/// One of a client's reports.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Second {
    pub throughput: f64,
    pub p99: f64,
}

pub fn install(bench: &Bench) -> Result<()> {
    postgres::install(bench)?;
    // The core packages have no service.
    packages::install(bench.sh, &["mariadb-server-core", "mariadb-client-core", "sysbench"])
}

impl Server {
    /// It has sysbench's tables.
    pub fn start(bench: &Bench, product: Product, cpu: usize, scratch: &Path) -> Result<Self> {
        let (sh, cpu) = (bench.sh, cpu.to_string());
        let server = if product == Product::PostgreSQL {
            let postgres = Postgres::start(bench, scratch)?;
            for process in postgres.family()? {
                // A backend of the set-up may have just ended.
                cmd!(sh, "taskset --pid --cpu-list {cpu}")
                    .arg(process.0.to_string())
                    .quiet()
                    .ignore_status()
                    .output()?;
            }
            let (data, running) = (postgres.data.clone(), Running::PostgreSQL(postgres));
            let host = format!("--pgsql-host={}", data.display());
            let address = ["--db-driver=pgsql", "--pgsql-user=nobody", "--pgsql-db=postgres", &host].map(String::from);
            Self { running, cpu, data, address: address.into() }
        } else {
            let (data, nobody, mut command) = (workloads::private_dir(scratch)?, as_nobody(), on_cpus(&cpu));
            let (place, socket) = (format!("--datadir={}", data.display()), data.join("socket").display().to_string());
            cmd!(sh, "env {nobody...} mariadb-install-db --no-defaults {place}").quiet().output()?;
            command.args(as_nobody()).args(["/usr/sbin/mariadbd", "--no-defaults", &place, "--socket", &socket]);
            command.args(["--skip-networking", "--skip-grant-tables"]).current_dir("/");
            command.args(["--innodb-flush-log-at-trx-commit=2", "--innodb-log-file-size=512M"]);
            let mut job = Job::start(&mut command, &data.with_extension("log"), Signal::SIGKILL)?;
            job.wait_for("it is ready", |job| job.log().contains("ready for connections").then_some(()))?;
            let address = vec!["--mysql-db=test".into(), format!("--mysql-socket={socket}")];
            Self { running: Running::MariaDB(job), cpu, data, address }
        };
        job::ask(server.sysbench(&["oltp_read_write", "prepare"]), scratch)?;
        Ok(server)
    }

    fn sysbench(&self, words: &[&str]) -> Command {
        let mut command = on_cpus(&self.cpu);
        command.args(["sysbench", "--tables=2", "--table-size=50000"]).args(&self.address).args(words);
        command
    }

    /// `load` is the name of one of sysbench's, with its flags.
    pub fn client(&self, load: &[&str], seconds: usize) -> Result<Job> {
        let (threads, time) = (format!("--threads={THREADS}"), format!("--time={seconds}"));
        let mut command = self.sysbench(&[load, &[&threads, &time, "--percentile=99", "--report-interval=1"]].concat());
        Job::start(command.arg("run"), &self.data.with_extension("client"), Signal::SIGKILL)
    }

    /// `reopt` shares the server's CPU. With no `flags`, PostgreSQL gets an agent.
    pub fn optimize(&self, bench: &Bench, flags: Option<&[&str]>) -> Result<Job> {
        let mut command = on_cpus(&self.cpu);
        command.arg(&bench.reopt);
        match (&self.running, flags) {
            (Running::PostgreSQL(postgres), None) => return postgres.agent(&mut command),
            (Running::PostgreSQL(it), _) => command.args(["attach", "--children", "-p", &it.server.pid().to_string()]),
            (Running::MariaDB(job), _) => command.args(["attach", "-p", &job.pid().to_string()]),
        };
        Job::start(command.args(flags.unwrap_or_default()), &self.data.with_extension("reopt"), Signal::SIGINT)
    }
}

pub fn reports(log: &str) -> Vec<Second> {
    let after = |line: &str, label: &str| line.split_once(label)?.1.split(' ').next()?.parse().ok();
    let report = |line| Some(Second { throughput: after(line, "tps: ")?, p99: after(line, "%): ")? });
    log.lines().filter_map(report).collect()
}
