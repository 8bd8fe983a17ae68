//! The feed of hot loops from programs built by `reopt cc`: a uprobe on `llvm_first_trigger` that counts its calls by
//! return address. The BPF side is `ebpf/src/trigger.rs`.

use std::error::Error;
use std::io;
use std::num::NonZeroU32;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use aya::maps::{Array, HashMap, Map, MapData, MapError, RingBuf};
use aya::programs::UProbe;
use aya::programs::uprobe::UProbeScope;
use aya::{Ebpf, include_bytes_aligned};

/// Built by `cargo xtask build-ebpf`.
pub(crate) static OBJECT: &[u8] = include_bytes_aligned!("trigger.bpf.o");
/// The record that stands in the ring for a spent budget.
const BUDGET_SPENT: u64 = 0;
/// The flag of a map update that replaces an entry and never adds one.
const BPF_EXIST: u64 = 2;
/// Present when the kernel has uprobe events.
const UPROBE_PMU: &str = "/sys/bus/event_source/devices/uprobe";

pub(crate) type Cause = Box<dyn Error + Send + Sync>;

/// Why triggers cannot be counted.
#[derive(Debug, thiserror::Error)]
pub enum TriggerError {
    #[error(
        "no permission to {step}: run as root, or with CAP_BPF, CAP_PERFMON and CAP_SYS_ADMIN \
         (lowering kernel.unprivileged_bpf_disabled is not enough for a uprobe)"
    )]
    Permission { step: &'static str },
    #[error("this kernel has no uprobes: {UPROBE_PMU} is missing (CONFIG_UPROBE_EVENTS)")]
    NoUprobes,
    #[error("cannot {step}: {reason}")]
    Failed { step: &'static str, reason: String },
}

impl TriggerError {
    /// aya wraps the system call's error at varying depths, so this finds the innermost cause.
    pub(crate) fn new(step: &'static str, error: impl Into<Cause>) -> Self {
        let error = error.into();
        let mut cause: &(dyn Error + 'static) = &*error;
        while let Some(source) = cause.source() {
            cause = source;
        }
        match cause.downcast_ref::<io::Error>() {
            Some(error) if error.kind() == io::ErrorKind::PermissionDenied => Self::Permission { step },
            _ => Self::Failed { step, reason: cause.to_string() },
        }
    }
}

/// Counts one process's calls to one copy of `llvm_first_trigger`, in all its threads, until dropped.
///
/// A *site* is the return address of a call. The descriptor turns readable when a site's count reaches the threshold,
/// and when all sites together reach the budget. Each of these happens once, until its counter is reset.
pub struct TriggerFeed {
    /// Owns the program and its link, so that dropping it removes the uprobe.
    program: Ebpf,
    sites: HashMap<MapData, u64, u64>,
    spent: Array<MapData, u64>,
    wake: RingBuf<MapData>,
    budget: u64,
}

impl TriggerFeed {
    /// Probes the instruction at `file_offset` of `file`, which must be a function's first. A `threshold` or `budget`
    /// of 0 counts as 1.
    pub fn attach(pid: i32, file: &Path, file_offset: u64, threshold: u64, budget: u64) -> Result<Self, TriggerError> {
        const LOAD: &str = "load the BPF program that counts triggers";
        const ATTACH: &str = "attach a uprobe to llvm_first_trigger";
        let pid = u32::try_from(pid).ok().and_then(NonZeroU32::new);
        let pid = pid.ok_or_else(|| TriggerError::new(ATTACH, "the process ID is not positive"))?;
        if !Path::new(UPROBE_PMU).exists() {
            return Err(TriggerError::NoUprobes);
        }
        let mut feed = Self::load(threshold.max(1), budget.max(1)).map_err(|error| TriggerError::new(LOAD, error))?;
        let probe = uprobe(&mut feed.program).map_err(|error| TriggerError::new(LOAD, error))?;
        probe
            .attach(file_offset, file, UProbeScope::OneProcess(pid))
            .map_err(|error| TriggerError::new(ATTACH, error))?;
        Ok(feed)
    }

    fn load(threshold: u64, budget: u64) -> Result<Self, Cause> {
        let mut program = Ebpf::load(OBJECT)?;
        uprobe(&mut program)?.load()?;
        let mut limits: Array<_, [u64; 2]> = take_map(&mut program, "LIMITS")?;
        limits.set(0, [threshold, budget], 0)?;
        Ok(Self {
            sites: take_map(&mut program, "SITES")?,
            spent: take_map(&mut program, "SPENT")?,
            wake: take_map(&mut program, "WAKE")?,
            program,
            budget,
        })
    }

    /// The sites that reached the threshold since the last call, in that order. Clears the wake-up, also one that
    /// came from the budget alone.
    pub fn take_hot(&mut self) -> Vec<u64> {
        let mut hot = Vec::new();
        while let Some(record) = self.wake.next() {
            let site = record.first_chunk().map(|bytes| u64::from_ne_bytes(*bytes));
            hot.extend(site.filter(|&site| site != BUDGET_SPENT));
        }
        hot
    }

    /// Every site seen, by address, with its hits since its last reset.
    pub fn counts(&self) -> Vec<(u64, u64)> {
        let mut counts: Vec<_> = self.sites.iter().map_while(Result::ok).collect();
        counts.sort_unstable();
        counts
    }

    /// Whether all sites together have had the budget of hits since `reset_budget`.
    pub fn budget_spent(&self) -> bool {
        self.spent.get(&0, 0).is_ok_and(|spent| spent >= self.budget)
    }

    /// Counts `site` from zero, so that it can turn hot again.
    pub fn reset(&mut self, site: u64) {
        // This fails only for a site never seen, which starts from zero anyway.
        let _ = self.sites.insert(site, 0, BPF_EXIST);
    }

    /// Grants the whole budget again.
    pub fn reset_budget(&mut self) {
        // An array's element always exists, so this cannot fail.
        let _ = self.spent.set(0, 0, 0);
    }
}

impl AsFd for TriggerFeed {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wake.as_fd()
    }
}

fn uprobe(program: &mut Ebpf) -> Result<&mut UProbe, Cause> {
    Ok(program.program_mut("count_trigger").ok_or("the BPF object has no count_trigger")?.try_into()?)
}

pub(crate) fn take_map<T: TryFrom<Map, Error = MapError>>(program: &mut Ebpf, name: &str) -> Result<T, Cause> {
    Ok(program.take_map(name).ok_or_else(|| format!("the BPF object has no map {name}"))?.try_into()?)
}
