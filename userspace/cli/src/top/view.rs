//! The lines of `reopt top`: a table of services and their processes, and under it the details of the chosen one.

use reopt_controller::status::{Phase, Probe, Status};

use crate::services::Services;
use crate::status::{HEADING, details, nothing, printable, row};

/// The title, the heading, the gap under the table, and the keys.
const FIXED_LINES: usize = 4;
/// The table leaves this many lines for details, if it can keep `FEWEST_ROWS`.
const DETAIL_LINES: usize = 14;
const FEWEST_ROWS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Look {
    Plain,
    Title,
    Heading,
    Chosen,
    Alarm,
}

#[derive(Default)]
pub struct View {
    services: Services,
    /// Among all their processes.
    chosen: usize,
    problem: Option<String>,
    /// On the chosen process, if its status lacks samples.
    probe: Option<Probe>,
}

impl View {
    /// The choice stays with its process while others come and go.
    pub fn show(&mut self, services: Services, problem: Option<String>) {
        let before = self.services.processes().nth(self.chosen).map(|status| status.process);
        self.chosen = services.processes().position(|status| Some(status.process) == before).unwrap_or(self.chosen);
        (self.services, self.problem) = (services, problem);
        self.step(0);
    }

    pub fn sample_chosen(&mut self) {
        let mut all = self.services.all.iter_mut().flat_map(|service| &mut service.processes);
        let chosen = all.nth(self.chosen).map(|(status, _)| status).filter(|status| Probe::is_wanted(status));
        let running = self.probe.take();
        let Some(status) = chosen else { return };
        self.probe = running.filter(|probe| probe.process == status.process).or_else(|| Probe::start(status));
        self.probe.iter_mut().for_each(|probe| probe.fill(status));
    }

    pub fn step(&mut self, rows: isize) {
        self.chosen = self.chosen.saturating_add_signed(rows).min(self.services.processes().count().saturating_sub(1));
    }

    /// Exactly `height` lines, none longer than `width`.
    pub fn lines(&self, width: usize, height: usize) -> Vec<(Look, String)> {
        let has_code = |status: &&Status| matches!(status.phase, Phase::Measuring | Phase::Optimized | Phase::Kept);
        let (optimized, all) = (self.services.processes().filter(has_code).count(), self.services.processes().count());
        let mut lines = vec![
            (Look::Title, format!("reopt top: {optimized} of {all} optimized")),
            (Look::Heading, format!("{HEADING:width$}")),
        ];
        let (chosen, mut table) = (self.services.processes().nth(self.chosen), Vec::new());
        for service in &self.services.all {
            table.push((Look::Title, service.row()));
            for (status, load) in &service.processes {
                let look = match status.phase {
                    _ if chosen.is_some_and(|chosen| chosen.process == status.process) => Look::Chosen,
                    Phase::Abandoned | Phase::RolledBack => Look::Alarm,
                    _ => Look::Plain,
                };
                table.push((look, row(status, *load)));
            }
        }
        let rows = height.saturating_sub(FIXED_LINES + DETAIL_LINES).max(FEWEST_ROWS);
        let page = table.iter().position(|(look, _)| *look == Look::Chosen).unwrap_or(0) / rows;
        lines.extend(table.into_iter().skip(page * rows).take(rows));
        lines.extend(self.services.alarms.iter().take(FEWEST_ROWS).map(|alarm| (Look::Alarm, alarm.clone())));
        lines.push((Look::Plain, String::new()));
        match chosen {
            Some(status) => {
                let looks = [Look::Title].into_iter().chain(std::iter::repeat(Look::Plain));
                lines.extend(looks.zip(details(status, height)));
            }
            None => lines.push((Look::Plain, nothing())),
        }
        lines.resize(height.saturating_sub(1), (Look::Plain, String::new()));
        lines.push(match &self.problem {
            Some(problem) => (Look::Alarm, printable(problem)),
            None => (Look::Heading, format!("{:width$}", " up/down: choose a process   q: quit")),
        });
        lines.into_iter().take(height).map(|(look, text)| (look, fit(text, width))).collect()
    }
}

fn fit(text: String, width: usize) -> String {
    match text.chars().count() > width {
        true => text.chars().take(width.saturating_sub(1)).chain(['…']).take(width).collect(),
        false => text,
    }
}

#[cfg(test)]
mod tests {
    use reopt_controller::status::Identity;

    use super::*;

    fn processes(pids: std::ops::Range<i32>) -> Services {
        let idle = |pid| (Status { process: Identity { pid, ..Identity::default() }, ..Status::default() }, 0.0);
        Services::of(pids.map(idle).collect(), &[])
    }

    #[test]
    fn the_chosen_process_stays_chosen_and_in_sight_in_a_long_list() {
        let mut view = View::default();
        view.show(processes(1..200), None);
        view.step(149);
        view.show(processes(100..200), None);
        let chosen: Vec<_> = view.lines(80, 24).into_iter().filter(|(look, _)| *look == Look::Chosen).collect();
        assert!(matches!(&chosen[..], [(_, row)] if row.starts_with("    150 ")), "{chosen:?}");
    }

    #[test]
    fn any_size_of_terminal_is_filled_and_not_overrun() {
        let mut view = View::default();
        view.show(processes(1..9), None);
        for (width, height) in [(0, 0), (1, 1), (20, 5), (300, 100)] {
            let lines = view.lines(width, height);
            assert!(lines.len() == height && lines.iter().all(|(_, text)| text.chars().count() <= width));
        }
    }
}
