//! The agent's metrics, in Prometheus's text format.

use reopt_controller::family::{BuildOverview, Overview, STANDINGS};

use super::store::Store;

/// What the family does not keep track of.
#[derive(Default)]
pub struct Figures {
    pub crashes: u64,
    pub errors: u64,
    pub is_killed: bool,
    /// The last reload failed.
    pub is_config_stale: bool,
}

pub fn render(overview: &Overview, figures: &Figures, store: &Store) -> String {
    let mut text = String::new();
    let mut add = |name: &str, help: &str, samples: Vec<(String, f64)>| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        text += &format!("# HELP reopt_{name} {help}\n# TYPE reopt_{name} {kind}\n");
        text.extend(samples.iter().map(|(labels, value)| format!("reopt_{name}{labels} {value}\n")));
    };
    let one = |value: f64| vec![(String::new(), value)];
    let by_build = |value: fn(&BuildOverview) -> Option<f64>| {
        let labels =
            |build: &BuildOverview| format!("{{build_id=\"{}\",name=\"{}\"}}", build.build_id, escape(&build.name));
        overview.builds.iter().filter_map(|build| Some((labels(build), value(build)?))).collect()
    };
    let phases =
        STANDINGS.iter().zip(overview.standings).map(|(phase, count)| (format!("{{phase=\"{phase}\"}}"), count as f64));
    add("processes", "The processes that are followed.", phases.collect());
    add("changed_processes", "The processes that may hold a patch.", one(overview.changed as f64));
    add("optimized_processes", "A build's optimized processes.", by_build(|b| b.optimized.map(|count| count as f64)));
    add(
        "speedup_ratio",
        "A build's speed-up on its present load, weighted by its processes' CPU time.",
        by_build(|b| b.speedup.map(|found| found.estimate)),
    );
    add("cache_share_ratio", "The share of a build's user time in optimized code.", by_build(|b| b.share_in_cache));
    add("longest_pause_seconds", "The longest that a process was stopped.", one(overview.longest_pause.as_secs_f64()));
    add("rollbacks_total", "Times that optimized code was slower, and was removed.", one(overview.rollbacks as f64));
    add("target_crashes_total", "Processes that died abnormally while optimized.", one(figures.crashes as f64));
    add("blocked_builds", "Builds that are left alone after a crash.", one(store.blocked_builds() as f64));
    add("config_valid", "0 if the last reload failed.", one(f64::from(!figures.is_config_stale)));
    add("kill_switch", "1 while the kill switch's file exists.", one(f64::from(figures.is_killed)));
    add("store_bytes", "The size of the stored profiles and code.", one(store.bytes() as f64));
    add("errors_total", "Errors in the log, apart from crashes.", one(figures.errors as f64));
    text
}

fn escape(label: &str) -> String {
    label.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_programs_name_cannot_end_its_label() {
        assert_eq!(super::escape("a\\\"} 1\nb"), r#"a\\\"} 1\nb"#);
    }
}
