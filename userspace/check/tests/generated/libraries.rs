//! What compilers and people really write. The checker must accept the copies of every function in these files.

use std::collections::HashMap;

use reopt_check::{Candidate, Source, World};
use reopt_image::{Image, Svma};
use reopt_rewrite::instrument::{self, Environment};
use reopt_rewrite::loops::Request;
use reopt_rewrite::optimize::{self, Options, Stalls};
use reopt_rewrite::{BlockCount, Callee, Exit, Function, FunctionCounts, Program};

use crate::program::{CONTROL, Instrumented, SLOTS, candidate, path_copies, regions, unit};
use crate::relocation::assert_same;

const BIAS: u64 = 0x1234_5000_0000;
const CACHE_DISTANCE: u64 = 1 << 29;
const CACHE: u64 = BIAS + CACHE_DISTANCE;
const FILES: &str = "/usr/bin/lua5.4:/usr/lib/x86_64-linux-gnu/libstdc++.so.6:/usr/lib/x86_64-linux-gnu/libc.so.6";

/// A file, the original address behind each slot and each way into other copies, and the file's bias.
struct Loaded<'a>(&'a Image, &'a [u64], &'a HashMap<u64, u64>, u64);

impl Loaded<'_> {
    fn read_only(&self, at: u64, len: usize) -> Option<Vec<u8>> {
        let at = Svma::from_loaded(at, self.3);
        self.0.segment_at(at).filter(|segment| !segment.writable).and_then(|_| self.0.read(at, len as u64))
    }
}

impl Program for Loaded<'_> {
    fn callee(&mut self, address: u64) -> Callee {
        Callee { address, ..Callee::default() }
    }

    fn bound(&mut self, _: u64) -> Option<Callee> {
        None
    }

    fn constant(&mut self, at: u64, len: usize) -> Option<Vec<u8>> {
        self.read_only(at, len)
    }

    fn may_copy_calls(&self) -> bool {
        true
    }
}

impl World for Loaded<'_> {
    fn code(&mut self, at: u64) -> Option<Vec<u8>> {
        self.read_only(at, 15)
    }

    fn constant(&mut self, at: u64, len: usize) -> Option<u64> {
        let bytes = self.read_only(at, len).filter(|bytes| bytes.len() == len)?;
        Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn is_trigger(&self, _: u64) -> bool {
        false
    }

    fn is_scratch(&self, at: u64) -> bool {
        (CACHE_DISTANCE - (1 << 27)..CACHE_DISTANCE).contains(&at.wrapping_sub(self.3))
    }

    fn link(&self, at: u64) -> Option<u64> {
        self.1.get(at.wrapping_sub(self.3 + CACHE_DISTANCE - (1 << 28)) as usize / 8).copied()
    }

    fn stands_for(&self, at: u64) -> Option<u64> {
        self.2.get(&at).copied()
    }
}

/// Every block is hot, and indirect transfers have one target.
fn counts(function: &Function) -> FunctionCounts {
    let mut counts = FunctionCounts::default();
    for block in &function.blocks {
        let runs = 100 + block.start % 7 * 100;
        counts.blocks.push(BlockCount { range: block.start..block.end, runs, taken: block.end % 3 * runs / 2 });
        let target = match block.exit {
            Exit::IndirectCall => Some(function.start()),
            _ => function.jump_targets.iter().copied().find(|&target| target >= block.end),
        };
        counts.targets.extend(target.map(|target| (function.last(block).at, vec![(target, runs)])));
    }
    counts
}

fn functions(image: &Image, bias: u64) -> Vec<Function> {
    let decode = |start| {
        let frame = image.frame(start, bias).ok()?;
        let bytes = image.read(start, frame.range.end - frame.range.start)?;
        reopt_rewrite::decode(frame, bytes, &[], &mut Loaded(image, &[], &HashMap::new(), bias)).ok()
    };
    image.function_starts().filter_map(decode).collect()
}

