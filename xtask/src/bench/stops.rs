//! What an attach does to the threads of a process in which nearly all of them sleep.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use procfs::process::Process;

use super::machine::stolen_milliseconds;
use super::optimizer::{Optimizer, Stage};
use super::section::{Bench, Report, Section, Table};
use super::workloads;

pub const SECTION: Section =
    Section { name: "stops", title: "Stops", prepare: |bench| build(bench).map(drop), measure };
const SLEEPERS: usize = 2000;
/// The attach lasts this many times `--seconds`.
const ATTACH_TIMES: u32 = 12;
/// For a thread to go back to sleep.
const REST: Duration = Duration::from_millis(500);

fn build(bench: &Bench) -> Result<PathBuf> {
    workloads::kernel(bench.sh, "sleepers", &["-pthread"])
}

/// A running `kernels/sleepers.c`. It ends when its input does.
struct Sleepers {
    child: Child,
    answers: BufReader<ChildStdout>,
}

/// How often the kernel has switched threads out.
struct Switches {
    /// Whether by choice or not, for each thread.
    sleepers: BTreeMap<i32, u64>,
    /// By choice only. It makes no call that blocks.
    busy: u64,
}

impl Sleepers {
    fn start(bench: &Bench) -> Result<Self> {
        let mut command = Command::new(build(bench)?);
        let mut child = command.arg(SLEEPERS.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        Ok(Self { answers: BufReader::new(child.stdout.take().context("it has no output")?), child })
    }

    /// The longest that the busy thread has gone without running since the last call.
    fn longest_gap_milliseconds(&mut self) -> Result<f64> {
        writeln!(self.child.stdin.as_ref().context("it has no input")?)?;
        let mut answer = String::new();
        self.answers.read_line(&mut answer)?;
        Ok(answer.trim().parse::<f64>().context("the process has died")? / 1e3)
    }

    fn switches(&self) -> Result<Switches> {
        let (mut sleepers, mut busy) = (BTreeMap::new(), None);
        for thread in Process::new(self.child.id() as i32)?.tasks()? {
            let status = thread?.status()?;
            let counts = status.voluntary_ctxt_switches.zip(status.nonvoluntary_ctxt_switches);
            let (chosen, forced) = counts.context("the kernel counts no context switches")?;
            match status.name.as_str() {
                "busy" => busy = Some(chosen),
                _ => drop(sleepers.insert(status.pid, chosen + forced)),
            }
        }
        ensure!(sleepers.len() == SLEEPERS, "{} threads sleep, and not {SLEEPERS}", sleepers.len());
        Ok(Switches { sleepers, busy: busy.context("no thread is busy")? })
    }
}

fn measure(bench: &Bench) -> Result<Report> {
    let (mut process, scratch, time) =
        (Sleepers::start(bench)?, bench.sh.create_temp_dir()?, bench.time * ATTACH_TIMES);
    process.longest_gap_milliseconds()?;
    sleep(time);
    let untouched_gap = process.longest_gap_milliseconds()?;
    sleep(REST);

    let (before, stolen_before) = (process.switches()?, stolen_milliseconds()?);
    let reopt = Optimizer::attach(&bench.reopt, process.child.id(), &[], scratch.path())?;
    sleep(time);
    ensure!(reopt.stage() >= Stage::Trial, "reopt installed no code");
    let summary = reopt.stop()?;
    let (after, stolen) = (process.switches()?, stolen_milliseconds()? - stolen_before);
    let gap = process.longest_gap_milliseconds()?;
    ensure!(process.child.wait()?.success(), "the process has failed");

    let woken = after.sleepers.iter().filter(|&(thread, count)| before.sleepers.get(thread) != Some(count)).count();
    let mut table = Table::new(&format!("In an attach of {} s | Result", time.as_secs()));
    table.row(format!("Sleeping threads that woke | {woken} of {SLEEPERS}"));
    table.row(format!("Pauses | {}", summary.pauses));
    table.row(format!("Longest pause | {:.2} ms", summary.longest_pause_seconds * 1e3));
    table.row(format!("Times that the busy thread blocked, by the kernel's count | {}", after.busy - before.busy));
    table.row(format!(
        "Its longest wait, for any reason | {gap:.2} ms, and {untouched_gap:.2} ms with nothing attached"
    ));
    table.row(format!("CPU time that the hypervisor took | {stolen} ms"));
    Ok(Report::new(
        table,
        "In `xtask/kernels/sleepers.c` one thread formats and parses numbers, and the others block in system calls. The \
         attach must install code, and ends with Ctrl-C. A thread woke if its count of context switches changed. The \
         pauses are those of `attach --json`; in one pause the kernel can block the thread more than once. The busy \
         thread times its own waits, which include preemption, also for as long again before the attach.",
    ))
}
