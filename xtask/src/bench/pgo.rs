//! `cargo xtask bench pgo`: what clang and BOLT gain on SQLite from reopt's profiles, beside what they gain from
//! their own instrumentation.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use super::section::{Bench, Report, Section, Table, cells};
use crate::{host, job, packages};

pub const SECTION: Section = Section { name: "pgo", title: "Profile-guided builds", prepare, measure };
const SQLITE_CRATE: &str = "libsqlite3-sys = \"=0.41.0\"";
const DRIVER: &str = include_str!("pgo_driver.c");
const COMMON: [&str; 4] = ["-O2", "-gline-tables-only", "-DSQLITE_THREADSAFE=0", "-DSQLITE_OMIT_LOAD_EXTENSION"];
const BY_LINE: &str = "-fdebug-info-for-profiling -funique-internal-linkage-names";
const BY_PROBE: &str = "-fpseudo-probe-for-profiling";
/// The flags that docs/profiles.md recommends with an exact profile.
const SAMPLE_USE: &str = "-fprofile-sample-accurate";
const BOLT_FLAGS: [&str; 4] =
    ["-reorder-blocks=ext-tsp", "-reorder-functions=cdsort", "-split-functions", "-split-all-cold"];
/// No measured round uses one of these seeds.
const TRAINING_SEEDS: std::ops::Range<u32> = 1_000_000..1_000_020;
const WARM_UP_TURNS: u32 = 1;

/// Each build that is fed by reopt, the build that it is held against, and the share of that one's gain it must reach.
const GOALS: [(&str, &str, &str, f64); 3] = [
    ("clang, by line", "reopt-lines", "clang-pgo", 0.85),
    ("clang, by pseudo-probe", "reopt-probes", "clang-pgo", 0.85),
    ("BOLT", "reopt-bolt", "bolt", 0.95),
];

fn folder() -> PathBuf {
    host::target_dir().join("pgo")
}

fn prepare(bench: &Bench) -> Result<()> {
    let sh = bench.sh;
    let version = packages::install_clang(sh)?;
    packages::install(
        sh,
        &["bolt-@", "libbolt-@-dev", "libclang-rt-@-dev"].map(|name| name.replace('@', &version.to_string())),
    )?;
    let _in_folder = sh.push_dir(sh.create_dir(folder())?);
    Builder { sh, version: version.to_string(), reopt: bench.reopt.clone() }.build_all()
}

fn measure(bench: &Bench) -> Result<Report> {
    let names = ["lines", "clang-pgo", "reopt-lines", "reopt-probes", "bolt", "reopt-bolt"];
    let speed_ups = take_turns(&names.map(|name| folder().join(name)), bench.time * bench.repeat)?;
    let gain =
        |name: &str| names.iter().zip(&speed_ups).find(|(found, _)| **found == name).map_or(0.0, |(_, s)| s - 1.0);
    let mut table =
        Table::new("SQLite against `clang -O2` | From its own profile | From `reopt`'s | Share of the gain | Goal");
    let mut missed = Vec::new();
    for (label, ours, theirs, goal) in GOALS {
        let (ours, theirs) = (gain(ours), gain(theirs));
        let share = ours / theirs * 100.0;
        table.row(format!("{label} | {} | {share:.0}% | {:.0}%", cells([1.0 + theirs, 1.0 + ours]), goal * 100.0));
        missed.extend((ours < theirs * goal).then_some(label));
    }
    let method = "clang and BOLT each rebuild SQLite from their own instrumentation, and from `reopt record --exact`. The \
         figures are medians of paired rounds on one CPU. Training and measuring use the same kind of SQL with \
         different seeds. A share can differ by ten points between runs. The command fails below a goal, or on a \
         checksum mismatch.";
    let mut report = Report::new(table, method);
    report.missed_goal = (!missed.is_empty()).then(|| format!("below the goal: {}", missed.join("; ")));
    Ok(report)
}

struct Builder<'a> {
    sh: &'a Shell,
    version: String,
    reopt: PathBuf,
}

