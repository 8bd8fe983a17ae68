//! `reopt perf-map`

use std::process::ExitCode;

use anyhow::{Result, anyhow};

#[derive(clap::Args)]
pub struct Arguments {
    /// The process whose cache to name
    #[arg(short, long, value_parser = clap::value_parser!(i32).range(1..))]
    pid: i32,
}

pub fn run(&Arguments { pid }: &Arguments) -> Result<ExitCode> {
    let path = reopt_controller::write_perf_map(pid)?.ok_or_else(|| anyhow!("process {pid} has no code cache"))?;
    crate::status::print(&path.display().to_string()).map(|()| ExitCode::SUCCESS)
}
