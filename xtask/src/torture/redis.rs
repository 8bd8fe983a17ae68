//! Redis running transfers between accounts, while it forks to save in the background several times a second.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use xshell::{Shell, cmd};

use super::{Starter, Workload};
use crate::job::{Job, ask};
use crate::packages;

/// Each balance is kept twice. An error ends the benchmark.
const TRANSFER: &str = "for account, amount in pairs({['a' .. ARGV[1]] = 7, ['b' .. ARGV[2]] = -7}) do
    local balance = redis.call('hincrby', 'balances', account, amount)
    assert(balance == tonumber(redis.call('zincrby', 'ranks', amount, account)))
end";
const BALANCED: &str = "local sum = 0
for _, balance in ipairs(redis.call('hvals', 'balances')) do sum = sum + balance end
return sum == 0 and redis.call('hlen', 'balances') > 0";

pub fn prepare(sh: &Shell) -> Result<Starter<'_>> {
    // It has no service, and its redis-check-rdb is the server under another name.
    packages::install(sh, &["redis-tools"])?;
    Ok(Box::new(move |dir, _| Ok(Box::new(Redis::start(sh, dir)?))))
}

struct Redis<'a> {
    sh: &'a Shell,
    dir: PathBuf,
    benchmark: Job,
    saver: Job,
    server: Job,
}

fn call(sh: &Shell, dir: &Path, words: &[&str]) -> Result<String> {
    ask(cmd!(sh, "redis-cli -e -s {dir}/socket {words...}"), dir)
}

impl<'a> Redis<'a> {
    fn start(sh: &'a Shell, dir: &Path) -> Result<Self> {
        let start = |mut command: Command, log: &str| Job::start(&mut command, &dir.join(log), Signal::SIGKILL);
        let options = ["--port", "0", "--hz", "100", "--save", "", "--enable-debug-command", "yes"];
        let mut command = Command::from(cmd!(sh, "redis-check-rdb {options...} --dir {dir} --unixsocket {dir}/socket"));
        command.arg0("redis-server");
        let mut server = start(command, "server.log")?;
        server.wait_for("it takes commands", |_| call(sh, dir, &["ping"]).ok())?;
        let script = call(sh, dir, &["script", "load", TRANSFER])?;
        let transfer = ["evalsha", &script, "0", "__rand_int__", "__rand_int__"];
        let benchmark = cmd!(sh, "redis-benchmark -s {dir}/socket -q -l -c 2 -P 32 -r 2000 {transfer...}");
        let benchmark = start(benchmark.into(), "benchmark.log")?;
        let saver = start(cmd!(sh, "redis-cli -s {dir}/socket -r -1 -i 0.1 bgsave").into(), "saver.log")?;
        Ok(Self { sh, dir: dir.into(), benchmark, saver, server })
    }
}

impl Workload for Redis<'_> {
    fn target(&mut self) -> Result<u32> {
        [&mut self.server, &mut self.benchmark, &mut self.saver].into_iter().try_for_each(Job::ensure_alive)?;
        Ok(self.server.pid())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.target()?;
        let call = |words: &[&str]| call(self.sh, &self.dir, words);
        let before = call(&["debug", "digest"]).context("the server takes no commands")?;
        self.benchmark
            .wait_for("another transfer", |_| call(&["debug", "digest"]).ok().filter(|now| *now != before))?;
        let saves = self.server.log().matches("Background saving terminated with success").count();
        self.server.wait_for("another save", |server| {
            (server.log().matches("Background saving terminated with success").count() > saves).then_some(())
        })?;
        self.saver.kill()?;
        self.benchmark.kill()?;
        ensure!(call(&["eval", BALANCED, "0"])? == "1", "the balances do not add up");
        call(&["debug", "reload", "nosave"])?;
        ensure!(call(&["eval", BALANCED, "0"])? == "1", "the balances in the last background save do not add up");
        self.server.ensure_log_lacks(&["BUG REPORT", "terminated by signal", "saving error"])?;
        self.server.signal(Signal::SIGTERM)?;
        self.server.wait_for_success()
    }
}
