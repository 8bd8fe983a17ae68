//! A round that takes its counts from a profile. Nothing is sampled or counted for it, and no other round follows.

use std::time::{Duration, Instant};

use reopt_profile::Profile;

use super::Run;
use crate::status::Phase;
use crate::{Error, Progress, Result, record, warm};

const POLL: Duration = Duration::from_millis(10);
/// A program that has only just begun gets this long to bind its calls to libraries, which copies can then skip.
const HEAD_START: Duration = Duration::from_millis(50);
const LOADER_PATIENCE: Duration = Duration::from_secs(10);

impl Run<'_> {
    pub(super) fn check_profile(&self, profile: &Profile) -> Result<()> {
        let main = self.subject.modules.iter().find(|module| module.is_main);
        warm::check_build(profile, self.subject.tracee.target.pid(), &main.map(record::build_id).unwrap_or_default())
    }

    pub(super) fn start_warm(&mut self, profile: &Profile) -> Result<()> {
        self.is_capped = true;
        if self.hooked {
            self.meter.take_out(&mut self.subject)?;
            self.traces.switch_off(&mut self.subject)?;
            self.traces.forget();
        }
        self.wait_for_loader()?;
        self.enter(Phase::Optimizing);
        self.hook()?;
        let counts = warm::counts(&mut self.subject, profile);
        let has_counts = |module: &&crate::modules::Module| counts.iter().any(|c| module.extent.contains(&c.start));
        let copied = self.subject.modules.iter().filter(has_counts);
        self.surveyed.modules = copied.map(|module| (module.id, module.extent.clone())).collect();
        self.surveyed.call_free = self.subject.call_free.is_some();
        self.install(&counts)?;
        self.name_code();
        if let Err(error) = self.sample_lightly() {
            (self.report)(Progress::Note(format!("the share of time in the cache is not measured: {error}")));
        }
        self.unmetered = Some((counts, Instant::now(), self.subject.tracee.target.cpu_time()?));
        Ok(())
    }

    fn wait_for_loader(&mut self) -> Result<()> {
        let began = Instant::now();
        loop {
            match self.subject.refresh(|_| false) {
                Ok(()) | Err(Error::ModuleChanged) => {}
                Err(error) => return Err(error),
            }
            let age = reopt_process::Facts::of(self.subject.tracee.target.pid()).map(|facts| facts.age());
            if age.is_none_or(|age| age >= HEAD_START) && self.subject.is_relocated()? {
                return Ok(());
            }
            if began.elapsed() > LOADER_PATIENCE {
                return Err(Error::Starting);
            }
            self.watch.nap(&mut self.subject, POLL)?;
        }
    }
}
