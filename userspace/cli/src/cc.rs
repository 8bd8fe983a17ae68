//! `reopt cc` and `reopt c++`: clang, with a trigger on every loop back-edge. See docs/triggers.md.

mod clang;
mod parts;

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{ExitCode, Stdio};

use anyhow::{Context, Result, anyhow};

use crate::units;
use clang::Clang;
pub use clang::Language;
use parts::Parts;

const PAGE_BYTES: u64 = 4096;
const DEFAULT_CACHE_BYTES: u64 = 1 << 20;
/// Keeps the rest of the text well within reach of 32-bit displacements.
const MAX_CACHE_BYTES: u64 = 256 << 20;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Arguments {
    /// Arguments for clang
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    clang_args: Vec<OsString>,
}

pub fn run(language: Language, arguments: &Arguments) -> Result<ExitCode> {
    // `main` shows one message, so it has to hold the whole chain of causes.
    become_clang(language, &arguments.clang_args).map_err(|error| anyhow!("{error:#}"))?;
    Ok(ExitCode::SUCCESS)
}

/// Replaces this process, so that clang's output, exit status and signals are the caller's to see.
fn become_clang(language: Language, args: &[OsString]) -> Result<()> {
    let cache_bytes = cache_bytes()?;
    let clang = Clang::find()?;
    let parts = Parts::open(&clang)?;
    let plugin = parts.plugin()?;
    // For builds that run opt or the linker themselves.
    match args.iter().find_map(|arg| arg.to_str()?.strip_prefix("-print-file-name=")) {
        Some("reopt-triggers.so") => return print_path(&plugin),
        Some("reopt-runtime.o") => return print_path(&parts.runtime(cache_bytes)?),
        _ => {}
    }

    // Our arguments go first, where no `-x` or `--` of the user's changes their meaning.
    let mut command = clang.command(language);
    let mut plugin_flag = OsString::from("-fpass-plugin=");
    plugin_flag.push(plugin);
    command.arg("--start-no-unused-arguments").arg(plugin_flag);
    // Only LLVM's own assembler knows the block map's section type.
    if !args.iter().any(|arg| arg == "-fno-integrated-as" || arg == "-no-integrated-as") {
        command.arg(clang.block_map_flag());
    }
    command.arg("--end-no-unused-arguments");
    if links_program(&clang, language, args)? {
        command.arg("-Xlinker").arg(parts.runtime(cache_bytes)?);
    }
    Err(command.args(args).exec()).with_context(|| format!("cannot run {clang}"))
}

fn print_path(path: &Path) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", path.display())?)
}

/// Whether these arguments link an x86-64 executable or shared library. Only the driver knows for certain, since it
/// depends on response files, the kinds of the inputs and hundreds of options.
fn links_program(clang: &Clang, language: Language, args: &[OsString]) -> Result<bool> {
    // The common case needs no second process. In `-Xlinker -c`, the `-c` is not clang's.
    let is_forwarded = |index: usize| index > 0 && args[index - 1].as_encoded_bytes().starts_with(b"-X");
    if args.iter().enumerate().any(|(index, arg)| arg == "-c" && !is_forwarded(index)) {
        return Ok(false);
    }
    let plan = clang.command(language).arg("-###").args(args).stdin(Stdio::null()).output();
    let plan = plan.with_context(|| format!("cannot run {clang}"))?.stderr;
    // A relocatable link is an input to a later one, which adds the runtime.
    let is_partial = |job: &str| [r#" "-r""#, r#" "--relocatable""#].iter().any(|flag| job.contains(flag));
    Ok(String::from_utf8_lossy(&plan).lines().any(|job| job.contains(r#" "-m" "elf_x86_64""#) && !is_partial(job)))
}

fn cache_bytes() -> Result<u64> {
    let Some(text) = env::var_os("REOPT_CACHE_SPACE").filter(|text| !text.is_empty()) else {
        return Ok(DEFAULT_CACHE_BYTES);
    };
    let bytes =
        text.to_str().and_then(|text| units::size(text).ok()).filter(|bytes| (1..=MAX_CACHE_BYTES).contains(bytes));
    let bytes = bytes.with_context(|| {
        format!("REOPT_CACHE_SPACE is {text:?}, but must be a size from 4K to {}M, such as 2M", MAX_CACHE_BYTES >> 20)
    })?;
    Ok(bytes.next_multiple_of(PAGE_BYTES))
}
