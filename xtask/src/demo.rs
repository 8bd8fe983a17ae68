//! `cargo xtask demo`: shows SQLite's throughput before, while and after `reopt` is attached.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use xshell::{Shell, cmd};

use crate::shop::{self, Comparison, Shop};
use crate::{host, packages};

const MEASURED_SECONDS: u32 = 5;
const TURNS_PER_SECOND: u32 = 5;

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

    let mut shops = [Shop::start(&mut Command::new(&program))?, Shop::start(&mut Command::new(&program))?];
    let target = shops[1].pid();
    println!("\nSQLite, built with gcc -O2 and stripped, is taking orders as process {target}.");
    println!("An untouched twin takes turns with it, so that the machine's own drift shows in both.\n");
    println!("  orders a second    twin  target");
    let before = watch(&mut shops, "before", MEASURED_SECONDS)?;
    println!("$ sudo reopt attach -p {target}");
    let mut attachment = Attachment::start(sh, &reopt, target)?;
    watch(&mut shops, "settling", args.settle)?;
    let attached = watch(&mut shops, "attached", MEASURED_SECONDS)?;
    println!("^C");
    attachment.interrupt()?;
    let restored = watch(&mut shops, "restored", MEASURED_SECONDS)?;

    println!("\nMedians, with the same answers throughout:");
    for (phase, comparison) in [("before", before), ("attached", attached), ("restored", restored)] {
        show(phase, &comparison);
    }
    Ok(())
}

/// Prints the throughput in each of the next `seconds`, and returns all their turns.
fn watch([twin, target]: &mut [Shop; 2], phase: &str, seconds: u32) -> Result<Comparison> {
    let mut all = Comparison::default();
    for _ in 0..seconds {
        let second = Comparison::measure(twin, target, TURNS_PER_SECOND)?;
        show(phase, &second);
        all.0.extend(second.0);
    }
    Ok(all)
}

fn show(phase: &str, figures: &Comparison) {
    println!("  {phase:<15}{:>8.0}{:>8.0}   {:.2}x", figures.baseline(), figures.subject(), figures.speed_up());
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
