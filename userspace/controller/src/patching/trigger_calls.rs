//! The patch that removes a call to `llvm_first_trigger`.

use reopt_rewrite::sites::{self, CALL};

use super::modules::Module;
use super::text::Bytes;

/// `test eax, imm32`, which changes only what any call may: the flags.
const TEST: u8 = 0xa9;

/// If `call`, at `at`, calls the module's trigger: what makes it stop. Only the first byte differs. So nothing can tear
/// it, and a uprobe that comes and goes leaves a whole call.
pub(crate) fn removal(module: &Module, at: u64, call: Bytes) -> Option<Bytes> {
    let (trigger, [CALL, a, b, c, d]) = (module.trigger?, call) else { return None };
    (sites::leads_to(at, call) == Some(trigger)).then_some([TEST, a, b, c, d])
}
