//! What the store knows of a program besides its profile and its code.

use std::collections::BTreeMap;
use std::ffi::OsString;

use reopt_policy::Speedup;
use reopt_policy::launches::History;
use serde::{Deserialize, Serialize};

use crate::patching::images::FileKey;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Dossier {
    pub name: String,
    /// How to load it as its latest launch did.
    pub recipe: Option<Recipe>,
    pub history: History,
    /// From a pilot.
    pub trial: Option<Speedup>,
    /// Why it is left alone for good, whatever its history says.
    pub refusal: Option<String>,
    /// Why the latest build has failed.
    pub setback: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Recipe {
    pub path: OsString,
    pub file: FileKey,
    /// Those of its environment that steer the loader.
    pub variables: Vec<(String, OsString)>,
    /// Unless it ran as we do.
    pub sandbox: Option<Sandbox>,
}

/// Where and as whom a launch ran.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sandbox {
    /// The device and inode of its root folder.
    pub root: (u64, u64),
    pub user: u32,
    pub group: u32,
}

/// The number of samples at each offset in each file.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Samples(pub BTreeMap<FileKey, BTreeMap<u64, u32>>);

impl Samples {
    pub fn add(&mut self, other: &Self) {
        for (file, offsets) in &other.0 {
            let known = self.0.entry(*file).or_default();
            for (&offset, &count) in offsets {
                known.entry(offset).and_modify(|total| *total = total.saturating_add(count)).or_insert(count);
            }
        }
    }
}
