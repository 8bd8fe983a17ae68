//! A process's mappings, and which of them are its own code, a second mapping of that, or a code cache.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;

use super::{Process, wait_for};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<u64>,
    pub readable: bool,
    pub writable: bool,
    pub executable: bool,
    pub file_offset: u64,
    /// A path, a name in brackets, or nothing.
    pub name: String,
}

impl Mapping {
    fn parse(line: &str) -> Option<Self> {
        let [range, rights, offset, _device, _inode, name] = line.splitn(6, ' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (hex, (start, end)) = (|text| u64::from_str_radix(text, 16).ok(), range.split_once('-')?);
        let [readable, writable, executable] = ['r', 'w', 'x'].map(|right| rights.contains(right));
        let (range, file_offset) = (hex(start)?..hex(end)?, hex(offset)?);
        Some(Self { range, readable, writable, executable, file_offset, name: name.trim_start().into() })
    }

    pub fn len(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }

    pub fn is_of_file(&self) -> bool {
        self.name.starts_with('/') && !self.is_stored_code()
    }

    pub fn is_stored_code(&self) -> bool {
        self.name.starts_with("/memfd:reopt stored code")
    }

    pub fn file_name(&self) -> &str {
        self.name.rsplit('/').next().unwrap()
    }
}

impl Process {
    /// A reading can miss a mapping that is being replaced just then, so two must agree.
    #[track_caller]
    pub fn mappings(self) -> Vec<Mapping> {
        let read = || self.proc_text("maps");
        let maps = wait_for("its mappings to stand still", || Some(read()).filter(|first| *first == read()));
        maps.lines().map(|line| Mapping::parse(line).unwrap_or_else(|| panic!("{line:?}"))).collect()
    }

    pub fn file_of(self, map: &Mapping) -> PathBuf {
        format!("/proc/{}/map_files/{:x}-{:x}", self.0, map.range.start, map.range.end).into()
    }

    /// The file that is mapped at an address, and the offset in it.
    #[track_caller]
    pub fn place_in_file(self, at: u64) -> (PathBuf, u64) {
        let map = self.mappings().into_iter().find(|map| map.range.contains(&at)).unwrap();
        (self.file_of(&map), at - map.range.start + map.file_offset)
    }

    /// The executable mappings of files: those that the loader made, which lie beside their file's data, and the others.
    #[track_caller]
    fn text_and_spares(self) -> (Vec<Mapping>, Vec<Mapping>) {
        let (mappings, mut text, mut spares) = (self.mappings(), Vec::new(), Vec::new());
        for of_one_file in mappings.chunk_by(|one, next| one.name == next.name).filter(|run| run[0].is_of_file()) {
            let is_loaded = of_one_file.iter().any(|map| !map.executable);
            let list = if is_loaded { &mut text } else { &mut spares };
            list.extend(of_one_file.iter().filter(|map| map.executable).cloned());
        }
        (text, spares)
    }

    /// The code of its files that it runs.
    #[track_caller]
    pub fn text(self) -> Vec<Mapping> {
        self.text_and_spares().0
    }

    /// The second mappings of that code, in which `reopt` prepares patches.
    #[track_caller]
    pub fn spares(self) -> Vec<Mapping> {
        self.text_and_spares().1
    }

    #[track_caller]
    pub fn executable_text(self) -> Mapping {
        let path = fs::read_link(format!("/proc/{}/exe", self.0)).unwrap();
        self.text().into_iter().find(|map| path.to_str() == Some(&map.name)).unwrap()
    }

    /// Its stretches of executable memory that is no file's, which are code caches unless the program makes code itself.
    #[track_caller]
    pub fn caches(self) -> Vec<Range<u64>> {
        let mut mappings = self.mappings();
        mappings.retain(|map| map.executable && (map.name.is_empty() || map.is_stored_code()));
        let stretches = mappings.chunk_by(|one, next| one.range.end == next.range.start);
        stretches.map(|stretch| stretch[0].range.start..stretch[stretch.len() - 1].range.end).collect()
    }
}
