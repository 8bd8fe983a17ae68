//! What the loader sees in an ELF file: segments, dependencies, symbols and the slots that it fills.

use std::fs::File;
use std::hash::BuildHasher;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::sync::OnceLock;

use object::read::elf::{ElfFile64, FileHeader, ProgramHeader, Rela, SectionHeader};
use object::{LittleEndian as LE, Object, ObjectSection, ObjectSymbol, ReadCache, SymbolKind, elf};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::frames::{Frame, FrameIndex};
use crate::{ImageError, Svma};

/// The most that one read takes from a file, whatever its headers claim.
const PAGE: u64 = 4096;
const SHORT_READ: usize = 64;
const MAX_READ: u64 = 256 << 20;

type Elf<'a> = ElfFile64<'a, LE, &'a ReadCache<&'a File>>;

#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub start: Svma,
    pub file_offset: u64,
    pub file_size: u64,
    pub memory_size: u64,
    pub executable: bool,
    pub writable: bool,
}

#[derive(Clone, Debug)]
pub struct Symbol {
    pub start: Svma,
    pub size: u64,
    pub name: Box<str>,
}

pub struct Image {
    file: File,
    /// The page of the file that a short read has last met, by its offset.
    last_page: Mutex<(u64, Vec<u8>)>,
    pub segments: Vec<Segment>,
    /// Writable in the file, but read-only once the loader has relocated it.
    pub relro: Option<Range<Svma>>,
    pub build_id: Option<Vec<u8>>,
    pub soname: Option<String>,
    pub needed: Vec<String>,
    pub has_text_relocations: bool,
    sections: Vec<(String, Range<Svma>)>,
    /// Its `_r_debug`, through which a loader tells debuggers what it is doing.
    pub debug_state: Option<Svma>,
    functions: Vec<Symbol>,
    imports: FxHashSet<Box<str>>,
    /// Sorted. Each function that it exports: the hash of its name, its address, and the word of its symbol that holds that.
    exports: Vec<(u64, Svma, Svma)>,
    slots: FxHashMap<Svma, Box<str>>,
    /// The same by the hashes of their names, sorted.
    slots_by_name: Vec<(u64, Svma)>,
    eh_frame_hdr: Option<Range<Svma>>,
    frames: OnceLock<Option<FrameIndex>>,
}

