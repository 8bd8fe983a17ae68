//! `cargo xtask demo`: shows the speed of the distribution's SQLite before, while and after `reopt` is attached.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use xshell::{Shell, cmd};

use crate::bench::race::{self, Runner, median};
use crate::bench::workloads::Workload;
use crate::host;

const BEFORE_SECONDS: u32 = 2;
const MEASURED_SECONDS: u32 = 5;
const TURNS_OF_A_SECOND: Duration = Duration::from_millis(500);

/// Build reopt, start the distribution's SQLite, attach to it, and show its speed
#[derive(clap::Args)]
pub struct Args {
    /// Seconds that reopt gets to optimize before the speed is measured again
    #[arg(long, default_value_t = 10)]
    settle: u32,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    let (program, reopt, scratch) = (Workload::Sqlite.stock(sh)?, host::build_reopt(sh)?, sh.create_temp_dir()?);
    if let Some(sudo) = host::sudo(sh)? {
        // Ask for the password now, and not in the middle of the figures.
        cmd!(sh, "{sudo} true").run()?;
    }

    let start = || Runner::start(Workload::Sqlite.program(sh, &program, scratch.path())?);
    let mut pair = [start()?, start()?];
    let target = pair[1].pid();
    println!("\n{}, from the distribution's package, is answering queries as process {target}.", program.display());
    println!("An untouched twin takes turns with it. Each line is one second, and its speed over the twin's.\n");
    let before = watch(&mut pair, "before", BEFORE_SECONDS)?;
    println!("$ sudo reopt attach -p {target}");
    let mut attachment = Attachment::start(sh, &reopt, target)?;
    watch(&mut pair, "settling", args.settle)?;
    let attached = watch(&mut pair, "attached", MEASURED_SECONDS)?;
    println!("^C");
    attachment.interrupt()?;
    let restored = watch(&mut pair, "restored", BEFORE_SECONDS)?;
    println!(
        "\nThe answers were the same throughout. The speed was {before:.2}x before, and {restored:.2}x afterwards."
    );
    println!("With reopt attached it was {attached:.2}x.");
    Ok(())
}

/// Prints the speed in each of the next `seconds`, and returns the median.
fn watch(pair: &mut [Runner; 2], phase: &str, seconds: u32) -> Result<f64> {
    let second =
        |_| race::measure(pair, TURNS_OF_A_SECOND).map(|it| it[0]).inspect(|it| println!("  {phase:<10}{it:.2}x"));
    (0..seconds).map(second).collect::<Result<Vec<f64>>>().map(median)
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
