//! What the checker can find.

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error("no instruction can be decoded")]
    Undecodable,
    #[error("the span table does not fit the code")]
    Hint,
    #[error("the instruction is not the one that the original has at {0:#x}")]
    Instruction(u64),
    #[error("an instruction of ours is not one that the checker knows")]
    Unknown,
    #[error("the original, at {0:#x}, does not go where the copy goes")]
    Successor(u64),
    #[error("a register or flag that is live at {0:#x} differs from the original's")]
    LiveValue(u64),
    #[error("the stack pointer is not the original's")]
    StackPointer,
    #[error("it overwrites the program's memory")]
    Store,
    #[error("it reads memory that the original does not")]
    Load,
    #[error("it reads a pointer twice, which another thread could change in between")]
    Torn,
    #[error("it can fault for the program where it does not stand for the original")]
    HiddenFault,
    #[error("it loops while the original stands still")]
    NoProgress,
    #[error("the lookup routine does not preserve the program's state")]
    Lookup,
    #[error("the unwind tables are malformed")]
    Tables,
    #[error("the unwind row is not the original's at {0:#x}")]
    Row(u64),
    #[error("exceptions are not handled as at {0:#x} in the original")]
    Handler(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("at {at:#x} in the copy, {flaw}")]
pub struct Fault {
    pub at: u64,
    /// The start of the function whose copy is wrong. `None` puts the whole candidate in doubt.
    pub function: Option<u64>,
    pub flaw: Flaw,
}
