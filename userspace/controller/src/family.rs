//! Many processes at once: every one that matches a rule, present and future.
//!
//! The `census` finds them. For each `build` of a program a `pilot` is counted and tried like a lone process, and its
//! profile becomes a `kit` that is installed in the others. A child forked after that needs nothing. Each [`step`]
//! brings one member nearer to what it should have. Restoring needs no memory of a member, since its cache describes
//! itself.
//!
//! [`step`]: Family::step

mod build;
mod census;
mod command;
mod deaths;
mod glance;
mod jobs;
mod kit;
mod leave;
mod member;
mod pilot;
mod pilots;
mod roster;
mod rule;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use reopt_process::{Facts, LifeEvents, ProcessError};
use reopt_profile::Profile;
use rustc_hash::FxHashMap;

use self::build::Build;
use self::census::Census;
pub use self::command::{Outcome, attach, detach};
use self::deaths::Deaths;
use self::glance::Glances;
use self::member::{Cost, Member, State};
use self::pilot::Pilot;
use self::roster::Roster;
pub use self::rule::{Mode, Rule};
use crate::images::{self, FileKey};
use crate::{Error, Options, Progress, Result, Speedup, record, warm};

/// How long to wait between steps that found nothing to do.
pub const TICK: Duration = Duration::from_millis(500);
/// A process is left alone until it is this old. A forked one runs what its parent has meanwhile, and most that end
/// soon end sooner than that.
const FORK_AGE: Duration = Duration::from_secs(1);
const EXEC_AGE: Duration = Duration::from_millis(100);
const ROUND_TIME: Duration = Duration::from_secs(1);
/// A process that uses this share of a CPU is worth sampling.
const BUSY: f64 = 0.02;
/// How long a build's profile stays in memory after its last member, if a store has it too.
const BUILD_LIFE: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The first that a process matches decides.
    pub rules: Vec<Rule>,
    /// With a `profile`, nothing is counted and other builds are left alone.
    pub options: Options,
    /// No more are changed, though they may fork.
    pub max_processes: usize,
}

/// What a family needs from its owner.
pub trait Keeper {
    fn hear(&mut self, event: Event);

    /// A profile of the executable with this build ID.
    fn stored_profile(&mut self, _build_id: &str) -> Option<Profile> {
        None
    }

    fn is_blocked(&self, _build_id: &str) -> bool {
        false
    }
}

#[derive(Clone, Debug)]
pub struct Event {
    pub pid: i32,
    pub name: String,
    /// The executable's. Empty if it could not be read.
    pub build_id: String,
    pub what: Happening,
}

#[derive(Clone, Debug)]
pub enum Happening {
    /// From a pilot, or a note about any member.
    Progress(Progress),
    /// The build has a new profile.
    Profiled(Arc<Profile>),
    /// Without `is_emitted`, the code was that of a sibling.
    Optimized {
        functions: usize,
        bytes: u64,
        is_emitted: bool,
    },
    Restored {
        patches: usize,
    },
    /// It is left alone for good.
    Refused(String),
    /// It will be tried again.
    Failed(String),
    /// It died of this signal with our code in it, so its build is blocked.
    Crashed(&'static str),
}

#[derive(Clone, Debug, Default)]
pub struct Overview {
    /// The number of members in each of `PHASES`.
    pub phases: [usize; PHASES.len()],
    pub changed: usize,
    pub builds: Vec<BuildOverview>,
    pub longest_pause: Duration,
    pub rollbacks: usize,
}

pub const PHASES: [&str; 6] = ["waiting", "profiling", "optimized", "rolled_back", "refused", "blocked"];

#[derive(Clone, Debug)]
pub struct BuildOverview {
    pub build_id: String,
    pub name: String,
    /// How many have been optimized, by us or by a fork, and have lived long enough to be noticed.
    pub processes: usize,
    /// How many are optimized now. `None` if no process of the build is to be.
    pub optimized: Option<usize>,
    pub speedup: Option<Speedup>,
    pub share_in_cache: Option<f64>,
}

pub struct Family {
    settings: Settings,
    census: Census,
    members: BTreeMap<i32, Member>,
    /// Those that could not be held, so that each is reported once.
    strangers: FxHashMap<i32, Facts>,
    builds: BTreeMap<String, Build>,
    build_ids: FxHashMap<FileKey, String>,
    pilots: Vec<Pilot>,
    glances: Glances,
    life_events: Option<LifeEvents>,
    deaths: Deaths,
    roster: Option<Roster>,
    last_round: Instant,
    rounds: u64,
    cost: Cost,
    rollbacks: usize,
}

impl Family {
    /// Signals must be blocked already, since it starts threads.
    pub fn new(settings: Settings) -> Self {
        reopt_process::allow_many_descriptors();
        let mut census = Census::default();
        census.set_rules(settings.rules.clone());
        Self {
            settings,
            census,
            members: BTreeMap::new(),
            strangers: FxHashMap::default(),
            builds: BTreeMap::new(),
            build_ids: FxHashMap::default(),
            pilots: Vec::new(),
            glances: Glances::default(),
            life_events: LifeEvents::subscribe(),
            deaths: Deaths::default(),
            roster: None,
            last_round: Instant::now(),
            rounds: 0,
            cost: Cost::default(),
            rollbacks: 0,
        }
    }

