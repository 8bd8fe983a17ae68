//! The report as people read it.

use std::fmt::{self, Display, Formatter};

use super::Report;

/// A count, or a question mark where none was recorded.
pub(super) fn known(count: Option<u64>) -> String {
    count.map_or("?".to_owned(), |count| count.to_string())
}

impl Report {
    /// The headline facts, each with its label.
    pub(super) fn facts(&self) -> Vec<(&'static str, String)> {
        let summary = &self.summary;
        let size = match (summary.large_working_set, summary.huge_working_set) {
            (_, true) => " (huge)",
            (true, _) => " (large)",
            _ => "",
        };
        let facts = [
            ("Kind", Some(self.kind.clone())),
            ("Duration", self.duration_seconds.map(|seconds| format!("{seconds:.2} s"))),
            ("Duty cycle", self.duty_cycle.map(|share| format!("{:.1}%", share * 100.0))),
            ("Total count", Some(summary.total.to_string())),
            ("Counts", Some(format!("{} in {} functions", summary.counts, summary.functions))),
            ("Largest count", Some(summary.max_count.to_string())),
            ("Largest entry count", Some(summary.max_function_count.to_string())),
            ("Hot from", summary.hot_threshold.map(|count| count.to_string())),
            ("Cold up to", summary.cold_threshold.map(|count| count.to_string())),
            ("Working set", Some(format!("{} counts{size}", summary.working_set))),
        ];
        facts.into_iter().filter_map(|(label, value)| Some((label, value?))).collect()
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (label, value) in self.facts() {
            writeln!(f, "{label:<20} {value}")?;
        }
        writeln!(f, "\n{:>10} {:>14} {:>10}", "Cutoff", "Minimum count", "Counts")?;
        for cutoff in &self.summary.cutoffs {
            let percent = format!("{}%", f64::from(cutoff.percentile) / 10_000.0);
            writeln!(f, "{percent:>10} {:>14} {:>10}", cutoff.min_count, cutoff.counts)?;
        }
        writeln!(f, "\n{:>7} {:>14} {:>12} {:>9} {:<4} Function", "Share", "Count", "Entries", "Samples", "")?;
        for function in &self.functions {
            let share = self.share(function).map_or("?".to_owned(), |share| format!("{share:.2}%"));
            let [count, entries, samples] = [function.count, function.entries, function.samples].map(known);
            write!(
                f,
                "{share:>7} {count:>14} {entries:>12} {samples:>9} {:<4} {}",
                function.heat.word(),
                function.name
            )?;
            match &function.module {
                Some(module) => writeln!(f, "  [{module}]")?,
                None => writeln!(f)?,
            }
        }
        Ok(())
    }
}
