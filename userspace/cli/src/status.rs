//! `reopt status`, and the wording that it shares with `reopt top`.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow};
use reopt_controller::status::{self, FailedGuesses, Phase, Probe, Status};

use crate::attach::skipped_row;
use crate::family::{Chosen, Selectors};
use crate::say;
use crate::services::{Loads, Services};
use crate::units::{count, show_size};

const PROBE_TIME: Duration = Duration::from_millis(400);
const LOAD_TIME: Duration = Duration::from_millis(200);
const NOTHING: &str = "reopt is attached to no process, and has left none optimized.";
pub const HEADING: &str = "    PID NAME            PHASE         CPU    ADDED SPEED-UP  CACHE DEOPTS SKIPS";

#[derive(clap::Args)]
#[command(mut_arg("children", |flag| flag.requires("who")))]
pub struct Arguments {
    #[command(flatten)]
    selectors: Selectors,
    /// Print JSON: an object for one process, else a list
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let text = match arguments.selectors.chosen()? {
        Some(Chosen::One(pid)) if arguments.json => format!("{:#}", json(&of(pid)?)),
        Some(Chosen::One(pid)) => details(&of(pid)?, 10).join("\n"),
        chosen => {
            let (mut all, problems) = status::all()?;
            if let Some(found) = chosen.as_ref().map(Chosen::processes) {
                all.retain(|status| found.iter().any(|facts| facts.pid == status.process.pid));
            }
            problems.iter().for_each(say);
            let mut loads = Loads::default();
            if !loads.measure(all.clone()).is_empty() {
                std::thread::sleep(LOAD_TIME);
            }
            let services = Services::of(loads.measure(all), &status::bulletins());
            if arguments.json { format!("{:#}", json_list(&services)) } else { table(&services, chosen.is_some()) }
        }
    };
    print(&text).map(|()| ExitCode::SUCCESS)
}

fn table(services: &Services, is_filtered: bool) -> String {
    let mut lines = vec![match services.all[..] {
        [] if is_filtered => "No process that matches is optimized, or has reopt attached.".into(),
        [] => nothing(),
        _ => HEADING.to_owned(),
    }];
    for service in &services.all {
        lines.push(service.row());
        lines.extend(service.processes.iter().map(|(status, load)| row(status, *load)));
    }
    [lines, services.alarms.clone()].concat().join("\n")
}

/// By process ID.
fn json_list(services: &Services) -> serde_json::Value {
    let mut all = Vec::new();
    for service in &services.all {
        for (status, load) in &service.processes {
            let mut object = json(status);
            (object["cpus"], object["cpu_seconds_saved"]) = ((*load).into(), service.cpu_seconds_saved().into());
            object["rules"] = service.notice.iter().flat_map(|notice| notice.rules.clone()).collect();
            all.push(object);
        }
    }
    all.sort_by_key(|object| object["pid"].as_i64());
    all.into()
}

fn of(pid: i32) -> Result<Status> {
    let absent = || anyhow!("process {pid} is not optimized, and reopt is not attached to it");
    let mut status = status::of(pid)?.ok_or_else(absent)?;
    if let Some(mut probe) = Probe::start(&status) {
        std::thread::sleep(PROBE_TIME);
        probe.fill(&mut status);
    }
    Ok(status)
}

pub fn nothing() -> String {
    let hint = if reopt_process::effective_user() == 0 { "" } else { " Use sudo to see what root has attached to." };
    format!("{NOTHING}{hint}")
}

/// Prints `text` and a line break. The reader of a pipe may have had enough.
pub fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// A target chooses its names, so they must not command the terminal.
pub fn printable(text: &str) -> String {
    text.split_inclusive(['\'', '"', '\\']).fold(String::new(), |mut shown, part| {
        let plain = part.trim_end_matches(['\'', '"', '\\']);
        shown.extend(plain.escape_debug());
        shown + &part[plain.len()..]
    })
}

pub fn percent(share: Option<f64>) -> String {
    share.map_or("-".into(), |share| format!("{:.1}%", share * 100.0))
}

fn phase(status: &Status) -> String {
    status.phase.name().replace('_', " ")
}