fn span(start: u64, size: u64) -> Range<Svma> {
    Svma(start)..Svma(start.saturating_add(size))
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

impl Image {
    pub fn open(file: File) -> Result<Self, ImageError> {
        let cache = ReadCache::new(&file);
        if !matches!(object::FileKind::parse(&cache), Ok(object::FileKind::Elf64)) {
            return Err(ImageError::NotX86_64);
        }
        let elf = Elf::parse(&cache)?;
        if elf.elf_header().e_machine(LE) != elf::EM_X86_64 {
            return Err(ImageError::NotX86_64);
        }
        let headers = elf.elf_program_headers();
        let header_range =
            |kind| headers.iter().find(|h| h.p_type(LE) == kind).map(|h| span(h.p_vaddr(LE), h.p_memsz(LE)));
        let segments = headers.iter().filter(|h| h.p_type(LE) == elf::PT_LOAD).map(|h| Segment {
            start: Svma(h.p_vaddr(LE)),
            file_offset: h.p_offset(LE),
            file_size: h.p_filesz(LE),
            memory_size: h.p_memsz(LE),
            executable: h.p_flags(LE).contains(elf::PF_X),
            writable: h.p_flags(LE).contains(elf::PF_W),
        });
        let (mut soname, mut needed, mut has_text_relocations) = (None, Vec::new(), false);
        let dynamic = elf.elf_dynamic_table()?;
        for entry in &dynamic {
            match entry.tag {
                elf::DT_SONAME => soname = Some(text(dynamic.string(entry)?)),
                elf::DT_NEEDED => needed.push(text(dynamic.string(entry)?)),
                elf::DT_TEXTREL => has_text_relocations = true,
                _ => {}
            }
        }
        let slots = loader_slots(&elf)?;
        let undefined = elf.dynamic_symbols().filter(|symbol| symbol.is_undefined());
        Ok(Self {
            last_page: Mutex::new((u64::MAX, Vec::new())),
            segments: segments.collect(),
            relro: header_range(elf::PT_GNU_RELRO),
            eh_frame_hdr: header_range(elf::PT_GNU_EH_FRAME),
            build_id: elf.build_id().ok().flatten().map(<[u8]>::to_vec),
            soname,
            needed,
            has_text_relocations,
            sections: elf
                .sections()
                .filter_map(|s| Some((text(s.name_bytes().ok()?), span(s.address(), s.size()))))
                .collect(),
            debug_state: elf
                .dynamic_symbols()
                .find(|it| it.is_definition() && it.name() == Ok("_r_debug"))
                .map(|it| Svma(it.address())),
            functions: function_symbols(&elf),
            imports: undefined.filter_map(|symbol| symbol.name().ok().map(Box::from)).collect(),
            exports: sorted(exports(&elf)),
            slots_by_name: sorted(slots.iter().map(|(&at, name)| (FxBuildHasher.hash_one(&**name), at)).collect()),
            slots,
            frames: OnceLock::new(),
            file: file.try_clone().map_err(|_| ImageError::Unsupported("too many open files"))?,
        })
    }

    /// The addresses that the loader reserves for the file.
    pub fn extent(&self) -> Range<Svma> {
        let start = self.segments.iter().map(|s| s.start).min().unwrap_or(Svma(0));
        let end = self.segments.iter().map(|s| span(s.start.0, s.memory_size).end).max().unwrap_or(start);
        start..end
    }

    /// The segment whose file contents hold `at`.
    pub fn segment_at(&self, at: Svma) -> Option<&Segment> {
        self.segments.iter().find(|s| span(s.start.0, s.file_size).contains(&at))
    }

    pub fn file_offset(&self, at: Svma) -> Option<u64> {
        let segment = self.segment_at(at)?;
        segment.file_offset.checked_add(at.0 - segment.start.0)
    }

    /// Up to `len` bytes of the file at `at`: fewer where its segment ends.
    pub fn read(&self, at: Svma, len: u64) -> Option<Vec<u8>> {
        let segment = self.segment_at(at)?;
        let len = len.min(segment.file_size - (at.0 - segment.start.0)).min(MAX_READ);
        self.read_file(self.file_offset(at)?, len as usize).filter(|bytes| bytes.len() as u64 == len)
    }

    /// Up to `len` bytes: fewer at the end of the file. Short reads that are near each other share a system call.
    pub fn read_file(&self, offset: u64, len: usize) -> Option<Vec<u8>> {
        let read = |offset: u64, len: usize| {
            let mut bytes = vec![0; len];
            let found = self.file.read_at(&mut bytes, offset).ok()?;
            bytes.truncate(found);
            Some(bytes)
        };
        let (page, within) = (offset / PAGE * PAGE, (offset % PAGE) as usize);
        match self.last_page.try_lock() {
            Ok(mut last) if len <= SHORT_READ && within + len <= PAGE as usize => {
                if last.0 != page {
                    *last = (page, read(page, PAGE as usize)?);
                }
                Some(last.1.iter().skip(within).take(len).copied().collect())
            }
            _ => read(offset, len),
        }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn section(&self, name: &str) -> Option<Range<Svma>> {
        self.sections.iter().find(|(found, _)| found == name).map(|(_, range)| range.clone())
    }

    pub fn sections(&self) -> impl Iterator<Item = (&str, Range<Svma>)> {
        self.sections.iter().map(|(name, range)| (name.as_str(), range.clone()))
    }

    /// Function symbols, by address. A stripped file has only those that it exports.
    pub fn symbols(&self) -> &[Symbol] {
        &self.functions
    }

    pub fn symbol_named(&self, name: &str) -> Option<&Symbol> {
        self.functions.iter().find(|symbol| &*symbol.name == name)
    }

    pub fn symbol_at(&self, at: Svma) -> Option<&Symbol> {
        let symbol = self.functions[..self.functions.partition_point(|s| s.start <= at)].last()?;
        (at.0 - symbol.start.0 < symbol.size.max(1)).then_some(symbol)
    }

    pub fn imports(&self, name: &str) -> bool {
        self.imports.contains(name)
    }

    pub fn all_imports(&self) -> impl Iterator<Item = &str> {
        self.imports.iter().map(|name| &**name)
    }

    /// For each version of a function that it exports: its address, and the word from which the loader learns that.
    pub fn exports<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (Svma, Svma)> + 'a {
        let wanted = FxBuildHasher.hash_one(name);
        let is_named = move |start: Svma| {
            let there = self.functions[self.functions.partition_point(|it| it.start < start)..].iter();
            there.take_while(|it| it.start == start).any(|it| &*it.name == name)
        };
        let namesakes = self.exports[self.exports.partition_point(|it| it.0 < wanted)..].iter();
        namesakes
            .take_while(move |it| it.0 == wanted)
            .filter(move |it| is_named(it.1))
            .map(|&(_, start, word)| (start, word))
    }

    /// If only the loader writes the pointer at `at`, the symbol that it stands for (empty for an `IRELATIVE` slot).
    pub fn loader_slot(&self, at: Svma) -> Option<&str> {
        self.slots.get(&at).map(|name| &**name)
    }

    /// Every slot that the loader fills with the address of `symbol`.
    pub fn slots_for<'a>(&'a self, symbol: &'a str) -> impl Iterator<Item = Svma> + 'a {
        let wanted = FxBuildHasher.hash_one(symbol);
        let namesakes = self.slots_by_name[self.slots_by_name.partition_point(|it| it.0 < wanted)..].iter();
        namesakes
            .take_while(move |it| it.0 == wanted)
            .map(|it| it.1)
            .filter(move |&at| self.loader_slot(at) == Some(symbol))
    }

    fn frames(&self) -> Option<&FrameIndex> {
        self.frames.get_or_init(|| FrameIndex::load(self, self.eh_frame_hdr.clone())).as_ref()
    }

    /// The function that holds `at`. A function is what one `.eh_frame` entry covers, so a `.cold` part is its own.
    pub fn function_at(&self, at: Svma) -> Option<Range<Svma>> {
        self.frames()?.function_at(at)
    }

    /// The start of every function, in order.
    pub fn function_starts(&self) -> impl Iterator<Item = Svma> + '_ {
        self.frames().into_iter().flat_map(FrameIndex::starts)
    }

    /// The unwind rows and exception handlers of the function that holds `at`, at addresses moved by `bias`.
    pub fn frame(&self, at: Svma, bias: u64) -> Result<Frame, ImageError> {
        self.frames().ok_or(ImageError::Unsupported("no unwind table"))?.frame(self, at, bias)
    }
}

