//! How much of the sampled code can be copied. `attach`, `--dry-run` and `doctor` all go by this.

use std::collections::BTreeMap;

use reopt_process::Sample;
use reopt_rewrite::Refusal;

use crate::patching::target::Target;

/// With less of its samples in code that can be copied, no layout pays for the counting.
const LEAST_SHARE: f64 = 0.05;
/// Fewer samples say too little.
const FEWEST_SAMPLES: usize = 50;

/// The sampled addresses by the start of their function, hottest first. An address in none stands alone.
fn by_function(target: &Target, samples: &[Sample]) -> Vec<(u64, Vec<u64>)> {
    let mut functions = BTreeMap::<u64, Vec<u64>>::new();
    for at in samples.iter().map(|sample| sample.ip).filter(|&at| !target.cache.contains(at)) {
        functions.entry(target.modules.function_at(at).map_or(at, |function| function.start)).or_default().push(at);
    }
    let mut functions: Vec<_> = functions.into_iter().collect();
    functions.sort_by_key(|(_, addresses)| std::cmp::Reverse(addresses.len()));
    functions
}

fn verdict(target: &mut Target, start: u64, addresses: &[u64]) -> Result<(), Refusal> {
    let function = target.code().copyable(start, addresses)?;
    let calls = || function.original_calls.iter();
    // A sample just before or after a call shows that the call runs.
    let is_beside_call = |&at: &u64| {
        let block = function.locate(at).map(|(index, _)| &function.blocks[index]);
        calls().any(|call| call.contains(&at) || call.end == at || block.is_some_and(|block| block.end == call.start))
    };
    if target.call_free.is_some() && addresses.iter().any(is_beside_call) { Err(Refusal::MakesCalls) } else { Ok(()) }
}

/// The sampled functions that can be copied, each with its samples' addresses. The others are noted as skipped.
pub(crate) fn copyable(target: &mut Target, samples: &[Sample]) -> Vec<(u64, Vec<u64>)> {
    let mut functions = by_function(target, samples);
    functions.retain(|(start, addresses)| {
        verdict(target, *start, addresses).map_err(|refusal| target.skip(*start, refusal, addresses.len())).is_ok()
    });
    functions
}

/// Why counting is not worth its cost, if it is not.
pub(crate) fn obstacle(target: &mut Target, samples: &[Sample]) -> Option<String> {
    let functions = by_function(target, samples);
    let total = functions.iter().map(|(_, addresses)| addresses.len()).sum::<usize>();
    let (mut good, mut refused) = (0, BTreeMap::<Refusal, usize>::new());
    for (start, addresses) in functions.into_iter().filter(|_| total >= FEWEST_SAMPLES) {
        match verdict(target, start, &addresses) {
            // What the user has left out says nothing about the rest.
            Ok(()) | Err(Refusal::Excluded) => good += addresses.len(),
            Err(refusal) => *refused.entry(refusal).or_default() += addresses.len(),
        }
        if good as f64 >= total as f64 * LEAST_SHARE {
            return None;
        }
    }
    let (refusal, count) = refused.into_iter().max_by_key(|&(_, count)| count)?;
    let why = target.call_free.as_ref().filter(|_| refusal == Refusal::MakesCalls);
    let (share, why) = (count * 100 / total, why.map_or_else(String::new, |why| format!(", because {why}")));
    Some(format!("its hot code cannot be copied ({share}% of samples: {refusal}{why})"))
}
