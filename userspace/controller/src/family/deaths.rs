//! Noticing that members have gone, and that one crashed with our code in it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use reopt_process::{Facts, LifeEvent, Process, crash_signal};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::engine::Member;
use crate::engine::events::{Event, EventKind};

/// From losing its memory to having an exit status. A process that has none by then has started another program.
const DYING_TIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Deaths {
    /// The name and build of each process that has our code, however briefly it lives.
    carriers: FxHashMap<i32, Arc<(String, String)>>,
    /// Former members whose status is still to come, where the kernel does not announce it.
    dying: Vec<(Instant, Arc<Process>)>,
    /// Members that may have gone. One whose main thread has ended stays here, since the others end unannounced.
    pub suspects: FxHashSet<i32>,
}

fn runs_on(pid: i32) -> bool {
    Facts::of(pid).is_some_and(|facts| facts.has_program)
}

impl Deaths {
    pub fn expect(&mut self, member: &Member) {
        self.carriers.insert(member.facts.pid, Arc::new((member.facts.name.clone(), member.build_id.clone())));
    }

    pub fn forget(&mut self, pid: i32) {
        self.carriers.remove(&pid);
    }

    /// For a member that has ended or started another program. `is_announced` if the kernel tells us how.
    pub fn note_gone(&mut self, member: Member, is_announced: bool) {
        let pid = member.facts.pid;
        match is_announced {
            true => {}
            false if runs_on(pid) => self.forget(pid),
            false => self.dying.push((Instant::now(), member.process)),
        }
    }

    /// Returns the crash that the event tells of.
    pub fn hear(&mut self, event: LifeEvent) -> Option<Event> {
        match event {
            LifeEvent::Fork { parent, child } => match self.carriers.get(&parent).cloned() {
                Some(carrier) => _ = self.carriers.insert(child, carrier),
                None => self.forget(child),
            },
            LifeEvent::Exec(pid) => self.forget(pid),
            LifeEvent::Exit { pid, status: 0 } if self.carriers.contains_key(&pid) && runs_on(pid) => {}
            LifeEvent::Exit { pid, status } => {
                let (name, build_id) = Arc::unwrap_or_clone(self.carriers.remove(&pid)?);
                return Some(Event::new(pid, &name, &build_id, EventKind::Crashed(crash_signal(status)?)));
            }
            LifeEvent::Lost => self.carriers.clear(),
            LifeEvent::Renamed(_) | LifeEvent::Traced(_) | LifeEvent::Behind => {}
        }
        None
    }

    pub fn poll_dying(&mut self) -> Vec<LifeEvent> {
        let mut events = Vec::new();
        self.dying.retain(|(since, process)| {
            let status = process.exit_status().or((since.elapsed() > DYING_TIME).then_some(0));
            events.extend(status.map(|status| LifeEvent::Exit { pid: process.pid(), status }));
            status.is_none()
        });
        events
    }
}
