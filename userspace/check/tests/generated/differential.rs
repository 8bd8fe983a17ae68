//! Every kind of copy must pass the checker, and end in the original's registers, flags and memory.

use std::collections::BTreeMap;
use std::iter::successors;

use fastrand::Rng;
use reopt_image::Frame;
use reopt_rewrite::instrument::{self, PAIRS_LEN, control};
use reopt_rewrite::loops::{Flow, Lead, LoopCounts, PathCount, Region, record};
use reopt_rewrite::optimize::{Options, Pass};
use reopt_rewrite::{Block, BlockCount, CodeMap, Exit, Fragment, Function, FunctionCounts, SpanKind};

use crate::bench::Bench;
use crate::generate::{LOW, generate};
use crate::program::{CONSTANTS, CONTROL, COUNTERS, Emitted, Generated, Instrumented, PAIRS, regions};
use crate::runner::Mode;
use crate::{listing, seeds};

const ENDLESS: u64 = 1 << 40;

fn assert_passes(program: &Generated, what: &str, emitted: &Emitted) {
    if let Some(fault) = program.check(emitted).first() {
        panic!(
            "seed {}, {what}: {fault}\n{}",
            program.seed,
            listing(&program.code, program.base, &emitted.candidate, fault.at)
        );
    }
}

/// Moves the thread into the copy and out of it, at random instructions where the map allows that.
fn move_threads(bench: &mut Bench, rng: &mut Rng, what: &str, map: &CodeMap, entry: u64) {
    let copy_steps = bench.run(what, entry, Mode::Stepped);
    let out =
        copy_steps.iter().enumerate().filter_map(|(step, &at)| Some((step, map.origin(at).filter(|way| way.1)?.0)));
    let ways_out: Vec<_> = out.collect();
    if let Some(&(step, to)) = rng.choice(&ways_out) {
        bench.run(&format!("{what}, moved out"), entry, Mode::Moved { step, to });
    }
    let ways_in: Vec<_> =
        bench.steps.iter().enumerate().filter_map(|(step, &at)| Some((step, map.way_in(at)?))).collect();
    if let Some(&(step, to)) = rng.choice(&ways_in) {
        bench.run(&format!("{what}, moved in"), bench.program.entry(), Mode::Moved { step, to });
    }
}

/// Sends the thread to the original from each instruction that has run with no return address, as a fault's wrapper does.
fn leave_leaves(bench: &mut Bench, what: &str, fragment: &Fragment, entry: u64) -> usize {
    let mut firsts = BTreeMap::new();
    for (step, at) in bench.run(what, entry, Mode::Stepped).into_iter().enumerate() {
        firsts.entry(at).or_insert(step);
    }
    let ways = firsts.into_iter().filter_map(|(at, step)| {
        let offset = u32::try_from(at.checked_sub(fragment.base)?).ok().filter(|&offset| offset < fragment.code_len)?;
        let [leaf, span] = fragment.spans[..fragment.spans.partition_point(|it| it.offset <= offset)].last_chunk()?;
        let (to, pushes) = (leaf.original + u64::from(offset - span.offset), span.original + 1);
        (span.kind == SpanKind::Unpushed).then_some(Mode::Rebuilt { step, to, pushes })
    });
    ways.map(|mode| bench.run(&format!("{what}, out of a leaf"), entry, mode)).count()
}

/// The thread leaves for a call that runs in the original, and where it really runs the stub of a writable slot.
fn stays_in_copy(bench: &Bench, functions: &[Function]) -> bool {
    let stub = bench.program.writable_stub();
    let stays = |function: &Function| {
        let is_bound = |block: &Block| block.destination().is_some_and(|to| to.address != stub);
        let leaves = |block: &Block| !is_bound(block) && bench.edge(function.last(block).at, stub) > 0;
        function.original_calls.is_empty() && !function.blocks.iter().any(leaves)
    };
    functions.iter().all(stays)
}

