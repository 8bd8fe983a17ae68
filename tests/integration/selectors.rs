//! Which processes `--unit` and `--cgroup` mean, and the commands that take them.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::attach::words;
use crate::support::{Cgroup, Child, Outcome, Process, REOPT, Reopt, Server};

fn idle_in(group: &Cgroup) -> Child {
    let child = Child::spawn(&mut Command::new("cat"));
    group.add(Process(child.pid()));
    child
}

/// The processes that `agent --check` lists for one condition. The shell runs `before`, and then the rest of its words.
fn matches(condition: &str, before: &str) -> Vec<i32> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("version = 1\n[[match]]\n{condition}\n")).unwrap();
    let script = format!("{before} {REOPT} agent --check --config {}", file.path().display());
    let Outcome { stdout, .. } =
        Child::spawn(Command::new("unshare").args(["-m", "sh", "-ec", &script])).finish().success();
    assert!(stdout.starts_with("rule 1 ("), "{stdout}");
    stdout.lines().skip(1).map(|line| line.split_whitespace().next().unwrap().parse().unwrap()).collect()
}

#[test]
fn a_unit_is_the_systems_own_under_any_of_its_names() {
    let name = Server::unique_name();
    let slice = Cgroup::new(&format!("{name}.slice"));
    let [own, user] = [&name[..], "user@1000"].map(|unit| Cgroup::new(&format!("{name}.slice/{unit}.service")));
    let namesake = Cgroup::new(&format!("{name}.slice/user@1000.service/{name}.service"));
    let processes = [&own, &namesake].map(idle_in);
    let pids = processes.each_ref().map(|it| it.pid());
    assert_eq!(matches(&format!("unit = '{name}'"), ""), [pids[0]]);
    assert_eq!(matches(&format!("unit = '{name}.slice'"), "").len(), 2);
    let mut playbook = Command::new("python3");
    playbook.args(["-B", "-c", "import record, sys; print(*record.matching('unit', sys.argv[1]))", &name]);
    playbook.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/fleet/roles/reopt/files"));
    playbook.env("PATH", format!("{}:/usr/bin", Path::new(REOPT).parent().unwrap().display()));
    assert_eq!(Child::spawn(&mut playbook).finish().success().stdout, format!("{}\n", pids[0]));

    let enable = format!(
        "mount -t tmpfs none /etc/systemd/system; mount -t tmpfs none /usr/lib/systemd/system
        printf '[Service]\\nExecStart=/bin/cat\\n[Install]\\nAlias={name}-alias.service\\n' > /usr/lib/systemd/system/{name}.service
        systemctl --quiet --root / enable {name};"
    );
    let alias = format!("unit = '{name}-alias'");
    assert_eq!((matches(&alias, ""), matches(&alias, &enable)), (vec![], vec![pids[0]]));
    for (folder, is_alias) in
        [(".", true), ("../../../lib/systemd/system", true), ("..", false), ("/opt/canary", false)]
    {
        let link = format!(
            "mount -t tmpfs none /etc/systemd/system; ln -s {folder}/{name}.service /etc/systemd/system/{name}-alias.service;"
        );
        assert_eq!(matches(&alias, &link), pids[..usize::from(is_alias)], "{folder}");
    }

    let container = Cgroup::new(&format!("{name}.slice/agent.scope"));
    // A host of its own, whose first process starts one in the unit, and then the container.
    let host = r#"sleep 60 & echo $! > "$0/cgroup.procs"; sh -c "echo \$\$ > $1/cgroup.procs; shift; exec unshare --cgroup \"\$@\"" - "$@""#;
    let within =
        format!("unshare --pid --fork --mount-proc sh -ec '{host}' {} {}", own.0.display(), container.0.display());
    for condition in [format!("unit = '{name}'"), format!("cgroup = '/{name}.slice/{name}.service'")] {
        assert_eq!(matches(&condition, &within), [2], "{condition}");
    }
    drop((processes, container, namesake, own, user, slice));
}

#[test]
fn a_group_is_known_by_its_folder_in_the_hierarchy_that_governs_memory() {
    let group = Cgroup::with_memory(&Server::unique_name(), 1 << 30);
    let process = idle_in(&group);
    assert_eq!(matches(&format!("cgroup = {:?}", group.0), ""), [process.pid()]);
}

#[test]
fn doctor_record_and_status_take_selectors() {
    let (unit, folder) = (Server::unique_name(), tempfile::tempdir().unwrap());
    let group = Cgroup::new(&format!("{unit}.service"));
    let (_idle, busy, outsider) = (idle_in(&group), words(), words());
    group.add(busy.process());
    let taken = format!("taking words ({}), the busiest of 2 processes", busy.pid());
    assert!(Reopt::run(&format!("doctor --unit {unit}")).success().stderr.contains(&taken));
    let output = folder.path().join("p");
    let said = Reopt::run(&format!("record --unit {unit} --samples-only -d 0.5s -o {}", output.display())).success();
    assert!(said.stderr.contains(&taken) && output.exists(), "{}", said.stderr);
    Reopt::run(&format!("doctor --unit {unit}-none")).failure("no process matches");

    let attached = [&busy, &outsider].map(|target| Reopt::optimize(target.pid(), ""));
    let listed = Reopt::run(&format!("status --json --unit {unit}")).success().json();
    assert_eq!(listed.as_array().unwrap().iter().map(|it| &it["pid"]).collect::<Vec<_>>(), [busy.pid()]);
    attached.into_iter().for_each(|reopt| _ = reopt.interrupt());
}
