use std::io;
use std::path::PathBuf;

use crate::Kind;

/// Why a profile could not be read, written or merged.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused to read or write a file.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// What the operating system said.
        cause: io::Error,
    },
    /// The file is truncated, damaged, not a profile, or from a newer `reopt`.
    #[error("{}:{line}: {cause}", path.display())]
    #[non_exhaustive]
    Format {
        /// The file.
        path: PathBuf,
        /// The line, counted from 1.
        line: u64,
        /// What is wrong with it.
        cause: String,
    },
    /// No `reopt attach` is publishing a profile of this process.
    #[error("no `reopt attach` of this user is running on process {0}")]
    NotAttached(u32),
    /// Execution counts and timer samples have no common unit.
    #[error("cannot merge {0} and {1} profiles")]
    KindMismatch(Kind, Kind),
}
