//! `cargo xtask trigger-cost`: what a build by `reopt cc` costs when nothing is attached.

use std::fs;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::shop::{self, Comparison, Shop};
use crate::{host, packages};

/// Compare SQLite built by `reopt cc -O2` with SQLite built by `clang -O2`
#[derive(clap::Args)]
pub struct Args {
    /// How many turns each build gets
    #[arg(long, default_value_t = 101, value_parser = clap::value_parser!(u32).range(1..))]
    turns: u32,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    let clang = format!("clang-{}", packages::install_clang(sh)?);
    sh.set_var("REOPT_CLANG", &clang);
    let reopt = host::build_reopt(sh)?;
    let runtime = cmd!(sh, "{reopt} cc -print-file-name=reopt-runtime.o").read()?;
    // The runtime's folder is named after the pass and the clang, so a change to either rebuilds SQLite.
    let variant = runtime.rsplit('/').nth(1).unwrap_or_default();
    let with_triggers =
        shop::build(sh, variant, &format!("{} cc", reopt.display()), &[format!("-Clink-arg={runtime}")])?;
    let programs = [shop::build(sh, &clang, &clang, &[])?, with_triggers];

    let (mut plain, mut triggered) = (Shop::start(&programs[0])?, Shop::start(&programs[1])?);
    let ratio = Comparison::measure(&mut plain, &mut triggered, args.turns)?.speed_up();

    println!("SQLite by `reopt cc` against {clang}, with the same answers:");
    println!("  throughput  {ratio:.3}x (median of {} turns)", args.turns);
    println!("  file size   {} against {} bytes", fs::metadata(&programs[1])?.len(), fs::metadata(&programs[0])?.len());
    Ok(())
}
