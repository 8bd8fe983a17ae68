//! `reopt record`: profiling without optimizing, and the profile that `reopt attach` publishes.

mod builder;
mod bursts;
mod children;
mod exact;
pub(crate) mod published;
mod shape;
mod stacks;
mod thrown;

use std::path::Path;
use std::time::{Duration, Instant};

use reopt_process::{Events, Facts, Launched, Process, ProcessError, Wake};
use reopt_profile::{Kind, Profile};

use self::builder::ProfileBuilder;
use self::stacks::Stacks;
use crate::counting::watch::Watch;
use crate::error::{Error, Result};
use crate::family::Ancestor;
use crate::options::Limits;
use crate::patching::modules::{Module, Modules};
use crate::patching::origins::Origins;
use crate::patching::target::Target;
use crate::patching::{hooks, restore};

const TICK: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Count the hot code in bursts, within the overhead limit.
    Bursts,
    /// Count every function of the chosen modules, all the time.
    Exact,
    /// Only read the target.
    SamplesOnly,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub mode: Mode,
    /// How long to record, once the recording is set up.
    pub duration: Option<Duration>,
    /// Stack samples per second of CPU time. Zero takes none.
    pub frequency: u64,
    /// Paths, file names or starts of build IDs. With none, `Exact` counts the main executable, and the others all.
    pub modules: Vec<String>,
    pub limits: Limits,
    pub tuning: reopt_policy::Tuning,
}

pub enum Source<'a> {
    Running(i32),
    /// A command that is still held. It is released when the recording is set up.
    Launched(&'a mut Launched),
}

pub struct Recording {
    pub profile: Profile,
    /// Whether the target ended, or replaced its program, before the recording did.
    pub target_gone: bool,
    /// What cut the recording short or kept the target from being restored. The profile holds what came before.
    pub failure: Option<Error>,
}

/// What the modes that count have in common.
struct Session<'a> {
    target: Target,
    watch: Watch,
    builder: ProfileBuilder,
    origins: Origins,
    options: &'a Options,
    source: Source<'a>,
    note: &'a mut dyn FnMut(String),
    stacks: Option<Stacks>,
    began: Option<Instant>,
    lasted: Option<Duration>,
}

/// `events` must have been made before any thread. `note` hears of what limits the result without ending the run.
pub fn record<'a>(
    source: Source<'a>,
    options: &'a Options,
    events: Events,
    note: &'a mut dyn FnMut(String),
) -> Result<Recording> {
    if options.mode == Mode::SamplesOnly {
        return sample(source, options, &events);
    }
    let mut target =
        Target::open_unpatched(source.pid(), options.limits, options.tuning).map_err(|error| match error {
            Error::Unsupported { pid, why } => Error::NotRecorded { pid, why: format!("{why}; try --samples-only") },
            other => other,
        })?;
    target.journal.ensure_writable()?;
    options.check_modules(source.pid(), &target.modules)?;
    target.remote.patience = options.tuning.idle_time;
    let ancestor = Ancestor::new(&Facts::of(source.pid()).ok_or(ProcessError::Gone)?);
    let origins = Origins::default();
    target.cache.origins = Some(origins.clone());
    let (watch, builder) = (Watch::new(events, None), ProfileBuilder::new(Kind::Instrumented));
    let mut session =
        Session { target, watch, builder, origins, options, source, note, stacks: None, began: None, lasted: None };
    session.builder.meet(&session.target.modules);
    let outcome = if options.mode == Mode::Exact { session.count_exactly() } else { session.count_in_bursts() };
    let recording = session.finish(outcome);
    let heirs = ancestor.restore_heirs(options.tuning);
    recording.map(|recording| Recording { failure: recording.failure.or(heirs.err()), ..recording })
}

/// Like `record`, for a held command and every program that it and its descendants start. It cannot be exact.
pub fn record_tree(
    launched: &mut Launched,
    options: &Options,
    events: &Events,
    note: &mut dyn FnMut(String),
) -> Result<Recording> {
    let each = Options { duration: None, ..options.clone() };
    let one = |pid, events| record(Source::Running(pid), &each, events, &mut drop).map(|it| (it.profile, it.failure));
    let sum = children::record(launched, options.duration, events, &one)?;
    sum.notes.into_iter().for_each(&mut *note);
    let kind = if options.mode == Mode::SamplesOnly { Kind::Sampled } else { Kind::Instrumented };
    let profile = sum.profile.unwrap_or_else(|| Profile::new(kind));
    if options.mode != Mode::SamplesOnly && profile.modules().all(|(_, module)| module.blocks().is_empty()) {
        note("nothing was counted, as each process ended before its code was copied: try --max-overhead 100%".into());
    }
    Ok(Recording { profile, target_gone: sum.is_over, failure: sum.failure })
}

