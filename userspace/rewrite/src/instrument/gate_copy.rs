//! Gate copies: plain copies of the functions that are patched for profiling.
//!
//! A patch leads to a gate in the gate copy. While the window is open the gate passes the thread to the instrumented
//! copy. Otherwise the thread stays at full speed, where going back to the original would meet the patch again.
//! That matters only in a tight loop. Elsewhere the gate copy is just the patched instruction, which is far less work to make.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::probe::{Spare, compare_stack, count, with_flags};
use super::{Environment, control};
use crate::asm::{Asm, Label, Place, To, cc};
use crate::{EmitError, Fragment, Function, Insn};

/// A loop of up to this many bytes is tight.
const TIGHT_LOOP: u64 = 256;

#[derive(Clone, Copy, Debug)]
pub struct Gate {
    pub site: Insn,
    /// The same instruction in the instrumented copy.
    pub instrumented: u64,
    /// Counts the threads that pass.
    pub counter: u64,
}

pub struct GateCopies {
    pub fragment: Fragment,
    /// Each gate's site, and where its patch should jump.
    pub patches: Vec<(u64, u64)>,
}

pub fn emit_gate_copies(
    room: Range<u64>,
    environment: &Environment,
    functions: &[(&Function, Vec<Gate>)],
) -> Result<GateCopies, EmitError> {
    let mut asm = Asm::new(room);
    asm.entries = false;
    let (whole, others): (Vec<_>, Vec<_>) = functions.iter().partition(|(function, gates)| is_tight(function, gates));
    let blocks = whole.iter().flat_map(|(function, _)| &function.blocks);
    let labels: FxHashMap<u64, Label> = blocks.map(|block| (block.start, asm.label())).collect();
    let mut patches = Vec::new();
    for (function, gates) in others {
        asm.enter(&function.frame);
        patches.extend(
            gates.iter().filter_map(|gate| Some((gate.site.at, lone_gate(&mut asm, environment, function, gate)?))),
        );
    }
    for (function, gates) in whole {
        asm.enter(&function.frame);
        // Going on to other gate copies would make the processor cache two copies of their functions.
        let own = |original: &u64| labels.get(original).filter(|_| function.contains(*original));
        let link = |original: u64| own(&original).map_or(To::Address(original), |label| To::Label(*label));
        let mut detours = Vec::new();
        for (index, block) in function.blocks.iter().enumerate() {
            asm.bind(labels[&block.start]);
            let mut needs_way_out = block.jump_target().is_some_and(|target| target < block.end);
            for (position, insn) in function.insns(block).iter().enumerate() {
                let gate = gates.iter().find(|gate| gate.site.at == insn.at);
                if let Some(gate) = gate {
                    patches.push((insn.at, asm.bound_label()));
                    let detour = asm.label();
                    if_open(&mut asm, environment, insn, To::Label(detour));
                    detours.push((gate, detour, asm.bound_label()));
                } else if needs_way_out && insn.flags_dead() {
                    // Or a loop that never ends would stay in the gate copy for ever.
                    if_open(&mut asm, environment, insn, To::Address(insn.at));
                }
                needs_way_out &= gate.is_none() && !insn.flags_dead();
                if position < function.body(block).len() {
                    asm.copy(function, &[*insn]);
                }
            }
            asm.exit(function, block, link);
            if block.continues() && function.blocks.get(index + 1).is_none_or(|next| next.start != block.end) {
                asm.stands(block.end);
                asm.jump(None, link(block.end));
            }
        }
        for (gate, detour, stay) in detours {
            asm.bind(detour);
            decide(&mut asm, environment, gate, stay);
        }
    }
    let (fragment, addresses) = asm.finish()?;
    Ok(GateCopies {
        fragment,
        patches: patches.into_iter().map(|(at, label)| (at, addresses.address(label))).collect(),
    })
}

fn is_tight(function: &Function, gates: &[Gate]) -> bool {
    let loops = function.blocks.iter().filter_map(|block| Some(block.jump_target()?..block.end));
    let mut tight = loops.filter(|it| it.start < it.end && it.end - it.start <= TIGHT_LOOP);
    tight.any(|range| gates.iter().any(|gate| range.contains(&gate.site.at)))
}

fn lone_gate(asm: &mut Asm, environment: &Environment, function: &Function, gate: &Gate) -> Option<Label> {
    let (block, position) =
        function.locate(gate.site.at).map(|(index, position)| (&function.blocks[index], position))?;
    let (start, detour, is_plain) = (asm.bound_label(), asm.label(), position < function.body(block).len());
    if_open(asm, environment, &gate.site, To::Label(detour));
    let stay = asm.bound_label();
    if is_plain {
        asm.copy(function, &[gate.site]);
    } else {
        asm.exit(function, block, To::Address);
    }
    if is_plain || block.continues() {
        asm.stands(gate.site.end());
        asm.jump(None, To::Address(gate.site.end()));
    }
    asm.bind(detour);
    decide(asm, environment, gate, stay);
    Some(start)
}

fn if_open(asm: &mut Asm, environment: &Environment, before: &Insn, to: To) {
    with_flags(asm, before.at, before.flags_dead(), [to], |asm, [to]| {
        compare_stack(asm, environment.control + control::LOW);
        asm.jump(Some(cc::NOT_BELOW), to);
    });
}

/// The rest of a gate, off the gate copy's path. It closes the window when the fuel has run out.
fn decide(asm: &mut Asm, environment: &Environment, gate: &Gate, stay: Label) {
    let (at, flags_dead, enter) = (gate.site.at, gate.site.flags_dead(), asm.label());
    let word = |offset: u64| Place::Address(environment.control + offset);
    let compare_with_zero = |asm: &mut Asm, offset| asm.rip(&[0x48, 0x83, 0x3d], word(offset), &[0]);
    let exits = [To::Address(at), To::Label(stay), To::Label(enter)];
    with_flags(asm, at, flags_dead, exits, |asm, [leave, stay, enter]| {
        compare_with_zero(asm, control::LEAVING);
        asm.jump(Some(cc::NOT_EQUAL), leave);
        compare_stack(asm, environment.control + control::HIGH);
        asm.jump(Some(cc::NOT_BELOW), stay);
        compare_with_zero(asm, control::FUEL);
        asm.jump(Some(cc::NOT_SIGN), enter);
        asm.rip(&[0x48, 0xc7, 0x05], word(control::LOW), &(control::CLOSED as u32).to_le_bytes()); // mov
    });
    asm.stands(at);
    asm.jump(None, To::Label(stay));
    asm.bind(enter);
    count(asm, environment, at, gate.counter, if flags_dead { Spare::Flags } else { Spare::Nothing });
    asm.stands(at);
    asm.jump(None, To::Address(gate.instrumented));
}
