//! Keeping the engine's members in step with the machine's processes, and restoring them while they go on forking.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use reopt_policy::{self as policy, Mode, Scope, Standing};
use reopt_process::{Facts, LifeEvent, LifeEvents, Process, ProcessError};
use rustc_hash::FxHashMap;

use super::census::Census;
use super::deaths::Deaths;
use super::launched::Launches;
use super::roster::Roster;
use super::rule::Rule;
use crate::engine::events::{Event, EventKind, Host, Overview};
use crate::engine::{Change, Engine, Ledger, Member, build_key};
use crate::error::{Error, Result};
use crate::inspect::status::Board;
use crate::launches::builder::is_stand_in;
use crate::optimizing::warm;
use crate::options::{Options, Terms};
use crate::patching::images::{self, FileKey};

/// A patched process can fork and end between a scan and our look at it, so one scan that finds nothing is too few.
const CLEAN_SCANS: usize = 2;
/// Leaving waits this long for a job that neither ends nor fails, as on a process that is stuck in the kernel.
const LONGEST_JOB: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The first that a process matches decides.
    pub rules: Vec<Rule>,
    /// With a `profile`, nothing is counted and other builds are left alone.
    pub options: Options,
    /// No more are changed, though they may fork.
    pub max_processes: usize,
    /// The kill switch is why there are no rules.
    pub is_killed: bool,
}

pub struct Family {
    pub(super) settings: Settings,
    pub(super) engine: Engine,
    pub(super) records: Records,
    pub(super) launches: Launches,
    /// Those that could not be held, so that each is reported once.
    pub(super) strangers: FxHashMap<i32, (Facts, Error)>,
    build_ids: FxHashMap<FileKey, String>,
    life_events: Option<LifeEvents>,
    scanned: Option<Instant>,
    measured: Instant,
    pub(super) board: Board,
    is_bulletin_due: bool,
}

/// Which processes may hold our patches.
#[derive(Default)]
pub(super) struct Records {
    pub census: Census,
    deaths: Deaths,
    roster: Option<Roster>,
    /// How many processes have been restored, and of how many patches.
    restored: (usize, usize),
}

impl Ledger for Records {
    fn note(&mut self, member: &Member, change: Change, host: &mut dyn Host) {
        let pid = member.facts.pid;
        match change {
            Change::Coming => {
                self.census.touch(pid, reopt_process::ticks_now().saturating_sub(1));
                self.save_roster(host);
            }
            Change::Made => self.deaths.expect(member),
            Change::Inherited => {
                self.census.touch(pid, member.facts.start_ticks);
                self.deaths.expect(member);
            }
            Change::Undone { patches } => {
                self.deaths.forget(pid);
                self.restored = (self.restored.0 + usize::from(patches > 0), self.restored.1 + patches);
                if patches > 0 && self.census.seen.get(&pid).is_some_and(|seen| seen.touched.is_none()) {
                    // The children that it has forked have an earlier controller's patches too.
                    self.census.touch_with_heirs(pid);
                }
            }
        }
    }
}

impl Records {
    fn save_roster(&mut self, host: &mut dyn Host) {
        if let Some(Err(error)) = self.roster.as_mut().map(|roster| roster.save(self.census.touched())) {
            let (pid, what) = (std::process::id() as i32, EventKind::Failed(error.to_string()));
            host.hear(Event::new(pid, "reopt", "", what));
        }
    }
}

impl Family {
    /// Signals must be blocked already, since it starts threads.
    pub fn new(settings: Settings) -> Result<Self> {
        reopt_process::allow_many_descriptors();
        let (engine, mut records) =
            (Engine::new(Scope::Family, &settings.options, settings.max_processes)?, Records::default());
        records.census.set_rules(settings.rules.clone());
        let (life_events, measured, (strangers, build_ids, scanned, launches, board, is_bulletin_due)) =
            (LifeEvents::subscribe(), Instant::now(), Default::default());
        records.census.is_told = life_events.is_some();
        Ok(Self {
            settings,
            engine,
            records,
            launches,
            strangers,
            build_ids,
            life_events,
            scanned,
            measured,
            board,
            is_bulletin_due,
        })
    }

