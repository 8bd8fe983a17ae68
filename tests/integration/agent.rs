//! `reopt agent`. Each has its own file, store and port, and rules that name only its test's processes.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use reopt_process::Facts;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{
    Build, Cgroup, Child, Held, Process, Reopt, Server, Signal, StateFolder, Target, long_launch, wait_until,
};

mod pods;
mod steering;

struct Site(TempDir);

struct Agent {
    reopt: Reopt,
    address: String,
}

impl Site {
    fn new(mode: &str, rules: &str) -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        site.write(mode, rules);
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `rules` start on line 7. The overhead is that of the tests' attaches, unless `rules` set it.
    fn write(&self, mode: &str, rules: &str) {
        let (switch, store) = (self.path("disabled"), self.path("store"));
        let limit = if rules.contains("limits.max_overhead") { "" } else { "limits.max_overhead = '60%'" };
        let text = format!(
            "version = 1\nmode = {mode:?}\nkill_switch = {switch:?}\nmetrics.listen = '127.0.0.1:0'\n\
             store.path = {store:?}\n{limit}\n{rules}"
        );
        fs::write(self.path("agent.toml"), text).unwrap();
    }

    fn launch(&self, flags: &str) -> Reopt {
        Reopt::start(&format!("agent --config {} {flags}", self.path("agent.toml").display()))
    }

    fn start(&self) -> Agent {
        Agent::started(self.launch(""))
    }

    #[track_caller]
    fn assert_start_fails(&self, why: &str) {
        let outcome = self.launch("").finish();
        let last: Value = serde_json::from_str(outcome.stderr.lines().last().unwrap()).unwrap();
        assert!(last["event"] == "start_failed" && last["message"].as_str().unwrap().contains(why), "{last}");
        assert_eq!(outcome.status.code(), Some(1));
    }

    fn stored(&self, extension: &str) -> Vec<PathBuf> {
        let files = fs::read_dir(self.path("store")).unwrap().map(|entry| entry.unwrap().path());
        files.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
    }
}

impl Agent {
    fn started(reopt: Reopt) -> Self {
        let mut agent = Self { reopt, address: String::new() };
        agent.address = agent.event("listening")["message"].as_str().unwrap().split('/').nth(2).unwrap().to_owned();
        agent.event("started");
        agent
    }

    #[track_caller]
    fn event(&mut self, name: &str) -> Value {
        serde_json::from_str(&self.reopt.progress(&format!("\"event\":\"{name}\""))).unwrap()
    }

    fn metric(&self, name: &str) -> Option<f64> {
        let (mut stream, mut page) = (TcpStream::connect(&self.address).unwrap(), String::new());
        stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n").ok()?;
        stream.read_to_string(&mut page).ok()?;
        page.lines().find(|line| line.starts_with(name))?.rsplit(' ').next()?.parse().ok()
    }

    #[track_caller]
    fn wait_for_metric(&self, name: &str, value: f64) {
        wait_until(&format!("{name} to be {value}"), || self.metric(name) == Some(value));
    }

    /// Returns its log, every line of which must be JSON.
    #[track_caller]
    fn stop(mut self) -> String {
        self.reopt.signal(Signal::SIGTERM);
        let log = self.reopt.finish().success().stderr;
        assert!(
            log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok_and(|l| l["time"].is_string())),
            "{log}"
        );
        log
    }
}

const OPTIMIZED: &str = "reopt_processes{phase=\"optimized\"}";

fn rule(server: &Server) -> String {
    format!("[[match]]\nname = '{}'\n", server.name)
}

