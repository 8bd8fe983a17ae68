//! The C libraries and unwinders of other systems, for tests and benchmarks.
//!
//! conda-forge's `sysroot_linux-64` packages are the Red Hat family's own builds of glibc.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{host, packages};

pub const GLIBC_VERSIONS: [&str; 4] = ["2.17", "2.28", "2.34", "2.39"];
/// These conflict with each other, so they are unpacked in the cache.
const UNWINDERS: [&str; 3] = ["libunwind-dev", "libunwind-22-dev", "libc++abi-22-dev"];

pub fn prepare(sh: &Shell) -> Result<()> {
    packages::install(sh, &["gccgo", "gnat", "gobjc", "ldc", "liblzma-dev", "musl-tools"])?;
    UNWINDERS.iter().try_for_each(|package| packages::unpack(sh, package).map(drop))?;
    GLIBC_VERSIONS.iter().try_for_each(|version| glibc(sh, version).map(drop))
}

/// Returns a file of gcc's flags for building against this glibc, to be passed as `@FILE`. The `lib` beside it has a
/// libgcc, a libstdc++ and a libunwind 1.8 that run on it.
pub fn glibc(sh: &Shell, version: &str) -> Result<PathBuf> {
    let prefix = host::cache_dir()?.join(format!("glibc-{version}"));
    let flags = prefix.join("flags");
    if !flags.exists() {
        ensure!(host::has_program("micromamba"), "other versions of glibc come from conda-forge: install micromamba");
        sh.remove_path(&prefix)?;
        let wanted = [&format!("sysroot_linux-64={version}"), "libgcc", "libstdcxx", "libunwind=1.8"];
        cmd!(sh, "micromamba create --quiet --yes --prefix {prefix} --channel conda-forge {wanted...}").run()?;
        let (lib, root) = (prefix.join("lib"), prefix.join("x86_64-conda-linux-gnu/sysroot"));
        let (lib, root) = (lib.display(), root.display());
        let text = format!(
            "'--sysroot={root}' '-B{root}/usr/lib64' '-L{lib}' '-L{root}/usr/lib64' '-L{root}/lib64' \
             '-Wl,--dynamic-linker={root}/lib64/ld-linux-x86-64.so.2,--disable-new-dtags,-rpath,{root}/lib64:{lib}'\n"
        );
        sh.write_file(&flags, text)?;
    }
    Ok(flags)
}
