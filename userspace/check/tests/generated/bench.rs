//! One generated program in a runner, with one input, and what its original does.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use fastrand::Rng;
use reopt_rewrite::instrument::control;
use reopt_rewrite::loops::{Flow, LoopCounts, PathCount, Region};
use reopt_rewrite::optimize::Stalls;
use reopt_rewrite::{BlockCount, Exit, Function, FunctionCounts, sites};

use crate::program::*;
use crate::runner::{Mode, Registers, Runner};

pub struct Bench<'a> {
    pub program: &'a Generated,
    pub runner: Runner,
    registers: Registers,
    data: Vec<u8>,
    expected: Vec<u64>,
    /// The address of each instruction that the original ran.
    pub steps: Vec<u64>,
    /// How often each address followed each other.
    pub edges: HashMap<u64, HashMap<u64, u64>>,
}

impl<'a> Bench<'a> {
    pub fn new(program: &'a Generated, rng: &mut Rng) -> Self {
        let mut registers: Registers = std::array::from_fn(|_| rng.u64(..));
        registers[4] = program.base + STACK_TOP;
        let mut data: Vec<u8> = (DATA..WRITABLE_SLOT).map(|_| rng.u8(..)).collect();
        data.extend(program.bound_and_hook()[usize::from(rng.u8(..3) == 0)].to_le_bytes());
        let (expected, steps, edges) = Default::default();
        let mut bench = Self { program, runner: Runner::new(), registers, data, expected, steps, edges };
        bench.reset();
        (bench.expected, bench.steps) = bench.outcome(program.entry(), Mode::Stepped).unwrap();
        for (&from, &to) in bench.steps.iter().zip(bench.steps[1..].iter().chain(&[0])) {
            *bench.edges.entry(from).or_default().entry(to).or_default() += 1;
        }
        bench
    }

    /// Leaves only the original in memory.
    pub fn reset(&mut self) {
        let program = self.program;
        self.runner.map(program.base, LEN);
        self.runner.map(FAR, 4096);
        [ARRAY - ARRAY_LEN, ARRAY + ARRAY_LEN]
            .into_iter()
            .for_each(|at| self.runner.unmap(program.base + at, ARRAY_LEN));
        self.runner.write(program.base + ARRAY, &self.data[..ARRAY_LEN as usize]);
        self.runner.write(FAR, &FAR_CODE);
        self.runner.write(program.base, &program.code);
        self.runner.write(program.base + CONSTANTS, &program.constants);
    }

    pub fn load(&mut self, emitted: &Emitted) {
        self.runner.write(emitted.candidate.base, &emitted.candidate.bytes);
    }

    pub fn patch(&mut self, emitted: &Emitted) {
        let jumps = || emitted.patches.iter().map(|&(at, to)| (at, sites::jump(at, to).unwrap().to_vec())).collect();
        emitted.doors.clone().unwrap_or_else(jumps).iter().for_each(|(at, bytes)| self.runner.write(*at, bytes));
    }

    /// As if each instruction that ran had waited for memory. Half of the programs have had their prefetches tried.
    pub fn stalls_everywhere(&self) -> Stalls {
        let tried = self.steps.iter().filter(|_| self.program.seed % 4 < 2).map(|&at| (at, (at % 5 * 12) as u32));
        Stalls { places: self.steps.iter().copied().collect(), distances: tried.collect(), may_dial: true }
    }

    pub fn turn_dials(&mut self, emitted: &Emitted, distance: u64) {
        emitted.dials.iter().for_each(|dial| self.runner.write_word(dial.at, distance));
    }

    pub fn load_instrumented(&mut self, copy: &Instrumented) {
        copy.parts.iter().for_each(|(_, emitted)| self.load(emitted));
        for (at, original) in (self.program.base + SLOTS..).step_by(8).zip(&copy.slots) {
            self.runner.write_word(at, *copy.starts.get(original).unwrap_or(original));
        }
        copy.target_pages
            .iter()
            .for_each(|(offset, page)| self.runner.write(self.program.base + TARGETS + offset, page));
    }

    pub fn set_window(&mut self, is_open: bool, fuel: u64) {
        let low = if is_open { 0 } else { control::CLOSED };
        for (word, value) in [(control::LOW, low), (control::HIGH, u64::MAX), (control::FUEL, fuel)] {
            self.runner.write_word(self.program.base + CONTROL + word, value);
        }
    }

