//! `reopt record`

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Result, anyhow};
use reopt_controller::record::{self, Mode, Options, Recording, Source};
use reopt_process::{Events, Launched, Privileged};
use reopt_profile::{Coverage, Profile, replace_file};

use crate::agent::control;
use crate::family::{Chosen, Selectors};
use crate::limits::LimitArguments;
use crate::say;
use crate::units::{self, count};

/// After Ctrl-C the command has had the signal too, and gets this long to act on it.
const GRACE: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("target").args(["pid", "name", "cgroup", "unit", "command"]).required(true).multiple(true))]
#[command(mut_arg("children", |flag| flag.help("Their descendants too, or the programs that the command starts, as for make or gcc")))]
pub struct Arguments {
    #[command(flatten)]
    selectors: Selectors,
    /// Stop after this long, such as 30s or 5m [default: at Ctrl-C, or when the target ends]
    #[arg(short, long, value_parser = units::duration)]
    duration: Option<Duration>,
    /// Where to write the profile
    #[arg(short, long, value_name = "FILE", default_value = "reopt.profile")]
    output: PathBuf,
    /// Count every function all the time, whatever that costs
    #[arg(long, conflicts_with = "max_overhead")]
    exact: bool,
    /// Only sample stacks, and never stop or change the target
    #[arg(long, conflicts_with_all = ["exact", "max_overhead", "max_pause", "max_memory"])]
    samples_only: bool,
    /// A module to record, by path, file name or build ID. May be repeated [default: all; with --exact, the executable]
    #[arg(short, long, value_name = "NAME")]
    module: Vec<String>,
    /// Stack samples per second of CPU time; 0 takes none
    #[arg(short = 'F', long, value_name = "HZ", default_value_t = 499)]
    freq: u64,
    #[command(flatten)]
    limits: LimitArguments,
    /// A command to start and profile
    #[arg(last = true, conflicts_with = "who")]
    command: Vec<OsString>,
}

/// Finds out before the work, and without changing the file, whether its result could be saved.
pub fn check_writable(path: &Path) -> Result<()> {
    match replace_file(path, |_| Err(io::ErrorKind::Interrupted.into())) {
        Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(anyhow!("{}: {error}", path.display())),
        _ => Ok(()),
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    if arguments.samples_only && arguments.freq == 0 {
        clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, "--samples-only needs a frequency above 0\n").exit();
    }
    if arguments.selectors.children
        && !arguments.command.is_empty()
        && (arguments.exact || !arguments.module.is_empty())
    {
        let why = "with a command, --children cannot be used with --exact or --module\n";
        clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, why).exit();
    }
    check_writable(&arguments.output)?;
    let events = Events::catch_signals()?;
    let [program, words @ ..] = &arguments.command[..] else {
        let pid = arguments.selectors.one()?.unwrap_or_default();
        let lease =
            (!arguments.samples_only).then(|| control::lease(|| Chosen::One(pid).processes(), false)).transpose()?;
        if lease.as_ref().is_some_and(|lease| lease.taken > 0) {
            say("the agent has let go of it, and takes it back afterwards");
        }
        return save(arguments, Source::Running(pid), events).map(|_| ExitCode::SUCCESS);
    };
    let mut command = Command::new(program);
    command.args(words);
    let mut launched = Launched::spawn(command, Privileged::HoldIfRoot)?;
    let saved = save(arguments, Source::Launched(&mut launched), events);
    launched.abandon();
    if matches!(saved, Ok(true)) && launched.is_running() {
        say(
            "the command replaced its program, and the recording ended there: record that program itself, or pass --children",
        );
    }
    // A failure of ours is no reason to end the command.
    let ends_it = matches!(saved, Ok(false));
    let status = launched.wait(ends_it.then_some(GRACE))?;
    saved?;
    Ok(match (status.code(), status.signal()) {
        (Some(code), _) => ExitCode::from(code as u8),
        _ if ends_it => ExitCode::SUCCESS,
        (_, signal) => ExitCode::from(128 + signal.unwrap_or(0) as u8),
    })
}

/// Records and saves. Returns whether the target ended the recording.
fn save(arguments: &Arguments, source: Source, events: Events) -> Result<bool> {
    let options = Options {
        mode: match (arguments.exact, arguments.samples_only) {
            (true, _) => Mode::Exact,
            (_, true) => Mode::SamplesOnly,
            _ => Mode::Bursts,
        },
        duration: arguments.duration,
        frequency: arguments.freq,
        tuning: reopt_controller::tuning()?,
        modules: arguments.module.clone(),
        limits: arguments.limits.limits(),
    };
    let Recording { profile, target_gone, failure } = match source {
        Source::Launched(launched) if arguments.selectors.children => {
            record::record_tree(launched, &options, &events, &mut say)?
        }
        source => record::record(source, &options, events, &mut say)?,
    };
    profile.save(&arguments.output)?;
    say(format_args!("wrote {}: {}", arguments.output.display(), describe(&profile)));
    failure.map_or(Ok(target_gone), |error| Err(error.into()))
}

fn describe(profile: &Profile) -> String {
    let functions = || profile.modules().flat_map(|(_, module)| module.functions().values());
    let whole = functions().filter(|function| function.coverage == Coverage::Counted).count();
    let partial = functions().filter(|function| matches!(function.coverage, Coverage::Partial(_))).count();
    let samples = count(profile.stacks().map(|(_, count)| count as usize).sum(), "sample");
    match (whole, partial) {
        (0, 0) => samples,
        (_, 0) => format!("{} counted, {samples}", count(whole, "function")),
        _ => format!("{} counted, {partial} more in part, {samples}", count(whole, "function")),
    }
}
