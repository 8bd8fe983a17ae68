//! `reopt detach`

use std::io::Write;
use std::process::ExitCode;

use crate::agent::control;
use crate::family::{Chosen, Selectors};
use crate::units::count;

#[derive(clap::Args)]
#[command(mut_group("who", |group| group.required(true)))]
pub struct Arguments {
    #[command(flatten)]
    selectors: Selectors,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let chosen = arguments.selectors.required()?;
    let taken = control::lease(|| chosen.processes(), true)?.taken;
    if taken > 0 {
        let processes = count(taken, "process");
        writeln!(
            std::io::stdout(),
            "The agent has let go of {processes}, and will not touch them until it is reloaded."
        )?;
    }
    let result = match chosen {
        Chosen::One(pid) => match reopt_controller::detach(pid)? {
            0 if taken > 0 => return Ok(ExitCode::SUCCESS),
            0 => format!("Process {pid} has no patches to remove."),
            patches => format!("Restored process {pid}: removed {}.", count(patches, "patch")),
        },
        Chosen::Many(rule) => match reopt_controller::family::detach(*rule)? {
            (0, _) if taken > 0 => return Ok(ExitCode::SUCCESS),
            (0, _) => "No matching process has patches to remove.".to_owned(),
            (processes, patches) => {
                format!("Restored {}: removed {}.", count(processes, "process"), count(patches, "patch"))
            }
        },
    };
    writeln!(std::io::stdout(), "{result}")?;
    Ok(ExitCode::SUCCESS)
}
