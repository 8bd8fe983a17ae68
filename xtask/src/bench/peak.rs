//! What the clients of a saturated server see, second by second, from the attach on and after a change of load.

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::race::median;
use super::section::{Bench, Report, Section, Table};
use super::servers::{self, Product, Second, Server, THREADS};
use crate::job::Job;

pub const SECTION: Section = Section { name: "peak", title: "At peak time", prepare: servers::install, measure };
/// In seconds: before the attach, after it, and on a second load.
const BEFORE: usize = 10;
const AFTER: usize = 40;
const CHANGED: usize = 25;
const WARM_UP: usize = 2;
const WINDOW: usize = 5;
const SETTLED: usize = 10;
/// The gain has come once every so many seconds have this share of it.
const GAIN_WINDOW: usize = 3;
const GAIN_SHARE: f64 = 0.8;

const READ_WRITE: &[&str] = &["oltp_read_write"];
const READ_ONLY: &[&str] = &["oltp_read_only", "--db-ps-mode=disable"];
const POINTS: &[&str] = &["oltp_point_select", "--db-ps-mode=disable"];
const RANGES: &[&str] = &["oltp_read_only", "--db-ps-mode=disable", "--point-selects=0"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Setting {
    Untouched,
    Attached(&'static [&'static str]),
    ChangeUnderAgent,
}

const FRUGAL: Setting = Setting::Attached(&["--max-overhead", "3%"]);
const ROWS: [(Product, Setting, &str); 7] = [
    (Product::MariaDB, Setting::Untouched, "Nothing attached"),
    (Product::MariaDB, Setting::Attached(&[]), "`attach`"),
    (Product::MariaDB, FRUGAL, "The same, `--max-overhead 3%`"),
    (Product::PostgreSQL, Setting::Untouched, "Nothing attached"),
    (Product::PostgreSQL, Setting::Attached(&[]), "`attach --children`"),
    (Product::PostgreSQL, FRUGAL, "The same, `--max-overhead 3%`"),
    (Product::PostgreSQL, Setting::ChangeUnderAgent, "The agent, after a change of load"),
];

#[derive(Debug, PartialEq)]
struct Dip {
    throughput: f64,
    p99: f64,
    gain_after: f64,
    settled: f64,
}

impl Dip {
    /// `ratios` are against the twin, and start `BEFORE` the attach. Those from `from` on are judged.
    fn of(ratios: &[Second], from: usize) -> Self {
        let scaled = |figure: fn(&Second) -> f64| -> Vec<f64> {
            let usual = median(ratios[WARM_UP..BEFORE].iter().map(figure));
            ratios[from..].iter().map(|second| figure(second) / usual).collect()
        };
        let means = |values: &[f64], len| -> Vec<f64> {
            values.windows(len).map(|window| window.iter().sum::<f64>() / len as f64).collect()
        };
        let (speeds, latencies) = (scaled(|second| second.throughput), scaled(|second| second.p99));
        let (early, late) = speeds.split_at(speeds.len() - SETTLED);
        let settled = median(late.iter().copied());
        let last_short = means(early, GAIN_WINDOW).iter().rposition(|&it| it < 1.0 + GAIN_SHARE * (settled - 1.0));
        Self {
            throughput: means(&speeds, WINDOW).into_iter().fold(f64::INFINITY, f64::min),
            p99: means(&latencies, WINDOW).into_iter().fold(0.0, f64::max),
            gain_after: last_short
                .map_or(0.0, |at| if at + GAIN_WINDOW == early.len() { f64::INFINITY } else { (at + 1) as f64 }),
            settled,
        }
    }
}

/// Waits for both clients, and returns the second's figures over the first's.
fn ratios(mut clients: [Job; 2], seconds: usize) -> Result<Vec<Second>> {
    clients.iter_mut().try_for_each(Job::wait_for_success)?;
    let [twin, ours] = clients.each_ref().map(|client| servers::reports(&client.log()));
    ensure!(twin.len().min(ours.len()) + 1 >= seconds, "sysbench has given too few reports");
    let ratio = |(twin, ours): (Second, Second)| Second {
        throughput: ours.throughput / twin.throughput,
        p99: ours.p99 / twin.p99,
    };
    Ok(twin.into_iter().zip(ours).map(ratio).collect())
}

