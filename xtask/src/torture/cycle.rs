//! One visit of `reopt` to a process, ended in one of several ways, and the checks that follow it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;

use super::victim::Victim;
use crate::host;
use crate::job::Job;

/// The shipped logic with very short time constants.
const TUNING: &str = "tests/tuning/restless.toml";
/// After this many visits in a row that installed nothing, the torture would prove nothing.
const MAX_IN_VAIN: u32 = 100;

#[derive(Default)]
pub struct Tally {
    /// Visits that installed optimized code and took it out again.
    pub cycles: u32,
    /// Traces that those visits evicted for newer ones.
    evicted: u32,
    /// Visits that ended before they had installed any.
    cut_short: u32,
    pub kills: u32,
    /// Kills just after which there were patches.
    patched: u32,
    refused: u32,
    pub starts: u32,
}

impl Tally {
    pub const HEADING: &str = "   cycles  evicted cut short    kills  patched  refused   starts";

    pub fn add(&mut self, other: &Self) {
        self.cycles += other.cycles;
        self.evicted += other.evicted;
        self.cut_short += other.cut_short;
        self.kills += other.kills;
        self.patched += other.patched;
        self.refused += other.refused;
        self.starts += other.starts;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { cycles, evicted, cut_short, kills, patched, refused, starts } = self;
        write!(out, "{cycles:>9}{evicted:>9}{cut_short:>10}{kills:>9}{patched:>9}{refused:>9}{starts:>9}")
    }
}

/// Whether the process can take more of `reopt`'s memory.
pub enum Verdict {
    Room,
    Full,
}

/// `reopt` has failed in a way that the end of its target does not excuse.
#[derive(Debug)]
struct Broken(String);

impl fmt::Display for Broken {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "reopt is broken: {}", self.0)
    }
}

impl std::error::Error for Broken {}

pub struct Attacker {
    reopt: PathBuf,
    dir: PathBuf,
    pub random: fastrand::Rng,
    pub tally: Tally,
    /// How long it has lately taken to install optimized code, and to detach.
    attach_time: Duration,
    detach_time: Duration,
    in_vain: u32,
}

impl Attacker {
    pub fn new(reopt: &Path, dir: &Path, seed: u64) -> Self {
        Self {
            reopt: reopt.into(),
            dir: dir.into(),
            random: fastrand::Rng::with_seed(seed),
            tally: Tally::default(),
            attach_time: Duration::from_millis(500),
            detach_time: Duration::from_millis(10),
            in_vain: 0,
        }
    }

    /// Either `--keep` and then `reopt detach`, or an attach that leaves by itself at a random moment.
    pub fn cycle(&mut self, victim: Victim) -> Result<Verdict> {
        let (began, keep) = (Instant::now(), self.random.u32(..4) > 0);
        let duration = self.attach_time.mul_f64(0.5 + self.random.f64() * 2.5);
        let log = finish(self.attach(victim, (!keep).then_some(duration))?)?;
        if keep {
            self.attach_time = (self.attach_time * 3 + began.elapsed()) / 4;
            sleep(self.attach_time.mul_f64(self.random.f64() / 4.0));
        }
        let said = log.lines().any(|line| line.starts_with("reopt: optimized ") && !line.contains(" 0 patch"));
        let installed = said && (!keep || victim.is_patched()?);
        if keep {
            self.detach(victim)?;
        }
        victim.ensure_restored().with_context(|| format!("after:\n{log}"))?;
        if installed {
            (self.tally.cycles, self.in_vain) = (self.tally.cycles + 1, 0);
            let evicted = |line: &str| line.strip_prefix("  evicted")?.split_whitespace().next()?.parse::<u32>().ok();
            self.tally.evicted += log.lines().find_map(evicted).unwrap_or(0);
        } else {
            self.count_in_vain(&log)?;
        }
        Ok(if is_full(&log) { Verdict::Full } else { Verdict::Room })
    }

