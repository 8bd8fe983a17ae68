//! `cargo xtask demo`: shows SQLite's throughput before, while and after `reopt` is attached.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use xshell::{Shell, cmd};

use crate::shop::{self, Shop};
use crate::{host, packages};

const MEASURED_SECONDS: u32 = 5;

/// Build everything, start SQLite, attach to it, and show its throughput
#[derive(clap::Args)]
pub struct Args {
    /// Seconds that reopt gets to optimize before throughput is measured again
    #[arg(long, default_value_t = 10)]
    settle: u32,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    packages::install(sh, &["gcc", "libc6-dev"])?;
    let reopt = host::build_reopt(sh)?;
    let program = shop::build(sh, "gcc", "gcc", &[])?;
    if let Some(sudo) = host::sudo(sh)? {
        // Ask for the password now, and not in the middle of the figures.
        cmd!(sh, "{sudo} true").run()?;
    }

    let mut shop = Shop::start(&program)?;
    println!("\nSQLite, built with gcc -O2 and stripped, is taking orders as process {}.", shop.pid());
    let before = shop::median(watch(&mut shop, "before", MEASURED_SECONDS)?);
    println!("$ sudo reopt attach -p {}", shop.pid());
    let mut attachment = Attachment::start(sh, &reopt, shop.pid())?;
    watch(&mut shop, "settling", args.settle)?;
    let attached = shop::median(watch(&mut shop, "attached", MEASURED_SECONDS)?);
    println!("^C");
    attachment.interrupt()?;
    let restored = shop::median(watch(&mut shop, "restored", MEASURED_SECONDS)?);

    println!("\nMedian orders a second, with the same answers throughout:");
    for (phase, rate) in [("before", before), ("attached", attached), ("restored", restored)] {
        println!("  {phase:<9}{rate:>8.0}  {:.2}x", rate / before);
    }
    Ok(())
}

/// Prints and returns the throughput of each of the next `seconds`.
fn watch(shop: &mut Shop, phase: &str, seconds: u32) -> Result<Vec<f64>> {
    let second = |_| {
        let rate = shop.throughput(Duration::from_secs(1))?;
        println!("  {phase:<9}{rate:>8.0} orders/s");
        Ok(rate)
    };
    (0..seconds).map(second).collect()
}

/// `reopt attach`, running as root. It ends by itself when its target does.
struct Attachment<'a> {
    sh: &'a Shell,
    /// `sudo`, or `reopt` itself.
    child: Child,
    reopt_pid: String,
}

impl<'a> Attachment<'a> {
    fn start(sh: &'a Shell, reopt: &Path, target: u32) -> Result<Self> {
        // Whether sudo passes a signal on depends on who sent it, so learn the ID of reopt's own process.
        let script = r#"echo $$; exec "$0" attach -p "$1" >&2"#;
        let (sudo, target) = (host::sudo(sh)?, target.to_string());
        let command = cmd!(sh, "env {sudo...} sh -c {script} {reopt} {target}");
        let mut child = Command::from(command).stdout(Stdio::piped()).spawn().context("cannot start reopt")?;
        let mut reopt_pid = String::new();
        BufReader::new(child.stdout.take().context("reopt has no output")?).read_line(&mut reopt_pid)?;
        Ok(Self { sh, child, reopt_pid: reopt_pid.trim().to_owned() })
    }

    fn interrupt(&mut self) -> Result<()> {
        if let Some(status) = self.child.try_wait()? {
            bail!("reopt ended early, with {status}");
        }
        let (sudo, script) = (host::sudo(self.sh)?, format!("kill -INT {}", self.reopt_pid));
        cmd!(self.sh, "env {sudo...} sh -c {script}").quiet().run()?;
        let status = self.child.wait()?;
        ensure!(status.success(), "reopt ended with {status}");
        Ok(())
    }
}
