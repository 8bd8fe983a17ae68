//! The perf map, as perf reads it and as others may have left it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use super::{nested, run};
use crate::support::{Process, Reopt, Target, Tuning, wait_until};

/// `nested` as process 1 of a container that has a `/tmp` of its own, in which `prepare` has run.
struct Container {
    unshare: Target,
    pid: i32,
}

impl Container {
    fn start(prepare: &str) -> Self {
        // The program may lie under /tmp, so it is opened first.
        let script = format!("exec 3<\"$0\" && mount -t tmpfs none /tmp && cd /tmp && {prepare} && exec /dev/fd/3");
        let mut command = Command::new("unshare");
        command.args(["--pid", "--mount-proc", "--kill-child", "sh", "-c", &script]).arg(nested());
        let unshare = Target::start_command(&mut command);
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", unshare.pid())).unwrap();
        Self { pid: children.trim().parse().unwrap(), unshare }
    }

    fn file(&self, name: &str) -> PathBuf {
        format!("/proc/{}/root/tmp/{name}", self.pid).into()
    }

    fn map(&self) -> String {
        fs::read_to_string(self.file("perf-1.map")).unwrap()
    }

    /// Returns what `reopt` said.
    fn optimize(&self) -> String {
        Reopt::attach(self.pid, "--keep").finish().success().stderr
    }
}

fn assert_perf_names_the_cache(pid: i32) {
    let folder = tempfile::tempdir().unwrap();
    let perf = |arguments: &str| {
        let mut command = Command::new("perf");
        run(command.args(arguments.split(' ')).current_dir(&folder).env("HOME", folder.path())).stdout
    };
    wait_until("perf to find most samples in the copy of inner", || {
        perf(&format!("record -e cpu-clock:u --no-buildid --no-bpf-event -o data -p {pid} -- sleep 0.3"));
        let report = perf("report -i data --stdio --sort symbol");
        report.lines().find(|line| line.contains("[.]")).is_some_and(|line| line.contains("[.] inner [reopt]"))
    });
}

#[test]
fn perf_report_names_copies_after_their_functions() {
    let target = Target::start(nested());
    let (pid, path) = (target.pid(), format!("/tmp/perf-{}.map", target.pid()));
    Reopt::run(&format!("perf-map -p {pid}")).failure("has no code cache");
    Reopt::attach(pid, "--keep").finish().success();
    assert_perf_names_the_cache(pid);
    let written = fs::read_to_string(&path).unwrap();
    fs::remove_file(&path).unwrap();
    assert_eq!(Reopt::run(&format!("perf-map -p {pid}")).success().stdout.trim(), path);
    assert_eq!(fs::read_to_string(&path).unwrap(), written);
    fs::remove_file(&path).unwrap();
}

#[test]
fn only_its_owner_may_read_the_map_and_it_goes_when_the_code_does() {
    let path = |pid: i32| PathBuf::from(format!("/tmp/perf-{pid}.map"));
    let wait_for_map = |pid: i32| {
        wait_until("the map", || fs::metadata(path(pid)).is_ok_and(|file| file.len() > 0));
        assert_eq!(fs::metadata(path(pid)).unwrap().mode() & 0o777, 0o600);
    };
    let mut target = Target::start(nested());
    let pid = target.pid();
    let reopt = Reopt::optimize(pid, "");
    wait_for_map(pid);
    reopt.interrupt();
    assert!(!path(pid).exists(), "after Ctrl-C");

    Reopt::keep(pid, "");
    wait_for_map(pid);
    Reopt::detach(pid).success();
    assert!(!path(pid).exists(), "after detach");

    let mut reopt = Reopt::optimize(pid, "");
    wait_for_map(pid);
    target.finish().success();
    reopt.finish().success();
    assert!(!path(pid).exists(), "after the process's end");

    let mut run = Reopt::spawn(Tuning::Short.reopt("run -v --").arg(nested()));
    run.wait_until_optimized();
    let pid = Process(run.pid()).children().into_iter().find(|child| child.status("Name") == "nested").unwrap().0;
    wait_for_map(pid);
    run.finish().success();
    assert!(!path(pid).exists(), "after run");
}

#[test]
fn a_container_gets_the_map_and_its_jit_loses_no_line() {
    let mut container = Container::start("umask 077");
    container.unshare.ask("map a");
    container.optimize();
    container.unshare.ask("map a");
    let map = container.map();
    assert!(map.starts_with("1000 10 generated\n") && map.ends_with("[reopt]\n1000 10 generated\n"), "{map}");
    assert_perf_names_the_cache(container.pid);
    Reopt::run(&format!("perf-map -p {}", container.pid)).success();
    assert_eq!(container.map(), map);
}

#[test]
fn a_map_that_is_not_safe_to_add_to_is_left_alone() {
    let mut container = Container::start("echo precious > victim && ln -s victim perf-1.map");
    let (map, victim) = (container.file("perf-1.map"), container.file("victim"));
    assert!(container.optimize().contains("perf will not name the optimized code"));
    let again = format!("perf-map -p {}", container.pid);
    let refused = |why: &str| {
        Reopt::run(&again).failure(why);
        assert_eq!(fs::read_to_string(&victim).unwrap(), "precious\n");
        fs::remove_file(&map).unwrap();
    };
    refused("a link or a special file");
    fs::hard_link(&victim, &map).unwrap();
    refused("a link or a special file");
    run(Command::new("mkfifo").arg(&map));
    refused("a link or a special file");
    fs::write(&map, "").unwrap();
    std::os::unix::fs::chown(&map, Some(65534), None).unwrap();
    refused("belongs to another user");
    fs::write(&map, "1000 10 generated\n").unwrap();
    run(Command::new("chmod").arg("644").arg(&map));
    refused("lets other users read it");

    container.unshare.ask("map w");
    Reopt::run(&again).failure("writes this map itself");
    assert_eq!(container.map(), "1000 10 generated\n");
}

#[test]
fn the_map_is_made_with_the_rights_of_its_process() {
    let as_nobody = "exec setpriv --reuid 65534 --regid 65534 --clear-groups --pdeathsig keep /dev/fd/3";
    let container = Container::start(&format!("chmod 775 . && {as_nobody}"));
    let (map, again) = (container.file("perf-1.map"), format!("perf-map -p {}", container.pid));
    assert!(container.optimize().contains("Permission denied") && !map.exists());
    run(Command::new("chmod").arg("1777").arg(container.file("")));
    Reopt::run(&again).success();
    assert_eq!(fs::metadata(&map).unwrap().uid(), 65534);
    std::os::unix::fs::chown(&map, Some(0), None).unwrap();
    Reopt::run(&again).failure("belongs to another user");
}
