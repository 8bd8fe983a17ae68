//! A count for every instruction of a function, from either kind of profile.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use iced_x86::{FlowControl, Instruction};
use reopt_profile::{Kind, Location, ModuleId, Profile};

use crate::symbols::Binary;
use crate::{add, sum};

/// The functions of a module: those that the profile knows, and the other symbols that have code.
pub fn functions(profile: &Profile, id: ModuleId, binary: &Binary) -> Vec<Range<u64>> {
    let module = &profile[id];
    let recorded = module.functions().iter().map(|(start, function)| *start..function.end);
    let symbols = binary.symbols().iter().filter(|(start, s)| s.is_code && module.function_at(**start).is_none());
    let mut ranges: Vec<_> = recorded.chain(symbols.map(|(start, symbol)| *start..symbol.end)).collect();
    ranges.sort_by_key(|range| range.start);
    // Overlapping ranges would count code twice.
    for next in 1..ranges.len() {
        ranges[next - 1].end = ranges[next - 1].end.min(ranges[next].start);
    }
    ranges
}

/// The instructions of a function with their execution counts, or in a sampled profile their samples.
///
/// Code between blocks is decoded on its own, so that data there cannot hide a block's instructions.
pub fn instructions(
    profile: &Profile,
    id: ModuleId,
    binary: &Binary,
    range: Range<u64>,
) -> Vec<(Instruction, Option<u64>)> {
    let blocks =
        profile[id].blocks().range(range.clone()).flat_map(|(start, block)| [*start, block.end.min(range.end)]);
    let edges: Vec<_> = [range.start].into_iter().chain(blocks).chain([range.end]).collect();
    let decoded = edges.windows(2).flat_map(|piece| binary.instructions(piece[0]..piece[1]));
    let count = |at: Location| match profile.kind {
        Kind::Instrumented => profile.execution_count(at),
        _ => profile.sample_count(at),
    };
    decoded.map(|instruction| (instruction, count(id.at(instruction.ip())))).collect()
}

/// Gives each instruction the most samples that any in its block has, since all of them ran equally often.
pub fn spread_over_blocks(instructions: &mut [(Instruction, Option<u64>)]) {
    let targets: BTreeSet<u64> = instructions.iter().map(|(branch, _)| branch.near_branch_target()).collect();
    let continues = |(a, _): &(Instruction, _), (b, _): &(Instruction, _)| {
        matches!(a.flow_control(), FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall)
            && !targets.contains(&b.ip())
    };
    for block in instructions.chunk_by_mut(continues) {
        let most = block.iter().filter_map(|(_, count)| *count).max();
        block.iter_mut().for_each(|(_, count)| *count = most);
    }
}

/// Samples by the instruction that was running.
pub fn samples(profile: &Profile) -> BTreeMap<Location, u64> {
    let mut samples = BTreeMap::new();
    for (frames, count) in profile.stacks() {
        add(samples.entry(frames[0]).or_default(), count);
    }
    samples
}

/// How many block executions, or in a sampled profile samples, fall in `range`.
pub fn weight(profile: &Profile, samples: &BTreeMap<Location, u64>, id: ModuleId, range: Range<u64>) -> u64 {
    match profile.kind {
        Kind::Instrumented => sum(profile[id].blocks().range(range).map(|(_, block)| block.count)),
        _ => sum(samples.range(id.at(range.start)..id.at(range.end)).map(|(_, count)| *count)),
    }
}
