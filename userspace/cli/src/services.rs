//! The processes that `status` and `top` list, grouped by service and busiest first.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use reopt_controller::status::{Bulletin, Identity, Notice, Status};
use reopt_process::Process;

use crate::status::printable;
use crate::units::{count, show_size};

/// The processes of one build under one controller.
#[derive(Default)]
pub struct Service {
    name: String,
    /// Each with the CPUs that it keeps busy.
    pub processes: Vec<(Status, f64)>,
    pub notice: Option<Notice>,
}

#[derive(Default)]
pub struct Services {
    pub all: Vec<Service>,
    /// What keeps others from being optimized.
    pub alarms: Vec<String>,
}

/// Measures how busy processes are from one use to the next.
#[derive(Default)]
pub struct Loads(BTreeMap<i32, (Identity, Instant, Duration)>);

impl Loads {
    pub fn measure(&mut self, processes: Vec<Status>) -> Vec<(Status, f64)> {
        let earlier = std::mem::take(&mut self.0);
        let mut load = |process: Identity| {
            let used = Process::open(process.pid).and_then(|it| it.cpu_time()).ok()?;
            self.0.insert(process.pid, (process, Instant::now(), used));
            let (_, then, before) = earlier.get(&process.pid).filter(|it| it.0 == process)?;
            Some(used.saturating_sub(*before).div_duration_f64(then.elapsed()))
        };
        processes
            .into_iter()
            .map(|status| (load(status.process).unwrap_or(0.0), status))
            .map(|(load, it)| (it, load))
            .collect()
    }
}

impl Services {
    pub fn of(processes: Vec<(Status, f64)>, bulletins: &[Bulletin]) -> Self {
        let mut by_key = BTreeMap::<_, Service>::new();
        for (status, load) in processes {
            let key = (status.controller.map(|it| it.pid), status.build_id.clone());
            let service = by_key.entry(key).or_insert_with(|| {
                let bulletin = bulletins.iter().find(|it| Some(it.controller) == status.controller);
                let notice = bulletin.and_then(|it| it.builds.get(&status.build_id)).cloned();
                Service {
                    name: notice.as_ref().map_or(&status.name, |it| &it.name).clone(),
                    notice,
                    processes: Vec::new(),
                }
            });
            service.processes.push((status, load));
        }
        let mut all: Vec<Service> = by_key.into_values().collect();
        // Small differences would keep the rows moving.
        let rank = |load: f64| std::cmp::Reverse((load * 20.0).round() as u64);
        all.iter_mut().for_each(|service| service.processes.sort_by_key(|it| rank(it.1)));
        all.sort_by_key(|service| rank(service.cpus()));
        Self { all, alarms: bulletins.iter().flat_map(alarms).collect() }
    }

    pub fn processes(&self) -> impl Iterator<Item = &Status> {
        self.all.iter().flat_map(|service| &service.processes).map(|(status, _)| status)
    }
}

fn alarms(bulletin: &Bulletin) -> impl Iterator<Item = String> {
    let blocked = bulletin
        .builds
        .iter()
        .filter(|(_, notice)| notice.is_blocked)
        .map(|(id, notice)| printable(&format!("{} is blocked after a crash (build ID {id:.12}).", notice.name)));
    let killed =
        format!("The kill switch is on, so the agent (process {}) optimizes nothing.", bulletin.controller.pid);
    bulletin.is_killed.then_some(killed).into_iter().chain(blocked)
}

impl Service {
    fn cpus(&self) -> f64 {
        self.processes.iter().map(|(_, load)| load).sum()
    }

    pub fn cpu_seconds_saved(&self) -> Option<f64> {
        let own = || self.processes.iter().find_map(|(status, _)| status.cpu_seconds_saved);
        self.notice.as_ref().map(|notice| notice.cpu_seconds_saved).or_else(own)
    }

    /// One line above those of its processes.
    pub fn row(&self) -> String {
        let added = self.processes.iter().fold(0u64, |total, (it, _)| total.saturating_add(it.memory_added_bytes));
        let processes = count(self.processes.len(), "process");
        let mut row =
            format!("{}: {processes}, {:.0}% CPU, {} added", self.name, self.cpus() * 100.0, show_size(added));
        row.extend(self.cpu_seconds_saved().map(|seconds| format!(", {seconds:.1} s saved")));
        row.extend(self.notice.iter().flat_map(|notice| &notice.rules).map(|rule| format!("; {rule}")));
        printable(&row)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_busiest_service_and_its_busiest_process_come_first() {
        let process = |(pid, build, load): (i32, &str, f64)| {
            let process = Identity { pid, ..Identity::default() };
            (
                Status {
                    process,
                    build_id: build.into(),
                    name: build.into(),
                    memory_added_bytes: 1024,
                    ..Status::default()
                },
                load,
            )
        };
        let services =
            Services::of([(1, "a", 0.5), (2, "b", 0.0), (3, "b", 0.3), (4, "b", 0.4)].map(process).into(), &[]);
        assert_eq!(services.processes().map(|it| it.process.pid).collect::<Vec<_>>(), [4, 3, 2, 1]);
        assert_eq!(services.all[0].row(), "b: 3 processes, 70% CPU, 3.0 KB added");
    }
}
