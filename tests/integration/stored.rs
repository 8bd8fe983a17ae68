//! Stored code: `reopt run --children`, `reopt store`, and what is done with an entry that cannot be trusted.

mod damage;
mod hazards;
mod sharing;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Build, Child, Outcome, REOPT, Reopt, Tuning, long_launch, wait_until};

fn tool() -> PathBuf {
    Build::new("launches/tool.cpp").program()
}

struct Store(TempDir);

impl Store {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// With a copy of each file of another.
    fn like(other: &Path) -> Self {
        let store = Self::new();
        for entry in fs::read_dir(other).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), store.path().join(entry.file_name())).unwrap();
        }
        store
    }

    /// One that has learned `tool` from its launches.
    fn learned() -> Self {
        static LEARNED: OnceLock<PathBuf> = OnceLock::new();
        Self::like(LEARNED.get_or_init(|| {
            let store = Self::new();
            for state in ["counting", "optimized"] {
                store.launch(&tool(), 2);
                assert_eq!(store.entry("tool")["state"], state);
            }
            let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join("learned-store");
            let _ = fs::remove_dir_all(&kept);
            assert!(Command::new("cp").arg("-r").args([store.path(), &kept]).status().unwrap().success());
            kept
        }))
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    #[track_caller]
    fn file(&self, kind: &str) -> PathBuf {
        self.path().join(format!("{}.{kind}", self.entry("tool")["build_id"].as_str().unwrap()))
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = Tuning::Short.command(REOPT);
        command.args(["run", "--children"]).args(flags.split_whitespace()).arg("--store").arg(self.path()).arg("--");
        command
    }

    fn start(&self, flags: &str, program: &Path, times: usize, milliseconds: &str) -> Child {
        let script = r#"for _ in $(seq "$1"); do "$0" "$2" || exit; done"#;
        Child::spawn(
            self.command(flags).args(["sh", "-c", script]).arg(program).args([&times.to_string(), milliseconds]),
        )
    }

    /// Runs a build of `tool` so many times, requires its usual results, and waits for the builder.
    #[track_caller]
    fn launch(&self, program: &Path, times: usize) -> Outcome {
        let outcome = self.start("", program, times, long_launch()).finish().success();
        assert_eq!(outcome.stdout, expected().repeat(times));
        self.list();
        outcome
    }

    /// Until one has run from a copy. Some are left untouched, to measure by.
    #[track_caller]
    fn launch_until_optimized(&self, program: &Path) -> String {
        let mut said = String::new();
        for _ in 0..16 {
            said += &self.launch(program, 1).stderr;
            if said.contains("from a copy") {
                return said;
            }
        }
        panic!("no launch has got code: {said}\n{:#?}", self.list());
    }

    /// Once no builder is at work.
    #[track_caller]
    fn list(&self) -> Vec<Value> {
        let list = || Reopt::run(&format!("store --json --store {}", self.path().display())).success().json();
        wait_until("the builder to end", || list().as_array().unwrap().iter().all(|it| it["state"] != "building"));
        list().as_array().unwrap().clone()
    }

    #[track_caller]
    fn entry(&self, name: &str) -> Value {
        let list = self.list();
        list.iter().find(|it| it["name"] == name).unwrap_or_else(|| panic!("no {name} in {list:#?}")).clone()
    }
}

fn expected() -> &'static str {
    static RESULTS: OnceLock<String> = OnceLock::new();
    RESULTS.get_or_init(|| Child::spawn(Command::new(tool()).arg("0")).finish().success().stdout)
}

#[test]
fn launches_teach_the_store_and_later_ones_start_with_its_code_at_any_addresses() {
    let store = Store::learned();
    let profile = reopt_profile::Profile::load(store.file("profile")).unwrap();
    let counted = profile.modules().filter(|(_, module)| module.blocks().values().any(|block| block.count > 100));
    assert!(counted.count() >= 2, "its libraries are counted too");
    let outcome = store.start("-v", &tool(), 10, long_launch()).finish().success();
    assert_eq!(outcome.stdout, expected().repeat(10));
    let optimized = outcome.stderr.matches("from a copy").count();
    assert!(optimized >= 1, "{}", outcome.stderr);
    assert!(outcome.stderr.contains(&format!("tool: 10 launches, {optimized} with stored code")), "{}", outcome.stderr);
    assert!(outcome.stderr.lines().last().unwrap().contains("CPU time saved"));
}

