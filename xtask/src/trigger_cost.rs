//! `cargo xtask trigger-cost`: what a build by `reopt cc` costs when nothing is attached, and gains when `reopt` is.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use xshell::{Shell, cmd};

use crate::job::Job;
use crate::shop::{self, Comparison, Shop};
use crate::{host, packages};

/// Compare SQLite built by `reopt cc -O2` with SQLite built by `clang -O2`
#[derive(clap::Args)]
pub struct Args {
    /// How many turns each build gets
    #[arg(long, default_value_t = 101, value_parser = clap::value_parser!(u32).range(1..))]
    turns: u32,
    /// Use this `reopt`, and build none
    #[arg(long, value_name = "FILE")]
    reopt: Option<std::path::PathBuf>,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    ensure!(host::sudo(sh)?.is_none(), "this attaches to a process: run it as root");
    let clang = format!("clang-{}", packages::install_clang(sh)?);
    sh.set_var("REOPT_CLANG", &clang);
    let reopt = args.reopt.clone().map_or_else(|| host::build_reopt(sh), Ok)?;
    let runtime = cmd!(sh, "{reopt} cc -print-file-name=reopt-runtime.o").read()?;
    // The runtime's folder is named after the pass and the clang, so a change to either rebuilds SQLite.
    let variant = runtime.rsplit('/').nth(1).unwrap_or_default();
    let with_triggers =
        shop::build(sh, variant, &format!("{} cc", reopt.display()), &[format!("-Clink-arg={runtime}")])?;
    let programs = [shop::build(sh, &clang, &clang, &[])?, with_triggers];

    let (mut plain, mut triggered) = (Shop::start(&programs[0])?, Shop::start(&programs[1])?);
    let before = Comparison::measure(&mut plain, &mut triggered, args.turns)?.speed_up();

    let (dir, mut command) = (tempfile::tempdir()?, Command::new(&reopt));
    command.args(["attach", "-p", &triggered.pid().to_string()]);
    let mut attach = Job::start(&mut command, &dir.path().join("reopt.log"), Signal::SIGKILL)?;
    while !["measured a speed-up", "too little progress", "rolled back"].iter().any(|end| attach.log().contains(end)) {
        attach.ensure_alive()?;
        triggered.throughput()?;
    }
    let attached = Comparison::measure(&mut plain, &mut triggered, args.turns)?.speed_up();
    attach.signal(Signal::SIGINT)?;
    attach.wait_for_success()?;
    let after = Comparison::measure(&mut plain, &mut triggered, args.turns)?.speed_up();

    println!("SQLite by `reopt cc` against {clang}, with the same answers:");
    println!(
        "  throughput  {before:.3}x before, {attached:.3}x attached, {after:.3}x after (medians of {} turns)",
        args.turns
    );
    println!("  file size   {} against {} bytes", fs::metadata(&programs[1])?.len(), fs::metadata(&programs[0])?.len());
    Ok(())
}
