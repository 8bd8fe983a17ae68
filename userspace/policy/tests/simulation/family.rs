//! Many processes, of one build or several.

use reopt_policy::{Event, Failure, Job, Mode, Notice, Pid, Settings, Source, Standing};

use crate::engine::{Engine, FAMILY, gaps};
use crate::world::{Code, GAIN, Health, secs};

/// One build, whose processes have these loads and are numbered from 1.
fn family(settings: Settings, has_profile: bool, loads: &[f64]) -> Engine {
    let mut engine = Engine::new(settings);
    let build = engine.add_program(has_profile);
    loads.iter().for_each(|&load| _ = engine.spawn(build, load));
    engine
}

fn pilots(engine: &Engine) -> Vec<Pid> {
    engine.starts(|job| matches!(job, Job::Attach(_))).into_iter().map(|(_, pid)| pid).collect()
}

#[test]
fn the_busiest_child_is_the_pilot_and_the_parent_gets_its_code_first() {
    let mut engine = family(FAMILY, false, &[1.0]);
    let [_, busiest, idle] = [0.3, 0.6, 0.0].map(|load| engine.fork(1, load));
    engine.run(3600.0);
    assert_eq!(pilots(&engine), [busiest]);
    assert_eq!(installed(&engine), [1, 2, idle, busiest]);
    assert_eq!(engine.notices(), [Notice::Measured(GAIN)]);
    assert_eq!(gaps(&engine.starts(|job| job == Job::Inspect))[..300], [4; 300]);
}

/// A parent, which is process 1, and eight children that take turns.
fn crowd() -> Engine {
    let mut engine = family(FAMILY, false, &[0.0]);
    (0..8).for_each(|_| _ = engine.fork(1, 0.1));
    engine
}

fn installed(engine: &Engine) -> Vec<Pid> {
    engine.starts(|job| job == Job::Install).into_iter().map(|(_, pid)| pid).collect()
}

#[test]
fn a_crowd_gets_copies_of_its_own_once_a_trial_has_shown_a_gain() {
    let mut engine = crowd();
    assert!(engine.run_until(60.0, |it| !it.notices().is_empty()));
    assert_eq!(installed(&engine).first(), Some(&1));
    assert!(installed(&engine).len() <= 3, "only those that start with the verdict");
    engine.run(5.0);
    assert_eq!((engine.with_code(), engine.notices()), (9, vec![Notice::Measured(GAIN)]));
}

#[test]
fn a_crowd_that_gathers_after_the_first_trial_gets_one_of_its_own() {
    let mut engine = family(FAMILY, false, &[1.0]);
    engine.run(60.0);
    for _ in 0..6 {
        engine.spawn(0, 0.1);
        engine.run(1.5);
    }
    engine.run(60.0);
    assert_eq!((engine.with_code(), engine.notices()), (7, vec![Notice::Measured(GAIN); 2]));
}

#[test]
fn a_crowd_that_shares_its_parents_code_keeps_that_when_there_is_newer() {
    let mut engine = family(FAMILY, false, &[1.0]);
    engine.run(60.0);
    let children: Vec<Pid> = (0..8).map(|_| engine.fork(1, 0.1)).collect();
    engine.run(20.0);
    children.iter().for_each(|&child| engine.process(child).phase = 1);
    engine.run(60.0);
    let is_spared = |child: &Pid| pilots(&engine).contains(child) || !installed(&engine).contains(child);
    assert!(engine.programs[0].version > 1 && children.iter().all(is_spared));
    assert_eq!(engine.with_code(), 9);
}

#[test]
fn a_crowd_never_gets_copies_that_lose() {
    let mut engine = crowd();
    engine.programs[0].loses = true;
    engine.run(1000.0);
    assert!(!installed(&engine).is_empty() && installed(&engine).iter().all(|&pid| pid == 1));
}

#[test]
fn without_proof_only_a_crowds_parent_and_its_later_children_get_the_code() {
    let mut engine = crowd();
    engine.programs[0].is_unclear = true;
    engine.run(100.0);
    let later = engine.fork(1, 0.1);
    engine.run(1000.0);
    assert_eq!((installed(&engine), engine.with_code(), engine.jobs(later)[0]), (vec![1], 2, Job::Adopt));
    assert_eq!((engine.notices().len(), engine.notices().last()), (5, Some(&Notice::Crowded)));
}

