//! The folder for journals, which nobody else may write to.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::PathBuf;

use crate::error::{Error, Result};

/// It is emptied by a reboot, as the processes that it describes are.
pub(crate) fn path() -> PathBuf {
    match reopt_process::effective_user() {
        0 => "/run/reopt".into(),
        user => format!("/tmp/reopt-{user}").into(),
    }
}

/// Creates the folder if need be, and checks it.
pub(crate) fn create() -> io::Result<PathBuf> {
    let path = path();
    if let Err(error) = DirBuilder::new().mode(0o700).create(&path)
        && error.kind() != io::ErrorKind::AlreadyExists
    {
        return Err(error);
    }
    let found = fs::symlink_metadata(&path)?;
    if found.is_dir() && found.uid() == reopt_process::effective_user() && found.mode() & 0o022 == 0 {
        // Its files hold other processes' addresses, and the kubelet makes a host's folder readable to all.
        if found.mode() & 0o077 != 0 {
            fs::set_permissions(&path, fs::Permissions::from_mode(0o700))?;
        }
        return Ok(path);
    }
    Err(io::Error::other("the state folder must be a folder that this user owns and nobody else can write to"))
}

/// Like [`create`], with an error that names the folder.
pub fn ensure() -> Result<PathBuf> {
    create().map_err(|source| Error::State { path: path(), source })
}
