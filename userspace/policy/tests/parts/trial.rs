use std::time::Duration;

use reopt_policy::{Pair, Rigour, Slice, Time, Trial, Tuning, Verdict};

fn verdict(seed: u64, speedup: f64, noise: f64, rigour: Rigour) -> (Verdict, Time) {
    let (verdict, took, _) = run(seed, speedup, noise, rigour);
    (verdict, took)
}

/// For a program whose speed varies by up to `noise` from window to window. Also returns how long it took, and for how
/// long the code was off.
fn run(seed: u64, speedup: f64, noise: f64, rigour: Rigour) -> (Verdict, Time, Duration) {
    finish(&mut Trial::new(&Tuning::default(), Time::ZERO, rigour), seed, speedup, noise)
}

fn finish(trial: &mut Trial, seed: u64, speedup: f64, noise: f64) -> (Verdict, Time, Duration) {
    let (mut rng, mut now, mut all_off) = (fastrand::Rng::with_seed(seed), Time::ZERO, Duration::ZERO);
    loop {
        let [off, on] = [1.0, speedup].map(|speed| {
            let (length, speed) = (trial.next_window(), speed * (1.0 + noise * (2.0 * rng.f64() - 1.0)));
            now += length;
            let seconds = length.as_secs_f64();
            vec![Slice { seconds, counts: vec![1e5 * speed * seconds, 3e4 * speed * seconds] }]
        });
        assert!(!trial.is_hopeless(now), "seed {seed}");
        let was_off = Duration::from_secs_f64(off[0].seconds);
        all_off += was_off;
        if let Some(verdict) = trial.add(now, Pair { on, off }) {
            return (verdict, now, all_off);
        }
        now += trial.rest(was_off);
    }
}

#[test]
fn a_true_loss_is_found() {
    for seed in 0..60 {
        let (found, took) =
            verdict(seed, 0.6 + 0.005 * seed as f64, 0.1, [Rigour::Rough, Rigour::Full][seed as usize % 2]);
        assert!(matches!(found, Verdict::Loses(_)) && took < Duration::from_secs(3), "seed {seed}: {found:?} {took:?}");
    }
}

#[test]
fn code_that_looks_slower_never_stands() {
    for seed in 0..100 {
        let (found, _) = verdict(seed, 0.96, 0.2, Rigour::Full);
        assert!(!matches!(found, Verdict::Stands(it) if it.estimate < 0.97), "seed {seed}: {found:?}");
    }
}

#[test]
fn code_that_gains_is_off_for_under_a_tenth_of_five_seconds() {
    for seed in 0..60 {
        let (_, took, off) = run(seed, 1.3, 0.003 * seed as f64, Rigour::Full);
        assert!(off < took.max(Duration::from_secs(5)) / 10, "seed {seed}: {off:?} of {took:?}");
    }
}

#[test]
fn a_trial_that_siblings_wait_for_takes_no_rests_and_seldom_proves_a_small_loss_a_gain() {
    for seed in 0..60 {
        let (found, took, off) = run(seed, 1.3, 0.15, Rigour::Awaited);
        assert!(matches!(found, Verdict::Stands(it) if it.low > 1.0) && off > took / 3, "seed {seed}: {found:?}");
    }
    let wins = |&seed: &u64| matches!(verdict(seed, 0.98, 0.1, Rigour::Awaited).0, Verdict::Stands(it) if it.low > 1.0);
    assert!((0..200).filter(wins).count() <= 6);
}

#[test]
fn a_draw_is_seldom_called_a_loss() {
    let rigour = |seed: u64| [Rigour::Rough, Rigour::Full][seed as usize % 2];
    let loses = |&seed: &u64| matches!(verdict(seed, 1.0, 0.001 * seed as f64, rigour(seed)).0, Verdict::Loses(_));
    let losses = (0..200).filter(loses).count();
    assert!(losses <= 3, "{losses}");
}

#[test]
fn the_interval_holds_the_true_gain_and_a_rough_trial_is_shorter() {
    let mut hits = 0;
    for seed in 0..60 {
        let ((found, took), (_, took_roughly)) =
            (verdict(seed, 1.5, 0.1, Rigour::Full), verdict(seed, 1.5, 0.1, Rigour::Rough));
        assert!(took_roughly <= took, "seed {seed}");
        hits += usize::from(matches!(found, Verdict::Stands(it) if (it.low..it.high).contains(&1.5)));
    }
    assert!(hits >= 52, "{hits} of 60");
}

#[test]
fn a_final_trial_is_one_series_and_passes_no_small_loss() {
    for seed in 0..60 {
        let ((slower, took), (faster, _)) =
            (verdict(seed, 0.95, 0.1, Rigour::Final), verdict(seed, 1.05, 0.1, Rigour::Final));
        assert!(matches!((slower, faster), (Verdict::Loses(_), Verdict::Stands(_))), "seed {seed}");
        assert!(took < Tuning::default().trial_time + Duration::from_secs(1), "seed {seed}");
    }
}

#[test]
fn counters_that_never_move_measure_nothing() {
    let mut trial = Trial::new(&Tuning::default(), Time::ZERO, Rigour::Rough);
    let side = vec![Slice { seconds: 0.05, counts: vec![0.0] }];
    let add = |second| trial.add(Time::from_secs(second), Pair { on: side.clone(), off: side.clone() });
    assert_eq!((1..=5).find_map(add), Some(Verdict::Unmeasured));
    assert_eq!([30, 31].map(|second| trial.is_hopeless(Time::from_secs(second))), [false, true]);
    trial.excuse(Duration::from_secs(10));
    assert_eq!([40, 41].map(|second| trial.is_hopeless(Time::from_secs(second))), [false, true]);
}

/// The verdict of the last of several trials, each of which goes on from the one before.
fn in_a_row(seed: u64, speedups: &[f64]) -> Verdict {
    let (mut latest, mut verdict) = (None, Verdict::Unmeasured);
    for (seed, &speedup) in (seed * 100..).zip(speedups) {
        let mut trial = latest.into_iter().fold(Trial::new(&Tuning::default(), Time::ZERO, Rigour::Full), Trial::after);
        verdict = finish(&mut trial, seed, speedup, 0.2).0;
        latest = Some(trial);
    }
    verdict
}

#[test]
fn later_trials_narrow_a_wide_interval_and_still_find_a_loss() {
    let width = |speedups: &[f64]| {
        let one = |seed| match in_a_row(seed, speedups) {
            Verdict::Stands(found) => found.high - found.low,
            other => panic!("seed {seed}: {other:?}"),
        };
        (0..30).map(one).sum::<f64>()
    };
    assert!(width(&[1.3; 5]) < width(&[1.3]) * 0.6);
    assert!((0..30).all(|seed| matches!(in_a_row(seed, &[1.3, 1.3, 1.3, 0.8]), Verdict::Loses(_))));
}
