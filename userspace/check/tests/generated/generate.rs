//! Seeded random programs that end, and whose result depends on every flag and register that they read.

use std::sync::Arc;

use fastrand::Rng;
use iced_x86::code_asm::*;
use iced_x86::{BlockEncoderOptions, Code, IcedError, Instruction, MemoryOperand, Register};
use reopt_image::{CallSite, Cfa, Frame, Handlers, Personality, RBP, RSP, Row, Rule, Types};

use crate::program::{ARRAY, ARRAY_LEN, CONSTANTS, DATA, FAR, Generated, WRITABLE_SLOT};

type Done = Result<(), IcedError>;

/// r15 accumulates results, and rbp is a frame pointer.
const REGISTERS: [AsmRegister64; 13] = [rax, rdx, rsi, rdi, r8, r9, r10, r11, rcx, rbx, r12, r13, r14];
/// Roughly the instructions that a whole program may run.
const BUDGET: u64 = 4000;
/// The first part of the data is for random loads and stores.
const VARIABLES: u64 = 256;

/// A function's labels, until addresses are known.
struct Shape {
    start: CodeLabel,
    end: CodeLabel,
    rows: Vec<(CodeLabel, Row)>,
    /// Between its outermost statements.
    marks: Vec<CodeLabel>,
    cost: u64,
}

struct Generator {
    a: CodeAssembler,
    rng: Rng,
    base: u64,
    /// No instruction holds an absolute address, and a table of offsets cannot be read on into one of pointers.
    is_movable: bool,
    /// Callees first.
    shapes: Vec<Shape>,
    /// Each table's address, its targets, and whether it holds offsets.
    tables: Vec<(u64, Vec<CodeLabel>, bool)>,
    next_constant: u64,
    next_variable: u64,
    stub: CodeLabel,
    trigger: CodeLabel,
    writable_stub: CodeLabel,
    may_call: bool,
    /// How often the statement being generated runs in one call, and what that call has cost so far and may cost.
    repeats: u64,
    cost: u64,
    budget: u64,
}

fn low32(register: AsmRegister64) -> Register {
    Register::from(register).full_register32()
}

fn low8(register: AsmRegister64) -> Register {
    let number = Register::from(register).number() as u32;
    Register::AL + if number < 4 { number } else { number + 4 }
}

fn rip(at: u64) -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RIP, at as i64)
}

/// Bases at which addresses do and do not fit in an immediate of four bytes.
pub const LOW: u64 = 0x4000_0000;
pub const HIGH: u64 = 0x1234_5000_0000;

pub fn generate(seed: u64) -> Generated {
    let is_low = Rng::with_seed(seed).u8(..3) == 0;
    build(seed, if is_low { LOW } else { HIGH }, false)
}

/// Its code is the same at every base.
pub fn generate_at(seed: u64, base: u64) -> Generated {
    build(seed, base, true)
}

fn build(seed: u64, base: u64, is_movable: bool) -> Generated {
    let (mut rng, mut a) = (Rng::with_seed(seed), CodeAssembler::new(64).unwrap());
    // The first number chooses the usual base.
    rng.u8(..3);
    let (stub, trigger, writable_stub) = (a.create_label(), a.create_label(), a.create_label());
    let (shapes, tables, next_constant, next_variable) = (Vec::new(), Vec::new(), base + CONSTANTS + 8, VARIABLES);
    let (may_call, repeats, cost, budget) = Default::default();
    let generator = Generator {
        a,
        rng,
        base,
        is_movable,
        shapes,
        tables,
        next_constant,
        next_variable,
        stub,
        trigger,
        writable_stub,
        may_call,
        repeats,
        cost,
        budget,
    };
    generator.program(seed).unwrap()
}

