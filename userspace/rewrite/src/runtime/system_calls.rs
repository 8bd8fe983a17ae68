//! Finding the system calls with which a file's code changes its mappings or its signal handlers, and hooking them.

use std::ops::Range;
use std::sync::Arc;

use iced_x86::code_asm::*;
use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, OpAccess, Register};
use reopt_image::{Frame, Image, RETURN_ADDRESS, Row, Rule, Svma};
use serde::{Deserialize, Serialize};

use super::{Handlers, RED_ZONE, Routine, faults, recall};
use crate::EmitError;
use crate::asm::{Asm, Place, To};
use crate::sites::{Door, PATCH_LEN};

const SYSCALL: [u8; 2] = [0x0f, 0x05];
const CHUNK_BYTES: u64 = 1 << 20;
const MOST_CHUNKS: usize = 2048;
/// Bytes that look like `syscall`.
const MOST_CANDIDATES: usize = 1 << 16;
const PAGE: u64 = 4096;
/// Up to this far into a function, instructions are counted from its start.
const FROM_START: u64 = 4096;
/// Elsewhere they are counted from each of these distances, and believed where all counts agree.
const RUN_UPS: Range<u64> = 112..128;
/// How many instructions before a call may set its number or hold its patch.
const LOOK_BACK: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Call {
    /// `mprotect` or `pkey_mprotect`, by its number.
    Protect(u32),
    Map,
    Remap,
    SetHandler,
    /// Whichever its function's first argument names.
    Any,
}

