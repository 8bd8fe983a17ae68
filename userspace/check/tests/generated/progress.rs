//! The stubs that count progress, in the original and in the optimized copy.

use fastrand::Rng;
use reopt_check::{Candidate, Flaw};
use reopt_rewrite::instrument::{ProgressCounter, emit_progress, is_copy_of, progress_sites};
use reopt_rewrite::optimize::Options;
use reopt_rewrite::{Fragment, Function, Insn};

use crate::bench::Bench;
use crate::generate::generate;
use crate::program::{Emitted, Generated, RECORDS, candidate};
use crate::runner::Mode;
use crate::seeds;

/// Counts the first possible instruction of each block. Also returns those, in the order of their counters.
fn stubs(program: &Generated, functions: &[Function], copy: &Fragment) -> (Emitted, Vec<Insn>) {
    let (map, mut chosen) = (copy.map(), Vec::<(&Function, Insn, Vec<u64>)>::new());
    for function in functions {
        for block in &function.blocks {
            let Some(&site) = progress_sites(function, &(block.start..block.end)).first() else { continue };
            let is_true = |&at: &u64| {
                let bytes = copy.bytes[(at - copy.base) as usize..].get(..site.len.into());
                bytes.is_some_and(|bytes| is_copy_of(function, &site, at, bytes))
            };
            let is_new = chosen.iter().all(|(_, old, _)| old.at != site.at);
            if let Some(copies) = map.copies_of(site.at).filter(|copies| is_new && copies.iter().all(is_true)) {
                chosen.push((function, site, [site.at].into_iter().chain(copies).collect()));
            }
        }
    }
    let counters = chosen.iter().zip((program.base + RECORDS..).step_by(8));
    let counters =
        counters.map(|((function, site, places), counter)| ProgressCounter { function, site: *site, counter, places });
    let made = emit_progress(program.room(0), &counters.collect::<Vec<_>>()).unwrap();
    let emitted = Emitted {
        candidate: Candidate { entries: made.entries, detours: made.detours, ..candidate(&made.fragment).unwrap() },
        links: made.exits.into_iter().map(|(original, at)| (at, original)).collect(),
        patches: made.patches,
        ..Emitted::default()
    };
    (emitted, chosen.into_iter().map(|(_, site, _)| site).collect())
}

#[test]
fn progress_stubs_pass_and_count_the_same_in_any_code() {
    let mut counted = 0;
    for seed in seeds() {
        let program = generate(seed);
        let mut bench = Bench::new(&program, &mut Rng::with_seed(seed));
        let (copy, optimized) = program.optimize(bench.functions(), |f| bench.counts(f), &Options::default());
        let (stubs, sites) = stubs(&program, &bench.functions(), &copy);
        assert_eq!(program.check(&stubs), [], "seed {seed}");

        let expected: Vec<u64> = sites.iter().map(|site| bench.runs(site.at)).collect();
        for entry in [program.entry(), copy.map().way_in(program.entry()).unwrap()] {
            bench.reset();
            bench.load(&optimized);
            bench.load(&stubs);
            bench.patch(&stubs);
            bench.run("progress stubs", entry, Mode::Free);
            assert_eq!(bench.runner.read(program.base + RECORDS, sites.len()), expected, "seed {seed}");
        }
        counted += expected.iter().sum::<u64>();
    }
    assert!(counted > 0);
}

#[test]
fn wrong_progress_stubs_are_caught() {
    let program = generate(0);
    let bench = Bench::new(&program, &mut Rng::with_seed(0));
    let (copy, _) = program.optimize(bench.functions(), |f| bench.counts(f), &Options::default());
    let (right, _) = stubs(&program, &bench.functions(), &copy);
    let Candidate { base, entries, detours, .. } = &right.candidate;
    // The first of two stubs for one instruction. It ends in that instruction and a jump of five bytes.
    let first = entries.windows(2).position(|pair| pair[0].0 == pair[1].0).unwrap();
    let (start, end) = ((entries[first].1 - base) as usize, (entries[first + 1].1 - base) as usize);
    let flaws = |change: &dyn Fn(&mut [u8])| {
        let mut wrong = right.clone();
        change(&mut wrong.candidate.bytes[start..end]);
        program.check(&wrong).iter().map(|fault| fault.flaw).collect::<Vec<_>>()
    };
    let go_back_to = |to: u64| {
        let distance = (to.wrapping_sub(entries[first + 1].1) as u32).to_le_bytes();
        flaws(&|stub| *stub.last_chunk_mut().unwrap() = distance)
    };
    assert_eq!(go_back_to(detours[first].1), []);
    assert!(matches!(go_back_to(detours[first].1 + 1)[..], [Flaw::Successor(_)]));
    assert!(matches!(go_back_to(detours[first + 1].1)[..], [Flaw::Successor(_)]), "it goes back to another copy");

    let replace = |old: &[u8], new: &[u8]| {
        let at = right.candidate.bytes[start..end].windows(old.len()).position(|bytes| bytes == old).unwrap();
        flaws(&|stub| stub[at..at + new.len()].copy_from_slice(new))
    };
    assert_eq!(replace(b"\x48\x89\x05", b"\x48\x89\x05\0\0\0\0"), [Flaw::Store], "it counts in its own code");
    assert_ne!(replace(b"\x48\x8d\x64\x24\x80", b"\x48\x8d\x64\x24\x88"), [], "it steps into the red zone");
    assert_ne!(flaws(&|stub| stub[stub.len() - 6] ^= 1), [], "it runs another instruction");
}
