//! `cargo xtask torture`: attaches to real programs, optimizes them and leaves again, as fast as it can, while they
//! check their own results.

mod cycle;
mod mariadb;
mod nginx;
mod postgres;
mod redis;
mod standalone;
pub mod victim;

use std::fs::{self, Permissions};
use std::num::NonZeroUsize;
use std::os::unix::fs::PermissionsExt;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use tempfile::TempDir;
use xshell::Shell;

use self::cycle::{Attacker, Tally, Verdict};
use self::victim::Victim;
use crate::host;

/// A program that must be refused is tried this often.
const REFUSALS: u32 = 3;
/// A workload that needs more restarts than this to make one more cycle or kill is not being optimized.
const MAX_BARREN_LIVES: u32 = 3;

/// Cycle attach, instrument, optimize, evict and detach against programs that check themselves
#[derive(clap::Args)]
pub struct Args {
    /// Cycles that install optimized code, shared among the workloads
    #[arg(long, default_value_t = 300)]
    cycles: u32,
    /// Times that reopt is ended by SIGKILL, shared among the workloads
    #[arg(long, default_value_t = 30)]
    kills: u32,
    /// Decides the order of events and every delay [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// How many workloads run at a time
    #[arg(long, default_value = "1")]
    jobs: NonZeroUsize,
    /// [default: all]
    workloads: Vec<Name>,
    /// The binary, once it is built and we are root
    #[arg(long, hide = true)]
    reopt: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Name {
    Python,
    Postgres,
    Mariadb,
    Redis,
    Nginx,
    Rust,
    Go,
    Java,
    Node,
}

/// A running program under load. Dropping it ends all its processes.
trait Workload {
    /// The process to attach to now. Fails if the program or its load has ended.
    fn target(&mut self) -> Result<u32>;

    /// Whether targets end in the normal course of things.
    fn replaces_targets(&self) -> bool {
        false
    }

    /// Stops the load, and checks all that the program has done.
    fn finish(self: Box<Self>) -> Result<()>;
}

/// Starts a prepared workload in an empty folder, with a seed.
type Starter<'a> = Box<dyn Fn(&Path, u64) -> Result<Box<dyn Workload + 'a>> + 'a>;

impl Name {
    /// Installs and builds what it needs, in `dir`.
    fn prepare<'a>(self, sh: &'a Shell, dir: &Path) -> Result<Starter<'a>> {
        match self {
            Self::Python => standalone::python(sh),
            Self::Postgres => postgres::prepare(sh, dir),
            Self::Mariadb => mariadb::prepare(sh),
            Self::Redis => redis::prepare(sh),
            Self::Nginx => nginx::prepare(sh),
            Self::Rust => standalone::rust(sh, dir),
            Self::Go => standalone::go(sh, dir),
            Self::Java => standalone::java(sh, dir),
            Self::Node => standalone::node(sh),
        }
    }

    /// Its part of the cycles and kills, which gives each workload about the same time.
    fn share(self) -> u32 {
        match self {
            Self::Python | Self::Postgres | Self::Mariadb => 1,
            Self::Redis | Self::Nginx => 2,
            Self::Rust => 4,
            Self::Go | Self::Java | Self::Node => 0,
        }
    }

    /// What `reopt` must say, if it must refuse all or part of the program.
    fn refusal(self) -> Option<&'static str> {
        match self {
            Self::Go => Some("Go runtime"),
            Self::Java => Some("Java runtime"),
            Self::Node => Some("its runtime looks up"),
            _ => None,
        }
    }
}

