//! From counts and CPU times to a speed-up with a confidence interval.
//!
//! Any fixed, weighted sum of the counters is a measure of work, and the speed-up is work per second with the optimized code on
//! over the same with it off. The weights only set the noise: a program does different things in different windows.
//! So they are fitted, by non-negative least squares, to predict the CPU time of short slices. The interval is a
//! jackknife's, which leaves out one pair of windows at a time and fits again.

use serde::{Deserialize, Serialize};

pub(crate) const MIN_PAIRS: usize = 4;
/// A counter whose own speed-up is this many times from the median counter's does not measure the same thing in both.
/// Less than that can be chance: a job may fall in many more windows of one side than of the other.
const OUTLIER: f64 = 16.0;
/// Shares the weight among counters that say the same.
const RIDGE: f64 = 0.01;
/// Measuring disturbs the program a little, so a loss of under 1% is not believed.
const DRAW: f64 = 0.99;
const NARROW: f64 = 0.03;
const ROUGH: f64 = 0.25;
const FITS: usize = 12;
const SWEEPS: usize = 20;

/// The program's speed with the optimized code over its speed without, and the bounds of a 95% confidence interval.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Speedup {
    pub estimate: f64,
    pub low: f64,
    pub high: f64,
}

impl Speedup {
    /// What to count on.
    pub fn cautious(&self) -> f64 {
        self.low.midpoint(self.estimate)
    }

    pub(crate) fn is_loss(&self) -> bool {
        self.high < DRAW
    }

    /// Whether the interval is narrow, or within a small share of the gain.
    pub(crate) fn is_precise(&self) -> bool {
        self.high - self.low < NARROW.max((self.estimate - 1.0) * ROUGH)
    }

    pub(crate) fn is_no_loss(&self) -> bool {
        self.low >= DRAW
    }

    pub(crate) fn is_win(&self) -> bool {
        self.low > 1.0
    }

    /// Whether the code may be left with nobody to try it again.
    pub(crate) fn may_be_kept(&self) -> bool {
        self.estimate >= DRAW
    }
}

#[derive(Clone, Debug)]
pub struct Slice {
    pub seconds: f64,
    pub counts: Vec<f64>,
}

/// Two windows, one right after the other.
#[derive(Clone, Debug, Default)]
pub struct Pair {
    pub on: Vec<Slice>,
    pub off: Vec<Slice>,
}

/// Sums over the slices of one side.
#[derive(Clone)]
struct Sums {
    seconds: f64,
    counts: Vec<f64>,
    counts_by_seconds: Vec<f64>,
    /// A square matrix, by rows.
    counts_by_counts: Vec<f64>,
}

impl Sums {
    fn new(len: usize) -> Self {
        let zeros = |len| vec![0.0; len];
        Self { seconds: 0.0, counts: zeros(len), counts_by_seconds: zeros(len), counts_by_counts: zeros(len * len) }
    }

    /// Adds the `used` counters of `slices`, or with a `sign` of -1 takes them out again.
    fn add(&mut self, slices: &[Slice], used: &[usize], sign: f64) {
        for slice in slices {
            self.seconds += sign * slice.seconds;
            for (row, count) in used.iter().map(|&counter| sign * slice.counts[counter]).enumerate() {
                self.counts[row] += count;
                self.counts_by_seconds[row] += count * slice.seconds;
                let products = self.counts_by_counts[row * used.len()..].iter_mut().zip(used);
                products.for_each(|(product, &other)| *product += count * slice.counts[other]);
            }
        }
    }

    fn rate(&self, weights: &[f64]) -> f64 {
        dot(&self.counts, weights) / self.seconds
    }
}

/// `None` if there are too few pairs, or no counter has moved on both sides.
pub(crate) fn estimate(pairs: &[Pair]) -> Option<Speedup> {
    let (used, guess) = usable_counters(pairs).filter(|_| pairs.len() >= MIN_PAIRS)?;
    let (mut on, mut off) = (Sums::new(used.len()), Sums::new(used.len()));
    for pair in pairs {
        on.add(&pair.on, &used, 1.0);
        off.add(&pair.off, &used, 1.0);
    }
    let without = |pair: &Pair| {
        let (mut on, mut off) = (on.clone(), off.clone());
        on.add(&pair.on, &used, -1.0);
        off.add(&pair.off, &used, -1.0);
        fit(&on, &off, guess).ln()
    };
    let (others, n): (Vec<f64>, f64) = (pairs.iter().map(without).collect(), pairs.len() as f64);
    let mean = others.iter().sum::<f64>() / n;
    let error = (others.iter().map(|other| (other - mean).powi(2)).sum::<f64>() * (n - 1.0) / n).sqrt();
    let (estimate, margin) = (fit(&on, &off, guess), (error * student_95(n - 1.0)).exp());
    (estimate * margin).is_finite().then_some(Speedup { estimate, low: estimate / margin, high: estimate * margin })
}