impl Generator {
    fn program(mut self, seed: u64) -> Result<Generated, IcedError> {
        self.stub = self.here()?;
        self.a.endbr64()?;
        self.add(Instruction::with1(Code::Jmp_rm64, rip(self.base + CONSTANTS)))?;
        self.trigger = self.here()?;
        self.a.db(&[0x90, 0xc3])?;
        self.writable_stub = self.here()?;
        self.add(Instruction::with1(Code::Jmp_rm64, rip(self.base + WRITABLE_SLOT)))?;
        let count = self.rng.usize(4..9);
        (1..=count).try_for_each(|number| self.function(number == count))?;

        let assembled = self.a.assemble_options(self.base, BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS)?;
        let at = |label: &CodeLabel| assembled.label_ip(label).unwrap();
        let mut constants = FAR.to_le_bytes().to_vec();
        for (table, targets, holds_offsets) in &self.tables {
            constants.resize((table - self.base - CONSTANTS) as usize, if self.is_movable { 0x80 } else { 0 });
            for target in targets.iter().map(at) {
                let (entry, len) = if *holds_offsets { (target.wrapping_sub(*table), 4) } else { (target, 8) };
                constants.extend(&entry.to_le_bytes()[..len]);
            }
        }
        let mut frames = Vec::new();
        for (index, shape) in self.shapes.iter().enumerate() {
            let mut frame = Frame::leaf(at(&shape.start)..at(&shape.end));
            frame.rows.extend(shape.rows.iter().map(|(from, row)| (at(from), Arc::new(row.clone()))));
            if self.rng.bool() && index != 1 {
                let (start, marks): (_, Vec<u64>) = (frame.range.start, shape.marks.iter().map(at).collect());
                let sites = marks.windows(2).filter_map(|pair| {
                    let landing_offset = self.rng.choice([0, marks[0] - start, pair[1] - start])?;
                    let site =
                        CallSite { range: pair[0]..pair[1], landing_offset, action: self.rng.choice([0, 1, 3])? };
                    (self.rng.u8(..4) > 0).then_some(site)
                });
                let types = Some(Types { encoding: 0x9b, entries: vec![self.base + CONSTANTS, 0], lists: vec![1, 0] });
                let actions = vec![1, 0, 2, 0x7d];
                frame.handlers = Some(Handlers { landing_base: start, types, call_sites: sites.collect(), actions });
                frame.personality = Some(Personality { address: self.base + DATA, indirect: true });
            }
            frames.push(frame);
        }
        let (stub, trigger) = (at(&self.stub), at(&self.trigger));
        Ok(Generated { seed, base: self.base, code: assembled.inner.code_buffer, constants, frames, stub, trigger })
    }

    fn add(&mut self, instruction: Result<Instruction, IcedError>) -> Done {
        self.a.add_instruction(instruction?)
    }

    fn bind(&mut self, label: &mut CodeLabel) -> Done {
        self.a.set_label(label)?;
        self.a.zero_bytes()
    }

    fn here(&mut self) -> Result<CodeLabel, IcedError> {
        let mut label = self.a.create_label();
        self.bind(&mut label).map(|()| label)
    }

    fn registers<const N: usize>(&mut self) -> [AsmRegister64; N] {
        let mut all = REGISTERS;
        self.rng.shuffle(&mut all);
        std::array::from_fn(|index| all[index])
    }

    fn variable(&mut self) -> MemoryOperand {
        rip(self.base + DATA + self.rng.u64(..(VARIABLES - 32) / 8) * 8)
    }

    /// A word that nothing else uses.
    fn private_word(&mut self) -> u64 {
        self.next_variable += 8;
        assert!(DATA + self.next_variable <= WRITABLE_SLOT);
        self.base + DATA + self.next_variable - 8
    }

    /// Makes the result depend on `register`, and changes no flag.
    fn fold(&mut self, register: AsmRegister64) -> Done {
        self.a.lea(r15, r15 + r15 * 8)?;
        self.a.lea(r15, r15 + register)
    }

