//! What checked code says that it assumes, and linking it.

use std::sync::Arc;

use fastrand::Rng;
use reopt_check::{Constant, Verified};
use reopt_image::Frame;
use reopt_rewrite::optimize::Options;
use reopt_rewrite::{BlockCount, Fragment, FunctionCounts, Span, SpanKind};

use crate::bench::Bench;
use crate::generate::{HIGH, generate};
use crate::program::{CONSTANTS, CONTROL, COUNTERS, Emitted, FAR, FAR_CODE, Generated, LEN, SLOTS, candidate};
use crate::runner::Mode;
use crate::seeds;

fn holds(verified: &Verified, program: &Generated) -> bool {
    let parts = [(program.base, &program.code[..]), (program.base + CONSTANTS, &program.constants), (FAR, &FAR_CODE)];
    verified.assumptions().hold(&mut |at, len| {
        parts
            .iter()
            .find_map(|(start, bytes)| Some(bytes.get(at.checked_sub(*start)? as usize..)?.get(..len)?.to_vec()))
    })
}

#[test]
fn no_change_that_spoils_the_proof_leaves_its_assumptions_holding() {
    let mut spoilt = [0; 3];
    for seed in seeds().step_by(4) {
        let (mut program, mut rng) = (generate(seed), Rng::with_seed(seed));
        let bench = Bench::new(&program, &mut rng);
        let (_, emitted) = program.optimize(bench.functions(), |f| bench.counts(f), &Options::default());
        drop(bench);
        let verified = program.verify(&emitted).unwrap();
        assert!(holds(&verified, &program), "seed {seed}");
        assert!(!verified.assumptions().hold(&mut |_, _| None));

        // The stub and the trigger come first, and are not sources.
        let (others, code) = ((program.frames[0].range.start - program.base) as usize, program.code.len());
        for (kind, range) in [0..program.constants.len(), 0..others, others..code].into_iter().enumerate() {
            for offset in (0..12).map(|_| rng.usize(range.clone())) {
                let flip = |it: &mut Generated| (if kind == 0 { &mut it.constants } else { &mut it.code })[offset] ^= 4;
                flip(&mut program);
                if program.verify(&emitted).is_err() {
                    assert!(!holds(&verified, &program), "seed {seed}, byte {offset} of part {kind}");
                    spoilt[kind] += 1;
                }
                flip(&mut program);
            }
        }
    }
    assert!(!spoilt.contains(&0) || seeds().count() < 20, "{spoilt:?}");
}

#[test]
fn assumptions_list_our_own_data_and_code() {
    let (mut links, mut exits, mut triggers) = (0, 0, 0);
    for program in (0..8).map(generate) {
        let (functions, base) = (program.decode(&[]), program.base);
        let copy = program.instrument(functions.split_at(functions.len() / 2).into(), false);
        let parts: Vec<Verified> = copy.parts.iter().map(|(_, emitted)| program.verify(emitted).unwrap()).collect();
        assert_eq!(parts[1].assumptions().scratch(), base + CONTROL..base + COUNTERS + 8 * copy.counters);
        for assumed in parts.iter().map(Verified::assumptions) {
            assert!(assumed.links.iter().all(|&(to, slot)| copy.slots[(slot - base - SLOTS) as usize / 8] == to));
            assert!(assumed.exits.iter().all(|(original, at)| copy.starts[original] == *at));
            assert!(assumed.triggers.iter().all(|&at| at == program.trigger));
            links += assumed.links.len();
            exits += assumed.exits.len();
            triggers += assumed.triggers.len();
        }
    }
    assert!(links > 0 && exits > 0 && triggers > 0, "{links} links, {exits} exits, {triggers} triggers");
}

/// A program of one function.
fn tiny(base: u64, code: &[u8]) -> Generated {
    let (frames, constants) = (vec![Frame::leaf(base..base + code.len() as u64)], FAR.to_le_bytes().to_vec());
    Generated { seed: 0, base, code: code.to_vec(), constants, frames, stub: 0, trigger: 0 }
}

