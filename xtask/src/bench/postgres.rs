//! A whole PostgreSQL server under pgbench. Nothing is pinned to a CPU.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;

use super::section::Bench;
use super::workloads::{self, POSTGRES_BIN, Workload, as_nobody};
use crate::job::{self, Job};
use crate::torture::victim::Victim;

pub const CLIENTS: &str = "16";
const SETTINGS: [&str; 7] = ["-F", "-c", "listen_addresses=", "-c", "autovacuum=off", "-c", "shared_buffers=256MB"];

pub fn install(bench: &Bench) -> Result<()> {
    Workload::Postgres.stock(bench.sh).map(drop)
}

/// A server with pgbench's tables, whose processes have a name that no others have.
pub struct Postgres {
    pub server: Job,
    pub name: String,
    program: PathBuf,
    /// Its socket is here too.
    pub data: PathBuf,
    connections: usize,
}

impl Postgres {
    pub fn start(bench: &Bench, scratch: &Path) -> Result<Self> {
        Self::with_connections(bench, scratch, 250)
    }

    pub fn with_connections(bench: &Bench, scratch: &Path, connections: usize) -> Result<Self> {
        let data = workloads::cluster(bench.sh, scratch)?;
        let name = format!("pg{}-{}", std::process::id(), data.file_name().unwrap_or_default().display());
        std::os::unix::fs::symlink(Workload::Postgres.stock(bench.sh)?, scratch.join(&name))?;
        let server = serve(&scratch.join(&name), &data, connections)?;
        let postgres = Self { server, program: scratch.join(&name), name, data, connections };
        job::ask(postgres.pgbench(&["-i", "-s", "5"]), scratch)?;
        Ok(postgres)
    }

    pub fn restart(&mut self) -> Result<()> {
        self.server.signal(Signal::SIGINT).and_then(|()| self.server.wait_for_success())?;
        self.server.ensure_log_lacks(&["terminated by signal", "PANIC"])?;
        serve(&self.program, &self.data, self.connections).map(|server| self.server = server)
    }

    fn pgbench(&self, flags: &[&str]) -> Command {
        let mut command = Command::new(format!("{POSTGRES_BIN}/pgbench"));
        command.args(flags).arg("-h").arg(&self.data).args(["-U", "nobody", "postgres"]);
        command
    }

    /// Select-only clients that go on until they are dropped.
    pub fn load(&self, flags: &[&str]) -> Result<Job> {
        let mut command = self.pgbench(&[&["-S", "-n", "-T", "3600"], flags].concat());
        Job::start(&mut command, &self.data.with_extension("load"), Signal::SIGKILL)
    }

    /// Transactions per second, of clients that connect now.
    pub fn throughput(&self, flags: &[&str]) -> Result<f64> {
        let command = self.pgbench(&[&["-S", "-n", "-c", CLIENTS, "-j", "2"], flags].concat());
        let output = job::ask(command, self.data.parent().unwrap_or(&self.data))?;
        let tps = output.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next()?.parse().ok());
        tps.with_context(|| format!("pgbench gave no rate:\n{output}"))
    }

    pub fn family(&self) -> Result<Vec<Victim>> {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.server.pid()))?;
        let children = children.split_whitespace().map(|pid| Ok(Victim(pid.parse()?)));
        [Ok(Victim(self.server.pid()))].into_iter().chain(children).collect()
    }

    pub fn attach(&self, bench: &Bench, flags: &[&str]) -> Result<Job> {
        let mut command = Command::new(&bench.reopt);
        command.args(["attach", "--children", "-p", &self.server.pid().to_string()]).args(flags);
        Job::start(&mut command, &self.data.with_extension("reopt"), Signal::SIGINT)
    }

    /// Runs `reopt` as an agent for this server alone, with an empty store.
    pub fn agent(&self, reopt: &mut Command) -> Result<Job> {
        self.agent_with(reopt, "")
    }

    /// `settings` is a line for its file.
    pub fn agent_with(&self, reopt: &mut Command, settings: &str) -> Result<Job> {
        let [config, store, switch, log] = ["toml", "store", "off", "agent"].map(|it| self.data.with_extension(it));
        let rest = format!("{settings}\nmetrics.listen = '127.0.0.1:0'\n[[match]]\nname = '{}'\n", self.name);
        fs::write(&config, format!("version = 1\nkill_switch = {switch:?}\nstore.path = {store:?}\n{rest}"))?;
        Job::start(reopt.args(["agent", "--config"]).arg(&config), &log, Signal::SIGTERM)
    }

    /// How many of its processes have code that differs from its file.
    pub fn patched(&self) -> Result<usize> {
        self.family()?.iter().map(|process| process.is_patched().map(usize::from)).sum()
    }

    pub fn ensure_restored(&self) -> Result<()> {
        self.server.ensure_log_lacks(&["terminated by signal", "PANIC"])?;
        self.family()?.iter().try_for_each(|process| process.ensure_restored())
    }
}

/// Returns once it is ready.
fn serve(program: &Path, data: &Path, connections: usize) -> Result<Job> {
    let mut command = Command::new("env");
    command.args(as_nobody()).arg(program).args(SETTINGS).args(["-c", &format!("max_connections={connections}")]);
    command.arg("-D").arg(data).arg("-k").arg(data).current_dir("/");
    let mut server = Job::start(&mut command, &data.with_extension("log"), Signal::SIGINT)?;
    server.wait_for("it is ready", |job| job.log().contains("ready to accept connections").then_some(()))?;
    Ok(server)
}
