//! The summary of a profile and its functions, hottest first. In the JSON form, `null` is "not recorded".

mod html;
mod listing;
mod text;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use reopt_profile::{FunctionCounts, Kind, Location, ModuleId, Summary};
use serde::Serialize;

use crate::llvm::TextProfile;
use crate::query::{Heat, coverage_words};
use crate::symbols::{Symbols, demangle, printable};
use crate::{add, counts, sum};

pub use html::{page, page_of_text};

#[derive(Serialize)]
pub struct Report {
    kind: String,
    duration_seconds: Option<f64>,
    duty_cycle: Option<f64>,
    summary: SummaryReport,
    modules: Vec<ModuleReport>,
    functions: Vec<FunctionReport>,
}

#[derive(Serialize)]
struct SummaryReport {
    total: u64,
    max_count: u64,
    max_internal_count: u64,
    max_function_count: u64,
    counts: u64,
    functions: u64,
    hot_threshold: Option<u64>,
    cold_threshold: Option<u64>,
    working_set: u64,
    large_working_set: bool,
    huge_working_set: bool,
    cutoffs: Vec<CutoffReport>,
}

#[derive(Serialize)]
struct CutoffReport {
    percentile: u32,
    min_count: u64,
    counts: u64,
}

#[derive(Serialize)]
struct ModuleReport {
    path: String,
    build_id: String,
    main: bool,
}

#[derive(Default, Serialize)]
struct FunctionReport {
    name: String,
    symbol: String,
    module: Option<String>,
    address: Option<String>,
    coverage: Option<&'static str>,
    reason: Option<String>,
    entries: Option<u64>,
    /// Its part of the summary's total.
    count: Option<u64>,
    samples: Option<u64>,
    heat: Heat,
    #[serde(skip)]
    start: Option<Location>,
}

impl From<&Summary> for SummaryReport {
    fn from(summary: &Summary) -> Self {
        let cutoffs = summary.cutoffs.iter();
        SummaryReport {
            total: summary.total,
            max_count: summary.max_count,
            max_internal_count: summary.max_internal_count,
            max_function_count: summary.max_function_count,
            counts: summary.counts,
            functions: summary.functions,
            hot_threshold: summary.threshold(Summary::HOT),
            cold_threshold: summary.threshold(Summary::COLD),
            working_set: summary.working_set(),
            large_working_set: summary.has_large_working_set(),
            huge_working_set: summary.has_huge_working_set(),
            cutoffs: cutoffs
                .map(|cutoff| CutoffReport {
                    percentile: cutoff.percentile,
                    min_count: cutoff.min_count,
                    counts: cutoff.counts,
                })
                .collect(),
        }
    }
}

fn heat(summary: &Summary, counts: &FunctionCounts) -> Heat {
    Heat {
        hot: summary.is_function_hot_at(Summary::HOT, counts),
        cold: summary.is_function_cold_at(Summary::COLD, counts),
    }
}

impl Report {
    /// The summary is of the whole profile. The functions are the `top` hottest, of one module or of all.
    pub fn of(symbols: &Symbols, only: Option<ModuleId>, top: usize) -> Report {
        let (profile, summary) = (symbols.profile, symbols.profile.summary());
        let samples = counts::samples(profile);
        // Samples outside every known function are gathered by symbol, or else by module.
        let mut by_function: BTreeMap<Location, u64> = BTreeMap::new();
        for (at, count) in &samples {
            let start = profile[at.module].function_at(at.address).map(|(start, _)| start);
            let start = start.or_else(|| symbols.function_start(*at)).unwrap_or(u64::MAX);
            add(by_function.entry(at.module.at(start)).or_default(), *count);
        }
        for (id, module) in profile.modules() {
            module.functions().keys().for_each(|start| _ = by_function.entry(id.at(*start)).or_default());
        }
        let wanted = by_function.into_iter().filter(|(start, _)| only.is_none_or(|id| id == start.module));
        let functions = wanted.map(|(start, own_samples)| {
            let function = profile[start.module].functions().get(&start.address);
            let (coverage, reason) = coverage_words(function.map(|function| &function.coverage));
            let counts = profile.function_counts(start);
            let count = match (profile.kind, &counts) {
                (Kind::Instrumented, Some(counts)) => counts.entry.map(|_| sum(counts.blocks.iter().copied())),
                (Kind::Instrumented, None) => None,
                _ => Some(own_samples),
            };
            FunctionReport {
                coverage: Some(coverage),
                reason,
                entries: profile.entry_count(start),
                count,
                samples: (!samples.is_empty()).then_some(own_samples),
                heat: counts.map(|counts| heat(&summary, &counts)).unwrap_or_default(),
                start: Some(start),
                ..FunctionReport::default()
            }
        });
        let mut functions = hottest(functions.collect(), top);
        for function in &mut functions {
            if let Some(start) = function.start {
                function.symbol = symbols.function_name(start);
                function.name = demangle(&function.symbol);
                function.module = Some(symbols.module_name(start.module));
                function.address = (start.address != u64::MAX).then(|| format!("{:#x}", start.address));
            }
        }
        let modules = profile.modules().map(|(_, module)| ModuleReport {
            path: printable(module.path()),
            build_id: printable(module.build_id()),
            main: module.is_main(),
        });
        Report {
            kind: profile.kind.to_string(),
            duration_seconds: profile.duration.map(|duration| duration.as_secs_f64()),
            duty_cycle: profile.duty_cycle,
            summary: (&summary).into(),
            modules: modules.collect(),
            functions,
        }
    }

    /// The same of an LLVM profile, with each function's contexts added up.
    pub fn of_text(profile: &TextProfile, top: usize) -> Report {
        let summary = profile.summary();
        let functions = profile.flattened().records.into_iter().map(|(context, samples)| {
            let mut blocks = Vec::new();
            samples.counts(&mut |count| blocks.push(count));
            FunctionReport {
                name: demangle(&context.function),
                symbol: printable(&context.function),
                entries: Some(samples.head),
                count: Some(sum(blocks.iter().copied())),
                samples: Some(samples.total),
                heat: heat(&summary, &FunctionCounts::new(Some(samples.head), blocks, Vec::new())),
                ..FunctionReport::default()
            }
        });
        Report {
            kind: summary.kind.to_string(),
            duration_seconds: None,
            duty_cycle: None,
            summary: (&summary).into(),
            modules: Vec::new(),
            functions: hottest(functions.collect(), top),
        }
    }

    /// A function's share of the total, in percent.
    fn share(&self, function: &FunctionReport) -> Option<f64> {
        function.count.map(|count| count as f64 * 100.0 / self.summary.total.max(1) as f64)
    }
}

fn hottest(mut functions: Vec<FunctionReport>, top: usize) -> Vec<FunctionReport> {
    functions.sort_by_key(|function| Reverse((function.count.unwrap_or(0), function.samples, function.count)));
    functions.truncate(top);
    functions
}
