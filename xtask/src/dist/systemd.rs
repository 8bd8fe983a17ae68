//! `cargo xtask dist --vm`: what the checks under SELinux and systemd need besides the packages, and their runs in the VM.

use std::fs::OpenOptions;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{host, packages, vm};

const SECONDS: usize = 3600;

pub fn check(sh: &Shell, [binary, deb, rpm]: [&Path; 3]) -> Result<()> {
    packages::install(sh, &["ansible-core", "dbus", "libpam-systemd", "systemd"])?;
    let folder = host::target_dir().join("dist-vm");
    sh.remove_path(&folder)?;
    let service = sh.create_dir(&folder)?.join("shop");
    cmd!(sh, "gcc -O2 -o {service} xtask/kernels/phases.c").run()?;
    let secilc = packages::unpack_program(sh, "secilc")?.join("usr/bin/secilc");
    vm::run_with_selinux(sh, &[&host::root().join("packaging/selinux-check/run.sh"), &service, binary, &secilc])?;
    let (newer, shell) = (newer_deb(sh, deb, &folder)?, shell_rpm(sh, &folder)?);
    // Installing it would load its profiles on this machine.
    let apparmor = packages::unpack(sh, "apparmor")?.join("sbin/apparmor_parser");
    let script = host::root().join("packaging/systemd-check/run.sh");
    vm::run_under_systemd(sh, &[&script, &service, binary, deb, &newer, rpm, &shell, &apparmor], SECONDS)
}

/// The same package with a later version, whose program differs by a byte at its end.
fn newer_deb(sh: &Shell, deb: &Path, folder: &Path) -> Result<PathBuf> {
    let (tree, newer) = (folder.join("newer"), folder.join("newer.deb"));
    cmd!(sh, "dpkg-deb --raw-extract {deb} {tree}").run()?;
    let (control, version) = (tree.join("DEBIAN/control"), concat!("Version: ", env!("CARGO_PKG_VERSION")));
    sh.write_file(&control, sh.read_file(&control)?.replace(version, &format!("{version}+1")))?;
    sh.remove_path(tree.join("DEBIAN/md5sums"))?;
    OpenOptions::new().append(true).open(tree.join("usr/bin/reopt"))?.write_all(&[0])?;
    cmd!(sh, "dpkg-deb --root-owner-group -Znone --build {tree} {newer}").run()?;
    Ok(newer)
}

fn shell_rpm(sh: &Shell, folder: &Path) -> Result<PathBuf> {
    let defines = [format!("_topdir {}", folder.display()), format!("_dbpath {}/database", folder.display())];
    let defines = defines.iter().flat_map(|it| ["--define", it]);
    cmd!(sh, "rpmbuild -bb --quiet {defines...} packaging/systemd-check/shell.spec").run()?;
    Ok(folder.join("RPMS/noarch/shell-1-1.noarch.rpm"))
}
