//! Builds and drives `xtask/shop`, an order-entry workload on SQLite.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::host;

/// Short, so that two shops that take turns meet the same drift in the machine's speed.
const TURN: Duration = Duration::from_millis(100);

/// Builds the shop with `cc` compiling SQLite, in a folder of its own for each `variant`. Returns the program.
pub fn build(sh: &Shell, variant: &str, cc: &str, rustc_args: &[String]) -> Result<PathBuf> {
    let dir = host::target_dir().join("shop").join(variant);
    let manifest = "xtask/shop/Cargo.toml";
    cmd!(sh, "cargo rustc --release --locked --manifest-path {manifest} --target-dir {dir} -- {rustc_args...}")
        .env("CC", cc)
        .run()?;
    Ok(dir.join("release/shop"))
}

/// A running shop. Dropping it ends the process.
pub struct Shop {
    child: Child,
    replies: BufReader<ChildStdout>,
    /// Of the first round's query results. Every later round must match it.
    digest: String,
}

impl Shop {
    pub fn start(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot start {command:?}"))?;
        let replies = BufReader::new(child.stdout.take().context("the shop has no output")?);
        let mut shop = Self { child, replies, digest: String::new() };
        shop.digest = shop.round()?.1;
        Ok(shop)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Serves whole rounds for a turn or a little longer, and returns orders per second.
    pub fn throughput(&mut self) -> Result<f64> {
        let (start, mut total) = (Instant::now(), 0);
        while start.elapsed() < TURN {
            let (orders, digest) = self.round()?;
            ensure!(digest == self.digest, "the shop's answers changed: digest {digest}, was {}", self.digest);
            total += orders;
        }
        Ok(f64::from(total) / start.elapsed().as_secs_f64())
    }

    fn round(&mut self) -> Result<(u32, String)> {
        writeln!(self.child.stdin.as_ref().context("the shop has no input")?).context("the shop has died")?;
        let mut reply = String::new();
        self.replies.read_line(&mut reply)?;
        let (orders, digest) = reply.trim().split_once(' ').context("the shop has died")?;
        Ok((orders.parse()?, digest.to_owned()))
    }
}

impl Drop for Shop {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The orders per second of two shops, in each of their turns.
#[derive(Default)]
pub struct Comparison(pub Vec<[f64; 2]>);

impl Comparison {
    pub fn measure(baseline: &mut Shop, subject: &mut Shop, turns: u32) -> Result<Self> {
        ensure!(baseline.digest == subject.digest, "the two shops give different answers");
        (0..turns).map(|_| Ok([baseline.throughput()?, subject.throughput()?])).collect::<Result<_>>().map(Self)
    }

    pub fn speed_up(&self) -> f64 {
        super::race::median(self.0.iter().map(|[baseline, subject]| subject / baseline))
    }
}
