//! What a benchmark is given, and what it gives back for the page.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use xshell::Shell;

use super::workloads::Workload;

const LINE_WIDTH: usize = 120;

pub struct Bench<'a> {
    pub sh: &'a Shell,
    pub reopt: PathBuf,
    pub workloads: Vec<Workload>,
    /// How long each copy is measured.
    pub time: Duration,
    pub repeat: u32,
    pub page: PathBuf,
}

pub struct Section {
    /// On the command line.
    pub name: &'static str,
    /// On the page, where other pages link to it.
    pub title: &'static str,
    /// Installs and builds. All chosen sections do so before any is measured.
    pub prepare: fn(&Bench) -> Result<()>,
    pub measure: fn(&Bench) -> Result<Report>,
}

impl Section {
    pub fn command(&self) -> String {
        format!("cargo xtask bench {}", self.name)
    }
}

pub struct Report {
    /// Markdown.
    figures: String,
    method: String,
    /// The figures stand all the same, but the command fails.
    pub missed_goal: Option<String>,
}

impl Report {
    pub fn new(figures: impl ToString, method: impl ToString) -> Self {
        Self { figures: figures.to_string(), method: method.to_string(), missed_goal: None }
    }

    pub fn text(&self, command: &str, machine: &str) -> String {
        let options = textwrap::Options::new(LINE_WIDTH).word_splitter(textwrap::WordSplitter::NoHyphenation);
        let method = textwrap::fill(&format!("**Method:** `{command}`. {}", self.method), &options);
        let machine = textwrap::fill(&format!("**Machine:** {machine}."), &options);
        format!("{}\n\n{method}\n\n{machine}", self.figures)
    }
}

/// A Markdown table. Its heading and rows are cells with ` | ` between them.
pub struct Table(String);

impl Table {
    pub fn new(heading: &str) -> Self {
        Self(format!("| {heading} |\n|{}", "---|".repeat(heading.split('|').count())))
    }

    /// Also shows the row, since a table takes minutes to fill.
    pub fn row(&mut self, cells: String) {
        eprintln!("  {cells}");
        self.0 += &format!("\n| {cells} |");
    }
}

impl std::fmt::Display for Table {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// Ratios as the cells of a row.
pub fn cells(ratios: impl IntoIterator<Item = f64>) -> String {
    ratios.into_iter().map(|ratio| format!("{ratio:.2}x")).collect::<Vec<_>>().join(" | ")
}
