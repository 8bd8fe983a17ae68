//! `reopt doctor` on this machine and on real processes.

use std::fs;
use std::process::Command;

use serde_json::Value;

use super::nested;
use crate::support::{Child, Outcome, REOPT, Reopt, Target, wait_for, wait_until};

fn doctor(pid: i32) -> Outcome {
    Reopt::run(&format!("doctor -p {pid} --json"))
}

/// It must have failed. Returns each problem with its fix.
#[track_caller]
fn problems(outcome: Outcome) -> String {
    assert_eq!(outcome.status.code(), Some(1), "{outcome:?}");
    let checks = outcome.json()["checks"].as_array().unwrap().clone();
    let problems = checks.iter().filter(|check| check["level"] == "problem");
    problems.map(|check| format!("{} -> {}\n", check["finding"], check["fix"])).collect()
}

/// A loaded machine can starve a busy process for a while.
fn worth_when_busy(pid: i32) -> Value {
    wait_for("it to run", || Some(doctor(pid).success().json()["worth"].take()).filter(|w| w["verdict"] != "idle"))
}

#[test]
fn a_small_loop_is_fit_but_not_worth_it_and_stays_untouched() {
    let target = Target::start(nested());
    let worth = worth_when_busy(target.pid());
    assert_eq!([&worth["verdict"], &worth["reason"]], ["unlikely", "its hot code is compact already"]);
    target.process().assert_untouched();
}

/// In a namespace where it sees only these.
#[test]
fn with_no_process_it_checks_the_machine_and_ranks_the_busy_services() {
    let script = r#"sleep 100 | "$1" > /dev/null & sleep 100 &
        yes 'create table t(a, b); insert into t values (1, 2), (3, 4); create index i on t(b); drop table t;' | sqlite3 &
        while read -r flag; do "$0" doctor $flag; echo "= done"; done"#;
    let mut command = Command::new("unshare");
    command.args(["--pid", "--kill-child", "--mount-proc", "sh", "-c", script, REOPT]).arg(nested());
    let mut machine = Child::spawn(&mut command);
    let mut lines = |flag: &str| {
        machine.send(flag);
        std::iter::repeat_with(|| machine.stdout_line("")).take_while(|line| line != "= done").collect::<Vec<_>>()
    };
    let services = wait_for("both to be busy", || {
        let found = serde_json::from_str::<Value>(&lines("--json").concat()).unwrap()["services"].take();
        Some(found).filter(|it| it[0]["cpus_saved"].as_f64() > Some(0.0) && it[1].is_object())
    });
    assert_eq!(
        [&services[0]["name"], &services[1]["name"], &services[1]["verdict"]],
        ["sqlite3", "nested", "unlikely"]
    );
    let report = lines("").concat();
    assert!(["kernel", "tracing", "sampling", "patching", "sqlite3"].iter().all(|it| report.contains(it)), "{report}");
}

#[test]
fn a_database_is_worth_it() {
    let mut sqlite = Child::spawn(Command::new("sh").args([
        "-c",
        "yes 'create table t(a, b); insert into t values (1, 2), (3, 4); create index i on t(b); \
         update t set a = (select max(b) from t group by a order by 1); drop table t;' | sqlite3 & echo $!; \
         read -r _; kill $!",
    ]));
    let pid = sqlite.stdout_line("").parse().unwrap();
    wait_until("the shell's exec", || fs::read_link(format!("/proc/{pid}/exe")).unwrap().ends_with("sqlite3"));
    let worth = worth_when_busy(pid);
    sqlite.finish();
    assert!(worth["verdict"] == "likely" || worth["verdict"] == "modest", "{worth}");
}

#[test]
fn a_library_that_is_loaded_while_it_samples_is_known() {
    let script = "print('ready', flush=True); input(); import bz2\nwhile True: bz2.compress(bytes(range(256)) * 999)";
    let mut python = Target::start_command(Command::new("/usr/bin/python3").args(["-c", script]));
    let mut doctor = Child::spawn(Command::new(REOPT).args(["doctor", "--json", "-p", &python.pid().to_string()]));
    wait_until("it to sample", || {
        let open = fs::read_dir(format!("/proc/{}/fd", doctor.pid())).unwrap().flatten();
        let open: Vec<_> = open.filter_map(|entry| fs::read_link(entry.path()).ok()).collect();
        ["anon_inode:[perf_event]", "libc.so.6"].iter().all(|name| open.iter().any(|path| path.ends_with(name)))
    });
    python.send("load");
    let report = doctor.finish().success().json();
    assert!(report["worth"]["copyable_share"].as_f64().unwrap() > 0.5, "{report}");
}

#[test]
fn an_idle_process_gets_no_estimate() {
    let mut cat = Child::spawn(&mut Command::new("cat"));
    cat.send("ready");
    cat.stdout_line("ready");
    assert!(Reopt::run(&format!("doctor -p {}", cat.pid())).success().stdout.contains("Cannot tell: it is idle"));
}

#[test]
fn each_obstacle_comes_with_its_fix() {
    let target = Target::start(nested());
    let pid = target.pid();
    let mut powerless = Command::new("setpriv");
    powerless.args(["--bounding-set=-all", REOPT, "doctor", "--json", "-p", &pid.to_string()]);
    let denied = problems(Child::spawn(&mut powerless).finish());
    assert!(denied.contains(r#""no permission to trace it" -> "run as root or with CAP_SYS_PTRACE"#), "{denied}");

    Reopt::attach(pid, "--keep").finish().success();
    assert_eq!(problems(doctor(pid)), format!("\"it is already optimized\" -> \"reopt detach -p {pid}\"\n"));
    assert!(problems(doctor(i32::MAX)).contains("no such process"));
}
