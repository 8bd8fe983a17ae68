//! `reopt attach -p`: a family of one, whose member stays its pilot.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use reopt_policy::{self as policy, Mode, Scope};
use reopt_process::{Facts, Process, ProcessError};
use reopt_profile::Profile;

use crate::engine::events::{Event, EventKind};
use crate::engine::{Engine, Wait};
use crate::error::{Error, Result};
use crate::family::Ancestor;
use crate::optimizing::warm;
use crate::options::{Options, Terms};
use crate::report::{Ending, Progress, Summary};
use crate::stored::store::Kind;

/// A job wakes us when it ends or has news, so there is little to look for meanwhile.
const TICKS_BESIDE_A_JOB: u32 = 20;

/// Signals must be blocked already, since it starts threads.
pub fn attach(pid: i32, options: &Options, wait: Wait, report: &mut dyn FnMut(Progress)) -> Result<Summary> {
    let ancestor = Facts::of(pid).map(|facts| Ancestor::new(&facts));
    let (mut may_have_heirs, began) = (false, Instant::now());
    let store = options.store_for_code().and_then(|store| Some((store, warm::build_id_of(pid).ok()?)));
    let store = store.filter(|(store, build_id)| !store.has(build_id, Kind::Blocked));
    let stored = store.as_ref().and_then(|(store, build_id)| {
        store.load_profile(build_id).map_err(|error| report(Progress::Note(error.to_string()))).ok()?
    });
    let outcome = follow(pid, (options, stored.map(Arc::new)), wait, report, &mut may_have_heirs);
    if let Some(((store, build_id), summary)) = store.zip(outcome.as_ref().ok()) {
        let kept =
            store.keep_run(&build_id, summary, 0.5f64.powf(began.elapsed().div_duration_f64(options.tuning.half_life)));
        kept.unwrap_or_else(|error| report(Progress::Note(format!("its profile is not stored: {error}"))));
    }
    let heirs = ancestor.filter(|_| may_have_heirs).map_or(Ok(0), |it| it.restore_heirs(options.tuning));
    if let Ok(count @ 1..) = heirs {
        report(Progress::Note(format!("also restored {count} of its descendants")));
    }
    outcome.and_then(|summary| heirs.map(|_| summary))
}

/// Like [`attach`], for a caller that ends with the process and so has no time for its children.
pub fn attach_for_life(pid: i32, options: &Options, wait: Wait, report: &mut dyn FnMut(Progress)) -> Result<Summary> {
    follow(pid, (options, None), wait, report, &mut false)
}

fn follow(
    pid: i32,
    (options, stored): (&Options, Option<Arc<Profile>>),
    wait: Wait,
    report: &mut dyn FnMut(Progress),
    may_have_heirs: &mut bool,
) -> Result<Summary> {
    let (began, mut engine, process) = (Instant::now(), Engine::new(Scope::Process, options, 1)?, Process::open(pid)?);
    engine.add_build(("", &Terms::default()), String::new(), stored, false);
    engine.add(Facts::of(pid).ok_or(ProcessError::NoSuchProcess(pid))?, process, "", Mode::Optimize)?;
    let host = &mut |event: Event| {
        if let EventKind::Progress(progress) = event.what {
            report(progress);
        }
    };
    engine.step(host, &mut ());
    while !engine.policy().is_leaving() {
        let ticks = if engine.members.values().all(|it| it.is_busy()) { TICKS_BESIDE_A_JOB } else { 1 };
        let tick = options.tuning.watch_tick * ticks;
        let left = options.duration.map_or(tick, |duration| duration.saturating_sub(began.elapsed()));
        if left.is_zero() || wait(engine.as_fd(), left.min(tick)) {
            engine.inform(policy::Event::Leave { keep: options.keep });
        }
        engine.step(host, &mut ());
    }
    // A debugger may hold the process just now.
    let mut failing_since = None;
    while engine.members.values().any(|member| {
        let is_failing = member.error.as_ref().is_some_and(|error| !error.is_gone());
        let has_time =
            !is_failing || failing_since.get_or_insert_with(Instant::now).elapsed() < options.tuning.leave_patience;
        member.is_busy() || (is_failing && has_time)
    }) {
        engine.wait(options.tuning.sampling_poll);
        engine.step(host, &mut ());
    }
    let member = engine.remove(pid).ok_or(ProcessError::Gone)?;
    let is_kept = |ending: Ending| options.keep && ending != Ending::Restored;
    *may_have_heirs = member.summary.as_ref().is_some_and(|it| it.pauses > 0 && !is_kept(it.ending));
    match (member.summary, member.error, member.refusal) {
        (Some(summary), ..) if !member.process.is_alive() => Ok(Summary { ending: Ending::TargetGone, ..summary }),
        (_, Some(cause), _) if !cause.is_gone() => Err(Error::NotRestored { pid, cause: cause.into() }),
        (_, _, Some(refusal)) => Err(refusal),
        (summary, ..) => summary.ok_or(ProcessError::Gone.into()),
    }
}
