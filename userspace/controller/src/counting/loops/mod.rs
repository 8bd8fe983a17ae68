//! The second level of profiling: counting the paths through hot loops, and judging which of them get a trace.
//!
//! Path copies run within the bursts that count edges, so they add no burst of their own. Their iterations are granted
//! in a few turns, so that what they count is not all from one moment.

mod hot;

use std::cmp::Reverse;
use std::collections::BTreeMap;

pub(crate) use hot::HotLoop;
use reopt_process::Process;
use reopt_rewrite::loops::{self, Limits, LoopCounts, MAX_PATH_BITS, PathCount, Rejection, record};

use crate::counting::profiler::{Counts, Profiler};
use crate::error::{Error, Result};
use crate::patching::target::Target;

const MAX_COPIES: usize = 64;
const MAX_BLOCKS: usize = 2048;
const TURNS: u64 = 4;

#[derive(Default)]
pub(crate) struct Loops {
    limits: Limits,
    /// Each with its record, or the reason why it has none.
    hot: Vec<(HotLoop, std::result::Result<Record, Rejection>)>,
    turns: u64,
}

struct Record {
    at: u64,
    /// How many iterations had ended at the last turn.
    ended: u64,
}

pub(crate) struct Judged {
    pub hot: HotLoop,
    pub counts: LoopCounts,
    pub rejection: Option<Rejection>,
}

impl Loops {
    /// Finds the hot loops by what has been counted so far, and gives them path copies that wait for their first turn.
    pub fn instrument(
        target: &mut Target,
        profiler: &mut Profiler,
        counts: &[Counts],
        trigger_sites: &[u64],
    ) -> Result<Self> {
        let (limits, mut copies) = (target.limits.loops, 0);
        let (mut hot, mut by_arena) = (Vec::new(), BTreeMap::<usize, Vec<usize>>::new());
        for found in hot::find(target, counts, trigger_sites) {
            let (bits, blocks) = (found.region.path_bits(), found.region.blocks.len());
            let rejection = match () {
                () if limits.iterations == 0 => Rejection::Off,
                () if bits > MAX_PATH_BITS => Rejection::TooManyBits(bits + 1),
                () if blocks > MAX_BLOCKS => Rejection::TooLarge(blocks),
                () if copies == MAX_COPIES => Rejection::TooManyLoops(MAX_COPIES),
                () => {
                    if let Some(arena) = target.arena_at(found.region.header())? {
                        by_arena.entry(arena).or_default().push(hot.len());
                        copies += 1;
                    }
                    Rejection::NoWayIn
                }
            };
            hot.push((found, Err(rejection)));
        }
        for (arena, indices) in by_arena {
            let regions: Vec<_> =
                indices.iter().map(|&index| (&*hot[index].0.function, &hot[index].0.region)).collect();
            let (records, otherwise) = match profiler.add_path_copies(target, arena, &regions) {
                Err(Error::MemoryCap | Error::NearLimit(_)) => (vec![None; regions.len()], Rejection::NoMemory),
                records => (records?, Rejection::NoWayIn),
            };
            for (index, at) in indices.into_iter().zip(records) {
                hot[index].1 = at.map(|at| Record { at, ended: 0 }).ok_or(otherwise);
            }
        }
        Ok(Self { limits, hot, turns: 0 })
    }

    /// To be called while the window is closed, before burst `index` of `bursts`.
    pub fn grant(&mut self, process: &Process, index: usize, bursts: usize) -> Result<()> {
        self.grant_until(process, ((index as u64 + 1) * TURNS).div_ceil(bursts.max(1) as u64))
    }

    /// The same where the number of bursts is not known: the first few each get a turn.
    pub fn grant_turn(&mut self, process: &Process) -> Result<()> {
        self.grant_until(process, self.turns + 1)
    }

    fn grant_until(&mut self, process: &Process, turns: u64) -> Result<()> {
        let due = turns.min(TURNS);
        let allowed = |turns: u64| (u128::from(self.limits.iterations) * u128::from(turns) / u128::from(TURNS)) as u64;
        let more = allowed(due).saturating_sub(allowed(self.turns));
        if std::mem::replace(&mut self.turns, due) == due {
            return Ok(());
        }
        for record in self.hot.iter_mut().filter_map(|(_, record)| record.as_mut().ok()) {
            let words = Words::read(process, record.at, record::TABLE)?;
            let left = (words.at(record::LEFT) as i64).max(0).saturating_add_unsigned(more);
            process.write(record.at + record::LEFT, &left.to_le_bytes())?;
            // An iteration that never ends, such as a cancelled thread's, would keep its claim for ever.
            if std::mem::replace(&mut record.ended, words.ended()) == words.ended() {
                process.write(record.at + record::OWNER, &0u64.to_le_bytes())?;
            }
        }
        Ok(())
    }

    /// Judges each loop by what its record says now.
    pub fn judge(&self, process: &Process) -> Result<Vec<Judged>> {
        let mut judged = Vec::new();
        for (hot, record) in &self.hot {
            let mut counts = LoopCounts { header: hot.region.header(), ..LoopCounts::default() };
            let choice = match record {
                Ok(record) => {
                    let words = Words::read(process, record.at, record::LEN)?;
                    (counts.iterations, counts.exits) = (words.ended(), words.at(record::EXITS));
                    counts.paths = words.paths(hot);
                    loops::choose(&counts, &self.limits)
                }
                Err(rejection) => Err(*rejection),
            };
            counts.traced = choice.unwrap_or(0);
            judged.push(Judged { hot: hot.clone(), counts, rejection: choice.err() });
        }
        Ok(judged)
    }
}

/// Adds the loops' paths to the counts of their functions, which are in order of address.
pub(crate) fn add_paths(functions: &mut [Counts], judged: &[Judged]) {
    for Judged { hot, counts, .. } in judged.iter().filter(|judged| judged.counts.iterations > 0) {
        if let Ok(index) = functions.binary_search_by_key(&hot.function.start(), |function| function.start) {
            functions[index].counts.loops.push(counts.clone());
        }
    }
}

/// The start of a record. The target could have written anything there.
struct Words(Vec<u64>);

impl Words {
    fn read(process: &Process, at: u64, len: u64) -> Result<Self> {
        Ok(Self(
            process.read_vec(at, len as usize)?.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect(),
        ))
    }

    fn at(&self, offset: u64) -> u64 {
        self.0[offset as usize / 8]
    }

    fn ended(&self) -> u64 {
        self.at(record::COMPLETED).saturating_add(self.at(record::EXITS))
    }

    /// A value that is no path's comes from two iterations that both held the record, and is passed over.
    fn paths(&self, hot: &HotLoop) -> Vec<PathCount> {
        let path = |&[value, count]: &[u64; 2]| {
            Some(PathCount { value, count, blocks: hot.region.path(value).filter(|_| count > 0)? })
        };
        let mut paths: Vec<_> = self.0[record::TABLE as usize / 8..].as_chunks().0.iter().filter_map(path).collect();
        paths.sort_unstable_by_key(|path| (Reverse(path.count), path.value));
        paths
    }
}
