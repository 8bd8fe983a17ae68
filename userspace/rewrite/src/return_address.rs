//! Finding functions that use their return address for more than returning, where unwind rows do not say enough.

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind};
use reopt_image::{Image, Svma};

use crate::callee::CalleeSummary;
use crate::values::{self, Value, Values};

/// How much code on either side of a function with no unwind entry is followed.
const REACH: u64 = 32 << 10;
/// Code that computes with its return address is written by hand, and short.
const LONGEST_HELPER: u64 = 1024;
const CHUNK_BYTES: u64 = 1 << 20;

/// For a function that has no unwind entry, as musl's have none. Its jumps to code that is further away are tail calls.
pub fn summary_without_frame(image: &Image, start: Svma, bias: u64) -> Option<CalleeSummary> {
    let first = Svma(start.0.saturating_sub(REACH)).max(image.segment_at(start)?.start);
    let code = image.read(first, start.0 - first.0 + REACH)?;
    let (base, mut summary) = (first.loaded(bias), CalleeSummary::default());
    let touches = values::any(&code, base, start.loaded(bias), |instruction, values| {
        match instruction.flow_control() {
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                let to = Some(instruction.near_branch_target());
                summary.tail_calls.extend(to.filter(|to| to.wrapping_sub(base) >= code.len() as u64));
            }
            FlowControl::IndirectBranch if instruction.is_ip_rel_memory_operand() => {
                summary.tail_slots.push(instruction.ip_rel_memory_address());
            }
            _ => {}
        }
        values.accessed(instruction) == Value::Stack(0)
    });
    Some(CalleeSummary { touches_return_address: touches, ..summary })
}

/// Whether some function in the file reads what is at its return address, or goes on from near it. A copy could not call
/// that one, and does not know where a call through a pointer leads. `pause` is called after each small piece of the work.
pub fn any_computes_with_it(image: &Image, pause: &mut dyn FnMut()) -> bool {
    let starts: Vec<Svma> = image.function_starts().collect();
    let ends =
        starts.iter().skip(1).map(|end| end.0).chain(starts.last().map(|last| last.0.saturating_add(LONGEST_HELPER)));
    let (mut base, mut chunk) = (0, Vec::new());
    starts.iter().zip(ends).filter(|(start, end)| end - start.0 <= LONGEST_HELPER).any(|(&start, end)| {
        pause();
        if end - base > chunk.len() as u64 {
            (base, chunk) = (start.0, image.read(start, CHUNK_BYTES).unwrap_or_default());
        }
        let code = &chunk[(start.0 - base) as usize..chunk.len().min((end - base) as usize)];
        // A part of a function starts with another stack than a whole one, which its rows show. But those of split stacks' helper
        // describe its caller's frame.
        let is_confirmed = || image.frame(start, 0).is_ok_and(|it| CalleeSummary::of(&it, code).touches_return_address);
        values::any(code, start.0, start.0, computes)
            && (values::any(code, start.0, start.0, goes_on_from_it) || is_confirmed())
    })
}

fn computes(instruction: &Instruction, values: &Values) -> bool {
    let is_changed = |register| values.of(register) == Value::ReturnAddress { is_changed: true };
    let writes_it = instruction.op0_kind() == OpKind::Memory && values.accessed(instruction) == Value::Stack(0);
    match instruction.mnemonic() {
        _ if matches!(values.accessed(instruction), Value::ReturnAddress { .. }) => true,
        Mnemonic::Add | Mnemonic::Sub | Mnemonic::Inc | Mnemonic::Dec => writes_it,
        Mnemonic::Mov => writes_it && is_changed(instruction.op1_register()),

        Mnemonic::Push => {
            is_changed(instruction.op0_register()) && values.of(iced_x86::Register::RSP) == Value::Stack(8)
        }
        _ => goes_on_from_it(instruction, values),
    }
}

fn goes_on_from_it(instruction: &Instruction, values: &Values) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Call | Mnemonic::Jmp)
        && values.of(instruction.op0_register()) == Value::ReturnAddress { is_changed: true }
}

#[cfg(test)]
mod tests {
    use iced_x86::IcedError;
    use iced_x86::code_asm::*;

    use super::*;

    type Body = fn(&mut CodeAssembler) -> Result<(), IcedError>;

    fn is_found(body: Body) -> bool {
        let mut a = CodeAssembler::new(64).unwrap();
        body(&mut a).and_then(|()| a.ret()).unwrap();
        values::any(&a.assemble(0).unwrap(), 0, 0, computes)
    }

    #[test]
    fn computing_with_the_return_address_is_told_from_reading_it() {
        let computing: [Body; 4] = [
            |a| a.add(qword_ptr(rsp), 4),
            |a| a.pop(rcx).and(a.mov(eax, dword_ptr(rcx))),
            |a| a.pop(rcx).and(a.add(rcx, 2)).and(a.push(rcx)),
            |a| a.push(rbp).and(a.mov(rbp, rsp)).and(a.mov(r10, qword_ptr(rbp + 8))).and(a.inc(r10)).and(a.call(r10)),
        ];
        let harmless: [Body; 4] = [
            |a| a.mov(rax, qword_ptr(rsp)).and(a.dec(rax)),
            |a| a.pop(rcx).and(a.jmp(rcx)),
            |a| a.lock().add(dword_ptr(rsp), 0),
            |a| a.push(rdi).and(a.add(qword_ptr(rsp), 4)).and(a.pop(rax)).and(a.mov(eax, dword_ptr(rax))),
        ];
        assert_eq!((computing.map(is_found), harmless.map(is_found)), ([true; 4], [false; 4]));
    }
}
