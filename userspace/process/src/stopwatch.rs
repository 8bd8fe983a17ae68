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
        // A clock that only counts takes no notice of being told to exclude the kernel.
        let mut attributes = ring::attributes(perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_TASK_CLOCK);
        attributes.set_inherit(1);
        attributes.set_inherit_thread(1);
        attributes.set_remove_on_exec(1);
        let event = ring::open(attributes, process.pid(), -1);
        let event = event.map_err(|error| process.failure("perf_event_open", error))?;
        Ok(Self { event: event.into(), before: process.cpu_time()? })
    }

    pub fn read(&self) -> Duration {
        let mut nanoseconds = [0; 8];
        // A software event can always be read.
        let _ = (&self.event).read(&mut nanoseconds);
        self.before + Duration::from_nanos(u64::from_le_bytes(nanoseconds))
    }
}