fn assert_exact_counts(bench: &mut Bench, functions: &[Function], copy: &Instrumented) {
    let (base, seed) = (bench.program.base, bench.program.seed);
    let mut counters = bench.runner.read(base + COUNTERS, copy.counters as usize);
    copy.sums.iter().for_each(|(first, sums)| instrument::Sum::complete(sums, &mut counters[*first..]));
    let read = |counter: u64| counters[(counter - base - COUNTERS) as usize / 8];
    let mut expected_pairs = BTreeMap::new();
    for (function, counted) in functions.iter().zip(&copy.functions) {
        let expected = bench.counts(function);
        for (block, expected) in counted.blocks.iter().zip(&expected.blocks) {
            let taken = block.not_taken.map_or(0, |counter| read(block.runs).wrapping_sub(read(counter)));
            assert_eq!(
                BlockCount { range: block.range.clone(), runs: read(block.runs), taken },
                *expected,
                "seed {seed}"
            );
        }
        for (site, targets) in expected.targets {
            expected_pairs.extend(targets.into_iter().map(|(target, count)| ((site, target), count)));
        }
    }
    let table: Vec<u8> =
        bench.runner.read(base + PAIRS, PAIRS_LEN as usize / 8).iter().flat_map(|word| word.to_le_bytes()).collect();
    let mut pairs = BTreeMap::new();
    for (site, target, count) in instrument::pairs(&table) {
        *pairs.entry((copy.sites[site as usize - 1], target)).or_default() += count;
    }
    assert_eq!(pairs, expected_pairs, "seed {seed}");
}

#[test]
fn instrumented_code_and_gate_copies_match_the_original_and_count_exactly() {
    let (mut counted, mut summed, mut ran_dry) = (0, 0, 0);
    for seed in seeds() {
        let (program, mut rng) = (generate(seed), Rng::with_seed(seed));
        let mut bench = Bench::new(&program, &mut rng);
        let (mut functions, atomic) = (bench.functions(), rng.bool());
        rng.shuffle(&mut functions);
        let mut copy = program.instrument(functions.split_at(functions.len() / 2).into(), atomic);
        let gates = program.gate_copies(&functions, &mut copy, atomic);
        copy.parts.iter().for_each(|(_, emitted)| assert_passes(&program, "instrumented", emitted));
        assert_passes(&program, "gate copies", &gates);

        let entry = copy.starts[&program.entry()];
        bench.load_instrumented(&copy);
        bench.set_window(true, ENDLESS);
        bench.run("instrumented", entry, Mode::Free);
        if stays_in_copy(&bench, &functions) {
            assert_exact_counts(&mut bench, &functions, &copy);
            (counted, summed) = (counted + 1, summed + copy.sums.iter().map(|(_, sums)| sums.len()).sum::<usize>());
        }
        let burnt = ENDLESS - bench.runner.read(program.base + CONTROL + control::FUEL, 1)[0];
        let map = copy.parts[rng.usize(..2)].0.map();
        move_threads(&mut bench, &mut rng, "instrumented", &map, entry);
        bench.set_window(false, ENDLESS);
        bench.run("instrumented, closed", entry, Mode::Free);
        for _ in 0..8 {
            bench.set_window(true, rng.u64(..=burnt));
            bench.run("instrumented, running out of fuel", entry, Mode::Free);
        }

        bench.load(&gates);
        bench.patch(&gates);
        bench.set_window(false, ENDLESS);
        bench.run("gate copies, closed", program.entry(), Mode::Stepped);
        bench.set_window(true, ENDLESS);
        bench.run("gate copies, open", program.entry(), Mode::Free);
        for _ in 0..8 {
            bench.set_window(true, rng.u64(..=burnt));
            bench.run("gate copies, running out of fuel", program.entry(), Mode::Free);
            ran_dry += u64::from(bench.runner.read(program.base + CONTROL + control::LOW, 1) == [control::CLOSED]);
        }

        bench.runner.write(program.base, &program.code);
        bench.set_window(true, ENDLESS);
        bench.runner.write_word(program.base + CONTROL + control::LEAVING, 1);
        let gate =
            |(step, at): (usize, &u64)| Some(Mode::Moved { step, to: gates.patches.iter().find(|p| p.0 == *at)?.1 });
        if let Some(mode) = bench.steps.iter().enumerate().find_map(gate) {
            bench.run("gate copies, leaving", program.entry(), mode);
        }
    }
    let tally = format!("{counted} counted, {summed} sums, {ran_dry} ran out of fuel");
    assert!((counted > 0 && summed > 0 && ran_dry > 0) || seeds().count() < 20, "{tally}");
}

