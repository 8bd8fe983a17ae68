//! The patch that removes a call to `llvm_first_trigger`.

use reopt_process::PAGE;
use reopt_rewrite::sites;

use super::modules::Module;
use super::text::Bytes;

pub(crate) const NOP: Bytes = [0x0f, 0x1f, 0x44, 0x00, 0x00];

/// If `call`, at `at`, calls the module's trigger: what makes it stop. Only the bytes on one page differ, since a write
/// that crosses a page can be torn by our death.
pub(crate) fn removal(module: &Module, at: u64, call: Bytes) -> Option<Bytes> {
    const NOP_THEN_RETURN: [u8; 2] = [0x90, 0xc3];
    let (trigger, [0xe8, a, b, c, d]) = (module.trigger?, call) else { return None };
    if sites::jump_target(at, [0xe9, a, b, c, d]) != Some(trigger) {
        return None;
    }
    match PAGE - at % PAGE {
        // Call the instruction after the probed one.
        1 if module.file_bytes(trigger, 2)? == NOP_THEN_RETURN => {
            sites::jump(at, trigger + 1).map(|[_, a, b, c, d]| [0xe8, a, b, c, d])
        }
        1 => None,
        // Jump over the rest.
        2..=4 => Some([0xeb, 3, b, c, d]),
        _ => Some(NOP),
    }
}