    fn function(&mut self, is_main: bool) -> Done {
        let (start, mut rows, mut row) = (self.here()?, Vec::new(), Row::at_entry());
        // The second is one that can do without its return address.
        let is_leaf = self.shapes.len() == 1;
        let is_small = is_leaf || (!is_main && self.rng.u8(..3) == 0);
        (self.repeats, self.cost, self.budget) = (1, 0, if is_main { BUDGET } else { BUDGET / 16 });
        self.may_call = !is_small;
        if self.rng.u8(..4) == 0 {
            self.a.endbr64()?;
        }
        // Only a callee that overwrites the flags can be called through a guard.
        if self.rng.u8(..3) > 0 {
            self.a.cmp(r15, rax)?;
        }
        let frame = if is_small { 0 } else { self.rng.u8(..3) };
        if frame > 0 {
            self.a.push(rbp)?;
            row.cfa = Cfa::Register { register: RSP, offset: 16 };
            row.saved.insert(0, (RBP, Rule::Offset(-16)));
            rows.push((self.here()?, row.clone()));
        }
        if frame == 2 {
            self.a.mov(rbp, rsp)?;
            row.cfa = Cfa::Register { register: RBP, offset: 16 };
            rows.push((self.here()?, row.clone()));
            self.a.lea(rsp, rsp - 32)?;
        }
        let (mut marks, mut fatal) = (vec![self.here()?], self.a.create_label());
        for _ in 0..if is_small { self.rng.u8(1..3) } else { self.rng.u8(3..7) } {
            match is_main {
                true => self.repeat(3)?,
                false if is_leaf && self.rng.u8(..4) > 0 => self.simple().and_then(|()| self.choice(0))?,
                false => self.statement(if is_small { 1 } else { 3 })?,
            }
            marks.push(self.here()?);
        }
        let can_die = !is_small && self.rng.u8(..4) == 0;
        if can_die {
            self.a.cmp(rax, rax)?;
            self.a.jne(fatal)?;
        }
        match frame {
            2 => self.a.leave()?,
            1 => self.a.pop(rbp)?,
            _ => {}
        }
        rows.push((self.here()?, Row::at_entry()));
        if is_leaf { self.a.ret() } else { self.leave() }?;
        if can_die {
            self.bind(&mut fatal)?;
            rows.push((fatal, row));
            self.a.call(self.stub)?;
        }
        let end = self.here()?;
        self.a.db(&[0xcc; 3][..self.rng.usize(..4)])?;
        rows.retain(|_| frame > 0);
        self.shapes.push(Shape { start, end, rows, marks, cost: self.cost + 8 });
        Ok(())
    }

    /// A return, or some kind of tail call.
    fn leave(&mut self) -> Done {
        let ([register], callee) = (self.registers(), self.callee());
        match self.rng.u8(..12) {
            0 => return self.a.jmp(callee),
            1 | 5 => {
                self.a.lea(register, ptr(callee))?;
                let (pointer, is_direct) = (self.private_word(), self.rng.bool());
                self.add(Instruction::with2(Code::Mov_rm64_r64, rip(pointer), Register::from(register)))?;
                if !is_direct {
                    self.add(Instruction::with2(Code::Lea_r64_m, Register::from(register), rip(pointer)))?;
                }
                self.before_transfer([register; 2])?;
                return if is_direct { self.a.jmp(register) } else { self.a.jmp(qword_ptr(register)) };
            }
            2 => self.branch(callee)?,
            3 | 4 => return self.add(Instruction::with1(Code::Jmp_rm64, self.slot_like(callee))),
            _ => {}
        }
        self.a.ret()
    }

    fn callee(&mut self) -> CodeLabel {
        let affordable = self.shapes.iter().filter(|shape| self.cost + shape.cost * self.repeats <= self.budget);
        let (label, cost) = match self.rng.choice(affordable.collect::<Vec<_>>()) {
            Some(shape) if shape.start == self.shapes[0].start && self.rng.bool() => {
                (self.writable_stub, shape.cost + 4)
            }
            Some(_) if self.shapes.len() > 1 && self.rng.u8(..4) == 0 => (self.shapes[1].start, self.shapes[1].cost),
            Some(shape) if self.rng.u8(..8) > 0 => (shape.start, shape.cost),
            _ => (self.stub, 4),
        };
        self.cost += cost * self.repeats;
        label
    }

    /// The writable slot where `callee` is its stub, or else the constant one.
    fn slot_like(&self, callee: CodeLabel) -> MemoryOperand {
        rip(self.base + if callee == self.writable_stub { WRITABLE_SLOT } else { CONSTANTS })
    }

    /// On whatever the flags hold.
    fn branch(&mut self, to: CodeLabel) -> Done {
        type A = CodeAssembler;
        let all = [
            A::jo,
            A::jno,
            A::jb,
            A::jae,
            A::je,
            A::jne,
            A::jbe,
            A::ja,
            A::js,
            A::jns,
            A::jp,
            A::jnp,
            A::jl,
            A::jge,
            A::jle,
            A::jg,
        ];
        all[self.rng.usize(..all.len())](&mut self.a, to)
    }

