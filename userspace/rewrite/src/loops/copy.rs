//! Second-level instrumentation: a copy of a region that counts the paths through it.
//!
//! It hangs off the instrumented copy. A jump over the first probe of the loop's header leads here, and every edge that
//! leaves the region, the back-edge too, leads there again. So it has no cycle of its own, and obeys the same window and
//! fuel. It adds to the instrumented copy's own counters, which therefore stay exact.
//!
//! No register is free across a call, so the path register is a word of the region's record. An iteration claims the
//! record with its stack pointer; other threads, signal handlers and recursive calls meanwhile stay in the instrumented
//! copy. The program's own state never depends on the record.

use std::ops::Range;

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::region::{Edge, Lead, Region, RegionBlock};
use crate::asm::{Asm, Label, POPFQ, PUSHFQ, Place, To, cc};
use crate::instrument::indirect::Helpers;
use crate::instrument::observe::Observer;
use crate::instrument::probe::{Spare, check, count, with_flags};
use crate::instrument::{CountedBlock, CountedFunction, Environment, Linker};
use crate::regs::Regs;
use crate::relocation::Width;
use crate::runtime::RED_ZONE;
use crate::transfer::{Transfer, linked_exit};
use crate::{CodeMap, EmitError, Exit, Fragment, Function, Insn};

const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// A region's record: 64-bit words in writable memory within reach of the code, all zero at first.
pub mod record {
    /// Signed: how many more iterations may start. The controller adds to it while the window is closed.
    pub const LEFT: u64 = 0;
    /// Zero, or during an iteration `CLAIMED_BIT` and the low half of its stack pointer.
    pub const OWNER: u64 = 8;
    pub(super) const CLAIMED_BIT: u8 = 32;
    /// Iterations that reached a back-edge.
    pub const COMPLETED: u64 = 16;
    pub const EXITS: u64 = 24;
    pub(super) const PATH: u64 = 32;
    /// Open-addressed pairs of a path's value and its count, with some extra at the end in place of wrapping around.
    pub const TABLE: u64 = 64;
    pub(super) const INDEX_BITS: u32 = 9;
    pub(super) const MAX_PROBES: u32 = 16;
    pub const LEN: u64 = TABLE + ((1 << INDEX_BITS) + MAX_PROBES as u64) * 16;
}

pub struct Request<'a> {
    pub function: &'a Function,
    /// The instrumented copy of exactly these blocks, and its map.
    pub counted: &'a CountedFunction,
    pub map: &'a CodeMap,
    pub region: &'a Region,
    pub record: u64,
}

impl Request<'_> {
    /// The original address that the header's first probe stands for.
    pub fn start(&self) -> u64 {
        self.counted.blocks[self.region.blocks[0].index].counted_before
    }

    /// The ways back into the function's instrumented copy, each after the original address that it stands for. Where an
    /// instruction was left out, two have one address, and the later is the one to go by.
    pub fn ways_back(&self) -> impl Iterator<Item = (u64, u64)> {
        let past_probes = self.function.insns.iter().filter_map(|insn| Some((insn.at, self.map.way_in(insn.at)?)));
        past_probes.chain(self.counted.blocks.iter().map(|block| (block.counted_before, block.probes)))
    }
}

pub struct PathCopies {
    pub fragment: Fragment,
    /// For each request, where a jump that replaces its header's first probe should lead.
    pub entries: Vec<u64>,
}

pub fn emit(
    room: Range<u64>,
    environment: &Environment,
    requests: &[Request],
    linker: &mut dyn Linker,
) -> Result<PathCopies, EmitError> {
    let mut asm = Asm::new(room);
    asm.entries = false;
    let helpers = Helpers::emit(&mut asm, environment)?;
    let observer =
        linker.observations().map(|table| Observer::emit(&mut asm, table, environment.atomic)).transpose()?;
    let mut entries = Vec::new();
    for request in requests {
        asm.enter(&request.function.frame);
        let labels: Vec<Label> = request.region.blocks.iter().map(|_| asm.label()).collect();
        entries.push(labels[0]);
        let is_inside =
            |other: &&Request| request.region.blocks[1..].iter().any(|b| b.range.start == other.region.header());
        let (back, inner) = (asm.label(), requests.iter().filter(is_inside).map(|other| other.record).collect());
        Emitter { asm: &mut asm, environment, helpers, observer, linker, request, labels, back, inner }.region()?;
    }
    let (fragment, addresses) = asm.finish()?;
    Ok(PathCopies { fragment, entries: entries.into_iter().map(|label| addresses.address(label)).collect() })
}