#[test]
fn tapped_code_matches_the_original_and_counts_only_while_the_window_is_open() {
    let mut counted = 0;
    for seed in seeds() {
        let (program, mut rng) = (generate(seed), Rng::with_seed(seed));
        let mut bench = Bench::new(&program, &mut rng);
        let functions = bench.functions();
        let copy = program.instrument(functions.split_at(functions.len() / 2).into(), false);
        let (code, optimized) = program.optimize(bench.functions(), |f| bench.counts(f), &Options::default());
        let taps = program.taps(&functions, &copy, &code);
        assert_passes(&program, "taps", &taps);

        bench.load_instrumented(&copy);
        bench.load(&optimized);
        bench.load(&taps);
        bench.patch(&taps);
        let entry = code.map().way_in(program.entry()).unwrap();
        let mut burnt = |is_open, fuel| {
            bench.set_window(is_open, fuel);
            bench.run("taps", entry, Mode::Free);
            fuel.wrapping_sub(bench.runner.read(program.base + CONTROL + control::FUEL, 1)[0])
        };
        assert_eq!(burnt(false, ENDLESS), 0, "seed {seed}");
        let all = burnt(true, ENDLESS);
        (0..8).for_each(|_| _ = burnt(true, rng.u64(..=all)));
        counted += all;
    }
    assert!(counted > 0);
}

#[test]
fn path_copies_match_the_original_and_keep_the_counts_exact() {
    let mut completed = 0;
    for seed in seeds() {
        let (program, mut rng) = (generate(seed), Rng::with_seed(seed));
        let mut bench = Bench::new(&program, &mut rng);
        let (functions, atomic) = (bench.functions(), rng.bool());
        let mut copy = program.instrument(functions.split_at(functions.len() / 2).into(), atomic);
        let regions = regions(&functions, |function| bench.counts(function));
        let (paths, records) = program.paths(&functions, &regions, &mut copy, atomic);
        assert_passes(&program, "path copies", &paths);

        bench.load_instrumented(&copy);
        bench.load(&paths);
        bench.patch(&paths);
        bench.set_window(true, ENDLESS);
        records.iter().for_each(|record| bench.runner.write_word(record + record::LEFT, rng.u64(..20)));
        bench.run("path copies", copy.starts[&program.entry()], Mode::Stepped);
        if stays_in_copy(&bench, &functions) {
            assert_exact_counts(&mut bench, &functions, &copy);
        }
        completed += records.iter().map(|record| bench.runner.read(record + record::COMPLETED, 1)[0]).sum::<u64>();
    }
    assert!(completed > 0 || seeds().count() < 20, "no iteration ran in a path copy");
}

/// Counts that have nothing to do with any run.
fn wrong_counts(function: &Function, program: &Generated, rng: &mut Rng) -> FunctionCounts {
    let mut counts = FunctionCounts::default();
    for block in &function.blocks {
        let runs = rng.choice([0, 1, 3, 1000, 1000, 1000, 1000, 5000, u64::MAX]).unwrap();
        counts.blocks.push(BlockCount { range: block.start..block.end, runs, taken: rng.u64(..=runs) });
        let mut target = || match block.exit {
            Exit::IndirectCall => rng.choice(&program.frames).map(|frame| (frame.range.start, runs / 2)),
            Exit::IndirectJump => rng.choice(&function.jump_targets).map(|&target| (target, runs / 2)),
            _ => None,
        };
        counts.targets.insert(function.last(block).at, [target(), target()].into_iter().flatten().collect());
    }
    let flow = Flow::of(function, &counts);
    counts.loops = flow.headers().map(|header| wrong_paths(&flow.region(header), rng)).collect();
    counts
}

