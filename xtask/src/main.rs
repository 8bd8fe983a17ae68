//! Development commands, run as `cargo xtask COMMAND`. Internal, with no stable interface.

mod bench;
mod build_ebpf;
mod demo;
mod dist;
mod host;
mod job;
mod kubernetes;
mod lint;
mod packages;
mod test;
mod toolchains;
mod torture;
mod vm;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Development commands of reopt. Each installs what it needs on Debian or Ubuntu.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    Bench(bench::Args),
    BuildEbpf(build_ebpf::Args),
    Demo(demo::Args),
    Dist(dist::Args),
    /// Install now what `torture` and the tests in a VM would install as they start
    Install,
    Kubernetes(kubernetes::Args),
    Lint(lint::Args),
    Test(test::Args),
    Torture(torture::Args),
}

fn run(task: Task) -> Result<()> {
    let sh = &host::shell()?;
    match task {
        Task::Bench(args) => bench::run(sh, &args),
        Task::BuildEbpf(args) => build_ebpf::run(sh, &args),
        Task::Demo(args) => demo::run(sh, &args),
        Task::Dist(args) => dist::run(sh, &args),
        Task::Install => torture::install(sh).and_then(|()| vm::install(sh)),
        Task::Kubernetes(args) => kubernetes::run(sh, &args),
        Task::Lint(args) => lint::run(sh, &args),
        Task::Test(args) => test::run(sh, &args),
        Task::Torture(args) => torture::run(sh, &args),
    }
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}