#[test]
fn a_child_is_adopted_and_its_new_libraries_are_checked() {
    let mut engine = family(FAMILY, true, &[0.0]);
    engine.run(5.0);
    let (plain, loader) = (engine.fork(1, 0.0), engine.fork(1, 0.0));
    engine.send(Event::LibrariesChanged { pid: loader });
    engine.run(5.0);
    assert_eq!([engine.jobs(plain), engine.jobs(loader)], [vec![Job::Adopt], vec![Job::Adopt, Job::Recheck]]);
}

#[test]
fn a_library_that_rules_a_member_out_has_it_restored_at_once() {
    let mut engine = family(FAMILY, true, &[0.0]);
    engine.run(5.0);
    engine.process(1).health = Health::Unfit(Failure::Lasting);
    engine.send(Event::LibrariesChanged { pid: 1 });
    engine.run(0.6);
    assert_eq!((engine.with_code(), engine.policy.standing(1)), (0, Some(Standing::Refused)));
    engine.process(1).health = Health::Well;
    engine.run(1000.0);
    assert_eq!((engine.with_code(), engine.notices()), (0, vec![Notice::Refused]));
    engine.configure(FAMILY);
    engine.run(1.0);
    assert_eq!(engine.with_code(), 1);
}

#[test]
fn a_losing_build_backs_off_up_to_a_day_even_if_it_has_no_members() {
    let mut engine = family(FAMILY, false, &[1.0, 0.5]);
    (engine.programs[0].loses, engine.tick) = (true, secs(10.0));
    engine.run(2.5 * 86400.0);
    assert_eq!(engine.back_offs(), [60, 240, 960, 3840, 15360, 61440, 86400, 86400]);
    assert_eq!((engine.with_code(), engine.policy.standing(2)), (0, Some(Standing::RolledBack)));
    engine.processes.values_mut().for_each(|process| process.health = Health::Dead);
    for (seconds, is_known) in [(20.0, true), (86400.0, false)] {
        engine.run(seconds);
        engine.send(Event::BuildUnused { build: "0".into() });
        assert_eq!(engine.policy.has_build("0"), is_known);
    }
}

#[test]
fn a_crash_restores_its_build_alone_until_the_block_is_lifted() {
    let mut engine = family(FAMILY, false, &[1.0, 0.5, 0.0]);
    let other = engine.add_program(false);
    engine.spawn(other, 1.0);
    engine.run(30.0);
    engine.process(1).health = Health::Dead;
    engine.block(0, true);
    engine.run(1.0);
    assert_eq!([2, 4].map(|pid| engine.policy.standing(pid)), [Standing::Blocked, Standing::Optimized].map(Some));
    engine.run(3600.0);
    assert_eq!(engine.with_code(), 1);
    engine.block(0, false);
    engine.run(1.0);
    assert_eq!(engine.with_code(), 3);
}

#[test]
fn members_that_move_on_are_counted_again_after_waits_that_grow_fourfold() {
    let mut engine = family(FAMILY, false, &[1.0]);
    for phase in 1..5 {
        assert!(
            engine.run_until(2000.0, |it| it.programs[0].version == u64::from(phase) && !it.processes[&1].is_pilot)
        );
        engine.process(1).phase = phase;
    }
    // A pilot takes nine seconds.
    assert_eq!(gaps(&engine.starts(|job| job == Job::Sample)), [5 + 9, 20 + 9, 80 + 9]);
}

#[test]
fn a_change_of_load_after_good_service_is_counted_at_once() {
    let mut engine = family(FAMILY, false, &[1.0]);
    for phase in 1..6 {
        engine.run_until(40.0, |_| false);
        engine.process(1).phase = phase;
        let samplings = |engine: &Engine| engine.starts(|job| job == Job::Sample).len();
        assert!(engine.run_until(6.0, |it| samplings(it) > phase as usize), "phase {phase}");
    }
}

