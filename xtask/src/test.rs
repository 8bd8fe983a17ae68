//! `cargo xtask test`: installs what the tests need, and runs them as root.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{host, packages};

/// The packages that tests use, besides clang and LLVM. One a line, sorted.
#[rustfmt::skip]
const PACKAGES: &[&str] = &[
    "binutils",
    "cmake",
    "g++",
    "gcc",
    "gdb",
    "libc6-dev",
    "lua5.4",
    "make",
    "python3",
    "sqlite3",
];

/// Install what the tests need, and run them
#[derive(clap::Args)]
pub struct Args {
    /// Passed on to `cargo test --workspace`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    cargo_args: Vec<String>,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    packages::install(sh, PACKAGES)?;
    packages::install_clang(sh)?;
    let cargo_args = &args.cargo_args;
    let mut test = cmd!(sh, "cargo test --workspace {cargo_args...}");
    if host::sudo(sh)?.is_some() {
        // Only the test binaries become root; Cargo does not. sudo would replace PATH, where tests look for rustc.
        let path = format!("PATH={}", sh.var("PATH")?);
        let runner = format!("target.'cfg(unix)'.runner=['sudo', '--preserve-env', 'env', {path:?}]");
        test = cmd!(sh, "cargo --config {runner} test --workspace {cargo_args...}");
    }
    Ok(test.run()?)
}
