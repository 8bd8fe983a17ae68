//! `reopt gdb`: gdb, with a script that teaches it the cache's frames.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Result, anyhow};

const SCRIPT: &str = include_str!("gdb/reopt_gdb.py");
/// The script travels in the environment, so there is no file to trust or to remove.
const LOAD: &str = "python import os; exec(os.environ.pop('REOPT_GDB_SCRIPT'), {'__name__': 'reopt_gdb'})";

#[derive(clap::Args)]
pub struct Arguments {
    /// For gdb, such as `-p PID` or `PROGRAM CORE`
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let mut gdb = Command::new("gdb");
    gdb.env("REOPT_GDB_SCRIPT", SCRIPT).args(["-iex", LOAD, "-ex", "reopt-cache"]).args(&arguments.arguments);
    Err(anyhow!("cannot run gdb: {}; install one that has Python", gdb.exec()))
}