fn function_symbols(elf: &Elf) -> Vec<Symbol> {
    let defined = elf.symbols().chain(elf.dynamic_symbols()).filter(|s| s.is_definition());
    let mut symbols: Vec<Symbol> = defined
        .filter(|s| s.kind() == SymbolKind::Text)
        .filter_map(|s| Some(Symbol { start: Svma(s.address()), size: s.size(), name: s.name().ok()?.into() }))
        .collect();
    // Of several names for one address, `symbol_at` answers with the last: the shortest.
    symbols.sort_unstable_by(|a, b| (a.start, b.name.len(), &a.name).cmp(&(b.start, a.name.len(), &b.name)));
    symbols.dedup_by(|a, b| a.start == b.start && a.name == b.name);
    symbols
}

fn sorted<T: Ord>(mut list: Vec<T>) -> Vec<T> {
    list.sort_unstable();
    list
}

fn exports(elf: &Elf) -> Vec<(u64, Svma, Svma)> {
    let Some(table) = elf.section_by_name(".dynsym").map(|section| section.address()) else { return Vec::new() };
    let word = |index: usize| index * size_of::<elf::Sym64<LE>>() + std::mem::offset_of!(elf::Sym64<LE>, st_value);
    let functions = elf.dynamic_symbols().filter(|s| s.is_definition() && s.kind() == SymbolKind::Text);
    functions
        .filter_map(|s| {
            Some((
                FxBuildHasher.hash_one(s.name().ok()?),
                Svma(s.address()),
                Svma(table.checked_add(word(s.index().0) as u64)?),
            ))
        })
        .collect()
}

fn loader_slots(elf: &Elf) -> Result<FxHashMap<Svma, Box<str>>, ImageError> {
    let symbols = elf.elf_dynamic_symbol_table();
    // An IRELATIVE relocation can also initialise an ordinary variable, so only the offset tables count.
    let tables: Vec<_> = [".got", ".got.plt"]
        .iter()
        .filter_map(|name| elf.section_by_name(name))
        .map(|section| span(section.address(), section.size()))
        .collect();
    let mut slots = FxHashMap::default();
    for section in elf.elf_section_table().iter() {
        let Some((relocations, _)) = section.rela(LE, elf.data())? else { continue };
        for relocation in relocations {
            let at = Svma(relocation.r_offset(LE));
            let name = match relocation.r_type(LE, false) {
                elf::R_X86_64_JUMP_SLOT | elf::R_X86_64_GLOB_DAT => relocation
                    .symbol(LE, false)
                    .and_then(|index| symbols.symbol_name(LE, symbols.symbol(index).ok()?).ok())
                    .unwrap_or_default(),
                elf::R_X86_64_IRELATIVE if tables.iter().any(|table| table.contains(&at)) => b"",
                _ => continue,
            };
            slots.insert(at, text(name).into());
        }
    }
    Ok(slots)
}
