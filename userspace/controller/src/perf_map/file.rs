//! The map's file. It lies in the target's own `/tmp`, where anyone may have put anything, and a JIT may write it too.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::PathBuf;

use nix::fcntl::OFlag;
use reopt_process::Target;

use super::{MARK, missing};

/// A larger file is not read, and so is only added to.
const MOST_READ: u64 = 64 << 20;

pub(super) struct MapFile {
    file: File,
    /// The target has it open.
    is_shared: bool,
}

impl MapFile {
    /// As seen from here. Its name has the ID that the process has in its own namespace.
    pub fn path(target: &Target) -> PathBuf {
        let root = format!("/proc/{}/root", target.pid());
        let folder = |path: &str| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
        let prefix = if folder(&format!("{root}/tmp")) == folder("/tmp") { "" } else { &root };
        format!("{prefix}/tmp/{}", name(target)).into()
    }

    pub fn open(target: &Target) -> io::Result<Self> {
        let pinned = |flags: OFlag, path: &str| {
            OpenOptions::new().read(true).custom_flags((flags | OFlag::O_PATH | OFlag::O_NOFOLLOW).bits()).open(path)
        };
        let through = |file: &File| format!("/proc/self/fd/{}", file.as_raw_fd());
        // A container's link would be followed from our root, not from its own.
        let folder = pinned(OFlag::O_DIRECTORY, &format!("/proc/{}/root/tmp", target.pid()))?;
        let path = format!("{}/{}", through(&folder), name(target));
        let owner = |key| status_numbers(target, key).get(1).copied();
        match OpenOptions::new().read(true).append(true).create_new(true).mode(0o644).open(&path) {
            Ok(file) => {
                // So that a JIT in the target can still open it. Only root may, and only root needs to.
                let _ = fchown(&file, owner("Uid:"), owner("Gid:"));
                return Ok(Self { file, is_shared: false });
            }
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
        // Opening a device or a pipe can have effects, so look before opening.
        let existing = pinned(OFlag::empty(), &path)?;
        let found = existing.metadata()?;
        if !found.is_file() || found.nlink() != 1 {
            return Err(io::Error::other("it is a link or a special file"));
        }
        if Some(found.uid()) != owner("Uid:") && found.uid() != reopt_process::effective_user() {
            return Err(io::Error::other("it belongs to another user"));
        }
        let modes = open_modes(target, &found);
        if modes.iter().any(|mode| mode.intersects(OFlag::O_ACCMODE) && !mode.contains(OFlag::O_APPEND)) {
            return Err(io::Error::other("the program writes this map itself, and would write over what is added"));
        }
        // Without blocking, since its owner can hold a lease on it.
        let mut options = OpenOptions::new();
        let file = options.read(true).append(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(through(&existing))?;
        Ok(Self { file, is_shared: !modes.is_empty() })
    }

    /// Makes the file hold `text`. Others' lines always stay; our outdated ones go if nobody else uses the file.
    pub fn merge(mut self, text: &str) -> io::Result<()> {
        let mut present = Vec::new();
        (&self.file).take(MOST_READ).read_to_end(&mut present)?;
        let is_whole = (present.len() as u64) < MOST_READ;
        let mut present = String::from_utf8_lossy(&present).into_owned();
        let is_ours = is_whole && !self.is_shared && present.lines().all(|line| line.ends_with(MARK));
        if is_ours && !text.starts_with(&present) {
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

fn name(target: &Target) -> String {
    format!("perf-{}.map", status_numbers(target, "NSpid:").last().copied().unwrap_or(target.pid() as u32))
}

fn status_numbers(target: &Target, key: &str) -> Vec<u32> {
    let status = fs::read(format!("/proc/{}/status", target.pid())).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let numbers = status.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
    numbers.split_whitespace().filter_map(|number| number.parse().ok()).collect()
}

/// The flags of each descriptor that the target has for a file.
fn open_modes(target: &Target, file: &Metadata) -> Vec<OFlag> {
    let mode = |entry: fs::DirEntry| {
        // Looking at the others could wait for a network file system.
        fs::read_link(entry.path()).ok().filter(|path| path.extension() == Some("map".as_ref()))?;
        fs::metadata(entry.path()).ok().filter(|open| (open.dev(), open.ino()) == (file.dev(), file.ino()))?;
        let info = fs::read_to_string(format!("/proc/{}/fdinfo/{}", target.pid(), entry.file_name().display())).ok()?;
        let flags = info.lines().find_map(|line| line.strip_prefix("flags:"))?;
        i32::from_str_radix(flags.trim(), 8).ok().map(OFlag::from_bits_retain)
    };
    fs::read_dir(format!("/proc/{}/fd", target.pid())).into_iter().flatten().flatten().filter_map(mode).collect()
}
