//! MariaDB under sysbench's read-write mix, which keeps the number of rows and the shape of their text.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use xshell::{Shell, cmd};

use super::{Starter, Workload};
use crate::job::{Job, ask};
use crate::packages;

const ROWS: &str = "2000";
const WELL_FORMED_ROWS: &str = "SELECT count(*) FROM sbtest.sbtest1
    WHERE c RLIKE '^([0-9]{11}-){9}[0-9]{11}$' AND pad RLIKE '^([0-9]{11}-){4}[0-9]{11}$'";

pub fn prepare(sh: &Shell) -> Result<Starter<'_>> {
    // The core packages have no service.
    packages::install(sh, &["mariadb-server-core", "mariadb-client-core", "sysbench"])?;
    Ok(Box::new(move |dir, seed| Ok(Box::new(Mariadb::start(sh, dir, seed)?))))
}

struct Mariadb<'a> {
    sh: &'a Shell,
    dir: PathBuf,
    sysbench: Job,
    server: Job,
}

fn query(sh: &Shell, dir: &Path, sql: &str) -> Result<String> {
    ask(cmd!(sh, "mariadb --no-defaults --socket={dir}/socket --batch --skip-column-names --execute {sql}"), dir)
}

impl<'a> Mariadb<'a> {
    fn start(sh: &'a Shell, dir: &Path, seed: u64) -> Result<Self> {
        let (data, seed) = (sh.create_dir(dir.join("data"))?, (seed + 1).to_string());
        let options = ["--skip-networking", "--skip-grant-tables", "--innodb-flush-log-at-trx-commit=0"];
        let command = cmd!(sh, "/usr/sbin/mariadbd --no-defaults --user=root --datadir={data} --socket={dir}/socket");
        let mut server = Job::start(&mut command.args(options).into(), &dir.join("server.log"), Signal::SIGKILL)?;
        server.wait_for("it takes queries", |_| query(sh, dir, "CREATE DATABASE sbtest").ok())?;
        let sysbench =
            || cmd!(sh, "sysbench oltp_read_write --db-driver=mysql --mysql-socket={dir}/socket --table-size={ROWS}");
        ask(sysbench().arg("prepare"), dir)?;
        let command = sysbench().args(["--threads=3", "--time=0", &format!("--rand-seed={seed}"), "run"]);
        let sysbench = Job::start(&mut command.into(), &dir.join("sysbench.log"), Signal::SIGKILL)?;
        Ok(Self { sh, dir: dir.into(), sysbench, server })
    }
}

impl Workload for Mariadb<'_> {
    fn target(&mut self) -> Result<u32> {
        self.server.ensure_alive().and(self.sysbench.ensure_alive()).map(|()| self.server.pid())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        let query = |sql| query(self.sh, &self.dir, sql);
        let commits = || query("SHOW GLOBAL STATUS LIKE 'Com_commit'").ok();
        self.server.ensure_alive()?;
        let before = commits().context("the server takes no queries")?;
        self.sysbench.wait_for("another transaction", |_| commits().filter(|now| *now != before))?;
        self.sysbench.kill()?;
        let rows = query(WELL_FORMED_ROWS)?;
        ensure!(rows == ROWS, "{rows} of {ROWS} rows are there and well formed");
        let check = query("CHECK TABLE sbtest.sbtest1 EXTENDED")?;
        ensure!(check.ends_with("status\tOK"), "CHECK TABLE says: {check}");
        self.server.signal(Signal::SIGTERM)?;
        self.server.wait_for_success()
    }
}
