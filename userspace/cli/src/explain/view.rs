//! One loop with all that either format shows of it.

use std::fmt::Write;

use reopt_controller::explain::{Copied, Explanation, Line, Loop, LoopPath};

use super::places::Places;
use crate::units::count;

const MAX_PADDING: u64 = 64;

pub struct View<'a> {
    pub explanation: &'a Explanation,
    pub places: &'a Places<'a>,
    pub found: &'a Loop,
    /// The instructions of each of its blocks, by their addresses in the process.
    pub original: Vec<Vec<(u64, Line)>>,
    /// Its optimized code, cut where a block's copy starts or other code lies between.
    pub pieces: Vec<Piece>,
}

pub struct Piece {
    /// The position of the block that it is a copy of.
    pub block: Option<usize>,
    /// Never empty.
    pub code: Vec<Copied>,
}

impl Piece {
    pub fn start(&self) -> u64 {
        self.code[0].line.at
    }

    pub fn last(&self) -> &Line {
        &self.code[self.code.len() - 1].line
    }
}

impl<'a> View<'a> {
    pub fn new(explanation: &'a Explanation, places: &'a Places<'a>, found: &'a Loop) -> anyhow::Result<Self> {
        let ranges: Vec<_> = found.blocks.iter().map(|block| block.range.clone()).collect();
        let lines = |range: &std::ops::Range<u64>| {
            let bias = range.start.wrapping_sub(places.file_address(range.start));
            explanation.original(range).into_iter().map(|line| (line.at.wrapping_add(bias), line)).collect()
        };
        let mut view =
            Self { explanation, places, found, original: ranges.iter().map(lines).collect(), pieces: Vec::new() };
        for copied in explanation.copies(&ranges)? {
            let (block, is_added) = (found.block_at(copied.original), view.stands_for(&copied).is_none());
            let goes_on = |piece: &&mut Piece| {
                let onward = piece.block == block && piece.code[piece.code.len() - 1].original <= copied.original;
                piece.last().end() == copied.line.at && piece.last().continues && (onward || is_added)
            };
            match view.pieces.last_mut().filter(goes_on) {
                Some(piece) => piece.code.push(copied),
                // Such a jump belongs to code outside the loop.
                None if is_added && copied.line.is_jump() => {}
                None => view.pieces.push(Piece { block, code: vec![copied] }),
            }
        }
        Ok(view)
    }

    /// The original instruction whose work it does. A jump that replaces a fall-through has none.
    pub fn stands_for(&self, copied: &Copied) -> Option<&Line> {
        let (_, line) =
            self.original[self.found.block_at(copied.original)?].iter().find(|(at, _)| *at == copied.original)?;
        (!copied.line.is_jump() || !line.continues).then_some(line)
    }

    pub fn title(&self) -> String {
        let (at, places) = (self.found.header(), self.places);
        let line = self.source_lines([0]).next().map(|line| format!(", {line}")).unwrap_or_default();
        format!("Loop in {}{line} ({}+{:#x})", places.function(at), places.file_name(at), places.file_address(at))
    }

    pub fn decision(&self) -> String {
        match self.found.traced {
            0 => format!("no trace, so it keeps its edge-count layout: {}", self.found.reason),
            paths => format!("a trace of {}: {}", count(paths, "path"), self.found.reason),
        }
    }

    pub fn percent(&self, count: u64) -> String {
        format!("{:.1}%", count as f64 * 100.0 / self.found.iterations.max(1) as f64)
    }

    /// The positions of its blocks.
    pub fn blocks_on(&self, path: &LoopPath) -> Vec<usize> {
        path.blocks.iter().filter_map(|&start| self.found.block_at(start)).collect()
    }

    /// The lines that these blocks run through, each once, with the file's name where it changes.
    pub fn source_lines(&self, blocks: impl IntoIterator<Item = usize>) -> impl Iterator<Item = String> {
        let mut lines: Vec<(String, u64)> = Vec::new();
        for line in
            blocks.into_iter().flat_map(|block| &self.original[block]).filter_map(|(at, _)| self.places.line(*at))
        {
            if !lines.contains(&line) {
                lines.push(line);
            }
        }
        let mut current = String::new();
        lines.into_iter().map(move |(file, line)| match std::mem::replace(&mut current, file) == current {
            true => line.to_string(),
            false => format!("{current}:{line}"),
        })
    }

    /// The block's name, source lines and LLVM blocks.
    pub fn describe_block(&self, block: usize) -> String {
        let mut text = format!("B{block}");
        self.source_lines([block]).for_each(|line| _ = write!(text, " {line}"));
        let mut ids: Vec<u32> = self.original[block].iter().filter_map(|(at, _)| self.places.llvm_block(*at)).collect();
        ids.dedup();
        ids.into_iter().for_each(|id| _ = write!(text, " <BB{id}>"));
        text
    }

    /// The piece that holds an address in the cache, or that padding there runs into.
    pub fn piece_at(&self, at: u64) -> Option<usize> {
        let index = self.pieces.iter().position(|piece| piece.start() <= at && at < piece.last().end());
        let past_padding = || {
            let (index, piece) = self.pieces.iter().enumerate().find(|(_, piece)| piece.start() > at)?;
            let block = self.found.block_at(self.explanation.origin(at)?)?;
            (Some(block) == piece.block && piece.start() - at < MAX_PADDING).then_some(index)
        };
        index.or_else(past_padding)
    }

    /// What a jump in the optimized code leads to.
    pub fn describe_target(&self, at: u64) -> String {
        match (self.piece_at(at), self.explanation.origin(at)) {
            (Some(piece), _) => format!("T{piece}"),
            (None, Some(original)) => format!("the copy of {:#x}", self.places.file_address(original)),
            (None, None) => format!("the original at {:#x}", self.places.file_address(at)),
        }
    }

    /// An instruction of the optimized code, with a name in place of a jump's address.
    pub fn instruction(&self, line: &Line) -> String {
        match (line.target, line.text.rsplit_once(' ')) {
            (Some(target), Some((mnemonic, _))) => format!("{mnemonic} {}", self.describe_target(target)),
            _ => line.text.clone(),
        }
    }
}
