//! A round that takes its counts from a profile. Nothing is sampled or counted for it, and no other round follows.

use std::time::{Duration, Instant};

use reopt_profile::Profile;

use super::Run;
use crate::profiler::Counts;
use crate::status::Phase;
use crate::{Error, Progress, Result, heat, optimizer, record, warm};

const POLL: Duration = Duration::from_millis(10);
/// A program that has only just begun gets this long to bind its calls to libraries, which copies can then skip.
const HEAD_START: Duration = Duration::from_millis(50);
/// More counted code than this takes over a second to optimize.
const LARGE_BYTES: u64 = 600 << 10;
/// The share of the work that each stage then holds.
const STAGE_SHARES: [f64; 2] = [0.93, 0.999];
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
        match self.options.cache_size {
            Some(_) => _ = self.install(&counts)?,
            None => self.install_in_stages(&counts)?,
        }
        self.name_code();
        if let Err(error) = self.sample_lightly() {
            (self.report)(Progress::Note(format!("the share of time in the cache is not measured: {error}")));
        }
        self.unmetered = Some((counts, Instant::now(), self.subject.tracee.target.cpu_time()?));
        Ok(())
    }

    /// A large program gets its densest code first, and runs that while the whole is made.
    fn install_in_stages(&mut self, counts: &[Counts]) -> Result<()> {
        let is_large = counts.iter().map(|function| heat::size(&function.counts)).sum::<u64>() > LARGE_BYTES;
        let stages: Vec<Vec<&Counts>> = match is_large {
            true => STAGE_SHARES.iter().map(|&share| warm::densest(counts, share)).collect(),
            false => vec![counts.iter().collect()],
        };
        let options = optimizer::options(self.options, counts);
        for functions in stages {
            let draft = optimizer::draft(&mut self.subject, &functions, &options, &[])?;
            if self.traces.is_on() {
                self.traces.switch_off(&mut self.subject)?;
            }
            self.traces.supersede(&mut self.subject, draft)?;
            self.subject.notes.drain(..).for_each(|note| (self.report)(Progress::Note(note)));
            self.traces.switch_on(&mut self.subject, &self.survey.profiler)?;
            let (functions, bytes, patches) = (self.traces.functions(), self.traces.bytes(), self.traces.patches());
            (self.summary.functions_copied, self.summary.bytes_copied, self.summary.patches) =
                (functions, bytes, patches);
            (self.report)(Progress::Optimized { functions, bytes, patches });
            self.watch.nap(&mut self.subject, Duration::ZERO)?;
        }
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