    fn block(&mut self, depth: u8) -> Done {
        (0..self.rng.u8(1..4)).try_for_each(|_| self.statement(depth))
    }

    fn statement(&mut self, depth: u8) -> Done {
        self.cost += 3 * self.repeats;
        let depth = if self.cost > self.budget + self.budget / 2 { 0 } else { depth };
        match self.rng.u8(..if depth == 0 { 10 } else { 20 }) {
            0..=2 if self.may_call => self.call(),
            0..=9 => self.simple(),
            10..=13 => self.choice(depth - 1),
            14 if self.repeats < 24 => self.repeat(depth - 1),
            15 | 18 if self.repeats < 48 => self.gather(),
            14..=17 => self.switch(depth - 1),
            _ => self.red_zone(depth - 1),
        }
    }

    fn simple(&mut self) -> Done {
        let ([x, y], variable) = (self.registers(), self.variable());
        let (first, second) = (Register::from(x), Register::from(y));
        match self.rng.u8(..22) {
            0 => self.a.add(x, r15)?,
            1 => self.a.sub(x, y)?,
            2 => self.a.cmp(x, r15)?,
            3 => self.a.xor(x, r15)?,
            4 => self.a.adc(x, y)?,
            5 => self.a.inc(x)?,
            6 => self.a.mov(x, self.rng.u64(..))?,
            7 => self.a.cmovl(x, y)?,
            8..=10 => {
                let code =
                    self.rng.choice([Code::Seto_rm8, Code::Setb_rm8, Code::Sete_rm8, Code::Sets_rm8, Code::Setp_rm8]);
                self.add(Instruction::with1(code.unwrap(), low8(x)))?;
            }
            // With a count of zero, these keep the flags or the destination.
            11 => {
                self.a.mov(ecx, self.rng.u32(..2))?;
                self.a.shl(x, cl)?;
            }
            12 => {
                self.a.mov(y, self.rng.u64(..2))?;
                self.a.bsf(x, y)?;
                self.a.cmp(x, y)?;
            }
            13 => self.add(Instruction::with2(Code::Mov_r64_rm64, first, variable))?,
            14 => self.add(Instruction::with2(Code::Add_rm64_r64, variable, second))?,
            15 => self.add(Instruction::with2(Code::Sbb_rm64_imm32, variable, 0x1234_5678))?,
            16 => self.add(Instruction::with2(Code::Lea_r64_m, first, variable))?,
            17 if is_x86_feature_detected!("avx2") => {
                self.add(Instruction::with3(Code::VEX_Vpshufd_ymm_ymmm256_imm8, Register::YMM1, variable, 0x1b))?;
                self.a.vpaddq(ymm0, ymm0, ymm1)?;
                self.a.vmovq(x, xmm0)?;
            }
            // As glibc does when there is one thread.
            18 => {
                let mut unlocked = self.a.create_label();
                self.branch(unlocked)?;
                self.a.db(&[0xf0])?;
                self.bind(&mut unlocked)?;
                self.add(Instruction::with2(Code::Xadd_rm64_r64, variable, first))?;
            }
            19 => self.a.db(&[0x0f, 0x1f, 0x44, 0, 0])?,
            20 => self.a.cmc()?,
            _ => self.a.lea(x, y + r15 * 2 + 77)?,
        }
        if self.rng.bool() { self.fold(x) } else { Ok(()) }
    }

    fn choice(&mut self, depth: u8) -> Done {
        let (mut other, mut end) = (self.a.create_label(), self.a.create_label());
        match self.rng.u8(..4) {
            0 => {
                self.a.test(r15, 0x1f0)?;
                self.a.jnz(other)?;
            }
            _ => self.branch(other)?,
        }
        self.block(depth)?;
        let has_else = self.rng.bool();
        if has_else {
            self.a.jmp(end)?;
        }
        self.bind(&mut other)?;
        if has_else {
            self.block(depth)?;
        }
        self.bind(&mut end)
    }

