//! `cargo xtask disturbance`: measures what `reopt` costs its target. It needs a quiet machine.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use nix::sys::signal::Signal;
use procfs::{CurrentSI, KernelStats};
use xshell::{Shell, cmd};

use crate::job::Job;
use crate::shop::{self, Comparison, Shop};
use crate::{host, packages};

const ATTACHES: u32 = 3;
/// The time over which `--max-overhead` holds.
const WINDOW: Duration = Duration::from_secs(5);
const TURNS: u32 = 15;
const LONG_TURN: Duration = Duration::from_millis(300);
const KILL_MILLISECONDS: [u64; 4] = [200, 400, 700, 1000];

/// Measure pauses, the cost of profiling, the speed after reopt is killed, and how soon it rolls back
#[derive(clap::Args)]
pub struct Args {
    /// [default: all]
    parts: Vec<Part>,
    /// The programs, once they are built and we are root
    #[arg(long, hide = true)]
    rigged: Option<PathBuf>,
    #[arg(long, hide = true, requires_all = ["shop", "rigged"])]
    reopt: Option<PathBuf>,
    #[arg(long, hide = true)]
    shop: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Pauses,
    Overhead,
    Kill,
    Rollback,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    let (Some(reopt), Some(rigged), Some(shop)) = (&args.reopt, &args.rigged, &args.shop) else {
        packages::install(sh, &["gcc", "libc6-dev"])?;
        let built = [
            ("--reopt", host::build_reopt(sh)?),
            ("--rigged", host::build_rigged(sh)?),
            ("--shop", shop::build(sh, "gcc", "gcc", &[])?),
        ];
        return host::run_again_as_root(sh, &built);
    };
    let dir = tempfile::tempdir()?;
    let bench = Bench { sh, reopt, shop, dir: dir.path() };
    let parts = if args.parts.is_empty() { Part::value_variants() } else { &args.parts };
    parts.iter().try_for_each(|part| match part {
        Part::Pauses => [64, 500].into_iter().try_for_each(|threads| bench.pauses(threads)),
        Part::Overhead => ["10%", "3%"].into_iter().try_for_each(|limit| bench.overhead(limit)),
        Part::Kill => KILL_MILLISECONDS.into_iter().try_for_each(|delay| bench.kill(Duration::from_millis(delay))),
        Part::Rollback => bench.rollback(rigged),
    })
}

/// How long this machine's processors have waited for the hypervisor. A thread cannot stop while its processor waits.
fn stolen_milliseconds() -> Result<f64> {
    Ok(KernelStats::current()?.total.steal_ms().unwrap_or(0) as f64)
}

struct Bench<'a> {
    sh: &'a Shell,
    reopt: &'a Path,
    shop: &'a Path,
    dir: &'a Path,
}

