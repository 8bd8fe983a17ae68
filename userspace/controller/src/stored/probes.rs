//! A stored instrumented copy, with which a launch is counted from its start to its end.

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rangemap::RangeSet;
use reopt_process::{PAGE, ProcessError, Syscall};
use reopt_rewrite::instrument::{PAIRS_LEN, TargetMap, control};
use serde::{Deserialize, Serialize};

use super::install::{Placed, Sharing};
use super::kit::Kit;
use super::modules::Cast;
use crate::counting::profiler::{FUEL, Legend, Snapshot, Wiring};
use crate::error::{Error, Result};
use crate::patching::arena::Owner;
use crate::patching::cache::Tables;
use crate::patching::patcher::Layer;
use crate::patching::recall;
use crate::patching::target::Target;

/// Its counters start on pages of their own.
#[derive(Serialize, Deserialize)]
pub(crate) struct Probes {
    /// Tells it from earlier and later ones of the same program.
    pub stamp: u64,
    pub kit: Kit,
    pub wiring: Wiring,
}

/// Only the builder needs this, and it is as large as the rest.
#[derive(Serialize, Deserialize)]
pub(crate) struct Key {
    pub stamp: u64,
    pub cast: Cast,
    pub legend: Legend,
}

/// The sum of some launches' counters.
#[derive(Serialize, Deserialize)]
pub(crate) struct Readings {
    pub stamp: u64,
    pub snapshot: Snapshot,
}

/// The copy in one process. Its counters are in a file, so they outlast the process and take in what its forks count.
/// Its control blocks are not: a fork must run out of fuel by itself.
pub(crate) struct Counting {
    pub placed: Placed,
    controls: Vec<u64>,
    file: File,
    /// In the file's order, at their former addresses.
    shared: Vec<Range<u64>>,
}

impl Probes {
    /// The process must be held, since it has a descriptor of ours for a moment. The window is closed.
    pub fn install(&self, target: &mut Target) -> Result<Counting> {
        let mut placed = self.kit.write(target, (Owner::LASTING, Layer::Gates), Sharing::Nothing)?;
        let (shifts, Wiring { controls, tables, counters, slots, landings }) = (&placed.shifts, &self.wiring);
        // Code that is only guessed to be code, and never runs, can lead anywhere.
        let words =
            |values: &[u64]| values.iter().map(|&it| shifts.moved(it).unwrap_or(it).to_le_bytes()).collect::<Vec<_>>();
        for (at, values) in slots.iter().filter(|(_, values)| !values.is_empty()) {
            target.process.write(shifts.known(*at)?, words(values).as_flattened())?;
        }
        let (mut map, moved) = (
            TargetMap::default(),
            Tables { pairs: shifts.known(tables.pairs)?, targets: shifts.known(tables.targets)? },
        );
        for &(original, landing) in landings {
            map.insert(shifts.known(original)?, shifts.known(landing)?, 0);
        }
        map.take_changes()
            .into_iter()
            .try_for_each(|(offset, page)| target.process.write(moved.targets + offset, &page))?;
        let controls: Vec<u64> = controls.iter().map(|&at| shifts.known(at)).collect::<Result<_>>()?;
        for &at in &controls {
            target.process.write(at + control::LOW, &control::CLOSED.to_le_bytes())?;
            let (cache, mut mapper, _) = target.space();
            cache.add_control(&mut mapper, at, moved)?;
        }
        let pages = counters.iter().map(|range| recall::page(range.start)..range.end.next_multiple_of(PAGE));
        let shared: RangeSet<u64> = pages.chain(std::iter::once(tables.pairs..tables.pairs + PAIRS_LEN)).collect();
        let shared = Vec::from_iter(shared);
        let file = share(target, &shared.iter().map(|range| shifts.range(range)).collect::<Result<Vec<_>>>()?)?;
        self.kit.enter(target, &mut placed)?;
        Ok(Counting { placed, controls, file, shared })
    }

    pub fn read(&self, Counting { placed: Placed { shifts, .. }, file, shared, .. }: &Counting) -> Result<Readings> {
        let read = |at: u64, len: usize| {
            let before = shared.iter().take_while(|range| range.start <= at).map(|it| it.end.min(at) - it.start);
            let mut bytes = vec![0; len];
            file.read_exact_at(&mut bytes, before.sum()).map(|()| bytes).map_err(lost)
        };
        let (counters, pairs) = (self.wiring.counters.iter().cloned(), Some(self.wiring.tables.pairs));
        Ok(Readings { stamp: self.stamp, snapshot: Snapshot::read(counters, pairs, &read, |to| shifts.former(to))? })
    }
}

impl Readings {
    /// Those of another copy cannot be added.
    pub fn add_to(mut self, earlier: Option<Self>) -> Self {
        earlier.filter(|it| it.stamp == self.stamp).inspect(|it| self.snapshot.add(&it.snapshot));
        self
    }
}

impl Counting {
    /// Opening also renews the fuel.
    pub fn set_open(&self, target: &Target, is_open: bool) -> Result<()> {
        let words = [
            (control::FUEL, FUEL),
            (control::HIGH, u64::MAX),
            (control::LOW, if is_open { 0 } else { control::CLOSED }),
        ];
        target.steer(self.controls.iter().flat_map(|at| words.map(|(word, value)| (at + word, value))))
    }
}

fn lost(error: io::Error) -> Error {
    Error::Misfit(format!("its counters cannot be shared: {error}"))
}

/// Backs these pages of the cache, which hold zeros, with one file.
fn share(target: &mut Target, ranges: &[Range<u64>]) -> Result<File> {
    let (Some(first), true) = (ranges.first(), target.remote.catcher.hold.is_some()) else {
        return Err(Error::Late);
    };
    let (process, len) = (&target.process, ranges.iter().map(|range| range.end - range.start).sum());
    let mut outcome = None;
    target.remote.each(process, &[()], |detour, ()| {
        // After a signal it runs again. Only an unused descriptor can have been left, which goes at the next `exec`.
        if outcome.replace(Err(lost(io::ErrorKind::Interrupted.into()))).is_some() {
            return Ok(true);
        }
        [Syscall::share_file(first.start, PAGE, 3, 0), Syscall::close(3)]
            .iter()
            .try_for_each(|call| detour.permits(call))?;
        let descriptor = detour
            .call(&Syscall::memory_file(first.start))?
            .map_err(|_| ProcessError::Busy("it has no descriptor free"))?;
        let opened = OpenOptions::new().read(true).write(true).open(format!("/proc/{}/fd/{descriptor}", process.pid()));
        let (mut file, mut offset) = (opened.and_then(|file| file.set_len(len).map(|()| file)).map_err(lost), 0);
        for range in ranges {
            let call = Syscall::share_file(range.start, range.end - range.start, descriptor, offset);
            if file.is_ok()
                && let Err(errno) = detour.call(&call)?
            {
                file = Err(Error::from_mmap(process, errno));
            }
            offset += range.end - range.start;
        }
        let _ = detour.call(&Syscall::close(descriptor))?;
        outcome = Some(file);
        Ok(true)
    })?;
    outcome.unwrap_or(Err(Error::Quit))
}
