//! `attach` and `detach` with `--children`, `--name`, `--cgroup` and `--unit`.

use std::process::Command;

use crate::support::{Build, Cgroup, DRAW, Outcome, Process, Reopt, Server, Signal, Target, is_emulated, wait_until};

fn attach(selectors: &str) -> Reopt {
    Reopt::start(&format!("attach {selectors}"))
}

fn detach(selectors: &str) -> Outcome {
    Reopt::run(&format!("detach {selectors}")).success()
}

/// Waits until each of `processes` has been given the family's code, in any order. Returns what was said of them.
fn installed(reopt: &mut Reopt, processes: &[Process]) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    let about = |lines: &[String], process: &Process| {
        lines.iter().find(|line| line.contains(&format!("({}): installed", process.0))).cloned()
    };
    while !processes.iter().all(|process| about(&lines, process).is_some()) {
        lines.push(reopt.progress(": installed "));
    }
    processes.iter().filter_map(|process| about(&lines, process)).collect()
}

#[test]
fn a_change_to_the_code_of_all_is_found_in_a_quiet_crowd() {
    let mut server = Server::start();
    let (busy, idle) = (server.child("busy"), [(); 70].map(|()| server.child("idle")));
    let mut reopt = Reopt::attach_steady(server.parent().0, "--children --max-overhead 100%");
    installed(&mut reopt, &[&idle[..], &[busy]].concat());
    busy.stop();
    // As a uprobe on the file would, just after a patch.
    let patched: Vec<u64> = idle[0].changed_text().into_iter().filter(|it| it.1 == "server").map(|it| it.0).collect();
    let at = patched.iter().map(|at| at + 8).find(|at| !patched.contains(at)).unwrap();
    idle.iter().for_each(|process| process.write(at, &[0xcc]));
    let mut left = idle.to_vec();
    while !left.is_empty() {
        let line = reopt.progress(": removed ");
        left.retain(|process| !line.contains(&format!("({})", process.0)));
    }
    busy.signal(Signal::SIGCONT);
    reopt.interrupt();
    server.finish();
}

#[test]
fn one_childs_profile_serves_the_idle_parent_and_children_old_and_new() {
    let mut server = Server::start();
    let (parent, busy) = (server.parent(), server.child("busy"));
    let idle = [server.child("idle"), server.child("idle"), server.child("orphan")];
    // Running children get copies only once a trial rules out a loss, which an emulator's noise can prevent.
    let metric = if is_emulated() { DRAW } else { "" };
    let mut reopt = attach(&format!("-p {} --children --json {metric}", parent.0));
    let lines = installed(&mut reopt, &[parent, idle[0], idle[1], idle[2], busy]);
    assert!(lines[..4].iter().filter(|line| line.contains("shared with its kin")).count() >= 2, "{lines:?}");
    assert!(idle.iter().all(|child| child.is_patched()));
    busy.assert_runs_from_cache();

    let (forked, started) = (server.child("busy"), server.child("exec"));
    assert!(forked.is_patched(), "a child is optimized from birth");
    assert!(installed(&mut reopt, &[started])[0].contains("made for it"));
    started.assert_runs_from_cache();
    let status = |pid: i32| Reopt::run(&format!("status -p {pid} --json")).stdout;
    wait_until("the forked child to be followed", || status(forked.0).contains("\"optimized\""));

    let last = server.child("orphan");
    let outcome = reopt.interrupt();
    [parent, busy, forked, started, last].iter().chain(&idle).for_each(|process| process.assert_text_is_original());
    assert!(!outcome.stderr.contains(&format!("({}): installed", forked.0)), "{}", outcome.stderr);
    assert_eq!(outcome.json()["ending"], "restored");
    assert!(outcome.json()["builds"][0]["processes"].as_u64().unwrap() >= 7, "{}", outcome.stdout);
    server.finish();
}

#[test]
fn a_name_covers_later_processes_and_no_others_and_detach_undoes_keep() {
    let (name, mut bystander) = (Server::unique_name(), Server::start());
    let mut reopt = attach(&format!("--name {name} --keep {DRAW}"));
    reopt.progress("no process matches yet");
    let mut target = crate::support::Target::start_command(Command::new(Server::program()).arg(&name));
    let (parent, busy) = (target.process(), Process(target.ask("busy").parse().unwrap()));
    let other = bystander.child("idle");
    assert!(reopt.finish().success().stdout.contains("stay optimized"));
    assert!(parent.is_patched() && busy.is_patched());
    [bystander.parent(), other].into_iter().for_each(Process::assert_untouched);

    let heirs = ["renamed", "orphan"].map(|role| Process(target.ask(role).parse().unwrap()));
    assert!(heirs.iter().all(|heir| heir.is_patched()));
    assert!(detach(&format!("--name {name}")).stdout.contains("Restored"));
    [parent, busy].iter().chain(&heirs).for_each(|process| process.assert_text_is_original());
    assert!(detach(&format!("--name {name}")).stdout.contains("No matching process"));
    target.finish().success();
    bystander.finish();
}

