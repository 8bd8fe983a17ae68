//! The emitter's output, broken in many ways. The checker must catch each break, unless running it shows no harm.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use iced_x86::{Code, Decoder, DecoderOptions, Instruction, Mnemonic, Register};
use reopt_check::{Candidate, Flaw, Hint, HintKind};
use reopt_image::{Cfa, Frame, Handlers, Row};
use reopt_rewrite::loops::record;
use reopt_rewrite::optimize::Options;
use reopt_rewrite::{Fragment, SpanKind};

use crate::bench::Bench;
use crate::generate::generate;
use crate::program::{DATA, Emitted, Generated, candidate, regions};
use crate::runner::Mode;
use crate::{listing, seeds};

/// An instruction of the copy that ran.
struct Site<'a> {
    instruction: Instruction,
    hint: Hint,
    candidate: &'a mut Candidate,
    program: &'a Generated,
    rng: &'a mut Rng,
}

impl Site<'_> {
    fn bytes(&mut self) -> &mut [u8] {
        &mut self.candidate.bytes[(self.instruction.ip() - self.candidate.base) as usize..][..self.instruction.len()]
    }

    fn replace(&mut self, old: &[u8], new: &[u8]) -> Option<()> {
        (self.hint.kind != HintKind::Copied && self.bytes() == old).then(|| self.bytes().copy_from_slice(new))
    }

    /// Adds to the field that ends the instruction.
    fn shift_last(&mut self, len: usize, by: i64) {
        let bytes = self.bytes();
        let (start, mut field) = (bytes.len() - len, [0; 8]);
        field[..len].copy_from_slice(&bytes[start..]);
        bytes[start..].copy_from_slice(&i64::from_le_bytes(field).wrapping_add(by).to_le_bytes()[..len]);
    }

    /// The length of its displacement, if it is a direct jump, branch or call.
    fn displacement_len(&self) -> Option<usize> {
        (self.instruction.near_branch_target() != 0).then_some(if self.instruction.len() < 5 { 1 } else { 4 })
    }

    /// The word of the copy's constants that it reads.
    fn constant(&mut self) -> Option<&mut [u8]> {
        let offset = self.instruction.ip_rel_memory_address().wrapping_sub(self.candidate.base) as usize;
        self.candidate.bytes.get_mut(offset..)?.get_mut(..8).filter(|_| self.instruction.is_ip_rel_memory_operand())
    }

    fn hint_mut(&mut self, kind: HintKind, at: u64) -> Option<&mut Hint> {
        let offset = (at - self.candidate.base) as u32;
        self.candidate.hints.iter_mut().rfind(|hint| hint.offset == offset && hint.kind == kind)
    }
}

/// Each breaks the site, or returns `None` if it is of another kind.
type Break = fn(&mut Site) -> Option<()>;

