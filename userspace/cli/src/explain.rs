//! `reopt explain`

mod dot;
mod places;
mod text;
mod view;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::ensure;
use places::Places;
use reopt_controller::explain::Explanation;
use view::View;

#[derive(clap::Args)]
pub struct Arguments {
    /// A process that `reopt attach` is optimizing, or has left optimized
    #[arg(short, long, value_parser = clap::value_parser!(i32).range(1..))]
    pid: i32,
    /// Show only this function, with the code of all its hot loops: a name, or FILE+0xADDRESS
    function: Option<String>,
    #[arg(short, long, value_enum, default_value_t = Format::Text)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    /// For Graphviz
    Dot,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let explanation = Explanation::of(arguments.pid)?;
    let places = Places::new(&explanation);
    let functions = arguments.function.as_deref().map(|name| places.functions_called(name));
    if let (Some(name), Some(functions)) = (&arguments.function, &functions) {
        ensure!(!functions.is_empty(), "process {} has no function `{}`", arguments.pid, name.escape_debug());
    }
    let is_wanted = |at: u64| functions.as_ref().is_none_or(|ranges| ranges.iter().any(|range| range.contains(&at)));
    let loops = explanation.decisions.loops.iter().filter(|found| is_wanted(found.header()));
    let views = loops.map(|found| View::new(&explanation, &places, found)).collect::<Result<Vec<_>, _>>()?;
    let output = match (arguments.format, &functions) {
        (Format::Dot, _) => dot::graph(&views)?,
        (Format::Text, None) => text::process(&explanation, &places, &views)?,
        (Format::Text, Some(functions)) => text::functions(&explanation, &places, functions, &views)?,
    };
    match io::stdout().write_all(output.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}
