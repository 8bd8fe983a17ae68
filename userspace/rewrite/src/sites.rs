//! Choosing the instructions that patches replace.
//!
//! A patch replaces exactly one instruction of five bytes or more, so no return address or signal frame can point
//! inside it. The decoder rules out those that a known branch enters and those with a `lock` prefix, which branches
//! skip.

use crate::function::{Function, Insn};

pub const PATCH_LEN: usize = 5;
/// A patch further than this from its entry would not be worth having,
const MAX_BLOCKS: usize = 12;
/// unless it is the only way in.
const MAX_BLOCKS_TO_ONLY_SITE: usize = 64;

/// The bytes of a jump from `from` to `to`, if it reaches.
pub fn jump(from: u64, to: u64) -> Option<[u8; PATCH_LEN]> {
    let [a, b, c, d] = i32::try_from(to.wrapping_sub(from).wrapping_sub(PATCH_LEN as u64) as i64).ok()?.to_le_bytes();
    Some([0xe9, a, b, c, d])
}

/// Where these bytes, at `from`, jump.
pub fn jump_target(from: u64, bytes: [u8; PATCH_LEN]) -> Option<u64> {
    let [0xe9, distance @ ..] = bytes else { return None };
    Some(from.wrapping_add(PATCH_LEN as u64).wrapping_add_signed(i32::from_le_bytes(distance).into()))
}

#[derive(Clone, Debug)]
pub struct Site {
    pub insn: Insn,
    /// The blocks from the entry's to the site's, by index.
    pub path: Vec<usize>,
}

/// The first patchable instruction on each path from `entry`, through the blocks that `usable` accepts. Paths end at
/// calls, since what follows a call need not be code.
pub fn first_on_each_path(
    function: &Function,
    entry: u64,
    usable: impl Fn(usize) -> bool,
    acceptable: impl Fn(&Insn) -> bool,
) -> Vec<Site> {
    let search = |most_blocks| search(function, entry, most_blocks, &usable, &acceptable);
    Some(search(MAX_BLOCKS)).filter(|sites| !sites.is_empty()).unwrap_or_else(|| search(MAX_BLOCKS_TO_ONLY_SITE))
}

fn search(
    function: &Function,
    entry: u64,
    most_blocks: usize,
    usable: impl Fn(usize) -> bool,
    acceptable: impl Fn(&Insn) -> bool,
) -> Vec<Site> {
    let Some((first, skip)) = function.locate(entry) else { return Vec::new() };
    let (mut sites, mut seen) = (Vec::new(), vec![first]);
    let mut pending = std::collections::VecDeque::from([(vec![first], skip)]);
    while let Some((path, skip)) = pending.pop_front() {
        let index = path[path.len() - 1];
        let block = &function.blocks[index];
        if !usable(index) {
            continue;
        }
        if let Some(insn) = function.insns(block)[skip..].iter().find(|insn| insn.patchable && acceptable(insn)) {
            sites.push(Site { insn: *insn, path });
            continue;
        }
        let onward = (block.continues() && !block.is_call()).then_some(block.end);
        for next in onward.into_iter().chain(block.jump_target()).filter_map(|at| function.block_index(at)) {
            if seen.len() < most_blocks && !seen.contains(&next) {
                seen.push(next);
                pending.push_back(([path.as_slice(), &[next]].concat(), 0));
            }
        }
    }
    sites
}
