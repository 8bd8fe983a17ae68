//! Recording a process that is already running, and the profile of a live attach.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use reopt_profile::Live;

use crate::support::{Scratch, marked, without_bugs};

/// `busy.c`, which checks its own results and ends when its input does.
struct Busy {
    scratch: Scratch,
    child: Child,
    text: Vec<Range<u64>>,
}

/// The stretches of executable memory whose mappings have such a name.
fn executable_ranges(pid: u32, is_wanted: fn(&str) -> bool) -> Vec<Range<u64>> {
    let mut ranges: Vec<Range<u64>> = Vec::new();
    for line in fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().lines() {
        let words: Vec<&str> = line.split_whitespace().collect();
        if words[1].contains('x') && is_wanted(words.get(5).unwrap_or(&"")) {
            let [start, end] = <[&str; 2]>::from(words[0].split_once('-').unwrap());
            let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
            match ranges.last_mut() {
                Some(last) if last.end == start => last.end = end,
                _ => ranges.push(start..end),
            }
        }
    }
    ranges
}

impl Busy {
    fn start() -> Self {
        let scratch = Scratch::new();
        scratch.build("gcc -O2 -g", "busy.c");
        let mut child =
            Command::new(scratch.path("program")).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        Busy { scratch, text: executable_ranges(child.id(), |name| name.starts_with('/')), child }
    }

    fn reopt(&self, arguments: &str) -> String {
        format!("exec reopt {arguments} -p {}", self.child.id())
    }

    /// The bytes of the executable file mappings that it started with.
    fn code(&self) -> Vec<u8> {
        let memory = File::open(format!("/proc/{}/mem", self.child.id())).unwrap();
        let read = |range: &Range<u64>| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            memory.read_exact_at(&mut bytes, range.start).unwrap();
            bytes
        };
        self.text.iter().map(read).collect::<Vec<_>>().concat()
    }

    fn cpu_time(&self) -> Duration {
        let times = fs::read_to_string(format!("/proc/{}/schedstat", self.child.id())).unwrap();
        Duration::from_nanos(times.split(' ').next().unwrap().parse().unwrap())
    }

    /// The share of its executions in which the branch that is taken one time in four went the rarer way.
    fn quarter(&self) -> f64 {
        let branches = self.scratch.instructions(&marked("busy.c", "quarter"), "branch");
        let taken = &branches.iter().max_by_key(|branch| branch["count"].as_u64()).unwrap()["taken"];
        0.5 - (taken["probability"].as_f64().unwrap() - 0.5).abs()
    }

    fn finish(mut self) {
        drop(self.child.stdin.take());
        assert!(self.child.wait().unwrap().success());
    }
}

fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(240), "{what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[test]
fn bursts_count_the_hot_code_and_leave_it_as_it_was() {
    let busy = Busy::start();
    let before = busy.code();
    let recorder = busy.scratch.spawn(&busy.reopt("record --max-overhead 30% -o p"));
    // The recorder goes by the work that the target does, so a loaded machine needs longer.
    eventually("nothing was patched", || busy.code() != before);
    let enough = busy.cpu_time() + Duration::from_secs(2);
    eventually("the target got no CPU", || busy.cpu_time() > enough);
    busy.scratch.run(&format!("kill -INT {}", recorder.id()));
    assert!(without_bugs(recorder.wait_with_output().unwrap()).status.success());
    assert!(busy.code() == before);
    assert!((busy.quarter() - 0.25).abs() < 0.01, "{}", busy.quarter());
    let report = busy.scratch.json("reopt report --json p");
    assert!((0.001..0.3).contains(&report["duty_cycle"].as_f64().unwrap()), "{}", report["duty_cycle"]);
    assert_eq!(report["functions"][0]["name"], "mix");
    assert!(busy.scratch.run("reopt export p -f folded").contains(";main;heavy;inner;mix "));
    assert!(busy.scratch.run("reopt export p -f llvm-cs").contains("[heavy:0 @ inner:"));
    busy.finish();
}

#[test]
fn exact_counts_of_a_running_process_add_up() {
    let busy = Busy::start();
    let before = busy.code();
    // The second recording adopts the cache of the first.
    let mut caches: Vec<Vec<Range<u64>>> = Vec::new();
    for _ in 0..2 {
        busy.scratch.run(&busy.reopt("record --exact -d 500ms -o p"));
        assert!(busy.code() == before);
        let [heavy, light, mix] = ["heavy", "light", "mix"].map(|name| busy.scratch.entries(name).unwrap());
        // Only the calls in progress at the start and at the end are counted in part.
        assert!(heavy > 10 && heavy.abs_diff(light) <= 2 && mix.abs_diff(heavy * 250) <= 500, "{heavy} {light} {mix}");
        let main = &busy.scratch.json("reopt query --json p main")[0]["function"];
        assert!(main["coverage"] == "partial" && main["entries"].is_null(), "{main}");
        // The code that makes system calls has a page of its own, outside the caches.
        let mut anonymous = executable_ranges(busy.child.id(), str::is_empty);
        anonymous.retain(|range| range.end - range.start > 4096);
        caches.push(anonymous);
    }
    let starts = |ranges: &[Range<u64>]| ranges.iter().map(|range| range.start).collect::<Vec<_>>();
    assert!(!caches[0].is_empty() && starts(&caches[0]) == starts(&caches[1]), "{caches:#?}");
    busy.finish();
}

