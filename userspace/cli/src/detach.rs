//! `reopt detach`

use std::io::Write;
use std::process::ExitCode;

use crate::units::count;

#[derive(clap::Args)]
pub struct Arguments {
    /// The process to restore
    #[arg(short, long, value_parser = clap::value_parser!(i32).range(1..))]
    pid: i32,
}

pub fn run(&Arguments { pid }: &Arguments) -> anyhow::Result<ExitCode> {
    let result = match reopt_controller::detach(pid)? {
        0 => format!("Process {pid} has no patches to remove."),
        patches => format!("Restored process {pid}: removed {}.", count(patches, "patch")),
    };
    writeln!(std::io::stdout(), "{result}")?;
    Ok(ExitCode::SUCCESS)
}
