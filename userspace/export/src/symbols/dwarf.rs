//! Source positions from DWARF. Unlike `addr2line`, this gives discriminators and each function's first line, which
//! LLVM's profiles are keyed by.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use gimli::{AttributeValue, EndianArcSlice, LittleEndian, Reader as _, UnitOffset};

use super::binary::section;
use super::locate::Elf;
use super::printable;
use super::split::SplitFiles;

pub(super) type Reader = EndianArcSlice<LittleEndian>;
type Unit = gimli::Unit<Reader>;
type Entry = gimli::DebuggingInformationEntry<Reader>;

const MAX_INLINE_DEPTH: usize = 200;
/// How many references lead from a function's entry to its name at most. A damaged file may have a cycle.
const MAX_REFERENCES: usize = 8;
/// Damaged entries can all share one long list of ranges, so a unit may only have this many for each of its bytes.
const MAX_RANGES_PER_BYTE: usize = 4;

/// A position in one function, which may have been inlined.
#[derive(Clone, Debug)]
pub struct Frame {
    pub function: Rc<Declaration>,
    pub position: Position,
    /// Tells apart the copies of one function within a unit.
    pub instance: usize,
}

#[derive(Debug, Default)]
pub struct Declaration {
    pub linkage_name: Option<String>,
    pub name: Option<String>,
    pub line: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Position {
    pub file: Rc<str>,
    /// Zero for code that belongs to no line.
    pub line: u64,
    pub discriminator: u64,
}

impl Declaration {
    pub fn mangled(&self) -> &str {
        self.linkage_name.as_deref().or(self.name.as_deref()).unwrap_or_default()
    }
}

pub struct Dwarf {
    main: Units,
    supplement: Option<Units>,
    split: SplitFiles,
    /// The end of each range of code, and its unit, by its start.
    ranges: BTreeMap<u64, (u64, usize)>,
    indexes: Vec<OnceCell<Result<Index>>>,
}

struct Units {
    dwarf: Arc<gimli::Dwarf<Reader>>,
    units: Vec<Unit>,
}

/// One unit's line table and functions.
#[derive(Default)]
struct Index {
    /// A position holds from its address to the next row's.
    rows: BTreeMap<u64, Option<Position>>,
    scopes: Vec<Scope>,
    /// The end of each range and its scope, by the enclosing scope and the range's start.
    ranges: BTreeMap<(Option<usize>, u64), (u64, usize)>,
}

struct Scope {
    function: Rc<Declaration>,
    call: Position,
}

pub(super) fn reader(elf: &Elf, name: Option<&str>) -> Result<Reader> {
    Ok(Reader::new(name.map(|name| section(elf, name)).transpose()?.unwrap_or_default().into(), LittleEndian))
}

impl Units {
    fn load(elf: &Elf, supplement: Option<&Units>) -> Result<Units> {
        use gimli::SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro};
        let is_used = |id| !matches!(id, DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro);
        let mut dwarf = gimli::Dwarf::load(|id| reader(elf, is_used(id).then(|| id.name())))?;
        dwarf.sup = supplement.map(|supplement| supplement.dwarf.clone());
        Self::new(dwarf)
    }

    fn new(mut dwarf: gimli::Dwarf<Reader>) -> Result<Units> {
        dwarf.populate_abbreviations_cache(gimli::AbbreviationsCacheStrategy::Duplicates);
        let (mut headers, mut units) = (dwarf.units(), Vec::new());
        while let Some(header) = headers.next()? {
            units.push(dwarf.unit(header)?);
        }
        Ok(Units { dwarf: Arc::new(dwarf), units })
    }

    fn resolve(&self, offset: gimli::DebugInfoOffset) -> Option<(&Units, &Unit, UnitOffset)> {
        let after = self.units.partition_point(|unit| unit.header.offset().0 <= offset.0);
        let unit = &self.units[after.checked_sub(1)?];
        Some((self, unit, offset.to_unit_offset(&unit.header)?))
    }

    fn string(&self, unit: &Unit, value: Option<AttributeValue<Reader>>) -> Option<String> {
        Some(printable(&self.dwarf.attr_string(unit, value?).ok()?.to_string_lossy().ok()?))
    }

    fn file(&self, unit: &Unit, index: u64) -> Option<String> {
        let header = unit.line_program.as_ref()?.header();
        let file = header.file(index)?;
        let folder = file.directory(header).filter(|_| file.directory_index() != 0);
        let parts = [unit.comp_dir.clone().map(AttributeValue::String), folder, Some(file.path_name())];
        let path: PathBuf = parts.into_iter().filter_map(|part| self.string(unit, part)).collect();
        Some(path.components().collect::<PathBuf>().to_string_lossy().into_owned())
    }
}

