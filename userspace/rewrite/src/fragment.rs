//! A finished piece of cache code, and the map between it and the original.

use std::ops::Range;
use std::sync::Arc;

use iced_x86::Decoder;
use reopt_image::Frame;

use crate::relocation::{Field, Move, Relocation, Width};
use crate::sites::PATCH_LEN;
use crate::{EmitError, unwind};

/// A NOP at the start of a function that is reached with no call. No padding has this displacement.
pub(crate) const WAY_INTO_FUNCTION: [u8; PATCH_LEN] = [0x0f, 0x1f, 0x44, 0, 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpanKind {
    /// The original's instructions, at the same offsets from the span's start.
    Copied,
    /// At its first byte the machine is in the state that the original has.
    Stands,
    /// Like `Stands`, and one call of five bytes or more.
    Call,
    /// Empty: the address to which the call before it returns.
    Return,
    /// Our own code, with the stack pointer this many bytes below the original's.
    Probe { stack: u16 },
    /// Empty: the address of the instructions in the `Unpushed` after it.
    Leaf,
    /// The original's instructions, in a call whose return address is not on the stack. It stands for that call's last
    /// byte, so to an unwinder the thread is still at the call.
    Unpushed,
}

/// Describes the code from `offset` to the next span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub offset: u32,
    /// Indexes `Fragment::frames`.
    pub frame: u32,
    pub original: u64,
    pub kind: SpanKind,
    /// Code arriving at `original` from outside may continue here.
    pub is_entry: bool,
    /// Later code relies on what came before it.
    pub is_carried: bool,
}

impl Span {
    /// The original addresses that it stands for, if it ends at `end`: one for each of its bytes, or a single one for all.
    pub(crate) fn originals(&self, end: u32) -> Range<u64> {
        self.original..self.original + if self.kind == SpanKind::Copied { u64::from(end - self.offset) } else { 1 }
    }

    /// How far the stack pointer is below the original's.
    pub(crate) fn stack(&self) -> u16 {
        if let SpanKind::Probe { stack } = self.kind { stack } else { 0 }
    }
}

#[derive(Clone)]
pub struct Fragment {
    pub base: u64,
    pub bytes: Vec<u8>,
    /// The bytes after this are constants.
    pub code_len: u32,
    pub spans: Vec<Span>,
    /// The last so many of `spans` are landing stubs: see `exceptions`.
    pub landing_spans: usize,
    pub frames: Vec<Arc<Frame>>,
    /// Every place in `bytes` that depends on `base` or on an address outside.
    pub relocations: Vec<Relocation>,
}

/// What the target needs in order to unwind a fragment and to map it back to the original.
pub struct Metadata {
    pub bytes: Vec<u8>,
    pub eh_frame_hdr: u64,
    pub span_table: Range<u64>,
}

impl Fragment {
    /// Each span with the offset at which it ends.
    pub fn extents(&self) -> impl Iterator<Item = (&Span, u32)> {
        self.spans.iter().zip(self.spans.iter().skip(1).map(|next| next.offset).chain([self.code_len]))
    }

    pub fn map(&self) -> CodeMap {
        let mut ways_in: Vec<u32> = (0..).zip(&self.spans).filter(|(_, span)| span.is_entry).map(|it| it.0).collect();
        ways_in.sort_by_key(|&index| self.spans[index as usize].original);
        ways_in.shrink_to_fit();
        let packed = self.spans.iter().map(|span| pack(span.offset, span.original, span.kind));
        CodeMap { range: self.base..self.base + u64::from(self.code_len), spans: packed.collect(), ways_in }
    }

    /// The same code at `new_base`, for a process in which `map` gives the counterpart of each address outside it: in a
    /// module, up to and including its end, or in our data or other code. The result has yet to be checked.
    ///
    /// No instruction changes its size, so this fails if a displacement no longer reaches or an address no longer fits.
    /// The original's own immediates are copied as they are: a module that has addresses among them cannot move.
    pub fn relocate(&self, new_base: u64, map: impl Fn(u64) -> Option<u64>) -> Result<Self, EmitError> {
        let motion = Move::new(self.base, new_base, map)?;
        new_base.checked_add(self.bytes.len() as u64).ok_or(EmitError::Full)?;
        let mut moved = Self { base: new_base, frames: motion.frames(&self.frames)?, ..self.clone() };
        for relocation in &mut moved.relocations {
            *relocation = motion.relocation(relocation)?;
            relocation.apply(&mut moved.bytes)?;
        }
        // A routine of ours stands for no address.
        for span in moved.spans.iter_mut().filter(|span| span.original != 0) {
            span.original = motion.outside(span.original)?;
        }
        Ok(moved)
    }

