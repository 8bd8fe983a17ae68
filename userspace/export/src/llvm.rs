//! LLVM's text sample profile, flat or context-sensitive: the model, and its sums and summary.

mod context;
mod generate;
mod read;
mod write;

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, bail, ensure};
use reopt_profile::{Kind, Summary, SummaryBuilder};

pub use generate::{Options, generate};

use crate::add;
use crate::symbols::printable;

/// The attribute of an inlined copy whose counts are also in its function's own record.
const DUPLICATED_INTO_BASE: u32 = 4;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TextProfile {
    /// Whether records are named by calling context, as in `[main:10 @ foo]`.
    pub has_contexts: bool,
    pub(crate) records: BTreeMap<Context, Samples>,
}

/// A function and the calls that led to it, outermost first. A flat record has no calls.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Context {
    pub calls: Vec<(String, Key)>,
    pub function: String,
}

/// A place in a function: a line's offset from its first or a probe's index, and a discriminator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key(pub u32, pub u32);

type Names = BTreeMap<String, u64>;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Samples {
    pub total: u64,
    pub head: u64,
    pub lines: BTreeMap<Key, Line>,
    pub vtables: BTreeMap<Key, Names>,
    pub inlined: BTreeMap<(Key, String), Samples>,
    pub checksum: Option<u64>,
    pub attributes: u32,
    pub is_flat: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Line {
    pub count: u64,
    pub targets: Names,
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.1 == 0 { write!(f, "{}", self.0) } else { write!(f, "{}.{}", self.0, self.1) }
    }
}

impl Context {
    fn flat(function: &str) -> Self {
        Context { calls: Vec::new(), function: function.to_owned() }
    }
}

impl Samples {
    /// Adds `other`, with each count changed by `scale`. A checksum that is already there stays.
    fn add(&mut self, other: &Samples, scale: &impl Fn(u64) -> u64) {
        self.add_own(other, scale);
        for (call, callee) in &other.inlined {
            self.inlined.entry(call.clone()).or_default().add(callee, scale);
        }
    }

    /// Like `add`, but without the inlined functions.
    fn add_own(&mut self, other: &Samples, scale: &impl Fn(u64) -> u64) {
        let add_names = |into: &mut Names, from: &Names| {
            from.iter().for_each(|(name, count)| add(into.entry(name.clone()).or_default(), scale(*count)));
        };
        add(&mut self.total, scale(other.total));
        add(&mut self.head, scale(other.head));
        for (key, line) in &other.lines {
            let into = self.lines.entry(*key).or_default();
            add(&mut into.count, scale(line.count));
            add_names(&mut into.targets, &line.targets);
        }
        other.vtables.iter().for_each(|(key, names)| add_names(self.vtables.entry(*key).or_default(), names));
        self.checksum = self.checksum.or(other.checksum);
        self.attributes |= other.attributes;
        self.is_flat |= other.is_flat;
    }

    fn drop_attributes(&mut self) {
        self.attributes = 0;
        self.inlined.values_mut().for_each(Self::drop_attributes);
    }

    /// The part of the total that no inlined function accounts for.
    pub fn own_total(&self) -> u64 {
        self.inlined.values().fold(self.total, |total, callee| total.saturating_sub(callee.total))
    }

    /// The counts of all lines, those of inlined functions included.
    pub fn counts(&self, visit: &mut impl FnMut(u64)) {
        self.lines.values().for_each(|line| visit(line.count));
        for callee in self.inlined.values().filter(|callee| callee.attributes & DUPLICATED_INTO_BASE == 0) {
            callee.counts(visit);
        }
    }

    fn checksums<'a>(&'a self, name: &'a str, found: &mut BTreeMap<&'a str, u64>) {
        found.extend(self.checksum.map(|checksum| (name, checksum)));
        self.inlined.iter().for_each(|((_, name), callee)| callee.checksums(name, found));
    }
}

impl TextProfile {
    fn checksums(&self) -> BTreeMap<&str, u64> {
        let mut found = BTreeMap::new();
        self.records.iter().for_each(|(context, samples)| samples.checksums(&context.function, &mut found));
        found
    }

    /// Adds `other`, with its counts multiplied by `weight`.
    pub fn merge(&mut self, other: &TextProfile, weight: u64) -> Result<()> {
        if self.records.is_empty() {
            self.has_contexts = other.has_contexts;
        } else {
            ensure!(self.has_contexts == other.has_contexts, "cannot merge context-sensitive profiles with flat ones");
            let (ours, theirs) = (self.checksums(), other.checksums());
            ensure!(
                ours.is_empty() == theirs.is_empty(),
                "cannot merge profiles by pseudo-probe with profiles by line"
            );
            if let Some((name, _)) = theirs.iter().find(|(name, sum)| ours.get(*name).is_some_and(|our| our != *sum)) {
                bail!("{} has another CFG checksum than before: the profiles are of different builds", printable(name));
            }
        }
        for (context, samples) in &other.records {
            self.records.entry(context.clone()).or_default().add(samples, &|count| count.saturating_mul(weight));
        }
        Ok(())
    }

    /// One record for each function, with the sums of its contexts. Their attributes, such as "was inlined", hold for no sum.
    pub fn flattened(&self) -> TextProfile {
        let mut flat = TextProfile::default();
        for (context, samples) in &self.records {
            flat.records.entry(Context::flat(&context.function)).or_default().add(samples, &|count| count);
        }
        flat.records.values_mut().filter(|_| self.has_contexts).for_each(Samples::drop_attributes);
        flat
    }

    pub fn summary(&self) -> Summary {
        let mut builder = SummaryBuilder::new(Kind::Sampled);
        for samples in self.flattened().records.values() {
            builder.add_function(samples.head);
            samples.counts(&mut |count| builder.add_count(count));
        }
        builder.build()
    }
}
