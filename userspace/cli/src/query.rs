//! `reopt query`

use std::path::Path;

use anyhow::{Result, bail};
use clap::error::ErrorKind;
use reopt_export::input::Input;
use reopt_export::query::Query;
use reopt_profile::Live;

use crate::profile_io::{self, ModuleArgs};

#[derive(clap::Args)]
#[command(override_usage = "reopt query [OPTIONS] <FILE> <PLACE>...\n       reopt query [OPTIONS] -p <PID> <PLACE>...")]
pub struct Arguments {
    /// The profile, unless there is -p, then places: 0xADDRESS as in the ELF file, FUNCTION, FUNCTION+0xOFFSET or
    /// SOURCE:LINE
    #[arg(required = true, value_name = "FILE|PLACE")]
    words: Vec<String>,
    /// Ask the `reopt attach` that is running on this process
    #[arg(short, long)]
    pid: Option<u32>,
    /// Judge hot and cold at this percentile [default: hot at 99, cold at 99.9999]
    #[arg(long, value_name = "PERCENT", value_parser = parts_per_million)]
    percentile: Option<u32>,
    /// Write JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    modules: ModuleArgs,
}

fn parts_per_million(percent: &str) -> Result<u32, &'static str> {
    let parts = percent.trim_end_matches('%').parse::<f64>().ok().map(|percent| (percent * 10_000.0).round() as u32);
    parts.filter(|parts| (1..1_000_000).contains(parts)).ok_or("expected a number above 0 and up to 99.9999")
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (mut live, saved);
    let (profile, places) = match (arguments.pid, &arguments.words[..]) {
        (Some(pid), places) => {
            live = Live::open(pid)?;
            (live.profile()?, places)
        }
        (None, [file, places @ ..]) if !places.is_empty() => {
            saved = Input::open(Path::new(file))?;
            let Input::Native(profile) = &saved else {
                bail!("{file} is an LLVM profile, which has no addresses to query; use `reopt report`");
            };
            (profile, places)
        }
        _ => clap::Error::raw(ErrorKind::TooFewValues, "give a profile and a place, or -p PID and a place\n").exit(),
    };
    let symbols = arguments.modules.symbols(profile)?;
    let query = Query::new(&symbols, arguments.percentile);
    let mut answers = Vec::new();
    for place in places {
        answers.extend(query.ask(place, arguments.modules.module.as_deref())?);
    }
    let text = match arguments.json {
        true => serde_json::to_string_pretty(&answers)? + "\n",
        false => answers.iter().map(ToString::to_string).collect(),
    };
    profile_io::emit(None, text.as_bytes())
}
