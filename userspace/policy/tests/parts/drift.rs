use reopt_policy::{Drift, Time, Tuning};

/// The seconds from the end of a round that took `round` until the next is wanted, if that is within two minutes.
/// `share` is that of unexpected samples at each time.
fn next_round(seed: u64, round: f64, usual: f64, share: impl Fn(f64) -> f64) -> Option<f64> {
    let (mut rng, mut drift, end) = (fastrand::Rng::with_seed(seed), Drift::default(), Time::from_secs_f64(round));
    drift.settle(&Tuning::default(), Time::ZERO..end, true, usual);
    (1..480).map(|tick| f64::from(tick) / 4.0).find(|&since| {
        let now = end + Time::from_secs_f64(since);
        drift.note(now, (0..50).map(|_| rng.f64() < share(since)));
        drift.wants_round(now)
    })
}

#[test]
fn a_steady_program_gets_no_new_round() {
    for seed in 0..100 {
        let usual = seed as f64 * 0.006;
        assert_eq!(next_round(seed, 3.0, usual, |_| usual), None, "seed {seed}");
    }
}

#[test]
fn a_new_phase_is_noticed_after_a_third_of_a_round() {
    for seed in 0..100 {
        let (round, usual) = (0.3 * (seed + 1) as f64, (seed % 5) as f64 / 10.0);
        let found = next_round(seed, round, usual, |since| if since < 20.0 { usual } else { usual + 0.5 });
        let due = 20.0 + (round / 3.0).clamp(0.4, 2.0);
        assert!(found.is_some_and(|since| (due..due + 1.25).contains(&since)), "seed {seed}: {found:?}");
    }
}

#[test]
fn brief_excursions_start_no_round() {
    for seed in 0..100 {
        assert_eq!(next_round(seed, 9.0, 0.05, |since| if since % 10.0 < 1.0 { 1.0 } else { 0.05 }), None);
    }
}

#[test]
fn rounds_that_change_nothing_wait_ever_longer_up_to_ten_minutes() {
    let (mut drift, mut now) = (Drift::default(), 0);
    let rests = [(); 11].map(|()| {
        drift.settle(&Tuning::default(), Time::from_secs(now)..Time::from_secs(now + 1), false, 0.0);
        drift.note_new_loop();
        let rest = (0..1000).find(|rest| drift.wants_round(Time::from_secs(now + 1 + rest))).unwrap();
        now += 1 + rest;
        rest
    });
    assert_eq!(rests, [0, 2, 6, 14, 30, 62, 126, 254, 510, 600, 600]);
}

#[test]
fn thin_counts_are_added_to_only_while_the_code_gains_and_the_rounds_bring_something() {
    let wants_more = |is_new, milliseconds: Option<u64>, estimate: f64| {
        let mut drift = Drift::default();
        drift.settle(&Tuning::default(), Time::ZERO..Time::from_secs(1), is_new, 0.0);
        let speedup = reopt_policy::Speedup { estimate, low: estimate - 0.05, high: estimate + 0.05 };
        drift.wants_more(Time::from_secs(9), 0.0, milliseconds.map(Time::from_millis), Some(speedup))
    };
    assert!(wants_more(true, Some(100), 1.2));
    assert!(!wants_more(false, Some(100), 1.2) && !wants_more(true, Some(100), 1.02));
    assert!(!wants_more(true, Some(900), 1.2) && !wants_more(true, None, 1.2));
}
