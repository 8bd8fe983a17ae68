//! The start of a round: watching until the target has done enough work to judge by.

use std::time::{Duration, Instant};

use reopt_policy::BUSY;
use reopt_process::Sample;

use crate::counting::burst::{self, Bursts};
use crate::counting::callers;
use crate::counting::sampling::{self, Sampling};
use crate::counting::watch::Watch;
use crate::error::{Error, Result};
use crate::patching::libraries;
use crate::patching::target::Target;

/// For this short time, sampling may take so many times the overhead that is allowed.
const SAMPLING_PACE: f64 = 1.5;
/// Short-lived forks spend most of their time in the kernel.
const LONGER_FOR_FORKS: u32 = 5;
const MOST_STACKS: usize = 96;

#[derive(Default)]
pub(crate) struct HotCode {
    /// Those in optimized code have its original's address.
    pub samples: Vec<Sample>,
    pub trigger_sites: Vec<u64>,
    /// The blocks around the calls that lead to the samples.
    pub callers: Vec<u64>,
}

/// Changes nothing in the target but its trigger calls.
pub(crate) fn find(target: &mut Target, watch: &mut Watch, bursts: &mut Bursts, idle_fails: bool) -> Result<HotCode> {
    watch.take_samples();
    watch.limit_sampling(sampling::rate_for(target.purse.share() * SAMPLING_PACE));
    watch.sampler.iter_mut().for_each(|sampler| sampler.start_stacks(&target.process));
    let mut stacks = Vec::new();
    let time = target.tuning.sampling_time * if target.process.follows_forks() { LONGER_FOR_FORKS } else { 1 };
    loop {
        let (began, before, mut used) = (Instant::now(), target.process.work_time()?, Duration::ZERO);
        while used < time && began.elapsed() < target.tuning.idle_time {
            watch.nap(target, target.tuning.sampling_poll)?;
            stacks.extend(watch.sampler.iter_mut().flat_map(Sampling::take_stacks));
            stacks.drain(..stacks.len().saturating_sub(MOST_STACKS));
            used = target.process.work_time()?.saturating_sub(before);
        }
        let (parallelism, mut samples) = (used.div_duration_f64(began.elapsed()), watch.take_samples());
        if parallelism >= BUSY && !(samples.is_empty() && watch.triggers.hot.is_empty()) {
            let trigger_sites = std::mem::take(&mut watch.triggers.hot);
            watch.sampler.iter_mut().for_each(Sampling::stop_stacks);
            to_originals(target, &mut samples);
            // Forks all have their stacks in one place.
            bursts.meet_threads(&samples, if target.process.follows_forks() { 1.0 } else { parallelism });
            watch.limit_sampling(burst::resting_rate(target));
            watch.rest();
            libraries::catch_up(target)?;
            let callers = callers::find(target, &stacks)?;
            return Ok(HotCode { samples, trigger_sites, callers });
        }
        if idle_fails && parallelism < BUSY {
            return Err(Error::Idle(target.process.pid()));
        }
    }
}

pub(crate) fn to_originals(target: &Target, samples: &mut [Sample]) {
    samples.iter_mut().for_each(|sample| sample.ip = target.live_origin(sample.ip).map_or(sample.ip, |it| it.0));
}
