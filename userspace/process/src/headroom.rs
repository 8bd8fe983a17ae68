//! Whether the CPU time that we use is taken from the target.

use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};
use procfs::{CurrentSI, KernelStats};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::process::Process;

/// The kernel counts idle time in hundredths of a second.
const PERIOD: Duration = Duration::from_millis(200);
/// Reading it costs CPU time too, so we use this much between two readings.
const LEAST_USE: Duration = Duration::from_millis(5);
/// We take nothing from anybody where the CPUs have this much time to spare, our own included,
const ENOUGH: f64 = 0.8;
/// unless they idle less than this and threads wait for them.
const SATURATED: f64 = 0.1;

/// That of all our threads.
pub fn own_cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).map(Duration::from).unwrap_or_default()
}

pub fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default()
}

#[derive(Default)]
pub struct Headroom {
    /// The idle time of our CPUs, and our own CPU time.
    seen: Option<(Instant, Duration, Duration)>,
    loss: f64,
}

impl Headroom {
    /// The seconds of its service that the process loses for each CPU-second of ours.
    pub fn loss(&mut self, process: &Process) -> f64 {
        if self.seen.is_none_or(|(at, _, own)| at.elapsed() >= PERIOD && own_cpu_time() >= own + LEAST_USE) {
            self.loss = self.measure(process).unwrap_or(1.0);
        }
        self.loss
    }

    /// Whether it lost nothing, as last measured.
    pub fn is_ample(&self) -> bool {
        self.seen.is_some() && self.loss == 0.0
    }

    fn measure(&mut self, process: &Process) -> Option<f64> {
        let cpus = |set: CpuSet| (0..CpuSet::MAX_CPU).filter(move |&cpu| set.is_set(cpu));
        let (ours, theirs) =
            (sched_getaffinity(None).ok()?, sched_getaffinity(rustix::process::Pid::from_raw(process.pid())).ok()?);
        let (now, own) = (Instant::now(), own_cpu_time());
        if !cpus(ours).any(|cpu| theirs.is_set(cpu)) {
            self.seen = Some((now, Duration::MAX, own));
            return Some(0.0);
        }
        let stats = KernelStats::current().ok()?;
        let times = cpus(ours).filter_map(|cpu| stats.cpu_time.get(cpu));
        let idle: Duration = times.map(|time| time.idle_duration() + time.iowait_duration().unwrap_or_default()).sum();
        let has_room = self.seen.replace((now, idle, own)).is_some_and(|(then, idle_then, own_then)| {
            let [idle, own] = [idle.saturating_sub(idle_then), own.saturating_sub(own_then)]
                .map(|time| time.div_duration_f64(now - then));
            let has_queue = stats.procs_running.is_some_and(|running| running as usize > stats.cpu_time.len());
            idle + own >= ENOUGH && !(idle < SATURATED && has_queue)
        });
        Some(if has_room { 0.0 } else { 1.0 / f64::from(ours.count().max(1)) })
    }
}