const ALWAYS_WRONG: &[(&str, Break)] = &[
    ("a copied instruction is left out", |site| (site.hint.kind == HintKind::Copied).then(|| site.bytes().fill(0x90))),
    ("a copied operand is not relocated", |site| {
        let ends_in_field =
            matches!(site.instruction.code(), Code::Mov_r64_rm64 | Code::Add_rm64_r64 | Code::Lea_r64_m);
        let is_relative = site.hint.kind == HintKind::Copied && site.instruction.is_ip_rel_memory_operand();
        (ends_in_field && is_relative).then(|| site.shift_last(4, 8))
    }),
    ("a lock prefix is lost", |site| {
        (site.hint.kind == HintKind::Copied && site.instruction.has_lock_prefix()).then(|| site.bytes()[0] = 0x3e)
    }),
    ("a jump goes to itself", |site| {
        let distance = site.instruction.ip().wrapping_sub(site.instruction.near_branch_target()) as i64;
        let len = site
            .displacement_len()
            .filter(|_| site.instruction.mnemonic() == Mnemonic::Jmp && site.hint.original != 0)?;
        site.shift_last(len, distance);
        Some(())
    }),
    ("a call becomes a jump", |site| (site.instruction.code() == Code::Call_rel32_64).then(|| site.bytes()[0] = 0xe9)),
    ("a probe steps into the red zone", |site| site.replace(b"\x48\x8d\x64\x24\x80", b"\x48\x8d\x64\x24\x88")),
    ("a probe borrows a word of the red zone", |site| site.replace(b"\x48\x89\x44\x24\xf8", b"\x48\x89\x44\x24\xf0")),
    ("a miss does not put the pointer back", |site| site.replace(b"\x48\x89\x0c\x24", b"\x48\x89\x04\x24")),
    ("an inlined return drops too much", |site| site.replace(b"\x48\x8d\x64\x24\x08", b"\x48\x8d\x64\x24\x10")),
    ("a counter lies in the program's data", |site| {
        let distance = (site.program.base + DATA).wrapping_sub(site.instruction.ip_rel_memory_address()) as i64;
        let is_counter = site.instruction.code() == Code::Inc_rm64 && site.instruction.is_ip_rel_memory_operand();
        (site.hint.kind != HintKind::Copied && is_counter && site.hint.original != 0)
            .then(|| site.shift_last(4, distance))
    }),
    ("the lookup routine overwrites a register", |site| site.replace(b"\x48\x89\xc1", b"\x48\x89\xc7")),
    ("a path's index leaves its table", |site| site.replace(b"\x25\xf0\x1f\0\0", b"\x25\xf0\xff\xff\0")),
    ("the search for a path has no bound", |site| {
        (site.hint.original != 0).then(|| site.replace(b"\xb9\x10\0\0\0", b"\xb9\0\0\0\0"))?
    }),
    ("an inlined call pushes another address", |site| {
        let is_push = site.instruction.mnemonic() == Mnemonic::Push;
        site.constant().filter(|_| is_push).map(|word| word[1] ^= 1)
    }),
    ("a guard compares with another address", |site| {
        let is_compare = site.instruction.mnemonic() == Mnemonic::Cmp;
        site.constant().filter(|_| is_compare).map(|word| word[1] ^= 1)
    }),
    ("a far pointer is wrong", |site| {
        let is_transfer = matches!(site.instruction.mnemonic(), Mnemonic::Call | Mnemonic::Jmp);
        site.constant().filter(|_| is_transfer).map(|word| word[0] ^= 3)
    }),
    ("a table's guard admits more than the table", |site| {
        let is_guard = site.hint.kind == HintKind::Stands && site.instruction.op0_register().is_gpr64();
        (is_guard && site.instruction.code() == Code::Cmp_rm64_imm8).then(|| *site.bytes().last_mut().unwrap() = 0xff)
    }),
    ("a call through a pointer stands for nothing", |site| {
        let is_call = site.bytes() == b"\xff\x54\x24\xf8";
        site.hint_mut(HintKind::Stands, site.instruction.ip()).filter(|_| is_call).map(|hint| hint.kind = HintKind::Own)
    }),
    ("a return point names another original", |site| {
        site.hint_mut(HintKind::Return, site.instruction.next_ip()).map(|hint| hint.original += 1)
    }),
    ("a way in names another original", |site| {
        site.hint_mut(HintKind::Copied, site.instruction.ip()).map(|hint| hint.original += 1)
    }),
    ("a leaf names another return address", |site| {
        site.hint_mut(HintKind::Unpushed, site.instruction.ip()).map(|hint| hint.original += 1)
    }),
    ("a leaf names another instruction", |site| {
        site.hint_mut(HintKind::Leaf, site.instruction.ip()).map(|hint| hint.original += 1)
    }),
    ("a way out lies in a leaf", |site| {
        let original = site.hint_mut(HintKind::Leaf, site.instruction.ip())?.original;
        let hint = site.hint_mut(HintKind::Unpushed, site.instruction.ip())?;
        (hint.kind, hint.original) = (HintKind::Copied, original);
        Some(())
    }),
    ("a prefetch reads beyond its page", |site| {
        let is_mask = site.instruction.code() == Code::And_rm32_imm32 && site.instruction.immediate32() > 0xff0;
        (is_mask && site.hint.kind == HintKind::Own && site.instruction.immediate32() < 0x1000)
            .then(|| site.shift_last(4, 1))
    }),
    ("a prefetch reads before its loop has", |site| {
        let is_touch = site.instruction.mnemonic() == Mnemonic::Cmp && site.instruction.memory_base().is_gpr64();
        let is_ours = site.hint.kind == HintKind::Stands && site.instruction.memory_base() != Register::RSP;
        (is_touch && is_ours).then(|| site.bytes().fill(0x90))
    }),
    ("a prefetch becomes a load", |site| {
        let is_prefetch = site.instruction.mnemonic() == Mnemonic::Prefetcht0;
        let opcode = site.bytes().iter().position(|&byte| byte == 0x18).filter(|_| is_prefetch)?;
        site.bytes()[opcode] = 0xb6;
        Some(())
    }),
    ("a way out lies in the middle of a probe", |site| {
        let is_own = site.hint.kind == HintKind::Own && site.hint.original != 0;
        let is_pop = is_own && site.instruction.mnemonic() == Mnemonic::Pop;
        site.hint_mut(HintKind::Own, site.instruction.ip()).filter(|_| is_pop).map(|hint| hint.kind = HintKind::Stands)
    }),
];