fn one_run(bench: &Bench, product: Product, setting: Setting) -> Result<Dip> {
    let scratch = bench.sh.create_temp_dir()?;
    let start = |cpu| Server::start(bench, product, cpu, scratch.path());
    let (twin, ours) = (start(0)?, start(1)?);
    let clients = |load, seconds| anyhow::Ok([twin.client(load, seconds)?, ours.client(load, seconds)?]);
    let load = match product {
        Product::MariaDB => READ_WRITE,
        Product::PostgreSQL if setting == Setting::ChangeUnderAgent => POINTS,
        Product::PostgreSQL => READ_ONLY,
    };
    let mut first = clients(load, BEFORE + AFTER)?;
    first[1].wait_for("the attach", |job| (servers::reports(&job.log()).len() >= BEFORE).then_some(()))?;
    let reopt = match setting {
        Setting::Untouched => None,
        Setting::Attached(flags) => Some(ours.optimize(bench, Some(flags))?),
        Setting::ChangeUnderAgent => Some(ours.optimize(bench, None)?),
    };
    let (mut seconds, mut from) = (ratios(first, BEFORE + AFTER)?, BEFORE);
    if setting == Setting::ChangeUnderAgent {
        from = seconds.len();
        seconds.extend(ratios(clients(RANGES, CHANGED)?, CHANGED)?);
    }
    if let Some(mut reopt) = reopt {
        reopt.signal(Signal::SIGTERM).and_then(|()| reopt.wait_for_success())?;
    }
    Ok(Dip::of(&seconds, from))
}

fn measure(bench: &Bench) -> Result<Report> {
    ensure!(std::thread::available_parallelism()?.get() >= 2, "each server needs a CPU of its own");
    let mut table = Table::new("Server | `reopt` | Worst throughput | Worst p99 | Gain after | At the end");
    for (product, setting, label) in ROWS {
        let runs = (0..bench.repeat).map(|_| one_run(bench, product, setting)).collect::<Result<Vec<_>>>()?;
        let usual = |figure: fn(&Dip) -> f64| median(runs.iter().map(figure));
        let (throughput, p99, settled) = (usual(|it| it.throughput), usual(|it| it.p99), usual(|it| it.settled));
        let has_gain = setting != Setting::Untouched && settled > 1.0;
        let gain_after = match usual(|it| it.gain_after) {
            _ if !has_gain => String::new(),
            f64::INFINITY => "At the end".to_owned(),
            seconds => format!("{seconds} s"),
        };
        table.row(format!("{product:?} | {label} | {throughput:.2}x | {p99:.2}x | {gain_after} | {settled:.2}x"));
    }
    Ok(Report::new(
        table,
        format!(
            "A server and its twin each share one CPU with a sysbench of {THREADS} threads, and `reopt` runs on its \
             server's. MariaDB gets the read-write load and PostgreSQL the read-only one, for {BEFORE} s before the \
             attach and {AFTER} s after it. Under the agent, new clients then go from point selects to ranges, sums \
             and sorts, for {CHANGED} s. Each second is compared with the twin's, and with the ratio before the attach. \
             The worst figures are means of {WINDOW} s, and the end is the median of the last {SETTLED} s. The gain \
             has come once every {GAIN_WINDOW} s have four fifths of that. The rows with nothing attached show the noise."
        ),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dip_is_judged_against_the_ratio_before_the_attach() {
        let stretches = [(BEFORE, 2.0, 0.5), (5, 1.5, 1.0), (3, 2.0, 0.5), (20, 3.0, 0.25)];
        let seconds = stretches.into_iter().flat_map(|(len, throughput, p99)| vec![Second { throughput, p99 }; len]);
        let found = Dip::of(&seconds.collect::<Vec<_>>(), BEFORE);
        assert_eq!(found, Dip { throughput: 0.75, p99: 2.0, gain_after: 8.0, settled: 1.5 });
    }
}