#[test]
fn it_follows_reloads_and_the_kill_switch_and_outlives_a_bad_file() {
    let (mut server, site) = (Server::start(), Site::new("optimize", ""));
    let (family, mut agent) = ([server.parent(), server.child("busy")], site.start());
    site.assert_start_fails("another agent");
    family.into_iter().for_each(Process::assert_untouched);

    site.write("optimize", &rule(&server));
    agent.reopt.signal(Signal::SIGHUP);
    agent.wait_for_metric(OPTIMIZED, 2.0);
    wait_until("a share in the cache", || agent.metric("reopt_cache_share_ratio{build_id=") > Some(0.5));

    site.write("off", "[[match]]\nnmae = 'x'\n");
    site.launch("--check").finish().failure("line 8: unknown field `nmae`");
    agent.reopt.signal(Signal::SIGHUP);
    assert!(agent.event("config_invalid")["message"].as_str().unwrap().contains("line 8"));
    agent.wait_for_metric("reopt_config_valid", 0.0);

    assert!(agent.metric("reopt_changed_processes") >= Some(2.0));
    assert!(agent.metric("reopt_optimized_processes{build_id=") >= Some(1.0));
    let heir = server.child("orphan");
    assert!(heir.is_patched(), "the running configuration stays");
    fs::write(site.path("disabled"), "").unwrap();
    agent.event("all_restored");
    family.iter().chain([&heir]).for_each(|process| process.assert_text_is_original());
    agent.wait_for_metric("reopt_kill_switch", 1.0);
    agent.wait_for_metric("reopt_changed_processes", 0.0);
    assert_eq!(agent.metric("reopt_optimized_processes{build_id="), None);
    fs::remove_file(site.path("disabled")).unwrap();
    agent.wait_for_metric(OPTIMIZED, 3.0);

    agent.stop();
    family.iter().chain([&heir]).for_each(|process| process.assert_text_is_original());
    server.finish();
}

#[test]
fn stopped_and_frozen_processes_do_not_hold_up_the_kill_switch() {
    let mut server = Server::start();
    let held_from_the_start = Held::new([server.child("busy"), server.child("busy")]);
    let family = [server.parent(), server.child("busy"), server.child("idle"), server.child("busy")];
    let site = Site::new("optimize", &rule(&server));
    let mut agent = site.start();
    family[0].wait_until_patched();
    // The fourth is the pilot, whose trial takes long on a noisy machine.
    held_from_the_start.assert_not_waited_for(|| wait_until("three members", || agent.metric(OPTIMIZED) >= Some(3.0)));
    agent.wait_for_metric(OPTIMIZED, 4.0);
    let held = Held::new([family[2], family[3]]);
    held.assert_not_waited_for(|| {
        fs::write(site.path("disabled"), "").unwrap();
        agent.event("all_restored");
    });
    family.into_iter().for_each(Process::assert_text_is_original);
    agent.stop();
    held.release();
    held_from_the_start.release();
    server.finish();
}

#[test]
fn profile_mode_fills_the_store_from_which_a_successor_starts_warm_and_a_third_takes_over() {
    let mut server = Server::start();
    let (site, parent, busy) = (Site::new("profile", &rule(&server)), server.parent(), server.child("busy"));
    let mut agent = site.start();
    agent.event("profiled");
    parent.assert_untouched();
    assert_eq!(site.stored("profile").len(), 1);
    wait_until("the store to be counted", || agent.metric("reopt_store_bytes") > Some(0.0));
    assert!(!agent.stop().contains("\"event\":\"optimized\""));
    busy.assert_text_is_original();

    site.write("optimize", &rule(&server));
    let mut agent = site.start();
    parent.wait_until_patched();
    agent.wait_for_metric(OPTIMIZED, 2.0);
    agent.reopt.signal(Signal::SIGKILL);
    let log = agent.reopt.finish().stderr;
    assert!(!log.split("\"event\":\"optimized\"").next().unwrap().contains("profiling"), "{log}");

    // No rule names them any more, and one was born while no agent ran.
    let heir = server.child("orphan");
    assert!(heir.is_patched());
    site.write("optimize", "");
    let agent = site.start();
    [parent, busy, heir].into_iter().for_each(Process::wait_until_restored);
    agent.stop();
    server.finish();
}

#[test]
fn an_agent_that_has_lost_its_state_folder_asks_the_processes() {
    for (mode, is_killed) in [("optimize", true), ("off", false)] {
        let mut server = Server::start();
        let (site, parent, busy) = (Site::new("optimize", &rule(&server)), server.parent(), server.child("busy"));
        let mut agent = site.start();
        agent.wait_for_metric(OPTIMIZED, 2.0);
        agent.reopt.kill();
        let heir = server.child("renamed");
        assert!(parent.is_patched() && heir.is_patched());

        site.write(mode, &rule(&server));
        if is_killed {
            fs::write(site.path("disabled"), "").unwrap();
        }
        let reopt = StateFolder::Empty.start(&format!("agent --config {}", site.path("agent.toml").display()));
        let mut agent = Agent { reopt, address: String::new() };
        agent.event("all_restored");
        [parent, busy, heir].into_iter().for_each(Process::assert_text_is_original);
        agent.stop();
        server.finish();
    }
}

