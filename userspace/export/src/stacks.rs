//! Stacks by function name: the folded format and flame graphs.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use anyhow::{Result, ensure};
use reopt_profile::{Location, ModuleId, Profile};

use crate::add;
use crate::llvm::{Samples, TextProfile};
use crate::symbols::{Symbols, demangle};

/// Weights by stack of demangled names, outermost first.
pub struct Stacks {
    pub(crate) weights: BTreeMap<Vec<Rc<str>>, u64>,
    pub(crate) unit: &'static str,
}

/// The sampled stacks, innermost frame first; with `only`, those that have a frame in that module.
///
/// A run too short for a sample still has counts, so then each block is a stack, and the flag is false.
pub(crate) fn weighted(profile: &Profile, only: Option<ModuleId>) -> (Vec<(Vec<Location>, u64)>, bool) {
    let is_wanted = |frames: &[Location]| only.is_none_or(|id| frames.iter().any(|at| at.module == id));
    let sampled = profile.stacks().filter(|(frames, _)| is_wanted(frames));
    let sampled: Vec<_> = sampled.map(|(frames, count)| (frames.to_vec(), count)).collect();
    if !sampled.is_empty() {
        return (sampled, true);
    }
    let blocks = profile
        .modules()
        .flat_map(|(id, module)| module.blocks().iter().map(move |(start, block)| (vec![id.at(*start)], block.count)));
    (blocks.filter(|(frames, count)| *count > 0 && is_wanted(frames)).collect(), false)
}

impl Stacks {
    pub fn of(symbols: &Symbols, only: Option<ModuleId>) -> Stacks {
        let (stacks, are_samples) = weighted(symbols.profile, only);
        let mut names: HashMap<Location, Vec<Rc<str>>> = HashMap::new();
        let mut weights = BTreeMap::new();
        for (frames, count) in stacks {
            let mut stack = Vec::new();
            for at in frames.into_iter().rev() {
                stack.extend_from_slice(names.entry(at).or_insert_with(|| {
                    let inlined =
                        symbols.frames(at).into_iter().skip(1).map(|frame| demangle(frame.function.mangled()));
                    [demangle(&symbols.function_name(at))].into_iter().chain(inlined).map(Rc::from).collect()
                }));
            }
            add(weights.entry(stack).or_default(), count);
        }
        Stacks { weights, unit: if are_samples { "samples" } else { "block executions" } }
    }

    /// An LLVM profile's contexts and inlined functions are its stacks.
    pub fn of_text(profile: &TextProfile) -> Stacks {
        let mut stacks = Stacks { weights: BTreeMap::new(), unit: "samples" };
        for (context, samples) in &profile.records {
            let mut stack = context.calls.iter().map(|(caller, _)| demangle(caller).into()).collect();
            stacks.add_record(&mut stack, &context.function, samples);
        }
        stacks
    }

    fn add_record(&mut self, stack: &mut Vec<Rc<str>>, name: &str, samples: &Samples) {
        stack.push(demangle(name).into());
        if samples.own_total() > 0 {
            add(self.weights.entry(stack.clone()).or_default(), samples.own_total());
        }
        samples.inlined.iter().for_each(|((_, name), callee)| self.add_record(stack, name, callee));
        stack.pop();
    }

    fn lines(&self, divisor: u64) -> Result<Vec<String>> {
        ensure!(!self.weights.is_empty(), "the profile has no samples and no counts");
        let lines = self.weights.iter().map(|(stack, count)| {
            // A semicolon, as in Rust's `[u8; 4]`, would start a frame.
            let names: Vec<_> = stack.iter().map(|name| name.replace(';', ",")).collect();
            format!("{} {}\n", names.join(";"), count / divisor)
        });
        Ok(lines.collect())
    }

    pub fn to_folded(&self) -> Result<String> {
        Ok(self.lines(1)?.concat())
    }

    pub fn to_svg(&self, title: &str) -> Result<Vec<u8>> {
        // inferno adds and multiplies counts without saturating.
        let total: u128 = self.weights.values().map(|count| u128::from(*count)).sum();
        let divisor = (total >> 52) as u64 + 1;
        let mut options = inferno::flamegraph::Options::default();
        options.title = title.to_owned();
        options.count_name = if divisor == 1 { self.unit.to_owned() } else { format!("x {divisor} {}", self.unit) };
        options.deterministic = true;
        let mut svg = Vec::new();
        inferno::flamegraph::from_lines(&mut options, self.lines(divisor)?.iter().map(String::as_str), &mut svg)?;
        Ok(svg)
    }
}
