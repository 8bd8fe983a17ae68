//! Keeping the loader from unloading a library between our last look at it and its swap.
//!
//! A swap replaces whatever is at its address. glibc's loader says that it is about to unload something, and then calls
//! an empty function for debuggers to stop in. That function is patched to wait while the latch is shut, which it is for
//! one system call at a time. If we die, the wait runs out and opens the latch.

use reopt_process::{Process, ProcessError};

/// The fields of `r_debug`.
const VERSION: u64 = 0;
const STATE: u64 = 24;
const NEXT: u64 = 40;
const CONSISTENT: u32 = 0;
const MOST_NAMESPACES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Latch {
    /// The byte that shuts it, once the patch is in.
    pub word: Option<u64>,
    /// The `ret` that is patched. `None` if the function has another shape.
    pub site: Option<u64>,
    /// The loader's `r_debug`.
    pub debug: u64,
}

impl Latch {
    /// Runs `work` while no library can go. Fails with `Busy` if one is coming or going just now.
    pub fn hold<T>(
        latch: Option<Self>,
        process: &Process,
        work: impl FnOnce() -> reopt_process::Result<T>,
    ) -> reopt_process::Result<T> {
        let Some(latch) = latch else { return work() };
        let set = |value: u8| latch.word.map_or(Ok(()), |word| process.write(word, &[value]));
        set(1)?;
        let busy = ProcessError::Busy("it keeps loading and unloading libraries");
        let outcome = if latch.is_consistent(process) { work() } else { Err(busy) };
        set(0).and(outcome)
    }

    fn is_consistent(&self, process: &Process) -> bool {
        let field = |debug: u64, offset: u64| process.read_u64(debug.wrapping_add(offset)).unwrap_or(0);
        let next = |&debug: &u64| Some(field(debug, NEXT)).filter(|&at| at != 0 && field(debug, VERSION) as u32 >= 2);
        let mut namespaces = std::iter::successors(Some(self.debug), next).take(MOST_NAMESPACES);
        namespaces.all(|debug| field(debug, STATE) as u32 == CONSISTENT)
    }
}