impl Source<'_> {
    fn pid(&self) -> i32 {
        match self {
            Self::Running(pid) => *pid,
            Self::Launched(launched) => launched.pid(),
        }
    }

    fn release(&mut self) {
        if let Self::Launched(launched) = self {
            launched.release();
        }
    }
}

fn is_called(path: &Path, build_id: &str, name: &str) -> bool {
    let file = path.file_name().unwrap_or_default().as_encoded_bytes();
    let by_name = file.strip_prefix(name.as_bytes()).is_some_and(|rest| matches!(rest, [] | [b'.', ..]));
    let by_path = name.contains('/') && std::fs::canonicalize(name).is_ok_and(|real| real == path);
    by_name || by_path || path.as_os_str() == name || (name.len() >= 4 && build_id.starts_with(name))
}

impl Options {
    fn chooses(&self, module: &Module) -> bool {
        match &self.modules[..] {
            [] => module.is_main || self.mode != Mode::Exact,
            names => names.iter().any(|name| is_called(builder::path(module), &module.build_id(), name)),
        }
    }

    fn check_modules(&self, pid: i32, modules: &Modules) -> Result<()> {
        let is_loaded = |name: &&String| modules.iter().any(|m| is_called(builder::path(m), &m.build_id(), name));
        let Some(name) = self.modules.iter().find(|name| !is_loaded(name)) else { return Ok(()) };
        let loaded: Vec<_> = modules.iter().map(|module| module.name().escape_debug().to_string()).collect();
        Err(Error::NotRecorded { pid, why: format!("it has no module `{name}`, only {}", loaded.join(", ")) })
    }
}

fn sample(mut source: Source, options: &Options, events: &Events) -> Result<Recording> {
    let (process, mut modules) = (Process::open(source.pid())?, Modules::default());
    modules.refresh(&process)?;
    options.check_modules(process.pid(), &modules)?;
    let stacks = Stacks::start(process.pid(), options.frequency, Origins::default())?;
    source.release();
    let began = Instant::now();
    while options.duration.is_none_or(|duration| began.elapsed() < duration)
        && events.wait(&process, &[], TICK) == Wake::Continue
        && process.is_alive()
    {}
    let mut builder =
        ProfileBuilder::new(if options.modules.is_empty() { Kind::Sampled } else { Kind::PartialSampled });
    builder.profile.duration = Some(began.elapsed());
    builder.meet(&modules);
    let is_chosen = |module: &reopt_profile::Module| {
        options.modules.is_empty()
            || options.modules.iter().any(|name| is_called(module.file(), module.build_id(), name))
    };
    builder.add_stacks(&stacks.finish(), is_chosen);
    Ok(Recording { profile: builder.profile, target_gone: !process.is_alive(), failure: None })
}

impl Session<'_> {
    /// Starts the clock and the stack samples, and lets a held command run.
    fn begin(&mut self) -> Result<()> {
        if self.options.frequency > 0 {
            self.stacks = Some(Stacks::start(self.source.pid(), self.options.frequency, self.origins.clone())?);
        }
        self.watch.end_after(self.options.duration);
        self.began = Some(Instant::now());
        self.source.release();
        Ok(())
    }

    /// Stops the clock and the stack samples.
    fn end(&mut self) {
        self.lasted = self.lasted.or(self.began.map(|began| began.elapsed()));
        self.stacks.iter().for_each(Stacks::stop);
        self.watch.sampler = None;
    }

    fn install_hooks(&mut self) -> Result<()> {
        hooks::install(&mut self.target)?;
        if let Some(why) = &self.target.call_free {
            (self.note)(format!("calls run uncounted, so many counts are lower bounds: {why}"));
        }
        Ok(())
    }

    fn finish(mut self, outcome: Result<()>) -> Result<Recording> {
        self.end();
        let restored = self.restore();
        std::mem::take(&mut self.target.notes).into_iter().for_each(&mut *self.note);
        if self.began.is_none() {
            outcome?;
            return Err(Error::Quit);
        }
        self.builder.profile.duration = self.lasted;
        if let Some(stacks) = self.stacks.take() {
            self.builder.add_stacks(&stacks.finish(), |_| true);
        }
        let failure = outcome.err().filter(|error| !matches!(error, Error::Quit) && !error.is_gone());
        let target_gone = !self.target.process.is_alive();
        Ok(Recording { profile: self.builder.profile, target_gone, failure: restored.err().or(failure) })
    }

    fn restore(&mut self) -> Result<()> {
        self.target.remote.patience = Duration::ZERO;
        match restore::patiently(&mut self.target, restore::restore) {
            Err(error) if error.is_gone() => self.target.journal.clear(),
            outcome => outcome?,
        }
        Ok(())
    }
}
