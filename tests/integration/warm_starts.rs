//! `attach --profile` and `reopt run`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use reopt_profile::{Branch, Kind, Profile, Site, SiteKind};

use crate::support::{Build, Child, Process, REOPT, Reopt, Server, Signal, Target, Tuning, wait_for};

/// The profile of a busy child of the server, taken once.
fn profile() -> &'static Path {
    static SAVED: OnceLock<PathBuf> = OnceLock::new();
    SAVED.get_or_init(|| {
        let (mut server, path) = (Server::start(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("server.profile"));
        Reopt::attach(server.child("busy").0, &format!("--keep --save {}", path.display())).finish().success();
        server.finish();
        path
    })
}

fn run(flags: &str, command: &[&str]) -> Command {
    let mut reopt = Tuning::Short.command(REOPT);
    reopt.arg("run").args(flags.split_whitespace()).arg("--").args(command);
    reopt
}

#[test]
fn an_idle_process_is_optimized_from_a_profile_with_no_counting() {
    let mut server = Server::start();
    let reopt = Reopt::optimize(server.parent().0, &format!("--profile {}", profile().display()));
    let child = server.child("busy");
    child.assert_runs_from_cache();
    assert!(!reopt.interrupt().stderr.contains("count"));
    server.parent().assert_text_is_original();
    server.finish();
}

#[test]
fn every_command_reads_a_profile_as_an_editor_saves_it() {
    let text = format!("\u{feff}{}", fs::read_to_string(profile()).unwrap().replace('\n', "\r\n"));
    let wide = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let (server, saved) = (Server::start(), tempfile::NamedTempFile::new().unwrap());
    for bytes in [text.into_bytes(), wide] {
        fs::write(&saved, bytes).unwrap();
        assert_eq!(Profile::load(saved.path()).unwrap(), Profile::load(profile()).unwrap());
        Reopt::run(&format!("report {}", saved.path().display())).success();
        Reopt::optimize(server.parent().0, &format!("--profile {}", saved.path().display())).interrupt();
    }
    server.finish();
}

#[test]
fn a_profile_of_another_build_or_without_counts_is_refused_before_anything_happens() {
    let other = Build::new("families/server.c").flags("-O1").program();
    let (server, flag) = (Server::start_with(&mut Command::new(&other)), format!("--profile {}", profile().display()));
    for selectors in [format!("-p {}", server.parent().0), format!("--name {}", server.name)] {
        Reopt::run(&format!("attach {selectors} {flag}")).failure("the process runs build ID");
    }
    let refused = Child::spawn(&mut run(&flag, &[other.to_str().unwrap(), "x"])).finish().failure("build ID");
    assert_eq!(refused.stdout, "", "the command must not begin");

    let empty = tempfile::NamedTempFile::new().unwrap();
    let attach = || Reopt::attach(server.parent().0, &format!("--profile {}", empty.path().display())).finish();
    attach().failure(empty.path().to_str().unwrap());
    Profile::new(Kind::Sampled).save(empty.path()).unwrap();
    attach().failure("no counts");
    server.parent().assert_untouched();
    server.finish();
}

/// Claims that every byte of the executable's code starts a block, a branch, a loop and an indirect transfer.
fn forged(process: Process, path: &Path) {
    let saved = tempfile::NamedTempFile::new().unwrap();
    Reopt::run(&format!("record -p {} --samples-only -d 10ms -o {}", process.0, saved.path().display())).success();
    let sampled = Profile::load(saved.path()).unwrap();
    let (_, main) = sampled.modules().find(|(_, module)| module.is_main()).unwrap();
    let mut profile = Profile::new(Kind::Instrumented);
    let id = profile.add_module(main.build_id(), main.path());
    for at in (0..fs::metadata(main.path()).unwrap().len()).chain([u64::MAX - 1]) {
        let count = u64::MAX >> (at % 5);
        profile[id].add_function(at, reopt_profile::Function::counted(at + 1));
        profile[id].add_block(at..at + 1, count);
        profile[id].add_branch(at, Branch::new(at / 2, at + 1, count >> (at % 3), u64::MAX));
        let mut site = Site::new([SiteKind::IndirectCall, SiteKind::IndirectJump][at as usize % 2], at + 1);
        [at ^ 7, at.wrapping_add(3), u64::MAX].into_iter().for_each(|to| site.add_target(id.at(to), count));
        profile[id].add_site(at, site);
        let mut paths = reopt_profile::Loop::new(u64::MAX, 0);
        paths.add_path((0..8).map(|step| at.wrapping_add(step * (at % 11))).collect(), 1, u64::MAX);
        profile[id].add_loop(at, paths);
    }
    profile.save(path).unwrap();
}

