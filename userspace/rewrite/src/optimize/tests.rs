use iced_x86::IcedError;
use iced_x86::code_asm::*;
use reopt_image::Frame;

use super::*;
use crate::{BlockCount, Callee, Function, FunctionCounts, Program, decode};

const START: u64 = 0x40_0000;
const TABLE: u64 = 0x50_0000;

/// A program whose only constants are these bytes at `TABLE`.
struct Constants(Vec<u8>);

impl Program for Constants {
    fn callee(&mut self, address: u64) -> Callee {
        Callee { address, ..Callee::default() }
    }

    fn bound(&mut self, _: u64) -> Option<Callee> {
        None
    }

    fn constant(&mut self, at: u64, len: usize) -> Option<Vec<u8>> {
        (at == TABLE).then(|| self.0[..len.min(self.0.len())].to_vec())
    }

    fn may_copy_calls(&self) -> bool {
        true
    }
}

fn function(table: &[u64], write: impl FnOnce(&mut CodeAssembler) -> Result<(), IcedError>) -> Function {
    let mut a = CodeAssembler::new(64).unwrap();
    write(&mut a).unwrap();
    let (bytes, table) = (a.assemble(START).unwrap(), table.iter().flat_map(|it| it.to_le_bytes()).collect());
    decode(Frame::leaf(START..START + bytes.len() as u64), bytes, &[], &mut Constants(table)).unwrap()
}

/// All blocks have run but the `cold` ones, and each indirect jump has gone to the last.
fn optimized(function: Function, cold: &[usize]) -> Optimized {
    optimized_with(function, cold, &Options { dump: Some(Pass::Tables), ..Options::default() })
}

fn optimized_with(function: Function, cold: &[usize], options: &Options) -> Optimized {
    let (mut counts, last) = (FunctionCounts::default(), function.blocks.last().unwrap().start);
    for (_, block) in function.blocks.iter().enumerate().filter(|(index, _)| !cold.contains(index)) {
        counts.blocks.push(BlockCount { range: block.start..block.end, runs: 100, taken: 0 });
        counts.targets.insert(function.last(block).at, vec![(last, 100)]);
    }
    optimize(0x100_0000..0x110_0000, &[Unit::new(function, counts)], options).unwrap()
}

#[test]
fn a_patch_leads_back_from_where_cold_code_rejoins() {
    let diamond = || {
        function(&[], |a| {
            let mut merge = a.create_label();
            (0..3).try_for_each(|_| a.mov(rax, u64::MAX / 3))?;
            a.jz(merge).and(a.inc(eax)).and(a.set_label(&mut merge))?;
            a.mov(rcx, u64::MAX / 3).and(a.ret())
        })
    };
    assert_eq!(optimized(diamond(), &[]).sites, [START + 20]);
    assert_eq!(optimized(diamond(), &[1]).sites, [START + 20, START + 34]);
}

#[test]
fn a_table_is_not_copied_with_an_entry_that_is_no_address() {
    let is_copied = |second_entry: u64| {
        let switch = function(&[START + 16, second_entry], |a| {
            let mut case = a.create_label();
            a.cmp(rdi, 1).and(a.ja(case))?;
            a.mov(rax, qword_ptr(rdi * 8 + TABLE)).and(a.jmp(rax))?;
            a.set_label(&mut case).and(a.xor(eax, eax)).and(a.ret())
        });
        optimized(switch, &[]).dump.unwrap().contains("table-jump range-checked")
    };
    assert_eq!([START + 0x1000, 1 << 60].map(is_copied), [true, false]);
}

#[test]
fn on_skylake_no_jump_meets_a_boundary_with_its_comparison() {
    let meetings = |is_for_skylake: bool, filler: usize| {
        let chain = function(&[], |a| {
            let mut end = a.create_label();
            for step in 0..20 {
                (0..filler + step % 3).try_for_each(|_| a.cld())?;
                a.cmp(rdi, 1 << step).and(a.je(end)).and(a.call(START))?;
            }
            a.set_label(&mut end).and(a.ret())
        });
        let Fragment { base, bytes, code_len, .. } =
            optimized_with(chain, &[], &Options { is_for_skylake, disabled: vec![Pass::Inline], ..Options::default() })
                .fragment;
        let code: Vec<_> = iced_x86::Decoder::with_ip(64, &bytes[..code_len as usize], base, 0).into_iter().collect();
        let jumps = code.windows(2).filter(|pair| pair[1].flow_control() != iced_x86::FlowControl::Next);
        let start = |pair: &[iced_x86::Instruction]| pair[usize::from(!pair[1].is_jcc_short_or_near())].ip();
        jumps.filter(|pair| start(pair) / 32 != pair[1].next_ip() / 32).count()
    };
    assert!((0..32).map(|filler| meetings(false, filler)).sum::<usize>() > 100);
    assert_eq!((0..32).map(|filler| meetings(true, filler)).sum::<usize>(), 0);
}
