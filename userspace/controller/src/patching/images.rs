//! Parsing each ELF file once, however many processes have it loaded.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use reopt_image::trigger_note::TriggerNote;
use reopt_image::{Image, ImageError};
use reopt_rewrite::runtime::system_calls::{self, SystemCall};
use reopt_rewrite::unwinder::{self, Unwinder};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::patching::runtimes::{self, Verdict};

const MOST_VERDICTS: usize = 4096;

/// Device, inode, size, and the time of the last change.
pub(crate) type FileKey = (u64, u64, u64, i64, i64);

/// What takes a reading of much of a file to find out.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Findings {
    pub verdict: Option<Verdict>,
    /// What `reopt cc` has noted in it.
    pub note: Option<TriggerNote>,
    pub has_rust: bool,
    pub is_c_library: bool,
    pub unwinder: Unwinder,
    pub system_calls: Vec<SystemCall>,
    /// Whether one of its functions computes with its return address. Found when first needed.
    #[serde(skip)]
    pub computes_with_return_address: OnceLock<bool>,
}

type ByFile<T> = LazyLock<Mutex<FxHashMap<FileKey, T>>>;
type ByName = Arc<Mutex<FxHashMap<String, Arc<Findings>>>>;

static OPEN: ByFile<Weak<Image>> = LazyLock::new(Mutex::default);
/// Each has a lock of its own, so that a file that is slow to read holds up only those who need it.
static FINDINGS: ByFile<ByName> = LazyLock::new(Mutex::default);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn key(file: &File) -> Option<FileKey> {
    file.metadata().ok().as_ref().map(key_of)
}

pub(crate) fn key_of(found: &Metadata) -> FileKey {
    (found.dev(), found.ino(), found.size(), found.ctime(), found.ctime_nsec())
}

/// Takes what an earlier run has found out about a file with this name.
pub(crate) fn remember(key: FileKey, name: &str, findings: &Findings) {
    let by_name = Arc::clone(lock(&FINDINGS).entry(key).or_default());
    lock(&by_name).entry(name.to_owned()).or_insert_with(|| Arc::new(findings.clone()));
}

/// Of all that the loader takes from the file, but for the header that `strip` changes. A build ID stays the same when a
/// tool edits the rest.
pub(crate) fn checksum(image: &Image) -> [u8; 32] {
    const HEADER: u64 = 64;
    const CHUNK: u64 = 256 << 10;
    static KNOWN: ByFile<[u8; 32]> = LazyLock::new(Mutex::default);
    once_per_file(&KNOWN, image, || {
        let mut hasher = Sha256::new();
        for segment in &image.segments {
            let end = segment.file_offset.saturating_add(segment.file_size);
            let chunks = (segment.file_offset.max(HEADER)..end).step_by(CHUNK as usize);
            let chunks =
                chunks.map_while(|at| image.read_file(at, CHUNK.min(end - at) as usize).filter(|it| !it.is_empty()));
            chunks.for_each(|bytes| hasher.update(&bytes));
        }
        hasher.finalize().into()
    })
}

fn once_per_file<T: Clone>(known: &ByFile<T>, image: &Image, find: impl FnOnce() -> T) -> T {
    let key = key(image.file());
    if let Some(found) = key.and_then(|key| lock(known).get(&key).cloned()) {
        return found;
    }
    let (found, mut known) = (find(), lock(known));
    if known.len() >= MOST_VERDICTS {
        known.clear();
    }
    known.extend(key.map(|key| (key, found.clone())));
    found
}

/// The image that somebody still holds for this file, or else a new one.
pub(crate) fn open(file: File) -> Result<Arc<Image>, ImageError> {
    let key = key(&file);
    if let Some(known) = key.and_then(|key| lock(&OPEN).get(&key)?.upgrade()) {
        return Ok(known);
    }
    let image = Arc::new(Image::open(file)?);
    let mut open = lock(&OPEN);
    if open.len() == open.capacity() {
        open.retain(|_, image| image.strong_count() > 0);
    }
    open.extend(key.map(|key| (key, Arc::downgrade(&image))));
    Ok(image)
}

/// `name` is the file's.
pub(crate) fn recognise(image: &Image, name: &str) -> Arc<Findings> {
    let by_name = key(image.file()).map_or_else(ByName::default, |key| {
        let mut known = lock(&FINDINGS);
        if known.len() >= MOST_VERDICTS {
            known.clear();
        }
        Arc::clone(known.entry(key).or_default())
    });
    // Reading the note moves the file's position, which the lock protects too.
    let find = || {
        let ((verdict, has_rust), unwinder) = (runtimes::recognise(image, name), Unwinder::of(image));
        let is_c_library = unwinder::is_c_library(image);
        let note = TriggerNote::from_file(image.file()).ok().flatten();
        let (system_calls, computes_with_return_address) = (system_calls::find(image), OnceLock::new());
        Arc::new(Findings {
            verdict,
            note,
            has_rust,
            is_c_library,
            unwinder,
            system_calls,
            computes_with_return_address,
        })
    };
    lock(&by_name).entry(name.to_owned()).or_insert_with(find).clone()
}

/// For a file without a build ID, its checksum and length serve.
pub(crate) fn build_id(image: &Image) -> String {
    if let Some(id) = &image.build_id {
        return id.iter().map(|byte| format!("{byte:02x}")).collect();
    }
    static KNOWN: ByFile<String> = LazyLock::new(Mutex::default);
    once_per_file(&KNOWN, image, || {
        let (mut hasher, mut buffer, mut len) = (crc32fast::Hasher::new(), vec![0; 1 << 20], 0);
        while let Ok(read @ 1..) = image.file().read_at(&mut buffer, len) {
            hasher.update(&buffer[..read]);
            len += read as u64;
        }
        format!("crc32-{:08x}-{len}", hasher.finalize())
    })
}
