//! Workloads that are one process. Each prints `ready`, works and checks its results until its input ends, and then
//! prints `passed`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use xshell::{Shell, cmd};

use super::{Starter, Workload};
use crate::job::Job;
use crate::{host, packages};

fn source(name: &str) -> PathBuf {
    host::root().join("xtask/src/torture/programs").join(name)
}

pub fn python(sh: &Shell) -> Result<Starter<'_>> {
    packages::install(sh, &[format!("lib{}-testsuite", python_name(sh)?)])?;
    Ok(starter(vec!["/usr/bin/python3".into(), "-B".into(), source("regression.py").into()]))
}

/// Such as `python3.11`.
fn python_name(sh: &Shell) -> Result<String> {
    packages::install(sh, &["python3"])?;
    Ok(std::fs::read_link("/usr/bin/python3")?.to_string_lossy().into_owned())
}

pub fn rust<'a>(sh: &'a Shell, dir: &Path) -> Result<Starter<'a>> {
    let (source, program) = (source("panics.rs"), dir.join("panics"));
    cmd!(sh, "rustc --edition=2024 -O -Dwarnings -Cstrip=symbols {source} -o {program}").quiet().run()?;
    Ok(starter(vec![program.into()]))
}

pub fn go<'a>(sh: &'a Shell, dir: &Path) -> Result<Starter<'a>> {
    packages::install(sh, &["golang-go"])?;
    let (source, program) = (source("trees.go"), dir.join("trees"));
    let _cache = sh.push_env("GOCACHE", dir.join("cache"));
    cmd!(sh, "go build -o {program} {source}").quiet().run()?;
    Ok(starter(vec![program.into()]))
}

pub fn java<'a>(sh: &'a Shell, dir: &Path) -> Result<Starter<'a>> {
    if !host::has_program("javac") {
        packages::install(sh, &["default-jdk-headless"])?;
    }
    let source = source("Trees.java");
    cmd!(sh, "javac -Xlint:all -Werror -d {dir} {source}").quiet().run()?;
    Ok(starter(vec!["java".into(), "-Xmx64m".into(), "-cp".into(), dir.into(), "Trees".into()]))
}

pub fn node(sh: &Shell) -> Result<Starter<'_>> {
    packages::install(sh, &["nodejs"])?;
    Ok(starter(vec!["node".into(), source("trees.js").into()]))
}

/// The seed is the last argument.
fn starter<'a>(argv: Vec<OsString>) -> Starter<'a> {
    Box::new(move |dir, seed| {
        let mut command = Command::new(&argv[0]);
        command.args(&argv[1..]).arg(seed.to_string()).current_dir(dir);
        let mut job = Job::start(&mut command, &dir.join("program.log"), Signal::SIGKILL)?;
        job.wait_for("it is ready", |job| job.log().contains("ready").then_some(()))?;
        Ok(Box::new(Standalone(job)))
    })
}

struct Standalone(Job);

impl Workload for Standalone {
    fn target(&mut self) -> Result<u32> {
        self.0.ensure_alive().map(|()| self.0.pid())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.0.wait_for_success()?;
        ensure!(self.0.log().lines().any(|line| line == "passed"), "it has not said that it passed");
        Ok(())
    }
}
