//! The optimized copy: only code that ran, in the order that the counts suggest, with no instrumentation.

mod call_order;
mod emit;
mod entries;
mod ext_tsp;
mod graph;
mod inline;
mod layout;
mod promote;
mod tables;
mod tails;

use std::ops::Range;

pub use graph::Unit;

use crate::{EmitError, Fragment};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    Tables,
    Promote,
    Inline,
    Tails,
    BlockOrder,
    Split,
    FunctionOrder,
    Align,
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// A block that ran this often is hot.
    pub hot_count: u64,
    pub disabled: Vec<Pass>,
}

impl Options {
    fn runs(&self, pass: Pass) -> bool {
        !self.disabled.contains(&pass) && knob(&format!("{pass:?}"), 1) != 0
    }
}

pub fn knob(name: &str, default: u64) -> u64 {
    static KNOBS: std::sync::LazyLock<Vec<(String, u64)>> = std::sync::LazyLock::new(|| {
        std::env::vars().filter_map(|(k, v)| Some((k.strip_prefix("K_")?.to_owned(), v.parse().ok()?))).collect()
    });
    KNOBS.iter().find(|(k, _)| k == name).map_or(default, |k| k.1)
}

pub struct Optimized {
    pub fragment: Fragment,
    /// The original instructions that should jump to their copies.
    pub sites: Vec<u64>,
}

pub fn optimize(room: Range<u64>, units: &[Unit], options: &Options) -> Result<Optimized, EmitError> {
    let mut graph = graph::Graph::build(units);
    let passes: [(Pass, fn(&mut graph::Graph, &Options)); 4] = [
        (Pass::Tables, tables::run),
        (Pass::Promote, promote::run),
        (Pass::Inline, inline::run),
        (Pass::Tails, tails::run),
    ];
    for (pass, run) in passes {
        if options.runs(pass) {
            run(&mut graph, options);
        }
    }
    let order = layout::order(&graph, options);
    Ok(Optimized { fragment: emit::emit(room, &graph, &order, options)?, sites: entries::sites(&graph) })
}
