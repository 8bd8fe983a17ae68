//! Runs the integration tests in QEMU, on Debian's kernels.
//!
//! The guest has no disk and no network. Its root is the host's, mounted read-only through virtiofs under an overlay
//! in memory. So it has the test binary, the programs that the tests built on the host, and every tool that they run.

mod guest;
mod qemu;
mod verdict;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::host;
use guest::Kernel;
use qemu::Qemu;

/// Debian 12's packages for Linux 6.1 and 6.12.
const KERNELS: [&str; 2] = ["linux-image-cloud-amd64", "linux-image-6.12-cloud-amd64"];
/// Tests for which emulation takes minutes: those that mostly run compilers or other tools, or that attach hundreds of times.
const HOST_ONLY: &[&str] =
    &["families::a_container", "cc::", "death::killed_at_each", "fleet::", "runtimes::", "watching::"];

/// Runs the tests whose names contain one of `filters`, or all of them if there is none.
pub fn run(sh: &Shell, filters: &[String]) -> Result<()> {
    let binary = build_test_binary(sh)?;
    let listing = cmd!(sh, "{binary} --list --format terse {filters...}").read()?;
    let tests = listing.lines().filter_map(|line| line.strip_suffix(": test"));
    let tests: Vec<&str> = tests.filter(|test| !HOST_ONLY.iter().any(|module| test.starts_with(module))).collect();
    ensure!(!tests.is_empty(), "no integration test for the VM matches {filters:?}");

    let kernels = KERNELS.iter().map(|package| Kernel::fetch(sh, package)).collect::<Result<Vec<_>>>()?;
    let qemu = Qemu::install(sh, &kernels[0])?;
    for kernel in &kernels {
        let (release, start) = (&kernel.release, Instant::now());
        let dir = host::target_dir().join("vm").join(release);
        sh.remove_path(&dir)?;
        sh.create_dir(&dir)?;
        eprintln!("Running {} tests on Linux {release} with {}", tests.len(), qemu.accelerator());
        let initramfs = guest::build_initramfs(sh, kernel, &dir, &binary, &tests)?;
        let logs = qemu.boot(sh, kernel, &initramfs, &dir, tests.len());
        logs.and_then(|logs| verdict::judge(&logs, tests.len()))
            .with_context(|| format!("on Linux {release} (logs are in {})", dir.display()))?;
        eprintln!("Linux {release}: {} tests passed in {} s", tests.len(), start.elapsed().as_secs());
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
