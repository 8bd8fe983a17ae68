use std::time::Duration;

use reopt_policy::{Budget, Haste, Savings, Time};

const WINDOW: Duration = Duration::from_secs(5);

/// Spends a few milliseconds whenever it may, for six windows, while `gain` of the time is saved. Returns each cost.
fn spend(seed: u64, share: f64, gain: f64, haste: Haste) -> Vec<(Time, f64)> {
    spend_from(Budget::new(share, WINDOW), seed, gain, haste)
}

fn spend_from(mut budget: Budget, seed: u64, gain: f64, haste: Haste) -> Vec<(Time, f64)> {
    let (mut rng, mut now, mut costs) = (fastrand::Rng::with_seed(seed), Time::ZERO, Vec::new());
    while now < WINDOW * 6 {
        let step = Duration::from_micros(rng.u64(500..5000));
        let cost = if budget.allows(now, haste) { step.as_secs_f64() } else { 0.0 };
        now += step;
        budget.note(now, cost, step.as_secs_f64() * gain);
        costs.extend((cost > 0.0).then_some((now, cost)));
    }
    costs
}

/// The largest share of any `span` that was spent.
fn worst(costs: &[(Time, f64)], span: Duration) -> f64 {
    let from = |first: usize| costs[first..].iter().take_while(|it| it.0 < costs[first].0 + span).map(|it| it.1).sum();
    (0..costs.len()).map(from).fold(0.0, f64::max) / span.as_secs_f64()
}

fn mean(costs: &[(Time, f64)]) -> f64 {
    costs.iter().map(|(_, cost)| cost).sum::<f64>() / (WINDOW * 6).as_secs_f64()
}

#[test]
fn costs_use_most_of_the_share_and_exceed_it_in_no_window() {
    for seed in 0..30 {
        let share = 0.01 + 0.01 * seed as f64;
        let costs = spend(seed, share, 0.0, Haste::Urgent);
        assert!(worst(&costs, WINDOW) <= share && mean(&costs) > 0.7 * share, "seed {seed}");
        assert!(worst(&costs, Duration::from_millis(500)) < 0.45, "seed {seed}");
    }
}

#[test]
fn on_saturated_cpus_the_share_holds_for_each_second_and_costs_come_singly() {
    for seed in 0..30 {
        let share = 0.03 + 0.003 * seed as f64;
        let mut budget = Budget::new(share, WINDOW);
        budget.is_saturated = true;
        let costs = spend_from(budget, seed, 0.0, Haste::Urgent);
        assert!(worst(&costs, Duration::from_secs(1)) <= share && mean(&costs) > 0.7 * share, "seed {seed}");
        assert!(worst(&costs, Duration::from_millis(20)) < 0.45, "seed {seed}");
    }
}

#[test]
fn savings_pay_for_more_but_never_for_a_loss() {
    for seed in 0..30 {
        let gain = 0.05 + 0.005 * seed as f64;
        let costs = spend(seed, 0.03, gain, Haste::Urgent);
        assert!(worst(&costs, WINDOW) - gain <= 0.03 && mean(&costs) > 0.02 + gain / 2.0, "seed {seed}");
    }
}

#[test]
fn work_that_can_wait_leaves_most_of_the_gain() {
    let costs = spend(1, 0.07, 0.3, Haste::Leisurely);
    assert!(worst(&costs, Duration::from_secs(3)) < 0.3 * 0.4 && mean(&costs) > 0.02);
}

#[test]
fn work_that_adds_to_the_gain_goes_faster_and_is_paid_out_of_it() {
    for seed in 0..30 {
        let gain = 0.1 + 0.007 * seed as f64;
        let [brisk, slow] = [Haste::Brisk, Haste::Leisurely].map(|haste| spend(seed, 0.1, gain, haste));
        assert!(worst(&brisk, Duration::from_secs(3)) < gain && mean(&brisk) > 1.5 * mean(&slow), "seed {seed}");
    }
}

#[test]
fn a_cost_that_goes_on_during_the_wait_does_not_make_it_endless() {
    for haste in [Haste::Urgent, Haste::Brisk, Haste::Leisurely] {
        let (mut budget, tick) = (Budget::new(0.01, WINDOW), Duration::from_millis(15));
        budget.note(Time::ZERO, 1.0, 0.0);
        let waited = (1..1000).map(|step| tick * step).find(|&now| {
            budget.note(now, 0.02 * tick.as_secs_f64(), 0.0);
            budget.allows(now, haste)
        });
        assert!(waited.is_some_and(|time| (WINDOW..WINDOW * 2).contains(&time)), "{waited:?}");
    }
}

#[test]
fn a_share_that_is_not_positive_allows_nothing_and_one_of_all_the_time_everything() {
    let allows = |share, cost| {
        let mut budget = Budget::new(share, WINDOW);
        budget.note(Time::ZERO, cost, 0.0);
        budget.allows(Time::ZERO, Haste::Urgent)
    };
    assert_eq!([0.0, -1.0, f64::NAN].map(|share| allows(share, 0.0)), [false; 3]);
    assert_eq!([0.99, 1.0].map(|share| allows(share, 100.0)), [false, true]);
}

#[test]
fn work_is_valued_by_the_figure_for_its_own_load_and_costs_are_taken_off() {
    let (mut savings, ten) = (Savings::default(), Duration::from_secs(10));
    savings.pay(1.0);
    savings.work(ten);
    assert_eq!(savings.net_seconds(), -1.0);
    savings.set_speedup(Some(1.5));
    savings.work(ten);
    assert_eq!(savings.net_seconds(), 9.0);
    savings.set_speedup(None);
    savings.work(ten);
    savings.set_speedup(Some(0.75));
    assert_eq!(savings.net_seconds(), 6.5);
}
