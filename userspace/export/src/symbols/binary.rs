//! One ELF file: its code, symbols and relocated pointers.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};
use object::{
    Object, ObjectKind, ObjectSection, ObjectSegment, ObjectSymbol, ObjectSymbolTable, RelocationTarget, SymbolKind,
};
use reopt_profile::Module;

use super::locate::{self, Elf, Found};
use super::split::SplitFiles;
use super::{Dwarf, Probes, Search, demangle, printable};

/// How many times larger than its file a compressed section may claim to be.
const MAX_EXPANSION: u64 = 64;

pub struct Binary {
    file: Found,
    debug_file: Option<Found>,
    /// Virtual addresses, and the file offset of the first.
    segments: Vec<(Range<u64>, u64)>,
    is_relocatable: bool,
    symbols: BTreeMap<u64, Symbol>,
    pointers: BTreeMap<u64, Pointer>,
    plt: Vec<Range<u64>>,
    dwarf: OnceCell<Result<Dwarf>>,
}

pub struct Symbol {
    pub end: u64,
    pub is_code: bool,
    /// Never empty. The best known comes first.
    pub names: Vec<String>,
}

/// What the loader writes into a word.
enum Pointer {
    Address(u64),
    Import(String),
}

/// The contents of a section, decompressed, or nothing if it is absent.
pub(super) fn section<'a>(elf: &Elf<'a>, name: &str) -> Result<Cow<'a, [u8]>> {
    let Some(section) = elf.section_by_name(name) else { return Ok(Cow::default()) };
    let data = section.compressed_data()?;
    let limit = (elf.data().len() as u64).saturating_mul(MAX_EXPANSION);
    ensure!(data.uncompressed_size <= limit, "section {name} claims {} bytes", data.uncompressed_size);
    Ok(data.decompress()?)
}

impl Binary {
    pub(super) fn open(module: &Module, search: &Search) -> Result<Binary> {
        Self::read(search.binary(module.build_id(), module.file())?, search)
    }

    pub(super) fn read(file: Found, search: &Search) -> Result<Binary> {
        let elf = Elf::parse(&*file.data)?;
        let debug_file = if locate::has_dwarf(&elf) { None } else { search.debug_file(&elf, &file.path) };
        let debug = debug_file.as_ref().map(|found| Elf::parse(&*found.data)).transpose()?;
        let range = |start: u64, size: u64| start..start.saturating_add(size);
        let segments = elf.segments().map(|load| (range(load.address(), load.file_range().1), load.file_range().0));
        let plt = elf.sections().filter(|section| section.name().is_ok_and(|name| name.starts_with(".plt")));
        Ok(Binary {
            segments: segments.collect(),
            is_relocatable: elf.kind() == ObjectKind::Dynamic,
            symbols: symbols(&elf, debug.as_ref()),
            pointers: pointers(&elf),
            plt: plt.map(|section| range(section.address(), section.size())).collect(),
            dwarf: OnceCell::new(),
            file,
            debug_file,
        })
    }

    pub(super) fn data(&self) -> &[u8] {
        &self.file.data
    }

    pub fn path(&self) -> &Path {
        &self.file.path
    }

    /// The address of the first load segment of a file that can be loaded anywhere; otherwise zero.
    pub fn base(&self) -> u64 {
        self.segments.first().filter(|_| self.is_relocatable).map_or(0, |(range, _)| range.start)
    }

    /// The file's bytes from `address` to the end of its segment.
    fn bytes(&self, address: u64) -> Option<&[u8]> {
        let (range, offset) = self.segments.iter().find(|(range, _)| range.contains(&address))?;
        let segment = self.file.data.get(*offset as usize..)?.get(..(range.end - range.start) as usize)?;
        segment.get((address - range.start) as usize..)
    }

    /// The instructions that start in `range`.
    pub fn instructions(&self, range: Range<u64>) -> impl Iterator<Item = Instruction> {
        let bytes = self.bytes(range.start).unwrap_or_default();
        let decoder = Decoder::with_ip(64, bytes, range.start, DecoderOptions::NONE);
        decoder.into_iter().take_while(move |instruction| range.contains(&instruction.ip()))
    }

    pub fn symbols(&self) -> &BTreeMap<u64, Symbol> {
        &self.symbols
    }

    /// The symbol that holds `address`, with its first address.
    pub fn symbol(&self, address: u64) -> Option<(u64, &Symbol)> {
        let (start, symbol) = self.symbols.range(..=address).next_back()?;
        (address < symbol.end).then_some((*start, symbol))
    }

    /// The mangled name of the function or PLT stub that holds `address`.
    pub fn function_name(&self, address: u64) -> Option<String> {
        self.symbol(address).map(|(_, symbol)| symbol.names[0].clone()).or_else(|| self.stub_name(address))
    }

    fn stub_name(&self, address: u64) -> Option<String> {
        let plt = self.plt.iter().find(|plt| plt.contains(&address))?;
        let jump = self.instructions(address..plt.end).take(2).find(|next| next.mnemonic() == Mnemonic::Jmp)?;
        let name = match self.pointers.get(&jump.ip_rel_memory_address()).filter(|_| jump.is_ip_rel_memory_operand())? {
            Pointer::Import(name) => name,
            Pointer::Address(address) => &self.symbol(*address)?.1.names[0],
        };
        Some(format!("{name}@plt"))
    }