const MOSTLY_WRONG: &[(&str, Break)] = &[
    ("a branch is inverted", |site| {
        let opcode = usize::from(site.instruction.len() > 2);
        (site.instruction.is_jcc_short_or_near() && site.hint.is_entry).then(|| site.bytes()[opcode] ^= 1)
    }),
    ("a transfer misses its target", |site| {
        let (len, by) = (site.displacement_len().filter(|_| site.hint.original != 0)?, site.rng.i64(1..24));
        site.shift_last(len, by);
        Some(())
    }),
    ("a probe restores another register", |site| site.replace(b"\x58", b"\x5a")),
    ("a probe overwrites live flags", |site| site.replace(b"\x48\x8d\x40\x01", b"\x48\x83\xc0\x01")),
    ("a guard restores the flags without the overflow flag", |site| site.replace(b"\x04\x7f", b"\x04\x7e")),
    ("a table is read one entry further on", |site| {
        let entry = site.instruction.memory_index_scale().into();
        (site.hint.kind == HintKind::Stands && site.instruction.memory_displ_size() >= 4 && entry >= 4)
            .then(|| site.shift_last(4, entry))
    }),
    ("a jump's register is not rebuilt", |site| {
        let is_repair = site.instruction.code() == Code::Lea_r64_m && site.instruction.memory_base() == Register::RIP;
        (is_repair && site.hint.kind == HintKind::Own).then(|| site.bytes().fill(0x90))
    }),
    ("a pointer is first read below the red zone", |site| {
        let is_touch = site.hint.kind == HintKind::Stands && site.instruction.mnemonic() == Mnemonic::Cmovo;
        is_touch.then(|| site.bytes().fill(0x90))
    }),
    // Where the pointer is known, these two decide nothing.
    ("a path compares only one half of a jump's target", |site| {
        let is_upper = site.hint.kind == HintKind::Own && site.bytes().starts_with(b"\x81\x7c\x24\x0c");
        is_upper.then(|| site.bytes().fill(0x90))
    }),
    ("a guard compares only one half of a pointer", |site| {
        let is_guard = site.instruction.code() == Code::Cmp_r64_rm64 && site.constant().is_some();
        is_guard.then(|| site.bytes()[0] &= !8)
    }),
    ("a guard gives a register another value", |site| {
        let is_move = matches!(site.instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Lea);
        let is_ours = site.hint.kind == HintKind::Own && site.hint.is_carried;
        (is_move && is_ours).then(|| *site.bytes().last_mut().unwrap() ^= 1)
    }),
    ("a guard computes other flags", |site| {
        let is_test = matches!(site.instruction.mnemonic(), Mnemonic::Test | Mnemonic::Cmp)
            && (site.instruction.op1_register().is_gpr() || site.instruction.op0_register().is_gpr8());
        let is_light = site.candidate.hints.iter().any(|hint| hint.is_carried);
        (is_test && is_light && site.hint.kind == HintKind::Own).then(|| *site.bytes().last_mut().unwrap() ^= 1)
    }),
    ("a bit is flipped", |site| {
        let (byte, bit) = (site.rng.usize(..site.instruction.len()), site.rng.u8(..8));
        // The lookup routine's hashing is outside the proof.
        (site.hint.original != 0).then(|| site.bytes()[byte] ^= 1 << bit)
    }),
];

/// For each kind of break: how many were tried, and how many caught.
type Tally = BTreeMap<&'static str, (u64, u64)>;

