//! `cargo xtask disturbance`: measures what `reopt` costs its target. It needs a quiet machine.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use nix::sys::signal::Signal;
use xshell::{Shell, cmd};

use crate::job::Job;
use crate::shop::{self, Comparison, Shop};
use crate::{host, packages};

const ATTACHES: u32 = 3;
/// The time over which `--max-overhead` holds, and after which a killed `reopt` must cost next to nothing.
const WINDOW: Duration = Duration::from_secs(5);
const TURNS: u32 = 15;

/// Measure pauses, the cost of profiling, and the speed after reopt is killed
#[derive(clap::Args)]
pub struct Args {
    /// [default: all]
    parts: Vec<Part>,
    /// The two programs, once they are built and we are root
    #[arg(long, hide = true, requires = "shop")]
    reopt: Option<PathBuf>,
    #[arg(long, hide = true)]
    shop: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Pauses,
    Overhead,
    Kill,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    let (Some(reopt), Some(shop)) = (&args.reopt, &args.shop) else {
        packages::install(sh, &["gcc", "libc6-dev"])?;
        let built = [("--reopt", host::build_reopt(sh)?), ("--shop", shop::build(sh, "gcc", "gcc", &[])?)];
        return host::run_again_as_root(sh, &built);
    };
    let dir = tempfile::tempdir()?;
    let bench = Bench { sh, reopt, shop, dir: dir.path() };
    let parts = if args.parts.is_empty() { Part::value_variants() } else { &args.parts };
    parts.iter().try_for_each(|part| match part {
        Part::Pauses => [64, 500].into_iter().try_for_each(|threads| bench.pauses(threads)),
        Part::Overhead => ["10%", "3%"].into_iter().try_for_each(|limit| bench.overhead(limit)),
        Part::Kill => bench.kill(),
    })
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
        println!(
            "{threads} threads, optimized {ATTACHES} times: the longest of {pauses} pauses took {longest:.2} ms; the \
             busy thread's longest wait was {gap:.2} ms, and {untouched_gap:.2} ms before the attach"
        );
        Ok(())
    }

    /// The shop runs without a break, from a window before the attach until optimized code is installed.
    fn overhead(&self, limit: &str) -> Result<()> {
        let (mut shop, mut speeds) = (Shop::start(self.shop)?, Vec::new());
        let mut turn = |shop: &mut Shop| shop.throughput().map(|speed| speeds.push((Instant::now(), speed)));
        let began = Instant::now();
        while began.elapsed() < WINDOW {
            turn(&mut shop)?;
        }
        let (attached, mut reopt) = (Instant::now(), self.attach(shop.pid(), &["--max-overhead", limit])?);
        while !reopt.log().contains("reopt: optimized ") {
            reopt.ensure_alive()?;
            turn(&mut shop)?;
        }
        let profiling = attached.elapsed().as_secs_f64();
        let mean_until = |end: Instant| {
            let turns = speeds.iter().filter(|(at, _)| *at <= end && end - *at < WINDOW).map(|(_, speed)| speed);
            turns.clone().sum::<f64>() / turns.count() as f64
        };
        let worst =
            speeds.iter().filter(|(at, _)| *at > attached).map(|(at, _)| mean_until(*at)).fold(f64::MAX, f64::min);
        let loss = (1.0 - worst / mean_until(attached)) * 100.0;
        println!("--max-overhead {limit}: optimized after {profiling:.1} s; the worst 5 s lost {loss:.1}%");
        reopt.signal(Signal::SIGINT)?;
        reopt.wait_for_success()
    }

    /// Kills `reopt` a while into its counting, when the instrumented copy and its gates are in place.
    fn kill(&self) -> Result<()> {
        let (mut twin, mut target) = (Shop::start(self.shop)?, Shop::start(self.shop)?);
        let mut reopt = self.attach(target.pid(), &[])?;
        while !reopt.log().contains("reopt: counting ") {
            reopt.ensure_alive()?;
            target.throughput()?;
        }
        (0..3).try_for_each(|_| target.throughput().map(drop))?;
        ensure!(reopt.kill()? && !reopt.log().contains("reopt: optimized "), "reopt was not killed while profiling");
        let killed = Instant::now();
        while killed.elapsed() < WINDOW {
            target.throughput()?;
        }
        let speed = Comparison::measure(&mut twin, &mut target, TURNS)?.speed_up();
        let (reopt, pid) = (self.reopt, target.pid().to_string());
        let restored = cmd!(self.sh, "{reopt} detach -p {pid}").read()?;
        ensure!(restored.contains("removed"), "reopt was killed before it had patched anything");
        println!("5 s after kill -9 while profiling: {speed:.3}x of an untouched twin. {restored}");
        Ok(())
    }
}
