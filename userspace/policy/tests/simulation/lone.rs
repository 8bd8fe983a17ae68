//! One process, followed from phase to phase.

use reopt_policy::{Failure, Job, Notice, Pid, Rigour, Settings, Source};

use crate::engine::{Engine, LONE, gaps};
use crate::world::{GAIN, Health, LOSS, secs};

const PID: Pid = 1;
const DAY: f64 = 86400.0;
const FIRST_ROUND: [Job; 4] =
    [Job::Attach(Source::Counting), Job::Sample, Job::Count { is_thorough: false }, Job::Build(Source::Counting)];

fn attach(settings: Settings) -> Engine {
    let mut engine = Engine::new(settings);
    let build = engine.add_program(false);
    engine.spawn(build, 1.0);
    engine.run(0.5);
    engine.tick = secs(60.0);
    engine
}

fn is_trial(job: Job) -> bool {
    matches!(job, Job::Trial { .. })
}

fn leave(engine: &mut Engine, keep: bool) {
    engine.tick = secs(0.5);
    engine.leave(keep);
    assert!(engine.run_until(3.0, Engine::has_left));
}

#[test]
fn good_code_is_built_once_and_tried_every_ten_minutes() {
    let mut engine = attach(LONE);
    engine.run(DAY);
    assert_eq!(
        engine.jobs(PID)[..5],
        [&FIRST_ROUND[..], &[Job::Watch { time: Some(secs(0.05)), adapts: true }]].concat()
    );
    assert_eq!(engine.starts(|job| job == Job::Sample).len(), 1);
    // Each trial takes five seconds.
    assert_eq!(gaps(&engine.starts(is_trial)), [605; 142]);
    assert_eq!(engine.notices(), [Notice::Measured(GAIN); 143]);
}

#[test]
fn the_back_off_grows_fourfold_up_to_a_day_and_a_win_resets_it() {
    let mut engine = attach(LONE);
    engine.programs[0].loses = true;
    engine.run(2.5 * DAY);
    assert_eq!(engine.back_offs(), [60, 240, 960, 3840, 15360, 61440, 86400, 86400]);
    // A round and its trial take nine seconds.
    assert_eq!(gaps(&engine.starts(|job| job == Job::Sample)), [69, 249, 969, 3849, 15369, 61449, 86409]);
    engine.programs[0].loses = false;
    assert!(engine.run_until(DAY, |it| it.notices().contains(&Notice::Measured(GAIN))));
    engine.programs[0].loses = true;
    engine.run(700.0);
    assert_eq!(engine.back_offs()[8..], [60, 240]);
}

#[test]
fn a_roll_back_that_fails_is_tried_once_a_second_and_its_wait_is_not_skipped() {
    for failure in [Failure::Asleep, Failure::Loading, Failure::Passing] {
        let mut engine = attach(LONE);
        engine.programs[0].loses = true;
        assert!(engine.run_until(20.0, |it| it.is_doing(PID, |job| matches!(job, Job::RollBack(_)))));
        engine.process(PID).health = Health::Failing(failure);
        engine.run(3.5);
        engine.process(PID).health = Health::Well;
        engine.run(62.0);
        assert_eq!(gaps(&engine.starts(|job| matches!(job, Job::RollBack(_)))), [1; 4]);
        assert_eq!(gaps(&engine.starts(|job| job == Job::Sample)), [73]);
    }
}

#[test]
fn a_new_phase_gets_a_round_and_a_trial() {
    let mut engine = attach(LONE);
    engine.run(100.0);
    engine.process(PID).phase = 1;
    engine.run(10.0);
    assert_eq!(engine.notices(), [Notice::Measured(GAIN), Notice::NewPhase, Notice::Measured(GAIN)]);
    let trials: Vec<Job> = engine.jobs(PID).into_iter().filter(|&job| is_trial(job)).collect();
    assert_eq!(trials, [Rigour::Full; 2].map(|rigour| Job::Trial { rigour, adapts: true }));
}

#[test]
fn a_large_program_gets_code_from_a_short_round_and_then_better_code() {
    let mut engine = attach(LONE);
    engine.programs[0].is_large = true;
    engine.run(100.0);
    let steps = engine.jobs(PID).into_iter().filter(|&job| is_trial(job) || matches!(job, Job::Build(_)));
    let [rough, full] = [Rigour::Rough, Rigour::Full].map(|rigour| Job::Trial { rigour, adapts: true });
    let build = Job::Build(Source::Counting);
    assert_eq!(steps.collect::<Vec<_>>(), [build, rough, build, full]);
    assert_eq!(engine.notices(), [Notice::Measured(GAIN)]);
}

