//! `reopt status` through a process's life under `reopt`.

use std::process::Command;

use serde_json::{Value, json};

use super::nested;
use crate::support::{Reopt, Target, wait_for, wait_until};

fn status(pid: i32) -> Value {
    Reopt::run(&format!("status -p {pid} --json")).success().json()
}

/// Other tests' processes are in the list too.
fn listed(pid: i32) -> Option<Value> {
    Reopt::run("status --json").success().json().as_array().unwrap().iter().find(|one| one["pid"] == pid).cloned()
}

#[test]
fn follows_an_attach_from_start_to_end() {
    let target = Target::start(nested());
    let (pid, command) = (target.pid(), format!("status -p {}", target.pid()));
    Reopt::run(&command).failure("is not optimized");
    let reopt = Reopt::settle(pid, "");
    let seen = wait_for("a busy cache", || {
        Some(status(pid))
            .filter(|now| now["hottest"][0]["function"] == "inner" && now["share_in_cache"].as_f64() > Some(0.5))
    });
    assert_eq!([&seen["name"], &seen["controller_pid"]], [&json!("nested"), &json!(reopt.pid())]);
    assert!(seen["pauses"].as_u64() > Some(0) && seen["functions_copied"].as_u64() > Some(0), "{seen}");
    let notes = super::run(Command::new("readelf").arg("-n").arg(nested())).stdout;
    assert!(notes.contains(&format!("Build ID: {}\n", seen["build_id"].as_str().unwrap())), "{seen}");
    wait_until("the table", || {
        let table = Reopt::run("status").success().stdout;
        table.lines().any(|line| line.split_whitespace().take(3).eq([&*pid.to_string(), "nested", "optimized"]))
    });
    wait_until("the details", || Reopt::run(&command).success().stdout.contains("%  inner\n"));
    reopt.interrupt();
    Reopt::run(&command).failure("is not optimized");
    assert_eq!(listed(pid), None);
}

#[test]
fn shows_the_speed_up_that_was_measured() {
    let target = Target::start(nested());
    let mut reopt = Reopt::attach_steady(target.pid(), "--json");
    reopt.progress("measured a speed-up of 1.00x");
    let speedup = wait_for("the figure", || status(target.pid())["speedup"]["estimate"].as_f64());
    assert!((speedup - 1.0).abs() < 0.01, "{speedup}");
}

#[test]
fn knows_kept_code_and_a_dead_controller_until_detach() {
    let target = Target::start(nested());
    let pid = target.pid();
    Reopt::attach(pid, "--keep").finish().success();
    let kept = listed(pid).unwrap();
    assert_eq!([&kept["phase"], &kept["controller_pid"]], [&json!("kept"), &Value::Null]);
    wait_until("status to take samples of its own", || status(pid)["hottest"][0]["function"] == "inner");
    Reopt::detach(pid).success();
    assert_eq!(listed(pid), None);

    let mut reopt = Reopt::settle(pid, "");
    reopt.kill();
    assert_eq!(status(pid)["phase"], "abandoned");
    assert!(Reopt::run(&format!("status -p {pid}")).stdout.contains(&format!("reopt detach -p {pid}")));
    drop(target);
    assert_eq!(listed(pid), None);
}
