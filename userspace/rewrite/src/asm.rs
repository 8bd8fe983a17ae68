//! The assembler behind every kind of cache code: labels, short branches, relocation, and a record of which original
//! address each byte stands for.

use std::ops::Range;
use std::sync::Arc;

use iced_x86::code_asm::CodeAssembler;
use iced_x86::{Code, Decoder, DecoderOptions, Encoder, IcedError, Instruction, Mnemonic, Register};
use reopt_image::Frame;
use rustc_hash::FxHashMap;

use crate::error::EmitError;
use crate::exceptions;
use crate::fragment::{Fragment, Span, SpanKind};
use crate::function::{Block, Exit, Function, Insn};
use crate::relocation::{Anchor, Relocation, Width};
use crate::sites::PATCH_LEN;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Label(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Label(Label),
    Address(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum To {
    Label(Label),
    Address(u64),
    /// Wherever the pointer at this address says.
    Slot(u64),
}

/// The end of user space, with five levels of page tables.
const ADDRESS_LIMIT: u64 = 1 << 56;

/// Skylake caches no decoded instructions for a stretch of this size if a jump crosses its end, or ends there.
pub(crate) const BOUNDARY: u64 = 32;

pub(crate) const PUSHFQ: u8 = 0x9c;
pub(crate) const POPFQ: u8 = 0x9d;

/// Whether a displacement reaches `address` from everywhere in `room`.
pub(crate) fn is_near(room: &Range<u64>, address: u64) -> bool {
    [room.start, room.end].iter().all(|from| from.abs_diff(address) < i32::MAX as u64)
}

/// Condition codes.
pub(crate) mod cc {
    pub const OVERFLOW: u8 = 0;
    pub const NOT_OVERFLOW: u8 = 1;
    pub const BELOW: u8 = 2;
    pub const NOT_BELOW: u8 = 3;
    pub const EQUAL: u8 = 4;
    pub const NOT_EQUAL: u8 = 5;
    pub const NOT_ABOVE: u8 = 6;
    pub const ABOVE: u8 = 7;
    pub const SIGN: u8 = 8;
    pub const NOT_SIGN: u8 = 9;
    pub const NOT_GREATER: u8 = 14;
    pub const GREATER: u8 = 15;
}

/// A point in the output: after this many fixed bytes and this many gaps.
#[derive(Clone, Copy, Default)]
struct Position {
    fixed: u32,
    gaps: u32,
}

/// Output whose size depends on addresses.
struct Gap {
    fixed: u32,
    size: u8,
    kind: GapKind,
}

enum GapKind {
    Jump {
        condition: Option<u8>,
        to: Place,
    },
    Align {
        to: u8,
        most: u8,
    },
    /// Padding that keeps the code from here to `until` off a boundary.
    Clear {
        until: Position,
    },
}

enum Base {
    /// The end of the instruction, this many bytes after the field's own.
    Next(u8),
    Address(u64),
    Zero,
}

/// Bytes that hold the distance between two addresses.
struct Field {
    width: Width,
    from: Base,
    to: Place,
    /// `to` was read from a table of the original's, and may be no address.
    is_unsure: bool,
}

type Writer = Box<dyn FnOnce(&mut Asm) -> Result<(), EmitError>>;

pub(crate) struct Asm {
    room: Range<u64>,
    fixed: Vec<u8>,
    gaps: Vec<Gap>,
    labels: Vec<Position>,
    fields: Vec<(Position, Field)>,
    /// Until `finish`, a span's offset counts fixed bytes; beside it is its number of gaps.
    spans: Vec<(Span, u32)>,
    frames: Vec<Arc<Frame>>,
    pool: Vec<(u64, bool, Label)>,
    pool_labels: FxHashMap<(u64, bool), Label>,
    /// What goes at the end of the code, each with the index of its frame.
    out_of_line: Vec<(usize, Writer)>,
    code_end: Option<Position>,
    landing_spans: usize,
    /// Whether the spans being added are ways in.
    pub entries: bool,
    /// Whether later code relies on what came before them.
    pub carries: bool,
    /// The return address of the call that the code is in, if that is not on the stack. The frame is then the caller's.
    pub unpushed: Option<u64>,
    /// Whether jumps are long even to a label that is near.
    pub long_jumps: bool,
}

impl Asm {
    pub fn new(room: Range<u64>) -> Self {
        let (fixed, gaps, labels, fields, spans, frames, pool, pool_labels) = Default::default();
        Self {
            room,
            fixed,
            gaps,
            labels,
            fields,
            spans,
            frames,
            pool,
            pool_labels,
            out_of_line: Vec::new(),
            code_end: None,
            landing_spans: 0,
            entries: true,
            carries: false,
            unpushed: None,
            long_jumps: false,
        }
    }

    fn here(&self) -> Position {
        Position { fixed: self.fixed.len() as u32, gaps: self.gaps.len() as u32 }
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(Position::default());
        Label(self.labels.len() as u32 - 1)
    }

    pub fn bind(&mut self, label: Label) {
        self.labels[label.0 as usize] = self.here();
    }

    pub fn bound_label(&mut self) -> Label {
        let label = self.label();
        self.bind(label);
        label
    }

    /// The code that follows unwinds as `frame` does.
    pub fn enter(&mut self, frame: &Arc<Frame>) {
        if !self.frames.last().is_some_and(|last| Arc::ptr_eq(last, frame)) {
            self.frames.push(frame.clone());
        }
    }

    fn span(&mut self, original: u64, kind: SpanKind, is_entry: bool) {
        let (here, frame) = (self.here(), self.frames.len() as u32 - 1);
        let (original, kind, is_entry) = match (self.unpushed, kind) {
            (Some(address), SpanKind::Stands) => (address - 1, SpanKind::Probe { stack: 0 }, false),
            _ => (original, kind, is_entry),
        };
        let span = Span { offset: here.fixed, frame, original, kind, is_entry, is_carried: self.carries };
        self.spans.push((span, here.gaps));
    }

    /// What follows begins in the state that the original has at `original`.
    pub fn stands(&mut self, original: u64) {
        self.span(original, SpanKind::Stands, false);
    }

    /// What follows does the work of the instruction at `original`.
    pub fn replaces(&mut self, original: u64) {
        self.span(original, SpanKind::Stands, self.entries);
    }

    pub fn probe(&mut self, original: u64, stack: u16) {
        self.span(original, SpanKind::Probe { stack }, false);
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.fixed.extend_from_slice(bytes);
    }

    fn field(&mut self, width: Width, to: Place, from: Base, is_unsure: bool) {
        self.fields.push((self.here(), Field { width, from, to, is_unsure }));
        self.bytes(&[0; 8][..width.bytes()]);
    }

    /// An immediate or a constant that holds an address, or half of one.
    pub fn absolute(&mut self, width: Width, to: Place) {
        self.field(width, to, Base::Zero, false);
    }

    /// Makes the immediate that ends the last instruction hold `address`, or half of it.
    pub fn set_immediate(&mut self, width: Width, address: u64) {
        self.fixed.truncate(self.fixed.len() - width.bytes());
        self.absolute(width, Place::Address(address));
    }

    /// An instruction with a RIP-relative operand between `head` and `tail`.
    pub fn rip(&mut self, head: &[u8], to: Place, tail: &[u8]) {
        self.bytes(head);
        self.field(Width::Signed32, to, Base::Next(tail.len() as u8), false);
        self.bytes(tail);
    }

    /// `lea rsp, [rsp + bytes]`, which changes no flag.
    pub fn move_stack(&mut self, bytes: i32) {
        match i8::try_from(bytes) {
            Ok(short) => self.bytes(&[0x48, 0x8d, 0x64, 0x24, short as u8]),
            Err(_) => self.bytes(&[[0x48, 0x8d, 0xa4, 0x24], bytes.to_le_bytes()].concat()),
        }
    }

    /// One instruction that is not a relative branch, still using the original's data.
    pub fn relocated(&mut self, function: &Function, insn: &Insn) {
        let bytes = function.bytes_of(insn);
        let (head, rest) = bytes.split_at(insn.rip_field.into());
        match rest.split_first_chunk::<4>() {
            Some((field, tail)) if insn.rip_field != 0 => {
                let target = insn.end().wrapping_add_signed(i32::from_le_bytes(*field).into());
                self.rip(head, Place::Address(target), tail);
            }
            _ => self.bytes(bytes),
        }
    }

    /// Copies instructions that are not relative branches, leaving out padding and trigger calls.
    pub fn copy(&mut self, function: &Function, insns: &[Insn]) {
        for insn in insns {
            if insn.is_nop {
                self.replaces(insn.at);
                continue;
            }
            match self.unpushed {
                _ if self.continues_with(insn) => {}
                Some(address) => {
                    self.span(insn.at, SpanKind::Leaf, false);
                    self.span(address - 1, SpanKind::Unpushed, false);
                }
                None => self.span(insn.at, SpanKind::Copied, self.entries),
            }
            self.relocated(function, insn);
        }
    }

    /// Whether the last span can take in a copy of `insn`.
    fn continues_with(&self, insn: &Insn) -> bool {
        let (first, (last, gaps)) = match (&self.spans[..], self.unpushed) {
            ([.., (leaf, _), last], Some(address))
                if (last.0.kind, last.0.original + 1) == (SpanKind::Unpushed, address) =>
            {
                (leaf.original, last)
            }
            ([.., last], None) if (last.0.kind, last.0.is_entry) == (SpanKind::Copied, self.entries) => {
                (last.0.original, last)
            }
            _ => return false,
        };
        (last.is_carried, *gaps, last.frame as usize + 1) == (self.carries, self.here().gaps, self.frames.len())
            && first + u64::from(self.here().fixed - last.offset) == insn.at
    }

    /// `Ok` with a place that a displacement reaches, or `Err` with a pointer to go through.
    fn route(&mut self, to: To) -> Result<Place, Place> {
        match to {
            To::Label(label) => Ok(Place::Label(label)),
            To::Address(address) if is_near(&self.room, address) => Ok(Place::Address(address)),
            To::Slot(slot) => Err(Place::Address(slot)),
            To::Address(address) => Err(self.pooled(address, true)),
        }
    }

    /// A word after the code that holds an address. Far pointers share none with other values, so that the checker can
    /// link them to copies.
    fn pooled(&mut self, value: u64, is_far_pointer: bool) -> Place {
        Place::Label(self.pool_labels.get(&(value, is_far_pointer)).copied().unwrap_or_else(|| {
            let label = self.label();
            self.pool_labels.insert((value, is_far_pointer), label);
            self.pool.push((value, is_far_pointer, label));
            label
        }))
    }

    pub fn on_register_and_rip(&mut self, opcode: u8, register: Register, operand: Place) {
        let number = register.number() as u8;
        self.rip(&[0x48 | number >> 3 << 2, opcode, 0x05 | (number & 7) << 3], operand, &[]);
    }

    pub fn compare_with_address(&mut self, register: Register, address: u64) {
        let constant = self.pooled(address, false);
        self.on_register_and_rip(0x3b, register, constant);
    }

    pub fn add_address(&mut self, register: Register, address: u64) {
        let constant = self.pooled(address, false);
        self.on_register_and_rip(0x03, register, constant);
    }

    pub fn load_address(&mut self, register: Register, address: u64) {
        self.on_register_and_rip(0x8d, register, Place::Address(address));
    }

    /// An instruction that does not depend on its address.
    pub fn encode(&mut self, instruction: &Instruction) -> Result<(), EmitError> {
        let mut encoder = Encoder::new(64);
        encoder.encode(instruction, 0)?;
        self.bytes(&encoder.take_buffer());
        Ok(())
    }

    /// One `push` of an address.
    pub fn push_address(&mut self, address: u64) {
        if i32::try_from(address).is_ok() {
            self.bytes(&[0x68]);
            self.absolute(Width::Signed32, Place::Address(address));
        } else {
            let constant = self.pooled(address, false);
            self.rip(&[0xff, 0x35], constant, &[]);
        }
    }

    /// Has `write` add code that seldom runs, later and out of the way.
    pub fn out_of_line(&mut self, write: impl FnOnce(&mut Self) -> Result<(), EmitError> + 'static) {
        self.out_of_line.push((self.frames.len() - 1, Box::new(write)));
    }

    /// Ends the code. Only data may follow.
    pub fn start_data(&mut self) -> Result<(), EmitError> {
        if self.code_end.is_none() {
            (self.entries, self.carries, self.unpushed) = (false, false, None);
            for (frame, write) in std::mem::take(&mut self.out_of_line) {
                self.enter(&self.frames[frame].clone());
                write(self)?;
            }
            self.landing_stubs();
            self.code_end = Some(self.here());
        }
        self.gaps.push(Gap { fixed: self.here().fixed, size: 0, kind: GapKind::Align { to: 8, most: 7 } });
        Ok(())
    }

    fn landing_stubs(&mut self) {
        let ends = self.spans.iter().skip(1).map(|(span, _)| span.offset).chain([self.here().fixed]);
        let (spans, before) = (self.spans.iter().map(|(span, _)| span).zip(ends), self.spans.len());
        for ((pad, stack), frame) in exceptions::landings(spans, &self.frames) {
            self.enter(&frame);
            if stack != 0 {
                self.probe(pad, stack);
                self.move_stack(stack.into());
            }
            self.probe(pad, 0);
            self.jump(None, To::Address(pad));
        }
        self.landing_spans = self.spans.len() - before;
    }

    /// The address of a label less `base`, in 4 bytes.
    pub fn difference(&mut self, to: Label, base: u64) {
        self.field(Width::Signed32, Place::Label(to), Base::Address(base), false);
    }

    /// An entry of a table of pointers. One that is not a label is what the original's table has there.
    pub fn table_pointer(&mut self, to: Place) {
        self.field(Width::Whole64, to, Base::Zero, true);
    }

    pub fn jump(&mut self, condition: Option<u8>, to: To) {
        match self.route(to) {
            Ok(to) => {
                let size = if matches!(to, Place::Label(_)) && !self.long_jumps { 2 } else { long_size(condition) };
                self.gaps.push(Gap { fixed: self.here().fixed, size, kind: GapKind::Jump { condition, to } });
            }
            Err(pointer) => {
                if let Some(condition) = condition {
                    self.bytes(&[0x70 | (condition ^ 1), 6]);
                }
                self.rip(&[0xff, 0x25], pointer, &[]);
            }
        }
    }

    /// `loop` or `jrcxz`, which reach no further than a long jump placed beside them.
    pub fn count_branch(&mut self, function: &Function, insn: &Insn, to: To) {
        let (bytes, taken, fall) = (function.bytes_of(insn), 2, self.label());
        self.replaces(insn.at);
        self.bytes(&bytes[..bytes.len() - 1]);
        self.bytes(&[taken]);
        // Only the long jump lies between this one and `fall`, so it is two bytes.
        self.jump(None, To::Label(fall));
        self.jump(None, to);
        self.bind(fall);
    }

    /// A call whose return address means nothing to the original.
    pub fn bare_call(&mut self, to: To) {
        match self.route(to) {
            Ok(place) => self.rip(&[0xe8], place, &[]),
            Err(pointer) => self.rip(&[0xff, 0x15], pointer, &[]),
        }
    }

    /// A call that stands for `insn`.
    pub fn call(&mut self, insn: &Insn, to: To) {
        self.span(insn.at, SpanKind::Call, self.entries);
        self.bare_call(to);
        self.returns(insn);
    }

    /// A copy of the indirect call `insn`, padded so that a jump can replace it when the fragment is retired.
    fn indirect_call(&mut self, function: &Function, insn: &Insn) {
        const IGNORED_PREFIX: u8 = 0x2e;
        self.span(insn.at, SpanKind::Call, self.entries);
        self.bytes(&[IGNORED_PREFIX; PATCH_LEN][PATCH_LEN.min(insn.len.into())..]);
        self.relocated(function, insn);
        self.returns(insn);
    }

    pub fn returns(&mut self, call: &Insn) {
        self.span(call.end(), SpanKind::Return, false);
    }

    /// Copies the instruction that ends `block`, sending a transfer whose target is certain wherever `link` says.
    pub fn exit(&mut self, function: &Function, block: &Block, link: impl FnOnce(u64) -> To) {
        let last = function.last(block);
        let link = |address: u64| block.slot().map_or_else(|| link(address), To::Slot);
        match block.exit {
            Exit::Next => {}
            Exit::Jump(to) => {
                self.replaces(last.at);
                self.jump(None, link(to.address));
            }
            Exit::Branch { condition, to } => {
                self.replaces(last.at);
                self.jump(Some(condition), link(to.address));
            }
            Exit::CountBranch(to) => self.count_branch(function, last, link(to.address)),
            Exit::Call(to) => self.call(last, link(to.address)),
            Exit::IndirectCall => self.indirect_call(function, last),
            Exit::IndirectJump | Exit::Return => self.copy(function, &[*last]),
        }
    }

    /// Pads to a multiple of `to` if that takes no more than `most` bytes.
    pub fn align(&mut self, original: u64, to: u8, most: u8) {
        self.probe(original, 0);
        self.gaps.push(Gap { fixed: self.here().fixed, size: 0, kind: GapKind::Align { to, most } });
    }

    /// Pads so that what follows, up to `end_clear`, neither crosses a boundary nor ends at one.
    pub fn begin_clear(&mut self) -> usize {
        self.gaps.push(Gap { fixed: self.here().fixed, size: 0, kind: GapKind::Align { to: 1, most: 0 } });
        self.gaps.len() - 1
    }

    pub fn end_clear(&mut self, begun: usize) {
        self.gaps[begun].kind = GapKind::Clear { until: self.here() };
    }

    /// Hand-written, position-independent code, whose stack depth follows from reading it top to bottom. Each of its
    /// 64-bit immediates that could be an address is taken for one.
    pub fn routine(
        &mut self,
        original: u64,
        write: impl FnOnce(&mut CodeAssembler) -> Result<(), IcedError>,
    ) -> Result<(), EmitError> {
        let mut assembler = CodeAssembler::new(64)?;
        write(&mut assembler)?;
        let (bytes, mut stack) = (assembler.assemble(0)?, 0);
        self.probe(original, 0);
        for instruction in Decoder::new(64, &bytes, DecoderOptions::NONE) {
            self.bytes(&bytes[instruction.ip() as usize..instruction.next_ip() as usize]);
            if instruction.code() == Code::Mov_r64_imm64 && instruction.immediate64() < ADDRESS_LIMIT {
                self.set_immediate(Width::Whole64, instruction.immediate64());
            }
            let growth = match instruction.mnemonic() {
                Mnemonic::Lea if instruction.op0_register() == Register::RSP => {
                    -(instruction.memory_displacement64() as i32)
                }
                Mnemonic::Call | Mnemonic::Ret => 0,
                _ => -instruction.stack_pointer_increment(),
            };
            if growth != 0 {
                stack += growth;
                self.probe(original, stack as u16);
            }
        }
        Ok(())
    }

    /// Grows short jumps until all reach. Returns, for each number of gaps, their total size.
    fn relax(&mut self) -> Vec<u32> {
        loop {
            let mut before = vec![0];
            for index in 0..self.gaps.len() {
                let (gap, total) = (&self.gaps[index], before[index]);
                let to_next = |multiple| (self.room.start + u64::from(gap.fixed + total)).wrapping_neg() % multiple;
                let size = match gap.kind {
                    GapKind::Jump { .. } => gap.size.into(),
                    GapKind::Align { to, most } => {
                        Some(to_next(to.into())).filter(|&it| it <= most.into()).unwrap_or(0)
                    }
                    GapKind::Clear { until } => {
                        let jumps = self.gaps[index + 1..until.gaps as usize].iter().map(|it| u64::from(it.size));
                        let len = u64::from(until.fixed - gap.fixed) + jumps.sum::<u64>();
                        Some(to_next(BOUNDARY)).filter(|&left| left <= len && len < BOUNDARY).unwrap_or(0)
                    }
                };
                self.gaps[index].size = size as u8;
                before.push(total + size as u32);
            }
            let mut settled = true;
            for (gap, after) in self.gaps.iter_mut().zip(&before[1..]) {
                if let (2, GapKind::Jump { condition, to: Place::Label(label) }) = (gap.size, &gap.kind) {
                    let target = self.labels[label.0 as usize];
                    let distance =
                        i64::from(target.fixed + before[target.gaps as usize]) - i64::from(gap.fixed + after);
                    if i8::try_from(distance).is_err() {
                        (gap.size, settled) = (long_size(*condition), false);
                    }
                }
            }
            if settled {
                return before;
            }
        }
    }

    /// Returns the fragment and the address of each label.
    pub fn finish(mut self) -> Result<(Fragment, Labels), EmitError> {
        self.start_data()?;
        let code_end = self.code_end.unwrap_or_default();
        for (value, _, label) in std::mem::take(&mut self.pool) {
            self.bind(label);
            self.absolute(Width::Whole64, Place::Address(value));
        }
        let (before, base) = (self.relax(), self.room.start);
        let offset = |at: Position| at.fixed + before[at.gaps as usize];
        let labels = Labels(self.labels.iter().map(|&at| base + u64::from(offset(at))).collect());
        if u64::from(offset(self.here())) > self.room.end - base {
            return Err(EmitError::Full);
        }
        let mut relocations = Vec::with_capacity(self.fields.len());
        let mut fill = |bytes: &mut [u8], offset: u32, Field { width, from, to, is_unsure }: Field| {
            let (to, to_anchor) = match to {
                Place::Label(label) => (labels.address(label), Anchor::Fragment),
                Place::Address(address) => (address, if is_unsure { Anchor::PerhapsOutside } else { Anchor::Outside }),
            };
            let (from, from_anchor) = match from {
                Base::Next(tail) => (base + u64::from(offset) + u64::from(4 + tail), Anchor::Fragment),
                Base::Address(address) => (address, Anchor::Outside),
                Base::Zero => (0, Anchor::Fixed),
            };
            let relocation = Relocation { offset, width, to, from, anchors: [to_anchor, from_anchor] };
            relocations.extend((relocation.anchors != [Anchor::Fragment; 2]).then_some(relocation));
            relocation.apply(bytes)
        };
        let (mut bytes, mut copied) = (Vec::with_capacity(offset(self.here()) as usize), 0);
        for gap in &self.gaps {
            bytes.extend(&self.fixed[copied..gap.fixed as usize]);
            copied = gap.fixed as usize;
            let end = bytes.len() as u32 + u32::from(gap.size);
            match gap.kind {
                GapKind::Align { .. } | GapKind::Clear { .. } => pad(&mut bytes, gap.size.into()),
                GapKind::Jump { condition, to: Place::Label(label) } if gap.size == 2 => {
                    let distance = labels.address(label).wrapping_sub(base + u64::from(end));
                    bytes.extend([condition.map_or(0xeb, |code| 0x70 | code), distance as u8]);
                }
                GapKind::Jump { condition, to } => {
                    match condition {
                        Some(code) => bytes.extend([0x0f, 0x80 | code, 0, 0, 0, 0]),
                        None => bytes.extend([0xe9, 0, 0, 0, 0]),
                    }
                    fill(
                        &mut bytes,
                        end - 4,
                        Field { width: Width::Signed32, from: Base::Next(0), to, is_unsure: false },
                    )?;
                }
            }
        }
        bytes.extend(&self.fixed[copied..]);
        for (at, field) in self.fields {
            fill(&mut bytes, offset(at), field)?;
        }
        let placed = |(span, gaps): (Span, u32)| Span { offset: offset(Position { fixed: span.offset, gaps }), ..span };
        let mut spans: Vec<Span> = self.spans.into_iter().map(placed).collect();
        spans.shrink_to_fit();
        relocations.shrink_to_fit();
        let (code_len, landing_spans) = (offset(code_end), self.landing_spans);
        Ok((Fragment { base, bytes, code_len, spans, landing_spans, frames: self.frames, relocations }, labels))
    }
}

pub(crate) struct Labels(Vec<u64>);

impl Labels {
    pub fn address(&self, label: Label) -> u64 {
        self.0[label.0 as usize]
    }
}

fn long_size(condition: Option<u8>) -> u8 {
    if condition.is_some() { 6 } else { 5 }
}

fn pad(bytes: &mut Vec<u8>, mut len: usize) {
    const NOPS: [&[u8]; 8] = [
        &[0x90],
        &[0x66, 0x90],
        &[0x0f, 0x1f, 0],
        &[0x0f, 0x1f, 0x40, 0],
        &[0x0f, 0x1f, 0x44, 0, 0],
        &[0x66, 0x0f, 0x1f, 0x44, 0, 0],
        &[0x0f, 0x1f, 0x80, 0, 0, 0, 0],
        &[0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0],
    ];
    while len > 0 {
        let nop = NOPS[len.min(NOPS.len()) - 1];
        bytes.extend(nop);
        len -= nop.len();
    }
}
