//! Coverage by source file, and its LCOV form. Code that was not counted is left out, never shown as zero.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::rc::Rc;

use anyhow::{Result, ensure};
use reopt_profile::{Kind, ModuleId};

use crate::symbols::{Frame, Symbols};
use crate::{add, counts};

#[derive(Default)]
pub struct Coverage {
    pub(crate) files: BTreeMap<Rc<str>, FileCoverage>,
    /// Functions with source lines of which the profile does not know whether they ran.
    pub unknown_functions: usize,
}

#[derive(Default)]
pub(crate) struct FileCoverage {
    /// The first line and the entry count, by mangled name.
    pub functions: BTreeMap<String, (u64, u64)>,
    /// `None` for a line whose counted code never ran but which has other code too.
    pub lines: BTreeMap<u64, Option<u64>>,
    /// How often each conditional branch of a line fell through and was taken, or each case of a switch.
    branches: BTreeMap<u64, Vec<Vec<u64>>>,
}

/// Combines the counts of two parts of a line. A zero beside an unknown part proves nothing.
fn combine(a: Option<u64>, b: Option<u64>, both: fn(u64, u64) -> u64) -> Option<u64> {
    match (a, b) {
        (Some(a), Some(b)) => Some(both(a, b)),
        (a, b) => a.or(b).filter(|count| *count > 0),
    }
}

impl Coverage {
    /// A line's count is the largest among its instructions in one copy of its function, summed over the copies.
    pub fn of(symbols: &Symbols, id: ModuleId) -> Result<Coverage> {
        let (profile, binary, dwarf) = (symbols.profile, symbols.binary(id)?, symbols.dwarf(id)?);
        let mut coverage = Coverage::default();
        for range in counts::functions(profile, id, binary) {
            let start = id.at(range.start);
            let Some(first) = dwarf.frames(range.start)?.into_iter().next() else { continue };
            coverage.add_function(symbols.function_name(start), first, profile.entry_count(start));
            let mut lines: BTreeMap<(usize, Rc<str>, u64), Option<u64>> = BTreeMap::new();
            let mut inlined: BTreeMap<usize, (Frame, Option<u64>)> = BTreeMap::new();
            for (instruction, count) in counts::instructions(profile, id, binary, range) {
                let at = id.at(instruction.ip());
                let frames = dwarf.frames(at.address)?;
                // Alignment padding is in no block, and says nothing about the line before it.
                if count.is_none() && instruction.mnemonic() == iced_x86::Mnemonic::Nop {
                    continue;
                }
                // A line that calls an inlined function ran if that did.
                for frame in frames.iter().filter(|frame| frame.position.line > 0 && !frame.position.file.is_empty()) {
                    let line = lines.entry((frame.instance, frame.position.file.clone(), frame.position.line));
                    line.and_modify(|most| *most = combine(*most, count, u64::max)).or_insert(count);
                }
                for frame in frames.iter().skip(1).filter(|frame| frame.position.line > 0) {
                    let (_, entries) = inlined.entry(frame.instance).or_insert_with(|| (frame.clone(), count));
                    // No instruction counts an inlined function's entries, so the first that has run stands in.
                    *entries = combine(*entries, count, |first, later| if first > 0 { first } else { later });
                }
                let outcomes = match (profile.branch_probability(at), profile.switch_probabilities(at)) {
                    (Some(taken), _) => vec![taken.total - taken.count, taken.count],
                    (_, Some(cases)) => {
                        cases.iter().filter(|c| c.target.is_some()).map(|c| c.probability.count).collect()
                    }
                    _ => continue,
                };
                if let Some(Frame { position, .. }) = frames.last().filter(|leaf| leaf.position.line > 0) {
                    let file = coverage.files.entry(position.file.clone()).or_default();
                    file.branches.entry(position.line).or_default().push(outcomes);
                }
            }
            for (frame, entries) in inlined.into_values().filter(|(_, entries)| entries.is_some()) {
                coverage.add_function(frame.function.mangled().to_owned(), frame, entries);
            }
            for ((_, file, line), count) in lines {
                let line = coverage.files.entry(file).or_default().lines.entry(line);
                line.and_modify(|total| *total = combine(*total, count, u64::saturating_add)).or_insert(count);
            }
        }
        coverage.files.values_mut().for_each(FileCoverage::reconcile);
        coverage.files.retain(|name, file| !name.is_empty() && file.known_lines().next().is_some());
        Ok(coverage)
    }