#[test]
fn an_agent_that_cannot_start_restores_what_the_last_one_left() {
    let mut server = Server::start();
    let (site, parent, busy) = (Site::new("optimize", &rule(&server)), server.parent(), server.child("busy"));
    let mut agent = site.start();
    agent.wait_for_metric(OPTIMIZED, 2.0);
    agent.reopt.signal(Signal::SIGKILL);
    agent.reopt.finish();
    assert!(parent.is_patched());
    site.write("optimize", "nonsense");
    site.assert_start_fails("line 7");
    [parent, busy].into_iter().for_each(Process::assert_text_is_original);
    server.finish();
}

#[test]
fn a_crash_blocks_the_build_until_its_file_is_removed() {
    let mut server = Server::start();
    let (site, parent, busy) = (Site::new("optimize", &rule(&server)), server.parent(), server.child("busy"));
    let mut agent = site.start();
    agent.wait_for_metric(OPTIMIZED, 2.0);
    let victim = server.child("crash");
    let crash = agent.event("crashed");
    assert!(crash["pid"] == victim.0 && crash["message"].as_str().unwrap().contains("SIGSEGV"), "{crash}");
    [parent, busy].into_iter().for_each(Process::wait_until_restored);
    agent.wait_for_metric("reopt_target_crashes_total", 1.0);
    wait_until("status to say so", || Reopt::run("status").success().stdout.contains(" is blocked after a crash"));
    agent.stop();

    site.write("optimize", "");
    let agent = site.start();
    wait_until("status to say so of a build that is not followed", || {
        Reopt::run("status").success().stdout.contains("A build is blocked after a crash")
    });
    agent.stop();

    site.write("optimize", &rule(&server));
    let mut agent = site.start();
    agent.wait_for_metric("reopt_processes{phase=\"blocked\"}", 2.0);
    assert_eq!(agent.metric("reopt_blocked_builds"), Some(1.0));
    parent.assert_text_is_original();
    fs::remove_file(&site.stored("blocked")[0]).unwrap();
    agent.reopt.signal(Signal::SIGHUP);
    parent.wait_until_patched();
    agent.stop();
    server.finish();
}

#[test]
fn a_service_that_restarts_has_stored_code_until_the_kill_switch() {
    let (folder, name) = (tempfile::tempdir().unwrap(), Server::unique_name());
    let program = folder.path().join(&name);
    std::os::unix::fs::symlink(Server::program(), &program).unwrap();
    let start = || Server { target: Target::start_command(Command::new(&program).arg(&name)), name: name.clone() };
    let mut server = start();
    let site = Site::new("optimize", &rule(&server));
    let mut agent = site.start();
    server.child("busy");
    agent.wait_for_metric(OPTIMIZED, 2.0);
    server.finish();
    assert_eq!(site.stored("code").len(), 1);
    let mut server = start();
    server.parent().wait_until_patched();
    let child = server.child("busy");
    child.assert_runs_from_cache();
    fs::write(site.path("disabled"), "").unwrap();
    agent.reopt.progress("started with ");
    agent.event("all_restored");
    [server.parent(), child].into_iter().for_each(Process::assert_text_is_original);
    agent.stop();
    server.finish();
}

#[test]
fn a_service_gets_stored_code_though_the_agent_has_taken_up_its_start_script() {
    let (folders, name) = ([(); 2].map(|()| tempfile::tempdir().unwrap()), Server::unique_name());
    let [program, shell] = folders.each_ref().map(|folder| folder.path().join(&name));
    std::os::unix::fs::symlink(Server::program(), &program).unwrap();
    std::os::unix::fs::symlink("/bin/sh", &shell).unwrap();
    let start =
        |command: &mut Command| Server { target: Target::start_command(command.arg(&name)), name: name.clone() };
    let mut server = start(&mut Command::new(&program));
    let site = Site::new("optimize", &rule(&server));
    let mut agent = site.start();
    server.child("busy");
    agent.wait_for_metric(OPTIMIZED, 2.0);
    server.finish();
    agent.wait_for_metric(OPTIMIZED, 0.0);
    let script = r#"echo ready; until [ -e "$0" ]; do :; done; exec "$@""#;
    let mut server = start(Command::new(&shell).args(["-c", script]).arg(site.path("go")).arg(&program));
    agent.wait_for_metric(OPTIMIZED, 1.0);
    fs::write(site.path("go"), "").unwrap();
    server.target.stdout_line("ready");
    server.parent().wait_until_patched();
    fs::write(site.path("disabled"), "").unwrap();
    agent.reopt.progress("started with ");
    agent.stop();
    server.finish();
}

