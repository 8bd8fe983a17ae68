//! From a process's addresses to functions, source lines and LLVM's basic blocks.

use std::cell::OnceCell;
use std::ops::Range;

use reopt_controller::explain::{Explanation, LoadedFile};
use reopt_export::symbols::FileSymbols;
use reopt_image::Svma;
use reopt_image::block_map::BlockMap;

pub struct Places<'a> {
    explanation: &'a Explanation,
    files: Vec<File>,
}

/// Its symbols are read when they are first needed. Without them its code is shown by address.
struct File {
    loaded: LoadedFile,
    contents: OnceCell<Option<(FileSymbols, BlockMap)>>,
}

impl File {
    fn contents(&self) -> Option<&(FileSymbols, BlockMap)> {
        let read = || {
            let symbols = FileSymbols::open(&self.loaded.mapped_path).ok()?;
            let blocks = BlockMap::from_elf(symbols.bytes()).unwrap_or_default();
            Some((symbols, blocks))
        };
        self.contents.get_or_init(read).as_ref()
    }

    fn name(&self) -> String {
        self.loaded.name.replace(char::is_control, "\u{fffd}")
    }
}

impl<'a> Places<'a> {
    pub fn new(explanation: &'a Explanation) -> Self {
        let files = explanation.files().into_iter().map(|loaded| File { loaded, contents: OnceCell::new() });
        Self { explanation, files: files.collect() }
    }

    /// The file that holds `at`, and the address in it.
    fn locate(&self, at: u64) -> Option<(&File, u64)> {
        let file = self.files.iter().find(|file| file.loaded.extent.contains(&at))?;
        Some((file, Svma::from_loaded(at, file.loaded.bias).0))
    }

    /// As `objdump` would show it.
    pub fn file_address(&self, at: u64) -> u64 {
        self.locate(at).map_or(at, |(_, address)| address)
    }

    pub fn file_name(&self, at: u64) -> String {
        self.locate(at).map_or("no file".into(), |(file, _)| file.name())
    }

    /// Whether `start` is the first address of the file that holds `at`.
    pub fn starts_file_of(&self, start: u64, at: u64) -> bool {
        self.locate(at).is_some_and(|(file, _)| file.loaded.extent.start == start)
    }

    /// A name for the function that holds `at`, which `functions_called` accepts.
    pub fn function(&self, at: u64) -> String {
        let Some((file, address)) = self.locate(at) else { return "code in no file".into() };
        match (file.contents().and_then(|(symbols, _)| symbols.function(address)), self.explanation.function_at(at)) {
            (Some((name, _)), _) => name,
            (None, Some(function)) => format!("{}+{:#x}", file.name(), self.file_address(function.start)),
            (None, None) => file.name(),
        }
    }

    pub fn functions_called(&self, wanted: &str) -> Vec<Range<u64>> {
        let by_address =
            wanted.rsplit_once("+0x").and_then(|(name, hex)| Some((name, u64::from_str_radix(hex, 16).ok()?)));
        let in_file = |file: &File| {
            let addresses = match by_address {
                Some((name, address)) => Vec::from_iter((file.name() == name).then_some(address)),
                None => file.contents().map(|(symbols, _)| symbols.functions_called(wanted)).unwrap_or_default(),
            };
            let loaded = addresses.into_iter().map(|address| Svma(address).loaded(file.loaded.bias));
            let inside = loaded.filter(|at| file.loaded.extent.contains(at));
            inside.map(|at| self.explanation.function_at(at).unwrap_or(at..at + 1)).collect::<Vec<_>>()
        };
        self.files.iter().flat_map(in_file).collect()
    }

    /// The source file's name and the line.
    pub fn line(&self, at: u64) -> Option<(String, u64)> {
        let (file, address) = self.locate(at)?;
        file.contents()?.0.line(address)
    }

    pub fn llvm_block(&self, at: u64) -> Option<u32> {
        let (file, address) = self.locate(at)?;
        file.contents()?.1.lookup(Svma(address)).map(|block| block.id)
    }
}
