//! A decoded function, with what a profile needs to know of it besides its counts.

use std::collections::BTreeMap;

use reopt_rewrite::idioms::{self, JumpTable};
use reopt_rewrite::{Exit, Function, Refusal, stub_slot};
use rustc_hash::FxHashMap;

use crate::patching::modules::Modules;
use crate::patching::target::Target;

/// A decoded function. It is kept because the target may have gone when the counts come in.
pub(super) struct Shape {
    pub function: Function,
    /// By the address of the jump.
    pub tables: FxHashMap<u64, JumpTable>,
    /// The blocks that end by calling something whose job is to throw.
    pub throws: Vec<usize>,
}

pub(super) type Shapes = BTreeMap<u64, Shape>;

impl Shape {
    pub fn decode(target: &mut Target, start: u64, entries: &[u64]) -> Result<Self, Refusal> {
        let function = target.code().copyable(start, entries)?;
        let tables = idioms::jump_tables(&function, &mut target.code());
        let is_throw = |index: &usize| match function.blocks[*index].exit {
            Exit::Call(to) => is_thrower(&target.modules, to.address),
            _ => false,
        };
        Ok(Self { throws: (0..function.blocks.len()).filter(is_throw).collect(), tables, function })
    }
}

/// Whether the function or linker stub at `at` is one of the C++ runtime's that always throw.
fn is_thrower(modules: &Modules, at: u64) -> bool {
    let Some(module) = modules.at(at) else { return false };
    let slot = || stub_slot(&module.image.read(module.svma(at), 16)?, at);
    let symbol = module.image.symbol_at(module.svma(at)).map(|symbol| &*symbol.name);
    let name = symbol.or_else(|| module.image.loader_slot(module.svma(slot()?))).unwrap_or_default();
    matches!(name, "__cxa_throw" | "__cxa_rethrow" | "__cxa_bad_cast" | "__cxa_bad_typeid")
        || (name.starts_with("_ZSt") && name.contains("__throw_"))
}
