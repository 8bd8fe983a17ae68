//! Choosing the thread to stop, and keeping the account of stops.
//!
//! While any thread runs user code, only such a thread is stopped. An idle process lends one sleeping thread, whose
//! call restarts exactly.

use std::time::{Duration, Instant};

use crate::catch::{Method, catch};
use crate::error::{ProcessError, Result};
use crate::hold::Hold;
use crate::process::Process;
use crate::restartable::{Restart, restart_of};
use crate::stopped::Stopped;
use crate::threads::{Activity, Position};

/// How long one thread is waited for. It grows with each miss, since a thread may be waiting for a CPU.
const PATIENCE: std::ops::Range<Duration> = Duration::from_millis(2)..Duration::from_millis(32);
/// A process that has used no CPU for this long is idle.
const IDLE_TIME: Duration = Duration::from_millis(30);
/// So is one whose threads have been held up, or have run only in the kernel or too briefly to be caught, for this long.
const ELUSIVE_TIME: Duration = Duration::from_secs(1);
const GIVE_UP_TIME: Duration = Duration::from_secs(3);
/// Looking at this many threads takes less time than a stop.
const FEW_THREADS: usize = 16;
/// With more, all are looked at in no more than this share of the time, unless none of the known ones runs.
const SCANNING_SHARE: f64 = 0.02;

#[derive(Clone, Copy, Debug, Default)]
pub struct Stops {
    pub count: usize,
    pub longest: Duration,
    pub total: Duration,
}

#[derive(Default)]
pub struct Catcher {
    pub stops: Stops,
    /// While there is one, it serves every request. A signal ends it.
    pub hold: Option<Hold>,
    /// The threads that were last seen to run.
    recent: Vec<i32>,
    next_scan: Option<Instant>,
    /// Since when the process has done nothing but our work, and its CPU time.
    quiet: Option<(Instant, Duration)>,
    /// When a thread was last borrowed because none could be met.
    borrowed: Option<Instant>,
    turn: usize,
}

type Work<'a, T> = &'a mut (dyn FnMut(&mut Stopped) -> Result<T> + Send);

impl Catcher {
    /// Runs `work` while one thread is stopped; again with another stop if it fails with `Busy`. Fails with `Asleep` if
    /// no thread runs and none can be borrowed.
    pub fn any<T: Send>(
        &mut self,
        process: &Process,
        mut work: impl FnMut(&mut Stopped) -> Result<T> + Send,
    ) -> Result<T> {
        if let Some(outcome) = self.while_held(process, &mut work) {
            return outcome;
        }
        let (mut began, mut patience) = (Instant::now(), PATIENCE.start);
        let mut why = ProcessError::Busy("no thread could be met in user code");
        while began.elapsed() < GIVE_UP_TIME {
            let looking = Instant::now();
            let running = self.running(process)?;
            if !running.is_empty() {
                // The time that it takes to find it among thousands does not make a thread hard to meet.
                began += looking.elapsed();
            }
            let is_idle = running.is_empty() && self.is_idle(process)?;
            // One step takes several stops, and a process that only polls is no easier to meet for the next.
            let is_elusive = running.is_empty() && self.borrowed.is_some_and(|at| at.elapsed() < ELUSIVE_TIME);
            let outcome = if is_idle
                || (is_elusive && began.elapsed() < PATIENCE.end)
                || began.elapsed() > ELUSIVE_TIME && self.turn.is_multiple_of(4)
            {
                match find_sleeper(process)? {
                    Some((tid, method)) => {
                        self.borrowed = (!is_idle).then(Instant::now);
                        self.borrow(process, tid, method, &mut work)
                    }
                    None if is_idle => return Err(ProcessError::Asleep),
                    None => Ok(None),
                }
            } else {
                // A thread that works in short spells is seldom seen at it, but can be waited for.
                let candidates = if running.is_empty() { &self.recent } else { &running };
                match candidates.get(self.turn % candidates.len().max(1)) {
                    Some(&tid) => self.stop(process, tid, Method::Running(patience), &mut work),
                    None => Ok(None),
                }
            };
            match outcome {
                Ok(Some(value)) => return Ok(value),
                Ok(None) => patience = PATIENCE.end.min(patience * 2),
                Err(error @ ProcessError::Busy(_)) => why = error,
                // A sleeping thread can be borrowed without that right.
                Err(error @ ProcessError::SamplingDenied { .. }) => {
                    why = error;
                    std::thread::sleep(PATIENCE.start);
                }
                Err(error) => return Err(error),
            }
            self.turn += 1;
            std::thread::sleep(Duration::from_micros(200));
        }
        Err(if process.is_alive() { why } else { ProcessError::Gone })
    }

    fn while_held<T>(&mut self, process: &Process, work: Work<T>) -> Option<Result<T>> {
        let outcome = self.hold.as_mut()?.lend(process, work);
        self.hold.take_if(|_| matches!(outcome, Err(ProcessError::Busy(_)))).is_none().then_some(outcome)
    }

