//! Days of seeded mischief, under the invariants.

use fastrand::Rng;
use reopt_policy::{Action, Event, Failure, Mode, Pid, Scope, Settings, Time};

use crate::engine::{Engine, FAMILY, LONE};
use crate::world::{Health, secs};

const FAILURES: [Failure; 5] =
    [Failure::Asleep, Failure::Loading, Failure::Passing, Failure::MemoryCap, Failure::Lasting];

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn load(rng: &mut Rng) -> f64 {
    pick(rng, &[0.0, 0.015, 0.3, 0.8, 1.0])
}

fn disturb(engine: &mut Engine, rng: &mut Rng) {
    let is_family = engine.settings.scope == Scope::Family;
    let living = engine.processes.iter().filter(|(_, process)| process.health != Health::Dead);
    let living: Vec<Pid> = living.map(|(&pid, _)| pid).collect();
    if is_family && living.len() < 3 {
        engine.spawn(rng.usize(..engine.programs.len()), load(rng));
    }
    let Some(&pid) = rng.choice(&living) else { return };
    let build = engine.process(pid).build;
    // A lone process's engine ends at a lasting failure, which would cut most runs short.
    let failures = if is_family || rng.u8(..20) == 0 { &FAILURES[..] } else { &FAILURES[..3] };
    match rng.u8(..if is_family { 24 } else { 12 }) {
        0 => engine.process(pid).load = load(rng),
        1 | 2 => engine.process(pid).phase = rng.u32(..4),
        3 => engine.programs[build].loses = rng.bool(),
        4 => engine.process(pid).health = Health::Frozen,
        5 => engine.process(pid).health = Health::Failing(pick(rng, failures)),
        6 => engine.process(pid).health = Health::Unfit(pick(rng, failures)),
        7 => engine.process(pid).is_full = rng.u8(..8) == 0,
        8..12 => engine.process(pid).health = Health::Well,
        12 | 13 if living.len() < 12 => _ = engine.fork(pid, load(rng)),
        14 if living.len() < 12 => _ = engine.spawn(rng.usize(..engine.programs.len()), load(rng)),
        12..16 => engine.process(pid).health = Health::Dead,
        16 => {
            engine.process(pid).health = Health::Dead;
            engine.block(build, true);
        }
        17..20 => engine.block(rng.usize(..engine.programs.len()), false),
        20 | 21 => engine.set_mode(pid, pick(rng, &[Mode::Optimize, Mode::Optimize, Mode::Profile, Mode::Off])),
        22 => engine.send(Event::LibrariesChanged { pid }),
        _ => {
            let max_processes = pick(rng, &[1, 4, usize::MAX, usize::MAX]);
            engine.configure(Settings { max_processes, ..engine.settings });
        }
    }
}

/// Storms of events with quiet hours between them, and then the end.
fn simulate(settings: Settings, seed: u64) -> Vec<(Time, Action)> {
    // Shown if the test fails.
    println!("seed {seed}");
    let mut rng = Rng::with_seed(seed);
    let (is_family, has_given_profile) = (settings.scope == Scope::Family, rng.u8(..5) == 0);
    let mut engine = Engine::new(Settings { has_given_profile, ..settings });
    engine.jitter = Some(rng.fork());
    for _ in 0..if is_family { 4 } else { 1 } {
        let build = engine.add_program(is_family && (has_given_profile || rng.u8(..4) == 0));
        engine.programs[build].is_barren = rng.u8(..10) == 0;
        engine.programs[build].is_large = rng.bool();
        engine.spawn(build, 1.0);
    }
    for storm in 0..4 {
        if storm > 0 {
            // A process that fails once a second does nothing new in a day.
            let is_failing = !is_family && engine.processes.values().any(|process| process.health != Health::Well);
            engine.tick = secs(600.0);
            engine.run(if is_failing { 100.0 } else { 86400.0 * rng.f64() });
        }
        engine.tick = secs(0.1 + 0.4 * rng.f64());
        for _ in 0..40 {
            disturb(&mut engine, &mut rng);
            engine.run(8.0 * rng.f64().powi(3));
        }
    }
    let keep = rng.u8(..3) == 0;
    engine.leave(keep);
    engine.run(4.0 * rng.f64());
    let living = engine.processes.values_mut().filter(|process| process.health != Health::Dead);
    living.for_each(|process| process.health = Health::Well);
    if keep {
        assert!(engine.run_until(6.0, Engine::has_left), "it cannot leave");
        engine.leave(false);
    }
    assert!(engine.run_until(6.0, |it| it.has_left() && it.with_code() == 0), "it cannot leave all clean");
    engine.log
}

#[test]
fn families_keep_the_invariants_and_end_clean() {
    (0..200).for_each(|seed| _ = simulate(FAMILY, seed));
}

#[test]
fn lone_processes_keep_the_invariants_and_end_clean() {
    (0..300).for_each(|seed| _ = simulate(LONE, seed));
}

#[test]
fn the_seed_decides_the_actions() {
    for settings in [LONE, FAMILY] {
        assert_eq!(simulate(settings, 1), simulate(settings, 1));
        assert_ne!(simulate(settings, 1), simulate(settings, 2));
    }
}
