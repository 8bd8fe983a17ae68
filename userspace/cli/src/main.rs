//! The `reopt` command. Results go to standard output and progress to standard error. The exit status is 0, 1 for a
//! failure, or 2 for a usage error.

mod agent;
mod attach;
mod cc;
mod detach;
mod doctor;
mod dry_run;
mod explain;
mod export;
mod family;
mod gdb;
mod limits;
mod manual;
mod merge;
mod perf_map;
mod profile_io;
mod query;
mod record;
mod report;
mod run;
mod services;
mod status;
mod store;
mod top;
mod units;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Makes a running x86-64 Linux program faster, with no source, symbols, rebuild or restart.
#[derive(Parser)]
#[command(name = "reopt", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Optimize a running process or a family of them, and put the code back on Ctrl-C
    Attach(Box<attach::Arguments>),
    /// Put back the code of a process that `attach --keep` or a killed reopt left optimized
    Detach(detach::Arguments),
    /// Show each process that reopt works on or has left optimized, or with -p one in detail
    Status(status::Arguments),
    /// Watch those processes live, in a terminal
    Top(top::Arguments),
    /// Check the kernel and rights, and estimate the gain of a process or of the machine's busy services
    Doctor(doctor::Arguments),
    /// Run gdb on a process or a core, with correct backtraces through the cache
    Gdb(gdb::Arguments),
    /// Write the file from which perf names a process's cache, for a process that has none yet
    PerfMap(perf_map::Arguments),
    /// Start a command and optimize it. With --children, builds learn from earlier builds
    Run(run::Arguments),
    /// List or remove the profiles and code that are stored
    Store(store::Arguments),
    /// Optimize the processes that a file of rules names, as a service
    Agent(agent::Arguments),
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
    /// Print a shell's completions for reopt
    Completions(manual::Completions),
    /// Write the manual pages. For packaging, with no stable interface
    #[command(hide = true)]
    Manual(manual::Manual),
    /// Restore the processes that a killed reopt was counting. reopt starts this itself, with no stable interface
    #[command(name = reopt_controller::GUARD_COMMAND, hide = true)]
    Guard { controller: i32 },
    /// Build one program's code for the store. reopt starts this itself, with no stable interface
    #[command(name = reopt_controller::BUILD_COMMAND, hide = true)]
    Build(store::BuildArguments),
}

/// Progress is not worth failing for, so a closed standard error is ignored.
fn say(message: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "reopt: {message}");
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Attach(arguments) => attach::run(&arguments),
        Command::Detach(arguments) => detach::run(&arguments),
        Command::Status(arguments) => status::run(&arguments),
        Command::Top(arguments) => top::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Gdb(arguments) => gdb::run(&arguments),
        Command::PerfMap(arguments) => perf_map::run(&arguments),
        Command::Completions(arguments) => manual::completions(Cli::command(), &arguments),
        Command::Manual(arguments) => manual::pages(Cli::command(), &arguments),
        Command::Guard { controller } => {
            reopt_controller::guard(controller).map(|()| ExitCode::SUCCESS).map_err(Into::into)
        }
        Command::Run(arguments) => run::run(&arguments),
        Command::Store(arguments) => store::run(&arguments),
        Command::Build(arguments) => store::build(&arguments),
        Command::Agent(arguments) => agent::run(&arguments),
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
