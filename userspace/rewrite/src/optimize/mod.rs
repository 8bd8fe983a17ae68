//! The optimized copy: only code that ran, in the order that the counts suggest, with no instrumentation on its paths.

mod boundaries;
mod call_order;
mod dead_flags;
mod dispatch;
mod dump;
mod edits;
mod emit;
mod entries;
mod ext_tsp;
mod graph;
mod guard;
mod inline;
mod knowledge;
mod layout;
mod leaves;
mod light_guards;
mod paths;
mod prefetch;
mod promote;
mod range_check;
mod snapshot;
mod tables;
mod tails;
#[cfg(test)]
mod tests;
mod unit;
mod ways_out;

use std::collections::BTreeSet;
use std::ops::Range;

pub use self::boundaries::is_skylake;
pub use self::prefetch::{Dial, Stalls};
use graph::Graph;
pub use unit::Unit;

use crate::{EmitError, Fragment};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    PathTraces,
    Tables,
    Promote,
    Inline,
    Tails,
    Prefetch,
    LightGuards,
    Leaves,
    BlockOrder,
    Split,
    FunctionOrder,
    Align,
    JumpBoundaries,
    /// Not a change to the code: whoever maps it asks for them.
    HugePages,
    /// Nor is this, which is for the program's data.
    HugeData,
}

impl Pass {
    /// In the order in which they run, with the names that users know them by.
    pub const ALL: &[(Self, &str)] = &[
        (Self::PathTraces, "path-traces"),
        (Self::Tables, "tables"),
        (Self::Promote, "promote"),
        (Self::Inline, "inline"),
        (Self::Tails, "tails"),
        (Self::Prefetch, "prefetch"),
        (Self::LightGuards, "light-guards"),
        (Self::Leaves, "leaves"),
        (Self::BlockOrder, "block-order"),
        (Self::Split, "split"),
        (Self::FunctionOrder, "function-order"),
        (Self::Align, "align"),
        (Self::JumpBoundaries, "jump-boundaries"),
        (Self::HugePages, "huge-pages"),
        (Self::HugeData, "huge-data"),
    ];
}

type GraphPass = fn(&mut Graph, &Options);

/// The passes that change the graph. The others are choices of `layout` and `emit`.
const GRAPH_PASSES: &[(Pass, GraphPass)] = &[
    (Pass::PathTraces, paths::run),
    (Pass::Tables, tables::run),
    (Pass::Promote, promote::run),
    (Pass::Inline, inline::run),
    (Pass::Tails, tails::run),
    (Pass::Prefetch, prefetch::run),
    (Pass::LightGuards, light_guards::run),
    (Pass::Leaves, leaves::run),
];

/// Something that was true in the counts, and that a guard checks at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GuessKind {
    /// An indirect call, or a jump that has no table, goes to one of a few targets.
    CallTarget,
    /// An indirect jump uses the known part of a known table.
    JumpTable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guess {
    pub kind: GuessKind,
    /// The original call or jump.
    pub site: u64,
    /// The address of the word that counts the guard's failures.
    pub counter: u64,
    /// How often it would have failed while the counts were taken.
    pub expected_failures: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// A block that ran this often is hot.
    pub hot_count: u64,
    pub disabled: Vec<Pass>,
    /// Describe the code after this pass.
    pub dump: Option<Pass>,
    /// Guesses that have failed too often to be made again, by site.
    pub banned: BTreeSet<(u64, GuessKind)>,
    /// Zeroed, writable memory within reach, for the dials and then one word per guess. Failures beyond it are not counted.
    pub counters: Range<u64>,
    /// The code is for a processor of the Skylake family.
    pub is_for_skylake: bool,
    pub stalls: Stalls,
}

impl Options {
    fn runs(&self, pass: Pass) -> bool {
        !self.disabled.contains(&pass)
    }
}

#[derive(Clone)]
pub struct Optimized {
    pub fragment: Fragment,
    /// The original instructions that should jump to their copies.
    pub sites: Vec<u64>,
    /// Those of them that should lead to the copy of the call itself, by `runtime::call_doors`.
    pub looped_calls: Vec<u64>,
    pub has_prefetches: bool,
    /// These are at the start of `Options::counters`,
    pub dials: Vec<Dial>,
    /// and the counters of these come next.
    pub guesses: Vec<Guess>,
    pub dump: Option<String>,
}

impl Optimized {
    /// How much of `Options::counters` it uses.
    pub fn data_len(&self) -> u64 {
        self.dials.len() as u64 * Dial::LEN + self.guesses.len() as u64 * 8
    }

    /// Like [`Fragment::relocate`], with the sites and the guesses too.
    pub fn relocate(&self, new_base: u64, map: impl Fn(u64) -> Option<u64>) -> Result<Self, EmitError> {
        let moved = |address: u64| map(address).ok_or(EmitError::Unmapped(address));
        let guess = |old: &Guess| Ok(Guess { site: moved(old.site)?, counter: moved(old.counter)?, ..*old });
        let sorted = |places: &[u64]| {
            let mut places = places.iter().map(|&at| moved(at)).collect::<Result<Vec<_>, _>>()?;
            places.sort_unstable();
            Ok::<_, EmitError>(places)
        };
        let (sites, looped_calls) = (sorted(&self.sites)?, sorted(&self.looped_calls)?);
        let guesses = self.guesses.iter().map(guess).collect::<Result<_, EmitError>>()?;
        let dial = |old: &Dial| Ok(Dial { site: moved(old.site)?, at: moved(old.at)? });
        let dials = self.dials.iter().map(dial).collect::<Result<_, EmitError>>()?;
        let (fragment, has_prefetches) = (self.fragment.relocate(new_base, &map)?, self.has_prefetches);
        Ok(Self { fragment, sites, looped_calls, has_prefetches, dials, guesses, dump: None })
    }
}

/// A unit that is out of reach of `room` is a guest: it gets no copy of its own, but can be inlined.
pub fn optimize(room: Range<u64>, units: &[Unit], options: &Options) -> Result<Optimized, EmitError> {
    optimize_with_pauses(room, units, options, &mut || {})
}

/// Like [`optimize`], and calls `pause` after each small piece of the work.
pub fn optimize_with_pauses(
    room: Range<u64>,
    units: &[Unit],
    options: &Options,
    pause: &mut dyn FnMut(),
) -> Result<Optimized, EmitError> {
    let (mut graph, mut dump) = (Graph::build(units, &room), None);
    for &(pass, run) in GRAPH_PASSES.iter().filter(|(pass, _)| options.runs(*pass)) {
        pause();
        run(&mut graph, options);
        if options.dump == Some(pass) {
            dump = Some(dump::text(&graph, 0..graph.nodes.len()));
        }
    }
    let order = layout::order(&graph, options, pause);
    if options.dump.is_some() && dump.is_none() {
        dump = Some(dump::text(&graph, order.iter().copied()));
    }
    let dials = std::mem::take(&mut graph.dials);
    let (asm, guesses) = emit::emit(room, &graph, &order, (options, &dials), pause)?;
    pause();
    let (sites, looped_calls) = entries::sites(&graph);
    let has_prefetches = graph.nodes.iter().any(|node| !node.edits().probes.is_empty());
    // A large graph and the finished code need not be in memory together.
    drop((graph, order));
    pause();
    Ok(Optimized { fragment: asm.finish()?.0, sites, looped_calls, has_prefetches, dials, guesses, dump })
}