    /// Kills `reopt attach` at a random moment, or else the `reopt detach` after it.
    pub fn kill(&mut self, victim: Victim) -> Result<Verdict> {
        let (mut job, delay) = if self.random.u32(..5) == 0 {
            if is_full(&finish(self.attach(victim, None)?)?) {
                return self.detach(victim).map(|()| Verdict::Full);
            }
            (self.start(&["detach", "-p", &victim.0.to_string()])?, self.detach_time)
        } else {
            (self.attach(victim, Some(self.attach_time.mul_f64(1.25)))?, self.attach_time.mul_f64(1.5))
        };
        sleep(delay.mul_f64(self.random.f64()));
        let killed = job.kill()?;
        let log = if killed { job.log() } else { finish(job)? };
        victim.ensure_let_go().with_context(|| format!("after:\n{log}"))?;
        let patched = victim.is_patched()?;
        sleep(self.attach_time.mul_f64(self.random.f64() / 2.0));
        self.detach(victim)?;
        victim.ensure_restored().with_context(|| format!("after a kill during:\n{log}"))?;
        self.tally.kills += u32::from(killed);
        self.tally.patched += u32::from(killed && patched);
        Ok(if is_full(&log) { Verdict::Full } else { Verdict::Room })
    }

    /// The reason may end the attach, or be among those for which code was skipped.
    pub fn expect_refusal(&mut self, victim: Victim, reason: &str) -> Result<()> {
        let mut job = self.attach(victim, None)?;
        let (status, log) = (job.wait()?, job.log());
        ensure!(matches!(status.code(), Some(0 | 1)) && log.contains(reason), "no refusal for {reason:?}:\n{log}");
        ensure!(status.success() || !victim.is_patched()?, "a refused process was patched:\n{log}");
        sleep(self.attach_time);
        self.detach(victim)?;
        self.tally.refused += 1;
        victim.ensure_restored()
    }

    /// Passes over an error that the normal end of the target explains.
    pub fn excuse(&mut self, error: anyhow::Error) -> Result<()> {
        if error.is::<Broken>() { Err(error) } else { self.count_in_vain(&format!("{error:#}")) }
    }

    fn count_in_vain(&mut self, log: &str) -> Result<()> {
        self.tally.cut_short += 1;
        self.in_vain += 1;
        ensure!(self.in_vain < MAX_IN_VAIN, "{MAX_IN_VAIN} attaches in a row installed nothing; the last:\n{log}");
        Ok(())
    }

    /// With no `duration`, it exits as soon as it has installed and tried optimized code, and leaves that running.
    fn attach(&mut self, victim: Victim, duration: Option<Duration>) -> Result<Job> {
        let ending = duration.map_or("--keep".into(), |duration| format!("--duration={}us", duration.as_micros()));
        let pid = victim.0.to_string();
        // More samples lead to more copied code, and to a slower cycle.
        let freq = if self.random.u32(..8) == 0 { "--freq=19997" } else { "--freq=1999" };
        let cache = format!("--cache-size={}K", 4 << self.random.u32(..8));
        // Keeping to the usual limit makes a cycle ten times as long, nearly all of it rests.
        let overhead = if self.random.u32(..32) == 0 { "--max-overhead=10%" } else { "--max-overhead=100%" };
        // A constant metric has the code kept, whatever it gains.
        let metric = duration.is_none().then_some("--metric-command=echo 1");
        self.start(&[&["attach", "-p", &pid, "--wait", freq, overhead, &cache, &ending], metric.as_slice()].concat())
    }

    fn detach(&mut self, victim: Victim) -> Result<()> {
        let began = Instant::now();
        finish(self.start(&["detach", "-p", &victim.0.to_string()])?)?;
        self.detach_time = (self.detach_time * 3 + began.elapsed()) / 4;
        Ok(())
    }

    fn start(&self, arguments: &[&str]) -> Result<Job> {
        let mut command = Command::new(&self.reopt);
        command.args(arguments).env("REOPT_TUNING", host::root().join(TUNING));
        Job::start(&mut command, &self.dir.join("reopt.log"), Signal::SIGKILL)
    }
}

fn is_full(log: &str) -> bool {
    log.contains("--max-memory")
}

/// Returns all that `reopt` printed, unless it failed for another reason than the memory cap.
fn finish(mut job: Job) -> Result<String> {
    let status = job.wait().map_err(|error| Broken(format!("{error:#}")))?;
    let log = job.log();
    if !matches!(status.code(), Some(0 | 1)) || log.contains(crate::job::BUG) {
        bail!(Broken(format!("it ended with {status}:\n{log}")));
    }
    ensure!(status.success() || is_full(&log), "reopt failed:\n{log}");
    Ok(log)
}