    /// Takes over from the last family with this name, and from now on outlives its builds' members. A roster can be lost
    /// with its folder, so all that match a rule are suspected too, even if this fails for want of that folder.
    pub fn resume(&mut self, name: &str) -> Result<()> {
        let opened = Roster::open(name).map(|(roster, touched)| {
            self.records.census.recall(touched);
            self.records.roster = Some(roster);
        });
        if !matches!(opened, Err(Error::AgentRunning(_))) {
            self.records.census.scan(true);
            self.records.census.touch_matches();
        }
        opened
    }

    /// False where a crash can go unnoticed, because the kernel does not tell us of every exit.
    pub fn hears_of_every_exit(&self) -> bool {
        self.life_events.is_some()
    }

    pub fn configure(&mut self, settings: Settings, host: &mut dyn Host) {
        if let Err(error) = self.launches.start(None, &settings.rules, &settings.options) {
            let what = EventKind::Failed(format!("new processes will not start with stored code: {error}"));
            host.hear(Event::new(std::process::id() as i32, "reopt", "", what));
        }
        self.records.census.set_rules(settings.rules.clone());
        self.engine.configure(&settings.options, settings.max_processes, host);
        (self.settings, self.scanned) = (settings, None);
        self.strangers.clear();
    }

    /// Lets go of these processes, by ID and start time, and takes back any others that it has let go of.
    pub fn exempt(&mut self, processes: impl Iterator<Item = (i32, u64)>) {
        let (before, now) = (&self.records.census.exempt, reopt_process::ticks_now());
        let exempt = processes.map(|process| (process, before.get(&process).copied().unwrap_or(now))).collect();
        (self.records.census.exempt, self.scanned) = (exempt, None);
    }

    /// For when the rules may give another answer for any process, as when pods have changed.
    pub fn match_again(&mut self) {
        let census = &mut self.records.census;
        census.seen.keys().copied().collect::<Vec<_>>().into_iter().for_each(|pid| census.look_again(pid));
        self.scanned = None;
    }

    /// Each process that it works on, with its build ID and its index in `STANDINGS`.
    pub fn members(&self) -> impl Iterator<Item = (&Facts, &str, usize)> {
        let members = self.engine.members.iter();
        members
            .filter_map(|(&pid, it)| Some((&it.facts, &it.build_id[..], self.engine.policy().standing(pid)? as usize)))
    }

    /// Whether it works on the process, or has yet to restore it.
    pub fn holds(&self, pid: i32) -> bool {
        self.engine.members.contains_key(&pid)
            || self.records.census.seen.get(&pid).is_some_and(|it| it.touched.is_some() && it.facts.has_program)
    }

    /// The longest time between steps. A service looks less often than a command, whose new programs should not wait.
    pub fn period(&self) -> Duration {
        self.settings.options.tuning.census_period * if self.records.roster.is_some() { 5 } else { 1 }
    }

    /// Catches up, and starts what is due. It never waits for a process.
    pub fn step(&mut self, host: &mut dyn Host) {
        if self.scanned.is_none_or(|at| at.elapsed() >= self.period() / 2) {
            self.notice_deaths(host);
            if self.scanned.replace(Instant::now()).is_none() | self.engine.take_news() {
                self.records.census.list_again();
            }
            self.launches.scan(&mut self.records.census, false);
            if std::mem::take(&mut self.records.census.has_news) {
                self.follow_rules();
                self.admit_newcomers(host);
                self.records.save_roster(host);
                self.is_bulletin_due = true;
            }
            self.launches.set_full(self.changed() >= self.settings.max_processes);
        }
        if self.measured.elapsed() >= self.settings.options.tuning.load_period {
            self.measured = Instant::now();
            let mut parents = FxHashMap::<i32, bool>::default();
            for (pid, seen) in self.records.census.seen.iter().filter(|(_, seen)| seen.facts.is_fork) {
                let is_young = || seen.facts.age() < self.settings.options.tuning.fork_age * 2;
                *parents.entry(seen.facts.parent).or_default() |= !self.engine.members.contains_key(pid) && is_young();
            }
            self.engine.measure(&parents);
            self.engine.tidy(self.records.roster.is_some());
            self.build_ids.retain(|_, id| self.engine.has_build_id(id));
            if std::mem::take(&mut self.is_bulletin_due) {
                self.post_bulletin(host);
            }
        }
        self.engine.step(host, &mut self.records);
    }

