//! The pages that launches share, and the store that `attach` shares with them.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Command;

use super::{Store, expected, tool};
use crate::support::{
    Build, Child, Mapping, Process, Reopt, STEADY_METRIC, Signal, Target, Tuning, long_launch, wait_until,
};

/// Starts launches that do not end, each in namespaces of its own, until one has the code.
/// The others are stopped, since the time of one that ended would be held against the code.
fn next_with_code(reopt: &mut Child, others: &mut Vec<Process>) -> Process {
    for _ in 0..16 {
        reopt.send("");
        let launch = Process(reopt.stdout_line("pid ").trim_start_matches("pid ").parse().unwrap());
        let used = || reopt_process::Process::open(launch.0).unwrap().cpu_time().unwrap();
        wait_until("the launch to be at work", || used().as_millis() > 300);
        if !stored_code(launch).is_empty() {
            return launch;
        }
        launch.stop();
        others.push(launch);
    }
    panic!("no launch has got code");
}

fn stored_code(process: Process) -> Vec<Mapping> {
    process.mappings().into_iter().filter(Mapping::is_stored_code).collect()
}

#[test]
fn launches_in_other_containers_run_from_the_same_pages_which_nobody_can_write() {
    let script = r#"while read -r _; do unshare --mount --net --ipc "$0" 1000000 < /dev/null & echo "pid $!"; done"#;
    let store = Store::learned();
    let mut reopt = Child::spawn(store.command("").args(["sh", "-c", script]).arg(tool()));
    // There are up to four editions.
    let (mut launches, mut files) = (Vec::new(), Vec::new());
    while files.len() == std::collections::BTreeSet::from_iter(&files).len() {
        assert!(files.len() <= 4, "each has a file of its own");
        let launch = next_with_code(&mut reopt, &mut launches);
        let (mappings, samples) = (stored_code(launch), launch.samples(100));
        let shared = samples.iter().filter(|at| mappings.iter().any(|it| it.range.contains(at))).count();
        assert!(shared >= 5, "{shared} of {samples:x?} are in {:x?}", launch.mappings());
        let descriptors = |pid: i32| fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
        assert_eq!(descriptors(launch.0), descriptors(launch.status("PPid").parse().unwrap()));
        let file = File::options().write(true).open(launch.file_of(&mappings[0])).unwrap();
        assert!(file.write_at(&[0xcc], 0).is_err() && file.set_len(0).is_err());
        launch.stop();
        launches.push(launch);
        files.push(file.metadata().unwrap().ino());
    }
    let last = reopt_process::Process::open(launches[launches.len() - 1].0).unwrap();
    let resident = stored_code(Process(last.pid())).into_iter().flat_map(|it| last.resident_pages(it.range).unwrap());
    assert!(resident.filter(|(_, is_private)| !is_private).count() >= 2);
    launches.into_iter().for_each(|launch| launch.signal(Signal::SIGKILL));
}

#[test]
fn a_launch_that_may_not_receive_the_file_gets_pages_of_its_own() {
    let (store, sandbox) = (Store::learned(), Build::new("launches/no_sockets.c").program());
    let has_run_from_a_copy = (0..16).any(|_| {
        let outcome = Child::spawn(store.command("").arg(&sandbox).arg(tool()).arg(long_launch())).finish().success();
        assert_eq!(outcome.stdout, expected());
        outcome.stderr == "from a copy\n"
    });
    assert!(has_run_from_a_copy);
}

#[test]
fn attach_adds_to_the_default_store_and_starts_from_it() {
    let (store, program) = (Store::new(), Build::new("attach/words.c").program());
    let attach = |flags: &str| {
        let target = Target::start(&program);
        let mut command = Tuning::Short.attach_command(target.pid(), flags);
        let mut reopt = Reopt::spawn(command.args(STEADY_METRIC).env("REOPT_STORE", store.path()));
        reopt.wait_until_measured();
        target.process().assert_runs_from_cache();
        let said = target.finish_unharmed(reopt).stderr;
        said.find("reopt: optimized ") < said.find("counting the code")
    };
    assert!(!attach("--no-store") && store.list().is_empty());
    assert!(!attach(""));
    assert_eq!(store.list()[0]["state"], "profiled");
    assert!(attach(""));
    assert!(!attach("--no-store"));

    let mut idle = Target::start_command(&mut Command::new(&program));
    idle.process().stop();
    let mut command = Tuning::Short.reopt(&format!("attach -p {}", idle.pid()));
    Reopt::spawn(command.env("REOPT_STORE", store.path())).finish().failure("idle");
    idle.process().assert_untouched();
    idle.process().signal(Signal::SIGCONT);
    idle.assert_works_on();
}
