//! Answers for a place that a user names. In the JSON form, `null` is "not recorded".

mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use reopt_profile::{Coverage, Distribution, Kind, Location, ModuleId, Probability, Site, SiteKind, Summary};
use serde::Serialize;

use crate::symbols::{Symbols, demangle, is_called, printable};

/// What is known about the part of one function that a place names.
#[derive(Serialize)]
pub struct Answer {
    place: String,
    module: String,
    build_id: String,
    function: FunctionAnswer,
    instructions: Vec<InstructionAnswer>,
}

#[derive(Serialize)]
struct FunctionAnswer {
    name: String,
    symbol: String,
    address: Option<String>,
    coverage: &'static str,
    reason: Option<String>,
    entries: Option<u64>,
    entry_heat: Heat,
    heat: Heat,
    deoptimizations: Option<BTreeMap<String, u64>>,
}

#[derive(Serialize)]
struct InstructionAnswer {
    address: String,
    file: Option<String>,
    line: Option<u64>,
    kind: &'static str,
    count: Option<u64>,
    samples: Option<u64>,
    heat: Heat,
    taken: Option<Share>,
    cases: Option<Vec<CaseAnswer>>,
    targets: Option<Shares>,
    receivers: Option<Shares>,
    thrown: Option<bool>,
}

/// At a percentile's very threshold a count is both.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct Heat {
    pub hot: bool,
    pub cold: bool,
}

#[derive(Serialize)]
struct Share {
    count: u64,
    total: u64,
    probability: Option<f64>,
}

#[derive(Serialize)]
struct CaseAnswer {
    indices: Vec<usize>,
    default: bool,
    target: Option<String>,
    #[serde(flatten)]
    share: Share,
}

#[derive(Serialize)]
struct Shares {
    entries: Vec<NamedShare>,
    others: Share,
}

#[derive(Serialize)]
struct NamedShare {
    name: String,
    module: String,
    address: String,
    #[serde(flatten)]
    share: Share,
}

impl From<Probability> for Share {
    fn from(share: Probability) -> Self {
        Share { count: share.count, total: share.total, probability: share.value() }
    }
}

impl Heat {
    pub fn word(self) -> &'static str {
        match (self.hot, self.cold) {
            (true, _) => "hot",
            (_, true) => "cold",
            _ => "",
        }
    }
}

pub(crate) fn coverage_words(coverage: Option<&Coverage>) -> (&'static str, Option<String>) {
    match coverage {
        Some(Coverage::Counted) => ("counted", None),
        Some(Coverage::Partial(reason)) => ("partial", Some(printable(reason))),
        Some(Coverage::Unknown(reason)) => ("unknown", Some(printable(reason))),
        _ => ("unknown", None),
    }
}

fn hex(address: u64) -> String {
    format!("{address:#x}")
}

fn parse_hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

pub struct Query<'a> {
    symbols: &'a Symbols<'a>,
    summary: Summary,
    hot: u32,
    cold: u32,
}

impl<'a> Query<'a> {
    /// With a `percentile` in parts per million, both hot and cold are judged at it.
    pub fn new(symbols: &'a Symbols<'a>, percentile: Option<u32>) -> Self {
        let (hot, cold) = (percentile.unwrap_or(Summary::HOT), percentile.unwrap_or(Summary::COLD));
        Query { symbols, summary: symbols.profile.summary(), hot, cold }
    }

