//! Switches for tests. Only a build with the `hurry` feature looks at them.

fn is_set(variable: &str) -> bool {
    cfg!(feature = "hurry") && std::env::var_os(variable).is_some()
}

/// Leaves the traces on, for tests that look at them.
pub(crate) fn skips_trials() -> bool {
    is_set("REOPT_NO_TRIALS")
}

/// Makes traces that are correct and slow.
pub(crate) fn wants_bad_layout() -> bool {
    is_set("REOPT_BAD_LAYOUT")
}
