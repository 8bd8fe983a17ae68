//! A function's source or disassembly, with a count on each line.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;

use iced_x86::{Formatter, IntelFormatter};
use reopt_profile::Location;

use crate::counts;
use crate::lcov::Coverage;
use crate::llvm::Samples;
use crate::symbols::{Binary, Symbols, demangle, printable, read_regular};

const MAX_SOURCE_BYTES: u64 = 64 << 20;
/// A longer function is cut, so that the page stays quick to open.
const MAX_ROWS: usize = 3000;
const READABLE_BY_ALL: u32 = 0o004;

pub struct Listing {
    pub title: String,
    pub rows: Vec<Row>,
    pub omitted: usize,
}

pub struct Row {
    pub label: String,
    pub count: Option<u64>,
    pub text: String,
}

/// The lines of the source files read so far.
#[derive(Default)]
pub struct Sources(BTreeMap<Rc<str>, Option<Vec<String>>>);

impl Listing {
    fn new(title: &str, rows: impl ExactSizeIterator<Item = Row>) -> Listing {
        Listing {
            title: title.to_owned(),
            omitted: rows.len().saturating_sub(MAX_ROWS),
            rows: rows.take(MAX_ROWS).collect(),
        }
    }

    /// The source of the function at `start` if it can be read, and else its disassembly.
    pub fn of(
        symbols: &Symbols,
        start: Location,
        coverage: Option<&Coverage>,
        sources: &mut Sources,
    ) -> Option<Listing> {
        let binary = symbols.binary(start.module).ok()?;
        let end = symbols.profile[start.module].functions().get(&start.address)?.end;
        let instructions = counts::instructions(symbols.profile, start.module, binary, start.address..end);
        let addresses = instructions.iter().map(|(instruction, _)| start.module.at(instruction.ip()));
        let source = coverage.and_then(|coverage| Self::source(symbols, binary, addresses, coverage, sources));
        let mut formatter = IntelFormatter::new();
        formatter.options_mut().set_hex_prefix("0x");
        formatter.options_mut().set_hex_suffix("");
        formatter.options_mut().set_uppercase_hex(false);
        formatter.options_mut().set_branch_leading_zeros(false);
        let rows = instructions.iter().map(|(instruction, count)| {
            let mut text = String::new();
            formatter.format(instruction, &mut text);
            let target = instruction.near_branch_target();
            if let Some(name) =
                binary.function_name(target).filter(|_| target != 0 && !(start.address..end).contains(&target))
            {
                text = format!("{text}  ; {}", demangle(&name));
            }
            Row { label: format!("{:#x}", instruction.ip()), count: *count, text }
        });
        source.or_else(|| Some(Listing::new("disassembly", rows)))
    }

    fn source(
        symbols: &Symbols,
        binary: &Binary,
        addresses: impl Iterator<Item = Location>,
        coverage: &Coverage,
        sources: &mut Sources,
    ) -> Option<Listing> {
        let frames: Vec<_> = addresses.filter_map(|at| symbols.frames(at).into_iter().next()).collect();
        let (file, first) = frames.first().map(|frame| (&frame.position.file, frame.function.line))?;
        let first = first?.max(1);
        let last = frames.iter().filter(|frame| frame.position.file == *file).map(|frame| frame.position.line).max()?;
        let text = sources.0.entry(file.clone()).or_insert_with(|| read_source(Path::new(&**file), binary.path()));
        let lines = text.as_ref()?.get(first as usize - 1..last as usize)?;
        let counts = &coverage.files.get(file)?.lines;
        let rows = lines.iter().enumerate().map(|(index, text)| {
            let line = first + index as u64;
            Row { label: line.to_string(), count: counts.get(&line).copied().flatten(), text: text.clone() }
        });
        Some(Listing::new(file, rows))
    }

    /// The lines of an LLVM record, which knows no source file.
    pub fn of_record(samples: &Samples) -> Listing {
        let lines = samples.lines.iter().map(|(key, line)| {
            let targets = line.targets.iter().map(|(name, count)| format!("calls {} {count} times", demangle(name)));
            (*key, line.count, targets.collect::<Vec<_>>().join(", "))
        });
        let inlined = samples.inlined.iter();
        let inlined = inlined.map(|((key, name), callee)| (*key, callee.total, format!("inlined {}", demangle(name))));
        let mut rows: Vec<_> = lines.chain(inlined).collect();
        rows.sort();
        let rows = rows.into_iter().map(|(key, count, text)| Row { label: key.to_string(), count: Some(count), text });
        Listing::new(if samples.checksum.is_some() { "probes" } else { "line offsets" }, rows)
    }
}

/// Debug information can name any file, and root can read any. So a file is shown only if it has the same owner as
/// the binary, or if everyone may read it.
fn read_source(path: &Path, binary: &Path) -> Option<Vec<String>> {
    let metadata = fs::metadata(path).ok()?;
    if metadata.mode() & READABLE_BY_ALL == 0 && metadata.uid() != fs::metadata(binary).ok()?.uid() {
        return None;
    }
    let data = read_regular(path, MAX_SOURCE_BYTES).ok()?;
    Some(String::from_utf8_lossy(&data).lines().map(|line| printable(&line.replace('\t', "    "))).collect())
}