    /// Answers for `0xADDRESS`, `SYMBOL`, `SYMBOL+0xOFFSET` or `FILE:LINE`.
    ///
    /// Without a module, an address is in the main executable, and a name in the first module that has it.
    pub fn ask(&self, place: &str, module: Option<&str>) -> Result<Vec<Answer>> {
        if place.starts_with("0x") {
            let address = parse_hex(place).with_context(|| format!("`{place}` is not a hexadecimal address"))?;
            let at = self.symbols.select(module)?.at(address);
            return Ok(vec![self.answer(place, at.module, &[address])]);
        }
        let mut modules: Vec<_> = match module {
            Some(_) => vec![self.symbols.select(module)?],
            None => self.symbols.profile.modules().map(|(id, _)| id).collect(),
        };
        let is_main = |id: &ModuleId| self.symbols.profile[*id].is_main();
        modules.sort_by_key(|id| !is_main(id));
        let (mut answers, mut first_failure) = (Vec::new(), None);
        for id in modules {
            // A merged profile has several main executables, and each gets its answer.
            if !answers.is_empty() && !is_main(&id) {
                break;
            }
            match self.find(place, id) {
                Ok(ranges) => answers.extend(self.by_function(id, ranges).map(|group| self.answer(place, id, &group))),
                Err(error) if module.is_some() || is_main(&id) => first_failure = first_failure.or(Some(error)),
                Err(_) => {}
            }
        }
        match first_failure {
            _ if !answers.is_empty() => Ok(answers),
            Some(error) => Err(error.context(format!("cannot find `{place}`"))),
            None => bail!("cannot find `{place}`: no module has a function of that name, or code on that line"),
        }
    }

    fn find(&self, place: &str, id: ModuleId) -> Result<Vec<Range<u64>>> {
        if let Some((file, Ok(line))) = place.rsplit_once(':').map(|(file, line)| (file, line.parse())) {
            let file = file.trim_start_matches("./");
            return self.symbols.dwarf(id)?.line_ranges(|path| Path::new(path).ends_with(file), line);
        }
        let split = place.rsplit_once('+').and_then(|(name, offset)| Some((name, Some(parse_hex(offset)?))));
        let (name, offset) = split.unwrap_or((place, None));
        if let Some(address) = offset.filter(|_| name == self.symbols.module_name(id)) {
            // The name that reports give a function without a symbol.
            let end = self.symbols.profile[id].functions().get(&address).map(|function| function.end);
            return Ok(std::iter::once(address..end.unwrap_or(address.saturating_add(1))).collect());
        }
        let symbols = self.symbols.binary(id)?.symbols().iter();
        let symbols = symbols.filter(|(_, s)| s.is_code && s.names.iter().any(|symbol| is_called(symbol, name)));
        let ranges = symbols.map(|(start, symbol)| {
            let Some(offset) = offset else { return Ok(*start..symbol.end) };
            ensure!(offset < symbol.end - start, "{name} is only {:#x} bytes long", symbol.end - start);
            Ok(start + offset..start + offset + 1)
        });
        ranges.collect()
    }

    /// The instructions worth showing, by function: the first of each stretch, and every branch, call and jump.
    fn by_function(&self, id: ModuleId, mut ranges: Vec<Range<u64>>) -> impl Iterator<Item = Vec<u64>> {
        let (profile, module) = (self.symbols.profile, &self.symbols.profile[id]);
        ranges.sort_by_key(|range| range.start);
        let mut addresses = BTreeSet::new();
        for (index, range) in ranges.iter().enumerate() {
            if index == 0 || ranges[index - 1].end != range.start || module.blocks().contains_key(&range.start) {
                addresses.insert(range.start);
            }
            addresses.extend(module.blocks().range(range.clone()).map(|(address, _)| address));
            addresses.extend(module.branches().range(range.clone()).map(|(address, _)| address));
            addresses.extend(module.sites().range(range.clone()).map(|(address, _)| address));
            if profile.kind != Kind::Instrumented {
                let running = profile.stacks().map(|(frames, _)| frames[0]).filter(|at| at.module == id);
                addresses.extend(running.map(|at| at.address).filter(|address| range.contains(address)));
            }
        }
        let mut groups: BTreeMap<Option<u64>, Vec<u64>> = BTreeMap::new();
        for address in addresses {
            groups.entry(self.symbols.function_start(id.at(address))).or_default().push(address);
        }
        groups.into_values()
    }

    fn heat(&self, count: Option<u64>) -> Heat {
        let heat = |count| Heat {
            hot: self.summary.is_hot_at(self.hot, count),
            cold: self.summary.is_cold_at(self.cold, count),
        };
        count.map(heat).unwrap_or_default()
    }

