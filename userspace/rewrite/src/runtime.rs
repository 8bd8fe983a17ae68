//! The few routines that stay in the target to make cache addresses look like ordinary code.

mod backtraces;
mod directory;
mod faults;
mod lookups;
pub mod recall;
pub mod system_calls;

use std::ops::Range;
use std::sync::Arc;

pub use directory::entry;
pub use faults::{FAULTS, Handlers, IGNORE, MOST_HANDLERS, fault_wrappers};
use iced_x86::code_asm::*;
use iced_x86::{Mnemonic, OpKind, Register};
use reopt_image::{Cfa, Frame, RBP, RSP};

use crate::asm::{Asm, Place, To};
use crate::sites::{self, Door};
use crate::unwinder::Service;
use crate::values::{Value, Values};
use crate::{EmitError, Exit, Fragment, Function, Insn, Width};

pub(crate) const RED_ZONE: i32 = 128;

/// Hand-written code from this module. It copies no original, so the checker has nothing to compare it with.
#[derive(Clone)]
pub struct Routine(Fragment);

impl Routine {
    pub fn fragment(&self) -> &Fragment {
        &self.0
    }
}

/// A wrapper for `real`, a function that gives this service. It starts at the fragment's base.
pub fn wrapper(room: Range<u64>, directory: u64, service: Service, real: u64) -> Result<Routine, EmitError> {
    let mut asm = Asm::new(room);
    asm.enter(&Arc::new(Frame::leaf(0..1)));
    match service {
        Service::ListObjects => asm.routine(0, |a| lookups::list_objects(a, directory, real))?,
        Service::FindObject => asm.routine(0, |a| lookups::find_object(a, directory, real))?,
        Service::WalkFrames => asm.routine(0, |a| backtraces::walk_frames(a, directory, real))?,
        Service::Backtrace => backtraces::backtrace(&mut asm, directory, real)?,
    }
    Ok(Routine(asm.finish()?.0))
}

/// What each stub of `call_doors` starts with: `push rcx`, and the start of `mov rcx, imm64`.
pub const CALL_DOOR_START: [u8; 3] = [0x51, 0x48, 0xb9];

/// A call that is to lead to a copy of itself.
pub struct CallDoor {
    pub frame: Arc<Frame>,
    pub at: u64,
    pub callee: u64,
    /// The place that stands for it.
    pub to: u64,
}

/// For each call: a stub that returns to its copy. A jump there would leave the processor predicting every outer return
/// wrongly. After a recall, whose `state` this is, the stub goes on to the callee. Also returns where the stubs start.
pub fn call_doors(room: Range<u64>, state: u64, doors: &[CallDoor]) -> Result<(Routine, Vec<u64>), EmitError> {
    const LOAD_RCX: [u8; 3] = [0x48, 0x8b, 0x09];
    const JRCXZ: u8 = 0xe3;
    const POP_RCX: u8 = 0x59;
    const RETURN: u8 = 0xc3;
    let (mut asm, mut stubs) = (Asm::new(room), Vec::new());
    for &CallDoor { ref frame, at, callee, to } in doors {
        asm.enter(frame);
        stubs.push(asm.bound_label());
        asm.probe(at, 8);
        asm.bytes(&CALL_DOOR_START[..1]);
        asm.probe(at, 16);
        asm.bytes(&CALL_DOOR_START[1..]);
        asm.absolute(Width::Whole64, Place::Address(state + recall::state::TOUCHED));
        asm.bytes(&LOAD_RCX);
        asm.bytes(&[JRCXZ, 6, POP_RCX]);
        asm.probe(at, 8);
        asm.rip(&[sites::JUMP], Place::Address(callee), &[]);
        asm.probe(at, 16);
        asm.bytes(&[POP_RCX]);
        asm.probe(at, 8);
        asm.move_stack(8);
        asm.probe(at, 0);
        asm.push_address(to);
        asm.probe(at, 8);
        asm.bytes(&[RETURN]);
    }
    let (fragment, labels) = asm.finish()?;
    Ok((Routine(fragment), stubs.into_iter().map(|stub| labels.address(stub)).collect()))
}

/// The longest wait in a routine: between some tenths of a second and some seconds, by processor. Whoever it waits for may
/// have died, or have been left behind by a `fork`. But it may also be alive, and throttled for 0.1 s by its control group.
const SPINS: u32 = 100_000_000;

