use std::time::Duration;

use reopt_policy::{Pair, Rigour, Slice, Time, Trial, Tuning, Verdict};

/// Of a program whose speed varies by up to `noise` from window to window. Also returns how long it took.
fn verdict(seed: u64, speedup: f64, noise: f64, rigour: Rigour) -> (Verdict, Time) {
    let (mut rng, mut now) = (fastrand::Rng::with_seed(seed), Time::ZERO);
    let mut trial = Trial::new(&Tuning::default(), now, rigour);
    loop {
        let [off, on] = [1.0, speedup].map(|speed| {
            let (length, speed) = (trial.next_window(), speed * (1.0 + noise * (2.0 * rng.f64() - 1.0)));
            now += length;
            let seconds = length.as_secs_f64();
            vec![Slice { seconds, counts: vec![1e5 * speed * seconds, 3e4 * speed * seconds] }]
        });
        assert!(!trial.is_hopeless(now), "seed {seed}");
        if let Some(verdict) = trial.add(now, now + Duration::from_secs(3), Pair { on, off }) {
            return (verdict, now);
        }
    }
}

#[test]
fn a_true_loss_is_found() {
    for seed in 0..60 {
        let (found, _) =
            verdict(seed, 0.6 + 0.005 * seed as f64, 0.1, [Rigour::Rough, Rigour::Full][seed as usize % 2]);
        assert!(matches!(found, Verdict::Loses(_)), "seed {seed}: {found:?}");
    }
}

#[test]
fn a_draw_is_not_called_a_loss() {
    for seed in 0..100 {
        let (found, _) = verdict(seed, 1.0, 0.002 * seed as f64, [Rigour::Rough, Rigour::Full][seed as usize % 2]);
        assert!(matches!(found, Verdict::Stands(_)), "seed {seed}: {found:?}");
    }
}

#[test]
fn the_interval_holds_the_true_gain_and_a_rough_trial_is_shorter() {
    let mut hits = 0;
    for seed in 0..60 {
        let ((found, took), (_, took_roughly)) =
            (verdict(seed, 1.5, 0.1, Rigour::Full), verdict(seed, 1.5, 0.1, Rigour::Rough));
        assert!(took_roughly < took, "seed {seed}");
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
        assert!(took < Tuning::default().trial_time + Duration::from_millis(200), "seed {seed}");
    }
}

#[test]
fn counters_that_never_move_measure_nothing() {
    let mut trial = Trial::new(&Tuning::default(), Time::ZERO, Rigour::Rough);
    let side = vec![Slice { seconds: 0.05, counts: vec![0.0] }];
    let add = |second| trial.add(Time::from_secs(second), Duration::ZERO, Pair { on: side.clone(), off: side.clone() });
    assert_eq!((1..=5).find_map(add), Some(Verdict::Unmeasured));
    assert_eq!([30, 31].map(|second| trial.is_hopeless(Time::from_secs(second))), [false, true]);
    trial.excuse(Duration::from_secs(10));
    assert_eq!([40, 41].map(|second| trial.is_hopeless(Time::from_secs(second))), [false, true]);
}
