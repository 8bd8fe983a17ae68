//! Perf samples of every thread of one process, present and future, and of the forks that it follows.
//!
//! Each existing thread gets one event per CPU, which the threads that it starts inherit. The kernel lets inherited
//! events share a buffer only per CPU.

use std::collections::{HashMap, HashSet, hash_map::Entry};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use perf_event_open_sys::{bindings as perf, ioctls};

use crate::error::{ProcessError, Result};
use crate::process::Process;
use crate::ring::{self, Ring};

/// Holds half a second of samples at 5 kHz, and fits the locked memory that an unprivileged user gets per CPU.
const RING_BYTES: usize = 128 << 10;
const STACK_POINTER: u64 = 1 << 7;
/// Callers that lie further up a thread's stack than this are lost.
const STACK_BYTES: u32 = 32 << 10;
/// The general registers and the instruction pointer, in perf's numbering.
const REGISTERS: u64 = 0x00ff_01ff;

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub tid: i32,
    pub ip: u64,
    pub sp: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    Cycles,
    CpuClock,
}

impl Clock {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cycles => "cycles",
            Self::CpuClock => "cpu-clock",
        }
    }
}

pub struct Sampler {
    pid: i32,
    with_forks: bool,
    pub clock: Clock,
    pub frequency: u64,
    /// The frequency, or less for the time being.
    rate: u64,
    is_on: bool,
    rings: HashMap<i32, Ring>,
    events: Vec<OwnedFd>,
    contents: Contents,
}

/// What a sample holds besides its instruction pointer.
#[derive(Clone, Copy)]
pub(crate) enum Contents {
    StackPointer,
    Registers,
    /// The registers too.
    Stack {
        ring_bytes: usize,
    },
}

impl Sampler {
    /// Samples user code `frequency` times per second of each thread's CPU time.
    pub fn start(process: &Process, frequency: u64) -> Result<Self> {
        Self::start_with(process, frequency, Contents::StackPointer)
    }

    /// For `drain_registers`. It has room for 780 samples on each CPU.
    pub fn of_registers(process: &Process, frequency: u64) -> Result<Self> {
        Self::start_with(process, frequency, Contents::Registers)
    }

    pub(crate) fn start_with(process: &Process, frequency: u64, contents: Contents) -> Result<Self> {
        crate::listing::allow_many_descriptors();
        let allowed = std::fs::read_to_string("/proc/sys/kernel/perf_event_max_sample_rate");
        let frequency = frequency.min(allowed.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(u64::MAX));
        let threads = process.threads()?;
        let with = |clock| {
            let mut sampler = Self {
                pid: process.pid(),
                with_forks: process.follows_forks(),
                clock,
                frequency,
                rate: frequency,
                is_on: true,
                rings: HashMap::new(),
                events: Vec::new(),
                contents,
            };
            sampler.follow(process, threads.clone()).map(|()| sampler)
        };
        with(Clock::Cycles).or_else(|_| with(Clock::CpuClock)).map_err(|error| match error.kind() {
            _ if !process.is_alive() => ProcessError::Gone,
            io::ErrorKind::PermissionDenied => ProcessError::sampling_denied(process.pid()),
            _ if error.raw_os_error() == Some(libc::EMFILE) => ProcessError::TooManyThreads { threads: threads.len() },
            _ => ProcessError::system("perf_event_open", error),
        })
    }

    fn follow(&mut self, process: &Process, threads: Vec<i32>) -> io::Result<()> {
        let mut known = HashSet::new();
        // The second listing catches threads that were started, by one not yet followed, during the first pass.
        for tid in threads.into_iter().chain(std::iter::once_with(|| process.threads()).flatten().flatten()) {
            if known.insert(tid) {
                ring::cpus().try_for_each(|cpu| self.follow_on(tid, cpu))?;
            }
        }
        if self.rings.is_empty() { Err(io::Error::from_raw_os_error(libc::ENODEV)) } else { Ok(()) }
    }

