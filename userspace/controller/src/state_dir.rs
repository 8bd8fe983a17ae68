//! The folder for journals, which nobody else may write to.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use crate::error::{Error, Result};

/// Creates the folder if need be. It is emptied by a reboot, as the processes that it describes are.
pub(crate) fn ensure() -> Result<PathBuf> {
    let user = reopt_process::effective_user();
    let path = PathBuf::from(if user == 0 { "/run/reopt".to_owned() } else { format!("/tmp/reopt-{user}") });
    let check = || {
        if let Err(error) = DirBuilder::new().mode(0o700).create(&path)
            && error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(error);
        }
        let found = fs::symlink_metadata(&path)?;
        if found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0 {
            return Ok(());
        }
        Err(io::Error::other("it must be a folder that this user owns and nobody else can write to"))
    };
    check().map_err(|source| Error::State { path: path.clone(), source })?;
    Ok(path)
}
