//! The process under attack, seen through `/proc` and none of `reopt`'s code.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

const PAGE: u64 = 4096;

#[derive(Clone, Copy)]
pub struct Victim(pub u32);

impl Victim {
    /// Allows it a moment to finish exiting.
    pub fn has_ended(self) -> bool {
        let ended = || fs::read(format!("/proc/{}/maps", self.0)).map_or(true, |maps| maps.is_empty());
        (0..100).any(|_| {
            ended() || {
                std::thread::sleep(Duration::from_millis(10));
                false
            }
        })
    }

    /// Fails if it has died, or if a thread is stopped or traced.
    pub fn ensure_running(self) -> Result<()> {
        for thread in fs::read_dir(format!("/proc/{}/task", self.0)).context("the target has died")? {
            // A thread may end at any time.
            let Ok(status) = fs::read_to_string(thread?.path().join("status")) else { continue };
            let field = |key| status.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default().trim();
            let (state, tracer) = (field("State:"), field("TracerPid:"));
            ensure!(!state.starts_with(['T', 't', 'Z']) && tracer == "0", "a thread is {state}, with tracer {tracer}");
        }
        Ok(())
    }

    /// Allows the guardian of a killed `reopt` some seconds to finish with it.
    pub fn ensure_let_go(self) -> Result<()> {
        let began = Instant::now();
        loop {
            match self.ensure_running() {
                Err(_) if began.elapsed() < Duration::from_secs(5) => std::thread::sleep(Duration::from_millis(1)),
                outcome => return outcome,
            }
        }
    }

    pub fn ensure_restored(self) -> Result<()> {
        if let Some(place) = self.changed_code()? {
            bail!("the code at {place} differs from its file");
        }
        self.ensure_running()
    }

    pub fn is_patched(self) -> Result<bool> {
        Ok(self.changed_code()?.is_some())
    }

    /// The first byte of code that is not what its file has. Only a page that was copied on a write can differ.
    fn changed_code(self) -> Result<Option<String>> {
        let path = |name: &str| format!("/proc/{}/{name}", self.0);
        let open = |name: &str| File::open(path(name)).with_context(|| format!("cannot open {}", path(name)));
        let (memory, page_map) = (open("mem")?, open("pagemap")?);
        for line in fs::read_to_string(path("maps"))?.lines() {
            let [range, "r-xp", offset, _, inode, name, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
                continue;
            };
            let (Some((start, end)), true) = (range.split_once('-'), inode != "0") else { continue };
            let hex = |text| u64::from_str_radix(text, 16);
            let (start, end, offset) = (hex(start)?, hex(end)?, hex(offset)?);
            let file = open(&format!("map_files/{start:x}-{end:x}"))?;
            let mut entries = vec![0; ((end - start) / PAGE * 8) as usize];
            page_map.read_exact_at(&mut entries, start / PAGE * 8)?;
            for (page, entry) in (start..end).step_by(PAGE as usize).zip(entries.as_chunks::<8>().0) {
                let [present, swapped, of_file] = [63, 62, 61].map(|bit| u64::from_le_bytes(*entry) >> bit & 1 == 1);
                if (present || swapped) && !of_file {
                    let (mut now, mut stored) = ([0; PAGE as usize], [0; PAGE as usize]);
                    memory.read_exact_at(&mut now, page)?;
                    file.read_at(&mut stored, offset + page - start)?;
                    if now != stored {
                        let same = now.iter().zip(stored).take_while(|(now, stored)| *now == stored).count();
                        return Ok(Some(format!("{name}+{:#x}", offset + page - start + same as u64)));
                    }
                }
            }
        }
        Ok(None)
    }
}
