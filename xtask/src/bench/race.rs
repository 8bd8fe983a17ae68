//! Copies of a program that take turns on one CPU, so that drift in the machine's speed cancels.

use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::workloads::{Program, Request};

/// A command that will run on the CPU that is measured, or else on the others.
pub fn pinned(measured: bool) -> Command {
    let last = std::thread::available_parallelism().map_or(0, |cpus| cpus.get() - 1);
    on_cpus(&if measured { last.to_string() } else { format!("0-{}", last.saturating_sub(1)) })
}

pub fn on_cpus(list: &str) -> Command {
    let mut command = Command::new("taskset");
    command.args(["--cpu-list", list]);
    command
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

pub fn geometric_mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(f64::ln).sum::<f64>() / count).exp()
}

pub struct Runner {
    child: Child,
    request: Request,
    /// The number of its next round.
    pub rounds: u64,
    /// The time that its rounds have taken so far.
    pub busy: Duration,
}

impl Runner {
    pub fn start(program: Program) -> Result<Self> {
        let mut command = pinned(true);
        command.arg(&program.path).args(&program.arguments).env("PYTHONHASHSEED", "0").current_dir("/");
        if let Some(user) = program.user {
            command.uid(user).gid(user);
        }
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let mut runner = Self { child, request: program.request, rounds: 0, busy: Duration::ZERO };
        let first = program.setup.unwrap_or_else(|| (runner.request)(0));
        runner.ask(&first).with_context(|| format!("{} does not work", program.path.display()))?;
        Ok(runner)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Returns how long the round took, and the words of its answer.
    pub fn round(&mut self) -> Result<(f64, Vec<String>)> {
        self.rounds += 1;
        self.ask(&(self.request)(self.rounds - 1))
    }

    fn ask(&mut self, request: &str) -> Result<(f64, Vec<String>)> {
        let (Some(input), Some(output)) = (&mut self.child.stdin, &mut self.child.stdout) else { unreachable!() };
        let (began, request, mut answer) = (Instant::now(), request.as_bytes(), String::new());
        // Neither a request nor an answer need fit in a pipe.
        std::thread::scope(|scope| {
            scope.spawn(|| input.write_all(request));
            let mut chunk = vec![0; 1 << 16];
            while !answer.get(answer.len().saturating_sub(200)..).is_some_and(|tail| tail.contains("ROUND_END")) {
                let len = output.read(&mut chunk)?;
                ensure!(len > 0, "the program has ended");
                answer += &String::from_utf8_lossy(&chunk[..len]);
            }
            Ok(())
        })?;
        let took = began.elapsed();
        self.busy += took;
        // What follows the marker, such as a prompt, may come with this answer or with the next.
        let answer = answer.rsplit_once("ROUND_END").map_or("", |(before, _)| before);
        let words = answer[answer.find("backend>").unwrap_or(0)..].split_whitespace();
        Ok((took.as_secs_f64(), words.map(str::to_owned).collect()))
    }

    /// Lets it end by itself, as an instrumented build must in order to write its profile.
    pub fn finish(mut self) -> Result<()> {
        self.child.stdin = None;
        self.child.stdout.as_mut().map(|output| std::io::copy(output, &mut std::io::sink())).transpose()?;
        ensure!(self.child.wait()?.success(), "the program failed at its end");
        Ok(())
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// One round of each. Returns the speed of each of the others over that of the first.
pub fn lap(runners: &mut [Runner]) -> Result<Vec<f64>> {
    let rounds = runners.iter_mut().map(Runner::round).collect::<Result<Vec<_>>>()?;
    ensure!(rounds.iter().all(|(_, answer)| *answer == rounds[0].1), "the copies answered differently");
    Ok(rounds[1..].iter().map(|(seconds, _)| rounds[0].0 / seconds).collect())
}

/// The median of each speed-up over laps that give each runner about `time`.
pub fn measure(runners: &mut [Runner], time: Duration) -> Result<Vec<f64>> {
    let (began, mut laps) = (Instant::now(), Vec::new());
    while laps.is_empty() || began.elapsed() < time * runners.len() as u32 {
        laps.push(lap(runners)?);
    }
    Ok((0..runners.len() - 1).map(|index| median(laps.iter().map(|lap| lap[index]))).collect())
}

/// The median, over pairs of runs that alternate in order, of the second figure over the first.
pub fn paired(pairs: u64, mut one: impl FnMut(bool) -> Result<f64>) -> Result<f64> {
    let pair = |index: u64| {
        let is_swapped = index % 2 == 1;
        let (first, second) = (one(is_swapped)?, one(!is_swapped)?);
        Ok(if is_swapped { first / second } else { second / first })
    };
    (0..pairs).map(pair).collect::<Result<Vec<f64>>>().map(median)
}
