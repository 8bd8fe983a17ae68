//! How far ahead each prefetch should look, if at all.
//!
//! All distances take turns in short windows, with one in which nothing is prefetched. Each prefetch counts its own loop's
//! iterations, and keeps the distance at which they come fastest if that is a clear gain.

use crate::estimate::{Pair, Slice, Speedup, estimate};

/// In iterations. The first prefetches nothing.
const DISTANCES: [u32; 4] = [0, 6, 16, 48];
const LEAST_TURNS: usize = 8;
const MOST_TURNS: usize = 40;
/// Counting slows the loop either way, and captures stay on, so a small gain here can be a loss.
const LEAST_GAIN: f64 = 1.06;

pub struct Ranging {
    prefetches: usize,
    /// Each window's distance, by its index, and what was counted in it.
    windows: Vec<(usize, Slice)>,
}

impl Ranging {
    pub fn new(prefetches: usize) -> Self {
        Self { prefetches, windows: Vec::new() }
    }

    /// The order changes with each turn, so as to keep step with no cycle in the program.
    fn next_index(&self) -> usize {
        let (turn, position) = (self.windows.len() / DISTANCES.len(), self.windows.len() % DISTANCES.len());
        (position * [1, 3][turn / DISTANCES.len() % 2] + turn) % DISTANCES.len()
    }

    /// The distance for the next window. `None` once enough is known.
    pub fn next_distance(&self) -> Option<u32> {
        let (turns, is_between) =
            (self.windows.len() / DISTANCES.len(), self.windows.len().is_multiple_of(DISTANCES.len()));
        let is_clear = |prefetch: usize| {
            let is_useless = |index| self.speedup(prefetch, index).is_some_and(|it| it.high < LEAST_GAIN);
            self.best(prefetch).is_some_and(|(_, it)| it.is_precise()) || (1..DISTANCES.len()).all(is_useless)
        };
        let is_over = is_between && turns >= LEAST_TURNS && (turns >= MOST_TURNS || (0..self.prefetches).all(is_clear));
        (!is_over).then(|| DISTANCES[self.next_index()])
    }

    /// Takes a window at that distance, with a count for each prefetch.
    pub fn add(&mut self, window: Slice) {
        self.windows.push((self.next_index(), window));
    }

    /// Only of the turns in which its loop ran in both windows.
    fn speedup(&self, prefetch: usize, index: usize) -> Option<Speedup> {
        let pair = |turn: &[(usize, Slice)]| {
            let side = |wanted: usize| {
                let (_, window) = turn.iter().find(|(index, _)| *index == wanted)?;
                let count =
                    window.counts.get(prefetch).copied().filter(|&count| count > 0.0 && window.seconds > 0.0)?;
                Some(vec![Slice { seconds: window.seconds, counts: vec![count] }])
            };
            Some(Pair { on: side(index)?, off: side(0)? })
        };
        estimate(&self.windows.chunks(DISTANCES.len()).filter_map(pair).collect::<Vec<_>>())
    }

    /// The prefetch's distance, and what its loop gains by that. `None` if it should go.
    pub fn best(&self, prefetch: usize) -> Option<(u32, Speedup)> {
        let all = (1..DISTANCES.len()).filter_map(|index| Some((DISTANCES[index], self.speedup(prefetch, index)?)));
        all.max_by(|a, b| a.1.estimate.total_cmp(&b.1.estimate))
            .filter(|(_, it)| it.low >= LEAST_GAIN.sqrt() && it.estimate >= LEAST_GAIN)
    }
}
