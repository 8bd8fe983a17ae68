//! A control machine and hosts, each in a network namespace of its own. Hosts have their own files and processes too.

pub use crate::support::unpacked;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Child, Outcome, Target, Tuning};

pub fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize().unwrap()
}

#[track_caller]
pub fn run(command: &mut Command) -> String {
    Child::spawn(command).finish().success().stdout
}

/// A command in the network namespace of process `pid`.
pub fn beside(pid: i32) -> Command {
    let mut command = Command::new("nsenter");
    command.args(["--net", "--target", &pid.to_string()]);
    command
}

pub struct Network {
    pub folder: tempfile::TempDir,
    control: Target,
    inventory: Vec<String>,
}

impl Network {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        run(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", "key"]).current_dir(&folder));
        let key = fs::read_to_string(folder.path().join("key.pub")).unwrap();
        fs::write(folder.path().join("known_hosts"), format!("* {key}")).unwrap();
        let control = Target::start_command(Command::new("unshare").args(["--net", "sh", "-c", "echo ready; cat"]));
        Self { folder, control, inventory: Vec::new() }
    }

    /// A host with a link to the control machine and a copy of each file. Its `ask` runs a shell command.
    pub fn add_host(&mut self, name: &str, variables: &str, files: &[&Path]) -> Target {
        let mut command = Command::new("unshare");
        command.arg("--net").arg(checkout().join("packaging/sandbox.sh")).current_dir(&self.folder);
        command.args(["key", "key.pub"]).arg(unpacked("openssh-server")).args(Tuning::Short.file()).args(files);
        command.arg(checkout().join("tests/programs/fleet/host.sh")).args(["--", "./host.sh"]);
        let (mut host, subnet) = (Target::start_command(&mut command), format!("10.0.{}", self.inventory.len()));
        let up = |device: &str, number| {
            format!("ip address add {subnet}.{number}/24 dev {device} && ip link set dev {device} up")
        };
        let link = format!("ip link add name {name} type veth peer name eth0 netns {}", host.pid());
        run(beside(self.control.pid()).args(["sh", "-c", &format!("{link} && {}", up(name, 1))]));
        assert_eq!(host.ask(&up("eth0", 2)), "");
        self.inventory.push(format!("{name} ansible_host={subnet}.2 ansible_user=root {variables}\n"));
        host
    }

    pub fn play(&self, playbook: &str, variables: serde_json::Value) -> Outcome {
        let (folder, fleet) = (self.folder.path(), checkout().join("scripts/fleet"));
        fs::write(folder.join("inventory"), self.inventory.concat()).unwrap();
        let ssh = format!(
            "-F none -i {0}/key -o UserKnownHostsFile={0}/known_hosts -o KexAlgorithms=curve25519-sha256 \
             -o ControlMaster=auto -o ControlPersist=60",
            folder.display()
        );
        // In a PID namespace, so that no connection outlives the playbook.
        let mut command = beside(self.control.pid());
        command.args(["unshare", "--pid", "--mount-proc", "--kill-child", "ansible-playbook", "-i", "inventory"]);
        command.arg(fleet.join(playbook)).args(["-e", &variables.to_string()]).current_dir(folder).env_clear();
        command.envs([("HOME", folder), ("PWD", folder), ("ANSIBLE_CONFIG", &fleet.join("ansible.cfg"))]);
        command.envs([("PATH", "/usr/bin:/bin"), ("LC_ALL", "C.UTF-8"), ("ANSIBLE_SSH_ARGS", &ssh)]);
        // A loaded machine can be slow to log in.
        command.env("ANSIBLE_TIMEOUT", "120");
        let began = std::time::Instant::now();
        let outcome = Child::spawn(&mut command).finish();
        println!("{playbook} took {:.1?}\n{}{}", began.elapsed(), outcome.stdout, outcome.stderr);
        outcome
    }
}