/// Where in a `latch_hook` the address of its byte is.
pub const LATCH_WORD: u64 = 3;

/// Replaces an empty function with one that waits while the byte at `word` is set. After `SPINS` it clears the byte itself.
pub fn latch_hook(room: Range<u64>, word: u64) -> Result<Routine, EmitError> {
    let mut asm = Asm::new(room);
    asm.enter(&Arc::new(Frame::leaf(0..1)));
    asm.routine(0, |a| {
        let (mut wait, mut open) = (a.create_label(), a.create_label());
        a.push(rax)?;
        a.mov(rax, word)?;
        a.push(rcx)?;
        a.mov(ecx, SPINS)?;
        // Whoever sets the byte must see what the caller has stored, or else be seen here.
        a.mfence()?;
        a.set_label(&mut wait)?;
        a.cmp(byte_ptr(rax), 0)?;
        a.je(open)?;
        a.pause()?;
        a.dec(ecx)?;
        a.jnz(wait)?;
        a.mov(byte_ptr(rax), 0)?;
        a.set_label(&mut open)?;
        a.pop(rcx)?;
        a.pop(rax)?;
        a.ret()
    })?;
    Ok(Routine(asm.finish()?.0))
}

/// For a function that looks at its caller, such as `dlsym`: a stub that swaps a return address in the cache for the
/// original one, so that a call through a pointer or a tail call is seen to come from the right library. Returns the
/// instruction to patch, or `None` if the function has none before it first branches or stores the address.
pub fn caller_hook(room: Range<u64>, directory: u64, function: &Function) -> Result<Option<(u64, Routine)>, EmitError> {
    const SAVED: [AsmRegister64; 5] = [rax, rcx, rdx, rsi, rdi];
    let Some(block) = function.block_index(function.start()).map(|first| &function.blocks[first]) else {
        return Ok(None);
    };
    let insns = if block.is_call() { function.body(block) } else { function.insns(block) };
    let takes_all = |insn: &Insn| matches!(insn.door, Some(Door::Prefixed | Door::Jump));
    let Some(index) = insns.iter().position(takes_all) else { return Ok(None) };
    let (site, mut values) = (&insns[index], Values::at_entry());
    let holds_it = |values: &Values, register| matches!(values.of(register), Value::ReturnAddress { .. });
    for instruction in insns[..index].iter().map(|insn| function.instruction(insn)) {
        let is_load = instruction.mnemonic() == Mnemonic::Mov && instruction.op0_kind() == OpKind::Register;
        let operands = [instruction.op0_register(), instruction.op1_register(), instruction.memory_base()];
        if !is_load
            && (values.accessed(&instruction) == Value::Stack(0) || operands.iter().any(|&it| holds_it(&values, it)))
        {
            return Ok(None);
        }
        values.step(&instruction);
    }
    let return_address = |pushed: i32| match function.frame.row_at(site.at).cfa {
        Cfa::Register { register: RSP, offset } => Some(qword_ptr(rsp + (pushed + offset - 8))),
        Cfa::Register { register: RBP, offset } => Some(qword_ptr(rbp + (offset - 8))),
        _ => None,
    };
    let Some((within, after)) = return_address(RED_ZONE + 8 * (1 + SAVED.len() as i32)).zip(return_address(0)) else {
        return Ok(None);
    };
    let mut asm = Asm::new(room);
    asm.enter(&function.frame);
    asm.routine(site.at, |a| {
        a.lea(rsp, ptr(rsp - RED_ZONE))?;
        a.pushfq()?;
        SAVED.into_iter().try_for_each(|register| a.push(register))?;
        a.mov(rdx, within)?;
        directory::to_original(a, directory)?;
        a.mov(within, rdx)?;
        SAVED.into_iter().rev().try_for_each(|register| a.pop(register))?;
        a.popfq()?;
        a.lea(rsp, ptr(rsp + RED_ZONE))?;
        let holders = (0..16u32).map(|number| Register::RAX + number).filter(|&it| holds_it(&values, it));
        holders.filter_map(get_gpr64).try_for_each(|holder| a.mov(holder, after))
    })?;
    match block.exit != Exit::Next && site.end() == block.end {
        true => asm.exit(function, block, To::Address),
        false => asm.copy(function, &[*site]),
    }
    asm.stands(site.end());
    asm.jump(None, To::Address(site.end()));
    Ok(Some((site.at, Routine(asm.finish()?.0))))
}
