//! The map's file. It lies in the target's own `/tmp`, where anyone may have put anything, and a JIT may write it too.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;

use nix::fcntl::OFlag;
use reopt_process::proc_file::through_live_thread;
use reopt_process::{Process, path_of};
use rustc_hash::FxHashSet;

/// Ends each of our lines, which tells them from a JIT's.
pub(super) const MARK: &str = " [reopt]";

/// A map gives away the process's addresses, so only its owner may read it.
const MODE: u32 = 0o600;
/// A larger file is not read, and so is only added to.
const MOST_READ: u64 = 64 << 20;
/// A file's owner can hold a lease on it, for which opening would wait.
const NO_LEASE: i32 = OFlag::O_NONBLOCK.bits();

pub(super) struct MapFile {
    file: File,
    /// The target has it open.
    is_shared: bool,
}

/// Where a process's map is or would be. It can still be reached once the process has gone.
pub(super) struct Place {
    pid: i32,
    folder: File,
    /// It has the ID that the process has in its own namespace.
    name: String,
}

/// Opening a device or a pipe can have effects, so this only holds what is at `path`.
fn pin(flags: OFlag, path: &str) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags((flags | OFlag::O_PATH | OFlag::O_NOFOLLOW).bits()).open(path)
}

impl Place {
    pub fn of(process: &Process) -> io::Result<Self> {
        // A container's link would be followed from our root, not from its own.
        let folder = through_live_thread(process.pid(), |id| pin(OFlag::O_DIRECTORY, &format!("/proc/{id}/root/tmp")))?;
        Ok(Self { pid: process.pid(), folder, name: name(process) })
    }

    fn path(&self) -> String {
        format!("{}/{}", path_of(&self.folder).display(), self.name)
    }

    fn existing(&self) -> io::Result<(File, Metadata)> {
        let pinned = pin(OFlag::empty(), &self.path())?;
        let found = pinned.metadata()?;
        if found.is_file() && found.nlink() == 1 {
            Ok((pinned, found))
        } else {
            Err(io::Error::other("it is a link or a special file"))
        }
    }

    /// Removes the map if it has our lines and no others, and the process does not have it open.
    pub fn clear(self) -> io::Result<()> {
        let (existing, found) = self.existing()?;
        let (text, is_ours) = read(&OpenOptions::new().read(true).custom_flags(NO_LEASE).open(path_of(&existing))?)?;
        let is_unused = is_ours && !text.is_empty() && open_modes(self.pid, &found).is_empty();
        if is_unused { fs::remove_file(self.path()) } else { Ok(()) }
    }
}

impl MapFile {
    /// As seen from here.
    pub fn path(process: &Process) -> PathBuf {
        let identity = |path: &str| fs::metadata(path).map(|found| (found.dev(), found.ino()));
        let theirs = through_live_thread(process.pid(), |id| {
            let path = format!("/proc/{id}/root/tmp");
            identity(&path).map(|found| (identity("/tmp").ok() != Some(found)).then_some(path))
        });
        format!("{}/{}", theirs.ok().flatten().as_deref().unwrap_or("/tmp"), name(process)).into()
    }

    /// The target can have mounted anything there, so this writes only where the target itself could.
    pub fn open(process: &Process, place: &Place) -> io::Result<Self> {
        let (user, group) = process.status().map(|status| (status.euid, status.egid)).ok_or(ErrorKind::NotFound)?;
        let create = || OpenOptions::new().read(true).append(true).create_new(true).mode(MODE).open(place.path());
        match reopt_process::as_user(user, group, create) {
            Ok(file) => return Ok(Self { file, is_shared: false }),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
        let (existing, found) = place.existing()?;
        if found.uid() != user {
            return Err(io::Error::other("it belongs to another user"));
        }
        let modes = open_modes(process.pid(), &found);
        if modes.iter().any(|mode| mode.intersects(OFlag::O_ACCMODE) && !mode.contains(OFlag::O_APPEND)) {
            return Err(io::Error::other("the program writes this map itself, and would write over what is added"));
        }
        let file = OpenOptions::new().read(true).append(true).custom_flags(NO_LEASE).open(path_of(&existing))?;
        Ok(Self { file, is_shared: !modes.is_empty() })
    }

    /// Makes the file hold `text`. Others' lines always stay; our outdated ones go if nobody else uses the file.
    pub fn merge(mut self, text: &str) -> io::Result<()> {
        let (mut present, is_ours) = read(&self.file)?;
        if self.file.metadata()?.mode() & 0o077 != 0 {
            if !is_ours || self.is_shared {
                return Err(io::Error::other("the program's own map lets other users read it"));
            }
            self.file.set_permissions(Permissions::from_mode(MODE))?;
        }
        if is_ours && !self.is_shared && !text.starts_with(&present) {
            self.file.set_len(0)?;
            present.clear();
        }
        let separator = if present.is_empty() || present.ends_with('\n') { "" } else { "\n" };
        match missing(&present, text) {
            lines if lines.is_empty() => Ok(()),
            lines => self.file.write_all([separator, &lines].concat().as_bytes()),
        }
    }
}

/// The file's text, and whether all of it is ours.
fn read(file: &File) -> io::Result<(String, bool)> {
    let mut bytes = Vec::new();
    file.take(MOST_READ).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes).into_owned();
    let is_ours = (bytes.len() as u64) < MOST_READ && text.lines().all(|line| line.ends_with(MARK));
    Ok((text, is_ours))
}

fn name(process: &Process) -> String {
    format!("perf-{}.map", process.status().and_then(|status| status.nstgid?.pop()).unwrap_or(process.pid()))
}

/// The flags of each descriptor that the target has for a file.
fn open_modes(pid: i32, file: &Metadata) -> Vec<OFlag> {
    let mode = |id: i32, entry: fs::DirEntry| {
        // Looking at the others could wait for a network file system.
        fs::read_link(entry.path()).ok().filter(|path| path.extension() == Some("map".as_ref()))?;
        fs::metadata(entry.path()).ok().filter(|open| (open.dev(), open.ino()) == (file.dev(), file.ino()))?;
        let info = fs::read_to_string(format!("/proc/{id}/fdinfo/{}", entry.file_name().display())).ok()?;
        let flags = info.lines().find_map(|line| line.strip_prefix("flags:"))?;
        i32::from_str_radix(flags.trim(), 8).ok().map(OFlag::from_bits_retain)
    };
    let list = |id: i32| -> io::Result<Vec<OFlag>> {
        let modes = fs::read_dir(format!("/proc/{id}/fd"))?.flatten().filter_map(|entry| mode(id, entry)).collect();
        // A thread that has ended lists no descriptors, and has no root.
        fs::read_link(format!("/proc/{id}/root")).map(|_| modes)
    };
    through_live_thread(pid, list).unwrap_or_default()
}

/// The lines of `wanted` that `present` lacks.
fn missing(present: &str, wanted: &str) -> String {
    let known: FxHashSet<&str> = present.lines().collect();
    wanted.split_inclusive('\n').filter(|line| !known.contains(line.trim_end_matches('\n'))).collect()
}