#[test]
fn it_learns_a_containers_short_lived_program_whose_code_it_loads_with_no_rights() {
    let (root, name) = (tempfile::tempdir().unwrap(), Server::unique_name());
    let intruder = Build::new("launches/intruder.c").object();
    let program = Build::new("launches/tool.cpp").flags(intruder.to_str().unwrap()).program();
    let script = r#"mkdir usr out; ln -s usr/lib usr/lib64 .; cp "$0" "$1"; chmod 755 . "$1"; chmod 777 out
        mount --bind /usr usr
        while read -r _; do chroot --userspec 1:1 . "/$1" "$2" 2>&1 > /dev/null; done"#;
    let site = Site::new("optimize", &format!("limits.max_overhead = '100%'\n[[match]]\nname = '{name}'\n"));
    let agent = site.start();
    let mut command = Command::new("unshare");
    let mut launcher = Child::spawn(
        command.args(["-m", "sh", "-ec", script]).arg(&program).args([&name, long_launch()]).current_dir(&root),
    );
    let list = || Reopt::run(&format!("store --json --store {}", site.path("store").display())).success().json();
    let mut launch = || {
        launcher.send("");
        launcher.stdout_line("from ");
        wait_until("the builder to end", || list()[0]["state"] != "building");
        assert!(!root.path().join("out/loaded").exists(), "its loader has been able to write");
        list()[0].clone()
    };
    let learned =
        std::iter::repeat_with(&mut launch).take(200).find(|it| !it["reason"].is_null() || it["state"] == "optimized");
    assert!(learned.as_ref().is_some_and(|it| it["state"] == "optimized"), "{learned:?} {}", list());
    assert!((0..32).any(|_| {
        launcher.send("");
        launcher.stdout_line("from ") == "from a copy"
    }));
    let log = agent.stop();
    assert!(!log.contains("already traced"), "{log}");

    // It runs for a fixed time and so gains nothing. Its timings could have every further launch left untouched.
    site.stored("dossier").into_iter().for_each(|timings| fs::remove_file(timings).unwrap());
    let agent = site.start();
    let (other, mut command) = (tempfile::tempdir().unwrap(), Command::new("unshare"));
    let mut neighbour = Child::spawn(
        command.args(["-m", "sh", "-ec", script]).arg(program).args([&name, long_launch()]).current_dir(&other),
    );
    for _ in 0..12 {
        neighbour.send("");
        neighbour.stdout_line("from ");
    }
    let log = agent.stop();
    assert!(log.contains("it was made in another container") && !log.contains("already traced"), "{log}");
}

/// The agent looks at a young process in every scan, and at an older one only with cause or in its turn.
#[test]
fn an_old_process_comes_and_goes_with_its_name_its_group_and_its_program() {
    const WAITING: &str = "reopt_processes{phase=\"waiting\"}";
    let name = Server::unique_name();
    let group = Cgroup::new(&name);
    let site = Site::new("profile", &format!("[[match]]\nname = '{name}'\n[[match]]\ncgroup = '/{name}'\n"));
    let agent = site.start();
    let mut shells = [(); 2].map(|()| Command::new("sh").stdin(Stdio::piped()).spawn().unwrap());
    wait_until("them to grow old", || Facts::of(shells[1].id() as i32).unwrap().age().as_secs() >= 3);
    assert_eq!(agent.metric(WAITING), Some(0.0));
    group.add(Process(shells[1].id() as i32));
    agent.wait_for_metric(WAITING, 1.0);
    writeln!(shells[0].stdin.as_mut().unwrap(), "printf {name} >/proc/self/comm").unwrap();
    agent.wait_for_metric(WAITING, 2.0);
    writeln!(shells[0].stdin.as_mut().unwrap(), "exec cat").unwrap();
    agent.wait_for_metric(WAITING, 1.0);
    shells.iter_mut().for_each(|shell| assert!(shell.wait().unwrap().success()));
    agent.wait_for_metric(WAITING, 0.0);
    agent.stop();
}