    /// Gives `look` a thread's position, while the thread is there. It is stopped only if it runs. `None` if it has ended,
    /// is the kernel's, or cannot be met in user code.
    pub fn look<T: Send>(
        &mut self,
        process: &Process,
        tid: i32,
        mut look: impl FnMut(Position) -> T + Send,
    ) -> Result<Option<T>> {
        if let Some(found) = self.meet(process, tid, &mut |stopped| Ok(look(stopped.position())))? {
            return Ok(Some(found));
        }
        Ok(match process.activity(tid) {
            Some(Activity::Still(position, _)) => Some(look(position)),
            _ => None,
        })
    }

    /// Runs `work` on this thread, if it runs user code soon and does not go to sleep first.
    pub fn meet<T: Send>(&mut self, process: &Process, tid: i32, work: Work<T>) -> Result<Option<T>> {
        if let Some(outcome) = self.while_held(process, work) {
            return outcome.map(Some);
        }
        let mut patience = PATIENCE.start;
        while patience <= PATIENCE.end && process.is_runnable(tid) {
            match self.stop(process, tid, Method::Running(patience), work) {
                Ok(None) | Err(ProcessError::Busy(_) | ProcessError::SamplingDenied { .. }) => patience *= 2,
                outcome => return outcome,
            }
        }
        Ok(None)
    }

    fn stop<T: Send>(&mut self, process: &Process, tid: i32, method: Method, work: Work<T>) -> Result<Option<T>> {
        let Some((held, result)) = catch(process, tid, method, work)? else { return Ok(None) };
        let Stops { count, longest, total } = self.stops;
        self.stops = Stops { count: count + 1, longest: longest.max(held), total: total + held };
        result.transpose()
    }

    fn borrow<T: Send>(&mut self, process: &Process, tid: i32, method: Method, work: Work<T>) -> Result<Option<T>> {
        let outcome = self.stop(process, tid, method, work);
        // What the thread uses on its way back into its call is no sign of life.
        let began = Instant::now();
        while process.is_runnable(tid) && began.elapsed() < PATIENCE.start {
            std::thread::sleep(Duration::from_micros(50));
        }
        self.quiet = self.quiet.zip(process.cpu_time().ok()).map(|((since, _), used)| (since, used));
        outcome
    }

    fn is_idle(&mut self, process: &Process) -> Result<bool> {
        let used = process.cpu_time()?;
        let since = self.quiet.filter(|&(_, before)| before == used).map_or_else(Instant::now, |(since, _)| since);
        self.quiet = Some((since, used));
        let is_held_up = self.recent.iter().any(|&tid| process.is_held_up(tid));
        Ok(since.elapsed() >= if is_held_up { ELUSIVE_TIME } else { IDLE_TIME })
    }

    /// The threads that run or wait for a CPU. The main thread comes last: while it is traced, an ignored signal to the process can wake any other.
    pub fn running(&mut self, process: &Process) -> Result<Vec<i32>> {
        if let Some(hold) = &self.hold {
            return Ok(vec![hold.tid.as_raw()]);
        }
        let runnable = |threads: &[i32]| threads.iter().copied().filter(|&tid| process.is_runnable(tid)).collect();
        let mut running: Vec<i32> = runnable(&self.recent);
        if running.is_empty() || self.next_scan.is_none_or(|due| Instant::now() >= due) {
            let (began, threads) = (Instant::now(), process.threads()?);
            running = runnable(&threads);
            let rest = began.elapsed().div_f64(SCANNING_SHARE);
            self.next_scan = (threads.len() > FEW_THREADS).then(|| Instant::now() + rest);
            match &threads[..] {
                _ if !running.is_empty() => self.recent.clone_from(&running),
                [_] => self.recent = threads,
                _ => self.recent.retain(|tid| threads.contains(tid)),
            }
        }
        if !process.is_alive() {
            return Err(ProcessError::Gone);
        }
        running.sort_by_key(|&tid| tid == process.pid());
        Ok(running)
    }
}

/// The sleeping thread that is safest to borrow.
fn find_sleeper(process: &Process) -> Result<Option<(i32, Method)>> {
    let mut best: Option<(Restart, i32, Method)> = None;
    // The main thread is listed first.
    for tid in process.threads()?.into_iter().rev().filter(|&tid| process.is_asleep(tid)) {
        if let Some(Activity::Still(_, call)) = process.activity(tid)
            && let Some(restart) = restart_of(process, tid, call)
            && best.is_none_or(|(known, ..)| restart < known)
            && !process.is_frozen(tid)
        {
            best = Some((restart, tid, Method::Sleeping(call)));
            if restart == Restart::Plain {
                break;
            }
        }
    }
    Ok(best.map(|(_, tid, method)| (tid, method)))
}