    /// How many of the processes that we know of may have anything of ours in them.
    pub fn changed(&self) -> usize {
        let seen = self.records.census.seen.values();
        seen.filter(|seen| seen.touched.is_some() && seen.facts.has_program).count() + self.launches.changed()
    }

    pub fn overview(&self) -> Overview {
        let mut overview = Overview { changed: self.changed(), ..self.engine.overview() };
        overview.standings[Standing::Refused as usize] += self.strangers.len();
        overview
    }

    fn notice_deaths(&mut self, host: &mut dyn Host) {
        for event in self.launches.take_events() {
            if matches!(event.what, EventKind::Crashed(_)) {
                self.engine.block(&event.build_id);
            }
            host.hear(event);
        }
        let Records { census, deaths, .. } = &mut self.records;
        let (events, members) = (self.life_events.as_ref().map(LifeEvents::drain), &self.engine.members);
        let mut suspects_all = events.is_none() || self.engine.policy().is_leaving();
        for &event in events.iter().flatten() {
            match event {
                LifeEvent::Exec(pid) | LifeEvent::Exit { pid, .. } => _ = deaths.suspects.insert(pid),
                LifeEvent::Lost => suspects_all = true,
                _ => {}
            }
        }
        deaths.suspects.retain(|pid| members.contains_key(pid));
        let suspects = members.keys().filter(|_| suspects_all).chain(deaths.suspects.iter().filter(|_| !suspects_all));
        for pid in suspects.copied().filter(|pid| members[pid].is_gone()).collect::<Vec<_>>() {
            census.look_again(pid);
            self.engine.remove(pid).into_iter().for_each(|member| deaths.note_gone(member, self.life_events.is_some()));
        }
        for event in events.unwrap_or_else(|| deaths.poll_dying()) {
            census.hear(event);
            if let Some(crash) = deaths.hear(event) {
                self.engine.block(&crash.build_id);
                host.hear(crash);
            }
            if event == LifeEvent::Lost {
                let is_changed =
                    |pid| matches!(self.engine.policy().standing(pid), Some(Standing::Profiling | Standing::Optimized));
                self.engine.members.iter().filter(|(pid, _)| is_changed(**pid)).for_each(|(_, it)| deaths.expect(it));
            }
        }
    }

    /// For just after a scan, which has seen all the patched children of those that were restored before it.
    fn follow_rules(&mut self) {
        for pid in self.engine.members.keys().copied().collect::<Vec<_>>() {
            let (Records { census, deaths, .. }, member) = (&mut self.records, &self.engine.members[&pid]);
            let seen = census.seen.get(&pid).filter(|seen| seen.facts.has_program);
            if seen.is_none_or(|seen| !seen.facts.is_same(&member.facts))
                || member.error.as_ref().is_some_and(Error::is_gone)
            {
                deaths.suspects.insert(pid);
            }
            let Some(seen) = seen else { continue };
            // One whose terms have changed is restored, and then comes back.
            let rule = census.rule(seen).filter(|rule| build_key(&member.build_id, &rule.terms) == *member.build);
            let mode = rule.map_or(Mode::Off, |rule| rule.mode);
            self.engine.members.entry(pid).and_modify(|member| member.mode = mode);
            self.engine.inform(policy::Event::ModeChanged { pid, mode });
            if self.engine.policy().is_clean(pid) {
                census.mark_clean(pid);
                if mode == Mode::Off {
                    self.engine.remove(pid);
                }
            }
        }
    }

