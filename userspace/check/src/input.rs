//! What the checker is given.

use reopt_image::Frame;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HintKind {
    /// The original's instructions, at the same offsets. A thread may be moved to the original from any of them.
    Copied,
    /// A thread may be moved to the original from its first instruction.
    Stands,
    /// Like `Stands`, and a jump of five bytes may replace that instruction.
    Call,
    /// Empty: the call before it returns here, where the original's returns to `original`.
    Return,
    /// Empty: the address of the instructions in the `Unpushed` after it.
    Leaf,
    /// The original's instructions, in a call whose return address has not been pushed. `original` is the last byte of
    /// that call. A thread may be moved to the original from any of them, once it has been given that address.
    Unpushed,
    /// Promises nothing.
    Own,
}

/// What the emitter says about the code from `offset` to the next hint. The controller acts on these too, so a false
/// one is a fault.
#[derive(Clone, Copy, Debug)]
pub struct Hint {
    pub offset: u32,
    pub original: u64,
    pub kind: HintKind,
    /// A thread at `original` may be moved here.
    pub is_entry: bool,
    /// Later code relies on what came before, so the walk should make no cut here.
    pub is_carried: bool,
    /// The start of the function to blame.
    pub function: u64,
}

/// Emitted code and its tables, as they would be written into the target.
#[derive(Clone, Debug, Default)]
pub struct Candidate {
    pub base: u64,
    pub bytes: Vec<u8>,
    /// The bytes after this are constants.
    pub code_len: u32,
    pub hints: Vec<Hint>,
    /// More ways in: original addresses, each with the address that stands for it.
    pub entries: Vec<(u64, u64)>,
    /// Likewise, the ways in that the lookup routine may answer with.
    pub landings: Vec<(u64, u64)>,
    /// Addresses among `entries`, each with the only address for which it may leave. A stub that replaces an instruction
    /// of a copy has to go back to that very copy, since another may rely on other inlined calls.
    pub detours: Vec<(u64, u64)>,
    /// Its probes may push words of the program's memory that the original does not read there.
    pub observes: bool,
    /// The unwind and exception tables.
    pub tables: Vec<u8>,
    pub tables_at: u64,
    pub eh_frame_hdr: u64,
}

/// An original function.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub frame: &'a Frame,
    pub bytes: &'a [u8],
}

/// Facts about the process, apart from the candidate and its sources.
pub trait World {
    /// Up to 15 bytes of unpatched original code.
    fn code(&mut self, at: u64) -> Option<Vec<u8>>;
    /// The little-endian value of `len` bytes, at most 8, of read-only data.
    fn constant(&mut self, at: u64, len: usize) -> Option<u64>;
    /// Whether this function does nothing, so that calls to it may be left out.
    fn is_trigger(&self, at: u64) -> bool;
    /// Whether this byte is in the one range of writable memory of ours, which the program knows nothing about.
    fn is_scratch(&self, at: u64) -> bool;
    /// If this word is a pointer of ours that always leads to some original code or to a copy of it: that code.
    fn link(&self, at: u64) -> Option<u64>;
    /// If this is a way into code that was checked before: the original address that it stands for.
    fn stands_for(&self, at: u64) -> Option<u64>;
    /// Called after each small piece of the work.
    fn pause(&mut self) {}
}
