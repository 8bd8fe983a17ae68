//! The folder that keeps profiles and code by build ID. Each file is named `BUILD_ID.KIND`, and others are left alone.
//!
//! Profiles are not trusted, and can come from anywhere. All else but `.blocked` is a cache that leads to code being run.
//! It is used only from a folder and file that nobody but this user or root can write, and only by the `reopt` and on the
//! machine that wrote it.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use nix::fcntl::OFlag;
use reopt_profile::Profile;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::patching::images::{self, FileKey};

const MAGIC: [u8; 16] = *b"reopt stored 1\n\0";
/// The magic, then the checksums of its maker and of its name and body.
const HEADER_LEN: usize = MAGIC.len() + 8;
const MOST_BYTES: u64 = 1 << 30;
/// Opening a pipe would wait.
const FLAGS: i32 = OFlag::O_NOFOLLOW.union(OFlag::O_NONBLOCK).bits();
/// A command that is suspended may hold the lock for ever.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
/// Names that are being written start so. One that is older than this has lost its writer.
const DRAFT: &str = ".reopt-";
const DRAFT_LIFE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Profile,
    Blocked,
    Code,
    Probes,
    Key,
    Readings,
    Samples,
    Dossier,
    /// Empty, and locked while a builder works.
    Building,
}

impl Kind {
    const NAMES: [(Self, &str); 9] = [
        (Self::Profile, "profile"),
        (Self::Blocked, "blocked"),
        (Self::Code, "code"),
        (Self::Probes, "probes"),
        (Self::Key, "key"),
        (Self::Readings, "readings"),
        (Self::Samples, "samples"),
        (Self::Dossier, "dossier"),
        (Self::Building, "building"),
    ];
    /// Those that can be made again from a profile, or that lead to one.
    pub(crate) const BUILT: [Self; 5] = [Self::Code, Self::Probes, Self::Key, Self::Readings, Self::Samples];

    fn name(self) -> &'static str {
        Self::NAMES[self as usize].1
    }
}

#[derive(Debug)]
pub struct Store {
    folder: PathBuf,
    max_size: u64,
    /// Or why no code may come from it.
    trusted: std::result::Result<File, String>,
}

/// This build of `reopt`, this machine and its processor.
static MAKER: LazyLock<[u8; 4]> = LazyLock::new(|| {
    let own = File::open("/proc/self/exe").ok().and_then(|file| images::open(file).ok());
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(own.map(|image| images::build_id(&image)).unwrap_or_default().as_bytes());
    hasher.update(&fs::read("/etc/machine-id").unwrap_or_default());
    let [basic, extended] = [1, 7].map(|leaf| std::arch::x86_64::__cpuid_count(leaf, 0));
    hasher.update([basic.eax, basic.ecx, basic.edx, extended.ebx].map(u32::to_le_bytes).as_flattened());
    hasher.finalize().to_le_bytes()
});

fn is_safe(found: &Metadata) -> bool {
    [0, reopt_process::effective_user()].contains(&found.uid()) && found.mode() & 0o022 == 0
}

/// A build ID comes from the target's file.
fn file_name(build_id: &str, kind: Kind) -> io::Result<String> {
    let why = || io::Error::other(format!("a build ID of {} characters cannot name a file", build_id.len()));
    is_build_id(build_id).then(|| format!("{build_id}.{}", kind.name())).ok_or_else(why)
}

fn is_build_id(text: &str) -> bool {
    let digits = text.strip_prefix("crc32-").unwrap_or(text);
    (8..=200).contains(&digits.len()) && digits.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
}

fn header(name: &str, body: &[u8]) -> Vec<u8> {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(name.as_bytes());
    hasher.update(body);
    [&MAGIC[..], &*MAKER, &hasher.finalize().to_le_bytes()].concat()
}

impl Store {
    pub const AGENTS: &str = "/var/lib/reopt";
    pub const DEFAULT_SIZE: u64 = 512 << 20;

