//! The code of a jump through one of the cache's tables, and the tables themselves.

use iced_x86::{Code, Encoder, Instruction, Register};
use rustc_hash::FxHashMap;

use super::GuessKind;
use super::emit::Emitter;
use super::graph::{End, Goal, Graph, NodeId};
use super::tables::{Dispatch, Form, last_writer};
use crate::asm::{Asm, Label, Place, To, cc};
use crate::regs::Regs;
use crate::{EmitError, Function, Insn, Width};

/// What has to be put right where a jump lands, because it is live there: the jump's register, and with `base` also the
/// flags of the `add` that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Repair {
    target: Register,
    base: Option<Register>,
}

impl Repair {
    fn needed(graph: &Graph, form: Form, id: NodeId) -> Option<Self> {
        let node = &graph.nodes[id];
        let live = graph.function(node).live_at(graph.block(node).start);
        match form {
            Form::Offset { target, base } if live.meets(Regs::FLAGS) => Some(Self { target, base: Some(base) }),
            Form::Offset { target, .. } | Form::Pointer { target } if live.meets(Regs::of(target)) => {
                Some(Self { target, base: None })
            }
            _ => None,
        }
    }

    fn emit(self, asm: &mut Asm, original: u64) -> Result<Label, EmitError> {
        let label = asm.bound_label();
        asm.probe(original, 0);
        asm.load_address(self.target, original);
        if let Some(base) = self.base {
            asm.encode(&Instruction::with2(Code::Sub_r64_rm64, self.target, base)?)?;
            asm.encode(&Instruction::with2(Code::Add_r64_rm64, self.target, base)?)?;
        }
        Ok(label)
    }
}

/// What the emitter keeps about the tables.
pub(super) struct Tables {
    labels: Vec<Label>,
    /// One repair that each node needs.
    wanted: FxHashMap<NodeId, Repair>,
    repairs: FxHashMap<(NodeId, Repair), Label>,
    /// Where the guards of each dispatch go when they fail.
    failures: Vec<(Label, NodeId)>,
}

impl Tables {
    pub fn new(asm: &mut Asm, graph: &Graph) -> Self {
        let mut wanted = FxHashMap::default();
        for table in &graph.tables {
            for goal in table.entries.iter().map(|&target| graph.goal(target)) {
                if let Goal::Node(id) = goal {
                    wanted.extend(Repair::needed(graph, table.form, id).map(|repair| (id, repair)));
                }
            }
        }
        let labels = graph.tables.iter().map(|_| asm.label()).collect();
        Self { labels, wanted, repairs: FxHashMap::default(), failures: Vec::new() }
    }
}

impl<'a> Emitter<'a> {
    /// Lets a repair fall into its node. Nothing else may be falling into it.
    pub(super) fn repair_before(&mut self, id: NodeId) -> Result<(), EmitError> {
        if let Some(&repair) = self.tables.wanted.get(&id) {
            let label = repair.emit(&mut self.asm, self.graph.block(&self.graph.nodes[id]).start)?;
            self.tables.repairs.insert((id, repair), label);
        }
        Ok(())
    }

    /// Emits the node's whole block, and after a range check the jump's block too.
    pub(super) fn dispatch(&mut self, id: NodeId, dispatch: &Dispatch) -> Result<(), EmitError> {
        let (node, table) = (&self.graph.nodes[id], &self.graph.tables[dispatch.table]);
        let function = self.graph.function(node);
        let (before, from_load) = function.insns(&function.blocks[dispatch.block]).split_at(dispatch.load);
        let (load, loader) = (&from_load[0], function.instruction(&from_load[0]));
        let (base, index) = (loader.memory_base(), loader.memory_index());
        // What no guard checks was proved from the instructions that set it, so there is no way in after those.
        if let Some(check) = dispatch.range_check {
            self.copy_and_close(function, self.graph.body(node), Some(check.first_relied_on));
            self.asm.replaces(self.graph.last(node).at);
            self.asm.jump(Some(cc::ABOVE), self.to(check.beyond.to));
        }
        let unchecked =
            [(base, dispatch.check_base), (index, dispatch.check_index)].into_iter().filter(|(_, checked)| !checked);
        let first_relied_on = unchecked.filter_map(|(register, _)| last_writer(before, register)).min();
        self.copy_and_close(function, before, first_relied_on);
        self.asm.stands(load.at);
        let failure = self.asm.label();
        self.tables.failures.extend((dispatch.check_base || dispatch.check_index).then_some((failure, id)));
        if dispatch.check_base {
            self.asm.compare_with_address(base, table.address);
            self.asm.jump(Some(cc::NOT_EQUAL), To::Label(failure));
        }
        self.jump_through_table(id, failure)
    }

