//! The short sequences that instrumented code and gate copies are made of. None changes a register, a live flag or the
//! red zone.

use super::{Environment, control};
use crate::asm::{Asm, POPFQ, PUSHFQ, Place, To, cc};
use crate::runtime::RED_ZONE;

const LOCK: u8 = 0xf0;
/// How far the stack pointer moves to keep one word below the red zone.
const ONE_WORD_DEEP: u16 = RED_ZONE as u16 + 8;

/// What a probe may overwrite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Spare {
    Flags,
    /// The word below the stack pointer, which a call has just used or is about to.
    ReturnSlot,
    Nothing,
}

fn push_below_red_zone(asm: &mut Asm, at: u64, push: u8) {
    asm.stands(at);
    asm.move_stack(-RED_ZONE);
    asm.probe(at, RED_ZONE as u16);
    asm.bytes(&[push]);
    asm.probe(at, ONE_WORD_DEEP);
}

fn pop_above_red_zone(asm: &mut Asm, at: u64, pop: u8) {
    asm.probe(at, ONE_WORD_DEEP);
    asm.bytes(&[pop]);
    asm.probe(at, RED_ZONE as u16);
    asm.move_stack(RED_ZONE);
}

/// Adds one to the word at `counter`, in the state that the original has at `at`.
pub(crate) fn count(asm: &mut Asm, environment: &Environment, at: u64, counter: u64, spare: Spare) {
    let counter = Place::Address(counter);
    let increment = |asm: &mut Asm| {
        asm.rip(&[LOCK, 0x48, 0xff, 0x05][usize::from(!environment.atomic)..], counter, &[]); // inc qword [counter]
    };
    let increment_through_rax = |asm: &mut Asm| {
        asm.rip(&[0x48, 0x8b, 0x05], counter, &[]); // mov rax, [counter]
        asm.bytes(&[0x48, 0x8d, 0x40, 0x01]); // lea rax, [rax + 1]
        asm.rip(&[0x48, 0x89, 0x05], counter, &[]); // mov [counter], rax
    };
    match spare {
        Spare::Flags => {
            asm.stands(at);
            increment(asm);
        }
        _ if environment.atomic => {
            push_below_red_zone(asm, at, PUSHFQ);
            increment(asm);
            pop_above_red_zone(asm, at, POPFQ);
        }
        Spare::ReturnSlot => {
            asm.stands(at);
            asm.bytes(&[0x48, 0x89, 0x44, 0x24, 0xf8]); // mov [rsp - 8], rax
            increment_through_rax(asm);
            asm.bytes(&[0x48, 0x8b, 0x44, 0x24, 0xf8]); // mov rax, [rsp - 8]
        }
        Spare::Nothing => {
            push_below_red_zone(asm, at, 0x50);
            increment_through_rax(asm);
            pop_above_red_zone(asm, at, 0x58);
        }
    }
}

/// `cmp rsp, [word]`
pub(super) fn compare_stack(asm: &mut Asm, word: u64) {
    asm.rip(&[0x48, 0x3b, 0x25], Place::Address(word), &[]);
}

/// Runs `decide`, which may change the flags, and either falls through or jumps to one of the `exits` that it is given.
pub(crate) fn with_flags<const N: usize>(
    asm: &mut Asm,
    at: u64,
    flags_dead: bool,
    exits: [To; N],
    decide: impl FnOnce(&mut Asm, [To; N]),
) {
    if flags_dead {
        asm.stands(at);
        return decide(asm, exits);
    }
    let (restores, onward) = (exits.map(|_| asm.label()), asm.label());
    push_below_red_zone(asm, at, PUSHFQ);
    decide(asm, restores.map(To::Label));
    asm.jump(None, To::Label(onward));
    for (label, exit) in restores.into_iter().zip(exits) {
        asm.bind(label);
        pop_above_red_zone(asm, at, POPFQ);
        asm.stands(at);
        asm.jump(None, exit);
    }
    asm.bind(onward);
    pop_above_red_zone(asm, at, POPFQ);
}

/// Burns `fuel`, and leaves for the original at `at` if there is none or the window has closed.
pub(crate) fn check(asm: &mut Asm, environment: &Environment, at: u64, fuel: u8, flags_dead: bool) {
    with_flags(asm, at, flags_dead, [To::Address(at)], |asm, [leave]| {
        compare_stack(asm, environment.control + control::LOW);
        asm.jump(Some(cc::BELOW), leave);
        asm.rip(&[0x48, 0x83, 0x2d], Place::Address(environment.control + control::FUEL), &[fuel]); // sub
        asm.jump(Some(cc::SIGN), leave);
    });
}
