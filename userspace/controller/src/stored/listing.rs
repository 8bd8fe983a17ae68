//! What people are shown of the store.

use std::fmt;
use std::time::SystemTime;

use reopt_policy::Speedup;
use reopt_policy::launches::{Stock, Verdict};

use super::program::Dossier;
use super::store::{Kind, Store};
use crate::error::Result;

/// How far a program has got.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    Sampling,
    Counting,
    Building,
    /// It has a profile and no code.
    Profiled,
    Optimized,
    LeftAlone(String),
}

#[derive(Clone, Debug)]
pub struct Listed {
    pub build_id: String,
    /// `None` for a build of which there is only a profile or a block.
    pub name: Option<String>,
    pub stage: Stage,
    /// Why its latest build has failed.
    pub setback: Option<String>,
    pub speedup: Option<Speedup>,
    pub install_seconds: Option<f64>,
    pub bytes: u64,
    pub last_use: SystemTime,
}

impl Stage {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Sampling => "sampling",
            Self::Counting => "counting",
            Self::Building => "building",
            Self::Profiled => "profiled",
            Self::Optimized => "optimized",
            Self::LeftAlone(_) => "left_alone",
        }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::LeftAlone(why) => write!(formatter, "left alone: {why}"),
            other => formatter.write_str(other.name()),
        }
    }
}

impl Store {
    pub(crate) fn stock(&self, build_id: &str) -> Stock {
        let [has_probes, has_counts, has_profile, has_code] =
            [Kind::Probes, Kind::Readings, Kind::Profile, Kind::Code].map(|kind| self.has(build_id, kind));
        Stock { has_probes, has_counts, has_profile, has_code }
    }

    pub(crate) fn stage(&self, build_id: &str, dossier: &Dossier) -> Stage {
        let verdict = dossier.history.verdict().map(|verdict| match verdict {
            Verdict::TooShort => "its launches are too short to gain".to_owned(),
            Verdict::Unsteady => "its libraries keep changing".to_owned(),
            Verdict::NoGain => "its launches have gained nothing".to_owned(),
        });
        let crash = self.has(build_id, Kind::Blocked).then(|| "it has crashed while optimized".to_owned());
        match (crash.or(dossier.refusal.clone()).or(verdict), self.stock(build_id)) {
            _ if self.is_building(build_id) => Stage::Building,
            (Some(why), _) => Stage::LeftAlone(why),
            (_, Stock { has_code: true, .. }) => Stage::Optimized,
            (_, Stock { has_profile: true, .. }) => Stage::Profiled,
            (_, Stock { has_probes: true, .. }) => Stage::Counting,
            _ => Stage::Sampling,
        }
    }

    /// The latest used come first.
    pub fn list(&self) -> Result<Vec<Listed>> {
        let mut all = Vec::new();
        for (build_id, files) in
            self.files()?.into_iter().filter(|(_, it)| it.keys().any(|&kind| kind != Kind::Building))
        {
            let dossier: Dossier = self.load(&build_id, Kind::Dossier).ok().flatten().unwrap_or_default();
            let times = files.values().filter_map(|found| found.modified().ok());
            all.push(Listed {
                stage: self.stage(&build_id, &dossier),
                speedup: dossier.history.speedup().or(dossier.trial),
                install_seconds: dossier.history.install_time(),
                name: Some(dossier.name).filter(|name| !name.is_empty()),
                setback: dossier.setback,
                bytes: files.values().map(|found| found.len()).sum(),
                last_use: times.max().unwrap_or(SystemTime::UNIX_EPOCH),
                build_id,
            });
        }
        all.sort_by_key(|listed| std::cmp::Reverse(listed.last_use));
        Ok(all)
    }

    /// Its profile and its block too.
    pub fn forget(&self, build_id: &str) -> Result<()> {
        self.remove(
            build_id,
            &[&Kind::BUILT[..], &[Kind::Profile, Kind::Blocked, Kind::Dossier, Kind::Building]].concat(),
        )
    }
}
