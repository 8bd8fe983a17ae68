//! The time constants with which a test runs `reopt`. Its logic is always that which users get.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::{Child, Outcome, REOPT, Reopt, STEADY_METRIC, is_emulated};

const VARIABLE: &str = "REOPT_TUNING";
/// A metric that never changes, in flags that spaces can separate.
pub const DRAW: &str = "--metric-command=nproc";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tuning {
    /// No file.
    Default,
    /// `tests/tuning/short.toml`
    Short,
    /// `tests/tuning/restless.toml`
    Restless,
    /// `tests/tuning/changing.toml`
    Changing,
    /// `Short`, and under emulation `tests/tuning/unhurried.toml` too.
    Unhurried,
}

/// `short.toml` with `unhurried.toml` over it.
static UNHURRIED: LazyLock<PathBuf> = LazyLock::new(|| {
    let read = |name| toml::from_str::<BTreeMap<String, f64>>(&fs::read_to_string(tuning_file(name)).unwrap()).unwrap();
    let mut times = read("short.toml");
    times.extend(read("unhurried.toml"));
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("unhurried.toml");
    fs::write(&path, times.iter().map(|(name, time)| format!("{name} = {time:?}\n")).collect::<String>()).unwrap();
    path
});

fn tuning_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/tuning").join(name)
}

impl Tuning {
    pub fn file(self) -> Option<PathBuf> {
        let name = match self {
            Self::Default => return None,
            Self::Unhurried if is_emulated() => return Some(UNHURRIED.clone()),
            Self::Short | Self::Unhurried => "short.toml",
            Self::Restless => "restless.toml",
            Self::Changing => "changing.toml",
        };
        Some(tuning_file(name))
    }

    /// A command for `reopt`, or for a program that starts it.
    pub fn command(self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_remove(VARIABLE).envs(self.file().map(|file| (VARIABLE, file)));
        command
    }

    /// Spaces separate the arguments.
    pub fn reopt(self, arguments: &str) -> Command {
        let mut command = self.command(REOPT);
        command.args(arguments.split_whitespace());
        command
    }

    #[track_caller]
    pub fn start(self, arguments: &str) -> Reopt {
        Reopt(Child::spawn(&mut self.reopt(arguments)))
    }

    /// In a shorter time, a loaded machine can starve a busy process until it looks idle. Hence `--wait`. It has no
    /// CPU to spare either, so at the default overhead most of the time would go to waiting. And a
    /// plain `--keep` gets [`DRAW`], since most test programs are too small to be sure to pass a trial.
    pub fn attach_arguments(self, pid: i32, flags: &str) -> String {
        let has = |flag: &str| flags.split_whitespace().any(|word| word == flag);
        let metric = if has("--keep") && !has("-d") && !has("--metric-command") { DRAW } else { "" };
        let overhead = if has("--max-overhead") { "" } else { "--max-overhead 60%" };
        match self {
            Self::Default => format!("attach -p {pid} {metric} {flags}"),
            _ => format!("attach -p {pid} --wait {overhead} {metric} {flags}"),
        }
    }

    pub fn attach_command(self, pid: i32, flags: &str) -> Command {
        self.reopt(&self.attach_arguments(pid, flags))
    }

    #[track_caller]
    pub fn attach(self, pid: i32, flags: &str) -> Reopt {
        self.start(&self.attach_arguments(pid, flags))
    }

    /// Attaches, and returns once optimized code is installed. Trials then switch it on and off, and may roll it back.
    #[track_caller]
    pub fn optimize(self, pid: i32, flags: &str) -> Reopt {
        let mut reopt = self.attach(pid, flags);
        reopt.wait_until_optimized();
        reopt
    }

    /// Installs optimized code and leaves it on, after a trial that is a draw.
    #[track_caller]
    pub fn keep(self, pid: i32, flags: &str) -> Outcome {
        self.attach(pid, &format!("--keep {flags}")).finish().success()
    }

    /// Attaches with a metric by which every trial is a draw, so that nothing is rolled back on any machine.
    #[track_caller]
    pub fn attach_steady(self, pid: i32, flags: &str) -> Reopt {
        Reopt::spawn(self.attach_command(pid, flags).args(STEADY_METRIC))
    }

    /// Returns after the first trial of [`Self::attach_steady`]. The code then stays on until the program moves on.
    #[track_caller]
    pub fn settle(self, pid: i32, flags: &str) -> Reopt {
        let mut reopt = self.attach_steady(pid, flags);
        reopt.wait_until_measured();
        reopt
    }
}