#[test]
fn it_takes_no_root_and_no_flag() {
    let home = tempfile::tempdir().unwrap();
    let script = r#"cp "$0" reopt; cp "$1" tool; cp "$REOPT_TUNING" tuning; chown -R 65534 .; chmod 755 .
        as_nobody() { setpriv --reuid 65534 --regid 65534 --clear-groups env -i HOME="$PWD" REOPT_TUNING=tuning "$@"; }
        for _ in 1 2 3 4 5 6; do
            as_nobody ./reopt run --children -- /bin/sh -c "./tool $2; ./tool $2" > /dev/null
            while as_nobody ./reopt store | grep -q building; do sleep 0.1; done
        done
        as_nobody ./reopt store"#;
    let mut command = Tuning::Short.command("sh");
    let outcome = Child::spawn(command.args(["-ec", script, REOPT]).arg(tool()).arg(long_launch()).current_dir(&home))
        .finish()
        .success();
    assert!(outcome.stdout.contains("optimized") && outcome.stdout.contains(".cache/reopt/store"), "{outcome:?}");
    assert!(outcome.stderr.lines().rev().take(8).any(|line| line == "from a copy"), "{outcome:?}");
    assert!(!outcome.stderr.contains("reopt:"), "{outcome:?}");
}

#[test]
fn a_program_that_is_too_short_is_left_alone_with_or_without_code() {
    for store in [Store::new(), Store::learned()] {
        store.start("", &tool(), 80, "2").finish().success();
        assert!(store.entry("tool")["reason"].as_str().unwrap().contains("too short"));
        assert!(!store.start("", &tool(), 10, "20").finish().success().stderr.contains("from a copy"));
    }
}

#[test]
fn a_profile_from_another_host_is_enough() {
    let (learned, store) = (Store::learned(), Store::new());
    let profile = learned.file("profile");
    fs::copy(&profile, store.path().join(profile.file_name().unwrap())).unwrap();
    assert!(store.launch(&tool(), 1).stderr.contains("from its file"));
    assert!(store.file("code").exists());
    store.launch_until_optimized(&tool());
}

#[test]
fn two_commands_learn_into_one_store_at_once() {
    let store = Store::new();
    for _ in 0..2 {
        let both = [(); 2].map(|()| store.start("", &tool(), 2, long_launch()));
        for outcome in both.map(|mut command| command.finish().success()) {
            assert!(outcome.stdout == expected().repeat(2) && !outcome.stderr.contains("reopt:"), "{outcome:?}");
        }
        store.list();
    }
    assert_eq!(store.entry("tool")["state"], "optimized");
}

#[test]
fn the_store_is_listed_and_emptied_and_keeps_to_its_size() {
    let store = Store::learned();
    let run = |words: &str| Reopt::run(&format!("store --store {} {words}", store.path().display()));
    let (entry, foreign) = (store.entry("tool"), store.path().join("notes.txt"));
    let row = run("").success().stdout.lines().find(|line| line.starts_with("tool ")).unwrap().to_owned();
    assert!(row.contains(&entry["build_id"].as_str().unwrap()[..12]) && row.ends_with("optimized"), "{row}");

    let (profile, code) = (store.file("profile"), store.file("code"));
    let limit = entry["bytes"].as_u64().unwrap() - fs::metadata(&code).unwrap().len() / 2;
    fs::remove_file(&code).unwrap();
    store.start(&format!("--store-size {limit}"), &tool(), 1, long_launch()).finish().success();
    assert!(store.entry("tool")["bytes"].as_u64().unwrap() <= limit && profile.exists() && !code.exists());

    fs::write(&foreign, "mine").unwrap();
    run("remove tool nothing").failure("has no program `nothing`");
    assert!(profile.exists());
    run("remove tool").success();
    assert!(!profile.exists() && store.list().iter().all(|it| it["name"] != "tool"));
    run("remove --all").success();
    assert!(store.list().is_empty() && foreign.exists());
    Reopt::run("store --store /no/such/folder").failure("no such folder");
}

#[test]
fn debuggers_and_programs_that_gain_rights_work_within_the_command() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"cp "$0" reopt; cp /bin/cat show; chown 65534 .; chmod 755 .; chown 1 show; chmod u+s show
        setpriv --reuid 65534 --regid 65534 --clear-groups env -u REOPT_TUNING ./reopt run --children --store store -- \
            sh -c './show /proc/self/status; gdb -nx -batch -ex run --args /bin/echo traced'"#;
    let outcome = Child::spawn(Command::new("sh").args(["-ec", script, REOPT]).current_dir(&folder)).finish().success();
    assert!(outcome.stdout.contains("Uid:\t65534\t1\t") && outcome.stdout.contains("\ntraced\n"), "{outcome:?}");
}
