//! `reopt` on the distribution's binaries: the speed-up, and what it costs.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::optimizer::{self, Optimizer, Summary};
use super::plot;
use super::race::{self, Runner, geometric_mean, median};
use super::section::{Bench, Report, Section, Table, cells};
use super::workloads::Workload;

pub const SECTION: Section = Section { name: "stock", title: "Stock programs", prepare, measure };
/// The net speed-up covers this many times `--seconds`, from the attach on.
pub const NET_TIMES: u32 = 6;
const CHART: &str = "speed-ups.svg";

pub struct Run {
    pub settled: f64,
    pub net: f64,
    /// Of the process's own working time.
    seconds_to_install: f64,
    cpu_seconds_to_settle: f64,
    settled_cpu_share: f64,
    peak_megabytes: f64,
    summary: Summary,
}

pub fn prepare(bench: &Bench) -> Result<()> {
    bench.workloads.iter().try_for_each(|workload| workload.stock(bench.sh).map(drop))
}

pub fn one_run(bench: &Bench, workload: Workload, program: &Path) -> Result<Run> {
    let scratch = bench.sh.create_temp_dir()?;
    let start = || Runner::start(workload.program(bench.sh, program, scratch.path())?);
    let mut pair = [start()?, start()?];
    race::lap(&mut pair)?;
    pair.iter_mut().for_each(|runner| runner.busy = Duration::ZERO);
    let (attached, mut reopt) = (Instant::now(), Optimizer::attach(&bench.reopt, pair[1].pid(), &[], scratch.path())?);
    let (mut net, mut seconds_to_install, mut cpu_seconds_to_settle) = (f64::NAN, 0.0, 0.0);
    loop {
        let (is_early, is_settled) = (attached.elapsed() < bench.time * NET_TIMES, reopt.is_settled()?);
        if is_settled && !is_early {
            break;
        }
        race::lap(&mut pair)?;
        if is_early {
            net = pair[0].busy.div_duration_f64(pair[1].busy);
        }
        if !is_settled {
            cpu_seconds_to_settle = optimizer::cpu_seconds(reopt.pid())?;
        }
        if reopt.stage() < optimizer::Stage::Trial {
            seconds_to_install = pair[1].busy.as_secs_f64();
        }
    }
    let (began, cpu) = (Instant::now(), optimizer::cpu_seconds(reopt.pid())?);
    let settled = race::measure(&mut pair, bench.time)?[0];
    let settled_cpu_share = (optimizer::cpu_seconds(reopt.pid())? - cpu) / began.elapsed().as_secs_f64();
    let (peak_megabytes, summary) = (optimizer::peak_megabytes(reopt.pid())?, reopt.stop()?);
    race::lap(&mut pair)?;
    Ok(Run { settled, net, seconds_to_install, cpu_seconds_to_settle, settled_cpu_share, peak_megabytes, summary })
}

fn measure(bench: &Bench) -> Result<Report> {
    let net_seconds = (bench.time * NET_TIMES).as_secs();
    let mut gains =
        Table::new(&format!("Program | Its work | Settled | Net, first {net_seconds} s | `reopt`'s own estimate"));
    let mut costs = Table::new(
        "Program | Optimized after | Pauses | Longest pause | Code copied | Memory added \
         | `reopt`'s CPU until settled | Once settled | Its peak memory",
    );
    let (mut bars, mut nets) = (Vec::new(), Vec::new());
    for &workload in &bench.workloads {
        let (name, program) = (workload.name(), workload.stock(bench.sh)?);
        let runs = (0..bench.repeat).map(|_| one_run(bench, workload, &program)).collect::<Result<Vec<_>>>()?;
        let usual = |figure: fn(&Run) -> f64| median(runs.iter().map(figure));
        let (settled, net) = (usual(|run| run.settled), usual(|run| run.net));
        let estimate = median(runs.iter().filter_map(|run| Some(run.summary.speedup.as_ref()?.estimate)));
        let estimate = if estimate.is_nan() { "none".to_owned() } else { cells([estimate]) };
        gains.row(format!("{name} | {} | {} | {estimate}", workload.description(), cells([settled, net])));
        costs.row(format!(
            "{name} | {:.1} s | {} | {:.2} ms | {:.0} KB | {:.0} MB | {:.1} s | {:.1}% | {:.0} MB",
            usual(|run| run.seconds_to_install),
            usual(|run| run.summary.pauses as f64),
            runs.iter().map(|run| run.summary.longest_pause_seconds * 1e3).fold(0.0, f64::max),
            usual(|run| run.summary.bytes_copied as f64 / 1024.0),
            usual(|run| run.summary.memory_added_bytes as f64 / 1_048_576.0),
            usual(|run| run.cpu_seconds_to_settle),
            usual(|run| run.settled_cpu_share * 100.0),
            usual(|run| run.peak_megabytes),
        ));
        bars.push((name, settled));
        nets.push(net);
    }
    let means = [geometric_mean(bars.iter().map(|bar| bar.1)), geometric_mean(nets.into_iter())];
    gains.row(format!("Geometric mean | | {} |", cells(means)));
    bench.sh.write_file(bench.page.with_file_name(CHART), plot::bars(&bars))?;
    Ok(Report::new(
        format!("![Settled speed-up by program]({CHART})\n\n{gains}\n\n{costs}"),
        "The programs and libraries are the distribution's packages, and the Verilator model is built with `-O2`. A \
         process and its twin take turns on one CPU, a round of work at a time, and every answer must be identical. \
         `reopt` runs on the other CPUs. *Net* is the ratio of their total times from the attach on, so it pays for \
         counting and trials. *Settled* is the median ratio after that, and after the first verdict. A later \
         round can still be under way then, which shows in `reopt`'s CPU. *Optimized \
         after* is in the process's own working time. Each program repeats one round, unlike [those \
         below](#loads-that-never-repeat). Fresh processes differ by several percent, so use `--repeat 3` before drawing a conclusion \
         from a small difference.",
    ))
}
