//! Choosing the instructions that patches change, and the bytes that they get.
//!
//! A patch changes one instruction into one other, so no return address or signal frame can point inside it. It keeps the
//! instruction's first byte, because the kernel writes the file's first byte back when anybody removes a uprobe. The
//! decoder rules out instructions that a known branch enters.

use crate::function::{Function, Insn};

pub const PATCH_LEN: usize = 5;
/// Hooking libraries save up to this many of a function's first bytes, and write them back later.
const HOOKED_BYTES: u64 = 16;
/// A patch further than this from its entry would not be worth having,
const MAX_BLOCKS: usize = 16;
/// unless it is the only way in.
const MAX_BLOCKS_TO_ONLY_SITE: usize = 64;
const MAX_BLOCKS_TO_SHORTCUT: usize = 3;

pub const JUMP: u8 = 0xe9;
pub const CALL: u8 = 0xe8;

/// How an instruction can be made to lead elsewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Door {
    /// It starts with a prefix that a jump ignores, and the jump fits behind that.
    Prefixed,
    /// The rest have a 32-bit displacement, and only that changes.
    Jump,
    /// Only threads that take it are led away.
    Branch,
    /// Threads arrive with the return address pushed.
    Call,
}

impl Door {
    /// For an instruction that starts with `bytes`.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [JUMP, _, _, _, _, ..] => Some(Self::Jump),
            [CALL, _, _, _, _, ..] => Some(Self::Call),
            [0x0f, 0x80..=0x8f, _, _, _, _, ..] => Some(Self::Branch),
            [0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64 | 0x65 | 0x67 | 0xf2, _, _, _, _, _, ..] => {
                Some(Self::Prefixed)
            }
            _ => None,
        }
    }

    /// How far into the instruction the five bytes of its patch start.
    pub fn offset(self) -> u64 {
        u64::from(matches!(self, Self::Prefixed | Self::Branch))
    }
}

/// The bytes of a jump from `from` to `to`, if it reaches.
pub fn jump(from: u64, to: u64) -> Option<[u8; PATCH_LEN]> {
    let [a, b, c, d] = i32::try_from(to.wrapping_sub(from).wrapping_sub(PATCH_LEN as u64) as i64).ok()?.to_le_bytes();
    Some([JUMP, a, b, c, d])
}

/// Where these bytes, at `from`, lead, if they are all of a jump or a call or the end of a long branch.
pub fn leads_to(from: u64, bytes: [u8; PATCH_LEN]) -> Option<u64> {
    let [JUMP | CALL | 0x80..=0x8f, distance @ ..] = bytes else { return None };
    Some(from.wrapping_add(PATCH_LEN as u64).wrapping_add_signed(i32::from_le_bytes(distance).into()))
}

/// The place and the bytes of the patch that makes the door at `site`, which starts with `original`, lead to `to`.
pub fn patch(site: u64, original: &[u8], to: u64) -> Option<(u64, [u8; PATCH_LEN])> {
    let door = Door::of(original)?;
    let (at, mut bytes) = (site + door.offset(), jump(site + door.offset(), to)?);
    if door != Door::Prefixed {
        bytes[0] = original[door.offset() as usize];
    }
    Some((at, bytes))
}

/// Like `patch`, for code in which `way_in` gives the copy of an original address.
pub fn entry(site: u64, original: &[u8], way_in: impl Fn(u64) -> Option<u64>) -> Option<(u64, [u8; PATCH_LEN])> {
    let door = Door::of(original)?;
    let last = *original[door.offset() as usize..].first_chunk()?;
    let beyond = leads_to(site + door.offset(), last).filter(|_| door != Door::Prefixed);
    let before = (door != Door::Call).then_some(site);
    beyond.into_iter().chain(before).find_map(|at| patch(site, original, way_in(at)?))
}

/// The instruction's door, unless it is one of those that hooks replace.
pub(crate) fn door(function: &Function, insn: &Insn) -> Option<Door> {
    insn.door.filter(|_| insn.at >= function.start() + HOOKED_BYTES)
}

