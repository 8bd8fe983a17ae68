//! A speed-up from the CPU times of launches with and without the code.
//!
//! Launches do different work, so it takes many to see a gain. It takes few where the same commands have run both ways.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use crate::estimate::{MIN_PAIRS, Speedup, student_95};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Timing {
    pub command: u64,
    pub seconds: f64,
    pub has_code: bool,
}

/// By whichever way gives the narrower interval.
pub(super) fn estimate(timings: &VecDeque<Timing>) -> Option<Speedup> {
    let both = [by_command(timings), by_side(timings)].into_iter().flatten();
    let (estimate, margin) =
        both.filter(|(it, margin)| (it * margin).is_normal()).min_by(|a, b| a.1.total_cmp(&b.1))?;
    Some(Speedup { estimate, low: estimate / margin, high: estimate * margin })
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The ratio of the two sides' means, and the factor by which it may be off. A few launches can all miss the long ones,
/// so the spread is that of both sides together.
fn by_side(timings: &VecDeque<Timing>) -> Option<(f64, f64)> {
    let mut sides: [Vec<f64>; 2] = Default::default();
    timings.iter().for_each(|timing| sides[usize::from(timing.has_code)].push(timing.seconds));
    let ([without, with], degrees) = (sides.each_ref().map(|side| mean(side)), timings.len() as f64 - 2.0);
    let squares = timings.iter().map(|it| (it.seconds / if it.has_code { with } else { without } - 1.0).powi(2));
    let variance = squares.sum::<f64>() / degrees * sides.iter().map(|side| 1.0 / side.len() as f64).sum::<f64>();
    let is_enough = sides.iter().all(|side| side.len() >= MIN_PAIRS);
    is_enough.then(|| (without / with, (variance.sqrt() * student_95(degrees)).exp()))
}

/// The same from the commands that have run both ways, with a jackknife's interval.
fn by_command(timings: &VecDeque<Timing>) -> Option<(f64, f64)> {
    let mut commands = BTreeMap::<u64, [Vec<f64>; 2]>::new();
    timings.iter().for_each(|it| commands.entry(it.command).or_default()[usize::from(it.has_code)].push(it.seconds));
    let both = commands.values().filter(|sides| sides.iter().all(|side| !side.is_empty()));
    let pairs: Vec<[f64; 2]> = both.map(|sides| sides.each_ref().map(|side| mean(side))).collect();
    let ([without, with], n) = ([0, 1].map(|side| pairs.iter().map(|it| it[side]).sum::<f64>()), pairs.len() as f64);
    let others: Vec<f64> = pairs.iter().map(|pair| ((without - pair[0]) / (with - pair[1])).ln()).collect();
    let middle = mean(&others);
    let variance = others.iter().map(|other| (other - middle).powi(2)).sum::<f64>() * (n - 1.0) / n;
    (pairs.len() >= MIN_PAIRS).then(|| (without / with, (variance.sqrt() * student_95(n - 1.0)).exp()))
}