    fn repeat(&mut self, depth: u8) -> Done {
        let (counter, times) = (rip(self.private_word()), self.rng.i32(2..7));
        self.add(Instruction::with2(Code::Mov_rm64_imm32, counter, times))?;
        let head = self.here()?;
        self.repeats *= times as u64;
        self.block(depth)?;
        self.repeats /= times as u64;
        let kind = self.rng.u8(..3);
        if kind == 0 {
            self.add(Instruction::with1(Code::Dec_rm64, counter))?;
            return self.a.jnz(head);
        }
        // These two keep the flags live around the loop.
        let (mut again, mut end) = (self.a.create_label(), self.a.create_label());
        self.add(Instruction::with2(Code::Mov_r64_rm64, Register::RCX, counter))?;
        if kind == 1 {
            self.a.loop_(again)?;
            self.a.jmp(end)?;
        } else {
            self.a.lea(rcx, rcx - 1)?;
            self.a.jrcxz(end)?;
        }
        self.bind(&mut again)?;
        self.add(Instruction::with2(Code::Mov_rm64_r64, counter, Register::RCX))?;
        self.a.jmp(head)?;
        self.bind(&mut end)
    }

    /// A loop that walks to an end of the array, and loads from where its elements say.
    fn gather(&mut self) -> Done {
        let [next, left, element, table, mask] = self.registers();
        let (times, stride) = (self.rng.i32(3..8), self.rng.choice([8, 8, 24, -8, 256]).unwrap());
        let first = if stride < 0 { -stride * (times - 1) } else { ARRAY_LEN as i32 - 8 - stride * (times - 1) };
        let (array, word) = (self.base + ARRAY, rip(self.private_word()));
        self.cost += 10 * times as u64 * self.repeats;
        self.add(Instruction::with2(Code::Lea_r64_m, Register::from(next), rip(array + first as u64)))?;
        self.add(Instruction::with2(Code::Mov_rm64_imm32, word, 0xff))?;
        self.add(Instruction::with2(Code::Mov_r64_rm64, Register::from(mask), word))?;
        self.a.mov(left, times as u64)?;
        let head = self.here()?;
        match self.rng.u8(..3) {
            0 => self.a.movzx(element, word_ptr(next))?,
            1 => self.a.xor(element, qword_ptr(next))?,
            _ => self.a.mov(element, qword_ptr(next))?,
        }
        match self.rng.u8(..4) {
            0 => self.a.imul_3(element, element, 0x1234_5677)?,
            1 => self.a.shr(element, 3)?,
            2 => self.a.bswap(element)?,
            _ => {}
        }
        match self.rng.u8(..3) {
            0 => self.add(Instruction::with2(Code::And_r64_rm64, Register::from(element), word))?,
            1 => self.a.and(element, mask)?,
            _ => self.a.and(element, 0xff)?,
        }
        self.add(Instruction::with2(Code::Lea_r64_m, Register::from(table), rip(array)))?;
        self.a.add(r15, qword_ptr(table + element * 8))?;
        if self.rng.bool() {
            self.a.add(next, stride)?;
        } else {
            self.a.mov(table, i64::from(stride))?;
            self.a.add(next, table)?;
        }
        self.a.dec(left)?;
        self.a.jnz(head)
    }

    /// What a guard can compute again: copies, constants, and the flags of arithmetic on registers.
    fn before_transfer(&mut self, kept: [AsmRegister64; 2]) -> Done {
        for _ in 0..self.rng.u8(..6) {
            let [x, y] = self.registers();
            let x = self.rng.choice([x, rax, rcx, rdx, rsi, rdi]).filter(|it| !kept.contains(it));
            let Some(x) = x else { continue };
            let (small, mut next) = (self.rng.i32(-9..9), self.a.create_label());
            match self.rng.u8(..16) {
                0 | 1 => self.a.mov(x, y)?,
                2 => self.add(Instruction::with2(Code::Mov_r32_rm32, low32(x), low32(y)))?,
                3 => self.a.lea(x, y + small)?,
                4 => self.add(Instruction::with2(Code::Mov_r32_imm32, low32(x), small))?,
                5 => self.add(Instruction::with2(Code::Xor_r32_rm32, low32(x), low32(x)))?,
                6 => self.a.test(x, y)?,
                7 => self.add(Instruction::with2(Code::Cmp_rm8_imm8, low8(x), small))?,
                8 => self.add(Instruction::with2(Code::Add_rm32_imm8, low32(x), small))?,
                9 => self.a.sub(x, small)?,
                10 => self.a.and(x, y)?,
                11 => self.a.lea(x, rsp + 8)?,
                12 => {
                    self.add(Instruction::with2(Code::Mov_r64_rm64, Register::from(x), rip(self.base + CONSTANTS)))?
                }
                13 => self.a.cmp(x, y)?,
                _ => {
                    self.a.test(r15, 1 << self.rng.u8(..8))?;
                    if self.rng.bool() { self.a.jz(next) } else { self.a.jnz(next) }?;
                    self.fold(y)?;
                    self.bind(&mut next)?;
                }
            }
        }
        Ok(())
    }

