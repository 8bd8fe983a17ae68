//! `cargo xtask test`: installs what the tests need, and runs them as root.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{host, packages, toolchains, vm};

/// The packages that tests use, besides clang and LLVM. One a line, sorted.
#[rustfmt::skip]
const PACKAGES: &[&str] = &[
    "ansible-core",
    "autoconf",
    "binutils",
    "bolt-22",
    "chromium",
    "cmake",
    "debuginfod",
    "dwz",
    "g++",
    "gcc",
    "gdb",
    "golang-github-google-pprof-dev",
    "golang-go",
    "graphviz",
    "iproute2",
    "lcov",
    "libc6-dev",
    "libcap2-bin",
    "libcapture-tiny-perl",
    "libdatetime-perl",
    "libjson-perl",
    "libtimedate-perl",
    "libunwind-14",
    "libunwind8",
    "linux-perf",
    "lua5.4",
    "make",
    "openssh-client",
    "python3",
    "sqlite3",
    "systemd",
    "tmux",
];

/// Servers that tests start for themselves. They are unpacked in the cache, since installing would start them.
const SERVERS: &[&str] = &["openssh-server", "prometheus"];

/// It checks far more than Debian 12's does.
const LCOV_2: [&str; 2] = ["lcov_2.3.1-1_all.deb", "b89bfb28e8a6dee12b25ca63d269733909eaebb6b737958d4fb8b47b23ea4926"];

/// Install what the tests need, and run them
#[derive(clap::Args)]
pub struct Args {
    /// Afterwards, run the integration tests in QEMU
    #[arg(long)]
    vm: bool,
    /// Run only in QEMU. Programs that no earlier run on the host has built are compiled there, slowly
    #[arg(long, conflicts_with = "vm")]
    vm_only: bool,
    /// The kernels to boot in QEMU
    #[arg(long, value_delimiter = ',', default_value = "6.1,6.12")]
    kernel: Vec<vm::Series>,
    /// Another build of reopt to test in QEMU. Under emulation, the release build takes far less time
    #[arg(long)]
    reopt: Option<PathBuf>,
    /// Passed on to `cargo test --workspace`. With a VM, they must be parts of test names
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    cargo_args: Vec<String>,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    packages::install(sh, PACKAGES)?;
    packages::install_clang(sh)?;
    SERVERS.iter().try_for_each(|server| packages::unpack_program(sh, server).map(drop))?;
    packages::unpack_newer(sh, "lcov", LCOV_2[0], LCOV_2[1])?;
    toolchains::prepare(sh)?;
    if !args.vm_only {
        run_on_host(sh, &args.cargo_args)?;
    }
    if args.vm || args.vm_only {
        vm::run(sh, &args.kernel, args.reopt.as_deref(), &args.cargo_args)?;
    }
    Ok(())
}

fn run_on_host(sh: &Shell, cargo_args: &[String]) -> Result<()> {
    // Only the test binaries become root; Cargo does not. sudo would replace PATH, where tests look for rustc.
    let (path, home) = (format!("PATH={}", sh.var("PATH")?), format!("HOME={}", sh.var("HOME").unwrap_or_default()));
    let runner = host::sudo(sh)?.map(|sudo| serde_json::json!([sudo, "--preserve-env", "env", path, home]));
    let config = runner.map(|runner| format!("--config=target.'cfg(unix)'.runner={runner}"));
    Ok(cmd!(sh, "cargo test --workspace {config...} {cargo_args...}").run()?)
}