    fn pointer(&self, address: u64) -> Option<u64> {
        match self.pointers.get(&address) {
            Some(Pointer::Address(target)) => Some(*target),
            Some(Pointer::Import(_)) => None,
            None => self.bytes(address)?.first_chunk().map(|word| u64::from_le_bytes(*word)),
        }
    }

    /// The mangled name of the vtable that `pointer` points into. A stripped file has it in its type information.
    pub fn vtable_name(&self, pointer: u64) -> Option<String> {
        if let Some((_, symbol)) = self.symbol(pointer).filter(|(_, symbol)| symbol.names[0].starts_with("_ZT")) {
            return Some(symbol.names[0].clone());
        }
        let type_info = self.pointer(pointer.checked_sub(8)?)?;
        let name = self.bytes(self.pointer(type_info.checked_add(8)?)?)?;
        let name = std::ffi::CStr::from_bytes_until_nul(name).ok()?.to_str().ok()?;
        // GCC marks the name of a class with internal linkage with a star.
        let name = format!("_ZTV{}", name.trim_start_matches('*'));
        (demangle(&name) != name).then(|| printable(&name))
    }

    pub(super) fn dwarf(&self, search: &Search) -> Result<&Dwarf> {
        let dwarf = self.dwarf.get_or_init(|| {
            let found = self.debug_file.as_ref().unwrap_or(&self.file);
            let (elf, name) = (Elf::parse(&*found.data)?, printable(&found.path.to_string_lossy()));
            if !locate::has_dwarf(&elf) {
                bail!("{name} has no debug information: {}", locate::advice(&found.path));
            }
            let load = || {
                let supplement = search.supplement(&elf, &found.path)?;
                let supplement = supplement.as_ref().map(|found| Elf::parse(&*found.data)).transpose()?;
                Dwarf::load(&elf, supplement.as_ref(), SplitFiles::new(search, [&self.file.path, &found.path]))
            };
            load().with_context(|| format!("cannot read the debug information in {name}"))
        });
        dwarf.as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    /// The pseudo-probes, if the file was built with them.
    pub fn probes(&self) -> Result<Option<Probes>> {
        for found in [Some(&self.file), self.debug_file.as_ref()].into_iter().flatten() {
            let elf = Elf::parse(&*found.data)?;
            let (descriptors, probes) = (section(&elf, ".pseudo_probe_desc")?, section(&elf, ".pseudo_probe")?);
            if !descriptors.is_empty() && !probes.is_empty() {
                let probes = Probes::parse(&descriptors, &probes, self);
                return probes.map(Some).with_context(|| format!("{}: damaged pseudo-probes", found.path.display()));
            }
        }
        Ok(None)
    }
}

fn symbols<'a>(elf: &Elf<'a>, debug: Option<&Elf<'a>>) -> BTreeMap<u64, Symbol> {
    let all = elf.symbols().chain(elf.dynamic_symbols()).chain(debug.into_iter().flat_map(|debug| debug.symbols()));
    let wanted =
        all.filter(|symbol| !symbol.is_undefined() && matches!(symbol.kind(), SymbolKind::Text | SymbolKind::Data));
    let mut named: Vec<_> = wanted.filter_map(|symbol| Some((symbol.name().ok()?, symbol))).collect();
    // Among aliases, `malloc` is better known than `__libc_malloc`, and a constructor's body is `C2`, not `C1`.
    named.sort_by_key(|(name, symbol)| {
        let underscores = name.len() - name.trim_start_matches('_').len();
        (symbol.is_local(), underscores, name.len(), Reverse(*name))
    });
    named.dedup_by_key(|(name, symbol)| (*name, symbol.address()));
    let mut symbols: BTreeMap<u64, Symbol> = BTreeMap::new();
    for (name, symbol) in named.into_iter().filter(|(name, _)| !name.is_empty()) {
        let is_code = symbol.kind() == SymbolKind::Text;
        let entry = symbols.entry(symbol.address()).or_insert(Symbol { end: 0, is_code, names: Vec::new() });
        entry.end = entry.end.max(symbol.address().saturating_add(symbol.size().max(1)));
        entry.names.push(printable(name));
    }
    symbols
}

fn pointers(elf: &Elf) -> BTreeMap<u64, Pointer> {
    let table = elf.dynamic_symbol_table();
    let relocations = elf.dynamic_relocations().into_iter().flatten();
    let pointers = relocations.filter(|(_, relocation)| !relocation.has_implicit_addend());
    let pointers = pointers.filter_map(|(address, relocation)| {
        let RelocationTarget::Symbol(index) = relocation.target() else {
            return Some((address, Pointer::Address(relocation.addend() as u64)));
        };
        let symbol = table.as_ref()?.symbol_by_index(index).ok()?;
        Some(match symbol.is_undefined() {
            true => (address, Pointer::Import(printable(symbol.name().ok()?))),
            false => (address, Pointer::Address(symbol.address().wrapping_add_signed(relocation.addend()))),
        })
    });
    pointers.collect()
}
