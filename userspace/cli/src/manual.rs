//! `reopt completions` and `reopt manual`, which are both made from the definitions of the arguments.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct Completions {
    shell: Shell,
}

#[derive(clap::Args)]
pub struct Manual {
    /// Where to write reopt.1 and a page for each command
    folder: PathBuf,
}

pub fn completions(mut command: clap::Command, arguments: &Completions) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "reopt", &mut script);
    crate::status::print(String::from_utf8_lossy(&script).trim_end()).map(|()| ExitCode::SUCCESS)
}

pub fn pages(command: clap::Command, Manual { folder }: &Manual) -> Result<ExitCode> {
    let written = std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(command, folder));
    written.map(|()| ExitCode::SUCCESS).map_err(|error| anyhow!("{}: {error}", folder.display()))
}
