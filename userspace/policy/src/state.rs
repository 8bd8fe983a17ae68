//! Everything that the policy knows, and the actions that one step has decided on so far.

use std::collections::BTreeMap;

use crate::build::Build;
use crate::member::{Member, Running};
use crate::pilot::Pilot;
use crate::protocol::{Action, BuildKey, Job, Pid, Scope, Settings, Time};
use crate::tuning::Tuning;

pub(crate) struct State {
    pub tuning: Tuning,
    pub settings: Settings,
    pub members: BTreeMap<Pid, Member>,
    pub builds: BTreeMap<BuildKey, Build>,
    pub pilots: BTreeMap<Pid, Pilot>,
    /// Whether the code is to be kept, once it is time to leave.
    pub leaving: Option<bool>,
    pub last_inspection: Option<Time>,
    pub now: Time,
    pub actions: Vec<Action>,
}

impl State {
    pub fn new(tuning: Tuning, settings: Settings) -> Self {
        let (members, builds, pilots, leaving, last_inspection, now, actions) = Default::default();
        Self { tuning, settings, members, builds, pilots, leaving, last_inspection, now, actions }
    }

    pub fn is_alone(&self) -> bool {
        self.settings.scope == Scope::Process
    }

    /// How many more processes may be changed.
    pub fn room(&self) -> usize {
        self.settings.max_processes.saturating_sub(self.members.values().filter(|member| member.is_changed()).count())
    }

    pub fn start(&mut self, pid: Pid, job: Job) {
        let Some(member) = self.members.get_mut(&pid) else { return };
        let generation = self.builds.get(&member.build).map_or(0, |build| build.generation);
        member.job = Some(Running { job, since: self.now, computed: None, generation, is_cancelled: false });
        self.actions.push(Action::Start(pid, job));
    }

    pub fn cancel(&mut self, pid: Pid) {
        let running = self.members.get_mut(&pid).and_then(|member| member.job.as_mut());
        let running = running.filter(|running| !matches!(running.job, Job::Release { .. }));
        if running.is_some_and(|running| !std::mem::replace(&mut running.is_cancelled, true)) {
            self.actions.push(Action::Cancel(pid));
        }
    }
}
