//! Names and source lines for one ELF file that is at hand, with no profile.

use std::path::Path;

use anyhow::Result;

use super::locate::{Found, MAX_ELF_BYTES};
use super::{Binary, Search, canonical, demangle, file_name, is_called, read_regular};

pub struct FileSymbols(Binary);

impl FileSymbols {
    pub fn open(path: &Path) -> Result<Self> {
        let file = Found { path: path.to_owned(), data: read_regular(path, MAX_ELF_BYTES)? };
        Binary::read(file, &Search::default()).map(Self)
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.data()
    }

    /// The readable name of the function that holds `address`, with its first address.
    pub fn function(&self, address: u64) -> Option<(String, u64)> {
        self.0.symbol(address).map(|(start, symbol)| (demangle(&symbol.names[0]), start))
    }

    /// The first address of each function that a user may mean by `wanted`, its clones and cold parts included.
    pub fn functions_called(&self, wanted: &str) -> Vec<u64> {
        let answers = |name: &String| name == wanted || is_called(canonical(name), wanted);
        let found = self.0.symbols().iter().filter(|(_, symbol)| symbol.is_code && symbol.names.iter().any(answers));
        found.map(|(start, _)| *start).collect()
    }

    /// The source file's name and the line, in the innermost function that was inlined there.
    pub fn line(&self, address: u64) -> Option<(String, u64)> {
        let frames = self.0.dwarf(&Search::default()).and_then(|dwarf| dwarf.frames(address)).ok()?;
        let position = &frames.last().filter(|frame| frame.position.line != 0)?.position;
        Some((file_name(&position.file).to_owned(), position.line))
    }
}
