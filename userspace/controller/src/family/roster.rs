//! The list of processes that a family has changed, from which its successor finds their journals and their children.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::census::Touched;
use crate::error::{Error, Result};
use crate::state_dir;

const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u64,
    #[serde(default)]
    touched: Vec<Touched>,
}

pub(super) struct Roster {
    path: PathBuf,
    written: Vec<Touched>,
    _lock: File,
}

impl Roster {
    /// Takes the roster that goes by `name`, and returns what the last holder left in it.
    pub fn open(name: &str) -> Result<(Self, Vec<Touched>)> {
        let path = state_dir::ensure()?.join(format!("agent-{:08x}.roster", crc32fast::hash(name.as_bytes())));
        let failed = |source| Error::State { path: path.clone(), source };
        let lock = File::create(path.with_extension("lock")).map_err(failed)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::AgentRunning(name.to_owned()),
            TryLockError::Error(source) => failed(source),
        })?;
        let touched = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            bytes => bytes.and_then(|bytes| parse(&bytes)).map_err(failed)?,
        };
        Ok((Self { path, written: touched.clone(), _lock: lock }, touched))
    }

    pub fn save(&mut self, touched: Vec<Touched>) -> Result<()> {
        if touched != self.written {
            let (draft, stored) = (self.path.with_extension("draft"), Stored { version: VERSION, touched });
            let write =
                || fs::write(&draft, serde_json::to_vec(&stored)?).and_then(|()| fs::rename(&draft, &self.path));
            write().map_err(|source| Error::State { path: self.path.clone(), source })?;
            self.written = stored.touched;
        }
        Ok(())
    }
}

impl Drop for Roster {
    fn drop(&mut self) {
        if self.written.is_empty() {
            // It may never have been written.
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// A damaged roster is an empty one: the processes that still match a rule are found without it.
fn parse(bytes: &[u8]) -> io::Result<Vec<Touched>> {
    let value: serde_json::Value = serde_json::from_slice(bytes).unwrap_or_default();
    match value["version"].as_u64() {
        Some(version) if version > VERSION => {
            Err(io::Error::other(format!("it has format version {version}, which needs a newer reopt")))
        }
        _ => Ok(serde_json::from_value(value).map_or(Vec::new(), |stored: Stored| stored.touched)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_1_sample_opens_and_a_newer_version_is_named() {
        let touched = Touched { pid: 4242, start_ticks: 1000, lineage: (4198400, 140737488347136), since_ticks: 2500 };
        assert_eq!(parse(include_bytes!("../../samples/v1.roster")).unwrap(), [touched]);
        assert_eq!(parse(b"{\"version\":1,\"touc").unwrap(), []);
        assert!(parse(br#"{"version":7,"touched":3}"#).unwrap_err().to_string().contains("format version 7"));
    }
}