#[test]
fn detach_after_a_kill_overtakes_a_family_that_keeps_forking() {
    let mut server = Server::start();
    let (parent, busy, breeder) = (server.parent(), server.child("busy"), server.child("breeder"));
    let selectors = format!("-p {} --children", parent.0);
    // Under emulation this family leaves no CPU to spare, and the default budget makes sampling alone take minutes.
    let overhead = if is_emulated() { "--max-overhead 100%" } else { "" };
    let mut reopt = attach(&format!("{selectors} {overhead}"));
    installed(&mut reopt, &[parent, breeder]);
    attach(&selectors).finish().failure("another reopt");
    reopt.kill();
    assert!(parent.is_patched());

    detach(&selectors);
    // Frozen, its children stay to be looked at. Those that end first are zombies.
    breeder.stop();
    let brood = breeder.children();
    brood.iter().for_each(|child| child.signal(Signal::SIGSTOP));
    for process in brood.iter().chain(&[parent, busy]) {
        wait_until("a child to stop", || !brood.iter().any(|child| child.status("State").starts_with(['R', 'S', 'D'])));
        if !process.status("State").starts_with('Z') {
            process.assert_text_is_original();
        }
    }
    breeder.assert_text_is_original();
    brood.iter().chain([&breeder]).for_each(|child| child.signal(Signal::SIGCONT));
    server.finish();
}

#[test]
fn a_container_is_optimized_from_the_host_by_its_cgroup_and_restored_by_its_unit() {
    let unit = Server::unique_name();
    let cgroup = Cgroup::new(&format!("{unit}.service"));
    // Its program is in a file system that only it can see, and its process IDs are its own.
    let folder = tempfile::tempdir().unwrap();
    let inner = r#"mount -t tmpfs none "$1" && cp "$0" "$1/app" && exec "$1/app" "$2""#;
    let outer = r#"echo $$ > "$0/cgroup.procs" && exec unshare --pid --mount --fork sh -c "$@""#;
    let mut command = Command::new("sh");
    command.args(["-c", outer]).arg(&cgroup.0).arg(inner).arg(Server::program()).arg(folder.path());
    let mut server = Server::start_with(&mut command);
    server.child("busy");
    let parent = server.parent().children()[0];
    let busy = parent.children()[0];

    attach(&format!("--cgroup /{unit}.service --keep {DRAW}")).finish().success();
    assert!(parent.is_patched());
    busy.assert_runs_from_cache();
    detach(&format!("--unit {unit}"));
    [server.parent(), parent, busy].into_iter().for_each(Process::assert_text_is_original);
    server.finish();
}

#[test]
fn a_process_id_goes_with_no_other_selector_and_one_is_needed() {
    for arguments in ["attach", "attach --children", "attach -p 1 --name x", "detach", "attach --name x --dry-run"] {
        assert_eq!(Reopt::run(arguments).status.code(), Some(2), "{arguments}");
    }
}

#[test]
fn forks_that_end_within_milliseconds_are_counted_together_and_then_born_with_code() {
    let mut target = Target::start(Build::new("families/spawner.c").program());
    let (folder, parent) = (tempfile::tempdir().unwrap(), target.process());
    let saved = folder.path().join("profile");
    let mut reopt = attach(&format!("-p {} --children --max-overhead 60% --save {}", parent.0, saved.display()));
    let verdict = reopt.progress("x (95% interval");
    assert!(verdict.contains(&format!("({})", parent.0)), "{verdict}");
    wait_until("its children to run from a copy", || target.ask_numbers("copies") == [50]);
    reopt.interrupt();
    parent.assert_restored();
    let shared: u64 = parent.status("RssShmem").trim_end_matches(" kB").trim().parse().unwrap();
    assert!(shared < 512, "{shared} KB of counters are left");
    target.assert_same_output_as_untouched();
    // The parent runs no block nearly as often as a child runs its loop.
    let profile = reopt_profile::Profile::load(saved).unwrap();
    assert!(profile.modules().flat_map(|(_, module)| module.blocks().values()).any(|block| block.count > 100_000));
}
