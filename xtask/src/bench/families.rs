//! A whole PostgreSQL server, warm starts, and what the agent costs. Only the single-user runs are pinned to a CPU.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use xshell::cmd;

use super::Bench;
use super::optimizer::{self, Optimizer};
use super::race::{self, Runner, median};
use super::servers::POSTGRES_SETTINGS;
use super::workloads::{self, POSTGRES_BIN, Workload, as_nobody};
use crate::job::{self, Job};
use crate::packages;
use crate::torture::victim::Victim;

const CLIENTS: &str = "16";
const FOLLOWED: usize = 200;
/// Values of `SIZE` in `warm_start.cpp`.
const SHORT_COMPILE: u32 = 1;
const LONG_COMPILE: u32 = 7;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Part {
    Pgbench,
    WarmPostgres,
    WarmClang,
    Agent,
}

/// A server with pgbench's tables, whose processes have a name that no others have.
struct Postgres {
    server: Job,
    name: String,
    data: PathBuf,
}

impl Postgres {
    fn start(bench: &Bench, scratch: &Path) -> Result<Self> {
        let data = workloads::cluster(bench.sh, scratch)?;
        let name = format!("pg{}-{}", std::process::id(), data.file_name().unwrap_or_default().display());
        std::os::unix::fs::symlink(Workload::Postgres.stock(bench.sh)?, scratch.join(&name))?;
        let mut command = Command::new("env");
        command.args(as_nobody()).arg(scratch.join(&name)).args(POSTGRES_SETTINGS).args(["-c", "max_connections=250"]);
        command.arg("-D").arg(&data).arg("-k").arg(&data).current_dir("/");
        let mut server = Job::start(&mut command, &data.with_extension("log"), Signal::SIGINT)?;
        server.wait_for("it is ready", |job| job.log().contains("ready to accept connections").then_some(()))?;
        let postgres = Self { server, name, data };
        job::ask(postgres.pgbench(&["-i", "-s", "5"]), scratch)?;
        Ok(postgres)
    }

    fn pgbench(&self, flags: &[&str]) -> Command {
        let mut command = Command::new(format!("{POSTGRES_BIN}/pgbench"));
        command.args(flags).arg("-h").arg(&self.data).args(["-U", "nobody", "postgres"]);
        command
    }

    /// Select-only clients that go on until they are dropped.
    fn load(&self, flags: &[&str]) -> Result<Job> {
        let mut command = self.pgbench(&[&["-S", "-n", "-T", "3600"], flags].concat());
        Job::start(&mut command, &self.data.with_extension("load"), Signal::SIGKILL)
    }

    /// Transactions per second, of clients that connect now.
    fn throughput(&self, flags: &[&str]) -> Result<f64> {
        let command = self.pgbench(&[&["-S", "-n", "-c", CLIENTS, "-j", "2"], flags].concat());
        let output = job::ask(command, self.data.parent().unwrap_or(&self.data))?;
        let tps = output.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next()?.parse().ok());
        tps.with_context(|| format!("pgbench gave no rate:\n{output}"))
    }

    fn family(&self) -> Result<Vec<Victim>> {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.server.pid()))?;
        let children = children.split_whitespace().map(|pid| Ok(Victim(pid.parse()?)));
        [Ok(Victim(self.server.pid()))].into_iter().chain(children).collect()
    }

    fn attach(&self, bench: &Bench, flags: &[&str]) -> Result<Job> {
        let mut command = Command::new(&bench.reopt);
        command.args(["attach", "--children", "-p", &self.server.pid().to_string()]).args(flags);
        Job::start(&mut command, &self.data.with_extension("reopt"), Signal::SIGINT)
    }

    /// Returns how many processes were compared with their files.
    fn ensure_restored(&mut self) -> Result<usize> {
        self.server.ensure_log_lacks(&["terminated by signal", "PANIC"])?;
        let family = self.family()?;
        family.iter().try_for_each(|process| process.ensure_restored()).map(|()| family.len())
    }
}

fn row(what: &str, figure: String) {
    println!("| {what} | {figure} |");
}

