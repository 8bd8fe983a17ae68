//! `reopt attach --dry-run`: what an attach would start from, found without stopping or changing the process.

use std::collections::BTreeMap;

use reopt_process::Events;

use crate::counting::burst::Bursts;
use crate::counting::watch::Watch;
use crate::counting::{hot_code, outlook};
use crate::error::{Error, Result};
use crate::options::Options;
use crate::patching::libraries;
use crate::patching::target::Target;
use crate::report::{Progress, Skipped};

/// The sampled code. An attach would add the functions that it calls.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// The hottest first.
    pub modules: Vec<PlannedModule>,
    pub skipped: Vec<Skipped>,
}

#[derive(Clone, Debug, Default)]
pub struct PlannedModule {
    pub name: String,
    pub functions: usize,
    pub sample_share: f64,
}

pub fn dry_run(pid: i32, options: &Options, report: &mut dyn FnMut(Progress)) -> Result<Plan> {
    if options.frequency == 0 {
        return Err(Error::Unsupported { pid, why: "a dry run needs samples, and sampling is off".into() });
    }
    let mut watch = Watch::new(Events::catch_signals()?, options.duration);
    let mut target = Target::open_to_read(pid, options.limits, options.tuning)?;
    let warnings = target.modules.select(&options.selection);
    watch.sample_at(&target, options.frequency)?;
    warnings.into_iter().for_each(|warning| report(Progress::Note(warning)));
    let mut bursts = Bursts::new(options.tuning.burst_time);
    let samples = match hot_code::find(&mut target, &mut watch, &mut bursts, !options.wait) {
        Err(Error::Quit) => libraries::catch_up(&mut target).map(|()| watch.take_samples())?,
        hot => hot?.samples,
    };
    if let Some(why) = &target.call_free {
        report(Progress::Note(format!("an attach would copy only code that makes no calls: {why}")));
    }
    if let Some(why) = outlook::obstacle(&mut target, &samples) {
        report(Progress::Note(format!("an attach would refuse it: {why}")));
    }
    let mut modules: BTreeMap<String, PlannedModule> = BTreeMap::new();
    for (start, addresses) in outlook::copyable(&mut target, &samples) {
        if let Some(name) = target.modules.at(start).map(|module| module.name()) {
            let module = modules.entry(name.clone()).or_insert(PlannedModule { name, ..PlannedModule::default() });
            module.functions += 1;
            module.sample_share += addresses.len() as f64 / samples.len() as f64;
        }
    }
    let mut modules: Vec<PlannedModule> = modules.into_values().collect();
    modules.sort_by(|a, b| b.sample_share.total_cmp(&a.sample_share));
    Ok(Plan { modules, skipped: target.describe_skipped(samples.len()) })
}