/// One line under `HEADING`.
pub fn row(status: &Status, cpus: f64) -> String {
    let failures = status.deoptimizations.iter().fold(0u64, |total, failed| total.saturating_add(failed.count));
    format!(
        "{:>7} {:<15.15} {:<11} {:>4.0}% {:>8} {:>8} {:>6} {:>6} {:>5}",
        status.process.pid,
        printable(&status.name),
        phase(status),
        cpus * 100.0,
        show_size(status.memory_added_bytes),
        status.speedup.map_or("-".into(), |speedup| format!("{:.2}x", speedup.estimate)),
        percent(status.share_in_cache),
        short(failures),
        status.skipped.iter().fold(0usize, |total, skipped| total.saturating_add(skipped.functions)),
    )
}

fn short(number: u64) -> String {
    match number {
        ..100_000 => number.to_string(),
        100_000..100_000_000 => format!("{}k", number / 1000),
        100_000_000..100_000_000_000 => format!("{}M", number / 1_000_000),
        _ => format!("{}G", number / 1_000_000_000),
    }
}

/// Everything about one process, ending with up to `traces` of its hottest traces.
pub fn details(status: &Status, traces: usize) -> Vec<String> {
    let pid = status.process.pid;
    let mut lines = vec![format!("{} (process {pid})", printable(&status.name))];
    let mut row = |name: &str, value: String| lines.push(format!("  {name:<19}{value}"));
    row(
        "phase",
        match (status.phase, status.controller) {
            (_, Some(controller)) => format!("{}, by reopt process {}", phase(status), controller.pid),
            (Phase::Abandoned, _) => format!("abandoned: its reopt has died; run `reopt detach -p {pid}`"),
            _ => format!("{}; `reopt detach -p {pid}` undoes that", phase(status)),
        },
    );
    row("speed-up", crate::attach::show_measured(status.speedup, status.speedup_age()));
    if status.rollbacks > 0 {
        row("rolled back", count(status.rollbacks, "time"));
    }
    row("time in the cache", status.share_in_cache.map_or("not measured".into(), |share| percent(Some(share))));
    let functions = (status.functions_copied > 0).then(|| count(status.functions_copied, "function") + ", ");
    let (copied, added) = (show_size(status.bytes_copied), show_size(status.memory_added_bytes));
    row("copied", format!("{}{copied}; {added} of memory added", functions.unwrap_or_default()));
    row("pauses", format!("{}, the longest {:.2} ms", status.pauses, status.longest_pause_seconds * 1e3));
    let failed = |FailedGuesses { function, reason, count }: &FailedGuesses| {
        format!("{count} failed guesses about a {} in {}", printable(reason), printable(function))
    };
    let deoptimizations: Vec<String> = status.deoptimizations.iter().take(3).map(failed).collect();
    let skips = status.skipped.iter().take(3).map(|skipped| printable(&skipped_row(skipped))).collect();
    let hottest = status.hottest.iter().take(traces);
    let hottest = hottest.map(|hot| format!("{:>5}  {}", percent(Some(hot.sample_share)), printable(&hot.function)));
    for (name, values) in
        [("deoptimizations", deoptimizations), ("skipped", skips), ("hottest traces", hottest.collect())]
    {
        let mut values = values.into_iter();
        row(name, values.next().unwrap_or("none".into()));
        values.for_each(|value| row("", value));
    }
    lines
}

fn json(status: &Status) -> serde_json::Value {
    serde_json::json!({
        "pid": status.process.pid,
        "name": status.name,
        "build_id": Some(&status.build_id).filter(|id| !id.is_empty()),
        "controller_pid": status.controller.map(|controller| controller.pid),
        "phase": status.phase,
        "speedup": status.speedup,
        "speedup_age_seconds": status.speedup_age().map(|age| age.as_secs()),
        "cpu_seconds_saved": status.cpu_seconds_saved,
        "rollbacks": status.rollbacks,
        "share_in_cache": status.share_in_cache,
        "functions_copied": status.functions_copied,
        "bytes_copied": status.bytes_copied,
        "memory_added_bytes": status.memory_added_bytes,
        "pauses": status.pauses,
        "longest_pause_seconds": status.longest_pause_seconds,
        "hottest": status.hottest,
        "deoptimizations": status.deoptimizations,
        "skipped": status.skipped,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lose_their_control_characters_and_nothing_else() {
        assert_eq!(printable("a\x1b[2J\u{9b}\u{202e}\n"), r"a\u{1b}[2J\u{9b}\u{202e}\n");
        assert_eq!(printable(r#"f<'a>("größe\")"#), r#"f<'a>("größe\")"#);
    }
}
