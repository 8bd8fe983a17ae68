//! What is recorded about one build of one ELF file.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::Location;
use crate::profile::{add, sum};

/// One build of an executable or shared library. Every `add_` method adds to what is already there.
#[derive(Clone, Debug, PartialEq)]
pub struct Module {
    build_id: String,
    path: String,
    file: PathBuf,
    main: bool,
    pub(crate) functions: BTreeMap<u64, Function>,
    blocks: BTreeMap<u64, Block>,
    branches: BTreeMap<u64, Branch>,
    sites: BTreeMap<u64, Site>,
    loops: BTreeMap<u64, Loop>,
}

/// How much of a function's execution its counts cover.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Coverage {
    /// Every execution while counters ran, so a zero means "did not run".
    Counted,
    /// Only some executions, for the reason given. A count is a lower bound and a zero means nothing.
    Partial(String),
    /// None, for the reason given.
    Unknown(String),
}

/// A range of code with its own unwind entry. A compiler's `.cold` part is a function of its own.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Function {
    /// The address after its last byte.
    pub end: u64,
    /// How far its counts can be trusted.
    pub coverage: Coverage,
    /// How often its optimized copy was left or withdrawn, by reason.
    pub deoptimizations: Option<BTreeMap<String, u64>>,
}

/// Consecutive instructions that ran equally often.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// The address after its last byte.
    pub end: u64,
    /// How often it ran.
    pub count: u64,
}

/// A conditional branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Branch {
    /// Where it goes when taken.
    pub target: u64,
    /// The next instruction.
    pub fall_through: u64,
    /// How often it was taken.
    pub taken: u64,
    /// How often it fell through.
    pub not_taken: u64,
}

/// The instruction at a [`Site`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SiteKind {
    /// A call to a fixed address.
    Call,
    /// A call through a register or memory.
    IndirectCall,
    /// An unconditional jump to a fixed address.
    Jump,
    /// A jump through a register or memory.
    IndirectJump,
}

/// A call or an unconditional jump.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Site {
    /// The instruction.
    pub kind: SiteKind,
    /// The next instruction.
    pub end: u64,
    /// Where it went.
    pub targets: Option<Tally>,
    /// The vtable pointers of a C++ virtual call's receivers.
    pub receivers: Option<Tally>,
    /// Whether an exception has left through this call.
    pub thrown: Option<bool>,
    /// The jump table that it goes through.
    pub switch: Option<Switch>,
}

/// How often each address was seen.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Tally {
    /// The addresses that were told apart.
    pub counts: BTreeMap<Location, u64>,
    /// All the rest together.
    pub others: u64,
}

/// A jump table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Switch {
    /// The target of each entry, in order.
    pub cases: Vec<u64>,
    /// The address of the branch that checks the index, and where it sends one that is out of range.
    pub guard: Option<(u64, u64)>,
}

/// The paths that a loop's iterations took.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Loop {
    /// How many iterations ran.
    pub iterations: u64,
    /// How often the loop was left.
    pub exits: u64,
    /// Each path, by the addresses of its blocks.
    pub paths: BTreeMap<Vec<u64>, LoopPath>,
}

/// One path through a loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoopPath {
    /// The path register's value, in the first recording that saw the path.
    pub value: u64,
    /// How many iterations took it.
    pub count: u64,
}

impl Module {
    pub(crate) fn new(build_id: &str, file: &Path) -> Self {
        Module {
            build_id: build_id.to_owned(),
            path: file.to_string_lossy().into_owned(),
            file: file.to_owned(),
            main: false,
            functions: BTreeMap::new(),
            blocks: BTreeMap::new(),
            branches: BTreeMap::new(),
            sites: BTreeMap::new(),
            loops: BTreeMap::new(),
        }
    }

    /// The GNU build ID in lower-case hexadecimal, or for a file without one, a digest of its code.
    pub fn build_id(&self) -> &str {
        &self.build_id
    }

