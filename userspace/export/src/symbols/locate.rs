//! Finds the build of a file that a profile was recorded from, and its debug information.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, iter};

use anyhow::{Result, bail};
use object::{Object, ObjectSection, SectionKind};

use super::printable;

const SYSTEM_DEBUG_FOLDER: &str = "/usr/lib/debug";
pub(super) const MAX_ELF_BYTES: u64 = 8 << 30;

pub type Elf<'a> = object::read::elf::ElfFile64<'a, object::LittleEndian>;

/// Where to look besides the recorded path and the system's debug folder.
#[derive(Clone, Debug, Default)]
pub struct Search {
    /// Executables, libraries and debug files. Each is used for the module with its build ID.
    pub files: Vec<PathBuf>,
    /// Folders laid out like `/usr/lib/debug`.
    pub folders: Vec<PathBuf>,
}

/// An ELF file's path and contents.
pub struct Found {
    pub path: PathBuf,
    pub data: Vec<u8>,
}

/// Reads a file that untrusted input named, and which could therefore be a device or a pipe.
pub fn read_regular(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() || metadata.len() > max_bytes {
        return Err(io::Error::other("not a regular file, or too large"));
    }
    let mut data = Vec::new();
    data.try_reserve_exact(metadata.len() as usize)?;
    fs::File::open(path)?.take(metadata.len()).read_to_end(&mut data)?;
    Ok(data)
}

pub fn has_dwarf(elf: &Elf) -> bool {
    elf.section_by_name(".debug_info").is_some_and(|section| section.file_range().is_some_and(|(_, size)| size > 0))
}

fn build_id(elf: &Elf) -> Option<String> {
    elf.build_id().ok().flatten().map(hex::encode)
}

/// What the recorder stores as a module's build ID.
fn identity(elf: &Elf) -> String {
    build_id(elf).unwrap_or_else(|| format!("crc32-{:08x}-{}", crc32fast::hash(elf.data()), elf.data().len()))
}

fn first(paths: impl IntoIterator<Item = PathBuf>, accept: impl Fn(&Elf) -> bool) -> Option<Found> {
    paths.into_iter().find_map(|path| {
        let data = read_regular(&path, MAX_ELF_BYTES).ok()?;
        Elf::parse(&*data).is_ok_and(|elf| accept(&elf)).then_some(Found { path, data })
    })
}

/// Asks the servers in `DEBUGINFOD_URLS`, through the standard client and its cache, when the result is iterated.
fn debuginfod(kind: &'static str, id: &str) -> impl Iterator<Item = PathBuf> {
    let enabled = is_debuginfod_configured() && hex::decode(id).is_ok();
    enabled.then_some(id).into_iter().filter_map(move |id| {
        let output = Command::new("debuginfod-find").args([kind, id]).stdin(Stdio::null()).output().ok()?;
        output.status.success().then(|| OsStr::from_bytes(output.stdout.trim_ascii_end()).into())
    })
}

fn is_debuginfod_configured() -> bool {
    env::var_os("DEBUGINFOD_URLS").is_some_and(|urls| !urls.is_empty())
}

impl Search {
    fn roots(&self) -> impl Iterator<Item = &Path> {
        self.folders.iter().map(PathBuf::as_path).chain([Path::new(SYSTEM_DEBUG_FOLDER)])
    }