/// The median, over pairs of runs that alternate in order, of the second figure over the first.
fn paired(pairs: u64, mut one: impl FnMut(bool) -> Result<f64>) -> Result<f64> {
    let pair = |index: u64| {
        let is_swapped = index % 2 == 1;
        let (first, second) = (one(is_swapped)?, one(!is_swapped)?);
        Ok(if is_swapped { first / second } else { second / first })
    };
    (0..pairs).map(pair).collect::<Result<Vec<f64>>>().map(median)
}

fn pgbench(bench: &Bench, scratch: &Path) -> Result<()> {
    let (plain, mut ours) = (Postgres::start(bench, scratch)?, Postgres::start(bench, scratch)?);
    let (saved, load) = (scratch.join("family.profile").display().to_string(), ours.load(&["-c", "2"])?);
    let mut reopt = ours.attach(bench, &["--save", &saved])?;
    let has_verdict = |job: &Job| optimizer::VERDICTS.iter().any(|verdict| job.log().contains(verdict)).then_some(());
    reopt.wait_for("its verdict", has_verdict)?;
    drop(load);
    let steady = ("that connect after the attach", &["-T", "1"][..], 1);
    for (what, flags, pairs) in [steady, ("with a connection per transaction", &["-C", "-t", "2"], 30)] {
        let rate = |is_ours: bool| if is_ours { &ours } else { &plain }.throughput(flags);
        row(
            &format!("pgbench, {CLIENTS} clients {what}"),
            format!("{:.2}x", paired(bench.time.as_secs() * pairs, rate)?),
        );
    }
    let mut load = ours.load(&["-c", CLIENTS, "-P", "1"])?;
    load.wait_for("it has connected", |job| job.log().contains(" tps,").then_some(()))?;
    ensure!(
        ours.family()?.iter().all(|process| process.is_patched().unwrap_or(false)),
        "some process is not optimized"
    );
    reopt.signal(Signal::SIGINT).and_then(|()| reopt.wait_for_success())?;
    row("processes with a patched byte after Ctrl-C", format!("0 of {}", ours.ensure_restored()?));

    let began = Instant::now();
    ours.attach(bench, &["--profile", &saved, "--keep"])?.wait_for_success()?;
    row("warm start of all those, under that load", format!("{:.2} s", began.elapsed().as_secs_f64()));
    let (reopt, pid) = (&bench.reopt, ours.server.pid().to_string());
    cmd!(bench.sh, "{reopt} detach --children -p {pid}").quiet().read()?;
    ours.ensure_restored().map(drop)
}

/// `--keep` exits once the code is in, so what the process has at that time is what is measured afterwards.
fn warm_postgres(bench: &Bench, scratch: &Path) -> Result<()> {
    let (sh, saved) = (bench.sh, scratch.join("single.profile").display().to_string());
    let start = |_| Runner::start(Workload::Postgres.program(sh, &Workload::Postgres.stock(sh)?, scratch)?);
    let (mut runners, mut took) = ((0..3).map(start).collect::<Result<Vec<_>>>()?, Duration::ZERO);
    for (index, flag) in [(1, "--save"), (2, "--profile")] {
        let (began, mut rounds) = (Instant::now(), 0);
        let mut optimizer = Optimizer::attach(&bench.reopt, runners[index].pid(), &["--keep", flag, &saved], scratch)?;
        while !optimizer.is_settled()? {
            runners[index].round()?;
            rounds += 1;
        }
        took = began.elapsed();
        // Rounds change the table, so all must have had as many.
        for other in (0..3).filter(|&other| other != index) {
            (0..rounds).try_for_each(|_| runners[other].round().map(drop))?;
        }
    }
    let speeds = race::measure(&mut runners, bench.time / 2)?;
    let (cold, warm, seconds) = (speeds[0], speeds[1], took.as_secs_f64());
    let share = (warm - 1.0) / (cold - 1.0) * 100.0;
    row(
        "warm start of one PostgreSQL process",
        format!("{warm:.2}x after {seconds:.2} s, {share:.0}% of {cold:.2}x's gain"),
    );
    Ok(())
}