    /// Creates the folder if need be.
    pub fn open(folder: &Path, max_size: u64) -> io::Result<Self> {
        // With a slash at its end, a link would be followed.
        let folder: PathBuf = std::path::absolute(folder)?.components().collect();
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let opened = OpenOptions::new().read(true).custom_flags(FLAGS | OFlag::O_DIRECTORY.bits()).open(&folder);
        let trusted = match opened {
            Ok(opened) if opened.metadata().is_ok_and(|found| is_safe(&found)) => Ok(opened),
            Ok(_) => Err("another user can write to it".to_owned()),
            Err(_) if folder.is_symlink() => Err("it is a symbolic link".to_owned()),
            Err(error) => Err(error.to_string()),
        };
        Ok(Self { folder, max_size, trusted })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn max_size(&self) -> u64 {
        self.max_size
    }

    /// Why it keeps only profiles.
    pub fn distrust(&self) -> Option<&str> {
        self.trusted.as_ref().err().map(String::as_str)
    }

    fn failure(&self, build_id: &str, kind: Kind) -> impl Fn(io::Error) -> Error {
        let path = self.folder.join(file_name(build_id, kind).unwrap_or_default());
        move |source| Error::State { path: path.clone(), source }
    }

    pub fn path(&self, build_id: &str, kind: Kind) -> Result<PathBuf> {
        file_name(build_id, kind).map(|name| self.folder.join(name)).map_err(self.failure(build_id, kind))
    }

    /// The folder that was checked, whatever has taken its name since.
    fn checked(&self) -> io::Result<PathBuf> {
        self.trusted.as_ref().map(reopt_process::path_of).map_err(|why| io::Error::other(why.clone()))
    }

    /// Changes whenever the file does. `None` if there is none.
    pub(crate) fn version(&self, build_id: &str, kind: Kind) -> Option<FileKey> {
        self.path(build_id, kind).ok()?.symlink_metadata().ok().as_ref().map(images::key_of)
    }

    pub fn has(&self, build_id: &str, kind: Kind) -> bool {
        self.version(build_id, kind).is_some()
    }

    /// `None` if there is none. One that cannot be used is removed, and the error says why.
    pub(crate) fn load<T: DeserializeOwned>(&self, build_id: &str, kind: Kind) -> Result<Option<T>> {
        let (Ok(folder), Ok(name)) = (self.checked(), file_name(build_id, kind)) else { return Ok(None) };
        let invalid = |why: &str| io::Error::new(ErrorKind::InvalidData, format!("{why}, so it is dropped"));
        let read = || {
            let path = folder.join(&name);
            let mut file = match OpenOptions::new().read(true).custom_flags(FLAGS).open(&path) {
                Err(_) if path.is_symlink() => return Err(invalid("it is a symbolic link")),
                opened => opened?,
            };
            let (found, mut bytes) = (file.metadata()?, Vec::new());
            match found.is_file() && found.len() <= MOST_BYTES {
                true if is_safe(&found) => file.read_to_end(&mut bytes)?,
                true => return Err(invalid("another user can write to it")),
                false => return Err(invalid("it is not a regular file of up to 1 GB")),
            };
            let (head, body) = bytes.split_at_checked(HEADER_LEN).ok_or_else(|| invalid("it is truncated"))?;
            let expected = header(&name, body);
            if head.starts_with(&MAGIC) && head[..HEADER_LEN - 4] != expected[..HEADER_LEN - 4] {
                return Err(invalid("it is from another version of reopt or another machine"));
            }
            let value = (head == expected).then(|| postcard::from_bytes(body).ok()).flatten();
            value.ok_or_else(|| invalid("it is truncated or altered"))
        };
        match read() {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => {
                if error.kind() == ErrorKind::InvalidData {
                    // If it stays, it is refused again.
                    let _ = fs::remove_file(folder.join(&name));
                }
                Err(self.failure(build_id, kind)(error))
            }
        }
    }

    /// Replaces the file in one step, or else leaves it as it was. A power cut can leave one that fails its checksum.
    pub(crate) fn save<T: Serialize>(&self, build_id: &str, kind: Kind, value: &T) -> Result<()> {
        let write = || {
            let (folder, name) = (self.checked()?, file_name(build_id, kind)?);
            let body = postcard::to_stdvec(value).map_err(io::Error::other)?;
            if body.len() as u64 > self.max_size.min(MOST_BYTES) {
                return Err(io::Error::other("it would be larger than the store may be"));
            }
            let mut file = tempfile::Builder::new().prefix(DRAFT).tempfile_in(&folder)?;
            file.as_file_mut().write_all(&header(&name, &body))?;
            file.as_file_mut().write_all(&body)?;
            file.persist(folder.join(name)).map(drop).map_err(|failure| failure.error)
        };
        write().map_err(self.failure(build_id, kind))
    }

    /// Keeps other commands from doing the same meanwhile. `change` gets `None` for a file that is missing or dropped.
    pub(crate) fn update<T: Serialize + DeserializeOwned>(
        &self,
        build_id: &str,
        kind: Kind,
        change: impl FnOnce(Option<T>) -> T,
    ) -> Result<T> {
        let lock = self.checked().and_then(File::open).map_err(self.failure(build_id, kind))?;
        let began = Instant::now();
        while lock.try_lock().is_err() && began.elapsed() < LOCK_PATIENCE {
            std::thread::sleep(Duration::from_millis(1));
        }
        let value = change(self.load(build_id, kind).ok().flatten());
        self.save(build_id, kind, &value).map(|()| value)
    }

    /// The right to build for a program, which lasts while the file is open. `None` if another has it.
    pub(crate) fn claim(&self, build_id: &str) -> Result<Option<File>> {
        let open = || {
            let path = self.checked()?.join(file_name(build_id, Kind::Building)?);
            OpenOptions::new().append(true).create(true).mode(0o600).custom_flags(FLAGS).open(path)
        };
        let file = open().map_err(self.failure(build_id, Kind::Building))?;
        Ok(file.try_lock().is_ok().then_some(file))
    }

    pub(crate) fn is_building(&self, build_id: &str) -> bool {
        let path = self.path(build_id, Kind::Building).ok();
        let file = path.and_then(|path| OpenOptions::new().read(true).custom_flags(FLAGS).open(path).ok());
        file.is_some_and(|file| file.try_lock_shared().is_err())
    }

    pub fn remove(&self, build_id: &str, kinds: &[Kind]) -> Result<()> {
        kinds.iter().try_for_each(|&kind| match fs::remove_file(self.path(build_id, kind)?) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(self.failure(build_id, kind)(error)),
            _ => Ok(()),
        })
    }

