//! Uprobes that count how often single instructions of one process run, where no patch fits.
//!
//! The kernel removes them when we exit, however that happens. The BPF side is in `ebpf/src/trigger.rs`.

use std::num::NonZeroU32;
use std::path::Path;

use aya::Ebpf;
use aya::maps::{HashMap, MapData};
use aya::programs::UProbe;
use aya::programs::uprobe::{UProbeLink, UProbeScope};

use crate::trigger::{Cause, OBJECT, TriggerError, take_map};

/// Removing a uprobe waits for the kernel's grace periods, which overlap only in part between removals.
const REMOVING_THREADS: usize = 32;

pub struct EntryProbes {
    pid: NonZeroU32,
    program: Ebpf,
    hits: HashMap<MapData, u64, u64>,
    links: Vec<UProbeLink>,
}

fn uprobe(program: &mut Ebpf) -> Result<&mut UProbe, Cause> {
    Ok(program.program_mut("count_entry").ok_or("the BPF object has no count_entry")?.try_into()?)
}

impl EntryProbes {
    pub fn new(pid: i32) -> Result<Self, TriggerError> {
        let load = || -> Result<Self, Cause> {
            let mut program = Ebpf::load(OBJECT)?;
            uprobe(&mut program)?.load()?;
            let hits = take_map(&mut program, "SITES")?;
            Ok(Self { pid: u32::try_from(pid)?.try_into()?, program, hits, links: Vec::new() })
        };
        load().map_err(|error| TriggerError::new("load the BPF program that counts function entries", error))
    }

    /// Probes the instruction at `file_offset` of `file`, which must not be a NOP of several bytes.
    pub fn add(&mut self, file: &Path, file_offset: u64) -> Result<(), TriggerError> {
        let mut attach = || -> Result<UProbeLink, Cause> {
            let probe = uprobe(&mut self.program)?;
            let link = probe.attach(file_offset, file, UProbeScope::OneProcess(self.pid))?;
            Ok(probe.take_link(link)?)
        };
        let link = attach().map_err(|error| TriggerError::new("attach a uprobe", error))?;
        self.links.push(link);
        Ok(())
    }

    /// How often the probed instruction at `address` in the process has run.
    pub fn hits(&self, address: u64) -> u64 {
        self.hits.get(&address, 0).unwrap_or(0)
    }

    /// Takes the probes out of the process. Their counts stay.
    pub fn remove(&mut self) {
        let share = self.links.len().div_ceil(REMOVING_THREADS);
        std::thread::scope(|scope| {
            while !self.links.is_empty() {
                let links = self.links.split_off(self.links.len().saturating_sub(share));
                // A thread that cannot start drops its closure, and the links with it, here.
                let _ = std::thread::Builder::new().spawn_scoped(scope, move || drop(links));
            }
        });
    }
}
