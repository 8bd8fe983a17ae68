//! Finding cycles of the copy on which the original does nothing.

use rustc_hash::FxHashSet;

/// The paths from one cut to another, by their addresses in the copy, on which the original ran no instruction.
#[derive(Default)]
pub(crate) struct Stalls(Vec<(u64, u64)>);

impl Stalls {
    pub fn add(&mut self, from: u64, to: u64) {
        self.0.push((from, to));
    }

    /// At least one cut on each cycle.
    pub fn cycles(mut self) -> Vec<u64> {
        self.0.sort_unstable();
        let reaches = |start: u64, goal: u64| {
            let (mut pending, mut seen) = (vec![start], FxHashSet::default());
            while let Some(at) = pending.pop() {
                if at == goal {
                    return true;
                }
                let paths = self.0[self.0.partition_point(|&(from, _)| from < at)..].iter();
                pending
                    .extend(paths.take_while(|(from, _)| *from == at).map(|&(_, to)| to).filter(|&to| seen.insert(to)));
            }
            false
        };
        // Every cycle has a path that does not go forward.
        self.0.iter().filter(|&&(from, to)| to <= from && reaches(to, from)).map(|&(from, _)| from).collect()
    }
}
