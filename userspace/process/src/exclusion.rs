//! The lock that gives a process one controller, whatever files and network each controller can see.
//!
//! It is a record lock on the file of the process's PID namespace, at the byte that has the process's ID there. All who
//! may trace the process reach that one file, no disk holds it, and the kernel frees the lock when its holder dies.
//!
//! The file cannot be opened for writing, so its locks are shared ones. Each taker sets its own first and then looks for
//! another's, so of two that come at once at least one sees the other.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use nix::fcntl::{FcntlArg, fcntl};

use crate::{Process, ProcessError, Result, path_of, proc_file};

/// How often two that come at once both step back, before they give up.
const ATTEMPTS: u64 = 8;
const CAP_SYS_PTRACE: u32 = 19;

/// By inode. Closing any descriptor of a file frees all our locks on it, so each is opened once.
static NAMESPACES: Mutex<BTreeMap<u64, Namespace>> = Mutex::new(BTreeMap::new());

struct Namespace {
    file: File,
    /// The kernel does not tell our own locks apart.
    held: BTreeSet<i32>,
}

/// While it lives, no other is given out for the same process.
pub struct Exclusion {
    namespace: u64,
    id: i32,
}

fn byte(id: i32, kind: i32) -> libc::flock {
    libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start: id.into(), l_len: 1, l_pid: 0 }
}

impl Namespace {
    fn set(&self, id: i32, kind: i32) -> io::Result<()> {
        Ok(fcntl(&self.file, FcntlArg::F_SETLK(&byte(id, kind))).map(drop)?)
    }

    /// Anyone can lock the file, so the lock of one who could not control a process of this `user` counts for nothing.
    fn has_rival(&self, id: i32, user: u32) -> io::Result<bool> {
        let mut found = byte(id, libc::F_WRLCK);
        fcntl(&self.file, FcntlArg::F_GETLK(&mut found))?;
        let may_trace = |holder: procfs::process::Status| {
            [0, user].contains(&holder.euid) || holder.capeff >> CAP_SYS_PTRACE & 1 == 1
        };
        // A holder outside our PID namespace has the ID 0, and a lock that is no process's has -1.
        Ok(i32::from(found.l_type) != libc::F_UNLCK
            && found.l_pid >= 0
            && proc_file::status(found.l_pid, found.l_pid).is_none_or(may_trace))
    }

    fn take(&mut self, id: i32, user: u32) -> io::Result<bool> {
        for attempt in 1..=ATTEMPTS {
            if self.held.contains(&id) || self.has_rival(id, user)? {
                break;
            }
            self.set(id, libc::F_RDLCK)?;
            let rival = self.has_rival(id, user);
            if let Ok(false) = rival {
                return Ok(self.held.insert(id));
            }
            self.set(id, libc::F_UNLCK).and(rival)?;
            std::thread::sleep(Duration::from_micros(u64::from(std::process::id()) * attempt * 97 % 1000));
        }
        Ok(false)
    }
}

impl Exclusion {
    /// `None` if there is one already, here or in another process.
    pub fn take(process: &Process) -> Result<Option<Self>> {
        let status = process.status().ok_or(ProcessError::Gone)?;
        let id = status.nstgid.and_then(|ids| ids.last().copied()).unwrap_or(process.pid());
        let take = || -> io::Result<Option<Self>> {
            // Closing this kind of descriptor frees no lock.
            let path = format!("/proc/{}/ns/pid", process.pid());
            let pinned = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path)?;
            let (inode, mut all) =
                (pinned.metadata()?.ino(), NAMESPACES.lock().unwrap_or_else(PoisonError::into_inner));
            let namespace = match all.entry(inode) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert(Namespace { file: File::open(path_of(&pinned))?, held: BTreeSet::new() })
                }
            };
            let is_taken = namespace.take(id, status.euid);
            all.retain(|_, namespace| !namespace.held.is_empty());
            Ok(is_taken?.then(|| Self { namespace: inode, id }))
        };
        take().map_err(|error| process.failure("locking the target against other controllers", error))
    }
}

impl Drop for Exclusion {
    fn drop(&mut self) {
        let mut all = NAMESPACES.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(namespace) = all.get_mut(&self.namespace) {
            namespace.held.remove(&self.id);
            // If this fails, the lock goes with the file.
            let _ = namespace.set(self.id, libc::F_UNLCK);
        }
        all.retain(|_, namespace| !namespace.held.is_empty());
    }
}
