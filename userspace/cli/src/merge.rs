//! `reopt merge`

use std::num::NonZeroU64;
use std::path::PathBuf;

use anyhow::Result;
use reopt_export::input::Input;

#[derive(clap::Args)]
pub struct Arguments {
    /// reopt profiles, or LLVM text profiles
    #[arg(required_unless_present = "weighted")]
    files: Vec<PathBuf>,
    /// A profile whose counts are multiplied by WEIGHT. May be repeated
    #[arg(short, long, value_name = "WEIGHT,FILE", value_parser = weighted)]
    weighted: Vec<(PathBuf, NonZeroU64)>,
    /// Where to write the sum, in the format of the inputs. May be one of them
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
}

fn weighted(text: &str) -> Result<(PathBuf, NonZeroU64), &'static str> {
    let parsed = text.split_once(',').and_then(|(weight, file)| Some((file.into(), weight.parse().ok()?)));
    parsed.ok_or("expected a whole number above zero, a comma and a file, as in 3,monday.profile")
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let plain = arguments.files.iter().map(|file| (file.as_path(), NonZeroU64::MIN));
    let weighted = arguments.weighted.iter().map(|(file, weight)| (file.as_path(), *weight));
    Input::merge(plain.chain(weighted))?.save(&arguments.output)
}