    fn by_build_id<'a>(&'a self, id: &'a str, suffix: &'a str) -> impl Iterator<Item = PathBuf> {
        let halves = id.split_at_checked(2).filter(|_| hex::decode(id).is_ok());
        self.roots().filter_map(move |root| halves.map(|(a, b)| root.join(format!(".build-id/{a}/{b}{suffix}"))))
    }

    /// The executable or library with this build ID, which was at `path`.
    pub(super) fn binary(&self, id: &str, path: &Path) -> Result<Found> {
        let has_code = |elf: &Elf| elf.sections().any(|section| section.kind() == SectionKind::Text) || !has_dwarf(elf);
        let local = self.files.iter().cloned().chain([path.into()]).chain(self.by_build_id(id, ""));
        let accept = |elf: &Elf| !id.is_empty() && identity(elf) == id && has_code(elf);
        if let Some(found) = first(local.chain(debuginfod("executable", id)), accept) {
            return Ok(found);
        }
        let cause = match path.is_file() && fs::File::open(path).is_ok() {
            true => "is not the build that was recorded",
            false => "cannot be read",
        };
        bail!(
            "{} {cause}; pass the file with build ID {} as --binary",
            printable(&path.to_string_lossy()),
            printable(id)
        )
    }

    /// The separate debug file of `binary`, by build ID, by debug link or from debuginfod.
    pub(super) fn debug_file(&self, binary: &Elf, path: &Path) -> Option<Found> {
        let id = build_id(binary).unwrap_or_default();
        let link = binary.gnu_debuglink().ok().flatten();
        let folder = fs::canonicalize(path).ok().and_then(|path| Some(path.parent()?.to_owned())).unwrap_or_default();
        let system =
            self.roots().flat_map(|root| [root.join(folder.strip_prefix("/").unwrap_or(&folder)), root.into()]);
        let folders = [folder.clone(), folder.join(".debug")].into_iter().chain(system);
        let linked = folders.filter_map(|folder| Some(folder.join(OsStr::from_bytes(link?.0))));
        let local = self.files.iter().cloned().chain(self.by_build_id(&id, ".debug")).chain(linked);
        first(local.chain(debuginfod("debuginfo", &id)), |elf| {
            let same_build = match id.is_empty() {
                true => link.is_some_and(|(_, checksum)| crc32fast::hash(elf.data()) == checksum),
                false => build_id(elf).is_some_and(|other| other == id),
            };
            same_build && has_dwarf(elf)
        })
    }

    /// The file into which `dwz` moved what several debug files share.
    pub(super) fn supplement(&self, debug: &Elf, path: &Path) -> Result<Option<Found>> {
        let Some((name, id)) = debug.gnu_debugaltlink()? else { return Ok(None) };
        let (name, id) = (Path::new(OsStr::from_bytes(name)), hex::encode(id));
        let beside = fs::canonicalize(path)?.with_file_name("").join(name);
        let moved = self.roots().filter_map(|root| Some(root.join(name.strip_prefix(SYSTEM_DEBUG_FOLDER).ok()?)));
        let local = iter::once(beside).chain(self.files.clone()).chain(moved).chain(self.by_build_id(&id, ".debug"));
        match first(local.chain(debuginfod("debuginfo", &id)), |elf| identity(elf) == id) {
            Some(found) => Ok(Some(found)),
            None => bail!("its supplementary file {} is missing", printable(&name.to_string_lossy())),
        }
    }
}

/// Says how to get the debug information of `path`.
pub fn advice(path: &Path) -> String {
    let owner = |program: &str, arguments: &[&str]| {
        let output = Command::new(program).args(arguments).arg(path).output().ok()?;
        let text = String::from_utf8_lossy(&output.stdout);
        output.status.success().then(|| printable(text.split([':', ',']).next().unwrap_or_default()))
    };
    let install = owner("dpkg-query", &["--search", "--"])
        .map(|package| format!("install {package}-dbgsym or {package}-dbg"))
        .or_else(|| owner("rpm", &["-qf", "--qf", "%{NAME}", "--"]).map(|name| format!("install {name}-debuginfo")))
        .unwrap_or_else(|| "build it with -g, or install its -dbgsym or -debuginfo package".to_owned());
    let server = match is_debuginfod_configured() {
        true => {
            "check that `debuginfod-find` (package debuginfod) is installed and that DEBUGINFOD_URLS has this build"
        }
        false => "set DEBUGINFOD_URLS",
    };
    format!("{install}; or pass --binary or --debug-dir; or {server}")
}