#[test]
fn a_forged_profile_cannot_make_a_program_wrong() {
    for source in [
        "hazards/data_in_text",
        "hazards/branch_into_patch",
        "hazards/hidden_edges",
        "families/lent_table",
        "families/unmarked_tables",
    ] {
        let (mut target, file) =
            (Target::start(Build::new(&format!("{source}.c")).program()), tempfile::NamedTempFile::new().unwrap());
        forged(target.process(), file.path());
        let reopt = Reopt::optimize(target.pid(), &format!("--profile {}", file.path().display()));
        target.process().wait_until_patched();
        let goal = target.ask_numbers("rounds")[0] + 32;
        crate::support::wait_until("more rounds", || target.ask_numbers("rounds")[0] > goal);
        let outcome = target.finish_unharmed(reopt);
        assert!(!outcome.stderr.contains("bug in reopt"), "{}", outcome.stderr);
        assert!(
            !source.ends_with("table") && !source.ends_with("text") || outcome.stdout.contains("may hold data"),
            "{}",
            outcome.stdout
        );
    }
}

#[test]
fn run_optimizes_its_command_from_a_profile_and_says_nothing() {
    let flags = format!("--profile {}", profile().display());
    let mut server = Server::start_with(&mut run(&flags, &[Server::program().to_str().unwrap()]));
    // A child that is forked any sooner, with only some of the patches, is never optimized.
    let status = format!("status --json -p {}", server.parent().children()[0].0);
    crate::support::wait_until("all its patches", || Reopt::run(&status).stdout.contains(r#""phase": "optimized""#));
    server.child("busy").assert_runs_from_cache();
    server.finish();
}

#[test]
fn run_with_children_finds_the_profiled_program_behind_a_shell() {
    let (flags, program) = (format!("--children --profile {}", profile().display()), Server::program());
    let mut server =
        Server::start_with(&mut run(&flags, &["sh", "-c", r#""$0" "$1"; exit"#, program.to_str().unwrap()]));
    server.child("exec").assert_runs_from_cache();
    server.parent().children()[0].assert_text_is_original();
    server.finish();
}

#[test]
fn run_without_a_profile_makes_one_even_across_an_exec() {
    let (program, saved) = (Build::new("attach/words.c").program(), tempfile::NamedTempFile::new().unwrap());
    let flags = format!("-v --save {}", saved.path().display());
    let mut reopt = Child::spawn(&mut run(&flags, &["sh", "-c", r#"read line; exec "$0""#, program.to_str().unwrap()]));
    reopt.stderr_line("watching sh");
    reopt.send("");
    reopt.stderr_line("reopt: optimized ");
    reopt.finish().success();
    let saved = Profile::load(saved.path()).unwrap();
    assert!(saved.modules().any(|(_, module)| module.path().ends_with("words") && !module.blocks().is_empty()));
}

#[test]
fn run_leaves_a_command_that_gains_rights_untouched() {
    let folder = tempfile::tempdir().unwrap();
    let shell = |script: &str| {
        let mut command = Command::new("sh");
        Child::spawn(command.args(["-ec", script, REOPT]).current_dir(&folder)).finish().success()
    };
    shell(r#"chmod 755 .; cp "$0" reopt"#);
    let kinds = [
        ("chown 1 show; chmod u+s show", "is set-user-ID", "Uid:\t65534\t1\t"),
        ("chgrp 1 show; chmod g+s show", "is set-group-ID", "Gid:\t65534\t1\t"),
        ("setcap cap_net_bind_service=ep show", "has file capabilities", "CapEff:\t0000000000000400"),
    ];
    for (grant, sign, right) in kinds {
        let as_nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups";
        let prepare = format!("rm -f show; cp /bin/cat show; {grant}");
        let shown = shell(&format!("{prepare}; {as_nobody} ./reopt run -- ./show /proc/self/status"));
        assert!(shown.stdout.contains(right), "{shown:?}");
        // Root could trace it with no loss, and leaves it alone too.
        assert!(shell("./reopt run -- ./show /dev/null").stderr.contains(sign));
    }
}

#[test]
fn run_passes_on_streams_signals_and_the_exit_status() {
    let script =
        r#"trap 'echo got; exit 7' USR1; read line; echo "$line"; echo said >&2; while :; do sleep 0.05; done"#;
    let mut reopt = Child::spawn(&mut run("", &["sh", "-c", script]));
    reopt.send("heard");
    reopt.stderr_line("said");
    reopt.signal(Signal::SIGUSR1);
    let outcome = reopt.finish();
    assert_eq!((outcome.status.code(), &outcome.stdout[..], &outcome.stderr[..]), (Some(7), "heard\ngot\n", "said\n"));

    let mut reopt = Child::spawn(&mut run("", &["sh", "-c", "echo ready; exec sleep 1000"]));
    reopt.stdout_line("ready");
    let both = [Process(reopt.pid()), Process(reopt.pid()).children()[0]];
    // The kernel drops this signal where no shell could continue the group, but reopt stops itself by another.
    reopt.signal(Signal::SIGTSTP);
    wait_for("reopt to stop", || both[0].status("State").starts_with('T').then_some(()));
    reopt.signal(Signal::SIGCONT);
    reopt.signal(Signal::SIGTERM);
    assert_eq!(reopt.finish().status.code(), Some(128 + Signal::SIGTERM as i32));
    assert!(!Path::new(&format!("/proc/{}", both[1].0)).exists());

    for (program, code) in [("/no/such/program", 127), ("/etc/passwd", 126)] {
        let outcome = Child::spawn(&mut run("", &[program])).finish();
        assert!(outcome.status.code() == Some(code) && outcome.stderr.contains(program), "{outcome:?}");
    }
}

#[test]
fn a_command_that_cannot_be_traced_runs_all_the_same() {
    let mut gdb = Command::new("gdb");
    gdb.args(["-nx", "-batch", "-ex", "set follow-fork-mode child", "-ex", "set detach-on-fork on", "-ex", "run"]);
    gdb.args(["--args", REOPT, "run", "--", "echo", "it", "ran"]);
    let mut gdb = Child::spawn(&mut gdb);
    gdb.stderr_line("not optimizing the command");
    gdb.stdout_line("it ran");
}

#[test]
fn a_large_profile_is_read_while_the_command_runs() {
    let (file, text) = (tempfile::NamedTempFile::new().unwrap(), fs::read_to_string(profile()).unwrap());
    fs::write(&file, text + &"\n".repeat(5 << 20) + "junk\n").unwrap();
    let flags = format!("--profile {}", file.path().display());
    let mut reopt = Child::spawn(&mut run(&flags, &[Server::program().to_str().unwrap(), "x"]));
    reopt.stdout_line("ready");
    assert!(reopt.stderr_line("not optimizing the command").contains("data follows the end record"));
}

#[test]
fn an_attach_that_has_counted_nothing_leaves_the_saved_profile_alone() {
    let (server, file) = (Server::start(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, "precious").unwrap();
    let flags = format!("-d 100ms --save {}", file.path().display());
    assert!(Reopt::attach(server.parent().0, &flags).finish().success().stderr.contains("not writing"));
    assert_eq!(fs::read_to_string(&file).unwrap(), "precious");
    server.finish();
}
