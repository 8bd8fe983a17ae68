//! `reopt attach`

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use reopt_controller::{
    Deoptimization, Ending, Limits, LoopLimits, Options, Pass, Progress, Skipped, Speedup, Store, Summary,
};
use reopt_profile::Profile;

use crate::family::{self, Chosen, Selectors};
use crate::limits::{LimitArguments, SelectionArguments};
use crate::units::{self, count, show_size};
use crate::{dry_run, say};

#[derive(clap::Args)]
#[command(mut_group("who", |group| group.required(true)))]
pub struct Arguments {
    #[command(flatten)]
    selectors: Selectors,
    /// Optimize from this profile at once, and count nothing
    #[arg(long, value_name = "FILE", conflicts_with_all = ["save", "dry_run"])]
    profile: Option<PathBuf>,
    /// Leave after this long, such as 30s or 5m [default: until Ctrl-C]
    #[arg(short, long, value_parser = units::duration)]
    duration: Option<Duration>,
    /// Leave the optimized code running if it passes its trial: exit after that, or after --duration
    #[arg(long)]
    keep: bool,
    /// If the process is idle, wait until it works
    #[arg(long)]
    wait: bool,
    /// Samples per second while looking for hot code; 0 uses only the program's triggers
    #[arg(short = 'F', long, value_name = "HZ", default_value_t = 4999)]
    freq: u64,
    /// Calls to llvm_first_trigger after which a loop is hot
    #[arg(long, value_name = "CALLS", default_value_t = 500, value_parser = clap::value_parser!(u64).range(1..))]
    trigger_threshold: u64,
    #[command(flatten)]
    limits: LimitArguments,
    /// The most optimized code in use at a time; older code is evicted for hotter [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = units::size, conflicts_with_all = ["children", "name", "cgroup", "unit"])]
    cache_size: Option<u64>,
    /// On leaving, save what was counted as a profile
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Keep profiles and code in this folder, and start what it knows warm [default: $REOPT_STORE, or /var/lib/reopt for
    /// root, or reopt/store in the user's cache folder]
    #[arg(long, value_name = "DIR", conflicts_with_all = ["profile", "dry_run", "cache_size"])]
    store: Option<PathBuf>,
    /// Start cold, and store nothing
    #[arg(long, conflicts_with = "store")]
    no_store: bool,
    /// Leave out these optimization passes
    #[arg(long, value_name = "PASS", value_delimiter = ',', value_parser = pass())]
    disable_pass: Vec<Pass>,
    /// Describe the code after this pass on standard error, in a form that may change
    #[arg(long, value_name = "PASS", value_parser = pass())]
    dump_pass: Option<Pass>,
    #[command(flatten)]
    selection: SelectionArguments,
    /// Only sample, and show what would be copied and skipped
    #[arg(long, conflicts_with_all = ["keep", "save", "children", "name", "cgroup", "unit"])]
    dry_run: bool,
    /// A shell command that prints the program's throughput while it runs, to judge the optimized code by
    #[arg(long, value_name = "COMMAND")]
    metric_command: Option<String>,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    loops: LoopArguments,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Loop traces")]
struct LoopArguments {
    /// Iterations of each hot loop whose paths are counted; 0 forms no traces
    #[arg(long, value_name = "N", default_value_t = LoopLimits::default().iterations)]
    path_iterations: u64,
    /// A trace takes the most frequent paths until they have this share of the iterations
    #[arg(long, value_name = "PERCENT", default_value = "90%", value_parser = units::percentage)]
    path_coverage: f64,
    /// The most paths in one trace
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    max_paths: u8,
    /// A loop gets a trace only if its exits are under this share of its iterations
    #[arg(long, value_name = "PERCENT", default_value = "10%", value_parser = units::percentage)]
    max_loop_exits: f64,
}

fn pass() -> impl TypedValueParser<Value = Pass> {
    let named =
        |name: String| Pass::ALL.iter().find(|(_, known)| *known == name).map(|(pass, _)| *pass).ok_or("no such pass");
    PossibleValuesParser::new(Pass::ALL.iter().map(|(_, name)| name)).try_map(named)
}

impl Arguments {
    /// The default one serves only a run that counts all of a program for its own sake.
    fn store(&self) -> anyhow::Result<Option<Arc<Store>>> {
        let is_partial = self.selection.is_partial() || !self.disable_pass.is_empty();
        let has_other_aim = self.profile.is_some() || self.save.is_some() || self.dry_run || self.dump_pass.is_some();
        match self.store.as_deref() {
            None if self.no_store || is_partial || has_other_aim || self.cache_size.is_some() => Ok(None),
            None => Ok(crate::store::choose(None, Store::DEFAULT_SIZE).map_err(say).unwrap_or_default()),
            given => crate::store::choose(given, Store::DEFAULT_SIZE),
        }
    }
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let options = Options {
        duration: arguments.duration,
        keep: arguments.keep,
        wait: arguments.wait,
        frequency: arguments.freq,
        trigger_threshold: arguments.trigger_threshold,
        cache_size: arguments.cache_size,
        selection: arguments.selection.selection(),
        metric_command: arguments.metric_command.clone(),
        limits: Limits {
            huge_pages: !arguments.disable_pass.contains(&Pass::HugePages),
            loops: LoopLimits {
                iterations: arguments.loops.path_iterations,
                coverage: arguments.loops.path_coverage,
                paths: arguments.loops.max_paths.into(),
                exits: arguments.loops.max_loop_exits,
            },
            ..arguments.limits.limits()
        },
        disabled_passes: arguments.disable_pass.clone(),
        dump_pass: arguments.dump_pass,
        profile: load_profile(arguments.profile.as_deref())?,
        store: arguments.store()?,
        tuning: reopt_controller::tuning()?,
        least_speedup: None,
    };
    options.store.as_deref().and_then(crate::store::distrust).into_iter().for_each(say);
    arguments.save.iter().try_for_each(|path| crate::record::check_writable(path))?;
    let pid = match arguments.selectors.required()? {
        Chosen::One(pid) => pid,
        Chosen::Many(rule) => {
            let outcome = family::attach(*rule, &options)?;
            let printed = print(&if arguments.json {
                format!("{:#}\n", family::json(&outcome))
            } else {
                family::table(&outcome)
            });
            arguments.save.iter().try_for_each(|path| save(path, outcome.profile.as_ref()))?;
            return printed;
        }
    };
    if arguments.dry_run {
        let json = arguments.json;
        let plan = reopt_controller::dry_run(pid, &options, &mut |progress| say(describe(progress)))?;
        return print(&if json { format!("{:#}\n", dry_run::json(pid, &plan)) } else { dry_run::table(pid, &plan) });
    }
    let summary = reopt_controller::attach(pid, &options, &mut family::until_signalled()?, &mut |progress| {
        say(describe(progress))
    })?;
    arguments.save.iter().try_for_each(|path| save(path, summary.profile.as_ref()))?;
    let text = if arguments.json { format!("{:#}\n", json(pid, &summary)) } else { table(pid, &summary) };
    print(&text)
}

pub fn load_profile(path: Option<&Path>) -> anyhow::Result<Option<Arc<Profile>>> {
    Ok(path.map(Profile::load_for_layout).transpose()?.map(Arc::new))
}

pub fn save(path: &Path, profile: Option<&Profile>) -> anyhow::Result<()> {
    match profile {
        Some(profile) => profile.save(path)?,
        None => say(format_args!("not writing {}: no process was busy for long enough to be counted", path.display())),
    }
    Ok(())
}

pub fn ending_name(ending: Ending) -> &'static str {
    match ending {
        Ending::Restored => "restored",
        Ending::Kept => "kept",
        Ending::TargetGone => "target_gone",
    }
}

fn print(text: &str) -> anyhow::Result<ExitCode> {
    match io::stdout().write_all(text.as_bytes()) {
        // Ctrl-C ends the reader of a pipe too, and the work is done.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

pub fn describe(progress: Progress) -> String {
    match progress {
        Progress::Attached { pid, name, threads, clock } => {
            let feed = clock.map_or("using its triggers".to_owned(), |clock| format!("sampling {clock}"));
            format!("watching {} (process {pid}, {}), {feed}", name.escape_debug(), count(threads, "thread"))
        }
        Progress::Note(note) => note,
        Progress::Counting { samples, trigger_sites: 0 } => {
            format!("counting the code behind {}", count(samples, "sample"))
        }
        Progress::Counting { samples, trigger_sites } => {
            format!("counting the code behind {} and {}", count(samples, "sample"), count(trigger_sites, "hot trigger"))
        }
        Progress::Counted { functions, pages, steps } => {
            format!("counted {} on {} in {}", count(functions, "function"), count(pages, "page"), count(steps, "step"))
        }
        Progress::Optimized { functions, bytes, patches } => {
            format!(
                "optimized {} into {}, entered by {}",
                count(functions, "function"),
                show_size(bytes),
                count(patches, "patch")
            )
        }
        Progress::NewPhase => "the program has moved on to other code".to_owned(),
        Progress::Unchanged => "the optimized code still suits it".to_owned(),
        Progress::Measured(speedup) => format!("measured a speed-up of {}", show_speedup(speedup)),
        Progress::Unmeasured => {
            "too little progress could be counted to measure the speed-up, so the optimized code is taken out"
                .to_owned()
        }
        Progress::RolledBack { speedup, retry_after } => {
            let retry = retry_after.map(|time| match time.is_zero() {
                true => "; counting more of the program".to_owned(),
                false => format!("; trying again in {}", humantime::format_duration(time)),
            });
            format!(
                "rolled back the optimized code, which ran at {}{}",
                show_speedup(speedup),
                retry.unwrap_or_default()
            )
        }
    }
}

pub fn show_speedup(Speedup { estimate, low, high }: Speedup) -> String {
    format!("{estimate:.2}x (95% interval {low:.2} to {high:.2})")
}

pub fn show_measured(speedup: Option<Speedup>, age: Option<Duration>) -> String {
    let age = age.map(|age| format!(", {} ago", humantime::format_duration(Duration::from_secs(age.as_secs().max(1)))));
    speedup.map_or("not measured".into(), |speedup| show_speedup(speedup) + &age.unwrap_or_default())
}

pub fn show_saved(seconds: f64) -> String {
    format!("{seconds:.1} s, net of all costs")
}

fn table(pid: i32, summary: &Summary) -> String {
    let mut lines = vec![match summary.ending {
        Ending::Restored => format!("Process {pid} runs its own code again."),
        Ending::Kept => format!("Process {pid} stays optimized; `reopt detach -p {pid}` undoes that."),
        Ending::TargetGone => format!("Process {pid} has exited or started another program."),
    }];
    let mut row = |name: &str, value: String| lines.push(format!("  {name:<22}{value}"));
    row("speed-up", show_measured(summary.speedup, summary.speedup_age));
    row("CPU time saved", show_saved(summary.cpu_seconds_saved));
    if summary.rollbacks > 0 {
        row("rolled back", count(summary.rollbacks, "time"));
    }
    row(
        "samples in the cache",
        summary.share_in_cache.map_or("not measured".into(), |share| format!("{:.1}%", share * 100.0)),
    );
    row("copied", format!("{}, {}", count(summary.functions_copied, "function"), show_size(summary.bytes_copied)));
    if summary.evictions > 0 {
        row("evicted", count(summary.evictions, "layout"));
    }
    row("memory added", show_size(summary.memory_added));
    row(
        "longest pause",
        format!("{:.2} ms of {}", summary.longest_pause.as_secs_f64() * 1e3, count(summary.pauses, "pause")),
    );
    for Deoptimization { function, reason, count } in summary.deoptimizations.iter().take(3) {
        row("failed guesses", format!("{count} about a {reason} in {}", function.escape_debug()));
    }
    if summary.skipped.is_empty() {
        row("skipped", "nothing".into());
    }
    for skipped in &summary.skipped {
        row("skipped", skipped_row(skipped));
    }
    lines.join("\n") + "\n"
}

fn json(pid: i32, summary: &Summary) -> serde_json::Value {
    let deoptimizations = summary.deoptimizations.iter().map(|Deoptimization { function, reason, count }| serde_json::json!({ "function": function, "reason": reason, "count": count }));
    serde_json::json!({
        "pid": pid,
        "ending": ending_name(summary.ending),
        "speedup": summary.speedup.map(|Speedup { estimate, low, high }| {
            serde_json::json!({ "estimate": estimate, "low": low, "high": high })
        }),
        "speedup_age_seconds": summary.speedup_age.map(|age| age.as_secs()),
        "cpu_seconds_saved": summary.cpu_seconds_saved,
        "rollbacks": summary.rollbacks,
        "share_in_cache": summary.share_in_cache,
        "functions_copied": summary.functions_copied,
        "bytes_copied": summary.bytes_copied,
        "patches": summary.patches,
        "evictions": summary.evictions,
        "memory_added_bytes": summary.memory_added,
        "pauses": summary.pauses,
        "longest_pause_seconds": summary.longest_pause.as_secs_f64(),
        "deoptimizations": deoptimizations.collect::<Vec<_>>(),
        "skipped": summary.skipped.iter().map(skipped_json).collect::<Vec<_>>(),
    })
}

pub fn skipped_row(skipped: &Skipped) -> String {
    let examples: Vec<String> = skipped.examples.iter().map(|name| name.escape_debug().to_string()).collect();
    let examples = if examples.is_empty() { String::new() } else { format!(" ({})", examples.join(", ")) };
    let (functions, share) = (count(skipped.functions, "function"), skipped.sample_share * 100.0);
    format!("{functions}, {share:.1}% of samples: {}{examples}", skipped.reason)
}

pub fn skipped_json(skipped: &Skipped) -> serde_json::Value {
    serde_json::json!({
        "reason": skipped.reason,
        "functions": skipped.functions,
        "sample_share": skipped.sample_share,
        "examples": skipped.examples,
    })
}
