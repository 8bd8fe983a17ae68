//! Moving emitted code must give what emitting it at the new addresses would.

use fastrand::Rng;
use reopt_rewrite::optimize::Options;
use reopt_rewrite::{EmitError, Fragment, Function};

use crate::bench::Bench;
use crate::generate::{HIGH, LOW, generate, generate_at};
use crate::program::{CONSTANTS, Emitted, FAR, Generated, LEN, candidate, regions};
use crate::runner::Mode;
use crate::seeds;

/// The program moves to `base`, with our data, and the far library to `far`.
fn map(program: &Generated, base: u64, far: u64) -> impl Fn(u64) -> Option<u64> + use<> {
    let old = program.base;
    move |at| if at == FAR { Some(far) } else { at.checked_sub(old).filter(|&into| into < LEN).map(|into| base + into) }
}

pub fn assert_same(moved: &Fragment, emitted: &Fragment, context: &str) {
    assert_eq!((moved.base, moved.code_len), (emitted.base, emitted.code_len), "{context}");
    let differs = (0..emitted.bytes.len()).find(|&offset| moved.bytes[offset] != emitted.bytes[offset]);
    if let Some(offset) = differs {
        let near = |it: &Fragment| it.bytes[offset.saturating_sub(8)..].iter().take(16).copied().collect::<Vec<_>>();
        panic!(
            "{context}: around byte {offset} of {}, {:02x?} should be {:02x?}",
            moved.code_len,
            near(moved),
            near(emitted)
        );
    }
    assert!(moved.spans == emitted.spans, "{context}: spans");
    assert!(moved.relocations == emitted.relocations, "{context}: relocations");
    assert!(format!("{:?}", moved.frames) == format!("{:?}", emitted.frames), "{context}: frames");
}

/// Its optimized copy, its instrumented copies, its gate copies and its path copies, from one run's counts.
fn copies(program: &Generated, bench: &Bench) -> Vec<(Fragment, Emitted)> {
    let (functions, counts) = (bench.functions(), |function: &_| bench.counts(function));
    let mut copy = program.instrument(functions.split_at(functions.len() / 2).into(), false);
    let gates = program.gate_copies(&functions, &mut copy, false);
    let paths = program.paths(&functions, &regions(&functions, counts), &mut copy, false).0;
    let optimized = program.optimize(bench.functions(), counts, &Options::default());
    let others = [gates, paths].map(|emitted| (emitted.fragment.clone().unwrap(), emitted));
    [optimized].into_iter().chain(copy.parts).chain(others).collect()
}

