//! `reopt report`

use std::path::PathBuf;

use anyhow::Result;
use reopt_export::input::Input;
use reopt_export::report::{self, Report};

use crate::profile_io::{self, ModuleArgs};

#[derive(clap::Args)]
pub struct Arguments {
    /// A reopt profile, or an LLVM text profile
    file: PathBuf,
    /// How many functions to list
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20, conflicts_with = "html")]
    top: usize,
    /// Write JSON
    #[arg(long)]
    json: bool,
    /// Write one self-contained page, with every function, a flame graph and annotated code
    #[arg(long, conflicts_with = "json")]
    html: bool,
    /// Where to write [default: standard output]
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    #[command(flatten)]
    modules: ModuleArgs,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    profile_io::protect(&arguments.file, arguments.output.as_deref())?;
    let title = arguments.file.file_name().unwrap_or_default().to_string_lossy();
    let format = |report: Report| match arguments.json {
        true => serde_json::to_string_pretty(&report).map(|json| json + "\n"),
        false => Ok(report.to_string()),
    };
    let text = match Input::open(&arguments.file)? {
        Input::Llvm(profile) if arguments.html => report::page_of_text(&profile, &title),
        Input::Llvm(profile) => format(Report::of_text(&profile, arguments.top))?,
        Input::Native(profile) => {
            let symbols = arguments.modules.symbols(&profile)?;
            let only = arguments.modules.only(&symbols)?;
            let text = match arguments.html {
                true => report::page(&symbols, only, &title),
                false => format(Report::of(&symbols, only, arguments.top))?,
            };
            profile_io::warn(&symbols);
            text
        }
    };
    profile_io::emit(arguments.output.as_deref(), text.as_bytes())
}
