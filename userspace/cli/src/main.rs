//! The `reopt` command. Results go to standard output and progress to standard error. The exit status is 0, 1 for a
//! failure, or 2 for a usage error.

mod attach;
mod cc;
mod detach;
mod dry_run;
mod explain;
mod export;
mod merge;
mod profile_io;
mod query;
mod record;
mod report;
mod units;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Makes a running x86-64 Linux program faster, with no source, symbols, rebuild or restart.
#[derive(Parser)]
#[command(name = "reopt", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Optimize a running process, and put its code back on Ctrl-C
    Attach(attach::Arguments),
    /// Put back the code of a process that `attach --keep` or a killed reopt left optimized
    Detach(detach::Arguments),
    /// Show an optimized process's hot loops, their paths and traces, and the reason for each decision
    Explain(explain::Arguments),
    /// Profile a process or a command without optimizing it
    Record(record::Arguments),
    /// Print a profile's summary and its hottest functions
    Report(report::Arguments),
    /// Show counts, branch probabilities, call targets and receiver types at a place in the code
    Query(query::Arguments),
    /// Convert a profile for a compiler, BOLT, or a coverage or profile viewer
    Export(export::Arguments),
    /// Add up profiles. Different builds of a program stay apart
    Merge(merge::Arguments),
    /// Compile C with clang, adding a trigger to every loop
    Cc(cc::Arguments),
    /// Compile C++ with clang, adding a trigger to every loop
    #[command(name = "c++")]
    Cxx(cc::Arguments),
}

/// Progress is not worth failing for, so a closed standard error is ignored.
fn say(message: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "reopt: {message}");
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Attach(arguments) => attach::run(&arguments),
        Command::Detach(arguments) => detach::run(&arguments),
        Command::Explain(arguments) => explain::run(&arguments),
        Command::Record(arguments) => record::run(&arguments),
        Command::Report(arguments) => profile_io::finish(report::run(&arguments)),
        Command::Query(arguments) => profile_io::finish(query::run(&arguments)),
        Command::Export(arguments) => profile_io::finish(export::run(&arguments)),
        Command::Merge(arguments) => profile_io::finish(merge::run(&arguments)),
        Command::Cc(arguments) => cc::run(cc::Language::C, &arguments),
        Command::Cxx(arguments) => cc::run(cc::Language::Cxx, &arguments),
    };
    outcome.unwrap_or_else(|error| {
        say(format_args!("error: {error}"));
        ExitCode::FAILURE
    })
}