    fn red_zone(&mut self, depth: u8) -> Done {
        let ([x, y], offset) = (self.registers(), self.rng.choice([8, 8, 16, 120, 128]).unwrap());
        let may_call = std::mem::replace(&mut self.may_call, false);
        self.a.mov(qword_ptr(rsp - offset), x)?;
        self.block(depth)?;
        self.a.mov(y, qword_ptr(rsp - offset))?;
        self.may_call = may_call;
        self.fold(y)
    }

    fn table(&mut self, targets: Vec<CodeLabel>, holds_offsets: bool) -> u64 {
        let at = self.next_constant;
        self.next_constant += (targets.len() as u64 * if holds_offsets { 4 } else { 8 }).next_multiple_of(8);
        self.next_constant += if self.is_movable { 8 } else { 0 };
        self.tables.push((at, targets, holds_offsets));
        at
    }

    fn switch(&mut self, depth: u8) -> Done {
        let [index, base, other, spare] = self.registers();
        let target = if self.rng.bool() { index } else { other };
        let (form, bounded_by) = (self.rng.u8(..6), self.rng.u8(..9));
        let mut cases: Vec<CodeLabel> = (0..self.rng.u8(2..5)).map(|_| self.a.create_label()).collect();
        let (table, mut end) = (self.next_constant, self.a.create_label());
        // In a block of its own, the table's address needs a guard.
        self.add(Instruction::with2(Code::Lea_r64_m, Register::from(base), rip(table)))?;
        if self.rng.bool() {
            let mut next = self.a.create_label();
            self.a.jmp(next)?;
            self.bind(&mut next)?;
        }
        self.a.lea(index, r15 + spare)?;
        let len = match bounded_by {
            0 => self.add(Instruction::with2(Code::Movzx_r32_rm8, low32(index), low8(index))).map(|()| 256),
            1 => self.add(Instruction::with2(Code::And_rm32_imm8, low32(index), 7)).map(|()| 8),
            2 => {
                self.add(Instruction::with2(Code::And_rm32_imm8, low32(index), 7))?;
                self.add(Instruction::with2(Code::Cmp_rm32_imm8, low32(index), 5))?;
                self.a.ja(end).map(|()| 6)
            }
            // Only the lower half is in range.
            3 => {
                let mut within = self.a.create_label();
                self.a.and(index, 7)?;
                self.a.bts(index, 40)?;
                self.add(Instruction::with2(Code::Cmp_rm32_imm8, low32(index), 5))?;
                self.a.jbe(within)?;
                self.a.jmp(end)?;
                self.bind(&mut within)?;
                self.add(Instruction::with2(Code::Mov_r32_rm32, low32(index), low32(index))).map(|()| 6)
            }
            4 => self.add(Instruction::with2(Code::And_rm32_imm8, low32(index), 1)).map(|()| 2),
            // Only the lowest byte is in range, and what follows the table is within the reach of a byte.
            8 => {
                self.add(Instruction::with2(Code::And_rm8_imm8, low8(index), 7))?;
                self.add(Instruction::with2(Code::Cmp_rm8_imm8, low8(index), 5))?;
                self.a.ja(end)?;
                self.add(Instruction::with2(Code::Movzx_r32_rm8, low32(index), low8(index))).map(|()| 6)
            }
            // No compiler's form, so the copy needs a guard.
            5 | 6 => {
                self.a.and(index, 7)?;
                self.a.cmp(index, 6)?;
                self.a.jae(end).map(|()| 6)
            }
            _ => {
                self.a.and(index, 7)?;
                self.a.cmp(index, 5)?;
                self.a.ja(end).map(|()| 6)
            }
        }?;
        match form {
            0 | 1 => {
                self.a.movsxd(target, dword_ptr(base + index * 4))?;
                self.between(spare)?;
                self.a.add(target, base)?;
                self.between(spare)?;
                self.a.jmp(target)?;
            }
            2 => {
                self.a.mov(target, qword_ptr(base + index * 8))?;
                self.between(spare)?;
                self.a.jmp(target)?;
            }
            3 if table >> 31 == 0 && !self.is_movable => self.a.jmp(qword_ptr(index * 8 + table))?,
            3 | 4 => self.a.jmp(qword_ptr(base + index * 8))?,
            // A computed goto with no table.
            _ => {
                self.a.lea(target, ptr(cases[0]))?;
                self.a.lea(spare, ptr(cases[1]))?;
                self.a.cmovp(target, spare)?;
                self.a.jmp(target)?;
            }
        }
        // Its place is fixed now, and its labels once they are bound.
        let (number, repeats) = (self.tables.len(), self.repeats);
        self.table(vec![end; len], form < 2);
        self.repeats = repeats.div_ceil(2);
        for case in &mut cases {
            self.bind(case)?;
            match self.rng.u8(..3) {
                0 => self.fold(target)?,
                1 => self.a.mov(target, 1u64)?,
                _ => {}
            }
            self.statement(depth.min(1))?;
            if self.rng.u8(..4) > 0 {
                self.a.jmp(end)?;
            }
        }
        self.repeats = repeats;
        self.tables[number].1 = (0..len).map(|_| cases[self.rng.usize(..cases.len())]).collect();
        self.bind(&mut end)
    }