/// Also returns the median counter's speed-up.
fn usable_counters(pairs: &[Pair]) -> Option<(Vec<usize>, f64)> {
    let ratio = |counter: usize| {
        let rate = |side: fn(&Pair) -> &[Slice]| {
            let slices = pairs.iter().flat_map(side);
            slices.clone().map(|slice| slice.counts[counter]).sum::<f64>() / slices.map(|s| s.seconds).sum::<f64>()
        };
        (counter, rate(|pair| &pair.on) / rate(|pair| &pair.off))
    };
    let counters = 0..pairs.first()?.on.first()?.counts.len();
    let mut ratios: Vec<(usize, f64)> = counters.map(ratio).filter(|(_, ratio)| ratio.is_normal()).collect();
    ratios.sort_unstable_by(|a, b| a.1.total_cmp(&b.1));
    let median = ratios.get(ratios.len() / 2)?.1;
    let agreeing = ratios.iter().filter(|(_, ratio)| (median / OUTLIER..median * OUTLIER).contains(ratio));
    Some((agreeing.map(|(counter, _)| *counter).collect(), median))
}

/// Takes turns at fitting the weights, by coordinate descent, and the speed-up that they give.
fn fit(on: &Sums, off: &Sums, mut speedup: f64) -> f64 {
    let len = on.counts.len();
    let products: Vec<f64> = on.counts_by_counts.iter().zip(&off.counts_by_counts).map(|(a, b)| a + b).collect();
    let mut weights = vec![0.0; len];
    for _ in 0..FITS {
        for (index, row) in products.chunks(len).enumerate().cycle().take(SWEEPS * len) {
            let goal = on.counts_by_seconds[index] * speedup + off.counts_by_seconds[index];
            let unexplained = goal - dot(row, &weights) + row[index] * weights[index];
            weights[index] = if row[index] > 0.0 { unexplained.max(0.0) / (row[index] * (1.0 + RIDGE)) } else { 0.0 };
        }
        speedup = on.rate(&weights) / off.rate(&weights);
    }
    speedup
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The two-sided 95% point of Student's t, from its series in the degrees of freedom. Good to 1% from three on.
pub(crate) fn student_95(degrees: f64) -> f64 {
    1.96 + 2.372 / degrees + 2.823 / degrees.powi(2) + 2.556 / degrees.powi(3)
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Dice(u64);

    impl Dice {
        /// From 0 to 1.
        fn roll(&mut self) -> f64 {
            self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (self.0 >> 11) as f64 / (1u64 << 53) as f64
        }
    }

    /// A program that does one of three jobs in each window, whose counters tick at very different rates, on a machine
    /// whose speed varies by up to `noise` from window to window.
    fn trial(dice: &mut Dice, speedup: f64, noise: f64, pairs: usize) -> Vec<Pair> {
        let mut window = |speed: f64| {
            let (job, speed) = ((dice.roll() * 3.0) as usize, speed * (1.0 + noise * (2.0 * dice.roll() - 1.0)));
            let mut counts = vec![0.0; 3];
            counts[job] = [10.0, 300.0, 5000.0][job] * speed;
            vec![Slice { seconds: 0.01, counts }; 5]
        };
        (0..pairs).map(|_| Pair { on: window(speedup), off: window(1.0) }).collect()
    }

    #[test]
    fn the_interval_holds_the_truth_about_95_times_in_100_and_is_narrow() {
        let mut dice = Dice(1);
        let found: Vec<Speedup> = (0..400).map(|_| estimate(&trial(&mut dice, 1.3, 0.05, 18)).unwrap()).collect();
        let right = found.iter().filter(|found| (found.low..found.high).contains(&1.3)).count();
        assert!((365..=398).contains(&right), "{right}");
        let width = found.iter().map(|found| found.high - found.low).sum::<f64>() / 400.0;
        assert!(width < 0.08, "{width}");
    }

    #[test]
    fn a_very_noisy_machine_widens_the_interval_instead_of_showing_a_loss() {
        let mut dice = Dice(2);
        let found = (0..400).filter_map(|_| estimate(&trial(&mut dice, 1.0, 0.6, 6)));
        let losses = found.filter(Speedup::is_loss).count();
        assert!(losses <= 16, "{losses}");
    }

    #[test]
    fn a_counter_that_the_traces_bypass_is_left_out() {
        let mut pairs = trial(&mut Dice(3), 1.3, 0.01, 18);
        for pair in &mut pairs {
            pair.on.iter_mut().for_each(|slice| slice.counts.push(1.0));
            pair.off.iter_mut().for_each(|slice| slice.counts.push(1000.0));
        }
        assert!((1.28..1.32).contains(&estimate(&pairs).unwrap().estimate));
    }

    #[test]
    fn too_little_evidence_gives_no_estimate() {
        assert!(estimate(&trial(&mut Dice(4), 1.3, 0.0, MIN_PAIRS - 1)).is_none());
        let still = vec![Slice { seconds: 0.01, counts: vec![0.0; 2] }];
        assert!(estimate(&vec![Pair { on: still.clone(), off: still }; 10]).is_none());
    }
}
