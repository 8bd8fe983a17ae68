//! Finding the loads that a program waits for, and trying the prefetches that the optimizer has made for them.

use std::time::Duration;

use reopt_policy::{Ranging, Slice, Speedup};
use reopt_process::{Backing, Mapping};
use reopt_rewrite::optimize::{Dial, Stalls};
use rustc_hash::FxHashMap;

use crate::counting::profiler::Counts;
use crate::error::Result;
use crate::optimizing::layouts::Layouts;
use crate::optimizing::reclaim;
use crate::patching::target::Target;

/// A smaller process mostly fits the processor's caches.
const LEAST_RESIDENT: u64 = 32 << 20;
/// An instruction is a stall if it has this share of the samples, and takes this long each time.
const LEAST_SHARE: f64 = 0.04;
const LEAST_WAIT: Duration = Duration::from_nanos(2);
const LEAST_SAMPLES: usize = 8;
/// One with this share is worth new code by itself.
const URGENT_SHARE: f64 = 0.2;
const MOST_STALLS: usize = 64;
/// A trial that finds this speed-up vouches for the prefetches, however rough it is.
const PLAIN_GAIN: f64 = 1.1;

#[derive(Default)]
pub(crate) struct Prefetches {
    stalls: Stalls,
    /// Some have been kept since the last trial. A later one may fall in a time when their loops do not run.
    await_trial: bool,
}

impl Prefetches {
    /// `samples` are original addresses, and `counts` were taken in `time`. Returns whether new code is urgent.
    pub fn note(
        &mut self,
        target: &Target,
        layouts: &mut Layouts,
        samples: &[u64],
        (counts, time): (&[Counts], Duration),
    ) -> Result<bool> {
        let mut piles: FxHashMap<u64, usize> = FxHashMap::default();
        samples.iter().for_each(|&at| *piles.entry(at).or_default() += 1);
        let share = |pile: usize| pile as f64 / samples.len() as f64;
        let runs = |at: u64| {
            let functions = counts.iter().filter(|function| function.start <= at);
            let blocks = functions.max_by_key(|function| function.start).into_iter().flat_map(|it| &it.counts.blocks);
            blocks.filter(|block| block.range.contains(&at)).map(|block| block.runs as f64).sum::<f64>()
        };
        piles.retain(|&at, &mut pile| {
            pile >= LEAST_SAMPLES
                && share(pile) >= LEAST_SHARE
                && share(pile) * time.as_secs_f64() >= runs(at) * LEAST_WAIT.as_secs_f64()
                && !self.stalls.places.contains(&at)
        });
        if piles.is_empty() && self.stalls.places.is_empty() {
            return Ok(false);
        }
        let is_large =
            target.process.status().and_then(|status| status.vmrss).is_some_and(|kb| kb * 1024 >= LEAST_RESIDENT);
        if !are_safe_in(target)? {
            layouts.ban_prefetches();
            *self = Self::default();
        } else if is_large && self.stalls.places.len() + piles.len() <= MOST_STALLS {
            self.stalls.places.extend(piles.keys());
            return Ok(piles.values().any(|&pile| share(pile) >= URGENT_SHARE));
        }
        Ok(false)
    }

    /// Whether the program waits for memory somewhere, and that is helped.
    pub fn are_in_use(&self) -> bool {
        self.stalls.distances.values().any(|&distance| distance > 0)
    }

    /// After new ones have been kept, gives all up for good unless `speedup`, of the whole code over the original, is a gain.
    /// Returns whether it has.
    ///
    /// A dial at zero still has its probe's instructions, which can cost a tight loop more than any distance wins back.
    pub fn give_up_unless_gain(&mut self, layouts: &mut Layouts, speedup: Speedup) -> bool {
        let may_lose = std::mem::take(&mut self.await_trial) && speedup.low <= 1.0 && speedup.estimate < PLAIN_GAIN;
        if may_lose {
            self.stalls.distances.values_mut().for_each(|distance| *distance = 0);
            layouts.ban_prefetches();
        }
        may_lose
    }

    pub fn stalls(&self, may_dial: bool) -> Stalls {
        Stalls { may_dial, ..self.stalls.clone() }
    }

    /// Tries each distance on `dials`, which are in use. `wait` lets one window pass.
    /// Returns the site of each prefetch that is worth keeping, with its distance and its loop's gain.
    pub fn range(
        &mut self,
        target: &mut Target,
        dials: &[Dial],
        mut wait: impl FnMut(&mut Target) -> Result<()>,
    ) -> Result<Vec<(u64, u32, Speedup)>> {
        let read = |target: &Target| -> Result<(Duration, Vec<u64>)> {
            let count = |dial: &Dial| Ok(Dial::iterations(&target.process.read_vec(dial.at, Dial::LEN as usize)?));
            Ok((target.process.work_time()?, dials.iter().map(count).collect::<Result<_>>()?))
        };
        let mut ranging = Ranging::new(dials.len());
        while let Some(distance) = ranging.next_distance() {
            dials.iter().try_for_each(|dial| target.process.write(dial.at, &u64::from(distance).to_le_bytes()))?;
            let before = read(target)?;
            wait(target)?;
            let (time, counts) = read(target)?;
            let counts = counts.iter().zip(before.1).map(|(now, before)| now.saturating_sub(before) as f64);
            ranging.add(Slice { seconds: time.saturating_sub(before.0).as_secs_f64(), counts: counts.collect() });
        }
        let best =
            |(index, dial): (usize, &Dial)| ranging.best(index).map(|(distance, gain)| (dial.site, distance, gain));
        let kept: Vec<_> = dials.iter().enumerate().filter_map(best).collect();
        self.stalls.distances.extend(dials.iter().map(|dial| (dial.site, 0)));
        self.stalls.distances.extend(kept.iter().map(|&(site, distance, _)| (site, distance)));
        self.await_trial |= !kept.is_empty();
        Ok(kept)
    }
}

/// A probe reads ahead within a page, and a device can act on being read. It also writes further down the stack than a
/// guard does, and a coroutine's stack may have no room to spare.
pub(crate) fn are_safe_in(target: &Target) -> Result<bool> {
    Ok(!reclaim::switches_stacks(target) && !target.process.mappings()?.iter().any(may_be_a_device))
}

fn may_be_a_device(mapping: &Mapping) -> bool {
    const DEVICES: [&str; 3] = ["/dev/", "/sys/", "/proc/"];
    const MEMORY: [&str; 3] = ["/dev/shm/", "/dev/zero", "/dev/hugepages/"];
    // A driver's file that has no path is shared, and shared memory has one.
    let Backing::File { path, .. } = &mapping.backing else {
        return mapping.shared && mapping.backing == Backing::Anonymous;
    };
    let starts = |start: &&str| path.as_os_str().as_encoded_bytes().starts_with(start.as_bytes());
    DEVICES.iter().any(starts) && !MEMORY.iter().any(starts)
}