struct Emitter<'a> {
    asm: &'a mut Asm,
    environment: &'a Environment,
    helpers: Helpers,
    observer: Option<Observer>,
    linker: &'a mut dyn Linker,
    request: &'a Request<'a>,
    labels: Vec<Label>,
    /// Where back-edges go, to have their paths counted.
    back: Label,
    /// The records of the loops whose headers are in the region.
    inner: Vec<u64>,
}

fn spare(flags_dead: bool) -> Spare {
    if flags_dead { Spare::Flags } else { Spare::Nothing }
}

impl Emitter<'_> {
    fn word(&self, offset: u64) -> Place {
        Place::Address(self.request.record + offset)
    }

    /// The instruction at `at` in the instrumented copy, past its block's probes if they come just before it.
    fn counted_instruction(&self, at: u64) -> To {
        To::Address(self.request.map.way_in(at).unwrap_or(at))
    }

    /// Where the instrumented copy would go for `to`.
    fn counted_code(&self, to: u64) -> To {
        let Request { function, counted, .. } = self.request;
        match function.block_index(to).map(|index| &counted.blocks[index]) {
            Some(block) if block.counted_before == to => To::Address(block.probes),
            Some(_) => self.counted_instruction(to),
            None if function.contains(to) => To::Address(to),
            None => To::Address(self.linker.copy_of(to).unwrap_or(to)),
        }
    }

    fn region(&mut self) -> Result<(), EmitError> {
        let Request { function, counted, region, record, .. } = *self.request;
        for (position, member) in region.blocks.iter().enumerate() {
            let (block, counted) = (&function.blocks[member.index], &counted.blocks[member.index]);
            let (insns, body) = (function.insns(block), function.body(block));
            let index = insns.iter().position(|insn| insn.at == counted.counted_before).unwrap_or(0);
            self.asm.bind(self.labels[position]);
            if position == 0 {
                self.begin(&insns[index], counted);
            } else {
                self.asm.copy(function, &body[..index]);
                count(self.asm, self.environment, insns[index].at, counted.runs, spare(insns[index].flags_dead()));
            }
            self.asm.copy(function, &body[index..]);
            if let Some(observer) = self.observer {
                observer.probes(self.asm, function, block, self.linker)?;
            }
            self.end(member)?;
        }
        self.asm.bind(self.back);
        self.asm.routine(region.header(), |a| complete(a, record))?;
        self.asm.stands(region.header());
        self.asm.jump(None, self.counted_code(region.header()));
        Ok(())
    }

    /// Does the work of the header's probes, which the jump here has passed over, and starts an iteration if it may.
    fn begin(&mut self, insn: &Insn, header: &CountedBlock) {
        let (at, flags_dead, decline) = (insn.at, insn.flags_dead(), self.counted_instruction(insn.at));
        let [left, owner, exits, path] =
            [record::LEFT, record::OWNER, record::EXITS, record::PATH].map(|w| self.word(w));
        check(self.asm, self.environment, at, 1, flags_dead);
        count(self.asm, self.environment, at, header.runs, spare(flags_dead));
        with_flags(self.asm, at, flags_dead, [decline], |asm, [decline]| {
            let (other, claimed) = (asm.label(), asm.label());
            asm.rip(&[0x48, 0x83, 0x3d], left, &[0]); // cmp qword [left], 0
            asm.jump(Some(cc::NOT_GREATER), decline);
            // An inner loop would not see the passes that run here, so it is counted first.
            for inner in &self.inner {
                asm.rip(&[0x48, 0x83, 0x3d], Place::Address(inner + record::LEFT), &[0]);
                asm.jump(Some(cc::GREATER), decline);
            }
            asm.rip(&[0x39, 0x25], owner, &[]); // cmp [owner], esp
            asm.jump(Some(cc::NOT_EQUAL), To::Label(other));
            // This frame's last iteration was left by an exception or a `longjmp`.
            asm.rip(&[0x48, 0xff, 0x05], exits, &[]); // inc qword [exits]
            asm.jump(None, To::Label(claimed));
            asm.bind(other);
            asm.rip(&[0xf0, 0x48, 0x0f, 0xba, 0x2d], owner, &[record::CLAIMED_BIT]); // lock bts qword [owner]
            asm.jump(Some(cc::BELOW), decline);
            asm.rip(&[0x89, 0x25], owner, &[]); // mov [owner], esp
            asm.bind(claimed);
            asm.rip(&[0x48, 0xff, 0x0d], left, &[]); // dec qword [left]
            store(asm, path, 1);
        });
    }

    fn end(&mut self, member: &RegionBlock) -> Result<(), EmitError> {
        let function = self.request.function;
        let block = &function.blocks[member.index];
        match block.exit {
            Exit::IndirectJump => return self.indirect_jump(member),
            Exit::Branch { .. } | Exit::CountBranch(_) => {
                let taken = self.asm.label();
                self.asm.exit(function, block, |_| To::Label(taken));
                self.count_not_taken(member);
                self.follow(member, 0);
                self.asm.bind(taken);
                self.follow(member, 1);
                return Ok(());
            }
            Exit::Call(callee) => {
                let to = self.linker.copy_of(callee.address).unwrap_or(callee.address);
                linked_exit(self.asm, function, block, callee, To::Address(to))?;
            }
            Exit::IndirectCall => {
                let (site, scope) = self.site(function.last(block));
                self.helpers.transfer(self.asm, function, block, site, scope)?;
            }
            Exit::Next | Exit::Jump(_) | Exit::Return => {}
        }
        self.follow(member, 0);
        Ok(())
    }

    fn site(&mut self, insn: &Insn) -> (u32, u16) {
        let start = self.request.function.start();
        (self.linker.site(start, insn.at), self.linker.scope(start))
    }

    /// The address that describes the state on the way to `to`, and whether the flags are dead there. An edge out of
    /// the function is in the state of its branch, which would go the same way if it ran again.
    fn state_towards(&self, member: &RegionBlock, to: u64) -> (u64, bool) {
        let function = self.request.function;
        match function.contains(to) {
            true => (to, !function.live_at(to).meets(Regs::FLAGS)),
            false => (function.last(&function.blocks[member.index]).at, false),
        }
    }

    /// Unless the next block's counter does that too.
    fn count_not_taken(&mut self, member: &RegionBlock) {
        let blocks = &self.request.counted.blocks;
        let next = blocks.get(member.index + 1).map(|next| next.runs);
        if let Some(counter) = blocks[member.index].not_taken.filter(|&counter| Some(counter) != next) {
            let (at, flags_dead) = self.state_towards(member, member.range.end);
            count(self.asm, self.environment, at, counter, spare(flags_dead));
        }
    }

    /// Goes along the edge at `position`.
    fn follow(&mut self, member: &RegionBlock, position: usize) {
        let Edge { to, lead } = member.edges[position];
        let ((at, flags_dead), path) = (self.state_towards(member, to), self.word(record::PATH));
        let onward = match lead {
            Lead::Block(next) => self.labels[next],
            Lead::Back => self.back,
            Lead::Exit => return self.exit(at, flags_dead, self.counted_code(to)),
        };
        if member.bits > 0 {
            with_flags(self.asm, at, flags_dead, [], |asm, []| {
                asm.rip(&[0x48, 0xc1, 0x25], path, &[member.bits as u8]); // shl qword [path]
                asm.rip(&[0x48, 0x83, 0x0d], path, &[position as u8]); // or qword [path]
            });
        }
        self.asm.stands(at);
        self.asm.jump(None, To::Label(onward));
    }

    fn exit(&mut self, at: u64, flags_dead: bool, to: To) {
        let owner = self.word(record::OWNER);
        count(self.asm, self.environment, at, self.request.record + record::EXITS, spare(flags_dead));
        self.asm.stands(at);
        store(self.asm, owner, 0);
        self.asm.jump(None, to);
    }

    /// Compares the target with each one in the region. For any other, the instrumented copy makes the jump.
    fn indirect_jump(&mut self, member: &RegionBlock) -> Result<(), EmitError> {
        let function = self.request.function;
        let jump = function.last(&function.blocks[member.index]);
        let words_deep = |asm: &mut Asm, words: u16| asm.probe(jump.at, RED_ZONE as u16 + 8 * words);
        self.asm.stands(jump.at);
        Transfer::of(function, &function.blocks[member.index]).push_target(self.asm)?;
        self.asm.bytes(&[PUSHFQ]);
        let (site, scope) = self.site(jump);
        for (position, edge) in member.edges.iter().enumerate() {
            let other = self.asm.label();
            words_deep(self.asm, 2);
            for (offset, half) in [(8, Width::Low32), (12, Width::High32)] {
                self.asm.bytes(&[0x81, 0x7c, 0x24, offset]); // cmp dword [rsp + offset]
                self.asm.absolute(half, Place::Address(edge.to));
                self.asm.jump(Some(cc::NOT_EQUAL), To::Label(other));
            }
            self.asm.bytes(&[POPFQ]);
            self.helpers.count_jump(self.asm, jump, site, scope);
            self.follow(member, position);
            self.asm.bind(other);
        }
        words_deep(self.asm, 2);
        self.asm.bytes(&[POPFQ]);
        words_deep(self.asm, 1);
        self.asm.move_stack(RED_ZONE + 8);
        self.exit(jump.at, false, self.counted_instruction(jump.at));
        Ok(())
    }
}

