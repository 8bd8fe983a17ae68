//! The report as one page that needs no other file. Every name goes through the template's escaping.

use std::collections::BTreeMap;
use std::rc::Rc;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use reopt_profile::{Kind, ModuleId};

use super::listing::{Listing, Sources};
use super::text::known;
use super::{FunctionReport, Report};
use crate::lcov::Coverage;
use crate::llvm::TextProfile;
use crate::stacks::Stacks;
use crate::symbols::{Symbols, printable};

/// How many functions the table holds, and how many of them get a listing.
const MAX_TABLE_ROWS: usize = 20_000;
const MAX_LISTINGS: usize = 100;
/// Narrower frames of the flame graph, as a share of its width, are left out.
const MIN_FRAME_WIDTH: f64 = 0.0005;
const FRAME_HEIGHT_PX: usize = 18;

struct Page<'a> {
    title: &'a str,
    report: Report,
    /// A label, how many ran, and how many are known.
    coverage: Vec<(&'static str, usize, usize)>,
    stacks: Stacks,
    /// By the function's position in the report.
    listings: BTreeMap<usize, Listing>,
}

/// The page of a reopt profile, with the functions of one module or of all.
pub fn page(symbols: &Symbols, only: Option<ModuleId>, title: &str) -> String {
    let (profile, report) = (symbols.profile, Report::of(symbols, only, usize::MAX));
    let is_counted = profile.kind == Kind::Instrumented;
    let modules = profile.modules().filter(|(id, _)| only.is_none_or(|only| only == *id));
    let modules: Vec<_> = modules.filter(|(_, module)| !is_counted || !module.blocks().is_empty()).collect();
    let lines: BTreeMap<_, _> =
        modules.iter().filter_map(|(id, _)| Some((*id, Coverage::of(symbols, *id).ok()?))).collect();
    let mut sources = Sources::default();
    let listings = report.functions.iter().enumerate().take(MAX_LISTINGS).filter_map(|(index, function)| {
        let start = function.start.filter(|_| function.count.is_some())?;
        Some((index, Listing::of(symbols, start, lines.get(&start.module), &mut sources)?))
    });
    let listings = listings.collect();
    let blocks = modules.iter().flat_map(|(id, module)| module.blocks().keys().map(|start| id.at(*start)));
    let files = lines.values().flat_map(|coverage| coverage.files.values());
    let mut coverage = vec![
        tally("Functions run", report.functions.iter().filter_map(|function| function.count)),
        tally("Blocks run", blocks.filter_map(|at| profile.execution_count(at))),
        tally("Lines run", files.flat_map(|file| file.known_lines().map(|(_, count)| count))),
    ];
    coverage.retain(|(_, _, all)| is_counted && *all > 0);
    Page { title, report, coverage, stacks: Stacks::of(symbols, only), listings }.render().into_string()
}

/// The page of an LLVM profile.
pub fn page_of_text(profile: &TextProfile, title: &str) -> String {
    let (report, flat) = (Report::of_text(profile, usize::MAX), profile.flattened());
    let records: BTreeMap<_, _> = flat.records.iter().map(|(context, s)| (printable(&context.function), s)).collect();
    let hottest = report.functions.iter().take(MAX_LISTINGS);
    let listings = hottest.map(|function| Listing::of_record(records[&function.symbol])).enumerate().collect();
    let mut lines = Vec::new();
    records.values().for_each(|samples| samples.counts(&mut |count| lines.push(count)));
    let coverage = vec![
        tally("Functions with samples", report.functions.iter().filter_map(|function| function.count)),
        tally("Lines with samples", lines.into_iter()),
    ];
    Page { title, report, coverage, stacks: Stacks::of_text(profile), listings }.render().into_string()
}

fn tally(label: &'static str, counts: impl Iterator<Item = u64>) -> (&'static str, usize, usize) {
    counts.fold((label, 0, 0), |(label, hit, all), count| (label, hit + usize::from(count > 0), all + 1))
}

