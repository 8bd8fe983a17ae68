//! Explanations as text.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::ops::Range;

use anyhow::Result;
use reopt_controller::explain::Explanation;

use super::places::Places;
use super::view::View;
use crate::units::count;

/// How many functions are named for each reason for leaving them alone.
const EXAMPLES: usize = 3;
const ORIGINAL_WIDTH: usize = 56;

/// Every hot loop, with the code of those that have a trace.
pub fn process(explanation: &Explanation, places: &Places, views: &[View]) -> Result<String> {
    let traces = views.iter().filter(|view| view.found.traced > 0).count();
    let mut text = format!("{}, {traces} with a trace.\n", count(views.len(), "hot loop"));
    for view in views {
        describe_loop(&mut text, view, view.found.traced > 0)?;
    }
    let mut by_reason = BTreeMap::<&str, Vec<u64>>::new();
    for left in &explanation.decisions.left_alone {
        by_reason.entry(&left.reason).or_default().push(left.at);
    }
    text.push_str(if by_reason.is_empty() { "" } else { "\nLeft alone\n" });
    for (reason, addresses) in by_reason {
        let names: Vec<String> = addresses.iter().take(EXAMPLES).map(|&at| places.function(at)).collect();
        let more = addresses.len() - names.len();
        let more = if more > 0 { format!(" and {more} more") } else { String::new() };
        writeln!(text, "  {}{more}: {reason}", names.join(", "))?;
    }
    Ok(text)
}

/// What became of each function, and all its hot loops with their code.
pub fn functions(
    explanation: &Explanation,
    places: &Places,
    functions: &[Range<u64>],
    views: &[View],
) -> Result<String> {
    let mut text = String::new();
    for function in functions {
        let loops = views.iter().filter(|view| function.contains(&view.found.header())).count();
        let mut left_alone = explanation.decisions.left_alone.iter();
        let fate =
            match left_alone.find(|left| left.at == function.start || places.starts_file_of(left.at, function.start)) {
                _ if !explanation.copies(std::slice::from_ref(function))?.is_empty() => {
                    format!("in the cache, with {}", count(loops, "hot loop"))
                }
                Some(left) => format!("left alone: {}", left.reason),
                None => "not in the cache, because it did not run while the code was last counted".into(),
            };
        writeln!(text, "{} ({}) is {fate}.", places.function(function.start), places.file_name(function.start))?;
    }
    views.iter().try_for_each(|view| describe_loop(&mut text, view, true))?;
    Ok(text)
}

fn describe_loop(text: &mut String, view: &View, with_code: bool) -> fmt::Result {
    let found = view.found;
    writeln!(text, "\n{}", view.title())?;
    let trigger = found.trigger.map(|at| format!(", and its trigger at {:#x} fired", view.places.file_address(at)));
    writeln!(text, "  hot       {:.1}% of the code that ran{}", found.share * 100.0, trigger.unwrap_or_default())?;
    writeln!(
        text,
        "  region    {}, {} bits of path register",
        count(found.blocks.len(), "block"),
        found.register_bits
    )?;
    if found.iterations > 0 {
        let (iterations, exits) = (count(found.iterations as usize, "iteration"), count(found.exits as usize, "exit"));
        let paths = count(found.distinct_paths, "path");
        writeln!(text, "  counted   {iterations}, {exits} ({}), {paths}", view.percent(found.exits))?;
    }
    for (rank, path) in found.paths.iter().enumerate() {
        let (name, blocks) = (format!("path {}", rank + 1), view.blocks_on(path));
        let names: Vec<String> = blocks.iter().map(|block| format!("B{block}")).collect();
        let (share, traced) = (view.percent(path.count), if rank < found.traced { ", traced" } else { "" });
        writeln!(text, "  {name:<9} {} ({share}){traced}, register {:b}: {}", path.count, path.value, names.join(" "))?;
        let lines: Vec<String> = view.source_lines(blocks).collect();
        if !lines.is_empty() {
            writeln!(text, "            {}", lines.join(" "))?;
        }
    }
    writeln!(text, "  decision  {}", view.decision())?;
    if with_code {
        describe_blocks(text, view)?;
        list_code(text, view)?;
    }
    Ok(())
}

fn describe_blocks(text: &mut String, view: &View) -> fmt::Result {
    writeln!(text, "  blocks")?;
    let address = |at: u64| view.places.file_address(at);
    for (position, block) in view.found.blocks.iter().enumerate() {
        let onward = block.onward.iter().filter_map(|&to| view.found.block_at(to)).map(|next| format!("B{next}"));
        let edges: Vec<String> =
            onward.chain(block.exits.iter().map(|&to| format!("exit {:#x}", address(to)))).collect();
        let (start, end) = (address(block.range.start), address(block.range.end));
        writeln!(text, "    {start:#x}-{end:#x}  {} -> {}", view.describe_block(position), edges.join(", "))?;
        for (at, to) in
            view.original[position].iter().filter_map(|(at, _)| Some((*at, view.explanation.patch_at(*at)?)))
        {
            writeln!(text, "      a patch at {:#x} jumps to {}", address(at), view.describe_target(to))?;
        }
    }
    Ok(())
}

/// In the order of the optimized code, each instruction beside the one that it stands for.
fn list_code(text: &mut String, view: &View) -> fmt::Result {
    if view.pieces.is_empty() {
        return writeln!(text, "  Its code is not in the cache now.");
    }
    let heading = if view.found.traced > 0 { "trace" } else { "optimized copy" };
    writeln!(text, "  {:<ORIGINAL_WIDTH$}   | {heading}", "original")?;
    for (index, piece) in view.pieces.iter().enumerate() {
        let block = piece.block.map(|block| view.describe_block(block)).unwrap_or_default();
        writeln!(text, "    {block:<ORIGINAL_WIDTH$} | T{index} at {:#x}", piece.start())?;
        let mut shown = None;
        for copied in &piece.code {
            let original = view.stands_for(copied).filter(|line| shown.replace(line.at) != Some(line.at));
            let original = original.map(|line| format!("  {:x}  {}", line.at, line.text)).unwrap_or_default();
            writeln!(text, "    {original:<ORIGINAL_WIDTH$} |   {}", view.instruction(&copied.line))?;
        }
    }
    Ok(())
}
