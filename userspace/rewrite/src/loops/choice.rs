//! Which of a loop's paths become its trace, or why none does.

/// Fewer iterations than this say too little, unless the user asked for no more.
const MIN_ITERATIONS: u64 = 30;
/// A trace that most iterations leave only takes up room.
const MIN_COVERAGE: f64 = 0.5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    /// A path copy stops after this many iterations. Zero makes none.
    pub iterations: u64,
    /// Paths are taken until they have this share of the iterations, or there are `paths` of them.
    pub coverage: f64,
    pub paths: usize,
    /// The share of iterations that exits must stay under.
    pub exits: f64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { iterations: 4000, coverage: 0.9, paths: 5, exits: 0.1 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathCount {
    /// The path register at the back-edge.
    pub value: u64,
    /// The first address of each block.
    pub blocks: Vec<u64>,
    pub count: u64,
}

/// What a path copy counted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LoopCounts {
    pub header: u64,
    /// Passes through the header, however they ended.
    pub iterations: u64,
    pub exits: u64,
    /// Most frequent first. Iterations that found the table full are in none.
    pub paths: Vec<PathCount>,
    /// This many of the first paths form the trace.
    pub traced: usize,
}

/// Why a hot loop keeps its edge-count layout, as users read it.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Rejection {
    #[error("path counting is off")]
    Off,
    #[error("its longest path needs a register of {0} bits, and the limit is 64")]
    TooManyBits(u32),
    #[error("its region has {0} blocks, too many to copy")]
    TooLarge(usize),
    #[error("its paths were not counted, because only the {0} hottest loops' are")]
    TooManyLoops(usize),
    #[error("the instrumented copy has no place from which to enter a path copy")]
    NoWayIn,
    #[error("there was no memory for a path copy (see --max-memory)")]
    NoMemory,
    #[error("it ran only {0} iterations while paths were counted, too few to judge")]
    TooFewIterations(u64),
    #[error("exits are {:.1}% of iterations, and must be under {:.1}%", share * 100.0, limit * 100.0)]
    Exits { share: f64, limit: f64 },
    #[error("its {paths} most frequent paths cover only {:.1}% of iterations", share * 100.0)]
    Scattered { paths: usize, share: f64 },
}

/// How many of the first paths to trace.
pub fn choose(counts: &LoopCounts, limits: &Limits) -> Result<usize, Rejection> {
    if counts.iterations < MIN_ITERATIONS.min(limits.iterations).max(1) {
        return Err(Rejection::TooFewIterations(counts.iterations));
    }
    // A quotient is rounded as a percentage's is, so a count that is exactly at a limit compares as equal.
    let share = |count: u64| count as f64 / counts.iterations as f64;
    if share(counts.exits) >= limits.exits {
        return Err(Rejection::Exits { share: share(counts.exits), limit: limits.exits });
    }
    let (mut paths, mut covered) = (0, 0u64);
    for path in counts.paths.iter().take(limits.paths) {
        if share(covered) >= limits.coverage {
            break;
        }
        (paths, covered) = (paths + 1, covered.saturating_add(path.count));
    }
    if share(covered) < MIN_COVERAGE.min(limits.coverage) {
        return Err(Rejection::Scattered { paths, share: share(covered) });
    }
    Ok(paths)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(counts: &[u64], exits: u64) -> Result<usize, Rejection> {
        let paths = counts.iter().map(|&count| PathCount { value: 1, blocks: Vec::new(), count }).collect();
        let iterations = counts.iter().sum::<u64>() + exits;
        choose(&LoopCounts { iterations, exits, paths, ..LoopCounts::default() }, &Limits::default())
    }

    #[test]
    fn each_limit_holds_to_the_last_iteration() {
        assert_eq!((chosen(&[90_000, 10_000], 0), chosen(&[89_999, 10_001], 0)), (Ok(1), Ok(2)));
        assert_eq!(chosen(&[90_001], 9_999), Ok(1));
        assert_eq!(chosen(&[90_000], 10_000), Err(Rejection::Exits { share: 0.1, limit: 0.1 }));
        assert_eq!((chosen(&[30], 0), chosen(&[29], 0)), (Ok(1), Err(Rejection::TooFewIterations(29))));
        assert_eq!(chosen(&[10; 10], 0), Ok(5));
        assert!(matches!(chosen(&[10; 11], 0), Err(Rejection::Scattered { paths: 5, .. })));
    }
}
