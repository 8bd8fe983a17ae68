//! One JSON object a line, on standard error.

use std::io::Write;
use std::time::SystemTime;

use reopt_controller::Progress;
use reopt_controller::family::{Event, EventKind};
use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Info,
    Warning,
    Error,
}

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    level: Level,
    event: &'a str,
    message: &'a str,
    #[serde(flatten)]
    process: Option<Process<'a>>,
}

#[derive(Serialize)]
struct Process<'a> {
    pid: i32,
    name: &'a str,
    build_id: &'a str,
}

pub fn write(level: Level, event: &str, message: &str) {
    emit(level, event, message, None);
}

pub fn event(Event { pid, name, build_id, what, .. }: &Event) {
    let (level, event) = match what {
        EventKind::Progress(Progress::Attached { .. }) => (Level::Info, "profiling"),
        EventKind::Progress(Progress::Measured(_)) => (Level::Info, "measured"),
        EventKind::Progress(Progress::RolledBack { .. }) => (Level::Warning, "rolled_back"),
        EventKind::Progress(Progress::Note(_) | Progress::Unmeasured) => (Level::Info, "note"),
        EventKind::Progress(_) => return,
        EventKind::Profiled(_) => (Level::Info, "profiled"),
        EventKind::Optimized { .. } | EventKind::Stored { .. } => (Level::Info, "optimized"),
        EventKind::Dropped(_) => (Level::Error, "store_failed"),
        EventKind::Restored { .. } => (Level::Info, "restored"),
        EventKind::Refused(_) => (Level::Warning, "refused"),
        EventKind::Failed(_) => (Level::Error, "failed"),
        EventKind::Crashed(_) => (Level::Error, "crashed"),
    };
    let message = crate::family::message(what).unwrap_or_else(|| "its build has a new profile".into());
    emit(level, event, &message, Some(Process { pid: *pid, name, build_id }));
}

fn emit(level: Level, event: &str, message: &str, process: Option<Process>) {
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    if let Ok(line) = serde_json::to_string(&Line { time, level, event, message, process }) {
        // A log is not worth failing for.
        let _ = std::io::stderr().write_all((line + "\n").as_bytes());
    }
}
