//! Starts QEMU and the file server beside it. Both run as root, and both have a deadline.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use super::guest::{Kernel, Plan};
use super::verdict::Logs;
use crate::{host, packages};

/// The status with which `timeout` reports that the deadline passed.
const TIMED_OUT: i32 = 124;
/// Where QEMU 7 has the file server, and where its own package puts it.
const VIRTIOFSD: [&str; 2] = ["/usr/lib/qemu/virtiofsd", "/usr/libexec/virtiofsd"];
const BARE_MACHINE: [&str; 6] = ["-nodefaults", "-no-reboot", "-display", "none", "-nic", "none"];
const KVM: [&str; 4] = ["-accel", "kvm", "-cpu", "host"];
/// Emulated, the "fast" string instructions move one byte at a time.
const TCG: [&str; 4] = ["-accel", "tcg", "-cpu", "max,la57=off,erms=off,fsrm=off"];
/// QEMU 7.2's `cmpxchg16b` can leave a register's bits in the flags, and an interrupt just then is a double fault. This
/// keeps the kernel's allocator off it. Programs still see the instruction.
const TCG_KERNEL_ARGS: &str = "clearcpuid=cx16";

pub struct Qemu {
    virtiofsd: &'static str,
    has_kvm: bool,
}

impl Qemu {
    /// `kernel` serves to try KVM out.
    pub fn install(sh: &Shell, kernel: &Kernel) -> Result<Self> {
        packages::install(sh, &["qemu-system-x86", "linux-perf"])?;
        let find = || VIRTIOFSD.into_iter().find(|path| Path::new(path).exists());
        if find().is_none() {
            packages::install(sh, &["virtiofsd"])?;
        }
        Ok(Self { virtiofsd: find().context("cannot find virtiofsd")?, has_kvm: kvm_works(sh, kernel)? })
    }

    pub fn accelerator(&self) -> &'static str {
        if self.has_kvm { "KVM" } else { "software emulation" }
    }

    /// Runs the guest to its end, showing the tests' output as it comes. Its logs and socket go in `dir`.
    pub fn boot(&self, sh: &Shell, kernel: &Kernel, initramfs: &Path, dir: &Path, plan: &Plan) -> Result<Logs> {
        // Paths relative to `dir` escape both the length limit of a socket's name and QEMU's syntax for options.
        let _in_dir = sh.push_dir(dir);
        let (sudo, virtiofsd, image) = (host::sudo(sh)?, self.virtiofsd, &kernel.image);
        let seconds = plan.seconds.to_string();
        let deadline = ["timeout", "--foreground", &seconds];
        let share = ["--socket-path=root.socket", "-o", "source=/", "-o", "sandbox=chroot", "-o", "cache=always"];
        let mut server = Command::from(cmd!(sh, "env {sudo...} {deadline...} {virtiofsd} {share...}"));
        // The server ends when QEMU disconnects.
        let mut server = server.stdin(Stdio::null()).stderr(File::create(dir.join("virtiofsd.log"))?).spawn()?;
        while !dir.join("root.socket").exists() {
            ensure!(server.try_wait()?.is_none(), "virtiofsd did not start");
            thread::sleep(Duration::from_millis(20));
        }

        let (accelerator, workaround) = if self.has_kvm { (KVM, "") } else { (TCG, TCG_KERNEL_ARGS) };
        // Hardening guards nothing here, and emulating it is slow. So is any clock but the processor's.
        let quick = "mitigations=off init_on_alloc=0 tsc=reliable";
        let kernel_args = format!("console=ttyS0 panic=-1 oops=panic {quick} {workaround} {}", plan.kernel_args);
        let qemu = cmd!(
            sh,
            "env {sudo...} {deadline...} qemu-system-x86_64 {BARE_MACHINE...} {accelerator...} -smp 2 -m 4G
            -object memory-backend-memfd,id=memory,size=4G,share=on -numa node,memdev=memory
            -chardev socket,id=root,path=root.socket -device vhost-user-fs-pci,chardev=root,tag=host
            -kernel {image} -initrd {initramfs} -append {kernel_args} -serial file:kernel.log -serial stdio"
        );
        let mut qemu = Command::from(qemu).stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
        let mut tests = String::new();
        for line in BufReader::new(qemu.stdout.take().context("QEMU has no output")?).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).trim_end().to_owned() + "\n";
            print!("{line}");
            tests += &line;
        }
        sh.write_file("tests.log", &tests)?;
        let status = qemu.wait()?;
        ensure!(status.code() != Some(TIMED_OUT), "the guest was still running after {seconds} s");
        ensure!(status.success(), "QEMU ended with {status}");
        server.wait()?;
        Ok(Logs { kernel: String::from_utf8_lossy(&sh.read_binary_file("kernel.log")?).into_owned(), tests })
    }
}

/// Inside another VM, `/dev/kvm` can open and yet run nothing. So boot the kernel as far as its search for a root.
fn kvm_works(sh: &Shell, kernel: &Kernel) -> Result<bool> {
    let (sudo, image) = (host::sudo(sh)?, &kernel.image);
    let kernel_args = "console=ttyS0 panic=-1 quiet";
    let probe = cmd!(
        sh,
        "env {sudo...} timeout --foreground 6 qemu-system-x86_64 {BARE_MACHINE...} {KVM...} -m 512M
        -kernel {image} -append {kernel_args} -serial stdio"
    );
    let console = probe.ignore_status().output()?.stdout;
    Ok(String::from_utf8_lossy(&console).contains("Unable to mount root"))
}
