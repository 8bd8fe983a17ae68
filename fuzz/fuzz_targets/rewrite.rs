//! Any bytes as a function: whatever the decoder accepts, the checker must accept every copy of.
#![no_main]

#[allow(dead_code)]
#[path = "../../userspace/check/tests/generated/program.rs"]
mod program;

use program::{CONTROL, Generated, LEN};
use reopt_image::Frame;
use reopt_rewrite::optimize::Options;
use reopt_rewrite::{BlockCount, Function, FunctionCounts};

const BASE: u64 = 0x1234_5000_0000;

/// A real function refers only to its own module, which is within reach of the cache and apart from it.
fn stays_in_module(function: &Function) -> bool {
    let mut instructions = function.blocks.iter().flat_map(|block| function.insns(block));
    let mut targets = function.blocks.iter().filter_map(|block| block.destination());
    targets.all(|to| !(BASE + CONTROL..BASE + LEN).contains(&to.address))
        && instructions.all(|insn| {
            let instruction = function.instruction(insn);
            let reach = BASE - (1 << 30)..BASE + CONTROL - 64;
            !instruction.is_ip_rel_memory_operand() || reach.contains(&instruction.ip_rel_memory_address())
        })
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&[choices, split], code)) = bytes.split_first_chunk() else { return };
    let (middle, end) = (BASE + code.len().min(split.into()) as u64, BASE + code.len() as u64);
    let frames = [BASE..middle, middle..end].into_iter().filter(|range| !range.is_empty()).map(Frame::leaf).collect();
    let (code, constants) = (code.to_vec(), program::FAR.to_le_bytes().to_vec());
    let program = Generated { seed: choices.into(), base: BASE, code, constants, frames, stub: 0, trigger: 0 };
    let functions = program.decode(&[]);
    if functions.is_empty() || !functions.iter().all(stays_in_module) {
        return;
    }
    let atomic = choices & 4 != 0;
    let mut copy = program.instrument(functions.split_at(1).into(), atomic);
    let gates = program.gate_copies(&functions, &mut copy, atomic);
    let counts = |function: &Function| {
        let mut counts = FunctionCounts::default();
        for block in &function.blocks {
            let runs = (block.start ^ u64::from(choices >> 3)) % 7 * 100;
            counts.blocks.push(BlockCount { range: block.start..block.end, runs, taken: block.end % 3 * runs / 2 });
            counts.targets.insert(function.last(block).at, vec![(BASE, runs)]);
        }
        counts
    };
    let (_, optimized) = program.optimize(functions, counts, &Options::default());
    for emitted in [&copy.parts[0].1, &copy.parts[1].1, &gates, &optimized] {
        assert_eq!(program.check(emitted), []);
    }
});
