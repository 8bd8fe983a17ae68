//! The agent's metrics.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use reopt_controller::family::{BuildOverview, Overview, STANDINGS};

use super::pods::Tenants;
use super::store::Store;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// What the family does not keep track of.
#[derive(Default)]
pub struct Figures {
    pub crashes: u64,
    pub errors: u64,
    pub is_killed: bool,
    /// The last reload failed.
    pub is_config_stale: bool,
    pub are_pods_stale: bool,
    pub tenants: BTreeMap<Tenants, usize>,
}

type Labels = Vec<(&'static str, String)>;
type OfBuild = fn(&BuildOverview) -> Option<f64>;

/// The library adds a full stop to each text.
const BY_BUILD: [(&str, &str, OfBuild); 7] = [
    ("optimized_processes", "A build's optimized processes", |it| it.optimized.map(|count| count as f64)),
    ("speedup_ratio", "A build's speed-up on its present load, weighted by its processes' CPU time", |it| {
        fresh(it, it.speedup_age).and(it.speedup).map(|speedup| speedup.estimate)
    }),
    ("speedup_age_seconds", "The time since that was measured", |it| fresh(it, it.speedup_age)),
    ("cache_share_ratio", "The share of a build's user time in optimized code", |it| {
        fresh(it, it.share_age).and(it.share_in_cache)
    }),
    ("cache_share_age_seconds", "The time since that was measured", |it| fresh(it, it.share_age)),
    ("cpu_seconds_saved", "The CPU time that a build has saved, net of all costs", |it| Some(it.cpu_seconds_saved)),
    ("memory_added_bytes", "The memory added to a build's processes", |it| {
        it.has_processes.then_some(it.memory_added as f64)
    }),
];

/// The age of a figure, unless its processes have gone.
fn fresh(build: &BuildOverview, age: Option<Duration>) -> Option<f64> {
    age.filter(|_| build.has_processes).map(|age| age.as_secs_f64())
}

fn labels(build: &BuildOverview) -> Labels {
    let given = [("build_id", Some(&build.build_id)), ("name", Some(&build.name)), ("rule", build.terms_of.as_ref())];
    given.into_iter().filter_map(|(label, value)| Some((label, escape(value?)))).collect()
}

pub fn render(overview: &Overview, figures: &Figures, store: &Store) -> String {
    let (mut registry, phases) = (Registry::with_prefix("reopt"), Family::<Labels, Gauge>::default());
    for (phase, count) in STANDINGS.into_iter().zip(overview.standings) {
        phases.get_or_create(&vec![("phase", phase.into())]).set(count as i64);
    }
    registry.register("processes", "The processes that are followed", phases);
    let tenants = Family::<Labels, Gauge>::default();
    for (Tenants { namespace, pod, container, build_id, standing }, &count) in &figures.tenants {
        let given = [
            ("namespace", &namespace[..]),
            ("pod", pod),
            ("container", container),
            ("build_id", build_id),
            ("phase", STANDINGS[*standing]),
        ];
        tenants.get_or_create(&given.map(|(label, value)| (label, escape(value))).into()).set(count as i64);
    }
    registry.register("container_processes", "The processes that are followed in a pod's container", tenants);
    // One whose rule has got other terms has the labels of its successor.
    let builds = || overview.builds.iter().filter(|build| build.has_processes || build.terms_of.is_none());
    for (name, help, value) in BY_BUILD {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        let known = builds().filter_map(|build| Some((labels(build), value(build)?)));
        known.for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value));
        registry.register(name, help, family);
    }
    let overhead = Family::<Labels, Counter<f64, AtomicU64>>::default();
    builds().for_each(|it| _ = overhead.get_or_create(&labels(it)).inc_by(it.cpu_seconds_spent));
    registry.register("overhead_seconds", "The CPU time that the work on a build has cost", overhead);
    let pause = ConstGauge::new(overview.longest_pause.as_secs_f64());
    registry.register("longest_pause_seconds", "The longest that a thread was stopped", pause);
    for (name, help, value) in [
        ("changed_processes", "The processes that may hold a patch", overview.changed as i64),
        ("blocked_builds", "Builds that are left alone after a crash", store.blocked().count() as i64),
        ("config_valid", "0 if the last reload failed", (!figures.is_config_stale).into()),
        ("kill_switch", "1 while the kill switch's file exists", figures.is_killed.into()),
        (
            "pods_stale",
            "1 while rules need a Kubernetes API server that does not answer",
            figures.are_pods_stale.into(),
        ),
        ("store_bytes", "The size of the stored profiles and code", store.bytes() as i64),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
    for (name, help, value) in [
        ("rollbacks", "Times that optimized code was slower, and was removed", overview.rollbacks as u64),
        ("target_crashes", "Processes that died abnormally while optimized", figures.crashes),
        ("errors", "Errors in the log, apart from crashes", figures.errors),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
    text
}

/// The library writes values as they are.
fn escape(label: &str) -> String {
    label.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}

#[cfg(test)]
mod tests {
    use super::super::config::{Absolute, StoreTable};
    use super::*;

    fn page(name: &str, has_processes: bool) -> String {
        let (folder, age) = (tempfile::tempdir().unwrap(), Some(Duration::from_secs(9)));
        let store = Store::open(&StoreTable { path: Absolute(folder.path().into()), max_size: 1 }).unwrap();
        let build = BuildOverview {
            name: name.into(),
            share_in_cache: Some(0.5),
            share_age: age,
            has_processes,
            ..Default::default()
        };
        render(&Overview { builds: vec![build], ..Overview::default() }, &Figures::default(), &store)
    }

    #[test]
    fn a_programs_name_cannot_end_its_label() {
        assert!(page("a\\\"} 1\nb", true).contains(r#"reopt_cache_share_ratio{build_id="",name="a\\\"} 1\nb"} 0.5"#));
    }

    #[test]
    fn a_service_that_has_ended_has_no_figures() {
        assert!(
            page("a", true).contains("\nreopt_cache_share_age_seconds{")
                && !page("a", false).contains("\nreopt_cache_share")
        );
    }
}
