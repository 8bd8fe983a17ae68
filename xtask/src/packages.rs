//! Installs Debian or Ubuntu packages.

use std::fs;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Once;

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::host;

/// The versions of clang that `reopt cc` is written for.
const CLANG_VERSIONS: RangeInclusive<u32> = 16..=22;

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

/// Installs the clang that `reopt cc` will choose, with its LLVM tools, headers and linker. Returns its version.
pub fn install_clang(sh: &Shell) -> Result<u32> {
    let newest = |is: fn(&Shell, &str) -> bool| CLANG_VERSIONS.rev().find(|n| is(sh, &format!("clang-{n}")));
    let plain = cmd!(sh, "clang -dumpversion").ignore_stderr().read().ok();
    let plain = plain.and_then(|text| text.split('.').next()?.parse().ok()).filter(|n| CLANG_VERSIONS.contains(n));
    let version = match plain.or_else(|| newest(is_installed)) {
        Some(version) => version,
        None => {
            update(sh)?;
            newest(is_offered).context("this distribution offers no clang of version 16 or later")?
        }
    };
    let names = ["clang-@", "lld-@", "llvm-@", "llvm-@-dev"];
    install(sh, &names.map(|name| name.replace('@', &version.to_string())))?;
    Ok(version)
}

/// Downloads `package` and unpacks it in the cache, without installing it. Returns the folder.
pub fn unpack(sh: &Shell, package: &str) -> Result<PathBuf> {
    unpack_with(sh, package, || Ok(cmd!(sh, "apt-get download -qq {package}")))
}

/// The same for a `file` of a later release, which lies beside that of `package` in the archive.
pub fn unpack_newer(sh: &Shell, package: &str, file: &str, sha256: &str) -> Result<PathBuf> {
    unpack_with(sh, file.trim_end_matches(".deb"), || {
        let listing = cmd!(sh, "apt-get download --print-uris {package}").read()?;
        let folder = listing.split('\'').nth(1).and_then(|uri| uri.rsplit_once('/')).context("apt gives no address")?.0;
        Ok(cmd!(sh, "/usr/lib/apt/apt-helper download-file {folder}/{file} {file} SHA256:{sha256}"))
    })
}

fn unpack_with<'a>(sh: &'a Shell, name: &str, download: impl FnOnce() -> Result<Cmd<'a>>) -> Result<PathBuf> {
    let cache = sh.create_dir(host::cache_dir()?)?;
    let unpacked = cache.join(name);
    if !unpacked.exists() {
        update(sh)?;
        let scratch = cache.join(format!("{name}.unfinished"));
        sh.remove_path(&scratch)?;
        let _in_scratch = sh.push_dir(sh.create_dir(&scratch)?);
        // Reading the output hides a warning that apt gives root for any folder of root's own.
        let download = download()?.ignore_status().output()?;
        ensure!(download.status.success(), "cannot download {name}: {}", String::from_utf8_lossy(&download.stderr));
        let archive = sh.read_dir(".")?.pop().with_context(|| format!("apt downloaded no {name}"))?;
        cmd!(sh, "dpkg-deb --extract {archive} files").quiet().run()?;
        fs::rename(scratch.join("files"), &unpacked)?;
        sh.remove_path(&scratch)?;
    }
    Ok(unpacked)
}

/// Unpacks `package` and installs the libraries that it needs. Installing a server would start it, now or at boot.
pub fn unpack_program(sh: &Shell, package: &str) -> Result<PathBuf> {
    if !host::cache_dir()?.join(package).exists() {
        let mut libraries = dependencies(sh, package)?;
        // Only PostgreSQL's JIT wants LLVM, which is large.
        libraries.retain(|name| name.starts_with("lib") && !name.starts_with("libllvm"));
        // These serve web pages only.
        libraries.retain(|name| !name.starts_with("libjs-"));
        install(sh, &libraries)?;
    }
    unpack(sh, package)
}

/// The packages that `package` depends on directly.
pub fn dependencies(sh: &Shell, package: &str) -> Result<Vec<String>> {
    let list = || cmd!(sh, "apt-cache depends {package}").env("LC_ALL", "C").ignore_stderr().read();
    let listing = list().or_else(|_| update(sh).and_then(|()| Ok(list()?)))?;
    Ok(listing.lines().filter_map(|line| line.strip_prefix("  Depends: ")).map(str::to_owned).collect())
}

/// Refreshes the package lists, once in a run.
pub fn update(sh: &Shell) -> Result<()> {
    static UPDATED: Once = Once::new();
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
