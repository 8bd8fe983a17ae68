//! Parsing each ELF file once, however many processes have it loaded.

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Weak};

use reopt_image::{Image, ImageError};
use rustc_hash::FxHashMap;

use crate::runtimes::{self, Verdict};

const MOST_VERDICTS: usize = 4096;

/// Device, inode, size, and the time of the last change.
pub(crate) type FileKey = (u64, u64, u64, i64, i64);

thread_local! {
    /// One for each thread, because parsing moves the file's position.
    static OPEN: RefCell<FxHashMap<FileKey, Weak<Image>>> = RefCell::default();
    static VERDICTS: RefCell<FxHashMap<(FileKey, String), Option<Verdict>>> = RefCell::default();
}

pub(crate) fn key(file: &File) -> Option<FileKey> {
    file.metadata().ok().map(|found| (found.dev(), found.ino(), found.size(), found.ctime(), found.ctime_nsec()))
}

/// The image that somebody still holds for this file, or else a new one.
pub(crate) fn open(file: File) -> Result<Arc<Image>, ImageError> {
    let key = key(&file);
    if let Some(known) = key.and_then(|key| OPEN.with_borrow(|open| open.get(&key)?.upgrade())) {
        return Ok(known);
    }
    let image = Arc::new(Image::open(file)?);
    OPEN.with_borrow_mut(|open| {
        open.retain(|_, image| image.strong_count() > 0);
        open.extend(key.map(|key| (key, Arc::downgrade(&image))));
    });
    Ok(image)
}

/// Like `runtimes::recognise`, which reads much of the file.
pub(crate) fn recognise(image: &Image, name: &str) -> Option<Verdict> {
    let Some(key) = key(image.file()) else { return runtimes::recognise(image, name) };
    VERDICTS.with_borrow_mut(|known| {
        if known.len() >= MOST_VERDICTS {
            known.clear();
        }
        *known.entry((key, name.to_owned())).or_insert_with(|| runtimes::recognise(image, name))
    })
}
