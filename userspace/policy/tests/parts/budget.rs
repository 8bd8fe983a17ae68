use std::time::Duration;

use reopt_policy::{Budget, Time};

const WINDOW: Duration = Duration::from_secs(5);

/// The most that bursts which lose this share of their time cost in any window.
fn worst_window(bursts: &[(Time, Time)], loss: f64) -> f64 {
    let until = |end: Time| {
        let inside = |&(from, to): &(Time, Time)| to.min(end).saturating_sub(from.max(end.saturating_sub(WINDOW)));
        bursts.iter().map(inside).sum::<Duration>().as_secs_f64() * loss
    };
    bursts.iter().map(|&(_, end)| until(end)).fold(0.0, f64::max)
}

#[test]
fn bursts_use_most_of_the_share_and_exceed_it_in_no_window() {
    for seed in 0..100 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (share, in_probes) = (0.01 + 0.3 * rng.f64(), rng.usize(50..=100));
        let (loss, mut budget) = (f64::max(0.75, in_probes as f64 / 100.0), Budget::new(share, WINDOW));
        budget.charge_burst(Time::ZERO, Duration::ZERO, 100, in_probes);
        let (mut now, mut bursts) = (Time::ZERO, Vec::new());
        while now < WINDOW * 6 {
            let wanted = Duration::from_millis(rng.u64(1..300));
            if let Some(length) = budget.grant(now, wanted) {
                assert!(!length.is_zero() && length <= wanted, "seed {seed}");
                bursts.push((now, now + length));
                now += length;
                budget.charge_burst(now, length, 100, in_probes);
            }
            now += Duration::from_millis(rng.u64(1..40));
        }
        let allowance = WINDOW.as_secs_f64() * share;
        assert!(worst_window(&bursts, loss) <= allowance + 1e-6, "seed {seed}");
        let total: Duration = bursts.iter().map(|&(from, to)| to - from).sum();
        assert!(total.as_secs_f64() * loss > 0.6 * 6.0 * allowance, "seed {seed}");
    }
}

#[test]
fn stops_and_samples_delay_bursts_for_one_window() {
    let charges: [fn(&mut Budget); 2] =
        [|it| it.charge(Time::ZERO, Duration::from_millis(500)), |it| it.charge_samples(Time::ZERO, 50_000, 2.0)];
    for charge in charges {
        let (mut budget, wanted) = (Budget::new(0.1, WINDOW), Duration::from_millis(50));
        charge(&mut budget);
        assert_eq!([WINDOW - wanted, WINDOW].map(|now| budget.grant(now, wanted)), [None, Some(wanted)]);
    }
}

#[test]
fn a_share_that_is_not_positive_grants_nothing_and_a_huge_one_everything() {
    let grant = |share| Budget::new(share, WINDOW).grant(Time::ZERO, WINDOW);
    assert_eq!([0.0, -1.0, f64::NAN, f64::INFINITY].map(grant), [None, None, None, Some(WINDOW)]);
}
