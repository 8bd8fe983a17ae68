//! What a controller of many processes says about all of them: one JSON file beside their statuses.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Identity, Stored, VERSION};
use crate::state_dir;

const EXTENSION: &str = "bulletin";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bulletin {
    pub controller: Identity,
    pub is_killed: bool,
    /// By build ID.
    pub builds: BTreeMap<String, Notice>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Notice {
    pub name: String,
    pub rules: Vec<String>,
    pub is_blocked: bool,
    pub cpu_seconds_saved: f64,
}

/// Dropping it takes the bulletin down.
#[derive(Default)]
pub(crate) struct Board(Option<(PathBuf, Bulletin)>);

impl Board {
    /// Optimizing matters more than publishing, so readers keep the previous one if this fails.
    pub fn post(&mut self, mut bulletin: Bulletin) {
        let (Some(controller), Ok(folder)) = (Identity::of(std::process::id() as i32), state_dir::ensure()) else {
            return;
        };
        if self.0.is_none() {
            // A controller that was killed has left its own.
            stored().filter(|(_, it)| !it.controller.is_current()).for_each(|(path, _)| _ = fs::remove_file(path));
        }
        bulletin.controller = controller;
        let path = folder.join(format!("{}.{EXTENSION}", controller.pid));
        let (draft, text) = (
            path.with_extension("bulletin-draft"),
            serde_json::to_vec(&Stored { version: VERSION, status: &bulletin }),
        );
        let is_new = self.0.as_ref().is_none_or(|(_, posted)| *posted != bulletin);
        if is_new && text.is_ok_and(|text| fs::write(&draft, text).and_then(|()| fs::rename(&draft, &path)).is_ok()) {
            self.0 = Some((path, bulletin));
        }
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        self.0.iter().for_each(|(path, _)| _ = fs::remove_file(path));
    }
}

fn stored() -> impl Iterator<Item = (PathBuf, Bulletin)> {
    let paths = fs::read_dir(state_dir::path()).into_iter().flatten().flatten().map(|entry| entry.path());
    let read = |path: PathBuf| {
        let found: Stored<Bulletin> = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
        (found.version == VERSION).then_some((path, found.status))
    };
    paths.filter(|path| path.extension() == Some(EXTENSION.as_ref())).filter_map(read)
}

/// Those of the controllers that still run.
pub fn bulletins() -> Vec<Bulletin> {
    stored().map(|(_, bulletin)| bulletin).filter(|it| it.controller.is_current()).collect()
}
