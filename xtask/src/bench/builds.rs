//! `reopt run --children -- make`, on sources that it has never built before.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::mix;
use super::race::median;
use super::section::{Bench, Report, Section, Table};
use crate::job::{self, PATIENCE};
use crate::packages;

pub const SECTION: Section = Section { name: "builds", title: "Builds", prepare, measure };
const LEARNING_BUILDS: u64 = 2;
const MEASURED_BUILDS: u64 = 5;

struct Project {
    title: &'static str,
    /// The name of the program that does the work.
    program: &'static str,
    files: u64,
    extension: &'static str,
    source: fn(u64) -> String,
    /// For `make`.
    recipe: &'static str,
}

const PROJECTS: [Project; 5] = [
    Project {
        title: "clang++, 12 files",
        program: "clang",
        files: 12,
        extension: "cpp",
        source: mix::source,
        recipe: "clang++-22 -O2 -c $< -o $@",
    },
    Project {
        title: "g++, 12 files",
        program: "cc1plus",
        files: 12,
        extension: "cpp",
        source: mix::source,
        recipe: "g++ -O2 -c $< -o $@",
    },
    Project {
        title: "clang, 32 small C files",
        program: "clang",
        files: 32,
        extension: "c",
        source: small_c,
        recipe: "clang-22 -O2 -c $< -o $@",
    },
    Project {
        title: "rustc, 12 crates",
        program: "rustc",
        files: 12,
        extension: "rs",
        source: rust,
        recipe: "MAKEFLAGS= rustc -O --crate-type lib --emit obj $< -o $@",
    },
    Project {
        title: "sqlite3, 12 scripts",
        program: "sqlite3",
        files: 12,
        extension: "sql",
        source: mix::script,
        recipe: "sqlite3 < $< > $@",
    },
];

fn small_c(seed: u64) -> String {
    let function = |index: u64| {
        let (step, mask) = (seed % 13 + index + 2, seed * 31 + index);
        format!(
            "long f{index}(long *v, int n) {{ long s = 0; for (int i = 0; i < n; i++) for (int j = i; j < n; j += {step}) \
             s += v[j] > v[i] ? v[j] ^ {mask} : labs(s) % {step}; printf(\"%ld\", s); return s; }}\n"
        )
    };
    "#include <stdio.h>\n#include <stdlib.h>\n".to_owned() + &(0..16).map(function).collect::<String>()
}

fn rust(seed: u64) -> String {
    let (key, step) = (["u8", "u32", "i64", "String"][seed as usize % 4], seed % 17 + 2);
    format!(
        "use std::collections::*;\npub fn f(mut v: Vec<{key}>) -> String {{ v.sort(); \
         let m: BTreeMap<_, _> = v.iter().step_by({step}).zip({seed}..).collect(); \
         let s: HashSet<_> = v.iter().collect(); format!(\"{{m:?}} {{s:?}}\") }}\n"
    )
}

fn prepare(bench: &Bench) -> Result<()> {
    packages::install(bench.sh, &["clang-22", "g++", "make", "sqlite3"])
}

fn measure(bench: &Bench) -> Result<Report> {
    let mut table = Table::new("Build | Alone | Slowest while it learns | Afterwards | Builder | Install | State");
    for project in &PROJECTS {
        let scratch = bench.sh.create_temp_dir()?;
        table.row(format!("{} | {}", project.title, project.measure(&bench.reopt, scratch.path())?));
    }
    Ok(Report::new(
        table,
        format!(
            "`make` has a job for each CPU, and new sources every time. It runs alone and under `reopt run --children`, in \
             alternating order, and the outputs must be identical. The store starts empty. It learns from \
             {LEARNING_BUILDS} builds, and *afterwards* is the median of {MEASURED_BUILDS} more. *Builder* is how long \
             `reopt` worked on in the background after all of them together, which is waited for and is in no ratio. \
             *Install* is the CPU time that stored code adds to one launch."
        ),
    ))
}

impl Project {
    fn measure(&self, reopt: &Path, scratch: &Path) -> Result<String> {
        let (store, outputs) =
            (scratch.join("store"), Vec::from_iter((0..self.files).map(|file| format!("part{file}.out"))));
        fs::write(scratch.join("Makefile"), format!("%.out: %.{}\n\t{}\n", self.extension, self.recipe))?;
        let make = |is_ours: bool| -> Result<(f64, Vec<Vec<u8>>)> {
            let mut command = Command::new(if is_ours { reopt } else { Path::new("env") });
            if is_ours {
                command.args(["run", "--children", "--store"]).arg(&store).arg("--");
            }
            let (jobs, began) = (std::thread::available_parallelism()?, Instant::now());
            job::run_clean(command.args(["make", "-Bs", &format!("-j{jobs}")]).args(&outputs).current_dir(scratch))?;
            Ok((
                began.elapsed().as_secs_f64(),
                outputs.iter().map(|name| fs::read(scratch.join(name))).collect::<Result<_, _>>()?,
            ))
        };
        let (mut alone, mut ratios, mut building, mut entry) = (Vec::new(), Vec::new(), Duration::ZERO, Value::Null);
        for build in 0..LEARNING_BUILDS + MEASURED_BUILDS {
            for file in 0..self.files {
                fs::write(
                    scratch.join(format!("part{file}.{}", self.extension)),
                    (self.source)(build * self.files + file),
                )?;
            }
            let earlier = (build % 2 == 0).then(|| make(false)).transpose()?;
            let (ours, began) = (make(true)?, Instant::now());
            entry = self.entry(reopt, &store)?;
            building += began.elapsed();
            let plain = earlier.map_or_else(|| make(false), Ok)?;
            ensure!(plain.1 == ours.1, "the outputs of {} differ", self.title);
            alone.push(plain.0);
            ratios.push(plain.0 / ours.0);
        }
        let (learning, afterwards) = ratios.split_at(LEARNING_BUILDS as usize);
        let install =
            entry["install_seconds"].as_f64().map_or("-".into(), |seconds| format!("{:.1} ms", seconds * 1e3));
        Ok(format!(
            "{:.1} s | {:.2}x | {:.2}x | {:.0} s | {install} | {}",
            median(alone),
            learning.iter().copied().fold(f64::INFINITY, f64::min),
            median(afterwards.iter().copied()),
            building.as_secs_f64(),
            entry["reason"].as_str().or(entry["state"].as_str()).unwrap_or_default()
        ))
    }

    /// What the store says of its program, once no builder is at work.
    fn entry(&self, reopt: &Path, store: &Path) -> Result<Value> {
        let began = Instant::now();
        loop {
            let output = Command::new(reopt).args(["store", "--json", "--store"]).arg(store).output()?;
            let all: Vec<Value> = serde_json::from_slice(&output.stdout)?;
            if all.iter().all(|it| it["state"] != "building") {
                return all.into_iter().find(|it| it["name"] == self.program).context("the store lacks the program");
            }
            ensure!(began.elapsed() < PATIENCE, "the builder hangs");
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}