    /// Its profile, if that has counts of this build. It then counts as used.
    pub fn load_profile(&self, build_id: &str) -> Result<Option<Profile>> {
        let Some(path) = self.path(build_id, Kind::Profile).ok().filter(|path| path.is_file()) else { return Ok(None) };
        let profile = Profile::load(&path)?;
        let has_counts = |(_, module): (_, &reopt_profile::Module)| !module.blocks().is_empty();
        if !profile.modules().any(|(_, module)| module.build_id() == build_id) || !profile.modules().any(has_counts) {
            return Err(Error::State { path, source: io::Error::other("it has no counts of that build") });
        }
        // In a store that cannot be written to, nothing is evicted either.
        let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        Ok(Some(profile))
    }

    pub fn save_profile(&self, build_id: &str, profile: &Profile) -> Result<()> {
        let (path, failure) = (self.path(build_id, Kind::Profile)?, self.failure(build_id, Kind::Profile));
        let draft =
            tempfile::Builder::new().prefix(DRAFT).tempfile_in(&self.folder).map_err(&failure)?.into_temp_path();
        profile.save(&draft)?;
        if !fs::metadata(&draft).is_ok_and(|found| found.len() <= self.max_size) {
            return Err(failure(io::Error::other("it would be larger than max_size")));
        }
        draft.persist(path).map_err(|it| failure(it.error))
    }

    /// Our files, by build ID.
    pub fn files(&self) -> Result<BTreeMap<String, BTreeMap<Kind, Metadata>>> {
        let entries =
            fs::read_dir(&self.folder).map_err(|source| Error::State { path: self.folder.clone(), source })?;
        let mut files = BTreeMap::<String, BTreeMap<_, _>>::new();
        for entry in entries.flatten() {
            let (Ok(name), Ok(found)) = (entry.file_name().into_string(), entry.metadata()) else { continue };
            let (build_id, ending) = name.rsplit_once('.').unwrap_or_default();
            if let Some((kind, _)) = Kind::NAMES.iter().find(|(_, name)| *name == ending && is_build_id(build_id)) {
                files.entry(build_id.into()).or_default().insert(*kind, found);
            }
        }
        Ok(files)
    }

    /// Removes what was used longest ago until the rest fits, code before any profile. Without `all_profiles`, those that
    /// no command has claimed stay and do not count: they may be an agent's, under a limit of its own. Returns what is left.
    pub fn evict(&self, all_profiles: bool) -> Result<u64> {
        let is_old = |found: Metadata| found.modified().is_ok_and(|at| at.elapsed().is_ok_and(|age| age > DRAFT_LIFE));
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(DRAFT.as_bytes()) && entry.metadata().is_ok_and(is_old)
            {
                let _ = fs::remove_file(entry.path());
            }
        }
        let mut builds = Vec::from_iter(self.files()?);
        for (_, files) in builds.iter_mut().filter(|(_, files)| !all_profiles && !files.contains_key(&Kind::Building)) {
            files.remove(&Kind::Profile);
        }
        builds.sort_by_cached_key(|(_, files)| files.values().filter_map(|found| found.modified().ok()).max());
        let size = |files: &BTreeMap<Kind, Metadata>, kinds: &[Kind]| -> u64 {
            kinds.iter().filter_map(|kind| files.get(kind)).map(Metadata::len).sum()
        };
        let rounds = [&Kind::BUILT[..], &[Kind::Profile, Kind::Dossier]];
        let mut bytes = builds.iter().flat_map(|(_, files)| rounds.map(|kinds| size(files, kinds))).sum();
        for kinds in rounds {
            for (build_id, files) in &builds {
                if bytes > self.max_size {
                    self.remove(
                        build_id,
                        &kinds.iter().copied().filter(|it| files.contains_key(it)).collect::<Vec<_>>(),
                    )?;
                    bytes -= size(files, kinds);
                }
            }
        }
        Ok(bytes)
    }
}
