//! The records of a journal, and their lines.

use std::io;

use reopt_rewrite::sites::PATCH_LEN;
use serde::{Deserialize, Serialize};

pub(crate) const VERSION: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Patch {
    pub at: u64,
    pub original: [u8; PATCH_LEN],
    pub patched: [u8; PATCH_LEN],
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(crate) enum Record {
    Header {
        version: u64,
        boot_id: String,
        pid: i32,
        start_ticks: u64,
    },
    Patches {
        patches: Vec<Patch>,
    },
    /// Padding that held a system call stub. It is read and ignored, since a stub is known by its shape.
    Stub {
        at: u64,
        len: usize,
    },
}

/// It starts with a line break, which ends whatever a torn write left before it.
pub(crate) fn line(record: &Record) -> io::Result<Vec<u8>> {
    let json = serde_json::to_string(record)?;
    Ok(format!("\n{:08x} {json}", crc32fast::hash(json.as_bytes())).into_bytes())
}

/// Fails with the version of a format that is too new.
pub(crate) fn parse(text: &[u8]) -> Result<Vec<Record>, u64> {
    let text = String::from_utf8_lossy(text);
    let intact = text.lines().filter_map(|line| {
        let (checksum, json) = line.split_once(' ')?;
        (u32::from_str_radix(checksum, 16) == Ok(crc32fast::hash(json.as_bytes()))).then_some(json)
    });
    let first = intact.clone().next().and_then(|json| serde_json::from_str::<serde_json::Value>(json).ok());
    match first.and_then(|header| header["version"].as_u64()) {
        Some(version) if version > VERSION => Err(version),
        _ => Ok(intact.filter_map(|json| serde_json::from_str(json).ok()).collect()),
    }
}