#[derive(Clone, Debug)]
pub struct Site {
    pub insn: Insn,
    /// The blocks from the entry's to the site's, by index.
    pub path: Vec<usize>,
}

/// What is being looked for.
pub struct Search<'a> {
    /// The blocks that paths may go through, by index.
    pub usable: &'a dyn Fn(usize) -> bool,
    pub acceptable: &'a dyn Fn(&Insn) -> bool,
    /// Whether all usable blocks have run. Otherwise paths end at calls, since what follows a call need not be code.
    pub passes_calls: bool,
}

impl Search<'_> {
    /// The doors on each path from `entry`, up to the first that leads every thread away for good.
    pub fn on_each_path(&self, function: &Function, entry: u64) -> Vec<Site> {
        let (near, is_closed) = self.within(function, entry, MAX_BLOCKS);
        if is_closed { near } else { self.within(function, entry, MAX_BLOCKS_TO_ONLY_SITE).0 }
    }

    /// The same for a way in that is only a shortcut.
    pub fn nearby(&self, function: &Function, entry: u64) -> Vec<Site> {
        self.within(function, entry, MAX_BLOCKS_TO_SHORTCUT).0
    }

    /// Also returns whether some path ends at a door.
    fn within(&self, function: &Function, entry: u64, most_blocks: usize) -> (Vec<Site>, bool) {
        let Some((first, skip)) = function.locate(entry) else { return (Vec::new(), true) };
        let (mut sites, mut seen, mut is_closed) = (Vec::new(), vec![first], false);
        let mut pending = std::collections::VecDeque::from([(vec![first], skip)]);
        while let Some((path, skip)) = pending.pop_front() {
            let index = path[path.len() - 1];
            let block = &function.blocks[index];
            if !(self.usable)(index) {
                continue;
            }
            let mut insns = function.insns(block)[skip..].iter();
            let site = insns.find(|insn| door(function, insn).is_some() && (self.acceptable)(insn));
            sites.extend(site.map(|insn| Site { insn: *insn, path: path.clone() }));
            let falls = (block.continues() && (self.passes_calls || !block.is_call())).then_some(block.end);
            let onward = match site.and_then(|insn| insn.door) {
                None => [falls, block.jump_target()],
                Some(Door::Branch | Door::Call) => [falls, None],
                Some(Door::Prefixed | Door::Jump) => [None, None],
            };
            is_closed |= site.is_some() && (onward[0].is_none() || !block.is_call());
            for next in onward.into_iter().flatten().filter_map(|at| function.block_index(at)) {
                if seen.len() < most_blocks && !seen.contains(&next) {
                    seen.push(next);
                    pending.push_back(([path.as_slice(), &[next]].concat(), 0));
                }
            }
        }
        (sites, is_closed)
    }
}

/// The doors for gates, on the paths from `entry`.
pub fn for_gates(function: &Function, entry: u64, acceptable: impl Fn(&Insn) -> bool) -> Vec<Site> {
    Search { usable: &|_| true, acceptable: &acceptable, passes_calls: false }.on_each_path(function, entry)
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, DecoderOptions};

    use super::*;

    #[test]
    fn every_patch_keeps_the_first_byte_and_is_one_instruction_that_leads_where_it_should() {
        const SITE: u64 = 0x40_0000;
        let mut patched = 0;
        for [first, second] in (0..=u16::MAX).map(u16::to_le_bytes) {
            let mut bytes = [first, second, 1, 2, 3, 4];
            let Some((at, patch)) = patch(SITE, &bytes, 0x1234_5678) else { continue };
            bytes[(at - SITE) as usize..][..PATCH_LEN].copy_from_slice(&patch);
            for options in [DecoderOptions::NONE, DecoderOptions::AMD] {
                let instruction = Decoder::with_ip(64, &bytes, SITE, options).decode();
                let end = at + PATCH_LEN as u64;
                assert_eq!((bytes[0], instruction.next_ip(), instruction.near_branch64()), (first, end, 0x1234_5678));
            }
            assert_eq!(leads_to(at, patch), Some(0x1234_5678));
            patched += 1;
        }
        assert_eq!(patched, 26 * 256 + 16);
    }
}