/// Whether this is code that the linker kept. It moves the rest to address zero or to the top.
fn is_kept(range: &gimli::Range) -> bool {
    range.begin > 1 && range.begin < range.end
}

impl Dwarf {
    pub(super) fn load(elf: &Elf, supplement: Option<&Elf>, split: SplitFiles) -> Result<Dwarf> {
        let supplement = supplement.map(|elf| Units::load(elf, None)).transpose()?;
        let main = Units::load(elf, supplement.as_ref())?;
        let (mut ranges, mut budget) = (BTreeMap::new(), elf.data().len());
        for (index, unit) in main.units.iter().enumerate() {
            let mut list = main.dwarf.unit_ranges(unit)?;
            while let Some(range) = list.next()? {
                budget = budget.checked_sub(1).ok_or_else(|| anyhow!("too many address ranges"))?;
                if is_kept(&range) {
                    // Each unit that has an inline function claims the one copy, and the linker kept the first.
                    ranges.entry(range.begin).or_insert((range.end, index));
                }
            }
        }
        let indexes = main.units.iter().map(|_| OnceCell::new()).collect();
        Ok(Dwarf { main, supplement, split, ranges, indexes })
    }

    /// The position of `address` in its function, then in each function inlined there.
    pub fn frames(&self, address: u64) -> Result<Vec<Frame>> {
        let unit = self.ranges.range(..=address).next_back().filter(|(_, (end, _))| address < *end);
        let Some((_, (_, unit))) = unit else { return Ok(Vec::new()) };
        let index = self.index(*unit)?;
        let (mut frames, mut parent) = (Vec::<Frame>::new(), None);
        while let Some((_, &(end, instance))) = index.ranges.range((parent, 0)..=(parent, address)).next_back()
            && address < end
        {
            let scope = &index.scopes[instance];
            if let Some(caller) = frames.last_mut() {
                caller.position = scope.call.clone();
            }
            frames.push(Frame { function: scope.function.clone(), position: Position::default(), instance });
            parent = Some(instance);
        }
        if let (Some(leaf), Some((_, Some(position)))) = (frames.last_mut(), index.rows.range(..=address).next_back()) {
            leaf.position = position.clone();
        }
        Ok(frames)
    }

    /// The code of a line, in every file whose path `is_file` accepts.
    pub fn line_ranges(&self, is_file: impl Fn(&str) -> bool, line: u64) -> Result<Vec<Range<u64>>> {
        let mut ranges = Vec::new();
        for (number, unit) in self.main.units.iter().enumerate() {
            let files = unit.line_program.as_ref().map_or(0, |program| program.header().file_names().len() as u64);
            if (0..=files).filter_map(|file| self.main.file(unit, file)).any(|file| is_file(&file)) {
                let rows = &self.index(number)?.rows;
                for ((start, position), end) in rows.iter().zip(rows.keys().skip(1)) {
                    if position.as_ref().is_some_and(|position| position.line == line && is_file(&position.file)) {
                        ranges.push(*start..*end);
                    }
                }
            }
        }
        Ok(ranges)
    }

    fn index(&self, number: usize) -> Result<&Index> {
        let index = self.indexes[number].get_or_init(|| {
            let unit = &self.main.units[number];
            let mut files: HashMap<u64, Rc<str>> = HashMap::new();
            let mut file = |index| {
                files.entry(index).or_insert_with(|| self.main.file(unit, index).unwrap_or_default().into()).clone()
            };
            let mut index = Index { rows: rows(unit, &mut file)?, ..Index::default() };
            match unit.dwo_id {
                Some(id) => self.add_scopes(&self.split_unit(unit, id)?, 0, &mut index, &mut file)?,
                None => self.add_scopes(&self.main, number, &mut index, &mut file)?,
            }
            Ok(index)
        });
        index.as_ref().map_err(|error| anyhow!("cannot read the debug information: {error:#}"))
    }

    /// The functions of a unit that was built with `-gsplit-dwarf`. Its lines have stayed with its `skeleton`.
    fn split_unit(&self, skeleton: &Unit, id: gimli::DwoId) -> Result<Units> {
        let name =
            self.main.dwarf.attr_string(skeleton, skeleton.dwo_name()?.context("a split unit names no file")?)?;
        let parts = skeleton.comp_dir.iter().chain([&name]);
        let path: PathBuf = parts.map(|part| OsStr::from_bytes(part)).collect();
        let with_unit = |dwarf| {
            let mut found = Units::new(dwarf).ok()?;
            found.units.retain(|unit| unit.dwo_id == Some(id));
            found.units.first_mut()?.copy_relocated_attributes(skeleton);
            Some(found)
        };
        let found = self.split.candidates(id, &path, &self.main.dwarf).find_map(with_unit);
        found.with_context(|| {
            let path = printable(&path.to_string_lossy());
            format!(
                "{path} is missing, or of another build: pass its folder as --debug-dir, or a .dwp file as --binary"
            )
        })
    }