#[test]
fn partial_code_that_loses_is_followed_by_a_thorough_round_and_only_then_backs_off() {
    let mut engine = attach(LONE);
    (engine.programs[0].is_large, engine.programs[0].loses) = (true, true);
    engine.run(300.0);
    assert_eq!(engine.back_offs(), [0, 60, 240]);
    let counts = engine.jobs(PID).into_iter().filter(|job| matches!(job, Job::Count { .. }));
    assert!(counts.eq([false, true, true].map(|is_thorough| Job::Count { is_thorough })));
}

#[test]
fn at_the_memory_cap_the_code_stays_and_rounds_end() {
    let mut engine = attach(LONE);
    engine.run(100.0);
    engine.process(PID).is_full = true;
    for phase in 1..4 {
        engine.process(PID).phase = phase;
        engine.run(100.0);
    }
    assert_eq!(engine.notices(), [Notice::Measured(GAIN), Notice::NewPhase, Notice::Capped, Notice::Measured(GAIN)]);
    assert_eq!((engine.starts(|job| job == Job::Resume).len(), engine.with_code()), (1, 1));
}

#[test]
fn code_that_three_trials_cannot_measure_is_taken_out() {
    let mut engine = attach(LONE);
    assert!(engine.run_until(20.0, |it| it.is_doing(PID, is_trial)));
    engine.process(PID).health = Health::Unfit(Failure::MemoryCap);
    engine.run(30.0);
    assert_eq!((engine.notices(), engine.starts(is_trial).len()), (vec![Notice::Unmeasured], 3));
    assert_eq!(engine.jobs(PID).last(), Some(&Job::RollBack(Some(secs(60.0)))));
}

#[test]
fn the_code_of_an_idle_process_stays_and_is_tried_as_soon_as_it_works() {
    let mut engine = attach(Settings { has_given_profile: true, ..LONE });
    engine.process(PID).load = 0.0;
    engine.run(3600.0);
    assert_eq!((engine.notices(), engine.with_code()), (vec![], 1));
    engine.process(PID).load = 1.0;
    engine.run(10.0);
    assert_eq!(engine.notices(), [Notice::Measured(GAIN)]);
}

#[test]
fn keep_leaves_after_one_trial_and_only_code_that_has_passed_it() {
    for has_given_profile in [false, true] {
        for (is_barren, loses, load, kept) in
            [(false, false, 1.0, 1), (true, false, 1.0, 0), (false, true, 1.0, 0), (false, false, 0.0, 0)]
        {
            let mut engine = Engine::new(Settings { keeps_at_once: true, has_given_profile, ..LONE });
            let build = engine.add_program(false);
            (engine.programs[0].is_barren, engine.programs[0].loses) = (is_barren, loses);
            engine.spawn(build, 1.0);
            engine.run_until(5.0, |it| it.is_doing(PID, is_trial));
            engine.process(PID).load = load;
            assert!(engine.run_until(6.0, Engine::has_left));
            assert_eq!((engine.starts(is_trial).len(), engine.with_code()), (usize::from(!is_barren), kept));
        }
    }
}

#[test]
fn keep_with_a_duration_keeps_only_code_that_has_passed_a_trial() {
    // In the first round, on trial, after it, and in the round after the back-off.
    let cases = [(false, 1.0, 0), (true, 6.0, 0), (false, 30.0, 1), (true, 30.0, 0), (true, 69.5, 0)];
    for (loses, seconds, kept) in cases {
        let mut engine = attach(LONE);
        engine.programs[0].loses = loses;
        engine.run(seconds);
        leave(&mut engine, true);
        assert_eq!(engine.with_code(), kept, "after {seconds} s");
    }
}

#[test]
fn a_warm_start_counts_nothing_is_tried_at_once_and_loses_for_good() {
    let mut engine = attach(Settings { has_given_profile: true, ..LONE });
    (engine.programs[0].loses, engine.process(PID).phase) = (true, 1);
    engine.run(3.0 * DAY);
    let watch = Job::Watch { time: Some(secs(0.05)), adapts: false };
    let trial = Job::Trial { rigour: Rigour::Full, adapts: false };
    let jobs = [Job::Attach(Source::Profile), Job::Build(Source::Profile), watch, trial, Job::RollBack(None)];
    assert_eq!(engine.jobs(PID), jobs);
    assert_eq!(engine.notices(), [Notice::RolledBack { speedup: LOSS, retry_after: None }]);
}

#[test]
fn the_end_of_the_process_ends_the_engine_in_silence() {
    let mut engine = attach(LONE);
    engine.run(2.0);
    engine.process(PID).health = Health::Dead;
    assert!(engine.run_until(1.0, Engine::has_left));
    assert_eq!(engine.notices(), []);
}

#[test]
fn leaving_waits_out_a_debugger() {
    let mut engine = attach(LONE);
    engine.run(20.0);
    (engine.process(PID).health, engine.tick) = (Health::Failing(Failure::Passing), secs(0.1));
    engine.leave(false);
    engine.run(9.0);
    engine.process(PID).health = Health::Well;
    assert!(engine.run_until(0.5, |it| it.policy.is_clean(PID)));
}