impl Bench<'_> {
    fn attach(&self, pid: u32, flags: &[&str]) -> Result<Job> {
        let mut command = Command::new(self.reopt);
        command.args(["attach", "-p", &pid.to_string()]).args(flags);
        Job::start(&mut command, &self.dir.join("reopt.log"), Signal::SIGKILL)
    }

    fn pauses(&self, threads: u32) -> Result<()> {
        let program = self.dir.join("crowd");
        cmd!(self.sh, "gcc -O2 -Wall -Werror -pthread xtask/src/disturbance/crowd.c -o {program}").quiet().run()?;
        let (mut pauses, mut longest, mut gap, mut untouched_gap) = (0, 0.0_f64, 0.0_f64, 0.0_f64);
        let (began, stolen_before) = (Instant::now(), stolen_milliseconds()?);
        for _ in 0..ATTACHES {
            // It ends when its input does.
            let mut command = Command::new(&program);
            let mut crowd = command.arg(threads.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
            let (pid, (mut input, output)) =
                (crowd.id(), crowd.stdin.take().zip(crowd.stdout.take()).context("it has no pipes")?);
            let mut answers = BufReader::new(output).lines();
            let mut longest_gap = move || -> Result<f64> {
                writeln!(input)?;
                Ok(answers.next().context("the target has died")??.parse::<f64>()? / 1e3)
            };
            longest_gap()?;
            thread::sleep(Duration::from_secs(1));
            untouched_gap = untouched_gap.max(longest_gap()?);
            let mut reopt = self.attach(pid, &["--json"])?;
            reopt.wait_for("it optimizes", |reopt| reopt.log().contains("reopt: optimized ").then_some(()))?;
            reopt.signal(Signal::SIGINT)?;
            reopt.wait_for_success()?;
            let log = reopt.log();
            let summary: serde_json::Value = serde_json::from_str(&log[log.find('{').context("no summary")?..])?;
            gap = gap.max(longest_gap()?);
            ensure!(summary["patches"].as_u64() > Some(0), "it was not optimized: {summary}");
            pauses += summary["pauses"].as_u64().context("the summary has no pauses")?;
            longest = longest.max(summary["longest_pause_seconds"].as_f64().context("it has no longest pause")? * 1e3);
            drop(longest_gap);
            ensure!(crowd.wait()?.success(), "the target has failed");
        }
        let stolen = (stolen_milliseconds()? - stolen_before) / began.elapsed().as_secs_f64();
        println!(
            "{threads} threads, optimized {ATTACHES} times: the longest of {pauses} pauses took {longest:.2} ms; the \
             busy thread's longest wait was {gap:.2} ms, and {untouched_gap:.2} ms before the attach; the \
             hypervisor took {stolen:.0} ms of CPU time a second"
        );
        Ok(())
    }

    fn twins(&self) -> Result<(Shop, Shop)> {
        Ok((Shop::start_pinned(self.sh, self.shop)?, Shop::start_pinned(self.sh, self.shop)?))
    }

    /// The target works for most of the time until it is optimized, and a twin shows in between what it could have done.
    fn overhead(&self, limit: &str) -> Result<()> {
        let ((mut twin, mut target), mut turns) = (self.twins()?, Vec::new());
        let (attached, mut reopt) = (Instant::now(), self.attach(target.pid(), &["--max-overhead", limit])?);
        let mut usual = twin.throughput()?;
        while !reopt.log().contains("reopt: optimized ") {
            reopt.ensure_alive()?;
            let began = Instant::now();
            let speed = target.throughput_for(LONG_TURN)?;
            let (lasted, before) = (began.elapsed(), std::mem::replace(&mut usual, twin.throughput()?));
            turns.push((began, lasted.as_secs_f64() * (1.0 - speed * 2.0 / (before + usual))));
        }
        let profiling = attached.elapsed().as_secs_f64();
        let lost_from = |start: Instant| {
            turns.iter().filter(|(at, _)| (start..start + WINDOW).contains(at)).map(|(_, lost)| lost).sum::<f64>()
        };
        let loss = turns.iter().map(|(at, _)| lost_from(*at)).fold(0.0, f64::max) / WINDOW.as_secs_f64() * 100.0;
        println!("--max-overhead {limit}: optimized after {profiling:.1} s; the worst 5 s lost {loss:.1}%");
        reopt.signal(Signal::SIGINT)?;
        reopt.wait_for_success()
    }

    /// Kills `reopt` when it has been counting for `delay`.
    fn kill(&self, delay: Duration) -> Result<()> {
        let (mut twin, mut target) = self.twins()?;
        let mut reopt = self.attach(target.pid(), &[])?;
        target.work_until(&mut reopt, "reopt: counting ")?;
        target.throughput_for(delay)?;
        ensure!(reopt.kill()?, "reopt had ended");
        let stage = if reopt.log().contains("reopt: optimized ") { "after" } else { "into" };
        target.throughput_for(Duration::from_secs(1))?;
        let speed = Comparison::measure(&mut twin, &mut target, TURNS)?.speed_up();
        let (reopt, pid) = (self.reopt, target.pid().to_string());
        let restored = cmd!(self.sh, "{reopt} detach -p {pid}").quiet().read()?;
        ensure!(restored.contains("removed"), "reopt was killed before it had patched anything");
        println!("kill -9 {delay:?} {stage} counting: {speed:.2}x of an untouched twin within 5 s. {restored}");
        Ok(())
    }

    fn rollback(&self, rigged: &Path) -> Result<()> {
        let (mut target, began, mut command) = (Shop::start(self.shop)?, Instant::now(), Command::new(rigged));
        command.args(["attach", "-p", &target.pid().to_string()]).env("REOPT_BAD_LAYOUT", "1");
        let mut reopt = Job::start(&mut command, &self.dir.join("reopt.log"), Signal::SIGINT)?;
        target.work_until(&mut reopt, "reopt: optimized ")?;
        let installed = Instant::now();
        target.work_until(&mut reopt, "reopt: rolled back ")?;
        let (lasted, all) = (installed.elapsed().as_secs_f64(), began.elapsed().as_secs_f64());
        println!("a layout that runs backward: rolled back after {lasted:.1} s, {all:.1} s after the attach");
        Ok(())
    }
}
