//! `cargo xtask build-ebpf`: rebuilds the BPF object that is committed inside `userspace/process`.
//!
//! The compiler, the linker and the crates are pinned, so that the object is the same on every machine.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{host, packages};

const OBJECT: &str = "userspace/process/src/trigger.bpf.o";
const RUST_VERSION: &str = "1.95.0";
const LINKER_VERSION: &str = "0.13.0";
/// The LLVM inside that Rust, whose bitcode the linker must read.
const LLVM_VERSION: &str = "22";
const CARGO_ARGS: [&str; 5] = ["--release", "--locked", "--target", "bpfel-unknown-none", "-Zbuild-std=core"];

/// Rebuild the committed BPF object from ebpf/
#[derive(clap::Args)]
pub struct Args {
    /// Change nothing; fail if the committed object is stale, or if rustfmt or clippy objects to its source
    #[arg(long)]
    check: bool,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    select_compiler(sh)?;
    select_core_source(sh)?;
    let linker = install_linker(sh)?;
    let target_dir = host::target_dir().join("ebpf");
    sh.change_dir("ebpf");
    sh.set_var("CARGO_TARGET_DIR", &target_dir);
    sh.set_var("CARGO_TARGET_BPFEL_UNKNOWN_NONE_LINKER", linker);
    // Version 3 of the instruction set has the atomic addition that returns the old value.
    sh.set_var("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-cpu=v3");
    sh.set_var("RUSTC_BOOTSTRAP", "1");

    let built = build(sh, &target_dir)?;
    let committed = host::root().join(OBJECT);
    if args.check {
        let fresh = sh.read_binary_file(committed).is_ok_and(|bytes| bytes == built);
        ensure!(fresh, "{OBJECT} is stale: run `cargo xtask build-ebpf` and commit it");
        cmd!(sh, "cargo fmt --check").run()?;
        cmd!(sh, "cargo clippy {CARGO_ARGS...} -- -D warnings").run()?;
        eprintln!("{OBJECT} is up to date");
    } else {
        sh.write_file(committed, built)?;
        eprintln!("wrote {OBJECT}");
    }
    Ok(())
}

fn build(sh: &Shell, target_dir: &Path) -> Result<Vec<u8>> {
    cmd!(sh, "cargo build {CARGO_ARGS...}").run()?;
    let (linked, stripped) = (target_dir.join("bpfel-unknown-none/release/trigger"), target_dir.join("trigger.bpf.o"));
    // This drops the file symbol, whose name holds a hash of this machine's paths.
    cmd!(sh, "llvm-objcopy-{LLVM_VERSION} --strip-debug {linked} {stripped}").run()?;
    Ok(sh.read_binary_file(stripped)?)
}

fn select_compiler(sh: &Shell) -> Result<()> {
    if cmd!(sh, "rustc --version").read()?.split(' ').nth(1) != Some(RUST_VERSION) {
        cmd!(sh, "rustup toolchain install {RUST_VERSION} --profile minimal --component clippy,rustfmt,rust-src")
            .run()
            .with_context(|| format!("the BPF object is built with Rust {RUST_VERSION}, which is not installed"))?;
        sh.set_var("RUSTUP_TOOLCHAIN", RUST_VERSION);
    }
    Ok(())
}

/// The BPF target comes with no built `core`. Its source is rustup's, or else conda-forge's.
fn select_core_source(sh: &Shell) -> Result<()> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    if Path::new(&cmd!(sh, "rustc --print sysroot").read()?).join(LIBRARY).exists() {
        return Ok(());
    }
    let prefix = host::cache_dir()?.join(format!("rust-src-{RUST_VERSION}"));
    if !prefix.join(LIBRARY).exists() {
        if cmd!(sh, "rustup component add rust-src").run().is_ok() {
            return Ok(());
        }
        cmd!(sh, "micromamba create --yes --quiet --no-deps -p {prefix} -c conda-forge rust-src={RUST_VERSION}")
            .run()
            .context("neither rustup nor micromamba can install rust-src")?;
    }
    sh.set_var("__CARGO_TESTS_ONLY_SRC_ROOT", prefix.join(LIBRARY));
    Ok(())
}

fn install_linker(sh: &Shell) -> Result<PathBuf> {
    packages::install(sh, &[format!("llvm-{LLVM_VERSION}"), format!("llvm-{LLVM_VERSION}-dev")])?;
    let prefix = host::cache_dir()?.join(format!("bpf-linker-{LINKER_VERSION}"));
    let linker = prefix.join("bin/bpf-linker");
    if !linker.exists() {
        let features = ["--no-default-features", "--features", &format!("llvm-{LLVM_VERSION}")];
        // A debug build is quicker to make, and the work is done by the LLVM library either way.
        cmd!(sh, "cargo install bpf-linker --version {LINKER_VERSION} --locked --debug {features...} --root {prefix}")
            .env("PATH", format!("/usr/lib/llvm-{LLVM_VERSION}/bin:{}", sh.var("PATH")?))
            .run()?;
    }
    Ok(linker)
}