#[test]
fn a_build_that_yields_no_profile_is_counted_ever_less_often() {
    let mut engine = family(FAMILY, false, &[1.0]);
    engine.programs[0].is_barren = true;
    engine.run(200.0);
    assert_eq!(gaps(&engine.starts(|job| job == Job::Sample))[3..], [36, 64, 64]);
}

#[test]
fn a_given_profile_is_installed_at_once_and_tried_at_once() {
    let mut engine = family(Settings { has_given_profile: true, ..FAMILY }, true, &[1.0, 0.0]);
    engine.process(1).phase = 1;
    engine.run(1.0);
    assert_eq!(engine.with_code(), 2);
    engine.run(3600.0);
    assert_eq!(engine.starts(|job| job == Job::Attach(Source::Profile)), [(1.0, 1)]);
    assert_eq!((pilots(&engine).len(), engine.notices()), (1, vec![Notice::Measured(GAIN)]));
}

#[test]
fn profile_mode_publishes_and_installs_nothing() {
    let mut engine = family(FAMILY, false, &[1.0]);
    engine.set_mode(1, Mode::Profile);
    engine.run(8.0);
    let round = [
        Job::Attach(Source::Counting),
        Job::Sample,
        Job::Count { is_thorough: true },
        Job::Publish,
        Job::Release { keep: false },
    ];
    assert_eq!(engine.jobs(1)[1..], round);
}

#[test]
fn the_busiest_get_the_room_that_there_is() {
    let mut engine = family(Settings { max_processes: 2, ..FAMILY }, false, &[0.1, 0.9, 0.0, 0.5]);
    engine.run(60.0);
    let has_code: Vec<bool> = engine.processes.values().map(|process| process.code.is_some()).collect();
    assert_eq!(has_code, [false, true, false, true]);
}

#[test]
fn keep_gives_every_member_its_code_and_the_pilot_too() {
    let mut engine = family(FAMILY, false, &[1.0, 0.5, 0.0]);
    assert!(engine.run_until(20.0, |it| it.policy.has_verdict()));
    engine.leave(true);
    assert!(engine.run_until(2.0, Engine::has_left));
    assert!(engine.processes.values().all(|process| process.code == Some(Code::Shared(1))));
}

#[test]
fn keep_restores_a_build_whose_code_has_had_no_trial() {
    let mut engine = family(FAMILY, false, &[1.0, 0.5, 0.0]);
    assert!(engine.run_until(10.0, |it| it.with_code() == 3));
    engine.leave(true);
    assert!(engine.run_until(2.0, Engine::has_left));
    assert_eq!((engine.with_code(), engine.policy.has_code_to_keep()), (0, false));
}

#[test]
fn keep_has_a_given_profile_tried_at_once() {
    for loses in [false, true] {
        let mut engine = family(Settings { keeps_at_once: true, has_given_profile: true, ..FAMILY }, true, &[1.0, 0.0]);
        engine.programs[0].loses = loses;
        assert!(engine.run_until(10.0, |it| it.policy.has_verdict() && it.policy.is_settled()));
        assert_eq!((engine.with_code(), engine.policy.has_code_to_keep()), if loses { (0, false) } else { (2, true) });
    }
}

#[test]
fn a_member_that_was_asleep_gets_its_code_once_it_wakes() {
    let mut engine = family(FAMILY, true, &[0.0]);
    engine.process(1).health = Health::Unfit(Failure::Asleep);
    engine.run(600.0);
    assert!(engine.policy.is_settled());
    (engine.process(1).health, engine.process(1).load) = (Health::Well, 0.5);
    assert!(engine.run_until(1.5, |it| it.processes[&1].code == Some(Code::Shared(0))));
    assert_eq!(engine.notices(), []);
}

#[test]
fn a_pilot_that_keeps_failing_makes_way_for_a_sibling() {
    for fails_after in [0.6, 2.0] {
        let mut engine = family(FAMILY, false, &[1.0, 0.5]);
        engine.run(fails_after);
        engine.process(1).health = Health::Unfit(Failure::Passing);
        engine.run(30.0);
        assert_eq!(pilots(&engine), [1, 2]);
    }
}

