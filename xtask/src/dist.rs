//! `cargo xtask dist`: builds a static binary, a .deb, an rpm and an OCI image of it, and the Helm chart, in `target/dist`.

mod systemd;

use std::ffi::OsStr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{host, packages};

/// Build a static binary, a .deb and an rpm with manual pages and shell completions, an OCI image and a Helm chart
#[derive(clap::Args)]
pub struct Args {
    /// The Cargo profile to build with
    #[arg(long, default_value = "release")]
    profile: String,
    /// Then have each optimize SQLite, in a throwaway copy of this machine that lacks the checkout
    #[arg(long)]
    check: bool,
    /// Then install, upgrade and remove the packages with the playbooks, in a VM whose first process is systemd
    #[arg(long)]
    vm: bool,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    packages::install(sh, &["dpkg", "gcc", "libc6-dev", "rpm", "umoci"])?;
    let folder = host::target_dir().join("dist");
    sh.remove_path(&folder)?;
    sh.create_dir(&folder)?;
    let binary = folder.join(concat!("reopt-", env!("CARGO_PKG_VERSION"), "-x86_64-linux"));
    sh.copy_file(build_static(sh, &args.profile)?, &binary)?;
    let mut files = vec![binary.clone()];
    for kind in ["deb", "rpm", "image", "chart"] {
        files.push(cmd!(sh, "packaging/build-{kind}.sh {binary} {folder}").read()?.into());
    }
    let names = names(&files);
    let sums = {
        let _in_folder = sh.push_dir(&folder);
        cmd!(sh, "sha256sum {names...}").read()?
    };
    sh.write_file(folder.join("SHA256SUMS"), sums + "\n")?;
    if args.check {
        check(sh, &files)?;
    }
    if args.vm {
        systemd::check(sh, [&files[0], &files[1], &files[2]])?;
    }
    files.iter().for_each(|file| println!("{}", file.display()));
    Ok(())
}

fn names(files: &[PathBuf]) -> Vec<&OsStr> {
    files.iter().filter_map(|path| path.file_name()).collect()
}

/// Only the last link differs from an ordinary build's, so every library that one has compiled is used again.
pub fn build_static(sh: &Shell, profile: &str) -> Result<PathBuf> {
    let cargo = ["--locked", "--package=reopt", "--bin=reopt", "--message-format=json-render-diagnostics"];
    let rustc = ["-Ctarget-feature=+crt-static", "-Cstrip=symbols"];
    let messages = cmd!(sh, "cargo rustc --profile {profile} {cargo...} -- {rustc...}").read()?;
    let executable =
        |line: &str| Some(serde_json::from_str::<serde_json::Value>(line).ok()?["executable"].as_str()?.into());
    messages.lines().rev().find_map(executable).context("Cargo built no program")
}

fn check(sh: &Shell, files: &[PathBuf]) -> Result<()> {
    packages::install(sh, &["man-db", "sqlite3"])?;
    let (sudo, names) = (host::sudo(sh)?, names(files));
    Ok(cmd!(sh, "env {sudo...} timeout --signal=KILL 600 packaging/sandbox.sh packaging/check.sh {files...} -- ./check.sh {names...}")
        .run()?)
}