pub fn install(sh: &Shell) -> Result<()> {
    // These two would only be compiled, and then thrown away.
    let mut names = Name::value_variants().iter().filter(|name| !matches!(name, Name::Rust | Name::Go));
    names.try_for_each(|name| name.prepare(sh, tempfile::tempdir()?.path()).map(drop))
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    let Some(reopt) = &args.reopt else {
        return host::run_again_as_root(sh, &[("--reopt", host::build_with_checks(sh)?)]);
    };
    let seed = args.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    let names = if args.workloads.is_empty() { Name::value_variants() } else { &args.workloads };
    let shares = names.iter().map(|name| name.share()).sum::<u32>().max(1);
    println!("seed {seed}\n{:<10}{} {:>8}", "", Tally::HEADING, "seconds");
    let waiting = Mutex::new(names.iter());
    let lane = || -> Result<Tally> {
        let (sh, mut total) = (host::shell()?, Tally::default());
        loop {
            // Only one at a time may install packages.
            let mut waiting = waiting.lock().unwrap_or_else(PoisonError::into_inner);
            let Some(&name) = waiting.next() else { return Ok(total) };
            let dir = tempfile::Builder::new().prefix("reopt-torture-").tempdir()?;
            // Servers that will not run as root must reach their files.
            fs::set_permissions(&dir, Permissions::from_mode(0o755))?;
            let start = name.prepare(&sh, dir.path())?;
            drop(waiting);
            let quota = [args.cycles, args.kills].map(|all| all.saturating_mul(name.share()).div_ceil(shares));
            total.add(&try_one(name, &start, dir, reopt, seed, quota.into())?);
        }
    };
    let mut total = Tally::default();
    thread::scope(|scope| {
        let lanes: Vec<_> = (0..args.jobs.get()).map(|_| scope.spawn(lane)).collect();
        let mut outcomes = lanes.into_iter().map(|lane| lane.join().unwrap_or_else(|panic| resume_unwind(panic)));
        outcomes.try_for_each(|outcome| outcome.map(|tally| total.add(&tally)))
    })?;
    println!("{:<10}{total}\nNo crash, hang or changed result.", "total");
    Ok(())
}

fn try_one(name: Name, start: &Starter, dir: TempDir, reopt: &Path, seed: u64, quota: (u32, u32)) -> Result<Tally> {
    let (began, mut attacker) = (Instant::now(), Attacker::new(reopt, dir.path(), seed ^ (name as u64) << 32));
    let outcome = match name.refusal() {
        Some(reason) => expect_refusals(start, dir.path(), &mut attacker, reason),
        None => torment(start, dir.path(), &mut attacker, quota),
    };
    let label = format!("{name:?}").to_lowercase();
    println!("{label:<10}{} {:>8.1}", attacker.tally, began.elapsed().as_secs_f64());
    outcome.with_context(|| format!("{label} failed with seed {seed}; its files are in {}", dir.keep().display()))?;
    Ok(attacker.tally)
}

/// Runs `attack` on a fresh instance of a workload, and then has that check itself.
fn one_life(
    start: &Starter,
    dir: &Path,
    attacker: &mut Attacker,
    attack: impl FnOnce(&mut Attacker, &mut dyn Workload) -> Result<()>,
) -> Result<()> {
    let home = dir.join("run");
    fs::create_dir(&home)?;
    let mut workload = start(&home, attacker.random.u64(..1_000_000))?;
    attacker.tally.starts += 1;
    let outcome = attack(attacker, workload.as_mut());
    // The program's own complaint says more than what we saw of it.
    match (outcome, workload.finish()) {
        (Err(seen), Err(said)) => Err(said.context(format!("{seen:#}"))),
        (seen, said) => seen.and(said),
    }?;
    Ok(fs::remove_dir_all(home)?)
}

fn torment(start: &Starter, dir: &Path, attacker: &mut Attacker, (cycles, kills): (u32, u32)) -> Result<()> {
    let left = |tally: &Tally| (cycles.saturating_sub(tally.cycles), kills.saturating_sub(tally.kills));
    let mut barren = 0;
    while left(&attacker.tally) != (0, 0) {
        let before = left(&attacker.tally);
        one_life(start, dir, attacker, |attacker, workload| {
            loop {
                let (cycles, kills) = left(&attacker.tally);
                if cycles + kills == 0 {
                    return Ok(());
                }
                let victim = Victim(workload.target()?);
                let kill = attacker.random.u32(..cycles + kills) < kills;
                match if kill { attacker.kill(victim) } else { attacker.cycle(victim) } {
                    Ok(Verdict::Full) => return Ok(()),
                    Ok(Verdict::Room) => {}
                    Err(error) if workload.replaces_targets() && victim.has_ended() => attacker.excuse(error)?,
                    Err(error) => return Err(error),
                }
            }
        })?;
        barren = if left(&attacker.tally) == before { barren + 1 } else { 0 };
        ensure!(barren < MAX_BARREN_LIVES, "the memory cap is reached before any code is installed");
    }
    Ok(())
}

fn expect_refusals(start: &Starter, dir: &Path, attacker: &mut Attacker, reason: &str) -> Result<()> {
    one_life(start, dir, attacker, |attacker, workload| {
        (0..REFUSALS).try_for_each(|_| attacker.expect_refusal(Victim(workload.target()?), reason))
    })
}