fn warm_clang(bench: &Bench, scratch: &Path) -> Result<()> {
    packages::install(bench.sh, &["clang-22", "g++"])?;
    let (source, saved) = (workloads::driver("warm_start.cpp"), scratch.join("clang.profile").display().to_string());
    let reopt = bench.reopt.display().to_string();
    let compile = |before: &[&str], seed: u32, size: u32| -> Result<(f64, Vec<u8>)> {
        let (object, words) =
            (scratch.join("compiled.o"), [before, &["clang++-22", "-std=c++17", "-O2", "-w", "-c"]].concat());
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).args([format!("-DSEED={seed}"), format!("-DSIZE={size}")]).arg(&source);
        let began = Instant::now();
        ensure!(command.arg("-o").arg(&object).status()?.success(), "{command:?} failed");
        Ok((began.elapsed().as_secs_f64(), fs::read(object)?))
    };
    compile(&[&reopt, "record", "--max-overhead", "100%", "-F", "0", "-o", &saved, "--"], 2, LONG_COMPILE)?;
    let warm = [&reopt, "run", "--profile", &saved, "--"];
    for (size, pairs) in [(SHORT_COMPILE, 7), (LONG_COMPILE, 3)] {
        let (plain, expected) = compile(&[], 1, size)?;
        let speed = |is_ours: bool| {
            let (seconds, object) = compile(if is_ours { &warm } else { &[] }, 1, size)?;
            ensure!(object == expected, "the compiler's output differs");
            Ok(seconds.recip())
        };
        row(
            &format!("`reopt run --profile`, a clang compile of {plain:.0} s"),
            format!("{:.2}x", paired(pairs, speed)?),
        );
    }
    Ok(())
}

fn agent(bench: &Bench, scratch: &Path) -> Result<()> {
    let mut postgres = Postgres::start(bench, scratch)?;
    let (config, store) = (scratch.join("agent.toml"), scratch.join("store"));
    let rest = format!("metrics.listen = '127.0.0.1:0'\n[[match]]\nname = '{}'\n", postgres.name);
    fs::write(
        &config,
        format!("version = 1\nkill_switch = {:?}\nstore.path = {store:?}\n{rest}", scratch.join("off")),
    )?;
    let mut crowd = postgres.load(&["-c", &FOLLOWED.to_string(), "-R", "1000", "-P", "1"])?;
    crowd.wait_for("it has connected", |job| job.log().contains(" tps,").then_some(()))?;
    let _busy = postgres.load(&["-c", "1"])?;
    let (began, mut command) = (Instant::now(), Command::new(&bench.reopt));
    let mut agent =
        Job::start(command.args(["agent", "--config"]).arg(&config), &scratch.join("agent.log"), Signal::SIGTERM)?;
    let processes = postgres.family()?.len();
    let has_all = |job: &Job| (job.log().matches(r#""event":"optimized""#).count() >= processes).then_some(());
    agent.wait_for("all are optimized", has_all)?;
    row(
        &format!("the agent optimizes {processes} processes, from cold"),
        format!("{:.0} s", began.elapsed().as_secs_f64()),
    );
    let (began, before) = (Instant::now(), optimizer::cpu_seconds(agent.pid())?);
    std::thread::sleep(bench.time * 3);
    let share = (optimizer::cpu_seconds(agent.pid())? - before) / began.elapsed().as_secs_f64() * 100.0;
    let peak = optimizer::peak_megabytes(agent.pid())?;
    row("then it uses", format!("{share:.1}% of a CPU, and has never passed {peak:.0} MB"));
    let began = Instant::now();
    agent.signal(Signal::SIGTERM).and_then(|()| agent.wait_for_success())?;
    row("and restores them in", format!("{:.1} s", began.elapsed().as_secs_f64()));
    postgres.ensure_restored().map(drop)
}

pub fn run(bench: &Bench, parts: &[Part]) -> Result<()> {
    Workload::Postgres.stock(bench.sh)?;
    println!("| families, warm starts and the agent | result |\n|---|---|");
    for part in parts {
        let scratch = bench.sh.create_temp_dir()?;
        match part {
            Part::Pgbench => pgbench(bench, scratch.path()),
            Part::WarmPostgres => warm_postgres(bench, scratch.path()),
            Part::WarmClang => warm_clang(bench, scratch.path()),
            Part::Agent => agent(bench, scratch.path()),
        }?;
    }
    Ok(())
}
