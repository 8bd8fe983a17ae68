//! Doing long work in small pieces, each when the budget allows. Optimized code may be running meanwhile, and is looked after.

use std::time::Duration;

use reopt_rewrite::return_address;

use super::libraries;
use super::target::Target;
use crate::error::{Error, Result};

/// The work between two looks at the budget.
const PIECE: Duration = Duration::from_millis(1);
/// How often a wait looks at it again.
pub(crate) const POLL: Duration = Duration::from_millis(10);

/// Cheap enough to call for each function.
pub(crate) fn pause(target: &mut Target) -> Result<()> {
    if !target.purse.is_due(PIECE) {
        return Ok(());
    }
    loop {
        target.settle();
        libraries::watch(target)?;
        if target.purse.allows_work() {
            return Ok(());
        }
        if !target.process.is_alive() {
            return Err(reopt_process::ProcessError::Gone.into());
        }
        if target.purse.sleep(POLL) {
            return Err(Error::Quit);
        }
    }
}

/// Does the search of a whole module that decoding the function at `at` would otherwise do in one piece.
pub(crate) fn prepare_module(target: &mut Target, at: u64) -> Result<()> {
    let Some(module) = target.modules.at(at).filter(|module| module.refusal.is_none()) else { return Ok(()) };
    let (image, findings, mut pauses) = (module.image.clone(), module.findings.clone(), Pauses(Ok(())));
    // Another job must not have to wait for ours.
    if findings.computes_with_return_address.get().is_none() {
        let found = return_address::any_computes_with_it(&image, &mut || pauses.pause(target));
        findings.computes_with_return_address.get_or_init(|| found);
    }
    pauses.0
}

/// For work that cannot be broken off. After a failure it runs to its end, and its result must not be used.
pub(crate) struct Pauses(pub Result<()>);

impl Pauses {
    pub fn pause(&mut self, target: &mut Target) {
        if self.0.is_ok() {
            self.0 = pause(target);
        }
    }
}
