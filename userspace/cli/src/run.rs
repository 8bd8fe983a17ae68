//! `reopt run`
//!
//! The command never waits for us. It is optimized from another thread while this one stands in for it: it passes on
//! signals, and ends when the command does.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

use anyhow::Result;
use reopt_controller::family::{self, EventKind, Rule};
use reopt_controller::{Ending, Error, Options, PerfMap, Progress, Store, Tally, Wait, attach_for_life};
use reopt_process::{Events, ExecFeed, Launched, Privileged, Process, ProcessError, Signals};
use reopt_profile::Profile;

use crate::attach::{describe, load_profile, show_saved};
use crate::limits::{LimitArguments, SelectionArguments};
use crate::units::{self, count};
use crate::{say, store};

/// How long the command's end waits for us to tidy up, if we have nothing to save or restore.
const TIDY_TIME: Duration = Duration::from_millis(20);
/// Reading this much takes some 20 ms.
const LARGE_PROFILE_BYTES: u64 = 4 << 20;
/// Code from a given profile is built for each process. One that has not lived a few times as long as that takes is
/// likely to end before it has paid.
const AGE_PER_BLOCK: Duration = Duration::from_micros(40);

#[derive(clap::Args)]
pub struct Arguments {
    /// Optimize from this profile at once, instead of profiling the command
    #[arg(long, value_name = "FILE", conflicts_with = "save")]
    profile: Option<PathBuf>,
    /// At the end, save what was counted as a profile
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Optimize the programs that the command starts too
    #[arg(long)]
    children: bool,
    /// With --children: where profiles and code are kept [default: $REOPT_STORE, or /var/lib/reopt for root, or
    /// reopt/store in the user's cache folder]
    #[arg(long, value_name = "DIR", requires = "children", conflicts_with_all = ["profile", "save", "include", "exclude"])]
    store: Option<PathBuf>,
    /// The most that the store may hold
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = units::size, requires = "children")]
    store_size: u64,
    /// Report progress on standard error
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    limits: LimitArguments,
    #[command(flatten)]
    selection: SelectionArguments,
    /// The command to start
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Arguments {
    fn command(&self) -> Command {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        command
    }

    /// For a command that we cannot start under our control. The statuses are a shell's.
    fn run_alone(&self, why: &ProcessError) -> ExitCode {
        let cause = std::error::Error::source(why).and_then(|cause| cause.downcast_ref::<io::Error>());
        if cause.is_none_or(|cause| cause.kind() != ErrorKind::NotFound) {
            say(format_args!("not optimizing the command: {why}"));
        }
        let error = Launched::exec_instead(self.command());
        say(format_args!("error: {}: {error}", self.command[0].display()));
        ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
    }

    /// `None` where it is not wanted, or after a line that says why it cannot be had.
    fn store(&self) -> Option<Arc<Store>> {
        let open = || store::choose(self.store.as_deref(), self.store_size);
        let is_wanted = self.children && self.profile.is_none() && self.save.is_none() && !self.selection.is_partial();
        let opened = is_wanted.then(open)?.map_err(say).ok()??;
        store::distrust(&opened).map(say).is_none().then_some(opened)
    }

    /// The profile, unless the command need not wait for it to be read: it is large, and begins with the right build.
    fn early_profile(&self, pid: i32) -> Result<Option<Arc<Profile>>> {
        let can_wait = |path: &&Path| {
            let is_large = path.metadata().is_ok_and(|file| file.len() > LARGE_PROFILE_BYTES);
            is_large && reopt_controller::build_id_of(pid).is_ok_and(|id| Profile::first_build_id(path) == Some(id))
        };
        let profile = load_profile(self.profile.as_deref().filter(|path| !can_wait(path)))?;
        if let Some(profile) = profile.as_ref().filter(|_| !self.children) {
            reopt_controller::check_profile(profile, pid)?;
        }
        Ok(profile)
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    arguments.save.iter().try_for_each(|path| crate::record::check_writable(path))?;
    let (signals, tuning, (events, quitter)) = (Signals::all()?, reopt_controller::tuning()?, Events::on_request()?);
    let mut launched = match Launched::spawn(arguments.command(), Privileged::Refuse) {
        Ok(launched) => launched,
        Err(error) => return Ok(arguments.run_alone(&error)),
    };
    let pid = launched.pid();
    let prepare = || -> Result<_> {
        let rule = arguments.children.then(|| Rule::tree(pid)).transpose()?;
        Ok((Process::open(pid)?, rule, arguments.early_profile(pid)?))
    };
    let (process, rule, profile) = prepare().inspect_err(|_| launched.abandon())?;
    let unread = arguments.profile.clone().filter(|_| profile.is_none());
    let (limits, store) = (arguments.limits.limits(), arguments.store());
    let follow_programs =
        |_| ExecFeed::follow(pid).map_err(|why| say(format_args!("not using stored code: {why}"))).ok();
    let feed = store.as_ref().and_then(follow_programs);
    let selection = arguments.selection.selection();
    let mut options = Options { wait: true, selection, limits, profile, store, tuning, ..Options::default() };
    // We may end before the thread that writes the map can remove it.
    let _perf_map = PerfMap::of(&process);
    launched.release();

    let (is_verbose, (sender, outcome)) = (arguments.verbose, channel());
    std::thread::spawn(move || {
        let wait = &mut |other: BorrowedFd, time| events.wait_for(Some(other), time);
        let counted = load_profile(unread.as_deref()).and_then(|late| {
            options.profile = options.profile.take().or(late);
            match rule {
                Some(rule) => follow_all((rule, feed), options, wait, is_verbose),
                None => follow(pid, &options, &events, is_verbose),
            }
        });
        // A failure of ours is no reason to end the command.
        let _ = sender.send(counted.inspect_err(|error| say(format_args!("not optimizing the command: {error}"))).ok());
    });
    while !process.has_ended() {
        if let Some(caught) = signals.wait(&[process.as_fd()], Duration::from_secs(3600)) {
            caught.pass_on(pid);
            caught.obey_stop();
        }
    }
    drop(quitter);
    let must_finish = arguments.children || arguments.save.is_some();
    let counted = if must_finish { outcome.recv().ok() } else { outcome.recv_timeout(TIDY_TIME).ok() };
    let status = launched.wait(None)?;
    let counted = counted.flatten().flatten();
    match arguments.save.iter().try_for_each(|path| crate::attach::save(path, counted.as_ref())) {
        Err(error) if status.success() => return Err(error),
        Err(error) => say(format_args!("error: {error}")),
        Ok(()) => {}
    }
    Ok(ExitCode::from(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8))
}

/// Follows the command from one program to the next, as when a script ends with `exec`.
fn follow(pid: i32, options: &Options, events: &Events, is_verbose: bool) -> Result<Option<Profile>> {
    let report = &mut |progress: Progress| {
        if is_verbose {
            say(describe(progress));
        }
    };
    let mut counted = None;
    loop {
        match attach_for_life(pid, options, &mut |other, time| events.wait_for(Some(other), time), report) {
            Ok(summary) if summary.ending != Ending::TargetGone => return Ok(summary.profile),
            Ok(summary) => counted = summary.profile.or(counted),
            Err(Error::Process(
                ProcessError::Gone | ProcessError::NoProgram { .. } | ProcessError::NoSuchProcess(_),
            )) => {}
            Err(_) if events.wait_for(None, TIDY_TIME / 2) => return Ok(counted),
            Err(error) => return Err(error.into()),
        }
        if events.wait_for(None, TIDY_TIME) {
            return Ok(counted);
        }
    }
}

fn follow_all(
    (rule, feed): (Rule, Option<ExecFeed>),
    mut options: Options,
    wait: Wait,
    is_verbose: bool,
) -> Result<Option<Profile>> {
    if let Some(profile) = &options.profile {
        let blocks: usize = profile.modules().map(|(_, module)| module.blocks().len()).sum();
        options.tuning.exec_age = options.tuning.exec_age.max(AGE_PER_BLOCK.mul_f64(blocks as f64));
    }
    let report = &mut |event: family::Event| {
        if is_verbose || matches!(event.what, EventKind::Crashed(_) | EventKind::Dropped(_)) {
            crate::family::line(&event).into_iter().for_each(say);
        }
    };
    let outcome = family::attach(rule, feed, &options, wait, report)?;
    if is_verbose && !outcome.programs.is_empty() {
        outcome.programs.iter().map(tally_line).for_each(say);
        let pilots = outcome.overview.builds.iter().map(|build| Some(build.cpu_seconds_saved));
        let saved: Option<f64> = outcome.programs.iter().map(|it| it.cpu_seconds_saved).chain(pilots).sum();
        say(format_args!(
            "CPU time saved: {}",
            saved.map_or("not known until more launches have been timed".into(), show_saved)
        ));
    }
    Ok(outcome.profile)
}

fn tally_line(tally: &Tally) -> String {
    let mut line = format!("{}: {}", tally.name.escape_debug(), count(tally.launches, "launch"));
    if tally.optimized > 0 {
        line += &format!(", {} with stored code", tally.optimized);
        line.extend(tally.install_seconds.map(|seconds| format!(" ({:.1} ms to install)", seconds * 1e3)));
    }
    line.extend(tally.speedup.map(|it| format!(", {:.2}x ({:.2} to {:.2})", it.estimate, it.low, it.high)));
    format!("{line}; {}", tally.stage)
}