    /// A family that takes over from the last one with this name, and that outlives its builds' members.
    pub fn resume(name: &str, settings: Settings) -> Result<Self> {
        let (roster, touched) = Roster::open(name)?;
        let mut family = Self::new(settings);
        family.census.recall(touched);
        family.census.scan(true);
        family.roster = Some(roster);
        Ok(family)
    }

    /// False where a crash can go unnoticed, because the kernel does not tell us of every exit.
    pub fn hears_of_every_exit(&self) -> bool {
        self.life_events.is_some()
    }

    pub fn configure(&mut self, settings: Settings, keeper: &dyn Keeper) {
        self.census.set_rules(settings.rules.clone());
        self.settings = settings;
        self.builds.iter_mut().for_each(|(id, build)| build.is_blocked = keeper.is_blocked(id));
        self.members.values_mut().for_each(|member| member.is_refused = false);
        self.strangers.clear();
    }

    /// Catches up, and does at most one slow thing. Returns whether it did, in which case more may be waiting.
    pub fn step(&mut self, keeper: &mut dyn Keeper) -> bool {
        self.notice_deaths(keeper);
        self.census.scan(false);
        self.meet_members(keeper);
        self.save_roster(keeper);
        self.hear_pilots(keeper);
        if self.last_round.elapsed() >= ROUND_TIME {
            (self.last_round, self.rounds) = (Instant::now(), self.rounds + 1);
            self.members.values_mut().for_each(Member::measure_load);
            self.check_libraries(keeper);
            self.start_pilots(keeper);
            self.glance();
            self.tidy();
        }
        self.do_a_job(keeper)
    }

    /// How many of the processes that we know of may have anything of ours in them.
    pub fn changed(&self) -> usize {
        self.census.seen.values().filter(|seen| seen.touched.is_some() && seen.facts.has_program).count()
    }

    fn meet_members(&mut self, keeper: &mut dyn Keeper) {
        self.strangers.retain(|pid, facts| self.census.seen.get(pid).is_some_and(|seen| seen.facts.is_same(facts)));
        let (mut newcomers, mut cleared) = (Vec::new(), Vec::new());
        for (pid, seen) in self.census.seen.iter().filter(|(_, seen)| seen.facts.has_program) {
            let mode = self.census.mode(seen).unwrap_or(Mode::Off);
            if let Some(member) = self.members.get_mut(pid) {
                member.mode = mode;
                member.facts.parent = seen.facts.parent;
                cleared.extend((mode == Mode::Off && matches!(member.state, State::Clean)).then_some(*pid));
            } else if (mode != Mode::Off || seen.touched.is_some()) && !self.strangers.contains_key(pid) {
                let age = if seen.facts.is_fork { FORK_AGE } else { EXEC_AGE };
                if self.settings.rules.is_empty() || seen.facts.age() >= age {
                    newcomers.push((seen.facts.clone(), mode));
                }
            }
        }
        for pid in cleared {
            self.census.absolve(pid);
            self.members.remove(&pid);
        }
        for (facts, mode) in newcomers.into_iter().filter(|(facts, _)| !facts.borrows_memory()) {
            match self.admit(&facts, mode, keeper) {
                Ok(member) => _ = self.members.insert(facts.pid, member),
                Err(error) if has_gone(&error) => self.census.look_again(facts.pid),
                Err(error) => {
                    let (pid, name, what) = (facts.pid, facts.name.clone(), Happening::Refused(error.to_string()));
                    keeper.hear(Event { pid, name, build_id: String::new(), what });
                    self.strangers.insert(pid, facts);
                }
            }
        }
    }

