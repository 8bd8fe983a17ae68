//! Instructions as people read them.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Formatter, IntelFormatter, Mnemonic, OpKind};

#[derive(Clone, Debug)]
pub struct Line {
    pub at: u64,
    pub len: usize,
    /// In Intel's syntax.
    pub text: String,
    /// Where a direct jump or branch leads.
    pub target: Option<u64>,
    /// Whether the next instruction can run after it.
    pub continues: bool,
    pub is_padding: bool,
}

impl Line {
    pub fn end(&self) -> u64 {
        self.at.wrapping_add(self.len as u64)
    }

    /// Direct and unconditional.
    pub fn is_jump(&self) -> bool {
        self.target.is_some() && !self.continues
    }
}

pub fn lines(bytes: &[u8], at: u64) -> impl Iterator<Item = Line> + '_ {
    let mut formatter = IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_show_branch_size(false);
    options.set_space_after_operand_separator(true);
    Decoder::with_ip(64, bytes, at, DecoderOptions::NONE).into_iter().map(move |instruction| {
        let (mut text, flow) = (String::new(), instruction.flow_control());
        formatter.format(&instruction, &mut text);
        let is_branch = instruction.op0_kind() == OpKind::NearBranch64 && flow != FlowControl::Call;
        Line {
            at: instruction.ip(),
            len: instruction.len(),
            text,
            target: is_branch.then(|| instruction.near_branch_target()),
            continues: !matches!(
                flow,
                FlowControl::UnconditionalBranch | FlowControl::IndirectBranch | FlowControl::Return
            ),
            is_padding: instruction.mnemonic() == Mnemonic::Nop,
        }
    })
}
