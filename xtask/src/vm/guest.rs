//! What the guest boots from: a kernel unpacked from its package, and an initramfs.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{host, packages};

/// Kernel modules that mount the root or link the fleet test's hosts, as patterns for `find`. Some may be built in.
const MODULES: [&str; 4] = ["*/drivers/virtio/*.ko*", "*/fs/fuse/*.ko*", "*/fs/overlayfs/*.ko*", "*/net/veth.ko*"];
/// The part of the host's environment that tests see.
const VARIABLES: [&str; 6] = ["CARGO_HOME", "HOME", "PATH", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "XDG_CACHE_HOME"];

pub struct Kernel {
    /// As `uname -r` prints it.
    pub release: String,
    pub image: PathBuf,
    unpacked: PathBuf,
}

impl Kernel {
    /// Fetches the kernel that `meta_package` stands for at present.
    pub fn fetch(sh: &Shell, meta_package: &str) -> Result<Self> {
        packages::update(sh)?;
        let depends = cmd!(sh, "apt-cache depends {meta_package}").ignore_status().read()?;
        let release = depends.lines().find_map(|line| line.trim().strip_prefix("Depends: linux-image-"));
        let release = release.with_context(|| format!("apt has no {meta_package}: the VM tests need Debian 12"))?;
        let unpacked = packages::unpack(sh, &format!("linux-image-{release}"))?;
        Ok(Self { release: release.to_owned(), image: unpacked.join(format!("boot/vmlinuz-{release}")), unpacked })
    }
}

/// What a guest is to do before it powers off.
pub struct Plan {
    /// Beyond those that every guest has.
    pub kernel_args: &'static str,
    /// A script for its first process, which leads to `script` being run.
    pub first_process: &'static str,
    pub script: String,
    /// How many tests that must report as passed.
    pub tests: usize,
    pub seconds: usize,
}

/// Builds an initramfs in `dir`.
pub fn build_initramfs(sh: &Shell, kernel: &Kernel, dir: &Path, plan: &Plan) -> Result<PathBuf> {
    // Installing this package would remove the host's own busybox.
    let busybox = packages::unpack(sh, "busybox-static")?.join("bin/busybox");
    let tree = dir.join("initramfs");
    let modules = sh.create_dir(tree.join("lib/modules").join(&kernel.release))?;
    let unpacked = &kernel.unpacked;
    for pattern in MODULES {
        for module in cmd!(sh, "find {unpacked} -path {pattern}").read()?.lines() {
            sh.copy_file(module, &modules)?;
        }
    }
    sh.copy_file(&busybox, &tree)?;
    sh.write_file(tree.join("init"), include_str!("init.sh"))?;
    sh.write_file(tree.join("first.sh"), plan.first_process)?;
    sh.write_file(tree.join("tests.sh"), &plan.script)?;

    let _in_tree = sh.push_dir(&tree);
    cmd!(sh, "chmod +x init").quiet().run()?;
    let files = cmd!(sh, "find .").read()?;
    let archive = cmd!(sh, "{busybox} cpio -o -H newc").stdin(files + "\n").output()?.stdout;
    let initramfs = dir.join("initramfs.cpio");
    sh.write_file(&initramfs, archive)?;
    Ok(initramfs)
}

/// Runs the tests as Cargo would, but shows why one fails at once: the end can be an hour away. They take turns, which is
/// quicker: `reopt` spends most of its time resting where it has no CPU of its own.
pub fn test_script(binary: &Path, tests: &[&str]) -> Result<String> {
    let package_dir = host::root().join("userspace/cli").display().to_string();
    let mut words = vec!["exec".to_owned(), "env".to_owned(), format!("CARGO_MANIFEST_DIR={package_dir}")];
    words.extend(VARIABLES.iter().filter_map(|name| Some(format!("{name}={}", env::var(name).ok()?))));
    words.push(binary.display().to_string());
    words.extend(
        ["--color=never", "--nocapture", "--test-threads=1", "--exact"]
            .iter()
            .chain(tests)
            .map(|&word| word.to_owned()),
    );
    // Debian's own level would deny perf events to the tests that give up `CAP_SYS_ADMIN`.
    let setup = "echo 2 >/proc/sys/kernel/perf_event_paranoid";
    Ok(format!(
        "{setup} && cd {} && {}\n",
        shlex::try_quote(&package_dir)?,
        shlex::try_join(words.iter().map(String::as_str))?
    ))
}
