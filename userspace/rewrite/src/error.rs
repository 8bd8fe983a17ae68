//! Why code cannot be emitted or moved.

use iced_x86::IcedError;

#[derive(Debug, thiserror::Error)]
pub enum EmitError {
    #[error("the code cache is full")]
    Full,
    #[error("{0:#x} is out of reach of the code cache")]
    OutOfReach(u64),
    #[error("cannot encode an instruction: {0}")]
    Encode(#[from] IcedError),
    #[error("cannot encode unwind data: {0}")]
    Unwind(#[from] gimli::write::Error),
    #[error("{0:#x} has no counterpart at the new addresses")]
    Unmapped(u64),
    #[error("code can move only by whole cache lines")]
    Misaligned,
    #[error("a relocation lies outside its fragment")]
    Malformed,
}