    fn follow_on(&mut self, tid: i32, cpu: i32) -> io::Result<()> {
        let event = match self.open(tid, cpu) {
            Ok(event) => event,
            // The thread has ended, or the CPU is offline.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ESRCH | libc::ENODEV)) => return Ok(()),
            Err(error) => return Err(error),
        };
        let bytes = if let Contents::Stack { ring_bytes } = self.contents { ring_bytes } else { RING_BYTES };
        match self.rings.entry(cpu) {
            Entry::Vacant(entry) => _ = entry.insert(Ring::map(event, bytes)?),
            Entry::Occupied(ring) => {
                // SAFETY: both are open perf events, and the request takes a descriptor by value.
                if unsafe { ioctls::SET_OUTPUT(event.as_raw_fd(), ring.get().event.as_raw_fd()) } < 0 {
                    return Err(io::Error::last_os_error());
                }
                self.events.push(event);
            }
        }
        Ok(())
    }

    fn open(&self, tid: i32, cpu: i32) -> io::Result<OwnedFd> {
        let mut attributes = match self.clock {
            Clock::Cycles => ring::attributes(perf::PERF_TYPE_HARDWARE, perf::PERF_COUNT_HW_CPU_CYCLES),
            Clock::CpuClock => ring::attributes(perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_CPU_CLOCK),
        };
        attributes.sample_type = (perf::PERF_SAMPLE_IP | perf::PERF_SAMPLE_TID | perf::PERF_SAMPLE_REGS_USER).into();
        attributes.sample_regs_user =
            if matches!(self.contents, Contents::StackPointer) { STACK_POINTER } else { REGISTERS };
        if let Contents::Stack { .. } = self.contents {
            attributes.sample_type |= u64::from(perf::PERF_SAMPLE_STACK_USER);
            attributes.sample_stack_user = STACK_BYTES;
        }
        attributes.__bindgen_anon_1.sample_freq = self.frequency;
        attributes.set_freq(1);
        attributes.set_inherit(1);
        attributes.set_inherit_thread((!self.with_forks).into());
        attributes.set_remove_on_exec(self.with_forks.into());
        ring::open(attributes, tid, cpu)
    }

    /// Samples at no more than `rate` from now on. Threads that have started since the sampler did keep their rate.
    pub fn limit(&mut self, rate: u64) {
        let rate = rate.min(self.frequency).max(1);
        if std::mem::replace(&mut self.rate, rate) == rate {
            return;
        }
        // The kernel has turned the clock's frequency into a period.
        let value = if self.clock == Clock::CpuClock { 1_000_000_000 / rate } else { rate };
        for event in self.rings.values().map(|ring| &ring.event).chain(&self.events) {
            // SAFETY: it is an open perf event, and the request reads one word. If it fails, the rate stays.
            unsafe { libc::ioctl(event.as_raw_fd(), perf::PERIOD as _, &raw const value) };
        }
    }

    /// While it is off, it takes no samples and adds far less to a context switch. It starts on.
    pub fn switch(&mut self, on: bool) {
        if std::mem::replace(&mut self.is_on, on) == on {
            return;
        }
        for event in self.rings.values().map(|ring| &ring.event).chain(&self.events) {
            // SAFETY: it is an open perf event, and the request takes flags by value. If it fails, the event stays as it is.
            unsafe { if on { ioctls::ENABLE(event.as_raw_fd(), 0) } else { ioctls::DISABLE(event.as_raw_fd(), 0) } };
        }
    }

    /// The samples taken since the last call. Those that did not fit the buffers are lost.
    pub fn drain(&mut self) -> Vec<Sample> {
        let mut samples = Vec::new();
        self.visit(|tid, ip, rest| {
            samples.extend(rest.first().map(|sp| Sample { tid, ip, sp: u64::from_le_bytes(*sp) }))
        });
        samples
    }

    /// The values of all registers in the samples taken since the last call.
    pub fn drain_registers(&mut self) -> Vec<u64> {
        let mut values = Vec::new();
        self.visit(|_, _, rest| values.extend(rest.iter().copied().map(u64::from_le_bytes)));
        values
    }

    /// Passes on each new sample's thread, instruction pointer, and words from the registers on.
    pub(crate) fn visit(&mut self, mut visit: impl FnMut(i32, u64, &[[u8; 8]])) {
        for ring in self.rings.values_mut() {
            ring.visit(|kind, _, record| {
                if kind == perf::PERF_RECORD_SAMPLE
                    && let [ip, ids, _abi, ref words @ ..] = *record
                    && (self.with_forks || u64::from_le_bytes(ids) as i32 == self.pid)
                {
                    visit((u64::from_le_bytes(ids) >> 32) as i32, u64::from_le_bytes(ip), words);
                }
            });
        }
    }
}
