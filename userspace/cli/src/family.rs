//! Choosing many processes on the command line, and telling what becomes of them.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::Context;
use clap::builder::{PathBufValueParser, TypedValueParser};
use reopt_controller::family::{self, BuildOverview, Event, EventKind, Outcome, Rule};
use reopt_controller::{Ending, Options};
use reopt_process::{Facts, Signals};

use crate::attach::{describe, ending_name, show_measured, show_saved};
use crate::say;
use crate::units::{count, show_size};

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("who").args(["pid", "name", "cgroup", "unit"]).multiple(true))]
pub struct Selectors {
    /// The process
    #[arg(short, long, value_parser = clap::value_parser!(i32).range(1..), conflicts_with_all = ["name", "cgroup", "unit"])]
    pid: Option<i32>,
    /// Every process with this name or executable file name, with * and ? as wildcards
    #[arg(long, value_parser = pattern())]
    name: Option<String>,
    /// Every process in or below this control group
    #[arg(long, value_name = "PATH", value_parser = pattern())]
    cgroup: Option<String>,
    /// Every process of this systemd unit
    #[arg(long, value_parser = pattern())]
    unit: Option<String>,
    /// Their descendants too
    #[arg(long)]
    pub children: bool,
}

/// Any bytes, but not none.
fn pattern() -> impl TypedValueParser<Value = String> {
    PathBufValueParser::new().map(|bytes| family::characters(bytes.as_os_str()))
}

pub enum Chosen {
    One(i32),
    Many(Box<Rule>),
}

impl Chosen {
    pub fn processes(&self) -> Vec<Facts> {
        match self {
            Self::One(pid) => Facts::of(*pid).into_iter().collect(),
            Self::Many(rule) => family::find(std::slice::from_ref(rule)).into_iter().map(|(facts, _)| facts).collect(),
        }
    }
}

impl Selectors {
    /// `None` if no process is named.
    pub fn chosen(&self) -> reopt_controller::Result<Option<Chosen>> {
        let (name, cgroup, unit) = (self.name.clone(), self.cgroup.clone(), self.unit.clone());
        let rule = Rule { name, cgroup, unit, children: self.children, ..Rule::default() };
        Ok(match self.pid {
            Some(pid) if self.children => Some(Chosen::Many(Rule::tree(pid)?.into())),
            Some(pid) => Some(Chosen::One(pid)),
            None => rule.has_condition().then(|| Chosen::Many(rule.into())),
        })
    }

    /// For a command that makes the group `who` required.
    pub fn required(&self) -> anyhow::Result<Chosen> {
        self.chosen()?.context("name a process")
    }

    /// For a command that works on one process. Of several it takes the busiest, and says so.
    pub fn one(&self) -> anyhow::Result<Option<i32>> {
        let found = match self.chosen()? {
            Some(Chosen::One(pid)) => return Ok(Some(pid)),
            Some(many) => many.processes(),
            None => return Ok(None),
        };
        let (all, busiest) = (count(found.len(), "process"), family::busiest(found).context("no process matches")?);
        say(format_args!("taking {} ({}), the busiest of {all}", busiest.name.escape_debug(), busiest.pid));
        Ok(Some(busiest.pid))
    }
}

/// A wait that ends the run on SIGINT, SIGTERM and SIGHUP. It must be made before any thread.
pub fn until_signalled() -> anyhow::Result<impl FnMut(BorrowedFd, Duration) -> bool> {
    let signals = Signals::for_service()?;
    Ok(move |other: BorrowedFd, time| signals.wait(&[other], time).is_some_and(|caught| !caught.obey_stop()))
}

/// Follows the family until a signal or the options end that.
pub fn attach(rule: Rule, options: &Options) -> anyhow::Result<Outcome> {
    let wait = &mut until_signalled()?;
    Ok(family::attach(rule, None, options, wait, &mut |event| line(&event).into_iter().for_each(say))?)
}

pub fn line(event: &Event) -> Option<String> {
    let (text, name) = (message(&event.what)?, event.name.escape_debug());
    Some(if event.pid == 0 { text } else { format!("{name} ({}): {text}", event.pid) })
}

pub fn message(what: &EventKind) -> Option<String> {
    Some(match what {
        EventKind::Progress(progress) => describe(progress.clone()),
        EventKind::Profiled(_) => return None,
        EventKind::Optimized { functions, bytes, is_emitted } => {
            let how = if *is_emitted { "made for it" } else { "shared with its kin" };
            format!("installed {} in {}, {how}", count(*functions, "function"), show_size(*bytes))
        }
        EventKind::Stored { functions, bytes } => {
            format!("started with {} in {} from the store", count(*functions, "function"), show_size(*bytes))
        }
        EventKind::Dropped(why) => why.clone(),
        EventKind::Restored { patches } => format!("removed {}", count(*patches, "patch")),
        EventKind::Refused(why) => format!("left alone: {why}"),
        EventKind::Failed(why) => format!("{why}; trying again later"),
        EventKind::Crashed(signal) => format!("died of {signal} while optimized, so its build is optimized no more"),
    })
}

fn optimized(outcome: &Outcome) -> impl Iterator<Item = &BuildOverview> {
    outcome.overview.builds.iter().filter(|build| build.processes > 0 || build.speedup.is_some())
}

pub fn table(outcome: &Outcome) -> String {
    let mut text = match outcome.ending {
        Ending::Restored => "Every process runs its own code again.\n",
        Ending::Kept => "The processes stay optimized; `reopt detach` with the same selectors undoes that.\n",
        Ending::TargetGone => "The process and all its descendants have exited.\n",
    }
    .to_owned();
    let mut row = |name: &str, value: String| text += &format!("  {name:<22}{value}\n");
    for build in optimized(outcome) {
        row("program", format!("{}, build ID {}", build.name.escape_debug(), build.build_id));
        row("  optimized", count(build.processes, "process"));
        row("  speed-up", show_measured(build.speedup, build.speedup_age));
        row("  CPU time saved", show_saved(build.cpu_seconds_saved));
        row(
            "  in the cache",
            build.share_in_cache.map_or("not measured".into(), |share| format!("{:.1}%", share * 100.0)),
        );
    }
    if optimized(outcome).next().is_none() {
        row("optimized", "nothing".into());
    }
    row("longest pause", format!("{:.2} ms", outcome.overview.longest_pause.as_secs_f64() * 1e3));
    text
}

pub fn json(outcome: &Outcome) -> serde_json::Value {
    let build = |build: &BuildOverview| {
        serde_json::json!({
            "build_id": build.build_id,
            "name": build.name,
            "processes": build.processes,
            "speedup": build.speedup,
            "speedup_age_seconds": build.speedup_age.map(|age| age.as_secs()),
            "cpu_seconds_saved": build.cpu_seconds_saved,
            "share_in_cache": build.share_in_cache,
        })
    };
    serde_json::json!({
        "ending": ending_name(outcome.ending),
        "builds": optimized(outcome).map(build).collect::<Vec<_>>(),
        "rollbacks": outcome.overview.rollbacks,
        "longest_pause_seconds": outcome.overview.longest_pause.as_secs_f64(),
    })
}
