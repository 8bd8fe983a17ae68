//! Stopping one given thread without taking it out of a system call.
//!
//! A perf event that excludes the kernel fires only while the thread runs user code. There are two ways to turn that
//! into a stop.
//!
//! - *Preempting.* We wait as a real-time thread on the thread's own CPU, and the event wakes us. The thread is then
//!   off the CPU, still in user code, while we seize and interrupt it. It is never traced while it sleeps, and is sent
//!   a signal only if it gets to run after all.
//! - *Signalling*, where we may not be real-time or may not run on that CPU. We seize the thread, and the event sends it
//!   a signal that it neither handles nor blocks. Its tracer sees that, and if we are dead it is ignored.
//!
//! Each catch runs on a thread of its own. The kernel detaches a thread's tracees when it ends, which is the only way
//! to let go of one that never stopped.

use std::cell::Cell;
use std::io;
use std::time::{Duration, Instant};

use libc::user_regs_struct;
use nix::sys::ptrace;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::Signal;
use nix::unistd::{Pid, gettid};

use crate::alarm::{Alarm, WAKE};
use crate::error::{ProcessError, Result};
use crate::proc_file::Whereabouts;
use crate::process::Process;
use crate::restartable::{self, RESTART_NO_HANDLER, RESTART_WITH_BLOCK};
use crate::stopped::{self, Stop, Stopped};
use crate::syscall::Syscall;
use crate::threads::{Activity, Call};
use crate::tick::Tick;
use crate::{priority, proc_file, seccomp, signals};

/// Ignored unless a program says otherwise.
const QUIET_SIGNALS: [Signal; 2] = [Signal::SIGURG, Signal::SIGWINCH];
/// How often a wait for a stop looks at the time.
const ALARM_PERIOD: Duration = Duration::from_millis(50);
/// The scheduler seldom moves a thread that has run within this time. A look that takes longer is out of date.
const CACHE_HOT: Duration = Duration::from_micros(500);

thread_local!(static IS_TRACER: Cell<bool> = const { Cell::new(false) });

#[derive(Clone, Copy, Debug)]
pub(crate) enum Method {
    /// In user code, if the thread runs some within this time.
    Running(Duration),
    /// In this call, which restarts exactly.
    Sleeping(Call),
}

/// What came of a stop: how long it lasted, and the work's result unless the thread was at no safe point.
pub(crate) type Caught<T> = (Duration, Option<Result<T>>);

/// `None` if the thread was not stopped.
pub(crate) fn catch<T: Send>(
    process: &Process,
    tid: i32,
    method: Method,
    work: &mut (dyn FnMut(&mut Stopped) -> Result<T> + Send),
) -> Result<Option<Caught<T>>> {
    // Within a hold, the outer catch has this already, and a second could wait for a stop that waits for the first.
    let _no_job_control = (!IS_TRACER.get()).then(signals::NoJobControl::new);
    let was_unconfined = proc_file::status(process.pid(), tid).is_some_and(|status| status.seccomp == Some(0));
    let mut tracer_id = None;
    let tracer = || {
        tracer_id = Some(gettid());
        IS_TRACER.set(true);
        let _alarm = Alarm::every(ALARM_PERIOD).map_err(|errno| ProcessError::system("starting a timer", errno))?;
        let stopped = match method {
            Method::Running(patience) => in_user_code(process, Pid::from_raw(tid), patience)?,
            Method::Sleeping(call) => in_call(process, Pid::from_raw(tid), call)?,
        };
        Ok(stopped.map(|mut stopped| {
            stopped.was_unconfined = was_unconfined;
            // The thread's ID may have passed to another process before we seized it.
            let is_ours = process.is_alive() && process.has_thread(tid);
            let result = (is_ours && stopped.is_at_safe_point()).then(|| work(&mut stopped));
            (stopped.elapsed(), result)
        }))
    };
    let outcome = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, tracer);
        let thread = thread.map_err(|error| ProcessError::system("starting a thread", error))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    });
    // A thread can be joined a moment before the kernel lets go of its tracee.
    let (began, is_there) =
        (Instant::now(), |id: Pid| std::fs::exists(format!("/proc/self/task/{id}")).unwrap_or(false));
    while !matches!(outcome, Ok(Some(_))) && tracer_id.is_some_and(is_there) && began.elapsed() < Duration::from_secs(1)
    {
        stopped::nap(began);
    }
    outcome
}

fn in_user_code(process: &Process, tid: Pid, patience: Duration) -> Result<Option<Stopped<'_>>> {
    let Some(stat) = process.user_thread(tid.as_raw()) else { return Ok(None) };
    let outranks = priority::raise() && stat.policy.is_none_or(|policy| !matches!(policy, 1 | 2 | 6));
    let stopped = match stat.processor.filter(|_| outranks) {
        Some(cpu) => preempt(process, tid, cpu, patience),
        None => signal(process, tid, patience),
    }?;
    Ok(stopped.map(|mut stopped| {
        // It got to another CPU and into a call since our last look. All that we can do is to let go at once.
        if stopped.is_in_system_call() && stopped.stop == Stop::Interrupt {
            restartable::requested(&stopped.registers).map(|again| stopped.set_registers(again));
            stopped.stop = Stop::Syscall;
        }
        stopped
    }))
}