    /// While it leaves, only those that may hold patches are of interest.
    fn admit_newcomers(&mut self, host: &mut dyn Host) {
        let (census, tuning) = (&self.records.census, self.settings.options.tuning);
        self.strangers.retain(|pid, (facts, _)| census.seen.get(pid).is_some_and(|seen| seen.facts.is_same(facts)));
        let (is_leaving, mut is_awaited, mut newcomers) = (self.engine.policy().is_leaving(), false, Vec::new());
        for (pid, seen) in census.seen.iter().filter(|(_, seen)| seen.facts.has_program) {
            let mode = census.mode(seen).filter(|_| !is_leaving).unwrap_or(Mode::Off);
            let is_known = self.engine.members.contains_key(pid) || self.strangers.contains_key(pid);
            let age = if seen.facts.is_fork { tuning.fork_age } else { tuning.exec_age };
            let is_due = || is_leaving || self.settings.rules.is_empty() || seen.facts.age() >= age;
            let is_wanted = !is_known && (mode != Mode::Off || seen.touched.is_some());
            is_awaited |= is_wanted;
            if is_wanted && is_due() && !self.launches.holds_back(&seen.facts) {
                newcomers.push((
                    seen.facts.clone(),
                    mode,
                    census.rule(seen).map(|it| it.terms.clone()).unwrap_or_default(),
                ));
            }
        }
        // Those that have to wait are thought of again after the next scan.
        self.records.census.has_news |= is_awaited;
        for (facts, mode, terms) in
            newcomers.into_iter().filter(|(facts, ..)| !facts.borrows_memory() && !is_stand_in(facts))
        {
            match self.admit(&facts, mode, &terms, host) {
                Ok(()) => {}
                Err(error) if error.is_gone() => self.records.census.look_again(facts.pid),
                Err(error) => {
                    if matches!(error, Error::NotX86_64(_)) {
                        self.records.census.mark_clean(facts.pid);
                    }
                    host.hear(Event::new(facts.pid, &facts.name, "", EventKind::Refused(error.to_string())));
                    self.strangers.insert(facts.pid, (facts, error));
                }
            }
        }
    }

    fn admit(&mut self, facts: &Facts, mode: Mode, terms: &Terms, host: &mut dyn Host) -> Result<()> {
        let process = hold(facts)?;
        let file = process.open_executable().map_err(|_| ProcessError::Gone)?;
        let key = images::key(&file).ok_or(ProcessError::Gone)?;
        let build_id = match self.build_ids.get(&key) {
            Some(known) => known.clone(),
            None => images::build_id(&*images::open(file).map_err(|_| Error::NotX86_64(facts.pid))?),
        };
        self.build_ids.insert(key, build_id.clone());
        let build = build_key(&build_id, terms);
        if !self.engine.has_build(&build) {
            let profile = match &self.settings.options.profile {
                Some(given) => {
                    let refusal = warm::check_build(given, facts.pid, &build_id).err();
                    if let Some(what) = refusal.as_ref().map(|why| EventKind::Refused(why.to_string())) {
                        host.hear(Event::new(facts.pid, &facts.name, &build_id, what));
                    }
                    refusal.is_none().then(|| Arc::clone(given))
                }
                None => host.stored_profile(&build_id).map(Arc::new),
            };
            let file_name = facts.executable().and_then(|exe| Some(exe.file_name()?.to_string_lossy().into_owned()));
            let name = file_name.unwrap_or_else(|| facts.name.clone());
            self.engine.add_build((&build_id, terms), name, profile, host.is_blocked(&build_id));
        }
        let stored = self.launches.installed(facts.lineage).into_iter().filter(|_| terms.suit_stored_code());
        stored.for_each(|it| self.engine.take_in(&build, it));
        if self.records.roster.is_some() {
            self.engine.note_restart(&build, facts.lineage);
        }
        self.engine.add(facts.clone(), process, &build, mode)
    }

    /// Steps until no job is running or wanted, or for `time`. Returns whether it got there.
    fn settle(&mut self, host: &mut dyn Host, time: Duration) -> bool {
        let began = Instant::now();
        self.notice_deaths(host);
        loop {
            self.engine.step(host, &mut self.records);
            let is_settled = self.engine.policy().is_settled();
            if is_settled || began.elapsed() > time {
                return is_settled;
            }
            self.engine.wait(self.settings.options.tuning.sampling_poll);
        }
    }

    /// Leaves every member with its build's code. Processes that start meanwhile do not keep us.
    pub(super) fn keep(&mut self, host: &mut dyn Host) {
        self.launches.stop();
        self.engine.inform(policy::Event::Leave { keep: true });
        self.settle(host, LONGEST_JOB);
        self.engine.mark_kept();
    }

    /// Restores every process that may hold our patches. Returns how many did, and how many patches they held.
    pub fn leave(&mut self, host: &mut dyn Host) -> Result<(usize, usize)> {
        let left = self.restore_all(false, host);
        self.records.save_roster(host);
        left
    }

