//! The optimized copy: only code that ran, in the order that the counts suggest, with no instrumentation.

mod call_order;
mod emit;
mod entries;
mod ext_tsp;
mod graph;
mod layout;

use std::ops::Range;

pub use graph::Unit;

use crate::{EmitError, Fragment};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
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
    std::env::var(format!("K_{name}")).ok().and_then(|v| v.parse().ok()).unwrap_or(default)
}

pub struct Optimized {
    pub fragment: Fragment,
    /// The original instructions that should jump to their copies.
    pub sites: Vec<u64>,
}

pub fn optimize(room: Range<u64>, units: &[Unit], options: &Options) -> Result<Optimized, EmitError> {
    let graph = graph::Graph::build(units);
    let order = layout::order(&graph, options);
    Ok(Optimized { fragment: emit::emit(room, &graph, &order, options)?, sites: entries::sites(&graph) })
}
