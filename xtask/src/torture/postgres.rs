//! A PostgreSQL backend under pgbench. Every transaction moves one amount in four tables, so their sums must agree.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use nix::unistd::User;
use xshell::{Shell, cmd};

use super::{Starter, Workload};
use crate::job::{Job, ask};
use crate::packages;

const BALANCED: &str = "SELECT count(*) > 0
    AND sum(delta) = (SELECT sum(abalance) FROM pgbench_accounts)
    AND sum(delta) = (SELECT sum(tbalance) FROM pgbench_tellers)
    AND sum(delta) = (SELECT sum(bbalance) FROM pgbench_branches) FROM pgbench_history";
const PGBENCH_BACKENDS: &str = "SELECT pid FROM pg_stat_activity WHERE application_name = 'pgbench'";

pub fn prepare<'a>(sh: &'a Shell, dir: &Path) -> Result<Starter<'a>> {
    let server = packages::dependencies(sh, "postgresql")?.pop().context("there is no package for PostgreSQL")?;
    let version = server.trim_start_matches("postgresql-");
    for package in [&server, &format!("postgresql-client-{version}")] {
        let unpacked = packages::unpack_program(sh, package)?;
        cmd!(sh, "cp -a {unpacked}/usr {dir}").quiet().run()?;
    }
    let bin = dir.join(format!("usr/lib/postgresql/{version}/bin"));
    Ok(Box::new(move |dir, seed| Ok(Box::new(Postgres::start(Tools::new(&bin, dir)?, seed)?))))
}

struct Tools {
    bin: PathBuf,
    dir: PathBuf,
    /// The server will not run as root.
    user: User,
}

impl Tools {
    fn new(bin: &Path, dir: &Path) -> Result<Self> {
        let user = User::from_name("nobody")?.context("there is no user nobody")?;
        std::os::unix::fs::chown(dir, Some(user.uid.as_raw()), None)?;
        Ok(Self { bin: bin.into(), dir: dir.into(), user })
    }

    fn command(&self, tool: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.bin.join(tool));
        command.args(arguments).current_dir(&self.dir).uid(self.user.uid.as_raw()).gid(self.user.gid.as_raw());
        command.env_clear().env("PGHOST", &self.dir).env("PGDATA", self.dir.join("data")).env("PGDATABASE", "postgres");
        command
    }

    fn query(&self, sql: &str) -> Result<String> {
        ask(self.command("psql", &["-XAtc", sql]), &self.dir)
    }
}

struct Postgres {
    pgbench: Job,
    server: Job,
    backend: u32,
    tools: Tools,
}

impl Postgres {
    fn start(tools: Tools, seed: u64) -> Result<Self> {
        let dir = &tools.dir;
        ask(tools.command("initdb", &["--no-sync", "--locale=C", "--auth=trust"]), dir)?;
        let mut command = tools.command("postgres", &["-F", "-h", "", "-c", "jit=off", "-k"]);
        let mut server = Job::start(command.arg(dir), &dir.join("server.log"), Signal::SIGQUIT)?;
        server.wait_for("it takes queries", |_| tools.query("SELECT 1").ok())?;
        ask(tools.command("pgbench", &["--initialize", "--quiet"]), dir)?;
        let mut command = tools.command("pgbench", &["--time=1000000", &format!("--random-seed={seed}")]);
        let mut pgbench = Job::start(&mut command, &dir.join("pgbench.log"), Signal::SIGKILL)?;
        // The connection that pgbench makes first, for its own preparations, has ended by then.
        pgbench.wait_for("its first transaction", |_| tools.query(BALANCED).ok().filter(|answer| answer == "t"))?;
        let backend = pgbench.wait_for("it has one backend", |_| tools.query(PGBENCH_BACKENDS).ok()?.parse().ok())?;
        Ok(Self { pgbench, server, backend, tools })
    }
}

impl Workload for Postgres {
    fn target(&mut self) -> Result<u32> {
        self.server.ensure_alive().and(self.pgbench.ensure_alive()).map(|()| self.backend)
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        let transactions = || self.tools.query("SELECT count(*) FROM pgbench_history").ok();
        let before = transactions().context("the server takes no queries")?;
        self.pgbench.wait_for("another transaction", |_| transactions().filter(|now| *now != before))?;
        ensure!(self.tools.query(BALANCED)? == "t", "the balances disagree");
        self.server.ensure_log_lacks(&["ERROR", "PANIC", "WARNING", "terminated by signal"])?;
        self.pgbench.kill()?;
        self.server.signal(Signal::SIGINT)?;
        self.server.wait_for_success()
    }
}