    /// With `matches_too`, also every process that matches a rule, and all that those have forked.
    pub(super) fn restore_all(&mut self, matches_too: bool, host: &mut dyn Host) -> Result<(usize, usize)> {
        self.launches.stop();
        self.engine.inform(policy::Event::Leave { keep: false });
        // The summary says it all.
        let host = &mut Quiet(host);
        let tuning = self.settings.options.tuning;
        let (mut clean_scans, mut last_progress) = (0, Instant::now());
        self.records.restored = (0, 0);
        while clean_scans < CLEAN_SCANS {
            let (before, census) = (self.records.restored, &mut self.records.census);
            self.launches.scan(census, true);
            let matches = census.matches().filter(|seen| matches_too && census.mode(seen) != Some(Mode::Off));
            matches
                .map(|seen| seen.facts.pid)
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|pid| census.touch_with_heirs(pid));
            self.admit_newcomers(host);
            let is_settled = self.settle(host, tuning.retry);
            let is_waiting = |(&pid, member): (&i32, &Member)| {
                !self.engine.policy().is_clean(pid) && !member.error.as_ref().is_some_and(is_hopeless)
            };
            let patience = if is_settled { tuning.leave_patience } else { LONGEST_JOB };
            if self.records.restored != before {
                (clean_scans, last_progress) = (0, Instant::now());
            } else if self.engine.members.iter().any(is_waiting) && last_progress.elapsed() < patience {
                clean_scans = 0;
                self.engine.wait(tuning.census_period);
            } else {
                clean_scans += 1;
            }
        }
        self.outcome_of_leaving(matches_too)
    }

    fn outcome_of_leaving(&mut self, matches_too: bool) -> Result<(usize, usize)> {
        let (census, mut failure) = (&mut self.records.census, None);
        let is_touched = |pid: &i32| census.seen.get(pid).is_some_and(|seen| seen.touched.is_some());
        let is_denied = |error: &Error| matches!(error, Error::Process(ProcessError::PtraceDenied { .. }));
        let denied = self.strangers.drain().find(|(pid, (_, error))| is_touched(pid) && is_denied(error));
        let unclean: Vec<i32> =
            self.engine.members.keys().copied().filter(|&pid| !self.engine.policy().is_clean(pid)).collect();
        for &pid in &unclean {
            let error = match self.engine.members.get_mut(&pid).and_then(|member| member.error.take()) {
                Some(error) if error.is_gone() => continue,
                // It is another controller's now.
                Some(Error::Controlled(_)) if !matches_too => continue,
                Some(error) if is_hopeless(&error) => error,
                cause => {
                    let stuck = || ProcessError::Busy("it is stuck in the kernel").into();
                    Error::NotRestored { pid, cause: cause.unwrap_or_else(stuck).into() }
                }
            };
            failure = failure.or(Some(error));
        }
        let is_left = |pid: &i32| failure.is_some() && unclean.contains(pid);
        census.seen.iter_mut().filter(|(pid, _)| !is_left(pid)).for_each(|(_, seen)| seen.touched = None);
        failure.or(denied.map(|(_, (_, error))| error)).map_or(Ok(self.records.restored), Err)
    }
}

/// Readable when a step has something to do.
impl AsFd for Family {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.engine.as_fd()
    }
}

/// A host that hears nothing of each process that is restored, and is asked for no profile.
struct Quiet<'a>(&'a mut dyn Host);

impl Host for Quiet<'_> {
    fn hear(&mut self, event: Event) {
        if !matches!(event.what, EventKind::Restored { .. } | EventKind::Refused(_)) {
            self.0.hear(event);
        }
    }
}

/// Whether trying again would make no difference.
fn is_hopeless(error: &Error) -> bool {
    error.is_gone() || matches!(error, Error::Controlled(_) | Error::Process(ProcessError::PtraceDenied { .. }))
}

/// Holds the process that `facts` describe, if it still runs the same program.
pub(super) fn hold(facts: &Facts) -> Result<Process> {
    let process = Process::open(facts.pid)?;
    Facts::of(facts.pid).filter(|now| now.is_same(facts)).map(|_| process).ok_or(ProcessError::Gone.into())
}
