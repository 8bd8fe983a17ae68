//! `reopt detach`

use std::io::Write;
use std::process::ExitCode;

use crate::family::{Chosen, Selectors};
use crate::units::count;

#[derive(clap::Args)]
#[command(mut_group("who", |group| group.required(true)))]
pub struct Arguments {
    #[command(flatten)]
    selectors: Selectors,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let result = match arguments.selectors.required()? {
        Chosen::One(pid) => match reopt_controller::detach(pid)? {
            0 => format!("Process {pid} has no patches to remove."),
            patches => format!("Restored process {pid}: removed {}.", count(patches, "patch")),
        },
        Chosen::Many(rule) => match reopt_controller::family::detach(rule)? {
            (0, _) => "No matching process has patches to remove.".to_owned(),
            (processes, patches) => {
                format!("Restored {}: removed {}.", count(processes, "process"), count(patches, "patch"))
            }
        },
    };
    writeln!(std::io::stdout(), "{result}")?;
    Ok(ExitCode::SUCCESS)
}
