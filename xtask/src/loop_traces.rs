//! `cargo xtask loop-traces`: what path traces gain over layout by edge counts alone.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::shop::{Comparison, Shop};
use crate::{host, packages};

/// The tables of `kernels/correlated.c`.
const ORDERS: [&str; 5] = ["ALTERNATING", "THREE_KINDS", "RUNS", "RANDOM", "INDEPENDENT"];
/// At `-O2` GCC copies the blocks that paths share, as a trace does. It does not with `simple`, as at `-O1` and `-Os`.
const BLOCK_ORDERS: [&str; 2] = ["simple", "stc"];

/// Compare loops optimized with and without path traces
#[derive(clap::Args)]
pub struct Args {
    /// Values of `reopt attach --path-iterations` to try [default: its default]
    #[arg(long, value_delimiter = ',')]
    iterations: Vec<u64>,
    /// How many turns each process gets in each comparison
    #[arg(long, default_value_t = 11, value_parser = clap::value_parser!(u32).range(1..))]
    turns: u32,
    /// Use this `reopt`, and build none
    #[arg(long, value_name = "FILE")]
    reopt: Option<PathBuf>,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    packages::install(sh, &["gcc", "libc6-dev"])?;
    let reopt = args.reopt.clone().map_or_else(|| host::build_reopt(sh), Ok)?;
    let folder = sh.create_dir(host::target_dir().join("kernels"))?;
    let mut settings: Vec<Option<u64>> = args.iterations.iter().copied().map(Some).collect();
    settings.extend(settings.is_empty().then_some(None));
    let name = |setting: &Option<u64>| setting.map_or("traces".to_owned(), |iterations| iterations.to_string());
    println!("Throughput against edge-count layout alone, with the same answers (medians of {} turns):", args.turns);
    println!("{:<22}{:>10}{}", "", "original", settings.iter().map(|s| format!("{:>10}", name(s))).collect::<String>());
    for (algorithm, order) in BLOCK_ORDERS.into_iter().flat_map(|algorithm| ORDERS.map(|order| (algorithm, order))) {
        let (program, define) = (folder.join(format!("{algorithm}-{order}")), format!("-DORDER={order}"));
        cmd!(sh, "gcc -O2 -freorder-blocks-algorithm={algorithm} -s {define} xtask/kernels/correlated.c -o {program}")
            .quiet()
            .run()?;
        let mut by_edges = optimized(sh, &reopt, &program, Some(0))?;
        let mut against = |mut other: Shop| Comparison::measure(&mut by_edges, &mut other, args.turns);
        let mut row = format!(
            "{algorithm:<8}{:<14}{:>10.2}",
            order.to_lowercase(),
            against(Shop::start_pinned(sh, &program)?)?.speed_up()
        );
        for &iterations in &settings {
            row += &format!("{:>10.2}", against(optimized(sh, &reopt, &program, iterations)?)?.speed_up());
        }
        println!("{row}");
    }
    Ok(())
}

/// Starts the program, and keeps it busy until `reopt` has optimized it and left.
fn optimized(sh: &Shell, reopt: &Path, program: &Path, iterations: Option<u64>) -> Result<Shop> {
    let mut shop = Shop::start_pinned(sh, program)?;
    let (sudo, pid) = (host::sudo(sh)?, shop.pid().to_string());
    let flag = iterations.map(|iterations| format!("--path-iterations={iterations}"));
    let mut command = Command::from(cmd!(sh, "env {sudo...} {reopt} attach -p {pid} --keep {flag...}"));
    let mut attach = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().context("cannot start reopt")?;
    while attach.try_wait()?.is_none() {
        shop.throughput()?;
    }
    let outcome = attach.wait_with_output()?;
    ensure!(outcome.status.success(), "{}", String::from_utf8_lossy(&outcome.stderr));
    Ok(shop)
}
