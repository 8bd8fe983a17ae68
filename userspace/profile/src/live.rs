//! Following a running `reopt attach`.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::{Error, Profile};

/// The profile of a process that `reopt attach` is working on. Its answers may change between calls.
///
/// ```no_run
/// let mut live = reopt_profile::Live::open(4242)?;
/// println!("{} block executions so far", live.profile()?.summary().total);
/// # Ok::<(), reopt_profile::Error>(())
/// ```
#[derive(Debug)]
pub struct Live {
    pid: u32,
    stamp: Stamp,
    profile: Profile,
}

/// Tells one snapshot from the next: inode, size and modification time.
type Stamp = (u64, u64, i64, i64);

impl Live {
    /// Where `reopt attach` publishes its snapshots of process `pid`.
    #[doc(hidden)]
    pub fn path(pid: u32) -> PathBuf {
        match fs::metadata("/proc/self").map_or(0, |own| own.uid()) {
            0 => format!("/run/reopt/{pid}.profile").into(),
            user => format!("/tmp/reopt-{user}/{pid}.profile").into(),
        }
    }

    /// The file that `reopt attach` keeps locked while the snapshot at `path` is its own.
    #[doc(hidden)]
    pub fn lock_path(path: &Path) -> PathBuf {
        path.with_extension("live")
    }

    /// Starts following process `pid`.
    ///
    /// # Errors
    ///
    /// Nothing is attached to it as this user, or the snapshot cannot be read.
    pub fn open(pid: u32) -> Result<Self, Error> {
        Ok(Live { pid, stamp: stamp(pid)?, profile: Profile::load(Self::path(pid))? })
    }

    /// The newest snapshot. Each is consistent in itself, but a [`ModuleId`](crate::ModuleId) holds only within one.
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open), once `reopt` has detached or the process has ended.
    pub fn profile(&mut self) -> Result<&Profile, Error> {
        if stamp(self.pid)? != self.stamp {
            *self = Self::open(self.pid)?;
        }
        Ok(&self.profile)
    }
}

fn stamp(pid: u32) -> Result<Stamp, Error> {
    let path = Live::path(pid);
    let is_locked = || fs::File::open(Live::lock_path(&path)).is_ok_and(|lock| lock.try_lock_shared().is_err());
    match fs::metadata(&path) {
        Ok(_) if !is_locked() => Err(Error::NotAttached(pid)),
        Ok(file) => Ok((file.ino(), file.size(), file.mtime(), file.mtime_nsec())),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Err(Error::NotAttached(pid)),
        Err(cause) => Err(Error::Io { path, cause }),
    }
}