    fn add_function(&mut self, symbol: String, first: Frame, entries: Option<u64>) {
        if symbol.is_empty() || symbol.contains(".cold") {
            return;
        }
        let Some(entries) = entries else {
            self.unknown_functions += 1;
            return;
        };
        let line = first.function.line.unwrap_or(first.position.line).max(1);
        // Of a constructor's aliases, this is the one that gcov reports.
        let name = first.function.linkage_name.clone().unwrap_or(symbol);
        add(
            &mut self.files.entry(first.position.file).or_default().functions.entry(name).or_insert((line, 0)).1,
            entries,
        );
    }

    pub fn to_lcov(&self) -> Result<String> {
        let mut text = String::from("TN:\n");
        for (name, file) in &self.files {
            writeln!(text, "SF:{name}")?;
            file.write(&mut text)?;
            writeln!(text, "end_of_record")?;
        }
        Ok(text)
    }
}

impl FileCoverage {
    pub fn known_lines(&self) -> impl Iterator<Item = (u64, u64)> {
        self.lines.iter().filter_map(|(line, count)| Some((*line, (*count)?)))
    }

    /// LCOV 2 rejects a file whose functions, lines and branches disagree.
    fn reconcile(&mut self) {
        let mut starts: BTreeMap<u64, u64> = BTreeMap::new();
        self.functions.values().for_each(|&(line, entries)| add(starts.entry(line).or_default(), entries));
        for (&line, &entries) in &starts {
            let count = self.lines.entry(line).or_default();
            *count = Some(count.filter(|&count| count > 0).unwrap_or(entries));
        }
        // It takes a function to end where the next starts, which a lambda does not.
        let mut end = u64::MAX;
        for (&line, &entries) in starts.iter().rev() {
            if entries == 0 && self.lines.range(line..end.max(line)).any(|(_, count)| *count > Some(0)) {
                self.functions.retain(|_, function| function.0 != line);
            } else {
                end = line;
            }
        }
    }

    fn write(&self, text: &mut String) -> std::fmt::Result {
        for (name, (line, _)) in &self.functions {
            writeln!(text, "FN:{line},{name}")?;
        }
        for (name, (_, entries)) in &self.functions {
            writeln!(text, "FNDA:{entries},{name}")?;
        }
        let hit = self.functions.values().filter(|(_, entries)| *entries > 0).count();
        writeln!(text, "FNF:{}\nFNH:{hit}", self.functions.len())?;
        let (mut found, mut hit) = (0, 0);
        for (line, branches) in self.branches.iter().filter(|(line, _)| matches!(self.lines.get(line), Some(Some(_)))) {
            // A line that ran may not list only branches that were never reached.
            if self.lines[line] > Some(0) && branches.iter().flatten().all(|count| *count == 0) {
                continue;
            }
            for (block, outcomes) in branches.iter().enumerate() {
                let was_reached = outcomes.iter().any(|count| *count > 0);
                for (branch, count) in outcomes.iter().enumerate() {
                    let taken = if was_reached { count.to_string() } else { "-".to_owned() };
                    writeln!(text, "BRDA:{line},{block},{branch},{taken}")?;
                    found += 1;
                    hit += usize::from(*count > 0);
                }
            }
        }
        writeln!(text, "BRF:{found}\nBRH:{hit}")?;
        for (line, count) in self.known_lines() {
            writeln!(text, "DA:{line},{count}")?;
        }
        let hit = self.known_lines().filter(|(_, count)| *count > 0).count();
        writeln!(text, "LF:{}\nLH:{hit}", self.known_lines().count())
    }
}

/// The coverage of one module, which must have been counted.
pub fn export(symbols: &Symbols, id: ModuleId) -> Result<Coverage> {
    let is_counted = symbols.profile.kind == Kind::Instrumented;
    ensure!(is_counted, "samples cannot tell which code never ran; record with --exact for coverage");
    let coverage = Coverage::of(symbols, id)?;
    ensure!(!coverage.files.is_empty(), "no code of {} that has source lines was counted", symbols.module_name(id));
    Ok(coverage)
}
