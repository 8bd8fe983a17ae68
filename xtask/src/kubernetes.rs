//! `cargo xtask kubernetes`: installs the chart in a throwaway cluster of one node, and checks what the agent does there.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{dist, host, packages};

/// Debian's Prometheus cannot discover pods.
const CONDA_PACKAGES: [&str; 5] = [
    "etcd=3.4.16",
    "kubernetes-client=1.34.3",
    "kubernetes-node=1.34.3",
    "kubernetes-server=1.34.3",
    "prometheus=2.34.0",
];
const CONDA_PROGRAMS: [&str; 7] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "kubelet", "prometheus"];
/// Each package, and the programs that are taken from it. Installing it would start a server.
const DEBIAN_PROGRAMS: [(&str, &[&str]); 4] = [
    ("busybox-static", &["bin/busybox"]),
    ("containerd", &["usr/bin/containerd", "usr/bin/containerd-shim-runc-v2", "usr/bin/ctr"]),
    ("containernetworking-plugins", &["usr/lib/cni"]),
    ("runc", &["usr/sbin/runc"]),
];

/// Check the Helm chart and the image with a real API server, kubelet, container runtime and Prometheus
#[derive(clap::Args)]
pub struct Args {
    /// The Cargo profile to build with
    #[arg(long, default_value = "release")]
    profile: String,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    packages::install(sh, &["curl", "gcc", "iproute2", "jq", "libc6-dev", "openssl", "sqlite3", "umoci"])?;
    let mut files = conda(sh, "kubernetes-1.34.3", &CONDA_PACKAGES, &CONDA_PROGRAMS)?;
    files.push(helm(sh)?);
    for (package, programs) in DEBIAN_PROGRAMS {
        let folder = packages::unpack_program(sh, package)?;
        files.extend(programs.iter().map(|program| folder.join(program)));
    }
    let (binary, folder) = (dist::build_static(sh, &args.profile)?, host::target_dir().join("kubernetes"));
    sh.remove_path(&folder)?;
    sh.create_dir(&folder)?;
    for kind in ["image", "chart"] {
        files.push(cmd!(sh, "packaging/build-{kind}.sh {binary} {folder}").read()?.into());
    }
    files.extend(["cluster.sh", "check.sh"].map(|script| host::root().join("xtask/src/kubernetes").join(script)));
    let sudo = host::sudo(sh)?;
    Ok(cmd!(sh, "env {sudo...} xtask/src/kubernetes/isolate.sh {files...} -- ./check.sh").quiet().run()?)
}

/// Installs conda-forge's `packages` in the cache under `name`, unless they are there. Returns the programs' paths.
fn conda(sh: &Shell, name: &str, packages: &[&str], programs: &[&str]) -> Result<Vec<PathBuf>> {
    let prefix = host::cache_dir()?.join(name);
    let programs: Vec<_> = programs.iter().map(|name| prefix.join("bin").join(name)).collect();
    if !programs.iter().all(|program| program.exists()) {
        ensure!(host::has_program("micromamba"), "{name} comes from conda-forge: install micromamba");
        sh.remove_path(&prefix)?;
        cmd!(sh, "micromamba create --quiet --yes --prefix {prefix} --channel conda-forge {packages...}").run()?;
    }
    Ok(programs)
}

pub fn helm(sh: &Shell) -> Result<PathBuf> {
    Ok(conda(sh, "helm-4.2.0", &["kubernetes-helm=4.2.0"], &["helm"])?.remove(0))
}
