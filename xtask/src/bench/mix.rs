//! Loads that never repeat, and whose popular parts change. Equal round numbers give equal requests.

use anyhow::{Result, bail};
use fastrand::Rng;
use xshell::Shell;

use super::workloads::{self, END, Program, Request, Workload};

pub const WORKLOADS: [Workload; 3] = [Workload::Postgres, Workload::Sqlite, Workload::Llvm];
/// A fashion is an order of popularity among the statements.
pub const ROUNDS_PER_FASHION: u64 = 100;
pub const SOURCES: u64 = 48;
const SCHEMA: &str = include_str!("../../workloads/mix_schema.sql");
const STATEMENTS: &str = include_str!("../../workloads/mix_statements.sql");
const BODIES: &str = include_str!("../../workloads/mix_bodies.txt");
const HEADERS: &str =
    "algorithm deque functional list map memory numeric set sstream stdexcept string unordered_map vector";
const TYPES: [&str; 6] = ["int", "double", "std::string", "unsigned char", "long", "float"];

/// Gives `program`, which is `workload`'s, the mix in place of its one round.
pub fn apply(sh: &Shell, workload: Workload, program: Program, rounds_per_fashion: u64) -> Result<Program> {
    let shop = |per_round: usize| -> (_, Request) {
        (
            Some(format!("{SCHEMA}{END}")),
            Box::new(move |round| statements(round, round / rounds_per_fashion, per_round)),
        )
    };
    let (setup, request) = match workload {
        Workload::Postgres => shop(200),
        Workload::Sqlite => shop(800),
        Workload::Llvm => (None, compiles(sh)?),
        _ => bail!("{} has no mix", workload.name()),
    };
    Ok(Program { setup, request, ..program })
}

/// Popularity falls with the square of a statement's rank.
fn statements(round: u64, fashion: u64, count: usize) -> String {
    let mut ranked: Vec<&str> = STATEMENTS.lines().filter(|line| !line.starts_with("--")).collect();
    Rng::with_seed(fashion).shuffle(&mut ranked);
    let weights = || (1..=ranked.len()).map(|rank| (rank as f64).powi(-2));
    let (mut rng, total) = (Rng::with_seed(!round), weights().sum::<f64>());
    let mut one = || {
        let mut left = rng.f64() * total;
        let is_drawn = |weight: f64| {
            left -= weight;
            left < 0.0
        };
        let text = ranked[weights().position(is_drawn).unwrap_or(0)].replace("; ", ";\n");
        let few: Vec<String> = (0..rng.usize(2..=12)).map(|_| rng.u32(1..=2000).to_string()).collect();
        let fields = [("{c}", 1..=3000), ("{p}", 1..=2000), ("{s}", 1..=25000), ("{k}", 0..=22)];
        let fill = |text: String, (field, range)| text.replace(field, &rng.u32(range).to_string());
        fields.into_iter().fold(text.replace("{few}", &few.join(", ")), fill) + "\n"
    };
    (0..count).map(|_| one()).chain([END.into()]).collect()
}

fn compiles(sh: &Shell) -> Result<Request> {
    let file = |seed: u64| {
        let path = workloads::build_dir(sh)?.join(format!("mix{seed}.cpp"));
        sh.write_file(&path, source(seed))?;
        Ok(format!("{}\n", workloads::bitcode(sh, &path)?.display()))
    };
    let files = (0..SOURCES).map(file).collect::<Result<Vec<String>>>()?;
    Ok(Box::new(move |round| files[(round % SOURCES) as usize].clone()))
}

/// A whole run of SQLite: the schema, and statements of one fashion.
pub fn script(seed: u64) -> String {
    format!("{SCHEMA}{}", statements(seed, seed, 20_000))
}

pub fn source(seed: u64) -> String {
    let (mut rng, mut bodies) = (Rng::with_seed(seed), BODIES.lines().collect::<Vec<_>>());
    rng.shuffle(&mut bodies);
    let functions = bodies.iter().take(2).enumerate().map(|(index, body)| {
        let text = format!("long f{index}(std::vector<{{T}}> &v) {{ {body} }}\n");
        text.replace("{T}", TYPES[rng.usize(..TYPES.len())]).replace("{n}", &rng.u32(2..40).to_string())
    });
    HEADERS.split(' ').map(|name| format!("#include <{name}>\n")).chain(functions).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// The most frequent statement, without its numbers.
    fn favourite(round: u64, fashion: u64) -> String {
        let mut counts = BTreeMap::<String, usize>::new();
        for line in statements(round, fashion, 400).lines() {
            *counts.entry(line.replace(|it: char| !it.is_alphabetic(), "")).or_default() += 1;
        }
        counts.into_iter().max_by_key(|(_, count)| *count).unwrap().0
    }

    #[test]
    fn twins_get_the_same_round_and_no_round_comes_twice() {
        assert_eq!(statements(7, 0, 50), statements(7, 0, 50));
        assert_ne!(statements(7, 0, 50), statements(8, 0, 50));
        assert!(!statements(7, 0, 5000).contains('{'));
    }

    #[test]
    fn the_favourite_statement_changes_with_the_fashion_alone() {
        assert_eq!(favourite(1, 3), favourite(2, 3));
        assert!((4..8).any(|fashion| favourite(1, fashion) != favourite(1, 3)));
    }
}
