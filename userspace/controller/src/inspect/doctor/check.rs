//! One finding, and what to do about it.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// An attach works, with less gain or fewer features.
    Warning,
    /// An attach would fail.
    Problem,
}

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub level: Level,
    pub finding: String,
    pub fix: Option<String>,
}

impl Check {
    pub(super) fn ok(name: &'static str, finding: impl ToString) -> Self {
        Self { name, level: Level::Ok, finding: finding.to_string(), fix: None }
    }

    pub(super) fn warning(name: &'static str, finding: impl ToString, fix: impl ToString) -> Self {
        Self { level: Level::Warning, fix: Some(fix.to_string()), ..Self::ok(name, finding) }
    }

    pub(super) fn problem(name: &'static str, finding: impl ToString, fix: impl ToString) -> Self {
        Self { level: Level::Problem, ..Self::warning(name, finding, fix) }
    }
}