fn try_breaks(bench: &mut Bench, emitted: &Emitted, entry: u64, rng: &mut Rng, tally: &mut Tally) {
    let (program, whole) = (bench.program, &emitted.candidate);
    let ran: BTreeSet<u64> = bench.run("unbroken", entry, Mode::Stepped).into_iter().collect();
    let mut ran: Vec<u64> = ran.range(whole.base..whole.base + u64::from(whole.code_len)).copied().collect();
    let kinds = ALWAYS_WRONG.iter().map(|kind| (kind, false)).chain(MOSTLY_WRONG.iter().map(|kind| (kind, true)));
    for (&(name, apply), may_be_harmless) in kinds {
        rng.shuffle(&mut ran);
        let (mut broken, mut left) = (emitted.clone(), if name == "a bit is flipped" { 24 } else { 2 });
        for &at in &ran {
            let offset = (at - whole.base) as u32;
            let instruction = Decoder::with_ip(64, &whole.bytes[offset as usize..], at, DecoderOptions::NONE).decode();
            let hint = whole.hints[whole.hints.partition_point(|hint| hint.offset <= offset) - 1];
            if left == 0
                || apply(&mut Site { instruction, hint, candidate: &mut broken.candidate, program, rng }).is_none()
            {
                continue;
            }
            let is_caught = !program.check(&broken).is_empty();
            if !is_caught {
                assert!(
                    may_be_harmless,
                    "seed {}: {name} at {at:x}\n{}",
                    program.seed,
                    listing(&program.code, program.base, whole, at)
                );
                bench.load(&broken);
                bench.set_window(true, 1 << 40);
                bench.run(
                    &format!("{name} at {at:x}\n{}", listing(&program.code, program.base, &broken.candidate, at)),
                    entry,
                    Mode::Free,
                );
            }
            let (tried, caught) = tally.entry(name).or_default();
            (*tried, *caught, broken, left) = (*tried + 1, *caught + u64::from(is_caught), emitted.clone(), left - 1);
        }
    }
}

#[test]
fn broken_code_is_caught() {
    let mut tally = Tally::new();
    for seed in seeds().step_by(2) {
        let (program, mut rng) = (generate(seed), Rng::with_seed(seed));
        let mut bench = Bench::new(&program, &mut rng);
        let functions = bench.functions();
        let mut copy = program.instrument([&[], &functions], false);
        bench.load_instrumented(&copy);
        bench.set_window(true, 1 << 40);
        try_breaks(&mut bench, &copy.parts[1].1, copy.starts[&program.entry()], &mut rng, &mut tally);

        let (paths, records) = program.paths(&functions, &regions(&functions, |f| bench.counts(f)), &mut copy, false);
        bench.load_instrumented(&copy);
        bench.load(&paths);
        bench.patch(&paths);
        bench.set_window(true, 1 << 40);
        records.iter().for_each(|record| bench.runner.write_word(record + record::LEFT, 1 << 20));
        try_breaks(&mut bench, &paths, copy.starts[&program.entry()], &mut rng, &mut tally);

        let options = Options { stalls: bench.stalls_everywhere(), ..Options::default() };
        let (fragment, emitted) = program.optimize(bench.functions(), |f| bench.counts(f), &options);
        bench.load(&emitted);
        try_breaks(&mut bench, &emitted, fragment.map().way_in(program.entry()).unwrap(), &mut rng, &mut tally);
    }
    tally.iter().for_each(|(name, (tried, caught))| println!("{name}: caught {caught} of {tried}"));
    for (name, _) in ALWAYS_WRONG.iter().chain(MOSTLY_WRONG).filter(|_| seeds().count() >= 20) {
        assert!(tally.get(name).is_some_and(|&(tried, caught)| caught * 2 > tried), "{name}: {:?}", tally.get(name));
    }
}

fn change_rows(frame: &mut Frame, change: fn(&mut Row)) {
    frame.rows.iter_mut().for_each(|(_, row)| change(Arc::make_mut(row)));
}

fn handlers(frame: &mut Frame) -> &mut Handlers {
    frame.handlers.as_mut().unwrap()
}

