//! Hearing of each `exec`, and starting a thread for each launch that is to get anything.

use std::os::fd::AsFd;
use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{JoinHandle, Scope};
use std::time::{Duration, Instant};

use reopt_policy::launches::Treatment;
use reopt_process::{
    Events, ExecFeed, Facts, LifeEvent, LifeEvents, Lineage, Process, ProcessError, Quitter, crash_signal,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::launch::{Launch, Outcome};
use super::program::{Program, Tally, lock};
use super::{builder, recipe};
use crate::engine::events::{Event, EventKind};
use crate::error::{Error, Result};
use crate::optimizing::installed::Installed;
use crate::options::Options;
use crate::patching::images::{self, FileKey};
use crate::report::Progress;
use crate::stored::store::Store;

const SAVING_PERIOD: Duration = Duration::from_secs(2);
/// No more launches are followed at once, and no more files are known.
const MOST_LAUNCHES: usize = 512;
const MOST_FILES: usize = 4096;

pub(crate) enum Source {
    /// A command that we have started, and its descendants.
    Command(i32, ExecFeed),
    /// Those of the machine's processes that match.
    Machine(LifeEvents, Box<dyn Fn(i32) -> bool + Send>),
}

pub(crate) struct Supervisor {
    shared: Arc<Shared>,
    running: Option<(Quitter, JoinHandle<()>)>,
}

/// A launch that has been changed and is no longer followed. The processes of its lineage may hold patches.
pub(crate) struct Left {
    pub lineage: Lineage,
    pub installed: Option<Arc<Installed>>,
}

struct Shared {
    store: Arc<Store>,
    options: Options,
    is_command: bool,
    /// No more processes may be changed.
    is_full: AtomicBool,
    events: Events,
    programs: Mutex<Programs>,
    news: Mutex<News>,
}

#[derive(Default)]
struct Programs {
    by_file: FxHashMap<FileKey, Option<Arc<Program>>>,
    by_build: FxHashMap<String, Arc<Program>>,
}

#[derive(Default)]
struct News {
    /// By a number of their own, since a process can start one program after another.
    followed: FxHashMap<u64, Followed>,
    launched: u64,
    left: Vec<Left>,
    events: Vec<Event>,
    said: FxHashSet<String>,
}

struct Followed {
    pid: i32,
    file: FileKey,
    /// Once it is changed.
    changed: Option<(Lineage, Arc<Program>)>,
    crash: Option<&'static str>,
    /// It has started another program since, whose crash is not this one's.
    is_replaced: bool,
    /// It may be a service, which should not have to wait for its pilot.
    is_only_timed: bool,
}

fn executable(pid: i32) -> Option<FileKey> {
    std::fs::metadata(format!("/proc/{pid}/exe")).ok().as_ref().map(images::key_of)
}

impl Supervisor {
    /// Signals must be blocked already, since it starts threads.
    pub fn start(source: Source, store: Arc<Store>, options: Options) -> Result<Self> {
        let ((events, quitter), is_command) = (Events::on_request()?, matches!(source, Source::Command(..)));
        let shared = Arc::new(Shared {
            store,
            options,
            is_command,
            is_full: false.into(),
            events,
            programs: Mutex::default(),
            news: Mutex::default(),
        });
        let theirs = Arc::clone(&shared);
        let thread = std::thread::Builder::new().spawn(move || theirs.run(source));
        let thread = thread.map_err(|error| ProcessError::system("starting a thread", error))?;
        Ok(Self { shared, running: Some((quitter, thread)) })
    }

    /// Whether the engine is to leave this process alone for now.
    pub fn holds_back(&self, facts: &Facts) -> bool {
        let is_its = |it: &Followed| {
            (it.pid == facts.pid && !it.is_only_timed) || it.changed.as_ref().is_some_and(|it| it.0 == facts.lineage)
        };
        let news = lock(&self.shared.news);
        if news.followed.values().any(is_its) || news.left.iter().any(|left| left.lineage == facts.lineage) {
            return true;
        }
        drop(news);
        let program = executable(facts.pid).and_then(|file| lock(&self.shared.programs).by_file.get(&file)?.clone());
        let program =
            program.filter(|program| self.running.is_some() && (self.shared.is_command || program.is_short_lived()));
        program.is_some_and(|program| facts.age() < program.launch_life(&self.shared.options.tuning))
    }

    /// How many launches have been changed that `take_left` has not told of.
    pub fn changed(&self) -> usize {
        let news = lock(&self.shared.news);
        news.followed.values().filter(|it| it.changed.is_some()).count() + news.left.len()
    }

    pub fn set_full(&self, is_full: bool) {
        self.shared.is_full.store(is_full, Ordering::Relaxed);
    }

    pub fn take_left(&self) -> Vec<Left> {
        std::mem::take(&mut lock(&self.shared.news).left)
    }

    pub fn take_events(&self) -> Vec<Event> {
        std::mem::take(&mut lock(&self.shared.news).events)
    }

    /// Lets go of every launch, and saves what it has learned.
    pub fn stop(&mut self) {
        if let Some((quitter, thread)) = self.running.take() {
            drop(quitter);
            // A launch's thread that has panicked has said so, and has been counted as left.
            let _ = thread.join();
        }
    }

    pub fn tallies(&self) -> Vec<Tally> {
        let mut tallies: Vec<Tally> = self.shared.all_programs().iter().map(|program| program.tally()).collect();
        tallies.sort_by(|a, b| (b.optimized, b.launches, &a.name).cmp(&(a.optimized, a.launches, &b.name)));
        tallies
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Takes a launch off the list, however its thread ends.
struct Listing<'a>(&'a Shared, u64, Option<Arc<Installed>>);

impl Drop for Listing<'_> {
    fn drop(&mut self) {
        let mut news = lock(&self.0.news);
        let Some(Followed { pid, changed: Some((lineage, program)), crash, is_replaced, .. }) =
            news.followed.remove(&self.1)
        else {
            return;
        };
        let optimized = self.2.as_ref().map(|it| EventKind::Stored { functions: it.functions, bytes: it.bytes });
        let event = |what| Event::new(pid, &program.name, &program.build_id, what);
        news.events.extend(crash.filter(|_| !is_replaced).map(EventKind::Crashed).or(optimized).map(event));
        news.left.push(Left { lineage, installed: self.2.take() });
    }
}

impl Shared {
    fn run(&self, mut source: Source) {
        let (mut builders, mut saved) = (Vec::new(), Instant::now());
        std::thread::scope(|scope| {
            if let Source::Command(pid, _) = source {
                self.begin(scope, pid);
            }
            loop {
                let descriptors = match &source {
                    Source::Command(_, feed) => feed.descriptors(),
                    Source::Machine(events, _) => vec![events.as_fd()],
                };
                if self.events.wait_for_any(&descriptors, SAVING_PERIOD) {
                    break;
                }
                let pids = match &mut source {
                    Source::Command(_, feed) => {
                        feed.drain().into_iter().filter_map(|pid| self.hear(LifeEvent::Exec(pid))).collect::<Vec<_>>()
                    }
                    Source::Machine(events, matches) => events
                        .drain()
                        .into_iter()
                        .filter_map(|event| self.hear(event))
                        .filter(|&pid| matches(pid))
                        .collect(),
                };
                pids.into_iter().for_each(|pid| self.begin(scope, pid));
                if saved.elapsed() >= SAVING_PERIOD {
                    self.save(&mut builders, false);
                    saved = Instant::now();
                }
            }
        });
        self.save(&mut builders, true);
    }

    /// Returns the process that has started a program.
    fn hear(&self, event: LifeEvent) -> Option<i32> {
        match event {
            LifeEvent::Exec(pid) => {
                let (file, mut news) = (executable(pid), lock(&self.news));
                let earlier = news.followed.values_mut().filter(|it| it.pid == pid && Some(it.file) != file);
                earlier.for_each(|it| it.is_replaced = true);
                return Some(pid);
            }
            LifeEvent::Exit { pid, status } if let Some(signal) = crash_signal(status) => {
                let mut news = lock(&self.news);
                let latest =
                    news.followed.iter_mut().filter(|(_, it)| it.pid == pid).max_by_key(|(number, _)| **number);
                latest.into_iter().for_each(|(_, followed)| followed.crash = Some(signal));
            }
            _ => {}
        }
        None
    }

    fn all_programs(&self) -> Vec<Arc<Program>> {
        lock(&self.programs).by_build.values().cloned().collect()
    }

    fn save(&self, builders: &mut Vec<Child>, has_ended: bool) {
        builders.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
        for program in self.all_programs() {
            let started = match program.save(&self.options.tuning, has_ended) {
                Ok(true) => {
                    builder::start(&self.store, &program.build_id, &self.options.limits, program.root().as_deref())
                }
                saved => saved.map(|_| None),
            };
            program.tidy();
            match started {
                Ok(builder) => builders.extend(builder),
                // One line serves for a full disk.
                Err(error) => self.say_once("saving".into(), 0, &program, EventKind::Dropped(error.to_string())),
            }
        }
    }

    fn say_once(&self, topic: String, pid: i32, program: &Program, what: EventKind) {
        let mut news = lock(&self.news);
        if news.said.len() < MOST_FILES && news.said.insert(topic) {
            news.events.push(Event::new(pid, &program.name, &program.build_id, what));
        }
    }

    /// It must not wait for anything, since other launches would miss their start.
    fn begin<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>, pid: i32) {
        let (began, Some(file)) = (Instant::now(), executable(pid)) else { return };
        let known = lock(&self.programs).by_file.get(&file).cloned();
        // Wrappers such as `env` can be gone before we hear of them, and then all their events lead to one program.
        let is_taken = |news: &News| {
            news.followed.len() >= MOST_LAUNCHES || news.followed.values().any(|it| (it.pid, it.file) == (pid, file))
        };
        if self.is_full.load(Ordering::Relaxed) || is_taken(&lock(&self.news)) || matches!(known, Some(None)) {
            return;
        }
        let chosen = known.flatten().map(|program| (self.choose(&program, pid), program));
        if matches!(chosen, Some((Treatment::Ignore, _))) {
            return;
        }
        let mut news = lock(&self.news);
        news.launched += 1;
        let number = news.launched;
        let (changed, crash, is_replaced, is_only_timed) = Default::default();
        news.followed.insert(number, Followed { pid, file, changed, crash, is_replaced, is_only_timed });
        drop(news);
        let listing = Listing(self, number, None);
        // If there is no thread, the launch runs as it would alone.
        let _ = std::thread::Builder::new().spawn_scoped(scope, move || {
            let chosen = chosen.or_else(|| {
                let program = self.meet(pid, file)?;
                Some((self.choose(&program, pid), program))
            });
            if let Some((treatment, program)) = chosen.filter(|(treatment, _)| *treatment != Treatment::Ignore) {
                self.follow(listing, (pid, file, began), &program, treatment);
                if treatment == Treatment::Count {
                    program.end_counting();
                }
            }
        });
    }

    /// The machine's processes are only timed until they are known to be no services.
    fn choose(&self, program: &Program, pid: i32) -> Treatment {
        program.choose(&self.options.tuning, (self.is_command || program.is_short_lived()) && recipe::may_note(pid))
    }

    /// The program in a file that is new to us.
    fn meet(&self, pid: i32, key: FileKey) -> Option<Arc<Program>> {
        let file = std::fs::File::open(format!("/proc/{pid}/exe")).ok().filter(|it| images::key(it) == Some(key))?;
        let name = std::fs::read_link(reopt_process::path_of(&file)).ok()?.file_name()?.to_string_lossy().into_owned();
        let build_id = images::open(file).ok().map(|image| images::build_id(&image));
        let mut programs = lock(&self.programs);
        if programs.by_file.len() >= MOST_FILES {
            programs.by_file.clear();
            programs.by_build.retain(|_, program| Arc::strong_count(program) > 1 || program.is_short_lived());
        }
        let program = build_id.map(|build_id| {
            let open = || {
                let (program, loss) =
                    Program::open(Arc::clone(&self.store), build_id.clone(), name, self.options.limits.overhead);
                loss.into_iter()
                    .for_each(|it| self.say_once(it.to_string(), 0, &program, EventKind::Dropped(it.to_string())));
                Arc::new(program)
            };
            Arc::clone(programs.by_build.entry(build_id.clone()).or_insert_with(open))
        });
        programs.by_file.insert(key, program.clone());
        program
    }

    fn follow(
        &self,
        mut listing: Listing,
        (pid, file, began): (i32, FileKey, Instant),
        program: &Arc<Program>,
        treatment: Treatment,
    ) {
        let Some(process) = Process::open(pid).ok().filter(|_| executable(pid) == Some(file)) else { return };
        let number = listing.1;
        let change =
            |change: &dyn Fn(&mut Followed)| lock(&self.news).followed.get_mut(&number).into_iter().for_each(change);
        let on_change = &|lineage| change(&|it| it.changed = Some((lineage, Arc::clone(program))));
        change(&|it| it.is_only_timed = treatment == Treatment::Time && !self.is_command);
        let on_start = &|| {
            let noted = recipe::may_note(pid).then(|| recipe::note(&process, file, self.is_command)).flatten();
            noted.into_iter().for_each(|(recipe, root)| program.note_recipe(recipe, root));
        };
        let launch = Launch {
            program,
            process: &process,
            began,
            options: &self.options,
            events: &self.events,
            on_change,
            on_start,
        };
        let Ok(Outcome { installed, failure, .. }) = launch.follow(treatment) else { return };
        listing.2 = installed.map(Arc::new);
        if let Some(signal) = process.exit_status().and_then(crash_signal) {
            change(&|it| it.crash = Some(signal));
        }
        let what = match failure {
            None => return,
            Some(error @ (Error::Outdated(_) | Error::Misfit(_))) if program.note_misfit(&error) => {
                EventKind::Dropped(format!("{}: {error}, so that is dropped", program.name.escape_debug()))
            }
            Some(error @ Error::State { .. }) => EventKind::Dropped(error.to_string()),
            Some(error) => EventKind::Progress(Progress::Note(format!("this launch runs its own code: {error}"))),
        };
        let topic = format!("{} {what:?}", program.build_id).replace(&pid.to_string(), "");
        self.say_once(topic, if matches!(what, EventKind::Dropped(_)) { 0 } else { pid }, program, what);
    }
}