#[test]
fn relocating_equals_emitting_for_the_moved_program() {
    let (mut low, mut high) = (0, 0);
    for seed in seeds() {
        let (old, mut rng) = (generate_at(seed, [LOW, HIGH][seed as usize % 2]), Rng::with_seed(seed));
        // High addresses change in both halves.
        let far = FAR + (rng.u64(1..1 << 24) << 12);
        let pages = if old.base == LOW { rng.u64(1..1 << 17) } else { rng.u64(1..1 << 24) };
        let new = generate_at(seed, old.base + (pages << 12));
        // What a program does depends on its addresses, so both get the counts of one run.
        let old_bench = Bench::new(&old, &mut Rng::with_seed(seed));
        let mut bench = Bench::new(&new, &mut rng);
        let (shift, moved) = (map(&old, new.base, FAR), |at: u64| map(&old, new.base, FAR)(at).unwrap_or(at));
        let edges = old_bench.edges.iter();
        bench.edges =
            edges.map(|(&from, next)| (moved(from), next.iter().map(|(&to, &n)| (moved(to), n)).collect())).collect();
        bench.steps = old_bench.steps.iter().map(|&at| moved(at)).collect();

        let targets = |bench: &Bench| -> Vec<Vec<u64>> {
            let offsets = |function: Function| function.jump_targets.iter().map(|to| to - bench.program.base).collect();
            bench.functions().into_iter().map(offsets).collect()
        };
        // The decoder also guesses targets from halves of pointers, and so may find other blocks at another address.
        if targets(&old_bench) != targets(&bench) {
            continue;
        }
        *(if old.base == LOW { &mut low } else { &mut high }) += 1;
        let (before, after) = (copies(&old, &old_bench), copies(&new, &bench));
        for (number, ((fragment, _), (expected, emitted))) in before.iter().zip(&after).enumerate() {
            let relocated = fragment.relocate(expected.base, &shift).unwrap();
            assert_same(&relocated, expected, &format!("seed {seed}, copy {number}"));
            assert_eq!(new.check(&emitted.with_code_of(&relocated)), [], "seed {seed}, copy {number}");
        }

        // Another module moves by another distance: only a program that is bound to it there accepts the result.
        let relocated = before[0].0.relocate(after[0].0.base, map(&old, new.base, far)).unwrap();
        let rebound = relocated.relocate(relocated.base, |at| Some(if at == far { FAR } else { at })).unwrap();
        assert_same(&rebound, &after[0].0, &format!("seed {seed}, moved twice"));
        let uses_far = before[0].0.relocations.iter().any(|relocation| relocation.to == FAR);
        assert_eq!(new.verify(&after[0].1.with_code_of(&relocated)).is_err(), uses_far, "seed {seed}");
    }
    assert!(low.min(high) * 3 >= seeds().count() || seeds().count() < 20, "{low} low and {high} high programs moved");
}

#[test]
fn optimized_code_runs_at_another_base() {
    for seed in seeds() {
        let (program, mut rng) = (generate(seed), Rng::with_seed(seed));
        let mut bench = Bench::new(&program, &mut rng);
        let (fragment, _) = program.optimize(bench.functions(), |f| bench.counts(f), &Options::default());
        let moved = fragment.relocate(program.room(0).start + 64 * rng.u64(..1000), Some).unwrap();
        let emitted = Emitted { candidate: candidate(&moved).unwrap(), ..Emitted::default() };
        assert_eq!(program.check(&emitted), [], "seed {seed}");
        bench.load(&emitted);
        bench.run("relocated", moved.map().way_in(program.entry()).unwrap(), Mode::Free);
    }
}

#[test]
fn a_move_that_cannot_work_is_refused() {
    let mut too_wide = 0;
    for seed in 0..8 {
        let program = generate_at(seed, LOW);
        let bench = Bench::new(&program, &mut Rng::with_seed(seed));
        let (fragment, _) = program.optimize(bench.functions(), |f| bench.counts(f), &Options::default());
        let (base, slot) = (fragment.base, LOW + CONSTANTS);
        assert!(matches!(fragment.relocate(base + 8, Some), Err(EmitError::Misaligned)));
        assert!(matches!(fragment.relocate(base + (1 << 32), Some), Err(EmitError::OutOfReach(_))));
        assert!(matches!(fragment.relocate(u64::MAX - 63, Some), Err(EmitError::Full)));
        let only_code = |at| (at < slot).then_some(at);
        assert!(matches!(fragment.relocate(base, only_code), Err(EmitError::Unmapped(at)) if at >= slot));

        // An inlined call's `push` of four bytes cannot hold a high address.
        if fragment.relocations.iter().any(|it| it.from == 0 && fragment.bytes[it.offset as usize - 1] == 0x68) {
            let moved = fragment.relocate(base - LOW + HIGH, map(&program, HIGH, FAR));
            assert!(matches!(moved, Err(EmitError::OutOfReach(_))));
            too_wide += 1;
        }

        let mut damaged = fragment.clone();
        damaged.relocations[0].offset = fragment.bytes.len() as u32 - 1;
        assert!(matches!(damaged.relocate(base, Some), Err(EmitError::Malformed)));
    }
    assert!(too_wide > 0);
}
