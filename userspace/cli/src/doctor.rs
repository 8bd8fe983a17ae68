//! `reopt doctor`

use std::process::ExitCode;

use reopt_controller::doctor::{self, Candidate, Diagnosis, Level, Verdict, Worth};

use crate::attach::skipped_row;
use crate::family::Selectors;
use crate::status::{percent, print, printable};
use crate::units::count;

#[derive(clap::Args)]
#[command(mut_arg("children", |flag| flag.requires("who")))]
pub struct Arguments {
    #[command(flatten)]
    selectors: Selectors,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let diagnosis = doctor::diagnose(arguments.selectors.one()?);
    print(&if arguments.json { serde_json::to_string_pretty(&diagnosis)? } else { text(&diagnosis) })?;
    Ok(if diagnosis.has_problem() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn text(diagnosis: &Diagnosis) -> String {
    let mut lines = Vec::new();
    for check in &diagnosis.checks {
        let level = match check.level {
            Level::Ok => "ok",
            Level::Warning => "warning",
            Level::Problem => "PROBLEM",
        };
        lines.push(format!("{level:<9}{:<12}{}", check.name, printable(&check.finding)));
        lines.extend(check.fix.iter().map(|fix| format!("{:21}fix: {fix}", "")));
    }
    lines.extend(diagnosis.worth.iter().flat_map(worth));
    lines.extend(diagnosis.services.as_deref().into_iter().flat_map(services));
    lines.join("\n")
}

fn services(all: &[Candidate]) -> Vec<String> {
    if all.is_empty() {
        return vec!["\nNo busy process could be optimized just now.".into()];
    }
    let row = |it: &Candidate| {
        let (name, verdict) =
            (it.unit.as_ref().map_or_else(|| it.name.clone(), |unit| format!("{} in {unit}", it.name)), it.verdict);
        let verdict = format!("{verdict:?}").to_lowercase();
        format!("{:>9.2} {:>6.2}  {verdict:<9}{:>7}  {}", it.cpus_saved, it.cpus, it.pid, printable(&name))
    };
    let heading =
        "\nBusy services, by the CPUs that they may save:\n    SAVED   BUSY  GAIN         PID  NAME".to_owned();
    std::iter::once(heading).chain(all.iter().map(row)).collect()
}

fn worth(worth: &Worth) -> Vec<String> {
    let answer = match worth.verdict {
        Verdict::Idle => "Cannot tell",
        Verdict::Unlikely => "Probably not",
        Verdict::Modest => "For a modest gain",
        Verdict::Likely => "Yes, unless it was built with profile-guided optimization",
    };
    let mut lines = vec![format!("\nWorth optimizing? {answer}: {}.", worth.reason)];
    let mut row = |name: &str, value: String| lines.push(format!("  {name:<22}{value}"));
    row("busy", format!("{:.2} CPUs", worth.cpus));
    if worth.verdict != Verdict::Idle {
        row("in user code", format!("{} of that", percent(Some(worth.user_share))));
        row("can be copied", format!("{} of that", percent(Some(worth.copyable_share))));
        row("hot code", count(worth.hot_pages, "page"));
        worth.skipped.iter().take(3).for_each(|skipped| row("skipped", skipped_row(skipped)));
    }
    lines
}
