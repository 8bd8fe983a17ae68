//! Finding cycles of the copy on which the original does nothing.

use rustc_hash::FxHashSet;

/// The paths from a cut or a way in to a cut or a far pointer, by their addresses in the copy, on which the original ran
/// no instruction.
#[derive(Default)]
pub(crate) struct Stalls(Vec<(u64, u64)>);

impl Stalls {
    pub fn add(&mut self, from: u64, to: u64) {
        self.0.push((from, to));
    }

    /// Every address from which such paths lead to one of `goals`.
    pub fn leading_to(&self, goals: impl Iterator<Item = u64>) -> FxHashSet<u64> {
        let mut reversed: Vec<(u64, u64)> = self.0.iter().map(|&(from, to)| (to, from)).collect();
        reversed.sort_unstable();
        let (mut pending, mut seen) = (Vec::from_iter(goals), FxHashSet::default());
        while let Some(at) = pending.pop() {
            pending.extend(next(&reversed, at).filter(|&from| seen.insert(from)));
        }
        seen
    }

    /// At least one cut on each cycle.
    pub fn cycles(&mut self) -> Vec<u64> {
        self.0.sort_unstable();
        let reaches = |start: u64, goal: u64| {
            let (mut pending, mut seen) = (vec![start], FxHashSet::default());
            while let Some(at) = pending.pop() {
                if at == goal {
                    return true;
                }
                pending.extend(next(&self.0, at).filter(|&to| seen.insert(to)));
            }
            false
        };
        // Every cycle has a path that does not go forward.
        self.0.iter().filter(|&&(from, to)| to <= from && reaches(to, from)).map(|&(from, _)| from).collect()
    }
}

/// Where the sorted `paths` lead from `at`.
fn next(paths: &[(u64, u64)], at: u64) -> impl Iterator<Item = u64> {
    let rest = paths[paths.partition_point(|&(from, _)| from < at)..].iter();
    rest.take_while(move |(from, _)| *from == at).map(|&(_, to)| to)
}
