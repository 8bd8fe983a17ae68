//! One program, linked as other systems link it.

use std::path::PathBuf;

use anyhow::Result;
use xshell::cmd;

use super::race::median;
use super::section::{Bench, Report, Section, Table, cells};
use super::workloads::{Workload, build_dir, driver};
use super::{rebuild, stock};
use crate::{packages, toolchains};

pub const SECTION: Section = Section { name: "links", title: "Other C libraries", prepare, measure };
/// Each must keep this share of the gain that the first has.
const GOAL: f64 = 0.9;

/// Each way of linking, with its program. The first is Debian's own.
fn programs(bench: &Bench) -> Result<Vec<(String, PathBuf)>> {
    let sh = bench.sh;
    let _in_folder = sh.push_dir(sh.create_dir(build_dir(sh)?.join("links"))?);
    if !sh.path_exists("sqlite3.o") {
        packages::install(sh, &["dpkg-dev", "gcc", "make", "musl-tools", "tcl"])?;
        let source = rebuild::source(sh, "sqlite3")?;
        cmd!(sh, "env --chdir {source} sh configure").output()?;
        cmd!(sh, "make -C {source} sqlite3.c").output()?;
        sh.copy_file(source.join("sqlite3.h"), ".")?;
        // With musl's headers, which rename no function, one object serves every library.
        let options = ["-DSQLITE_OMIT_LOAD_EXTENSION"];
        cmd!(sh, "musl-gcc -O2 -w {options...} -c {source}/sqlite3.c").run()?;
    }
    let mut ways = vec![
        ("Debian 12's glibc".to_owned(), vec!["gcc".to_owned()]),
        ("The same, `-static`".into(), vec!["gcc".into(), "-static".into()]),
        ("musl".into(), vec!["musl-gcc".into()]),
    ];
    for version in toolchains::GLIBC_VERSIONS {
        let flags = format!("@{}", toolchains::glibc(sh, version)?.display());
        ways.push((format!("glibc {version}"), vec!["gcc".into(), flags]));
    }
    let link = |(index, (name, command)): (usize, (String, Vec<String>))| {
        let (program, main) = (sh.current_dir().join(format!("sqlite-{index}")), driver("statements.c"));
        cmd!(sh, "env {command...} -O2 -s -pthread -I. {main} sqlite3.o -lm -o {program}").quiet().run()?;
        Ok((name, program))
    };
    ways.into_iter().enumerate().map(link).collect()
}

fn prepare(bench: &Bench) -> Result<()> {
    programs(bench).map(drop)
}

fn measure(bench: &Bench) -> Result<Report> {
    let programs = programs(bench)?;
    let mut runs: Vec<Vec<stock::Run>> = programs.iter().map(|_| Vec::new()).collect();
    for _ in 0..bench.repeat {
        for ((_, program), runs) in programs.iter().zip(&mut runs) {
            runs.push(stock::one_run(bench, Workload::Sqlite, program)?);
        }
    }
    let seconds = (bench.time * stock::NET_TIMES).as_secs();
    let mut table = Table::new(&format!("Linked with | Settled | Net, first {seconds} s | Share of the first's gain"));
    let (settled, mut short) = (|runs: &[stock::Run]| median(runs.iter().map(|run| run.settled)), Vec::new());
    for ((name, _), own) in programs.iter().zip(&runs) {
        let (share, net) = ((settled(own) - 1.0) / (settled(&runs[0]) - 1.0), median(own.iter().map(|run| run.net)));
        table.row(format!("{name} | {} | {:.0}%", cells([settled(own), net]), share * 100.0));
        short.extend((share < GOAL).then_some(name.as_str()));
    }
    let mut report = Report::new(
        table.to_string(),
        "One object file of SQLite, built with `-O2`, is linked in each way and stripped. It runs the statements of the \
         stock programs, and is measured as they are. The other versions of glibc are the Red Hat family's builds.",
    );
    report.missed_goal = (!short.is_empty()).then(|| format!("under 90% of the gain with {}", short.join(", ")));
    Ok(report)
}