/// `None` if the thread has ended.
fn tick(process: &Process, tid: Pid, cpu: Option<i32>, signal: Signal, receiver: Pid) -> Result<Option<Tick>> {
    match Tick::new(tid.as_raw(), cpu, signal, receiver.as_raw()) {
        Ok(tick) => Ok(Some(tick)),
        Err(_) if process.user_thread(tid.as_raw()).is_none() => Ok(None),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            Err(ProcessError::sampling_denied(process.pid()))
        }
        Err(error) => Err(ProcessError::system("perf_event_open", error)),
    }
}

fn preempt(process: &Process, tid: Pid, cpu: i32, patience: Duration) -> Result<Option<Stopped<'_>>> {
    // If it runs on after our last look, this stops it in user code, before the interrupt can find it in a call.
    let net = quiet_signal(process, tid).and_then(|signal| tick(process, tid, None, signal, tid).ok()?);
    let Some(tick) = tick(process, tid, Some(cpu), WAKE, gettid())? else { return Ok(None) };
    if !priority::pin(cpu) {
        return signal(process, tid, patience);
    }
    let Some(mut place) = Whereabouts::open(process.pid(), tid.as_raw()) else { return Ok(None) };
    if tick.arm().is_err() || !Tick::wait(WAKE, patience) {
        return Ok(None);
    }
    let (since, switches) = (Instant::now(), own_switches());
    // It can have run on meanwhile, here if we had to wait, or on another CPU if a hypervisor has held up this one.
    let mut is_still = || {
        let looking = Instant::now();
        own_switches() == switches && place.is_ready_on(cpu) && looking.elapsed() < CACHE_HOT
    };
    if !stopped::seize(process, tid)? || net.iter().any(|net| net.arm().is_err()) {
        return Ok(None);
    }
    if !is_still() || ptrace::interrupt(tid).is_err() {
        return Ok(None);
    }
    drop(net);
    Ok(Stopped::new(process, tid, stopped::wait(tid)?, since))
}

/// How often the calling thread has left its CPU.
fn own_switches() -> Option<i64> {
    let usage = getrusage(UsageWho::RUSAGE_THREAD).ok()?;
    Some(usage.voluntary_context_switches() + usage.involuntary_context_switches())
}

/// One that a running thread neither blocks nor handles.
fn quiet_signal(process: &Process, tid: Pid) -> Option<Signal> {
    let status = proc_file::status(process.pid(), tid.as_raw()).filter(|status| status.state.starts_with('R'))?;
    QUIET_SIGNALS.into_iter().find(|&signal| (status.sigblk | status.sigcgt) >> (signal as i32 - 1) & 1 == 0)
}

fn signal(process: &Process, tid: Pid, patience: Duration) -> Result<Option<Stopped<'_>>> {
    let Some(signal) = quiet_signal(process, tid) else { return Ok(None) };
    let Some(tick) = tick(process, tid, None, signal, tid)? else { return Ok(None) };
    // The mask that a thread shows may be one that it has only within `ppoll` and its kin, so ask twice.
    if quiet_signal(process, tid) != Some(signal) || !stopped::seize(process, tid)? || tick.arm().is_err() {
        return Ok(None);
    }
    let began = Instant::now();
    let mut running = began;
    let stop = loop {
        let polled = Instant::now();
        match stopped::poll(tid) {
            Some(stop) => break stop,
            // A traced thread is woken even by signals that it ignores, so one that sleeps is let go.
            None if began.elapsed() > patience || process.is_asleep(tid.as_raw()) => return Ok(None),
            None => running = polled,
        }
        stopped::nap(began);
    };
    let is_ours =
        stop == Stop::Signal(signal as i32) && ptrace::getsiginfo(tid).is_ok_and(|info| Tick::has_sent(&info));
    Ok(Stopped::new(process, tid, if is_ours { Stop::Interrupt } else { stop }, running))
}

fn in_call(process: &Process, tid: Pid, call: Call) -> Result<Option<Stopped<'_>>> {
    priority::raise();
    let is_there = || matches!(process.activity(tid.as_raw()), Some(Activity::Still(_, now)) if now == call);
    if !is_there() || !stopped::seize(process, tid)? || !is_there() || ptrace::interrupt(tid).is_err() {
        return Ok(None);
    }
    let (since, stop) = (Instant::now(), stopped::wait(tid)?);
    let Some(mut stopped) = Stopped::new(process, tid, stop, since) else { return Ok(None) };
    let registers = stopped.registers;
    if let Some(again) = restartable::requested(&registers) {
        stopped.set_registers(again)?;
    }
    // A seccomp filter may kill for a call that the program never makes itself. The program's own is safe.
    let resume = Syscall::new("restart_syscall", libc::SYS_restart_syscall, call.1);
    if stopped.is_in_system_call()
        && registers.rax as i64 == RESTART_WITH_BLOCK
        && seccomp::Filters::of(process, tid.as_raw(), false).and_then(|all| all.check(&resume, registers.rip)).is_err()
    {
        stopped.set_registers(user_regs_struct { rax: RESTART_NO_HANDLER as u64, ..registers })?;
    }
    Ok(Some(stopped))
}