    /// Builds the metadata for address `at`, which is aligned to 8.
    pub fn metadata(&self, at: u64) -> Result<Metadata, EmitError> {
        self.metadata_with_fields(at, &mut |_| {})
    }

    /// Also tells `note` of each field in it that depends on an address. Whoever moves those must put the distance by
    /// which the fragment has moved in its directory entry, since readers add that to the span table's addresses.
    pub fn metadata_with_fields(&self, at: u64, note: &mut dyn FnMut(Field)) -> Result<Metadata, EmitError> {
        let (mut bytes, eh_frame_hdr) = unwind::emit(self, at, note)?;
        let start = at + bytes.len() as u64;
        let is_probe = |span: &Span| matches!(span.kind, SpanKind::Probe { .. });
        // The table does not say how far a probe has moved the stack pointer, so its parts need only one entry.
        for same in self.spans.chunk_by(|a, b| is_probe(a) && is_probe(b) && a.original == b.original) {
            if same[0].original != 0 {
                let (at, to) = (at + bytes.len() as u64 + 4, same[0].original);
                note(Field { at, width: Width::Low56, to, from: self.base });
            }
            bytes.extend(pack(same[0].offset, same[0].original, same[0].kind));
        }
        Ok(Metadata { span_table: start..at + bytes.len() as u64, bytes, eh_frame_hdr })
    }
}

/// A span as the target stores it: a 32-bit offset, a 56-bit original address and a kind.
pub(crate) const PACKED_LEN: usize = 12;
pub(crate) const PACKED_COPIED: u8 = 0;
pub(crate) const PACKED_RETURN: u8 = 3;
pub(crate) const PACKED_UNPUSHED: u8 = 6;
type Packed = [u8; PACKED_LEN];

fn pack(offset: u32, original: u64, kind: SpanKind) -> Packed {
    let mut packed = [0; PACKED_LEN];
    packed[..4].copy_from_slice(&offset.to_le_bytes());
    packed[4..].copy_from_slice(&original.to_le_bytes());
    packed[11] = match kind {
        SpanKind::Copied => PACKED_COPIED,
        SpanKind::Stands => 1,
        SpanKind::Call => 2,
        SpanKind::Return => PACKED_RETURN,
        SpanKind::Probe { .. } => 4,
        SpanKind::Leaf => 5,
        SpanKind::Unpushed => PACKED_UNPUSHED,
    };
    packed
}

fn unpack(&[a, b, c, d, e, f, g, h, i, j, k, kind]: &Packed) -> (u64, u64, SpanKind) {
    use SpanKind::{Call, Copied, Leaf, Probe, Return, Stands, Unpushed};
    let kinds = [Copied, Stands, Call, Return, Probe { stack: 0 }, Leaf, Unpushed];
    let kind = kinds.get(usize::from(kind)).copied().unwrap_or(Probe { stack: 0 });
    (u32::from_le_bytes([a, b, c, d]).into(), u64::from_le_bytes([e, f, g, h, i, j, k, 0]), kind)
}

/// Translates addresses between a fragment and the original. Every address given must be that of an instruction.
pub struct CodeMap {
    pub range: Range<u64>,
    spans: Vec<Packed>,
    /// The indexes of the spans that are entries, by their original addresses.
    ways_in: Vec<u32>,
}

impl CodeMap {
    /// From a whole span table read back from a target, and its entry's `shift`. Such a map knows only the ways out.
    pub fn from_span_table(range: Range<u64>, table: &[u8], shift: u64) -> Self {
        let moved = |packed: &Packed| {
            let (offset, original, kind) = unpack(packed);
            pack(offset as u32, if original == 0 { 0 } else { original.wrapping_add(shift) }, kind)
        };
        Self { range, spans: table.as_chunks().0.iter().map(moved).collect(), ways_in: Vec::new() }
    }

    /// Where a thread at `original` can continue in the fragment.
    pub fn way_in(&self, original: u64) -> Option<u64> {
        let before = self.ways_in.partition_point(|&index| unpack(&self.spans[index as usize]).1 <= original);
        self.ways_in[..before].iter().rev().take(2).find_map(|&index| {
            let (start, first, kind) = unpack(&self.spans[index as usize]);
            let end = self.spans.get(index as usize + 1).map_or(self.range.end - self.range.start, |it| unpack(it).0);
            let len = if kind == SpanKind::Copied { end - start } else { 1 };
            (original - first < len).then(|| self.range.start + start + (original - first))
        })
    }

