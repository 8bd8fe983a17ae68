//! The file behind a mapping. Another library can take its addresses, and even its name, at any moment.

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

use crate::proc_file;
use crate::process::{Backing, Mapping, Process};

impl Process {
    /// Uses the link that leads to the file behind a mapping, even in a container or after the file was deleted.
    pub fn with_mapped<T>(&self, range: &Range<u64>, work: impl Fn(PathBuf) -> io::Result<T>) -> io::Result<T> {
        let link = |id| format!("/proc/{id}/map_files/{:x}-{:x}", range.start, range.end).into();
        proc_file::through_live_thread(self.pid(), |id| work(link(id)))
    }

    /// That link, for as long as the process's threads stay.
    pub fn mapped_path(&self, mapping: &Mapping) -> PathBuf {
        self.with_mapped(&mapping.range, |link| link.symlink_metadata().map(|_| link)).unwrap_or_default()
    }

    /// The file that was mapped when `mapping` was listed, and never one that has taken its place.
    pub fn open_mapped(&self, mapping: &Mapping) -> io::Result<File> {
        let Backing::File { id, path } = &mapping.backing else { return Err(ErrorKind::NotFound.into()) };
        let open = |path: PathBuf, flags: i32| {
            // Opening a device can have effects, so look before opening.
            if !fs::metadata(&path)?.is_file() {
                return Err(ErrorKind::InvalidInput.into());
            }
            let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | flags).open(path)?;
            let is_same = file.metadata()?.ino() == id.2 || listed_id(&file) == Some(*id);
            if is_same { Ok(file) } else { Err(io::Error::from(ErrorKind::NotFound)) }
        };
        // `map_files` needs CAP_SYS_ADMIN. Without it the path serves, if it still names the same file.
        self.with_mapped(&mapping.range, |link| open(link, 0)).or_else(|_| {
            let within_root =
                |id| PathBuf::from(format!("/proc/{id}/root")).join(path.strip_prefix("/").unwrap_or(path));
            proc_file::through_live_thread(self.pid(), |id| open(within_root(id), libc::O_NOFOLLOW))
        })
    }

    /// Whether exactly this mapping of `file` is still there. It takes no longer in a process with many mappings.
    pub fn still_maps(&self, mapping: &Mapping, file: &File) -> bool {
        let (theirs, ours) = (&mapping.range, path_of(file));
        // Reading a name waits for no file system, and needs no right. Only deleted files can share one.
        let name = self.with_mapped(theirs, fs::read_link).ok();
        let name = name.filter(|name| !name.as_os_str().as_bytes().ends_with(b" (deleted)"));
        let id = |found: io::Result<fs::Metadata>| found.ok().map(|found| (found.dev(), found.ino()));
        name.is_some_and(|it| fs::read_link(&ours).ok() == Some(it))
            || id(self.with_mapped(theirs, fs::metadata)).is_some_and(|it| id(fs::metadata(&ours)) == Some(it))
    }
}

/// A path that names this file, and no other, while it is open.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// A path that `/proc` has given, without what it adds to that of a deleted file.
pub fn without_deleted_mark(path: &Path) -> &Path {
    path.as_os_str().as_bytes().strip_suffix(b" (deleted)").map_or(path, |bytes| OsStr::from_bytes(bytes).as_ref())
}

/// The device and inode that `maps` gives for a file. On an overlay they can differ from those that `stat` gives.
fn listed_id(file: &File) -> Option<(i32, i32, u64)> {
    // SAFETY: a new mapping at an address that the kernel chooses disturbs nothing.
    let page = unsafe { mmap(None, NonZeroUsize::MIN, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE, file, 0) }.ok()?;
    let maps = procfs::process::Process::myself().and_then(|myself| proc_file::maps(&myself, "maps"));
    // SAFETY: this is the mapping from above, and nothing refers into it.
    let _ = unsafe { munmap(page, 1) };
    let (map, _) = maps.ok()?.into_iter().find(|(map, _)| map.address.0 == page.as_ptr() as u64)?;
    Some((map.dev.0, map.dev.1, map.inode))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_takes_the_addresses_and_the_name_of_another_is_not_taken_for_it() {
        let (folder, myself) = (tempfile::tempdir().unwrap(), Process::open(std::process::id() as i32).unwrap());
        let path = folder.path().join("library");
        let load = |at: Option<NonZeroUsize>| {
            fs::write(&path, "code").unwrap();
            let (file, flags) = (File::open(&path).unwrap(), at.map_or(MapFlags::empty(), |_| MapFlags::MAP_FIXED));
            // SAFETY: it is a new mapping, or replaces the one that this test has made and never reads.
            let page =
                unsafe { mmap(at, NonZeroUsize::MIN, ProtFlags::PROT_READ, flags | MapFlags::MAP_PRIVATE, file, 0) };
            let start = page.unwrap().as_ptr() as u64;
            let mapping = myself.mappings().unwrap().into_iter().find(|it| it.range.start == start).unwrap();
            let file = myself.open_mapped(&mapping).unwrap();
            assert!(myself.still_maps(&mapping, &file));
            assert!(Backing::File { id: listed_id(&file).unwrap(), path: path.clone() } == mapping.backing);
            (mapping, file)
        };
        let (first, first_file) = load(None);
        fs::remove_file(&path).unwrap();
        assert!(myself.still_maps(&first, &first_file));
        let (second, second_file) = load(NonZeroUsize::new(first.range.start as usize));
        assert!(myself.open_mapped(&first).is_err() && !myself.still_maps(&first, &first_file));
        fs::remove_file(&path).unwrap();
        assert!(myself.still_maps(&second, &second_file) && !myself.still_maps(&first, &first_file));
    }
}