    fn add_scopes(
        &self,
        units: &Units,
        unit: usize,
        index: &mut Index,
        file: &mut dyn FnMut(u64) -> Rc<str>,
    ) -> Result<()> {
        let unit = &units.units[unit];
        let mut budget = unit.header.length_including_self().saturating_mul(MAX_RANGES_PER_BYTE);
        let mut open: Vec<(isize, usize)> = Vec::new();
        let mut entries = unit.entries();
        while let Some(entry) = entries.next_dfs()? {
            open.truncate(open.partition_point(|(depth, _)| *depth < entry.depth()));
            let parent = match (entry.tag(), open.last()) {
                (gimli::DW_TAG_subprogram, _) => None,
                (gimli::DW_TAG_inlined_subroutine, Some((_, scope))) => Some(*scope),
                _ => continue,
            };
            ensure!(open.len() < MAX_INLINE_DEPTH, "functions are nested more than {MAX_INLINE_DEPTH} deep");
            let (mut list, mut has_code) = (units.dwarf.die_ranges(unit, entry)?, false);
            while let Some(range) = list.next()? {
                budget = budget.checked_sub(1).ok_or_else(|| anyhow!("too many address ranges"))?;
                if is_kept(&range) {
                    index.ranges.insert((parent, range.begin), (range.end, index.scopes.len()));
                    has_code = true;
                }
            }
            if has_code {
                let call = Position {
                    file: number(entry, gimli::DW_AT_call_file).map(&mut *file).unwrap_or_default(),
                    line: number(entry, gimli::DW_AT_call_line).unwrap_or(0),
                    discriminator: number(entry, gimli::DW_AT_GNU_discriminator).unwrap_or(0),
                };
                open.push((entry.depth(), index.scopes.len()));
                index.scopes.push(Scope { function: Rc::new(self.declaration(units, unit, entry.offset())?), call });
            }
        }
        Ok(())
    }

    fn declaration(&self, units: &Units, unit: &Unit, offset: UnitOffset) -> Result<Declaration> {
        let mut found = Declaration::default();
        let mut next = Some((units, unit, offset));
        for _ in 0..MAX_REFERENCES {
            let Some((units, unit, offset)) = next else { break };
            let entry = unit.entry(offset)?;
            let either = |a, b| entry.attr_value(a).or_else(|| entry.attr_value(b));
            let linkage_name = either(gimli::DW_AT_linkage_name, gimli::DW_AT_MIPS_linkage_name);
            found.linkage_name = found.linkage_name.or_else(|| units.string(unit, linkage_name));
            found.name = found.name.or_else(|| units.string(unit, entry.attr_value(gimli::DW_AT_name)));
            found.line = found.line.or_else(|| number(&entry, gimli::DW_AT_decl_line));
            next = match either(gimli::DW_AT_abstract_origin, gimli::DW_AT_specification) {
                Some(AttributeValue::UnitRef(offset)) => Some((units, unit, offset)),
                Some(AttributeValue::DebugInfoRef(offset)) => units.resolve(offset),
                Some(AttributeValue::DebugInfoRefSup(offset)) => {
                    self.supplement.as_ref().and_then(|s| s.resolve(offset))
                }
                _ => None,
            };
        }
        Ok(found)
    }
}

fn number(entry: &Entry, name: gimli::DwAt) -> Option<u64> {
    entry.attr(name)?.raw_value().udata_value()
}

fn rows(unit: &Unit, file: &mut dyn FnMut(u64) -> Rc<str>) -> Result<BTreeMap<u64, Option<Position>>> {
    let mut table = BTreeMap::new();
    let Some(program) = unit.line_program.clone() else { return Ok(table) };
    let (mut rows, mut sequence_start) = (program.rows(), None);
    while let Some((_, row)) = rows.next_row()? {
        let discarded = *sequence_start.get_or_insert(row.address()) == 0;
        if row.end_sequence() {
            sequence_start = None;
            if !discarded {
                table.entry(row.address()).or_insert(None);
            }
        } else if !discarded {
            let line = row.line().map_or(0, |line| line.get());
            let position = Position { file: file(row.file_index()), line, discriminator: row.discriminator() };
            table.insert(row.address(), Some(position));
        }
    }
    Ok(table)
}