impl Page<'_> {
    fn render(&self) -> Markup {
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (self.title) " - reopt" }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    h1 { (self.title) }
                    (self.summary())
                    (self.flame_graph())
                    (self.table())
                    @if !self.listings.is_empty() { h2 { "Code of the hottest functions" } }
                    @for (index, listing) in &self.listings { (self.listing(*index, listing)) }
                    script { (PreEscaped(include_str!("page.js"))) }
                }
            }
        }
    }

    fn summary(&self) -> Markup {
        let unknown = self.report.functions.iter().filter(|function| function.count.is_none()).count();
        html! {
            dl #summary {
                @for (label, value) in self.report.facts() { div { dt { (label) } dd { (value) } } }
            }
            dl #coverage {
                @for (label, hit, all) in &self.coverage {
                    div {
                        dt { (label) }
                        dd { (hit) " of " (all) (format!(" ({:.1}%)", *hit as f64 * 100.0 / (*all).max(1) as f64)) }
                    }
                }
                @if unknown > 0 { div { dt { "Functions not counted" } dd { (unknown) } } }
            }
        }
    }

    fn flame_graph(&self) -> Markup {
        let frames = flame_frames(&self.stacks);
        let total = frames.first().map_or(1.0, |root| root.weight as f64);
        let height = frames.iter().map(|frame| frame.depth + 1).max().unwrap_or(0) * FRAME_HEIGHT_PX;
        html! {
            h2 { "Flame graph" }
            p.note { "Callers are above their callees, and widths are " (self.stacks.unit) ". Click a frame to zoom." }
            div #flame style={ "height:" (height) "px" } {
                @for frame in &frames {
                    @let (left, width) = (frame.start as f64 * 100.0 / total, frame.weight as f64 * 100.0 / total);
                    button data-left=(left) data-width=(width)
                        title=(format!("{}: {} {} ({width:.2}%)", frame.name, frame.weight, self.stacks.unit))
                        style=(format!(
                            "left:{left:.4}%;width:{width:.4}%;top:{}px;--hue:{}",
                            frame.depth * FRAME_HEIGHT_PX,
                            crc32fast::hash(frame.name.as_bytes()) % 50
                        )) { (frame.name) }
                }
            }
        }
    }

    fn table(&self) -> Markup {
        let functions = &self.report.functions;
        html! {
            h2 { "Functions" }
            p.note {
                input #filter type="search" placeholder="Filter by name" aria-label="Filter by name";
                " A question mark is a count that was not recorded."
                @if functions.len() > MAX_TABLE_ROWS { " These are the hottest " (MAX_TABLE_ROWS) " of " (functions.len()) "." }
            }
            div.scroll {
                table #functions {
                    thead { tr {
                        @for name in ["Function", "Module"] { th { button { (name) } } }
                        @for name in ["Hits", "Count", "Share", "Samples"] { th.number { button { (name) } } }
                        th { button { "Notes" } }
                    } }
                    tbody { @for (index, function) in functions.iter().enumerate().take(MAX_TABLE_ROWS) { (self.row(index, function)) } }
                }
            }
        }
    }

    fn row(&self, index: usize, function: &FunctionReport) -> Markup {
        let notes = [Some(function.heat.word()).filter(|word| !word.is_empty()), function.reason.as_deref()];
        html! {
            tr.never[function.count == Some(0)] {
                td.name title=(function.symbol) {
                    @if self.listings.contains_key(&index) { a href={ "#f" (index) } { (function.name) } } @else { (function.name) }
                }
                td { (function.module.as_deref().unwrap_or_default()) }
                td.number { (known(function.entries)) }
                td.number { (known(function.count)) }
                td.number { (self.report.share(function).map_or("?".to_owned(), |share| format!("{share:.2}%"))) }
                td.number { (known(function.samples)) }
                td { (notes.into_iter().flatten().collect::<Vec<_>>().join(", ")) }
            }
        }
    }

    fn listing(&self, index: usize, listing: &Listing) -> Markup {
        let most = listing.rows.iter().filter_map(|row| row.count).max().unwrap_or(0).max(1) as f64;
        html! {
            details id={ "f" (index) } open[index == 0] {
                summary { span.name { (self.report.functions[index].name) } " " span.note { (listing.title) } }
                table.code {
                    @for row in &listing.rows {
                        @let heat = row.count.filter(|count| *count > 0).map(|count| format!("--heat:{:.2}", count as f64 / most));
                        tr.never[row.count == Some(0)] style=[heat] {
                            td.number { (row.label) }
                            td.number { @if let Some(count) = row.count { (count) } }
                            td { (row.text) }
                        }
                    }
                }
                @if listing.omitted > 0 { p.note { (listing.omitted) " more lines are left out." } }
            }
        }
    }
}

struct FlameFrame {
    name: Rc<str>,
    depth: usize,
    start: u128,
    weight: u128,
}

/// The frames that are wide enough to draw, the root first. Sorted stacks put each frame's samples side by side.
fn flame_frames(stacks: &Stacks) -> Vec<FlameFrame> {
    let mut frames = vec![FlameFrame { name: "all".into(), depth: 0, start: 0, weight: 0 }];
    let mut open = vec![0];
    for (stack, count) in &stacks.weights {
        let shared = stack.iter().zip(&open[1..]).take_while(|(name, frame)| **name == frames[**frame].name).count();
        open.truncate(shared + 1);
        for name in &stack[shared..] {
            frames.push(FlameFrame { name: name.clone(), depth: open.len(), start: frames[0].weight, weight: 0 });
            open.push(frames.len() - 1);
        }
        open.iter().for_each(|frame| frames[*frame].weight += u128::from(*count));
    }
    let narrowest = frames[0].weight as f64 * MIN_FRAME_WIDTH;
    frames.retain(|frame| frame.weight as f64 > narrowest);
    frames
}
