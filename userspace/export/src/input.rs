//! Opens and adds up profiles of either kind: reopt's own, and LLVM's text form.

use std::fs::File;
use std::io::{BufReader, Read};
use std::num::NonZeroU64;
use std::path::Path;

use anyhow::{Context, Result, bail};
use reopt_profile::{Profile, decoded, replace_file};

use crate::llvm::TextProfile;

/// This much tells the two kinds apart.
const START_BYTES: u64 = 4096;

/// A profile that was read from a file.
pub enum Input {
    Native(Profile),
    Llvm(TextProfile),
}

impl Input {
    pub fn open(path: &Path) -> Result<Input> {
        let name = || path.display().to_string();
        let (mut file, mut start, mut text) = (File::open(path).with_context(name)?, Vec::new(), Vec::new());
        file.by_ref().take(START_BYTES).read_to_end(&mut start).with_context(name)?;
        decoded(&start[..]).read_to_end(&mut text).with_context(name)?;
        let whole = start.chain(file);
        // No function's name starts with a brace.
        Ok(match text.trim_ascii_start().starts_with(b"{") {
            true => Input::Native(Profile::read(BufReader::new(whole), path)?),
            false => Input::Llvm(TextProfile::read(decoded(whole), path)?),
        })
    }

    /// Adds up files with their weights. Only the result and one file are in memory at a time.
    pub fn merge<'a>(files: impl IntoIterator<Item = (&'a Path, NonZeroU64)>) -> Result<Input> {
        let mut total = None;
        for (path, weight) in files {
            let input = Input::open(path)?;
            let total = total.get_or_insert_with(|| match &input {
                Input::Native(profile) => Input::Native(Profile::new(profile.kind)),
                Input::Llvm(_) => Input::Llvm(TextProfile::default()),
            });
            total.add(&input, weight).with_context(|| path.display().to_string())?;
        }
        total.context("there is no profile to merge")
    }

    fn add(&mut self, other: &Input, weight: NonZeroU64) -> Result<()> {
        match (self, other) {
            (Input::Native(total), Input::Native(other)) => Ok(total.merge(other, weight)?),
            (Input::Llvm(total), Input::Llvm(other)) => total.merge(other, weight.get()),
            _ => bail!("cannot merge reopt profiles with LLVM ones; convert them first with `reopt export -f llvm`"),
        }
    }

    /// Writes the profile in the form that it was read in.
    pub fn save(&self, path: &Path) -> Result<()> {
        match self {
            Input::Native(profile) => Ok(profile.save(path)?),
            Input::Llvm(profile) => {
                replace_file(path, |output| profile.write(output)).with_context(|| path.display().to_string())
            }
        }
    }
}
