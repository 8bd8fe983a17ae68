//! Replacing a file in one step.

use std::fs::{self, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Internal to reopt. Replaces `path` with what `write` produces, or on any failure leaves it as it was.
///
/// Only a regular file is replaced. `reopt` runs as root, so writing through a symbolic link would let a folder's
/// owner choose the victim, and renaming over a device would remove it.
pub fn replace_file(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mode = match fs::symlink_metadata(path) {
        Ok(old) if old.is_file() => old.permissions().mode() & 0o666,
        Ok(old) if old.is_symlink() => return Err(io::Error::other("is a symbolic link; name the file itself")),
        Ok(_) => return Err(io::Error::other("is not a regular file")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => 0o666,
        Err(error) => return Err(error),
    };
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut builder = tempfile::Builder::new();
    let file = builder.prefix(".reopt-").permissions(Permissions::from_mode(mode)).tempfile_in(folder)?;
    let mut output = BufWriter::new(file.as_file());
    write(&mut output)?;
    output.into_inner()?.sync_all()?;
    file.persist(path)?;
    Ok(())
}
