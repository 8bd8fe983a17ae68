//! Showing a run to other tools: its status for `reopt status` and `reopt top`, and its code's names for perf.

use reopt_process::Sample;

use super::{Run, skipped};
use crate::perf_map::PerfMap;
use crate::status::{Heat, Phase, Publisher};
use crate::subject::Subject;
use crate::{Progress, Result};

const MOST_DEOPTIMIZATIONS: usize = 20;

pub(super) struct Shown {
    pub publisher: Publisher,
    heat: Heat,
    /// Until it fails.
    perf_map: Option<PerfMap>,
}

impl Shown {
    pub fn new(subject: &Subject) -> Result<Self> {
        Ok(Self { publisher: Publisher::of(subject)?, heat: Heat::default(), perf_map: Some(PerfMap::default()) })
    }
}

impl Run<'_> {
    /// Publishes a change of phase at once.
    pub(super) fn enter(&mut self, phase: Phase) {
        let (subject, is_on) = (&self.subject, self.traces.is_on());
        if !is_on {
            self.shown.heat.clear();
        }
        self.shown.publisher.update(|status| {
            status.phase = phase;
            status.note_costs(subject);
            (status.speedup, status.rollbacks) = (self.summary.speedup, self.summary.rollbacks);
            (status.functions_copied, status.bytes_copied) = (self.traces.functions(), self.traces.bytes());
            status.share_in_cache = self.phases.share_in_cache().filter(|_| is_on);
            status.hottest = self.shown.heat.hottest(&subject.modules);
            status.deoptimizations =
                self.guesses.totals().into_iter().take(MOST_DEOPTIMIZATIONS).map(Into::into).collect();
            status.skipped = skipped(subject, self.samples_surveyed);
        });
    }

    /// For samples that were taken while the traces were on.
    pub(super) fn show_samples(&mut self, samples: &[Sample]) {
        self.shown.heat.note(&self.subject.modules, samples, |at| self.traces.origin(at));
        if self.shown.publisher.is_due() {
            self.enter(self.shown.publisher.status().phase);
        }
    }

    /// For after code has been added to the cache.
    pub(super) fn name_code(&mut self) {
        let Subject { tracee, modules, cache, .. } = &self.subject;
        if let Some(Err(error)) = self.shown.perf_map.as_mut().map(|map| map.update(&tracee.target, modules, cache)) {
            self.shown.perf_map = None;
            if tracee.target.is_alive() {
                (self.report)(Progress::Note(format!("perf will not name the optimized code: {error}")));
            }
        }
    }
}
