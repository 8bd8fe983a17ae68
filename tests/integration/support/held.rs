//! Two processes that cannot run: one is stopped, and one is frozen.

use std::time::{Duration, Instant};

use super::{Cgroup, Process, Server, Signal, wait_until};

/// Drop it after the processes have ended.
pub struct Held {
    stopped: Process,
    group: Cgroup,
}

impl Held {
    /// Work on a small process takes a moment, unless it waits for one of these.
    const HELD_UP: Duration = Duration::from_secs(8);

    pub fn new([stopped, frozen]: [Process; 2]) -> Self {
        let group = Cgroup::new(&Server::unique_name());
        stopped.stop();
        group.freeze(frozen);
        Self { stopped, group }
    }

    #[track_caller]
    pub fn assert_not_waited_for<T>(&self, work: impl FnOnce() -> T) -> T {
        let (began, outcome) = (Instant::now(), work());
        assert!(began.elapsed() < Self::HELD_UP, "it was held up for {:?}", began.elapsed());
        wait_until("it to be stopped still", || self.stopped.status("State").starts_with('T'));
        self.group.wait_until_frozen();
        outcome
    }

    pub fn release(&self) {
        self.stopped.signal(Signal::SIGCONT);
        self.group.thaw();
    }
}