    /// Where the recorded process found the file.
    pub fn file(&self) -> &Path {
        &self.file
    }

    /// [That path](Self::file) as text, with U+FFFD for bytes that are not UTF-8.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Whether this is a process's main executable. A merged profile can have several.
    pub fn is_main(&self) -> bool {
        self.main
    }

    /// Marks this as the main executable.
    pub fn set_main(&mut self) {
        self.main = true;
    }

    /// The functions, by first address.
    pub fn functions(&self) -> &BTreeMap<u64, Function> {
        &self.functions
    }

    /// The blocks, by first address. They never overlap.
    pub fn blocks(&self) -> &BTreeMap<u64, Block> {
        &self.blocks
    }

    /// The conditional branches, by address.
    pub fn branches(&self) -> &BTreeMap<u64, Branch> {
        &self.branches
    }

    /// The calls and jumps, by address.
    pub fn sites(&self) -> &BTreeMap<u64, Site> {
        &self.sites
    }

    /// The loops, by the address of their header.
    pub fn loops(&self) -> &BTreeMap<u64, Loop> {
        &self.loops
    }

    /// The function that holds `address`, with its first address.
    pub fn function_at(&self, address: u64) -> Option<(u64, &Function)> {
        let (start, function) = self.functions.range(..=address).next_back()?;
        (address < function.end).then_some((*start, function))
    }

    /// Adds a function. One that was counted once and unknown another time becomes [`Coverage::Partial`].
    pub fn add_function(&mut self, start: u64, function: Function) {
        if function.end > start {
            upsert(&mut self.functions, start, function, Function::absorb);
        }
    }

    /// Adds `count` executions to every instruction in `range`, splitting the blocks that it overlaps in part.
    pub fn add_block(&mut self, range: Range<u64>, count: u64) {
        if range.is_empty() {
            return;
        }
        if self.blocks.last_key_value().is_none_or(|(_, last)| last.end <= range.start) {
            self.blocks.insert(range.start, Block { end: range.end, count });
            return;
        }
        self.split_block(range.start);
        self.split_block(range.end);
        let mut gaps = Vec::new();
        let mut next = range.start;
        for (start, block) in self.blocks.range_mut(range.clone()) {
            gaps.push(next..*start);
            add(&mut block.count, count);
            next = block.end;
        }
        gaps.push(next..range.end);
        let gaps = gaps.into_iter().filter(|gap| !gap.is_empty());
        self.blocks.extend(gaps.map(|gap| (gap.start, Block { end: gap.end, count })));
    }

    fn split_block(&mut self, address: u64) {
        if let Some((_, block)) = self.blocks.range_mut(..address).next_back()
            && block.end > address
        {
            let tail = *block;
            block.end = address;
            self.blocks.insert(address, tail);
        }
    }

    /// Adds the counts of the conditional branch at `address`.
    pub fn add_branch(&mut self, address: u64, branch: Branch) {
        upsert(&mut self.branches, address, branch, |old, new| {
            add(&mut old.taken, new.taken);
            add(&mut old.not_taken, new.not_taken);
        });
    }

    /// Adds the counts of the call or jump at `address`.
    pub fn add_site(&mut self, address: u64, site: Site) {
        upsert(&mut self.sites, address, site, Site::absorb);
    }

    /// Adds the counts of the loop whose header is at `header`.
    pub fn add_loop(&mut self, header: u64, counts: Loop) {
        upsert(&mut self.loops, header, counts, |old, new| {
            add(&mut old.iterations, new.iterations);
            add(&mut old.exits, new.exits);
            for (blocks, path) in new.paths {
                old.add_path(blocks, path.value, path.count);
            }
        });
    }
}

fn upsert<T>(map: &mut BTreeMap<u64, T>, key: u64, value: T, absorb: impl FnOnce(&mut T, T)) {
    match map.entry(key) {
        Entry::Vacant(slot) => drop(slot.insert(value)),
        Entry::Occupied(slot) => absorb(slot.into_mut(), value),
    }
}