/// `mov qword [word], value`
fn store(asm: &mut Asm, word: Place, value: u32) {
    asm.rip(&[0x48, 0xc7, 0x05], word, &value.to_le_bytes());
}

/// Counts the path in the register, and releases the record. No value in the record can lead it outside the table.
fn complete(a: &mut CodeAssembler, record: u64) -> Result<(), IcedError> {
    let [mut probe, mut found, mut done] = [(); 3].map(|()| a.create_label());
    a.lea(rsp, ptr(rsp - RED_ZONE))?;
    a.pushfq()?;
    [rax, rcx, rdx, rsi].into_iter().try_for_each(|register| a.push(register))?;
    a.mov(rsi, record)?;
    a.mov(rdx, qword_ptr(rsi + record::PATH))?;
    a.mov(rax, MULTIPLIER)?;
    a.imul_2(rax, rdx)?;
    a.shr(rax, 64 - record::INDEX_BITS - 4)?;
    a.and(eax, ((1 << record::INDEX_BITS) - 1) << 4)?;
    a.lea(rax, ptr(rsi + rax + record::TABLE))?;
    a.mov(ecx, record::MAX_PROBES)?;
    a.set_label(&mut probe)?;
    a.cmp(qword_ptr(rax), rdx)?;
    a.je(found)?;
    a.cmp(qword_ptr(rax), 0)?;
    a.je(found)?;
    a.add(rax, 16)?;
    a.sub(ecx, 1)?;
    a.jnz(probe)?;
    a.jmp(done)?;
    a.set_label(&mut found)?;
    a.mov(qword_ptr(rax), rdx)?;
    a.inc(qword_ptr(rax + 8))?;
    a.set_label(&mut done)?;
    a.inc(qword_ptr(rsi + record::COMPLETED))?;
    a.mov(qword_ptr(rsi + record::OWNER), 0)?;
    [rsi, rdx, rcx, rax].into_iter().try_for_each(|register| a.pop(register))?;
    a.popfq()?;
    a.lea(rsp, ptr(rsp + RED_ZONE))
}
