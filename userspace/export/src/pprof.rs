//! The gzipped protocol buffer that `pprof` reads. Field numbers are those of its `profile.proto`.

use std::collections::HashMap;
use std::io::Write;

use anyhow::{Result, ensure};
use flate2::{Compression, write::GzEncoder};
use prost::Message;
use reopt_profile::{Location, ModuleId};

use crate::stacks;
use crate::symbols::{Symbols, demangle};

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    places: Vec<Place>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, tag = "10")]
    duration_ns: i64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(int64, tag = "12")]
    period: i64,
}

#[derive(Clone, Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    name: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    places: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "3")]
    limit: u64,
    #[prost(uint64, tag = "5")]
    path: u64,
    #[prost(uint64, tag = "6")]
    build_id: u64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Place {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping: u64,
    #[prost(uint64, tag = "3")]
    address: u64,
    /// Innermost first.
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(uint64, tag = "2")]
    line: u64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "3")]
    mangled: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
}

/// Gives each string, mapping, function and place its number.
struct Tables<'a> {
    symbols: &'a Symbols<'a>,
    output: Profile,
    strings: HashMap<String, u64>,
    mappings: HashMap<ModuleId, u64>,
    functions: HashMap<(u64, u64), u64>,
    places: HashMap<Location, u64>,
}

fn clamp(value: impl TryInto<i64>) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

pub fn export<'a>(symbols: &'a Symbols<'a>, only: Option<ModuleId>) -> Result<Vec<u8>> {
    let (stacks, are_samples) = stacks::weighted(symbols.profile, only);
    ensure!(!stacks.is_empty(), "the profile has no samples and no counts");
    let mut tables = Tables::new(symbols);
    let count = tables.value_type(if are_samples { "samples" } else { "blocks" }, "count");
    tables.output.sample_types.push(count);
    let period = symbols.profile.sample_period.filter(|_| are_samples).map(|period| clamp(period.as_nanos()));
    if let Some(period) = period {
        let time = tables.value_type("cpu", "nanoseconds");
        tables.output.sample_types.push(time.clone());
        (tables.output.period_type, tables.output.period) = (Some(time), period);
    }
    tables.output.duration_ns = symbols.profile.duration.map_or(0, |duration| clamp(duration.as_nanos()));
    for (frames, count) in stacks {
        let places = frames.into_iter().map(|at| tables.place(at)).collect();
        let values = [clamp(count)].into_iter().chain(period.map(|period| period.saturating_mul(clamp(count))));
        tables.output.samples.push(Sample { places, values: values.collect() });
    }
    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    gzip.write_all(&tables.output.encode_to_vec())?;
    Ok(gzip.finish()?)
}

impl<'a> Tables<'a> {
    fn new(symbols: &'a Symbols<'a>) -> Self {
        let mut tables = Tables {
            symbols,
            output: Profile::default(),
            strings: HashMap::new(),
            mappings: HashMap::new(),
            functions: HashMap::new(),
            places: HashMap::new(),
        };
        // String 0 must be empty, and the first mapping the main executable.
        tables.string("");
        let mut modules: Vec<_> = symbols.profile.modules().collect();
        modules.sort_by_key(|(_, module)| !module.is_main());
        for (id, (module_id, module)) in (1..).zip(modules) {
            let (path, build_id) = (tables.string(module.path()), tables.string(module.build_id()));
            // Only a mapping of all addresses tells pprof that they are the file's own.
            tables.output.mappings.push(Mapping { id, limit: u64::MAX, path, build_id, has_functions: true });
            tables.mappings.insert(module_id, id);
        }
        tables
    }

    fn string(&mut self, text: &str) -> u64 {
        *self.strings.entry(text.to_owned()).or_insert_with(|| {
            self.output.strings.push(text.to_owned());
            self.output.strings.len() as u64 - 1
        })
    }

    fn value_type(&mut self, name: &str, unit: &str) -> ValueType {
        ValueType { name: self.string(name), unit: self.string(unit) }
    }

    fn line(&mut self, function: &str, file: &str, line: u64) -> Line {
        let (name, mangled, file) = (self.string(&demangle(function)), self.string(function), self.string(file));
        let function = *self.functions.entry((mangled, file)).or_insert_with(|| {
            let id = self.output.functions.len() as u64 + 1;
            self.output.functions.push(Function { id, name, mangled, file });
            id
        });
        Line { function, line }
    }

    fn place(&mut self, at: Location) -> u64 {
        if let Some(id) = self.places.get(&at) {
            return *id;
        }
        let (symbol, frames) = (self.symbols.function_name(at), self.symbols.frames(at));
        let mut lines = Vec::new();
        for (depth, frame) in frames.iter().enumerate().rev() {
            let name = if depth == 0 { &symbol } else { frame.function.mangled() };
            lines.push(self.line(name, &frame.position.file, frame.position.line));
        }
        if lines.is_empty() {
            lines.push(self.line(&symbol, "", 0));
        }
        let (id, mapping) = (self.output.places.len() as u64 + 1, self.mappings[&at.module]);
        self.output.places.push(Place { id, mapping, address: at.address, lines });
        self.places.insert(at, id);
        id
    }
}
