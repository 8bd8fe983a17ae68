//! BOLT's pre-aggregated profile, for `perf2bolt --pa`.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Result, ensure};
use iced_x86::FlowControl;
use reopt_profile::{Kind, ModuleId, Profile};

use crate::symbols::{Binary, Symbols};
use crate::{add, counts};

/// Taken branches and fall-throughs, or for a sampled profile, samples.
pub fn export(symbols: &Symbols, id: ModuleId) -> Result<String> {
    let (profile, binary) = (symbols.profile, symbols.binary(id)?);
    let offset = |address: u64| address.wrapping_sub(binary.base());
    let mut text = String::new();
    if profile.kind != Kind::Instrumented {
        for (at, count) in counts::samples(profile).into_iter().filter(|(at, _)| at.module == id) {
            writeln!(text, "S {:x} {count}", offset(at.address))?;
        }
        ensure!(!text.is_empty(), "the profile has no samples in {}", symbols.module_name(id));
        return Ok(format!("E cpu-clock\n{text}"));
    }
    let mut arrivals: BTreeMap<u64, u64> = BTreeMap::new();
    for (from, to, count) in taken(profile, id, binary).into_iter().filter(|(_, _, count)| *count > 0) {
        writeln!(text, "B {:x} {:x} {count} 0", offset(from), offset(to))?;
        add(arrivals.entry(to).or_default(), count);
    }
    let module = &profile[id];
    let unexplained = |address: u64, count: u64| count.saturating_sub(arrivals.get(&address).copied().unwrap_or(0));
    for (start, block) in module.blocks().iter().filter(|(_, block)| block.count > 0) {
        if module.functions().contains_key(start) && unexplained(*start, block.count) > 0 {
            // Callers in other modules, and callers that were not counted.
            writeln!(text, "B X:0 {:x} {} 0", offset(*start), unexplained(*start, block.count))?;
        }
        let Some(last) = binary.instructions(*start..block.end).last() else { continue };
        let next = module.blocks().get(&block.end).filter(|_| !module.functions().contains_key(&block.end));
        let count = match (last.flow_control(), next) {
            (FlowControl::ConditionalBranch, _) => {
                module.branches().get(&last.ip()).map_or(0, |branch| branch.not_taken)
            }
            (FlowControl::Next, Some(_)) => block.count,
            // A call need not return.
            (FlowControl::Call | FlowControl::IndirectCall, Some(next)) => {
                unexplained(block.end, next.count).min(block.count)
            }
            _ => 0,
        };
        if count > 0 {
            writeln!(text, "F {:x} {:x} {count}", offset(last.ip()), offset(block.end))?;
        }
    }
    ensure!(!text.is_empty(), "the profile has no counts in {}", symbols.module_name(id));
    Ok(text)
}

/// The transfers within the module: from, to and count.
fn taken(profile: &Profile, id: ModuleId, binary: &Binary) -> Vec<(u64, u64, u64)> {
    let branches = profile[id].branches().iter().map(|(from, branch)| (*from, branch.target, branch.taken));
    let mut edges: Vec<_> = branches.collect();
    for (&from, site) in profile[id].sites() {
        let direct = binary.instructions(from..site.end).next().map_or(0, |first| first.near_branch_target());
        if direct != 0 {
            // BOLT wants the PLT stub, where the profile may know the function behind it.
            edges.push((from, direct, profile.execution_count(id.at(from)).unwrap_or(0)));
        } else if let Some(targets) = &site.targets {
            let inside = targets.counts.iter().filter(|(to, _)| to.module == id);
            edges.extend(inside.map(|(to, count)| (from, to.address, *count)));
        }
    }
    edges
}
