//! Restoring the children that a lone process has forked while it had patches.

use reopt_policy::Tuning;
use reopt_process::Facts;

use super::census::Touched;
use super::following::{Family, Settings};
use crate::error::Result;
use crate::options::Options;

/// A process that is about to be changed.
pub(crate) struct Ancestor(Touched);

impl Ancestor {
    pub fn new(facts: &Facts) -> Self {
        let (pid, start_ticks, lineage) = (facts.pid, facts.start_ticks, facts.lineage);
        Self(Touched { pid, start_ticks, lineage, since_ticks: reopt_process::ticks_now().saturating_sub(1) })
    }

    /// For once it has been restored or has ended. Returns how many of its descendants had patches.
    pub fn restore_heirs(self, tuning: Tuning) -> Result<usize> {
        let mut family =
            Family::new(Settings { options: Options { tuning, ..Options::default() }, ..Settings::default() })?;
        let census = &mut family.records.census;
        census.recall(vec![self.0]);
        census.scan(true);
        census.mark_clean(self.0.pid);
        family.leave(&mut |_| {}).map(|(processes, _)| processes)
    }
}
