//! Which of the machine's busy services would save most.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use reopt_process::{Facts, Process};
use serde::Serialize;

use super::host::Host;
use super::target;
use super::worth::Verdict;

const WATCH: Duration = Duration::from_millis(500);
const LEAST_CPUS: f64 = 0.05;
/// Each is sampled for a second or more.
const MOST_SERVICES: usize = 5;

/// The processes of one executable in one unit.
#[derive(Clone, Debug, Serialize)]
pub struct Candidate {
    pub name: String,
    pub unit: Option<String>,
    pub processes: usize,
    /// The busiest, which was sampled.
    pub pid: i32,
    pub cpus: f64,
    pub verdict: Verdict,
    /// By rule of thumb.
    pub cpus_saved: f64,
}

/// Most first. It leaves out those that an attach would refuse, and those that are optimized already.
pub(super) fn rank(host: &Host) -> Vec<Candidate> {
    let used = |pid: i32| Some((Process::open(pid).ok()?.cpu_time().ok()?, Instant::now()));
    let others = reopt_process::all_processes().into_iter().filter(|&pid| pid != std::process::id() as i32);
    let before: Vec<_> = others.filter_map(|pid| Some((Facts::of(pid)?, used(pid)?))).collect();
    std::thread::sleep(WATCH);
    let mut services = BTreeMap::<(Option<String>, Option<PathBuf>), Vec<(f64, Facts)>>::new();
    for (facts, (then, at)) in before {
        let Some((now, _)) = used(facts.pid) else { continue };
        let cpus = now.saturating_sub(then).div_duration_f64(at.elapsed());
        services.entry((crate::family::unit_of(&facts), facts.executable())).or_default().push((cpus, facts));
    }
    let mut busy: Vec<_> =
        services.into_iter().map(|((unit, _), all)| (all.iter().map(|it| it.0).sum::<f64>(), unit, all)).collect();
    busy.retain(|service| service.0 >= LEAST_CPUS);
    busy.sort_by(|a, b| b.0.total_cmp(&a.0));
    let estimate = |(cpus, unit, all): (f64, Option<String>, Vec<(f64, Facts)>)| {
        let (_, Facts { pid, name, .. }) = all.iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
        let mut checks = Vec::new();
        let worth = target::examine(*pid, host, &mut checks)
            .filter(|_| checks.iter().all(|it| it.level != super::Level::Problem))?;
        let speedup = match worth.verdict {
            Verdict::Likely => 1.3,
            Verdict::Modest => 1.1,
            Verdict::Idle | Verdict::Unlikely => 1.0,
        };
        let cpus_saved = cpus * worth.user_share * worth.copyable_share * (1.0 - 1.0 / speedup);
        Some(Candidate {
            name: name.clone(),
            unit,
            processes: all.len(),
            pid: *pid,
            cpus,
            verdict: worth.verdict,
            cpus_saved,
        })
    };
    let mut found: Vec<Candidate> = busy.into_iter().filter_map(estimate).take(MOST_SERVICES).collect();
    found.sort_by(|a, b| b.cpus_saved.total_cmp(&a.cpus_saved));
    found
}
