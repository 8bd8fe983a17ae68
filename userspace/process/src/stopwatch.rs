//! The CPU time of a process that is not our child, which can still be read once it has gone.

use std::fs::File;
use std::io::Read;
use std::time::Duration;

use perf_event_open_sys::bindings as perf;

use crate::error::Result;
use crate::process::Process;
use crate::ring;

pub struct Stopwatch {
    event: File,
    before: Duration,
}

impl Stopwatch {
    /// Covers its main thread and the threads that this starts from now on, until it starts another program.
    pub fn start(process: &Process) -> Result<Self> {
        Ok(Self { event: open(process, false)?, before: process.cpu_time()? })
    }

    /// The same with the processes that it forks from now on, each until it starts another program.
    pub fn with_forks(process: &Process) -> Result<Self> {
        Ok(Self { event: open(process, true)?, before: process.cpu_time()? })
    }

    pub fn read(&self) -> Duration {
        self.before + count(&self.event)
    }
}

impl Process {
    /// From now on its samples and its `work_time` take in the processes that it forks. For one with a single thread.
    pub fn follow_forks(&self) -> Result<()> {
        let Stopwatch { event, before } = Stopwatch::with_forks(self)?;
        self.forks.get_or_init(|| (event, before));
        Ok(())
    }

    pub fn follows_forks(&self) -> bool {
        self.forks.get().is_some()
    }

    /// Its CPU time, with that of the forks that it follows.
    pub fn work_time(&self) -> Result<Duration> {
        self.cpu_time().map(|own| self.forks.get().map_or(own, |(event, before)| own.max(*before + count(event))))
    }
}

fn open(process: &Process, with_forks: bool) -> Result<File> {
    // A clock that only counts takes no notice of being told to exclude the kernel.
    let mut attributes = ring::attributes(perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_TASK_CLOCK);
    attributes.set_inherit(1);
    attributes.set_inherit_thread((!with_forks).into());
    attributes.set_remove_on_exec(1);
    ring::open(attributes, process.pid(), -1).map(File::from).map_err(|error| process.failure("perf_event_open", error))
}

fn count(mut event: &File) -> Duration {
    let mut nanoseconds = [0; 8];
    // A software event can always be read.
    let _ = event.read(&mut nanoseconds);
    Duration::from_nanos(u64::from_le_bytes(nanoseconds))
}
