//! What the store makes of a family's events, and of a lone process's run.

use std::time::SystemTime;

use reopt_policy::launches::Entry;
use reopt_profile::replace_file;

use super::program::Dossier;
use super::store::{Kind, Store};
use crate::engine::events::{Event, EventKind};
use crate::error::{Error, Result};
use crate::report::{Progress, Summary};

const BLOCK_VERSION: u64 = 1;

impl Store {
    /// Returns whether it has grown or shrunk.
    pub fn hear(&self, Event { name, build_id, what, is_partial, .. }: &Event) -> Result<bool> {
        match what {
            EventKind::Profiled(profile) => self.save_profile(build_id, profile)?,
            EventKind::Progress(_) if *is_partial => return Ok(false),
            EventKind::Progress(Progress::Unmeasured) => self.remove(build_id, &[Kind::Code])?,
            // One that gains has only fallen short of one rule's `min_speedup`.
            EventKind::Progress(Progress::RolledBack { speedup, .. }) if speedup.estimate < 1.0 => {
                self.remove(build_id, &[Kind::Code, Kind::Profile])?;
            }
            EventKind::Progress(Progress::Measured(speedup)) if self.distrust().is_none() => {
                let named = || Dossier { name: name.clone(), ..Dossier::default() };
                self.update(build_id, Kind::Dossier, |old| {
                    let mut dossier = Dossier { trial: Some(*speedup), ..old.unwrap_or_else(named) };
                    // A start script's `server --version` must not make a service look short-lived.
                    dossier.history.add(Entry::Outlived, 0.0);
                    dossier
                })?;
            }
            EventKind::Crashed(signal) => {
                let (path, text) = (self.path(build_id, Kind::Blocked)?, block_record(name, signal, SystemTime::now()));
                let written = replace_file(&path, |file| file.write_all(text.as_bytes()));
                self.remove(build_id, &Kind::BUILT).and(written.map_err(|source| Error::State { path, source }))?;
            }
            EventKind::Optimized { .. } => {}
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Adds its counts to the profile, whose own keep this `weight`, if their code has been seen to gain. A profile that
    /// cannot be read may be a newer reopt's, and stays.
    pub(crate) fn keep_run(&self, build_id: &str, summary: &Summary, weight: f64) -> Result<()> {
        let has_gained = summary.speedup.is_some_and(|speedup| speedup.estimate >= 1.0);
        let Some(mut profile) = summary.profile.clone().filter(|_| has_gained) else { return Ok(()) };
        // Both are instrumented, which is all that merging asks.
        self.load_profile(build_id)?.into_iter().for_each(|earlier| _ = profile.merge_faded(&earlier, weight));
        // That lets later commands evict it.
        let _claim = self.claim(build_id)?;
        self.save_profile(build_id, &profile)?;
        self.evict(false).map(drop)
    }
}

fn block_record(name: &str, signal: &str, time: SystemTime) -> String {
    let time = humantime::format_rfc3339_seconds(time).to_string();
    format!("{}\n", serde_json::json!({ "version": BLOCK_VERSION, "name": name, "signal": signal, "time": time }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_1_sample_is_what_is_written() {
        let parse = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        let written = block_record("postgres", "SIGSEGV", SystemTime::UNIX_EPOCH);
        assert_eq!(parse(&written), parse(include_str!("../../samples/v1.blocked")));
    }
}
