//! The undo journal: what we are about to write into a process's code, recorded before we write it.
//!
//! Each line is a CRC-32 in hex, a space, and the JSON record that it covers. A damaged line is passed over: its write
//! never happened, or `detach` finds the patch by comparing the code with its file. So leaving needs no journal: one
//! that cannot be written only keeps new patches out.
//!
//! Whoever holds it is the one controller that a process may have. The file's own lock keeps it from being removed.

mod format;

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

pub(crate) use format::{Patch, Record};
use format::{VERSION, line, parse};
use nix::fcntl::OFlag;
use reopt_process::{Exclusion, Process};
use rustc_hash::FxHashSet;

use crate::error::{Error, Result};
use crate::state_dir;

/// Opening a pipe would wait.
const FLAGS: i32 = OFlag::O_NOFOLLOW.union(OFlag::O_NONBLOCK).bits();
/// No more is read. It holds some 400,000 patches.
const MOST_READ: u64 = 32 << 20;
/// How many patches that are no longer in the process a journal may always hold.
const STALE_PATCHES: usize = 4096;

const CLAIM: &str = "restoring";
const GUARDIAN_PATIENCE: Duration = Duration::from_secs(20);
const SWEEP_REST: Duration = Duration::from_secs(10);

static IS_GUARDIAN: AtomicBool = AtomicBool::new(false);

pub(crate) struct Journal {
    path: PathBuf,
    /// Or why it cannot be written.
    file: io::Result<File>,
    header: Record,
    started: bool,
    /// What this run has recorded in the file.
    patches: FxHashSet<Patch>,
    /// Dropped after the file.
    _exclusion: Exclusion,
}

impl Journal {
    /// Takes the process's journal, and returns what earlier controllers left in it.
    pub fn open(process: &Process) -> Result<(Self, Vec<Record>)> {
        let (path, folder) = (state_dir::path().join(format!("{}.journal", process.pid())), state_dir::create());
        if let Ok(folder) = &folder {
            remove_orphans(folder);
            wait_for_guardian(&path);
        }
        let _exclusion = Exclusion::take(process)?.ok_or(Error::Controlled(process.pid()))?;
        let text = folder.as_ref().ok().and_then(|_| read_start(&path).ok()).unwrap_or_default();
        let file = folder.and_then(|_| lock(&path)).transpose().ok_or(Error::Controlled(process.pid()))?;
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned();
        let header =
            Record::Header { version: VERSION, boot_id, pid: process.pid(), start_ticks: process.start_ticks() };
        let mut records = parse(&text).map_err(|version| Error::NewerJournal { path: path.clone(), version })?;
        // An earlier process may have had this ID.
        let started = records.first() == Some(&header);
        if !started {
            records.clear();
        }
        Ok((Self { path, file, header, started, patches: FxHashSet::default(), _exclusion }, records))
    }

    /// For before anything is done to a process that is to get patches.
    pub fn ensure_writable(&mut self) -> Result<()> {
        self.file().map(drop).map_err(|source| Error::State { path: self.path.clone(), source })
    }

    fn file(&mut self) -> io::Result<&mut File> {
        self.file.as_mut().map_err(|why| io::Error::new(why.kind(), why.to_string()))
    }

    /// Whether some controller has made one for this process ID.
    pub fn exists(pid: i32) -> bool {
        state_dir::ensure().is_ok_and(|folder| folder.join(format!("{pid}.journal")).exists())
    }

    /// Records those of `new` that it does not hold yet. `applied` are all that may be in the process, and the others
    /// are dropped once they make up most of the file.
    pub fn record_patches<'a>(
        &mut self,
        new: impl Iterator<Item = &'a Patch> + Clone,
        applied: impl ExactSizeIterator<Item = &'a Patch>,
    ) -> Result<()> {
        let missing: Vec<Patch> = new.clone().filter(|patch| !self.patches.contains(patch)).copied().collect();
        if missing.is_empty() {
            return Ok(());
        }
        let mostly_stale = self.patches.len() > STALE_PATCHES + 2 * (applied.len() + new.clone().count());
        if mostly_stale && self.replace(applied.chain(new).copied().collect()).is_ok() {
            return Ok(());
        }
        self.append(&Record::Patches { patches: missing.clone() })?;
        self.patches.extend(missing);
        Ok(())
    }

    fn append(&mut self, record: &Record) -> Result<()> {
        let mut write = || {
            if !self.started {
                let header = line(&self.header)?;
                self.file()?.set_len(0)?;
                self.file()?.write_all(&header)?;
                self.started = true;
            }
            self.file()?.write_all(&line(record)?)
        };
        write().map_err(|source| Error::State { path: self.path.clone(), source })
    }

    /// Swaps in a file that holds only `patches`. At every moment the journal's name is on a whole, locked file.
    fn replace(&mut self, patches: Vec<Patch>) -> io::Result<()> {
        let draft = self.path.with_extension("draft");
        let mut file = lock(&draft)?.ok_or(io::ErrorKind::WouldBlock)?;
        let text = [line(&self.header)?, line(&Record::Patches { patches: patches.clone() })?].concat();
        let written = file.set_len(0).and_then(|()| file.write_all(&text));
        written.and_then(|()| fs::rename(&draft, &self.path)).inspect_err(|_| _ = fs::remove_file(&draft))?;
        (self.file, self.patches) = (Ok(file), patches.into_iter().collect());
        Ok(())
    }

    /// For one that is only held from now on. A patch that is recorded after all may then be in the file twice.
    pub fn shrink(&mut self) {
        self.patches = FxHashSet::default();
    }

    /// Forgets everything, once none of it is left in the process.
    pub fn clear(&mut self) {
        self.started = false;
        self.patches.clear();
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if !self.started && self.file.is_ok() {
            // A journal that stays behind describes nothing, and is removed by a later run.
            let _ = fs::remove_file(&self.path);
            for beside in ["decisions", "decisions-draft"] {
                let _ = fs::remove_file(self.path.with_extension(beside));
            }
        }
    }
}

