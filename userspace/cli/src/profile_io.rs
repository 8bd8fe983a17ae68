//! What the subcommands that read profiles share: where symbols come from, and where results go.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use reopt_export::symbols::{Search, Symbols};
use reopt_profile::{ModuleId, Profile, replace_file};

#[derive(clap::Args)]
pub struct ModuleArgs {
    /// The module to use: its path, its file name, or the start of its build ID
    #[arg(short, long, value_name = "NAME")]
    pub module: Option<String>,
    /// A recorded executable or library, or its debug file, that is not where it was. May be repeated
    #[arg(long, value_name = "FILE")]
    binary: Vec<PathBuf>,
    /// A folder of debug files laid out like /usr/lib/debug. May be repeated
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
}

impl ModuleArgs {
    pub fn symbols<'a>(&self, profile: &'a Profile) -> Result<Symbols<'a>> {
        for path in self.binary.iter().chain(&self.debug_dir) {
            fs::metadata(path).with_context(|| path.display().to_string())?;
        }
        Ok(Symbols::new(profile, Search { files: self.binary.clone(), folders: self.debug_dir.clone() }))
    }

    /// The module that was asked for, where the default is all of them.
    pub fn only(&self, symbols: &Symbols) -> Result<Option<ModuleId>> {
        self.module.as_deref().map(|name| symbols.select(Some(name))).transpose()
    }
}

/// Puts an error's file, position and cause on one line.
pub fn finish(outcome: Result<()>) -> Result<ExitCode> {
    outcome.map(|()| ExitCode::SUCCESS).map_err(|error| anyhow!("{error:#}"))
}

/// Says which modules had to be shown without names.
pub fn warn(symbols: &Symbols) {
    symbols.warnings().for_each(crate::say);
}

/// Refuses to replace a profile with something made from it.
pub fn protect(input: &Path, output: Option<&Path>) -> Result<()> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let is_same = identity(input).is_some_and(|input| Some(input) == output.and_then(identity));
    ensure!(!is_same, "{} is the input too; give -o another file", input.display());
    Ok(())
}

/// Writes a finished result to a file in one step, or else to standard output.
pub fn emit(output: Option<&Path>, data: &[u8]) -> Result<()> {
    match output.filter(|path| *path != Path::new("-")) {
        Some(path) => replace_file(path, |file| file.write_all(data)).with_context(|| path.display().to_string()),
        None => match io::stdout().write_all(data).and_then(|()| io::stdout().flush()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            result => result.context("standard output"),
        },
    }
}