impl Function {
    /// A function that ends before `end`.
    pub fn new(end: u64, coverage: Coverage) -> Self {
        Function { end, coverage, deoptimizations: None }
    }

    /// A function whose every execution was counted.
    pub fn counted(end: u64) -> Self {
        Self::new(end, Coverage::Counted)
    }

    /// A function that could not be counted.
    pub fn unknown(end: u64, reason: impl Into<String>) -> Self {
        Self::new(end, Coverage::Unknown(reason.into()))
    }

    /// Adds deoptimizations for one reason.
    pub fn add_deoptimizations(&mut self, reason: &str, count: u64) {
        add(self.deoptimizations.get_or_insert_default().entry(reason.to_owned()).or_default(), count);
    }

    fn absorb(&mut self, other: Function) {
        use Coverage::{Counted, Partial, Unknown};
        self.end = self.end.max(other.end);
        match (&self.coverage, other.coverage) {
            (Counted, Counted) | (Unknown(_), Unknown(_)) | (Partial(_), _) => {}
            (Unknown(reason), Counted) => self.coverage = Partial(reason.clone()),
            (_, Partial(reason) | Unknown(reason)) => self.coverage = Partial(reason),
        }
        if let Some(reasons) = other.deoptimizations {
            let totals = self.deoptimizations.get_or_insert_default();
            for (reason, count) in reasons {
                add(totals.entry(reason).or_default(), count);
            }
        }
    }
}

impl Branch {
    /// A branch with its counts.
    pub fn new(target: u64, fall_through: u64, taken: u64, not_taken: u64) -> Self {
        Branch { target, fall_through, taken, not_taken }
    }
}

impl SiteKind {
    /// Whether the instruction pushes a return address.
    pub fn is_call(self) -> bool {
        matches!(self, SiteKind::Call | SiteKind::IndirectCall)
    }
}

impl Site {
    /// An instruction that ends before `end`, with nothing recorded.
    pub fn new(kind: SiteKind, end: u64) -> Self {
        Site { kind, end, targets: None, receivers: None, thrown: None, switch: None }
    }

    /// Adds transfers to `target`.
    pub fn add_target(&mut self, target: Location, count: u64) {
        self.targets.get_or_insert_default().add(target, count);
    }

    fn absorb(&mut self, other: Site) {
        for (old, new) in [(&mut self.targets, other.targets), (&mut self.receivers, other.receivers)] {
            if let Some(new) = new {
                let old = old.get_or_insert_default();
                add(&mut old.others, new.others);
                new.counts.into_iter().for_each(|(location, count)| old.add(location, count));
            }
        }
        self.thrown = match (self.thrown, other.thrown) {
            (Some(true), _) | (_, Some(true)) => Some(true),
            (Some(false), Some(false)) => Some(false),
            _ => None,
        };
        self.switch = self.switch.take().or(other.switch);
    }
}

impl Tally {
    /// Adds sightings of `location`.
    pub fn add(&mut self, location: Location, count: u64) {
        add(self.counts.entry(location).or_default(), count);
    }

    /// All sightings, the others included.
    pub fn total(&self) -> u64 {
        sum(self.counts.values().copied().chain([self.others]))
    }
}

impl Switch {
    /// A table with these entries and this [`guard`](Self::guard).
    pub fn new(cases: Vec<u64>, guard: Option<(u64, u64)>) -> Self {
        Switch { cases, guard }
    }
}

impl Loop {
    /// A loop with no paths yet.
    pub fn new(iterations: u64, exits: u64) -> Self {
        Loop { iterations, exits, paths: BTreeMap::new() }
    }

    /// Adds iterations that went through `blocks` and left `value` in the path register.
    pub fn add_path(&mut self, blocks: Vec<u64>, value: u64, count: u64) {
        add(&mut self.paths.entry(blocks).or_insert(LoopPath { value, count: 0 }).count, count);
    }
}