    /// The registers, flags, data and the caller's stack after a run, and the address of each step.
    fn outcome(&mut self, entry: u64, mode: Mode) -> Result<(Vec<u64>, Vec<u64>), String> {
        let base = self.program.base;
        self.runner.write(base + DATA, &self.data);
        let (mut outcome, steps) = self.runner.run(entry, self.registers, mode)?;
        outcome.extend(self.runner.read(base + DATA, DATA_LEN as usize / 8));
        outcome.extend(self.runner.read(base + STACK_TOP, 32));
        Ok((outcome, steps))
    }

    /// Runs from `entry`, and requires the original's outcome. Returns the address of each step.
    pub fn run(&mut self, what: &str, entry: u64, mode: Mode) -> Vec<u64> {
        let context = format!("seed {}, {what}, {mode:x?}", self.program.seed);
        let (outcome, steps) = self.outcome(entry, mode).unwrap_or_else(|death| panic!("{context}: {death}"));
        if let Some(word) = (0..outcome.len()).find(|&word| outcome[word] != self.expected[word]) {
            panic!("{context}: word {word} of the outcome is {:#x}, not {:#x}", outcome[word], self.expected[word]);
        }
        steps
    }

    pub fn runs(&self, at: u64) -> u64 {
        self.edges.get(&at).map_or(0, |next| next.values().sum())
    }

    pub fn edge(&self, from: u64, to: u64) -> u64 {
        self.edges.get(&from).and_then(|next| next.get(&to)).copied().unwrap_or(0)
    }

    /// Decoded with the targets of the indirect jumps that ran.
    pub fn functions(&self) -> Vec<Function> {
        let mut entries = Vec::new();
        loop {
            let (functions, known) = (self.program.decode(&entries), entries.len());
            assert_eq!(
                functions.len(),
                self.program.frames.len(),
                "seed {}: a function was refused",
                self.program.seed
            );
            for function in &functions {
                let jumps = function.blocks.iter().filter(|block| block.exit == Exit::IndirectJump);
                entries
                    .extend(jumps.filter_map(|block| self.edges.get(&function.last(block).at)).flat_map(HashMap::keys));
            }
            entries.sort_unstable();
            entries.dedup();
            if entries.len() == known {
                return functions;
            }
        }
    }

    /// What the original's steps say.
    pub fn counts(&self, function: &Function) -> FunctionCounts {
        let mut counts = FunctionCounts::default();
        for block in &function.blocks {
            let (runs, last) = (self.runs(block.start), function.last(block).at);
            let taken = if block.is_conditional() { runs - self.edge(last, block.end) } else { 0 };
            counts.blocks.push(BlockCount { range: block.start..block.end, runs, taken });
            if let (Exit::IndirectCall | Exit::IndirectJump, Some(next)) = (block.exit, self.edges.get(&last)) {
                let mut targets: Vec<_> = next.iter().map(|(&to, &count)| (to, count)).collect();
                targets.sort_unstable();
                counts.targets.insert(last, targets);
            }
        }
        let flow = Flow::of(function, &counts);
        counts.loops = flow.headers().map(|header| self.loop_counts(function, &flow.region(header))).collect();
        counts
    }

    /// The paths that the original took through the region, of which up to three are to be traced.
    fn loop_counts(&self, function: &Function, region: &Region) -> LoopCounts {
        let mut counts = LoopCounts { header: region.header(), ..LoopCounts::default() };
        let (mut paths, mut path) = (BTreeMap::<Vec<u64>, u64>::new(), Vec::new());
        for &at in self.steps.iter().filter(|&&at| function.block_index(at).is_some()) {
            if at == counts.header {
                counts.iterations += 1;
                if !path.is_empty() {
                    *paths.entry(path).or_default() += 1;
                }
                path = vec![at];
            } else if !path.is_empty() && region.contains(at) {
                path.push(at);
            } else {
                counts.exits += u64::from(!std::mem::take(&mut path).is_empty());
            }
        }
        counts.paths = paths.into_iter().map(|(blocks, count)| PathCount { value: 0, blocks, count }).collect();
        counts.paths.sort_by_key(|path| Reverse(path.count));
        LoopCounts { traced: counts.paths.len().min(3), ..counts }
    }
}