    fn answer(&self, place: &str, id: ModuleId, addresses: &[u64]) -> Answer {
        let (profile, at) = (self.symbols.profile, id.at(addresses[0]));
        let symbol = self.symbols.function_name(at);
        let (coverage, reason) = coverage_words(profile[id].function_at(at.address).map(|(_, f)| &f.coverage));
        let counts = profile.function_counts(at);
        let heat = counts.as_ref().map(|counts| Heat {
            hot: self.summary.is_function_hot_at(self.hot, counts),
            cold: self.summary.is_function_cold_at(self.cold, counts),
        });
        Answer {
            place: place.to_owned(),
            module: printable(profile[id].path()),
            build_id: printable(profile[id].build_id()),
            function: FunctionAnswer {
                name: demangle(&symbol),
                symbol,
                address: self.symbols.function_start(at).map(hex),
                coverage,
                reason,
                entries: profile.entry_count(at),
                entry_heat: self.heat(match profile.kind {
                    Kind::Instrumented => profile.entry_count(at),
                    _ => counts.and_then(|counts| counts.entry),
                }),
                heat: heat.unwrap_or_default(),
                deoptimizations: profile.deoptimizations(at).cloned(),
            },
            instructions: addresses.iter().map(|address| self.instruction(id.at(*address))).collect(),
        }
    }

    fn instruction(&self, at: Location) -> InstructionAnswer {
        let (profile, module) = (self.symbols.profile, &self.symbols.profile[at.module]);
        let position = self.symbols.frames(at).pop().map(|leaf| leaf.position).filter(|position| position.line > 0);
        let site = module.sites().get(&at.address);
        let (count, samples) = (profile.execution_count(at), profile.sample_count(at));
        let judged = match site {
            Some(site) if site.kind.is_call() => self.summary.call_count(profile.call_counts(at)),
            _ if profile.kind == Kind::Instrumented => count,
            _ => samples,
        };
        let cases = profile.switch_probabilities(at).map(|cases| {
            let last = cases.len() - 1;
            let cases = cases.into_iter().enumerate().map(|(index, case)| CaseAnswer {
                indices: case.indices,
                default: index == last,
                target: case.target.map(hex),
                share: case.probability.into(),
            });
            cases.collect()
        });
        InstructionAnswer {
            address: hex(at.address),
            file: position.as_ref().map(|position| position.file.to_string()),
            line: position.map(|position| position.line),
            kind: match site {
                Some(Site { switch: Some(_), .. }) => "switch",
                Some(Site { kind: SiteKind::Call, .. }) => "call",
                Some(Site { kind: SiteKind::IndirectCall, .. }) => "indirect call",
                Some(Site { kind: SiteKind::Jump, .. }) => "jump",
                Some(_) => "indirect jump",
                None if module.branches().contains_key(&at.address) => "branch",
                None => "instruction",
            },
            count,
            samples,
            heat: self.heat(judged),
            taken: profile.branch_probability(at).map(Share::from),
            cases,
            targets: profile.call_targets(at).map(|targets| self.shares(targets, |at| self.code_name(at))),
            receivers: profile.type_profile(at).map(|receivers| self.shares(receivers, |at| self.class_name(at))),
            thrown: profile.has_thrown(at),
        }
    }

    fn shares(&self, distribution: Distribution, name: impl Fn(Location) -> String) -> Shares {
        let entries = distribution.entries.into_iter().map(|(at, share)| NamedShare {
            name: name(at),
            module: self.symbols.module_name(at.module),
            address: hex(at.address),
            share: share.into(),
        });
        Shares { entries: entries.collect(), others: distribution.others.into() }
    }

    fn code_name(&self, at: Location) -> String {
        let name = demangle(&self.symbols.function_name(at));
        match self.symbols.function_start(at) {
            Some(start) if start != at.address && !name.ends_with("@plt") => {
                format!("{name}+{:#x}", at.address - start)
            }
            _ => name,
        }
    }

    fn class_name(&self, at: Location) -> String {
        let vtable = self.symbols.binary(at.module).ok().and_then(|binary| binary.vtable_name(at.address));
        let Some(name) = vtable.map(|vtable| demangle(&vtable)) else {
            return format!("{}+{:#x}", self.symbols.module_name(at.module), at.address);
        };
        name.strip_prefix("vtable for ").unwrap_or(&name).to_owned()
    }
}