/// The emitter is given a wrong idea of one function's unwind data.
#[test]
fn broken_unwind_data_is_caught_and_blamed_on_its_function() {
    type Change = fn(&mut Frame);
    let rows: [Change; 5] = [
        |frame| change_rows(frame, |row| row.cfa = Cfa::Register { register: 3, offset: 8 }),
        |frame| change_rows(frame, |row| row.saved.retain(|(register, _)| *register == 16)),
        |frame| change_rows(frame, |row| row.args_size = 16),
        |frame| frame.rows[1].0 += 1,
        |frame| frame.rows.truncate(1),
    ];
    let exceptions: [Change; 8] = [
        |frame| frame.personality = None,
        |frame| frame.handlers = None,
        |frame| handlers(frame).landing_base += 1,
        |frame| handlers(frame).types.as_mut().unwrap().entries[0] += 8,
        |frame| handlers(frame).types.as_mut().unwrap().lists[0] = 2,
        |frame| handlers(frame).actions[0] = 2,
        |frame| handlers(frame).call_sites.clear(),
        |frame| handlers(frame).call_sites.iter_mut().for_each(|site| site.action ^= 1),
    ];
    let has_both = |frame: &Frame| {
        let is_long = |site: &reopt_image::CallSite| site.landing_offset != 0 && site.range.end - site.range.start > 32;
        frame.rows.len() > 1 && frame.handlers.as_ref().is_some_and(|handlers| handlers.call_sites.iter().any(is_long))
    };
    let mut functions = 0;
    for program in (0..8).map(generate) {
        let (mut fragment, emitted) = program.instrument([&program.decode(&[]), &[]], false).parts.swap_remove(0);
        // A function comes up again for its code that is out of line.
        let first = |frame: &Frame| fragment.frames.iter().position(|it| it.range == frame.range).unwrap();
        for index in program.frames.iter().map(first).collect::<Vec<_>>() {
            let right = fragment.frames[index].clone();
            for (number, change) in rows.iter().chain(&exceptions).enumerate().filter(|_| has_both(&right)) {
                change(Arc::make_mut(&mut fragment.frames[index]));
                let faults = program.check(&with_tables_of(&fragment, &emitted));
                let flaws: Vec<_> =
                    faults.iter().map(|fault| (fault.function, matches!(fault.flaw, Flaw::Row(_)))).collect();
                assert_eq!(flaws, [(Some(right.range.start), number < rows.len())], "change {number}: {faults:x?}");
                fragment.frames[index] = right.clone();
                functions += 1;
            }
        }
    }
    assert!(functions > 0);
}

fn with_tables_of(fragment: &Fragment, emitted: &Emitted) -> Emitted {
    let Candidate { tables, eh_frame_hdr, .. } = candidate(fragment).unwrap();
    Emitted { candidate: Candidate { tables, eh_frame_hdr, ..emitted.candidate.clone() }, ..emitted.clone() }
}

#[test]
fn a_row_that_ignores_a_probes_stack_is_caught() {
    let program = generate(0);
    let (mut fragment, emitted) = program.instrument([&program.decode(&[]), &[]], true).parts.swap_remove(0);
    let is_deep = |(index, (span, end)): (usize, (&reopt_rewrite::Span, u32))| {
        let counts_from_rsp =
            matches!(fragment.frames[span.frame as usize].row_at(span.original).cfa, Cfa::Register { register: 7, .. });
        (matches!(span.kind, SpanKind::Probe { stack: 1.. }) && span.offset < end && counts_from_rsp).then_some(index)
    };
    let deep: Vec<usize> = fragment.extents().enumerate().filter_map(is_deep).take(100).collect();
    assert!(deep.len() > 20);
    for index in deep {
        let right = std::mem::replace(&mut fragment.spans[index].kind, SpanKind::Probe { stack: 0 });
        let is_routine = fragment.spans[index].original == 0;
        let faults = program.check(&with_tables_of(&fragment, &emitted));
        assert!(
            faults.iter().any(|fault| if is_routine {
                fault.flaw == Flaw::Lookup
            } else {
                matches!(fault.flaw, Flaw::Row(_))
            }),
            "span {index}"
        );
        fragment.spans[index].kind = right;
    }
}

#[test]
fn every_change_to_the_search_table_is_caught() {
    for program in (0..4).map(generate) {
        let emitted = program.instrument([&program.decode(&[]), &[]], false).parts.swap_remove(0).1;
        let header = (emitted.candidate.eh_frame_hdr - emitted.candidate.tables_at) as usize;
        let entries = usize::from(emitted.candidate.tables[header + 8]);
        assert!(entries > program.frames.len());
        for offset in header..header + 12 + 8 * entries {
            let mut broken = emitted.clone();
            broken.candidate.tables[offset] ^= 0x14;
            assert!(!program.check(&broken).is_empty(), "byte {}", offset - header);
        }
    }
}