    /// The original code that `at` stands for, and whether a thread at `at` can continue there.
    pub fn origin(&self, at: u64) -> Option<(u64, bool)> {
        let offset = self.range.contains(&at).then(|| at - self.range.start)?;
        let before = &self.spans[..self.spans.partition_point(|span| unpack(span).0 <= offset)];
        let (start, original, kind) = unpack(before.last()?);
        Some(match kind {
            SpanKind::Copied => (original + offset.checked_sub(start)?, true),
            SpanKind::Probe { .. } | SpanKind::Leaf | SpanKind::Unpushed => (original, false),
            _ => (original, offset == start),
        })
    }

    /// Each stretch of code that is not empty, with the original addresses that it stands for.
    pub fn pieces(&self) -> impl Iterator<Item = (Range<u64>, Range<u64>)> + '_ {
        let ends = self.spans.iter().skip(1).map(|span| unpack(span).0).chain([self.range.end - self.range.start]);
        self.spans.iter().map(unpack).zip(ends).filter(|((start, ..), end)| start < end).map(|(span, end)| {
            let ((start, original, kind), base) = (span, self.range.start);
            (base + start..base + end, original..original + if kind == SpanKind::Copied { end - start } else { 1 })
        })
    }

    /// Every copy of the instruction at `original`. `None` if other code may do its work somewhere.
    pub fn copies_of(&self, original: u64) -> Option<Vec<u64>> {
        let ends = self.spans.iter().skip(1).map(|span| unpack(span).0).chain([self.range.end - self.range.start]);
        let (mut copies, mut leaf) = (Vec::new(), 0);
        for ((start, first, kind), end) in self.spans.iter().map(unpack).zip(ends) {
            match kind {
                SpanKind::Copied if original.wrapping_sub(first) < end.saturating_sub(start) => {
                    copies.push(self.range.start + start + (original - first));
                }
                SpanKind::Stands if first == original => return None,
                SpanKind::Leaf => leaf = first,
                SpanKind::Unpushed if original.wrapping_sub(leaf) < end.saturating_sub(start) => return None,
                _ => {}
            }
        }
        Some(copies)
    }

    /// Each instruction that a jump to the original can replace, with the place that it stands for. `code` holds the
    /// fragment's bytes as they were emitted.
    pub fn ways_out(&self, code: &[u8]) -> Vec<(u64, u64)> {
        let mut found = Vec::new();
        for (piece, _) in self.pieces() {
            let offsets = (piece.start - self.range.start) as usize..(piece.end - self.range.start) as usize;
            let instructions = Decoder::with_ip(64, code.get(offsets).unwrap_or_default(), piece.start, 0);
            let long = instructions.into_iter().filter(|it| it.len() >= PATCH_LEN && !it.is_invalid());
            found.extend(long.filter_map(|it| Some((it.ip(), self.origin(it.ip()).filter(|&(_, exact)| exact)?.0))));
        }
        found
    }

    /// Each instruction by which a thread gets into another function with no call, with the place that it stands for.
    pub fn ways_into_functions<'a>(&'a self, code: &'a [u8]) -> impl Iterator<Item = (u64, u64)> + 'a {
        let ends = self.spans.iter().skip(1).map(|span| unpack(span).0).chain([code.len() as u64]);
        self.spans.iter().map(unpack).zip(ends).filter_map(|((start, original, kind), end)| {
            let bytes = code.get(start as usize..end as usize).filter(|_| kind == SpanKind::Stands)?;
            // An inlined call pushes its return address.
            let is_push = matches!(bytes, [0x68, _, _, _, _, ..] | [0xff, 0x35, _, _, _, _, ..]);
            (is_push || bytes.starts_with(&WAY_INTO_FUNCTION)).then_some((self.range.start + start, original))
        })
    }

    /// Each call in the fragment, with the original call that it stands for.
    pub fn calls(&self) -> impl Iterator<Item = (u64, u64)> + '_ {
        let calls = self.spans.iter().map(unpack).filter(|(.., kind)| *kind == SpanKind::Call);
        let placed = calls.map(|(offset, original, _)| (self.range.start.wrapping_add(offset), original));
        placed.filter(|(at, _)| self.range.contains(at))
    }
}