#[test]
fn a_killed_recorder_leaves_a_process_that_runs_its_own_code_again() {
    let busy = Busy::start();
    let before = busy.code();
    let mut recorder = busy.scratch.spawn(&busy.reopt("record --exact -o p"));
    eventually("nothing was patched", || busy.code() != before);
    std::thread::sleep(Duration::from_millis(300));
    without_bugs(recorder.kill().and_then(|()| recorder.wait_with_output()).unwrap());
    eventually("the code was not restored", || busy.code() == before);
    busy.scratch.run(&busy.reopt("detach"));
    assert!(!busy.scratch.path("p").exists());
    busy.finish();
}

#[test]
fn a_forked_child_outlives_the_recording() {
    let scratch = Scratch::new();
    scratch.build("gcc -O2", "busy.c");
    // The input ends only after the parent's code has been restored and the profile saved.
    let record =
        "(until [ -e p ]; do sleep 0.1; done) | reopt record --exact -d 200ms -o p -- ./program finished | cat";
    assert!(scratch.run(&format!("timeout 60 sh -c '{record}'")).contains("finished"));
    assert!(scratch.entries("heavy") > Some(0));
}

#[test]
fn samples_only_touches_nothing_and_ctrl_c_saves() {
    let busy = Busy::start();
    let state =
        || ["maps", "status"].map(|file| fs::read_to_string(format!("/proc/{}/{file}", busy.child.id())).unwrap());
    let stops = |status: &str| status.lines().find(|line| line.starts_with("voluntary_ctxt")).unwrap().to_owned();
    let [maps, status] = state();
    let record = busy
        .reopt("record --samples-only --module program -o p")
        .replace("exec", "timeout --preserve-status -s INT 1.5");
    busy.scratch.run(&record);
    assert_eq!((&state()[0], stops(&state()[1])), (&maps, stops(&status)));
    let report = busy.scratch.json("reopt report --json p");
    assert_eq!((&report["kind"], &report["functions"][0]["name"]), (&"partial sampled".into(), &"mix".into()));
    busy.finish();
}

#[test]
fn an_attach_can_be_queried_and_saved() {
    let busy = Busy::start();
    let pid = busy.child.id();
    let attach = busy.scratch.spawn(&busy.reopt("attach --save p"));
    eventually("no live profile", || Live::open(pid).is_ok());
    let mut live = Live::open(pid).unwrap();
    eventually("nothing was counted", || live.profile().unwrap().summary().total > 0);
    let function = &busy.scratch.json(&busy.reopt("query --json mix"))[0]["function"];
    assert!(function["entries"].as_u64() > Some(0) && function["heat"]["hot"] == true, "{function}");
    assert_eq!(function["deoptimizations"], serde_json::json!({}));

    busy.scratch.run(&format!("kill -INT {}", attach.id()));
    assert!(without_bugs(attach.wait_with_output().unwrap()).status.success());
    assert!((busy.quarter() - 0.25).abs() < 0.01);
    assert!(live.profile().is_err() && busy.scratch.error(&busy.reopt("query mix")).contains("no `reopt attach`"));
    busy.finish();
}

#[test]
fn the_programs_that_a_command_starts_are_recorded_with_children() {
    let scratch = Scratch::new();
    scratch.build("gcc -O2 -g", "busy.c");
    let has_counts = |flags: &str| {
        scratch.run(&format!("reopt record {flags} -o p -- sh -c 'sleep 3 | ./program > /dev/null; true'"));
        let profile = reopt_profile::Profile::load(scratch.path("p")).unwrap();
        profile.modules().any(|(_, it)| it.path().ends_with("program") && it.blocks().values().any(|it| it.count > 1))
    };
    assert!(has_counts("--children --max-overhead 100%") && !has_counts("-d 200ms"));
}

#[test]
fn a_program_that_ends_while_its_copy_grows_keeps_its_counts() {
    let function =
        |n| format!("long f{n}(long *v, int n) {{ long s = 0; while (n--) s += v[n] * {n} ^ s; return s; }}\n");
    let scratch = Scratch::new();
    scratch.write("big.c", (0..2000).map(function).collect::<String>());
    scratch.run("reopt record --max-overhead 100% -F 0 -o p -- clang-22 -O2 -c big.c");
    let profile = reopt_profile::Profile::load(scratch.path("p")).unwrap();
    assert!(
        profile.modules().flat_map(|(_, module)| module.blocks().values()).filter(|it| it.count > 0).count() > 1000
    );
}
