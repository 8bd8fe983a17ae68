//! `reopt export`

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use reopt_export::input::Input;
use reopt_export::llvm::{self, TextProfile};
use reopt_export::stacks::Stacks;
use reopt_export::{bolt, lcov, pprof};
use reopt_profile::{Kind, Profile};

use crate::profile_io::{self, ModuleArgs};
use crate::say;

#[derive(clap::Args)]
pub struct Arguments {
    /// A reopt profile, or an LLVM text profile
    file: PathBuf,
    #[arg(short, long)]
    format: Format,
    /// Where to write [default: standard output]
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Put receiver types into an LLVM profile. Needs LLVM 22 to read
    #[arg(long)]
    vtables: bool,
    #[command(flatten)]
    modules: ModuleArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// Text sample profile, for clang -fprofile-sample-use
    Llvm,
    /// The same with calling contexts
    LlvmCs,
    /// Pre-aggregated profile, for perf2bolt --pa
    Bolt,
    /// Function, line and branch coverage, for genhtml
    Lcov,
    /// Stacks, for pprof
    Pprof,
    /// Stacks, one a line
    Folded,
    /// Stacks, as an SVG image
    Flamegraph,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    profile_io::protect(&arguments.file, arguments.output.as_deref())?;
    let to_terminal = arguments.output.is_none() && io::stdout().is_terminal();
    ensure!(arguments.format != Format::Pprof || !to_terminal, "the pprof format is binary; name a file with -o");
    let data = match Input::open(&arguments.file)? {
        Input::Native(profile) => convert(arguments, &profile)?,
        Input::Llvm(profile) => convert_text(arguments, &profile)?,
    };
    profile_io::emit(arguments.output.as_deref(), &data)
}

fn convert(arguments: &Arguments, profile: &Profile) -> Result<Vec<u8>> {
    let symbols = arguments.modules.symbols(profile)?;
    let module = || symbols.select(arguments.modules.module.as_deref());
    let data = match arguments.format {
        Format::Llvm | Format::LlvmCs => {
            let options = llvm::Options { contexts: arguments.format == Format::LlvmCs, vtables: arguments.vtables };
            bytes(&llvm::generate(&symbols, module()?, options)?)?
        }
        Format::Bolt => {
            let text = bolt::export(&symbols, module()?)?;
            if profile.kind != Kind::Instrumented {
                say("this profile has samples and no branches, so perf2bolt needs -ba to read it");
            }
            text.into()
        }
        Format::Lcov => {
            let coverage = lcov::export(&symbols, module()?)?;
            if coverage.unknown_functions > 0 {
                say(format_args!("{} functions were not counted and are left out", coverage.unknown_functions));
            }
            if profile.duty_cycle.is_some_and(|share| share < 1.0) {
                say("code that ran only between bursts shows as zero; record with --exact for coverage");
            }
            coverage.to_lcov()?.into()
        }
        Format::Pprof => pprof::export(&symbols, arguments.modules.only(&symbols)?)?,
        Format::Folded | Format::Flamegraph => {
            draw(arguments, &Stacks::of(&symbols, arguments.modules.only(&symbols)?))?
        }
    };
    profile_io::warn(&symbols);
    Ok(data)
}

fn convert_text(arguments: &Arguments, profile: &TextProfile) -> Result<Vec<u8>> {
    match arguments.format {
        Format::Llvm => bytes(&profile.flattened()),
        Format::LlvmCs if profile.has_contexts => bytes(profile),
        Format::LlvmCs => bail!("{} has no calling contexts; use -f llvm", arguments.file.display()),
        Format::Folded | Format::Flamegraph => draw(arguments, &Stacks::of_text(profile)),
        _ => bail!("{} is an LLVM profile, which has no addresses to export in this format", arguments.file.display()),
    }
}

fn bytes(profile: &TextProfile) -> Result<Vec<u8>> {
    let mut data = Vec::new();
    profile.write(&mut data)?;
    Ok(data)
}

fn draw(arguments: &Arguments, stacks: &Stacks) -> Result<Vec<u8>> {
    match arguments.format {
        Format::Folded => Ok(stacks.to_folded()?.into()),
        _ => stacks.to_svg(&arguments.file.file_name().unwrap_or_default().to_string_lossy()),
    }
}
