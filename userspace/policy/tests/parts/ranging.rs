use fastrand::Rng;
use reopt_policy::{Ranging, Slice};

/// Each loop's speed by distance, on a machine whose speed varies by `noise`. A loop runs in this share of the windows.
fn range(rng: &mut Rng, speeds: &[fn(u32) -> f64], noise: f64, presence: f64) -> (Vec<Option<u32>>, usize) {
    let (mut ranging, mut windows) = (Ranging::new(speeds.len()), 0);
    while let Some(distance) = ranging.next_distance() {
        let seconds = 0.01 + rng.f64() * 0.01;
        let mut count = |speed: &fn(u32) -> f64| match rng.f64() < presence {
            true => 1e7 * seconds * speed(distance) * (1.0 + noise * (2.0 * rng.f64() - 1.0)),
            false => 0.0,
        };
        ranging.add(Slice { seconds, counts: speeds.iter().map(&mut count).collect() });
        windows += 1;
    }
    ((0..speeds.len()).map(|index| ranging.best(index).map(|(distance, _)| distance)).collect(), windows)
}

#[test]
fn each_prefetch_gets_its_best_distance_or_goes() {
    let speeds: [fn(u32) -> f64; 4] = [
        |distance| 1.0 + f64::from(distance) / 40.0,
        |distance| if (1..10).contains(&distance) { 1.5 } else { 1.0 },
        |distance| if distance == 0 { 1.0 } else { 0.8 },
        |_| 1.0,
    ];
    for seed in 0..50 {
        assert_eq!(range(&mut Rng::with_seed(seed), &speeds, 0.05, 0.8).0, [Some(48), Some(6), None, None], "{seed}");
    }
}

#[test]
fn noise_seldom_passes_for_a_gain() {
    let kept = (0..200).filter(|&seed| range(&mut Rng::with_seed(seed), &[|_| 1.0], 0.4, 1.0).0 != [None]).count();
    assert!(kept <= 12, "{kept}");
}

#[test]
fn it_ends_soon_where_the_answer_is_clear_and_at_last_where_the_loop_has_stopped() {
    let mut rng = Rng::with_seed(1);
    assert_eq!(range(&mut rng, &[|distance| f64::from(distance.min(6) + 6)], 0.01, 1.0).1, 32);
    assert_eq!(range(&mut rng, &[|_| 1.0], 0.0, 0.0), (vec![None], 160));
}