impl Call {
    fn numbered(number: u64) -> Option<Self> {
        match number {
            9 => Some(Self::Map),
            10 | 329 => Some(Self::Protect(number as u32)),
            13 => Some(Self::SetHandler),
            25 => Some(Self::Remap),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SystemCall {
    pub call: Call,
    pub at: Svma,
    /// The instructions that its hook takes over, of which the first is patched: the one after it, or those up to and
    /// including it. `None` if it cannot be hooked.
    pub taken: Option<Range<Svma>>,
}

pub fn find(image: &Image) -> Vec<SystemCall> {
    let segments = image.segments.iter().filter(|segment| segment.executable);
    let chunks =
        segments.flat_map(|it| (it.start.0..it.start.0.saturating_add(it.file_size)).step_by(CHUNK_BYTES as usize));
    let candidates = chunks.take(MOST_CHUNKS).flat_map(|start| {
        let bytes = image.read(Svma(start), CHUNK_BYTES + 1).unwrap_or_default();
        memchr::memmem::find_iter(&bytes, &SYSCALL).map(|offset| start.wrapping_add(offset as u64)).collect::<Vec<_>>()
    });
    candidates.take(MOST_CANDIDATES).filter_map(|at| examine(image, at)).collect()
}

fn examine(image: &Image, at: u64) -> Option<SystemCall> {
    let (function, segment) = (image.function_at(Svma(at)), image.segment_at(Svma(at))?);
    let exact = function.as_ref().map(|function| function.start.0).filter(|start| at.wrapping_sub(*start) < FROM_START);
    let start = exact.unwrap_or(at.saturating_sub(RUN_UPS.end).max(segment.start.0));
    let bytes = image.read(Svma(start), at.checked_sub(start)? + RUN_UPS.end)?;
    let (call, taken) = in_code(&bytes, start, at, exact.is_some())?;
    Some(SystemCall { call, at: Svma(at), taken: taken.map(|taken| Svma(taken.start)..Svma(taken.end)) })
}

/// `bytes` are at `start`, and those at `at` look like a `syscall`.
fn in_code(bytes: &[u8], start: u64, at: u64, starts_exactly: bool) -> Option<(Call, Option<Range<u64>>)> {
    let from = |skip: u64| {
        let rest = bytes.get(skip as usize..).unwrap_or_default();
        Decoder::with_ip(64, rest, start.wrapping_add(skip), DecoderOptions::NONE).into_iter().collect::<Vec<_>>()
    };
    let mut code = from(0);
    for other in (1..RUN_UPS.end - RUN_UPS.start).filter(|_| !starts_exactly).map(from) {
        code.retain(|instruction| other.iter().any(|same| same.ip() == instruction.ip()));
    }
    let index = code.iter().position(|it| it.ip() == at && it.code() == Code::Syscall)?;
    let falls_on = |it: &&Instruction| {
        matches!(it.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch) && !it.is_invalid()
    };
    let before: Vec<&Instruction> = code[..index].iter().rev().take(LOOK_BACK).take_while(falls_on).collect();
    let is_door = |it: &&Instruction| {
        let own = bytes.get(it.ip().wrapping_sub(start) as usize..).and_then(|rest| rest.get(..it.len()));
        own.and_then(Door::of) == Some(Door::Prefixed)
            && it.flow_control() == FlowControl::Next
            && it.ip() % PAGE + 1 + PATCH_LEN as u64 <= PAGE
    };
    let is_entered = |place: Range<u64>| code.iter().any(|it| place.contains(&it.near_branch_target()));
    let after =
        code.get(index + 1).filter(is_door).map(|it| it.ip()..it.next_ip()).filter(|it| !is_entered(it.clone()));
    let straight = before.iter().copied().take_while(|it| it.flow_control() == FlowControl::Next);
    let up_to = straight.into_iter().find(is_door).map(|it| it.ip()..code[index].next_ip());
    Some((number(&before)?, after.or(up_to.filter(|it| !is_entered(it.start.wrapping_add(1)..it.end)))))
}

/// Follows `rax` back through the instructions `before` a call, which are nearest first.
fn number(before: &[&Instruction]) -> Option<Call> {
    let (mut factory, mut holder) = (InstructionInfoFactory::new(), Register::RAX);
    for instruction in before {
        let mut used = factory.info(instruction).used_registers().iter();
        let reads = |access| matches!(access, OpAccess::Read | OpAccess::CondRead);
        if !used.any(|it| it.register().full_register() == holder && !reads(it.access())) {
            continue;
        }
        match instruction.code() {
            Code::Mov_r32_imm32 | Code::Mov_rm64_imm32 => return Call::numbered(instruction.immediate(1)),
            Code::Mov_rm64_r64 | Code::Mov_r64_rm64 | Code::Mov_rm32_r32 | Code::Mov_r32_rm32 => {
                holder = Some(instruction.op1_register().full_register()).filter(|&it| it != Register::None)?;
            }
            _ => return None,
        }
    }
    (holder == Register::RDI).then_some(Call::Any)
}

/// What the hooks of one process share.
#[derive(Clone, Copy)]
pub struct Shared {
    /// See `recall::state`.
    pub state: u64,
    pub handlers: Handlers,
    /// The process's seccomp filter, if it has one, allows `madvise`.
    pub may_advise: bool,
}

/// The hook for a call in a file that is loaded with `bias`. It starts at the fragment's base.
pub fn hook(
    room: Range<u64>,
    shared: Shared,
    image: &Image,
    bias: u64,
    site: &SystemCall,
) -> Result<Routine, EmitError> {
    const SAVED: [AsmRegister64; 9] = [rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11];
    let taken = site.taken.clone().ok_or(EmitError::Malformed)?;
    let bytes = image.read(taken.start, taken.end.0 - taken.start.0).ok_or(EmitError::Malformed)?;
    let (start, end) = (taken.start.loaded(bias), taken.end.loaded(bias));
    let mut asm = Asm::new(room);
    asm.entries = false;
    asm.enter(&Arc::new(image.frame(site.at, bias).unwrap_or_else(|_| outermost(start..end))));
    let look = |asm: &mut Asm| {
        asm.routine(site.at.loaded(bias) + SYSCALL.len() as u64, |a| {
            a.lea(rsp, ptr(rsp - RED_ZONE))?;
            a.pushfq()?;
            SAVED.into_iter().try_for_each(|register| a.push(register))?;
            match site.call {
                Call::SetHandler => faults::after_sigaction(a, shared.handlers)?,
                call => recall::after(a, shared, call)?,
            }
            SAVED.into_iter().rev().try_for_each(|register| a.pop(register))?;
            a.popfq()?;
            a.lea(rsp, ptr(rsp + RED_ZONE))
        })
    };
    if taken.start > site.at {
        look(&mut asm)?;
    }
    let mut decoder = Decoder::with_ip(64, &bytes, start, DecoderOptions::NONE);
    while decoder.can_decode() {
        let (first, instruction) = (decoder.position(), decoder.decode());
        let own = &bytes[first..decoder.position()];
        asm.stands(instruction.ip());
        if instruction.is_ip_rel_memory_operand() {
            let field = decoder.get_constant_offsets(&instruction).displacement_offset();
            asm.rip(&own[..field], Place::Address(instruction.ip_rel_memory_address()), &own[field + 4..]);
        } else {
            asm.bytes(own);
        }
    }
    if taken.start < site.at {
        look(&mut asm)?;
    }
    asm.stands(end);
    asm.jump(None, To::Address(end));
    Ok(Routine(asm.finish()?.0))
}

/// For code without unwind data, at which unwinders stop.
fn outermost(range: Range<u64>) -> Frame {
    let row = Row { saved: vec![(RETURN_ADDRESS, Rule::Undefined)], ..Row::at_entry() };
    Frame { rows: vec![(range.start, Arc::new(row))], ..Frame::leaf(range) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(code: &[&[u8]]) -> Option<(Call, Option<Range<u64>>)> {
        let bytes = code.concat();
        in_code(&bytes, 0x1000, 0x1000 + memchr::memmem::find(&bytes, &SYSCALL)? as u64, true)
    }

    const PROTECT: &[u8] = &[0xb8, 10, 0, 0, 0];
    /// `cmp rax, -4095`
    const LONG: &[u8] = &[0x48, 0x3d, 1, 0xf0, 0xff, 0xff];

    #[test]
    fn a_call_is_hooked_after_it_or_else_before_it() {
        assert_eq!(found(&[PROTECT, &SYSCALL, LONG]), Some((Call::Protect(10), Some(0x1007..0x100d))));
        assert_eq!(found(&[LONG, PROTECT, &SYSCALL, &[0xc3]]), Some((Call::Protect(10), Some(0x1000..0x100d))));
        assert_eq!(found(&[PROTECT, &SYSCALL, &[0xc3]]), Some((Call::Protect(10), None)));
    }

    #[test]
    fn a_place_that_a_branch_can_pass_by_or_enter_is_not_hooked() {
        assert_eq!(found(&[PROTECT, &[0x74, 2], &SYSCALL, LONG]), Some((Call::Protect(10), None)));
        assert_eq!(found(&[&[0x74, 6], LONG, PROTECT, &SYSCALL, &[0xc3]]), Some((Call::Protect(10), None)));
    }

    #[test]
    fn the_number_is_followed_through_registers() {
        let (ecx_is_map, from_ecx, from_rdi) = (&[0xb9, 9, 0, 0, 0], &[0x89, 0xc8], &[0x48, 0x89, 0xf8]);
        assert_eq!(found(&[ecx_is_map, from_ecx, &SYSCALL]), Some((Call::Map, None)));
        assert_eq!(found(&[from_rdi, &SYSCALL]), Some((Call::Any, None)));
        assert_eq!(found(&[PROTECT, &[0x31, 0xc0], &SYSCALL]), None);
        assert_eq!(found(&[PROTECT, &[0xb8], &SYSCALL, &[0, 0]]), None);
    }
}
