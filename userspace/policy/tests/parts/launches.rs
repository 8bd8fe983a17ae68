//! Many launches of a made-up program, whose true gain is known.

use reopt_policy::Tuning;
use reopt_policy::launches::{Entry, History, Stock, Treatment, Verdict};

const OVERHEAD: f64 = 0.1;
const INSTALL: f64 = 0.02;

#[derive(Default)]
struct World {
    history: History,
    stock: Stock,
    /// As under the agent, no command ends.
    is_endless: bool,
    /// CPU seconds: what the launches would have taken alone, and what all has taken.
    alone: f64,
    spent: f64,
}

impl World {
    /// Commands of 50 launches each, of which the longest are ten times the shortest. Returns the last one's treatments.
    fn run(&mut self, seed: u64, commands: usize, typical: f64, speedup: f64) -> Vec<Treatment> {
        let (mut dice, tuning, mut treatments) = (fastrand::Rng::with_seed(seed), Tuning::default(), Vec::new());
        for _ in 0..commands {
            treatments.clear();
            for command in 0..50 {
                let alone = typical * 10f64.powf(command as f64 / 50.0 - 0.6) * (0.9 + 0.2 * dice.f64());
                let treatment = self.history.treat(self.stock, &tuning, [true; 2], dice.u64(..));
                let (seconds, setup) = match treatment {
                    Treatment::Count => (alone * 2.5, INSTALL),
                    Treatment::Optimize => (alone / speedup, INSTALL),
                    _ => (alone, 0.0),
                };
                (self.alone, self.spent) = (self.alone + alone, self.spent + seconds + setup);
                self.stock.has_counts |= treatment == Treatment::Count;
                if treatment != Treatment::Ignore {
                    self.history.add(Entry::Ended { command, treatment, seconds, setup }, OVERHEAD);
                }
                treatments.push(treatment);
                if self.history.wants_build(self.stock, &tuning, command == 49 && !self.is_endless) {
                    self.build();
                }
            }
        }
        treatments
    }

    fn build(&mut self) {
        let setup = self.stock.has_counts.then_some(INSTALL);
        self.stock = match setup {
            Some(_) => Stock { has_profile: true, has_code: true, ..Stock::default() },
            None => Stock { has_probes: true, ..self.stock },
        };
        self.spent += 3.0;
        self.history.add(Entry::Built { seconds: 3.0, setup }, OVERHEAD);
    }
}

#[test]
fn a_program_that_gains_has_code_from_its_third_command_on_and_keeps_it() {
    let mut optimized = Vec::new();
    for seed in 0..50 {
        let mut world = World::default();
        optimized.push(world.run(seed, 3, 0.5, 1.3).iter().filter(|&&it| it == Treatment::Optimize).count());
        world.run(seed, 200, 0.5, 1.3);
        assert_eq!(world.history.verdict(), None, "{seed}");
        assert!(world.alone / world.spent > 1.17, "{seed}: {}", world.alone / world.spent);
    }
    // Of 50 launches each. The dice choose the controls, which are a third at first.
    assert!(optimized.iter().all(|&it| it >= 20) && optimized.iter().sum::<usize>() >= 33 * 50, "{optimized:?}");
}

#[test]
fn launches_that_never_pause_pay_for_their_code_as_they_go() {
    for seed in 0..50 {
        let mut world = World { is_endless: true, ..World::default() };
        world.run(seed, 10, 0.5, 1.3);
        assert!(world.stock.has_code, "{seed}: {:?}", world.history);
        assert!(world.spent < world.alone * (1.0 + OVERHEAD), "{seed}");
    }
}

#[test]
fn a_program_that_gains_nothing_is_left_alone_and_has_lost_little() {
    for seed in 0..50 {
        let mut world = World::default();
        let last = world.run(seed, 100, 0.5, 1.0);
        assert_eq!(world.history.verdict(), Some(Verdict::NoGain), "{seed}");
        assert!(last.iter().all(|&it| it == Treatment::Ignore) && world.spent < world.alone * 1.03, "{seed}");
    }
}

#[test]
fn a_short_program_is_never_built_until_it_gets_longer_work() {
    let mut world = World::default();
    world.run(1, 100, 0.005, 1.3);
    assert_eq!((world.history.verdict(), world.spent), (Some(Verdict::TooShort), world.alone));
    world.run(2, 40, 0.5, 1.3);
    assert!(world.stock.has_code);
}

#[test]
fn a_service_always_gets_its_code() {
    let (mut history, stock) = (History::default(), Stock { has_code: true, has_probes: true, ..Stock::default() });
    history.add(Entry::Ended { command: 0, treatment: Treatment::Time, seconds: 0.001, setup: 0.0 }, OVERHEAD);
    history.add(Entry::Outlived, OVERHEAD);
    assert!((0..100).all(|dice| history.treat(stock, &Tuning::default(), [true; 2], dice) == Treatment::Optimize));
}

#[test]
fn the_interval_holds_the_truth_about_95_times_in_100_whether_or_not_commands_repeat() {
    for commands in [20, u64::MAX] {
        let holds = |&seed: &u64| {
            let (mut dice, mut history) = (fastrand::Rng::with_seed(seed), History::default());
            for _ in 0..200 {
                let (command, has_code) = (dice.u64(..commands), dice.u8(..4) != 0);
                let seconds = 10f64.powf(fastrand::Rng::with_seed(command).f64()) * (0.9 + 0.2 * dice.f64());
                let (treatment, speedup) =
                    if has_code { (Treatment::Optimize, 1.25) } else { (Treatment::Control, 1.0) };
                history.add(Entry::Ended { command, treatment, seconds: seconds / speedup, setup: 0.0 }, OVERHEAD);
            }
            history.speedup().is_some_and(|it| (it.low..it.high).contains(&1.25))
        };
        let right = (0..200).filter(holds).count();
        assert!((176..=199).contains(&right), "{commands}: {right}");
    }
}