#[test]
fn relocating_a_system_library_equals_optimizing_it_there() {
    // A multiple of 21, so that `counts` are the same.
    const DISTANCE: u64 = 21 * 0x1234_5000;
    for path in FILES.split(':') {
        let image = Image::open(std::fs::File::open(path).unwrap()).unwrap();
        // The module, the code and the counters each move by a distance of their own.
        let [old, new] = [0, 1].map(|moves| {
            let (bias, cache) = (BIAS + moves * DISTANCE, CACHE + moves * (DISTANCE + (1 << 20)));
            let units: Vec<_> = functions(&image, bias).into_iter().step_by(3).map(|it| unit(it, counts)).collect();
            let counters = CACHE - (1 << 27) + moves * (DISTANCE + 8);
            let options = Options { counters: counters..counters + (1 << 20), ..Options::default() };
            optimize::optimize(cache..cache + (1 << 28), &units, &options).unwrap()
        });
        let map = |at: u64| (at >= BIAS).then(|| at + DISTANCE + if at < CACHE - (1 << 27) { 0 } else { 8 });
        let moved = old.relocate(new.fragment.base, map).unwrap();
        assert_same(&moved.fragment, &new.fragment, path);
        assert!(!new.guesses.is_empty() && moved.guesses == new.guesses && moved.sites == new.sites, "{path}");
    }
}

/// `REOPT_FILES` names others.
#[test]
fn copies_of_system_libraries_pass() {
    for path in std::env::var("REOPT_FILES").unwrap_or(FILES.into()).split(':') {
        let image = Image::open(std::fs::File::open(path).unwrap()).unwrap();
        // A program that is not position-independent keeps its address.
        let bias = if image.extent().start.0 == 0 { BIAS } else { 0 };
        let cache = bias + CACHE_DISTANCE;
        let functions = functions(&image, bias);
        assert!(functions.len() > 100, "{path}");
        let (room, data) = (cache..cache + (1 << 28), cache - (1 << 27));
        let environment = Environment { control: data + CONTROL, pairs: 0, targets: 0, atomic: false };
        let mut linker = Instrumented::new(data, cache - (1 << 28) - SLOTS, true);
        let copy = instrument::emit(room.clone(), &environment, &functions, &mut linker).unwrap();
        let (map, regions) = (copy.fragment.map(), regions(&functions, counts));
        let requests = regions.iter().map(|(index, region)| Request {
            function: &functions[*index],
            counted: &copy.functions[*index],
            map: &map,
            region,
            record: data,
        });
        let paths =
            path_copies(room.end..room.end + (1 << 28), &environment, &requests.collect::<Vec<_>>(), &mut linker);
        let (entries, landings) = (copy.block_starts, copy.landings);
        let counted = Candidate { entries, landings, observes: true, ..candidate(&copy.fragment).unwrap() };
        let units: Vec<_> = functions.into_iter().map(|function| unit(function, counts)).collect();
        let ends = units.iter().flat_map(|unit| &unit.function.blocks).map(|block| block.end - 1);
        let stalls = Stalls { places: ends.step_by(29).collect(), may_dial: true, ..Stalls::default() };
        let distances =
            units.iter().flat_map(|it| it.function.blocks.iter().flat_map(|block| it.function.insns(block)));
        let stalls = Stalls { distances: distances.map(|insn| (insn.at, 16)).collect(), ..stalls };
        let options = Options { counters: data..cache, stalls, ..Options::default() };
        let optimized = candidate(&optimize::optimize(room, &units, &options).unwrap().fragment).unwrap();

        let sources: Vec<_> =
            units.iter().map(|unit| Source { frame: &unit.function.frame, bytes: &unit.function.bytes }).collect();
        for candidate in [counted, paths.candidate, optimized] {
            let faults =
                reopt_check::check(&candidate, &sources, &mut Loaded(&image, &linker.slots, &paths.links, bias));
            let faults = faults.err().unwrap_or_default();
            if let Some(fault) = faults.first() {
                let source = sources.iter().find(|source| Some(source.frame.range.start) == fault.function);
                let listing = source
                    .map(|s| crate::listing(s.bytes, s.frame.range.start, &candidate, fault.at))
                    .unwrap_or_default();
                panic!("{path}: {} faults, the first {:x?}\n{listing}", faults.len(), &faults[..faults.len().min(8)]);
            }
        }
    }
}
