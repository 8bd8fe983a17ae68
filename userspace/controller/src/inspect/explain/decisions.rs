//! The file in which a controller leaves its decisions for `reopt explain`: one JSON object, beside the journal and
//! removed with it. Addresses are the process's.

use std::fs;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::PathBuf;

use reopt_process::Process;
use reopt_rewrite::loops::{Lead, Limits};
use serde::{Deserialize, Serialize};

use crate::counting::loops::Judged;
use crate::error::{Error, Result};
use crate::patching::target::Target;
use crate::state_dir;

const EXTENSION: &str = "decisions";
const VERSION: u64 = 1;
const MAX_LOOPS: usize = 512;
/// Of each loop, besides those in its trace.
const MAX_OTHER_PATHS: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Decisions {
    version: u64,
    start_ticks: u64,
    /// The latest round's first, hottest first.
    pub loops: Vec<Loop>,
    pub left_alone: Vec<LeftAlone>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loop {
    /// The file that it was in, since another can be loaded at the same address later.
    pub file: String,
    /// Of all the code that ran.
    pub share: f64,
    pub trigger: Option<u64>,
    /// Never empty. The header is first.
    pub blocks: Vec<Block>,
    pub register_bits: u32,
    pub iterations: u64,
    pub exits: u64,
    /// The most frequent, of `distinct_paths`. The first `traced` are in the trace.
    pub paths: Vec<LoopPath>,
    pub distinct_paths: usize,
    pub traced: usize,
    /// Why it has this trace, or none.
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Block {
    pub range: Range<u64>,
    /// Where its edges lead: within the region, the header included, and out of it.
    pub onward: Vec<u64>,
    pub exits: Vec<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoopPath {
    pub value: u64,
    pub count: u64,
    pub blocks: Vec<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LeftAlone {
    /// In the function or file, or zero for code that is in no file.
    pub at: u64,
    pub reason: String,
}

impl Loop {
    pub fn header(&self) -> u64 {
        self.blocks[0].range.start
    }

    /// The position in `blocks` of the one that holds `at`.
    pub fn block_at(&self, at: u64) -> Option<usize> {
        self.blocks.iter().position(|block| block.range.contains(&at))
    }

    fn of(Judged { hot, counts, rejection }: &Judged, file: String, limits: &Limits) -> Self {
        let blocks = hot.region.blocks.iter().map(|block| {
            let edges = |exits| block.edges.iter().filter(move |edge| (edge.lead == Lead::Exit) == exits);
            let [onward, exits] = [false, true].map(|exits| edges(exits).map(|edge| edge.to).collect());
            Block { range: block.range.clone(), onward, exits }
        });
        let paths = counts.paths.iter().take(counts.traced + MAX_OTHER_PATHS);
        let covered = counts.paths[..counts.traced].iter().fold(0, |sum, path| path.count.saturating_add(sum));
        let share = covered as f64 / counts.iterations as f64;
        let (covered, goal) = (share * 100.0, limits.coverage * 100.0);
        let reason = match rejection {
            Some(rejection) => rejection.to_string(),
            None if share >= limits.coverage => {
                format!("{covered:.1}% of iterations, which meets the goal of {goal:.1}%")
            }
            None if counts.traced == limits.paths => format!("{covered:.1}% of iterations; no more paths are allowed"),
            None => format!("{covered:.1}% of iterations; no other path was counted"),
        };
        Self {
            file,
            share: hot.share,
            trigger: hot.trigger,
            blocks: blocks.collect(),
            register_bits: hot.region.path_bits() + 1,
            iterations: counts.iterations,
            exits: counts.exits,
            paths: paths.map(|p| LoopPath { value: p.value, count: p.count, blocks: p.blocks.clone() }).collect(),
            distinct_paths: counts.paths.len(),
            traced: counts.traced,
            reason,
        }
    }
}

fn path(process: &Process) -> Result<PathBuf> {
    Ok(state_dir::ensure()?.join(format!("{}.{EXTENSION}", process.pid())))
}

/// Adds a round's decisions to those of earlier rounds.
pub(crate) fn save(target: &Target, judged: &[Judged]) -> Result<()> {
    let (process, limits) = (&target.process, &target.limits.loops);
    let file = |at: u64| target.modules.at(at).map(|module| module.path.to_string_lossy().into_owned());
    let described = |judged: &Judged| Some(Loop::of(judged, file(judged.counts.header)?, limits));
    let mut loops: Vec<Loop> = judged.iter().filter_map(described).collect();
    let earlier = load(process).ok().flatten().unwrap_or_default().loops.into_iter();
    loops.extend(earlier.filter(|old| judged.iter().all(|new| new.counts.header != old.header())));
    loops.truncate(MAX_LOOPS);
    let mut skipped: Vec<_> = target.skipped.iter().collect();
    skipped.sort_unstable_by_key(|&(at, (_, samples))| (std::cmp::Reverse(samples), at));
    let left_alone = skipped.into_iter().map(|(&at, (why, _))| LeftAlone { at, reason: why.to_string() }).collect();
    let decisions = Decisions { version: VERSION, start_ticks: process.start_ticks(), loops, left_alone };
    let path = path(process)?;
    // A reader sees the old file or the new one, whole.
    let draft = path.with_extension("decisions-draft");
    let write = || fs::write(&draft, serde_json::to_vec(&decisions)?).and_then(|()| fs::rename(&draft, &path));
    write().map_err(|source| Error::State { path: path.clone(), source })
}

/// `None` if no controller has decided anything for this process.
pub(crate) fn load(process: &Process) -> Result<Option<Decisions>> {
    let path = path(process)?;
    match fs::read(&path).and_then(|bytes| parse(&bytes).map_err(std::io::Error::other)) {
        Ok(decisions) => Ok(Some(decisions).filter(|decisions| decisions.start_ticks == process.start_ticks())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(source) => Err(Error::State { path, source }),
    }
}

fn parse(bytes: &[u8]) -> std::result::Result<Decisions, String> {
    #[derive(Deserialize)]
    struct Header {
        version: u64,
    }
    let damaged = |error: serde_json::Error| format!("it is damaged ({error})");
    match serde_json::from_slice::<Header>(bytes).map_err(damaged)?.version {
        VERSION => {}
        version => return Err(format!("it has format version {version}, and this reopt reads version {VERSION}")),
    }
    let decisions: Decisions = serde_json::from_slice(bytes).map_err(damaged)?;
    match decisions.loops.iter().any(|found| found.blocks.is_empty()) {
        true => Err("it is damaged (a loop has no blocks)".into()),
        false => Ok(decisions),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = include_str!("../../../samples/v1.decisions");

    #[test]
    fn the_version_1_sample_opens_whole() {
        let decisions = parse(SAMPLE.as_bytes()).unwrap();
        assert_eq!(decisions.loops[0].header(), 0x401130);
        assert_eq!(
            decisions.loops[0].paths[0],
            LoopPath { value: 0b101, count: 3996, blocks: vec![0x401130, 0x401140] }
        );
        assert_eq!(serde_json::to_string(&decisions).unwrap(), SAMPLE.trim_end());
    }

    #[test]
    fn another_version_and_damage_are_named() {
        assert!(parse(br#"{"version":7}"#).unwrap_err().contains("version 7"));
        for len in 0..SAMPLE.trim_end().len() {
            assert!(parse(&SAMPLE.as_bytes()[..len]).unwrap_err().contains("damaged"));
        }
    }
}