/// Checks `code`, with the constant `FAR` at offset 16. Each of `entries` is an offset in it and one in the original.
fn by_hand(program: &Generated, code: &[u8], entries: &[(u32, u64)]) -> Verified {
    let span = |&(offset, into): &(u32, u64)| Span {
        is_carried: false,
        offset,
        frame: 0,
        original: program.base + into,
        kind: SpanKind::Stands,
        is_entry: true,
    };
    let fragment = Fragment {
        base: program.room(0).start,
        bytes: [code, &[0xcc; 16][code.len()..], &FAR.to_le_bytes()].concat(),
        code_len: code.len() as u32,
        spans: entries.iter().map(span).collect(),
        landing_spans: 0,
        frames: vec![Arc::new(program.frames[0].clone())],
        relocations: Vec::new(),
    };
    program.verify(&Emitted { candidate: candidate(&fragment).unwrap(), ..Emitted::default() }).unwrap()
}

fn far_library() -> Verified {
    let library = tiny(FAR, &FAR_CODE);
    let counts = |_: &_| FunctionCounts {
        blocks: vec![BlockCount { range: FAR..FAR + 4, runs: 9, taken: 0 }],
        ..Default::default()
    };
    library.verify(&library.optimize(library.decode(&[]), counts, &Options::default()).1).unwrap()
}

#[test]
fn linked_code_goes_to_the_far_copy_and_matches_the_original() {
    let mut arrivals = 0;
    for seed in seeds() {
        let program = generate(seed);
        let mut bench = Bench::new(&program, &mut Rng::with_seed(seed));
        let (fragment, emitted) = program.optimize(bench.functions(), |f| bench.counts(f), &Options::default());
        let mut parts = [program.verify(&emitted).unwrap(), far_library()];
        Verified::link(&mut parts);
        bench.runner.map(FAR, LEN);
        bench.runner.write(FAR, &FAR_CODE);
        parts.iter().for_each(|part| bench.runner.write(part.base(), part.bytes()));
        let steps = bench.run("linked", fragment.map().way_in(program.entry()).unwrap(), Mode::Stepped);
        if steps.contains(&parts[1].base()) {
            assert_eq!(parts[0].assumptions().exits, [(FAR, parts[1].base())], "seed {seed}");
            arrivals += 1;
        }
    }
    assert!(arrivals > 0 || seeds().count() < 20);
}

/// `jmp [constant]`, at offset 0.
const JUMP: &[u8] = b"\xff\x25\x0a\0\0\0";

#[test]
fn a_far_pointer_that_is_also_read_as_a_value_is_not_linked() {
    // `jmp [slot]`, and apart from that `mov rax, FAR; jmp rax`
    let to_slot = (CONSTANTS as u32 - 6).to_le_bytes();
    let program = tiny(HIGH, &[b"\xff\x25", &to_slot[..], b"\x48\xb8", &FAR.to_le_bytes(), b"\xff\xe0"].concat());
    let pointer_after_linking = |part: Verified| {
        assert!(part.assumptions().constants().eq([Constant { at: HIGH + CONSTANTS, len: 8, value: FAR }]));
        let mut parts = [part, far_library()];
        Verified::link(&mut parts);
        u64::from_le_bytes(*parts[0].bytes().last_chunk().unwrap())
    };
    assert_eq!(pointer_after_linking(by_hand(&program, JUMP, &[(0, 0)])), far_library().base());
    let also_loads = [JUMP, b"\x48\x8b\x05\x03\0\0\0\xff\xe0"].concat();
    assert_eq!(pointer_after_linking(by_hand(&program, &also_loads, &[(0, 0), (6, 6)])), FAR);
}

#[test]
fn linking_makes_no_cycle_on_which_the_original_stands_still() {
    // Its way in for `FAR` only leaves for `FAR`.
    let idle = by_hand(&tiny(FAR, &FAR_CODE), JUMP, &[(0, 0)]);
    let mut parts = [idle.clone(), idle.clone()];
    Verified::link(&mut parts);
    assert!(parts.iter().all(|part| part.bytes() == idle.bytes() && part.assumptions().exits.is_empty()));
}