    fn admit(&mut self, facts: &Facts, mode: Mode, keeper: &mut dyn Keeper) -> Result<Member> {
        let target = member::hold(facts)?;
        let file = target.open_executable().map_err(|_| ProcessError::Gone)?;
        let key = images::key(&file).ok_or(ProcessError::Gone)?;
        let build_id = match self.build_ids.get(&key) {
            Some(known) => known.clone(),
            None => record::image_id(&*images::open(file).map_err(|_| Error::NotX86_64(facts.pid))?),
        };
        self.build_ids.insert(key, build_id.clone());
        if !self.builds.contains_key(&build_id) {
            let profile = match &self.settings.options.profile {
                Some(given) => {
                    let refusal = warm::check_build(given, facts.pid, &build_id).err();
                    if let Some(what) = refusal.as_ref().map(|why| Happening::Refused(why.to_string())) {
                        keeper.hear(Event {
                            pid: facts.pid,
                            name: facts.name.clone(),
                            build_id: build_id.clone(),
                            what,
                        });
                    }
                    refusal.is_none().then(|| Arc::clone(given))
                }
                None => keeper.stored_profile(&build_id).map(Arc::new),
            };
            let file_name = facts.executable().and_then(|exe| Some(exe.file_name()?.to_string_lossy().into_owned()));
            let name = file_name.unwrap_or_else(|| facts.name.clone());
            self.builds.insert(build_id.clone(), Build::new(name, profile, keeper.is_blocked(&build_id)));
        }
        Member::new(facts.clone(), target, build_id, mode)
    }

    /// Records that a member is about to be changed.
    fn touch(&mut self, pid: i32, keeper: &mut dyn Keeper) {
        self.census.touch(pid, reopt_process::ticks_now().saturating_sub(1));
        self.save_roster(keeper);
    }

    fn save_roster(&mut self, keeper: &mut dyn Keeper) {
        if let Some(Err(error)) = self.roster.as_mut().map(|roster| roster.save(self.census.touched())) {
            let (pid, what) = (std::process::id() as i32, Happening::Failed(error.to_string()));
            keeper.hear(Event { pid, name: "reopt".into(), build_id: String::new(), what });
        }
    }

    fn tidy(&mut self) {
        let mut has_freed = false;
        for (id, build) in &mut self.builds {
            let members = || self.members.values().filter(|member| member.build == *id);
            if members().next().is_some() {
                build.last_member = Instant::now();
            }
            has_freed |= build.tidy(|lineage| members().any(|member| member.facts.lineage == lineage));
        }
        if self.roster.is_some() {
            self.builds.retain(|_, build| build.last_member.elapsed() < BUILD_LIFE || !build.after_loss.is_over());
            self.build_ids.retain(|_, id| self.builds.contains_key(id));
        }
        if has_freed {
            reopt_process::return_free_memory();
        }
    }

    pub fn overview(&self) -> Overview {
        let mut phases = [0; PHASES.len()];
        for member in self.members.values() {
            let build = self.builds.get(&member.build);
            phases[match member.state {
                State::Pilot => 1,
                State::Optimized { .. } => 2,
                _ if build.is_some_and(|build| build.is_blocked) => 5,
                _ if build.is_some_and(|build| !build.after_loss.is_over()) => 3,
                _ if member.is_refused => 4,
                _ => 0,
            }] += 1;
        }
        phases[4] += self.strangers.len();
        let mut optimized = FxHashMap::<&str, usize>::default();
        for member in self.members.values().filter(|member| member.mode == Mode::Optimize) {
            *optimized.entry(&member.build).or_default() += usize::from(member.is_changed());
        }
        let describe = |(build_id, build): (&String, &Build)| BuildOverview {
            build_id: build_id.clone(),
            name: build.name.clone(),
            processes: build.processes,
            optimized: optimized.get(&build_id[..]).copied(),
            speedup: build.speedup,
            share_in_cache: build.share_in_cache,
        };
        let builds = self.builds.iter().map(describe).collect();
        Overview {
            phases,
            changed: self.changed(),
            builds,
            longest_pause: self.cost.longest_pause,
            rollbacks: self.rollbacks,
        }
    }
}

impl Member {
    fn event(&self, what: Happening) -> Event {
        Event { pid: self.facts.pid, name: self.facts.name.clone(), build_id: self.build.clone(), what }
    }
}

/// Whether the process has ended or started another program, which is no failure.
fn has_gone(error: &Error) -> bool {
    use ProcessError::{Gone, IsThread, NoProgram, NoSuchProcess};
    matches!(error, Error::Process(Gone | NoSuchProcess(_) | NoProgram { .. } | IsThread { .. }))
}