/// Random walks through the region, some of which skip a block.
fn wrong_paths(region: &Region, rng: &mut Rng) -> LoopCounts {
    let mut walk = |_| {
        let onward = |&from: &usize| match rng.choice(&region.blocks[from].edges)?.lead {
            Lead::Block(next) => Some(next),
            _ => None,
        };
        let mut blocks: Vec<u64> = successors(Some(0), onward).map(|at| region.blocks[at].range.start).collect();
        blocks.retain(|_| rng.u8(..16) > 0);
        PathCount { value: 0, blocks, count: rng.choice([0, 1, 500, 1000, u64::MAX]).unwrap() }
    };
    let paths = (0..4).map(&mut walk).collect();
    LoopCounts { header: region.header(), paths, traced: rng.usize(..6), ..LoopCounts::default() }
}

#[test]
fn optimized_code_matches_the_original_whatever_the_counts() {
    let mut unused = vec![
        Pass::PathTraces,
        Pass::Tables,
        Pass::Promote,
        Pass::Inline,
        Pass::Tails,
        Pass::Prefetch,
        Pass::LightGuards,
        Pass::Leaves,
        Pass::BlockOrder,
        Pass::Align,
        Pass::JumpBoundaries,
    ];
    let mut left_leaves = 0;
    for seed in seeds() {
        let (program, mut rng) = (generate(seed), Rng::with_seed(seed));
        let (mut bench, mut other_input) = (Bench::new(&program, &mut rng), Bench::new(&program, &mut rng));
        let (hot_count, stalls) = (rng.u64(1..6), bench.stalls_everywhere());
        let options = Options { hot_count, stalls, is_for_skylake: seed % 2 == 1, ..Options::default() };
        let optimize =
            |options: &Options| program.optimize(bench.functions(), |function| bench.counts(function), options);
        let trained = optimize(&options);
        unused
            .retain(|&pass| optimize(&Options { disabled: vec![pass], ..options.clone() }).0.bytes == trained.0.bytes);
        let misled =
            program.optimize(bench.functions(), |function| wrong_counts(function, &program, &mut rng), &options);

        for (what, (fragment, emitted)) in [("true counts", trained), ("wrong counts", misled)] {
            assert_passes(&program, what, &emitted);
            let map = fragment.map();
            let entry = map.way_in(program.entry()).unwrap_or(program.entry());
            bench.reset();
            bench.load(&emitted);
            bench.turn_dials(&emitted, rng.u64(..3) * 7);
            move_threads(&mut bench, &mut rng, what, &map, entry);
            left_leaves += leave_leaves(&mut bench, what, &fragment, entry);
            for bench in [&mut bench, &mut other_input] {
                bench.reset();
                bench.load(&emitted);
                bench.patch(&emitted);
                bench.run(&format!("{what}, patched"), program.entry(), Mode::Free);
            }
        }
    }
    assert!(unused.is_empty() || seeds().count() < 20, "no program was changed by {unused:?}");
    assert!(left_leaves > 0 || seeds().count() < 20, "no instruction ran in a leaf");
}

/// gcc's code for a `switch` on a byte, at a fixed address. The copy of the table has an entry for every byte.
#[test]
fn data_after_a_table_may_spell_an_address_in_the_copy() {
    let (table, [case, default]) = (LOW + CONSTANTS + 8, [LOW + 14, LOW + 15]);
    // cmp al, 16; ja default; movzx eax, al; jmp [table + rax * 8]; case: ret; default: ret
    let code = [b"\x3c\x10\x77\x0b\x0f\xb6\xc0\xff\x24\xc5", &(table as u32).to_le_bytes()[..], b"\xc3\xc3"].concat();
    let frames = vec![Frame::leaf(LOW..default + 1)];
    let mut program = Generated { seed: 0, base: LOW, code, constants: Vec::new(), frames, stub: 0, trigger: 0 };
    let words = [0].into_iter().chain([case; 17]).chain(program.room(3).take(239));
    program.constants = words.flat_map(u64::to_le_bytes).collect();
    let counts = |function: &Function| FunctionCounts {
        blocks: function.blocks.iter().map(|it| BlockCount { range: it.start..it.end, runs: 9, taken: 0 }).collect(),
        targets: [(LOW + 7, vec![(case, 9)])].into_iter().collect(),
        loops: Vec::new(),
    };
    let (fragment, emitted) = program.optimize(program.decode(&[]), counts, &Options::default());
    assert!(fragment.bytes.len() > 256 * 8, "the table was not copied");
    assert_passes(&program, "a table", &emitted);
}