/// While it lives, other controllers wait for the guardian to finish with a process, and are not refused.
pub(crate) struct Claim {
    path: PathBuf,
    _lock: File,
}

impl Claim {
    pub fn take(pid: i32) -> Option<Self> {
        IS_GUARDIAN.store(true, Ordering::Relaxed);
        let path = state_dir::ensure().ok()?.join(format!("{pid}.{CLAIM}"));
        Some(Self { _lock: lock(&path).ok()??, path })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // One that stays is not locked, and goes with its process.
        let _ = fs::remove_file(&self.path);
    }
}

fn wait_for_guardian(journal: &Path) {
    let is_claimed = || {
        File::open(journal.with_extension(CLAIM))
            .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    };
    let began = Instant::now();
    while !IS_GUARDIAN.load(Ordering::Relaxed) && is_claimed() && began.elapsed() < GUARDIAN_PATIENCE {
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// What is not read is no loss, since the code is compared with its files too.
fn read_start(path: &Path) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    OpenOptions::new().read(true).custom_flags(FLAGS).open(path)?.take(MOST_READ).read_to_end(&mut text)?;
    Ok(text)
}

/// `None` if another process holds the lock.
fn lock(path: &Path) -> io::Result<Option<File>> {
    loop {
        let file = OpenOptions::new().read(true).append(true).create(true).custom_flags(FLAGS).open(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
            // Its last holder may have removed it meanwhile.
            Ok(()) if file.metadata()?.nlink() > 0 => return Ok(Some(file)),
            Ok(()) => {}
        }
    }
}

/// Removes the journals of processes that have ended.
fn remove_orphans(folder: &Path) {
    // Otherwise each of a thousand members would look at the files of all the others.
    static SWEPT: Mutex<Option<Instant>> = Mutex::new(None);
    let mut swept = SWEPT.lock().unwrap_or_else(PoisonError::into_inner);
    if swept.is_some_and(|at| at.elapsed() < SWEEP_REST) {
        return;
    }
    *swept = Some(Instant::now());
    drop(swept);
    for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let ours = || fs::read_link("/proc/self/ns/pid").is_ok_and(|link| link == Path::new("pid:[4026531836]"));
        let pid = path.file_stem().and_then(|name| name.to_str()?.parse::<u32>().ok());
        // Only from the initial PID namespace is every process visible.
        if pid.is_some_and(|pid| !Path::new(&format!("/proc/{pid}")).exists())
            && ours()
            && let Ok(Some(_held)) = lock(&path)
        {
            let _ = fs::remove_file(&path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &[u8] = include_bytes!("../../samples/v1.journal");

    #[test]
    fn the_version_1_sample_opens_whole() {
        let patch = Patch { at: 0x401136, original: [0xb8, 1, 0, 0, 0], patched: [0xe9, 0xc5, 0xee, 0x9f, 0x7a] };
        let header = Record::Header { version: 1, boot_id: "sample".into(), pid: 4242, start_ticks: 1000 };
        let stub = Record::Stub { at: 0x401f00, len: 106 };
        assert_eq!(parse(SAMPLE), Ok(vec![header, stub, Record::Patches { patches: vec![patch] }]));
    }

    #[test]
    fn a_torn_line_costs_no_other_record() {
        let later = Record::Stub { at: 1, len: 2 };
        let torn = [&SAMPLE[..SAMPLE.len() - 9], &line(&later).unwrap()].concat();
        let mut expected = parse(SAMPLE).unwrap();
        expected[2] = later;
        assert_eq!(parse(&torn), Ok(expected));
    }

    #[test]
    fn a_long_run_keeps_the_file_small_and_locked_and_every_live_patch_in_it() {
        let process = Process::open(std::process::id() as i32).unwrap();
        let (mut journal, _) = Journal::open(&process).unwrap();
        let mut applied: Vec<Patch> = Vec::new();
        for round in 0..200 {
            let new: Vec<_> = (0..100).map(|at| Patch { at, original: [0; 5], patched: [round; 5] }).collect();
            journal.record_patches(new.iter(), applied.iter()).unwrap();
            let lists = parse(&fs::read(&journal.path).unwrap()).unwrap().into_iter().map(|record| match record {
                Record::Patches { patches } => patches,
                _ => Vec::new(),
            });
            let held: Vec<Patch> = lists.flatten().collect();
            assert!(new.iter().chain(&applied).all(|patch| held.contains(patch)));
            assert!(held.len() <= STALE_PATCHES + 500, "{} patches", held.len());
            applied = new;
        }
        assert!(matches!(Journal::open(&process), Err(Error::Controlled(_))));
        journal.clear();
    }

    #[test]
    fn a_newer_version_is_named() {
        let header = Record::Header { version: 7, boot_id: String::new(), pid: 1, start_ticks: 1 };
        assert_eq!(parse(&line(&header).unwrap()), Err(7));
    }
}
