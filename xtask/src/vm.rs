//! Runs the integration tests, or the check of the packages, in QEMU, on Debian's kernels.
//!
//! The guest has no disk and no network. Its root is the host's, mounted read-only through virtiofs under an overlay
//! in memory. So it has the test binary, the programs that the tests built on the host, and every tool that they run.

mod guest;
mod qemu;
mod verdict;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::host;
use guest::{Kernel, Plan};
use qemu::Qemu;

/// A first process that only runs the script.
const NO_INIT: &str = "exec /.vm/busybox sh /.vm/init tests\n";
/// The guest's deadline, in seconds: for starting, for each test, and for each that is in `HOST_ONLY`.
const TIME_TO_START: usize = 300;
const TIME_PER_TEST: usize = 45;
const TIME_PER_SLOW_TEST: usize = 1500;
/// Tests for which emulation takes minutes: those that mostly run compilers or other tools, or that install hundreds of times.
const HOST_ONLY: &[&str] = &[
    "adapting::a_small_cache",
    "families::a_container",
    "cc::",
    "death::killed_at_each",
    "fleet::",
    "runtimes::",
    "watching::",
];

/// The kernels of Debian 12.
#[derive(Clone, Copy, ValueEnum)]
pub enum Series {
    #[value(name = "6.1")]
    Usual,
    #[value(name = "6.12")]
    Newer,
}

impl Series {
    fn package(self) -> &'static str {
        match self {
            Self::Usual => "linux-image-cloud-amd64",
            Self::Newer => "linux-image-6.12-cloud-amd64",
        }
    }
}

/// Runs the tests whose names contain one of `filters`, or all but `HOST_ONLY` if there is none. `reopt` takes the
/// place of the debug build.
pub fn run(sh: &Shell, kernels: &[Series], reopt: Option<&Path>, filters: &[String]) -> Result<()> {
    let binary = build_test_binary(sh)?;
    let listing = cmd!(sh, "{binary} --list --format terse {filters...}").read()?;
    let tests = listing.lines().filter_map(|line| line.strip_suffix(": test"));
    let is_slow = |test: &str| HOST_ONLY.iter().any(|module| test.starts_with(module));
    let tests: Vec<&str> = tests.filter(|test| !filters.is_empty() || !is_slow(test)).collect();
    ensure!(!tests.is_empty(), "no integration test for the VM matches {filters:?}");

    let times = tests.iter().map(|test| if is_slow(test) { TIME_PER_SLOW_TEST } else { TIME_PER_TEST });
    let (mut script, seconds) = (guest::test_script(&binary, &tests)?, TIME_TO_START + times.sum::<usize>());
    if let Some(reopt) = reopt {
        let other = reopt.canonicalize().with_context(|| format!("cannot find {}", reopt.display()))?;
        script =
            format!("{} && {script}", line_for(&[Path::new("cp"), &other, &host::target_dir().join("debug/reopt")])?);
    }
    let plan = Plan { kernel_args: "", first_process: NO_INIT, script, tests: tests.len(), seconds };
    carry_out(sh, &plan, kernels, "vm")
}

/// Runs a command as a service, on Debian's usual kernel. It must report as one test would.
pub fn run_under_systemd(sh: &Shell, command: &[&Path], seconds: usize) -> Result<()> {
    let (first_process, script) = (include_str!("vm/systemd.sh"), line_for(command)?);
    carry_out(sh, &Plan { kernel_args: "", first_process, script, tests: 1, seconds }, &[Series::Usual], "dist-vm")
}

/// The same with no systemd, and with SELinux in place of AppArmor. It has no policy yet.
pub fn run_with_selinux(sh: &Shell, command: &[&Path]) -> Result<()> {
    let (script, seconds) = (line_for(command)?, TIME_TO_START);
    let plan = Plan { kernel_args: "security=selinux", first_process: NO_INIT, script, tests: 1, seconds };
    carry_out(sh, &plan, &[Series::Usual], "dist-vm/selinux")
}

fn line_for(command: &[&Path]) -> Result<String> {
    let words = command.iter().map(|word| word.to_str().context("the checkout's path is not UTF-8"));
    Ok(shlex::try_join(words.collect::<Result<Vec<_>>>()?)?)
}

pub fn install(sh: &Shell) -> Result<()> {
    fetch(sh, Series::value_variants()).map(drop)
}

fn fetch(sh: &Shell, kernels: &[Series]) -> Result<(Vec<Kernel>, Qemu)> {
    let kernels = kernels.iter().map(|series| Kernel::fetch(sh, series.package())).collect::<Result<Vec<_>>>()?;
    let qemu = Qemu::install(sh, &kernels[0])?;
    Ok((kernels, qemu))
}

/// `folder` is the one in Cargo's for the logs.
fn carry_out(sh: &Shell, plan: &Plan, kernels: &[Series], folder: &str) -> Result<()> {
    let (kernels, qemu) = fetch(sh, kernels)?;
    for kernel in &kernels {
        let (release, start) = (&kernel.release, Instant::now());
        let dir = host::target_dir().join(folder).join(release);
        sh.remove_path(&dir)?;
        sh.create_dir(&dir)?;
        eprintln!("Running {} tests on Linux {release} with {}", plan.tests, qemu.accelerator());
        let initramfs = guest::build_initramfs(sh, kernel, &dir, plan)?;
        let logs = qemu.boot(sh, kernel, &initramfs, &dir, plan);
        logs.and_then(|logs| verdict::judge(&logs, plan.tests))
            .with_context(|| format!("on Linux {release} (logs are in {})", dir.display()))?;
        eprintln!("Linux {release}: {} tests passed in {} s", plan.tests, start.elapsed().as_secs());
    }
    Ok(())
}

fn build_test_binary(sh: &Shell) -> Result<PathBuf> {
    let format = "--message-format=json-render-diagnostics";
    let messages = cmd!(sh, "cargo test --workspace --test integration --no-run {format}").read()?;
    let mut artifacts = messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let binary = artifacts.find(|artifact| artifact["target"]["name"] == "integration");
    Ok(binary.as_ref().and_then(|binary| binary["executable"].as_str()).context("Cargo built no test binary")?.into())
}