impl Builder<'_> {
    fn build_all(&self) -> Result<()> {
        let (sh, version, reopt) = (self.sh, &self.version, &self.reopt);
        self.fetch_sqlite()?;
        sh.write_file("driver.c", DRIVER)?;

        self.build("counting", "-fprofile-generate")?;
        cmd!(sh, "./counting").env("LLVM_PROFILE_FILE", "counting.profraw").stdin(training()).ignore_stdout().run()?;
        cmd!(sh, "llvm-profdata-{version} merge counting.profraw -o counting.profdata").run()?;
        self.build("clang-pgo", "-fprofile-use=counting.profdata")?;

        for (name, flags) in [("lines", BY_LINE), ("probes", BY_PROBE)] {
            self.build(name, flags)?;
            sh.write_file("training.txt", training())?;
            let mut record = Command::from(cmd!(sh, "{reopt} record --exact -o {name}.profile -- ./{name}"));
            job::run_clean(record.stdin(File::open(sh.current_dir().join("training.txt"))?))?;
            cmd!(sh, "{reopt} export {name}.profile -f llvm -o {name}.prof").run()?;
            let flags =
                format!("{flags} {SAMPLE_USE} -fprofile-sample-use={name}.prof -mllvm -report-profile-staleness");
            let remarks = self.build(&format!("reopt-{name}"), &flags)?;
            let checksums = remarks.lines().find(|line| line.contains("function hash mismatch"));
            ensure!(
                name == "lines" || checksums.is_some_and(|line| line.starts_with("(0/")),
                "stale checksums: {remarks}"
            );
        }

        let own = sh.current_dir().join("bolt.fdata");
        let runtime = format!("/usr/lib/llvm-{version}/lib/libbolt_rt_instr.a");
        cmd!(sh, "llvm-bolt-{version} lines -instrument -instrumentation-file={own} -runtime-instrumentation-lib={runtime} -o bolt-counting")
            .ignore_stdout()
            .run()?;
        cmd!(sh, "./bolt-counting").stdin(training()).ignore_stdout().run()?;
        cmd!(sh, "{reopt} export lines.profile -f bolt -o lines.pa").run()?;
        cmd!(sh, "perf2bolt-{version} --pa -p lines.pa -o reopt-bolt.fdata lines").ignore_stdout().run()?;
        for name in ["bolt", "reopt-bolt"] {
            cmd!(sh, "llvm-bolt-{version} lines -data {name}.fdata {BOLT_FLAGS...} -o {name}").ignore_stdout().run()?;
        }
        Ok(())
    }

    /// Cargo fetches the crate that holds the amalgamation.
    fn fetch_sqlite(&self) -> Result<()> {
        let sh = self.sh;
        let manifest =
            "[package]\nname = \"fetch\"\nedition = \"2024\"\n[lib]\npath = \"lib.rs\"\n[workspace]\n[dependencies]";
        sh.write_file("fetch/Cargo.toml", format!("{manifest}\n{SQLITE_CRATE}\n"))?;
        let metadata = cmd!(sh, "cargo metadata --format-version 1 --manifest-path fetch/Cargo.toml").read()?;
        let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
        let package = metadata["packages"].as_array().into_iter().flatten().find(|p| p["name"] == "libsqlite3-sys");
        let manifest =
            package.and_then(|package| package["manifest_path"].as_str()).context("Cargo fetched no SQLite")?;
        for file in ["sqlite3.c", "sqlite3.h"] {
            sh.copy_file(Path::new(manifest).with_file_name("sqlite3").join(file), file)?;
        }
        Ok(())
    }

    /// Builds the program `name`, and returns what the compiler said about SQLite.
    fn build(&self, name: &str, flags: &str) -> Result<String> {
        let (sh, version) = (self.sh, &self.version);
        // An object takes a minute to compile, so it is kept until its flags, its training or reopt change.
        let reopt = name.starts_with("reopt").then(|| self.reopt.metadata().map(|file| file.mtime())).transpose()?;
        let inputs = format!("{version} {SQLITE_CRATE} {} {flags} {}\n{DRIVER}", COMMON.join(" "), reopt.unwrap_or(0));
        let (flags, stamp, remarks) =
            (&flags.split(' ').collect::<Vec<_>>(), format!("{name}.inputs"), format!("{name}.remarks"));
        if sh.read_file(&stamp).ok().as_ref() != Some(&inputs) {
            eprintln!("compiling SQLite for {name}");
            sh.write_file(
                &remarks,
                cmd!(sh, "clang-{version} {COMMON...} {flags...} -c sqlite3.c -o {name}.o").read_stderr()?,
            )?;
            sh.write_file(stamp, inputs)?;
        }
        // BOLT needs the relocations, which cost nothing at run time.
        cmd!(sh, "clang-{version} {COMMON...} {flags...} -w driver.c {name}.o -Wl,-q -o {name}")
            .ignore_stderr()
            .run()?;
        Ok(sh.read_file(remarks)?)
    }
}

fn training() -> String {
    TRAINING_SEEDS.map(|seed| format!("{seed}\n")).collect()
}

struct Runner {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Runner {
    fn start(program: &Path) -> Result<Self> {
        let mut command = Command::new("taskset");
        let mut child = command.args(["-c", "0"]).arg(program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        Ok(Self { answers: BufReader::new(child.stdout.take().context("no output")?), child })
    }

    /// The digest of one round's answers, and its CPU time.
    fn round(&mut self, seed: u32) -> Result<(String, f64)> {
        writeln!(self.child.stdin.as_ref().context("no input")?, "{seed}")?;
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        let (digest, time) = line.trim_end().split_once(' ').context("a build of SQLite has died")?;
        Ok((digest.to_owned(), time.parse()?))
    }
}

/// The programs take turns on one CPU until the first has run for `time`. Returns each one's median speed over that.
fn take_turns(programs: &[PathBuf], time: Duration) -> Result<Vec<f64>> {
    // Where a process's memory happens to lie changes its speed a little, so each is started anew now and then.
    const TURNS_PER_START: u32 = 10;
    let mut ratios = vec![Vec::new(); programs.len()];
    let (mut seeds, mut nanoseconds) = (0.., 0.0);
    while nanoseconds < time.as_nanos() as f64 {
        let mut runners = programs.iter().map(|program| Runner::start(program)).collect::<Result<Vec<_>>>()?;
        for (turn, seed) in (0..WARM_UP_TURNS + TURNS_PER_START).zip(&mut seeds) {
            let rounds = runners.iter_mut().map(|runner| runner.round(seed)).collect::<Result<Vec<_>>>()?;
            ensure!(rounds.iter().all(|(digest, _)| *digest == rounds[0].0), "the builds gave different answers");
            nanoseconds += rounds[0].1;
            for (ratios, (_, time)) in ratios.iter_mut().zip(&rounds).filter(|_| turn >= WARM_UP_TURNS) {
                ratios.push(rounds[0].1 / time);
            }
        }
        for mut runner in runners {
            ensure!(runner.child.wait()?.success(), "a build of SQLite failed");
        }
    }
    ratios.iter_mut().for_each(|ratios| ratios.sort_by(f64::total_cmp));
    Ok(ratios.iter().map(|ratios| ratios[ratios.len() / 2]).collect())
}
