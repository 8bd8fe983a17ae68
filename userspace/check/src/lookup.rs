//! The routine that indirect calls and jumps of the instrumented copy use to count their target and find its copy.
//!
//! It is the same for every program. The checker proves that it preserves the registers, the flags and all of the stack
//! but one word, and that it can be unwound. That its hash tables stay within their memory and give the right answer is
//! left to the differential tests.

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, OpAccess, Register};

use crate::effects::place_of;
use crate::recorder::decode;
use crate::{Candidate, Flaw};

/// `push rax; lahf; seto al; push rax; push rcx; push rdx; push rsi`
const SAVE: [u8; 9] = [0x50, 0x9f, 0x0f, 0x90, 0xc0, 0x50, 0x51, 0x52, 0x56];
/// `pop rsi; pop rdx; pop rcx; pop rax; add al, 0x7f; sahf; pop rax; ret`
const RESTORE: [u8; 9] = [0x5e, 0x5a, 0x59, 0x58, 0x04, 0x7f, 0x9e, 0x58, 0xc3];
const SAVED: [Register; 4] = [Register::RAX, Register::RCX, Register::RDX, Register::RSI];
/// The return address and what `SAVE` pushes.
const FRAME: i64 = 48;
const STATUS_FLAGS: u32 = 0x3f;

/// How far above its caller's stack pointer it finds the target. A jump's answer replaces that.
pub(crate) const TARGET: i64 = 8;
/// A jump that has no landing goes on this far after the routine's return address.
pub(crate) const MISS: i64 = 4;
/// A jump arrives at a landing with the stack pointer this much too low.
pub(crate) const LANDING_DEPTH: i64 = 144;
/// A call arrives this far into a landing.
pub(crate) const CALL_LANDING: u64 = 8;

pub(crate) struct Lookup {
    /// How far above its caller's stack pointer it leaves its answer. One that only counts has none.
    pub answer: Option<i64>,
    /// Each instruction's address, and how much has been pushed before it.
    pub depths: Vec<(u64, i64)>,
}

impl Lookup {
    pub fn read(candidate: &Candidate, start: u64) -> Result<Self, Flaw> {
        Self::try_read(candidate, start).ok_or(Flaw::Lookup)
    }

    fn try_read(candidate: &Candidate, start: u64) -> Option<Self> {
        let code = |at: u64| candidate.bytes.get(at.wrapping_sub(candidate.base) as usize..candidate.code_len as usize);
        let body = code(start)?.starts_with(&SAVE).then_some(start + SAVE.len() as u64)?;
        let (mut at, mut depth, mut end) = (start, 0, None);
        let (mut depths, mut targets, mut answers) = (Vec::new(), Vec::new(), Vec::new());
        let mut factory = InstructionInfoFactory::new();
        while end.is_none_or(|end| at < end + RESTORE.len() as u64) {
            let instruction = decode(code(at)?, at)?;
            depths.push((at, depth));
            if at >= body && end.is_none() {
                if code(at)?.starts_with(&RESTORE) {
                    end = Some(at);
                } else {
                    body_instruction(&instruction, &mut factory, &mut targets, &mut answers)?;
                }
            }
            (at, depth) = (instruction.next_ip(), depth - i64::from(instruction.stack_pointer_increment()));
        }
        let stays = |to: &u64| (body..=end.unwrap_or(0)).contains(to) && depths.iter().any(|(at, _)| at == to);
        let answer = answers.first().map(|offset| offset.wrapping_sub(FRAME));
        let is_one_word = answers.iter().all(|offset| *offset == answers[0] && (FRAME..1 << 12).contains(offset));
        (targets.iter().all(stays) && is_one_word).then_some(Self { answer, depths })
    }
}

fn body_instruction(
    instruction: &Instruction,
    factory: &mut InstructionInfoFactory,
    targets: &mut Vec<u64>,
    answers: &mut Vec<i64>,
) -> Option<()> {
    match instruction.flow_control() {
        FlowControl::Next => {}
        FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch => {
            targets.push(instruction.near_branch_target());
        }
        _ => return None,
    }
    let writes = |access| !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess);
    let info = factory.info(instruction);
    for memory in info.used_memory().iter().filter(|used| used.base() == Register::RSP && writes(used.access())) {
        (memory.index() == Register::None && memory.memory_size().size() == 8).then_some(())?;
        answers.push(memory.displacement() as i64);
    }
    let is_saved = |register| SAVED.iter().any(|&saved| place_of(saved) == place_of(register));
    let keeps_registers = info.used_registers().iter().all(|used| !writes(used.access()) || is_saved(used.register()));
    (keeps_registers && instruction.rflags_modified() & !STATUS_FLAGS == 0).then_some(())
}