    /// What a compiler might schedule between a table's load and its jump.
    fn between(&mut self, spare: AsmRegister64) -> Done {
        let variable = self.variable();
        match self.rng.u8(..6) {
            0 => self.a.lea(spare, spare + 3),
            1 => self.add(Instruction::with2(Code::Mov_rm64_r64, variable, Register::from(spare))),
            2 => self.a.sub(spare, 9),
            _ => Ok(()),
        }
    }

    fn call(&mut self) -> Done {
        let ([x, y], callee) = (self.registers(), self.callee());
        let kind = self.rng.u8(..13);
        match kind {
            0..=4 => return self.a.call(callee),
            5 => return self.add(Instruction::with1(Code::Call_rm64, self.slot_like(callee))),
            6 => return self.a.call(self.trigger),
            _ => {}
        }
        let (other, pointer) = (self.callee(), self.private_word());
        self.a.lea(x, ptr(callee))?;
        self.a.lea(y, ptr(other))?;
        match self.rng.u8(..5) {
            0 | 1 => self.a.cmovp(x, y)?,
            // A pointer that the checker can know, after flags that a guard can compute.
            2 => self.a.cmp(r15, 5).and_then(|()| self.a.lea(x, ptr(callee)))?,
            _ => {}
        }
        self.add(Instruction::with2(Code::Mov_rm64_r64, rip(pointer), Register::from(x)))?;
        if kind == 10 {
            self.add(Instruction::with2(Code::Lea_r64_m, Register::from(y), rip(pointer - 24)))?;
        } else if kind == 11 {
            // A pointer to the word that the call overwrites, from where no pass can see it.
            self.a.lea(y, ptr(rsp - 32))?;
            self.a.xchg(qword_ptr(rsp - 8), y)?;
            self.a.xchg(qword_ptr(rsp - 8), y)?;
        }
        self.before_transfer([x, y])?;
        match kind {
            11 => self.a.mov(qword_ptr(y + 24), x).and_then(|()| self.a.call(qword_ptr(y + 24))),
            7 | 8 => self.a.call(x),
            9 => self.add(Instruction::with1(Code::Call_rm64, rip(pointer))),
            10 => self.a.call(qword_ptr(y + 24)),
            _ => {
                let offset = if self.rng.u8(..8) == 0 { 8 } else { 16 };
                self.a.mov(qword_ptr(rsp - offset), x)?;
                self.a.call(qword_ptr(rsp - offset))
            }
        }
    }
}