    /// Nothing after the instruction at `last_open` is a way in, nor is whatever follows `insns`.
    fn copy_and_close(&mut self, function: &Function, insns: &[Insn], last_open: Option<usize>) {
        let (open, closed) = insns.split_at(last_open.map_or(insns.len(), |at| at + 1));
        self.asm.copy(function, open);
        self.asm.entries = false;
        self.asm.copy(function, closed);
    }

    fn compare(&mut self, index: Register, value: usize) -> Result<(), EmitError> {
        let code = if value < 128 { Code::Cmp_rm64_imm8 } else { Code::Cmp_rm64_imm32 };
        self.asm.encode(&Instruction::with2(code, index, value as i32)?)
    }

    /// The node's dispatch, and its instructions from the load to the jump.
    fn load_and_rest(&self, id: NodeId) -> Option<(&'a Dispatch, &'a [Insn])> {
        let (node, graph) = (&self.graph.nodes[id], self.graph);
        let (End::Dispatch(dispatch), function) = (&node.end, graph.function(node)) else { return None };
        Some((dispatch, &function.insns(&function.blocks[dispatch.block])[dispatch.load..]))
    }

    fn jump_through_table(&mut self, id: NodeId, failure: Label) -> Result<(), EmitError> {
        let Some((dispatch, [load, rest @ ..])) = self.load_and_rest(id) else { return Ok(()) };
        let (function, table) = (self.graph.function(&self.graph.nodes[id]), &self.graph.tables[dispatch.table]);
        let mut loader = function.instruction(load);
        if dispatch.check_index {
            self.compare(loader.memory_index(), table.entries.len())?;
            self.asm.jump(Some(cc::NOT_BELOW), To::Label(failure));
        }
        // Any displacement that needs 32 bits serves, as it is about to be replaced.
        loader.set_memory_displacement64(1 << 28);
        loader.set_memory_displ_size(8);
        let mut encoder = Encoder::new(64);
        let len = encoder.encode(&loader, 0)?;
        self.asm.stands(load.at);
        self.asm.bytes(&encoder.take_buffer()[..len - 4]);
        let copy = self.tables.labels[dispatch.table];
        match loader.memory_base() {
            Register::None => self.asm.absolute(Width::Signed32, Place::Label(copy)),
            _ => self.asm.difference(copy, table.address),
        }
        for insn in rest.iter().filter(|insn| !insn.is_nop) {
            self.asm.probe(insn.at, 0);
            self.asm.relocated(function, insn);
        }
        Ok(())
    }

    /// Starts code that is off the hot paths, in the state before the node's load.
    fn before_load(&mut self, label: Label, id: NodeId) {
        self.asm.bind(label);
        self.asm.enter(&self.graph.function(&self.graph.nodes[id]).frame);
        self.load_and_rest(id).into_iter().for_each(|(_, insns)| self.asm.stands(insns[0].at));
    }

    /// Emits what is off the hot paths, and then the tables. No code may follow.
    pub(super) fn finish_tables(&mut self) -> Result<(), EmitError> {
        let graph = self.graph;
        for (label, id) in std::mem::take(&mut self.tables.failures) {
            let Some((_, insns)) = self.load_and_rest(id) else { continue };
            self.before_load(label, id);
            self.count_failure(GuessKind::JumpTable, insns[insns.len() - 1].at, 0);
            // The load is no way in, so it is never patched and cannot lead back here.
            self.asm.jump(None, To::Address(insns[0].at));
        }
        let mut contents = Vec::new();
        for table in &graph.tables {
            let places = table.entries.iter().map(|&target| self.landing(table.form, target));
            contents.push(places.collect::<Result<Vec<_>, _>>()?);
        }
        for ((table, places), &label) in graph.tables.iter().zip(contents).zip(&self.tables.labels) {
            self.asm.start_data()?;
            self.asm.bind(label);
            for place in places {
                match (table.form, place) {
                    (Form::Offset { .. }, Place::Label(label)) => self.asm.difference(label, table.address),
                    // The original's entry, which is the same wherever its module is loaded.
                    (Form::Offset { .. }, Place::Address(target)) => {
                        self.asm.bytes(&(target.wrapping_sub(table.address) as u32).to_le_bytes());
                    }
                    _ => self.asm.table_pointer(place),
                }
            }
        }
        Ok(())
    }

    fn landing(&mut self, form: Form, target: u64) -> Result<Place, EmitError> {
        let Goal::Node(id) = self.graph.goal(target) else { return Ok(Place::Address(target)) };
        let Some(repair) = Repair::needed(self.graph, form, id) else { return Ok(Place::Label(self.labels[id])) };
        if !self.tables.repairs.contains_key(&(id, repair)) {
            self.asm.enter(&self.graph.function(&self.graph.nodes[id]).frame);
            let label = repair.emit(&mut self.asm, target)?;
            self.asm.jump(None, To::Label(self.labels[id]));
            self.tables.repairs.insert((id, repair), label);
        }
        Ok(Place::Label(self.tables.repairs[&(id, repair)]))
    }
}
