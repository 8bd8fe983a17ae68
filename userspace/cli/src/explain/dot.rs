//! Explanations for Graphviz: for each loop, its region beside its optimized code.

use std::fmt::{self, Write};

use super::view::View;

pub fn graph(views: &[View]) -> Result<String, fmt::Error> {
    let mut text = "digraph loops {\n  graph [fontname=monospace, labeljust=l]\n".to_owned();
    text.push_str("  node [shape=box, fontname=monospace]\n  edge [fontname=monospace]\n");
    for (id, view) in views.iter().enumerate() {
        let paths = view.found.paths.iter().enumerate().map(|(rank, path)| {
            let blocks: Vec<String> = view.blocks_on(path).iter().map(|block| format!("B{block}")).collect();
            format!("path {}, {}: {}", rank + 1, view.percent(path.count), blocks.join(" "))
        });
        let heading = label([view.title(), view.decision()].into_iter().chain(paths));
        writeln!(text, "  subgraph cluster_{id} {{\n    label={heading}")?;
        region(&mut text, id, view)?;
        optimized(&mut text, id, view)?;
        text.push_str("  }\n");
    }
    Ok(text + "}\n")
}

/// A quoted string of left-aligned lines.
fn label(lines: impl IntoIterator<Item = String>) -> String {
    let escaped =
        lines.into_iter().map(|line| line.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;") + "\\l");
    format!("\"{}\"", escaped.collect::<String>())
}

/// Each edge has the share of the iterations that the listed paths bring along it. Those of the trace are bold.
fn region(text: &mut String, id: usize, view: &View) -> fmt::Result {
    let found = view.found;
    writeln!(
        text,
        "    subgraph cluster_{id}_original {{\n      label=original\n      l{id}_exit [label=exit, shape=oval]"
    )?;
    for (position, block) in found.blocks.iter().enumerate() {
        let code = view.original[position].iter().map(|(_, line)| format!("{:x}  {}", line.at, line.text));
        writeln!(
            text,
            "      l{id}_b{position} [label={}]",
            label([view.describe_block(position)].into_iter().chain(code))
        )?;
        for (to, next) in block.onward.iter().filter_map(|&to| Some((to, found.block_at(to)?))) {
            let along = found.paths.iter().enumerate().filter(|(_, path)| {
                let steps = path.blocks.iter().zip(path.blocks.iter().skip(1).chain(path.blocks.first()));
                steps.into_iter().any(|(from, onward)| (*from, *onward) == (block.range.start, to))
            });
            let count = along.clone().fold(0, |sum, (_, path)| path.count.saturating_add(sum));
            let share = if found.iterations > 0 { view.percent(count) } else { String::new() };
            let width = if along.clone().any(|(rank, _)| rank < found.traced) { 3 } else { 1 };
            writeln!(text, "      l{id}_b{position} -> l{id}_b{next} [label=\"{share}\", penwidth={width}]")?;
        }
        if !block.exits.is_empty() {
            writeln!(text, "      l{id}_b{position} -> l{id}_exit [style=dashed]")?;
        }
    }
    writeln!(text, "    }}")
}

/// Fall-throughs are bold.
fn optimized(text: &mut String, id: usize, view: &View) -> fmt::Result {
    let heading = if view.found.traced > 0 { "trace" } else { "\"optimized copy\"" };
    writeln!(
        text,
        "    subgraph cluster_{id}_optimized {{\n      label={heading}\n      l{id}_out [label=exit, shape=oval]"
    )?;
    for (index, piece) in view.pieces.iter().enumerate() {
        let name = format!("T{index}{}", piece.block.map(|block| format!(", copy of B{block}")).unwrap_or_default());
        let code = piece.code.iter().map(|copied| view.instruction(&copied.line));
        writeln!(text, "      l{id}_t{index} [label={}]", label([name].into_iter().chain(code)))?;
        let jumps = piece.code.iter().filter_map(|copied| Some((copied.line.target?, 1)));
        for (to, width) in jumps.chain(piece.last().continues.then(|| (piece.last().end(), 3))) {
            match view.piece_at(to) {
                Some(next) => writeln!(text, "      l{id}_t{index} -> l{id}_t{next} [penwidth={width}]")?,
                None => writeln!(text, "      l{id}_t{index} -> l{id}_out [style=dashed]")?,
            }
        }
    }
    writeln!(text, "    }}")
}