#[test]
fn frozen_pilots_make_way_for_a_sibling_and_for_another_build() {
    let mut engine = family(FAMILY, false, &[1.0, 0.5]);
    for load in [0.9, 0.4] {
        let build = engine.add_program(false);
        engine.spawn(build, load);
    }
    engine.run(2.0);
    [1, 3].into_iter().for_each(|pid| engine.process(pid).health = Health::Frozen);
    engine.run(30.0);
    assert_eq!(pilots(&engine), [1, 3, 2, 4]);
    assert_eq!([2, 4].map(|pid| engine.policy.standing(pid)), [Some(Standing::Optimized); 2]);
}

#[test]
fn a_frozen_inspection_does_not_end_inspections() {
    let mut engine = family(FAMILY, false, &[1.0, 0.5]);
    assert!(engine.run_until(60.0, |it| it.is_doing(2, |job| job == Job::Inspect)));
    (engine.process(2).health, engine.process(1).phase) = (Health::Frozen, 1);
    engine.run(60.0);
    assert_eq!(engine.programs[0].phases, 0b11);
}

#[test]
fn frozen_installs_do_not_end_installs() {
    let mut engine = family(FAMILY, true, &[0.0; 40]);
    for pid in 1..=32 {
        assert!(engine.run_until(10.0, |it| it.is_doing(pid, |job| job == Job::Install)));
        engine.process(pid).health = Health::Frozen;
    }
    engine.run(12.0);
    assert_eq!(engine.with_code(), 8);
}

#[test]
fn a_frozen_container_does_not_use_up_the_time_to_leave() {
    let mut engine = family(FAMILY, true, &[0.0; 201]);
    assert!(engine.run_until(30.0, |it| it.with_code() == 201));
    (1..=200).for_each(|pid| engine.process(pid).health = Health::Frozen);
    engine.leave(false);
    assert!(engine.run_until(5.0, |it| it.policy.is_clean(201)));
}

#[test]
fn a_member_that_sleeps_on_is_not_tried_again_until_it_works_or_forks() {
    let mut engine = family(FAMILY, true, &[0.0; 2]);
    [1, 2].into_iter().for_each(|pid| engine.process(pid).health = Health::Unfit(Failure::Asleep));
    engine.run(60.0);
    let tries = installed(&engine).len();
    engine.run(3600.0);
    assert_eq!(installed(&engine).len(), tries);
    [1, 2].into_iter().for_each(|pid| engine.process(pid).health = Health::Well);
    (engine.process(1).load, engine.process(2).is_parent) = (0.05, true);
    assert!(engine.run_until(3.0, |it| it.with_code() == 2));
}

#[test]
fn restores_that_wait_for_a_cpu_do_not_pile_up() {
    let mut engine = family(FAMILY, true, &[0.0; 200]);
    assert!(engine.run_until(30.0, |it| it.with_code() == 200 && it.policy.is_settled()));
    (engine.is_starved, engine.tick) = (true, secs(0.04));
    engine.leave(false);
    let is_crowded = |it: &Engine| it.processes.values().filter(|process| process.job.is_some()).count() > 10;
    assert!(engine.run_until(90.0, |it| it.has_left() || is_crowded(it)));
    assert_eq!(engine.with_code(), 0);
}

#[test]
fn a_thousand_members_are_optimized_and_restored_with_few_jobs_each() {
    let mut engine = family(FAMILY, false, &[0.01; 1000]);
    engine.process(500).load = 1.0;
    assert!(engine.run_until(120.0, |it| it.with_code() == 1000 && it.policy.is_settled()));
    engine.leave(false);
    assert!(engine.run_until(10.0, Engine::has_left));
    assert_eq!(engine.with_code(), 0);
    let jobs = [Job::Restore, Job::Install].map(|job| engine.starts(|it| it == job).len());
    assert_eq!((jobs[1], pilots(&engine)), (1000, vec![500]));
    assert!(jobs[0] + engine.starts(|job| job == Job::Adopt).len() <= 2100, "{jobs:?}");
}
