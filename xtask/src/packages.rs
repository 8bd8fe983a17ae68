//! Installs Debian or Ubuntu packages.

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::host;

/// The versions of clang that `reopt cc` is tested with, best first.
const CLANG_VERSIONS: [u32; 7] = [22, 21, 20, 19, 18, 17, 16];

/// Installs those of `packages` that are missing. Needs neither root nor a network if none is.
pub fn install(sh: &Shell, packages: &[impl AsRef<str>]) -> Result<()> {
    let missing: Vec<&str> = packages.iter().map(AsRef::as_ref).filter(|name| !is_installed(sh, name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    ensure!(host::has_program("apt-get"), "this is not Debian or Ubuntu: install the equivalents of {names}");
    update(sh)?;
    let sudo = host::sudo(sh)?;
    let options = ["-qq", "-o", "DPkg::Lock::Timeout=600", "-o", "Dpkg::Use-Pty=0", "--no-install-recommends"];
    cmd!(sh, "env {sudo...} env DEBIAN_FRONTEND=noninteractive apt-get install {options...} {missing...}")
        .run()
        .with_context(|| format!("cannot install {names}"))
}

/// Installs the newest clang on offer with its LLVM tools, headers and linker, unless there is one already.
pub fn install_clang(sh: &Shell) -> Result<()> {
    let find =
        |wanted: fn(&Shell, &str) -> bool| CLANG_VERSIONS.into_iter().find(|v| wanted(sh, &format!("clang-{v}")));
    let version = match find(is_installed) {
        Some(version) => version,
        None => {
            update(sh)?;
            find(is_offered).context("this distribution offers no clang of version 16 or later")?
        }
    };
    let names = ["clang-@", "lld-@", "llvm-@", "llvm-@-dev"];
    install(sh, &names.map(|name| name.replace('@', &version.to_string())))
}

/// Refreshes the package lists, once in a run.
pub fn update(sh: &Shell) -> Result<()> {
    static UPDATED: std::sync::Once = std::sync::Once::new();
    let sudo = host::sudo(sh)?;
    UPDATED.call_once(|| {
        // One unreachable source fails the update, although the others may have every package that is wanted.
        if let Err(error) = cmd!(sh, "env {sudo...} apt-get update -qq").run() {
            eprintln!("xtask: {error}; going on with the package lists as they are");
        }
    });
    Ok(())
}

fn is_installed(sh: &Shell, package: &str) -> bool {
    let format = "${db:Status-Status}\n";
    let status = cmd!(sh, "dpkg-query --show --showformat {format} {package}").ignore_stderr().read();
    status.is_ok_and(|status| status.lines().any(|line| line == "installed"))
}

fn is_offered(sh: &Shell, package: &str) -> bool {
    cmd!(sh, "apt-cache show --no-all-versions {package}").ignore_stderr().read().is_ok_and(|text| !text.is_empty())
}
