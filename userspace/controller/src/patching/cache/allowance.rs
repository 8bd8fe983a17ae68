//! How much of what is left under a process's limits the cache may have.
//!
//! Whatever we add, the program cannot have. So we take only a share that is small beside the uncertainty with which such
//! limits are chosen, and otherwise leave the process alone.

use reopt_process::{MemoryLimit, Process};

use crate::error::{Error, Result};
use crate::patching::modules::{Module, Modules};

const MB: u64 = 1 << 20;
/// The caches, their swaps and the spares come to a few dozen mappings. So many must be free.
const FREE_MAPPINGS: u64 = 2048;

/// What the caches would have mapped, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Demand {
    pub all: u64,
    pub writable: u64,
    /// Spares, which take address space and next to no memory.
    pub spares: u64,
}

impl Demand {
    /// What is needed to count and optimize a small program with this much text.
    pub fn least(text_bytes: u64) -> Self {
        Self { all: 7 * MB, writable: 2 * MB + MB / 4, spares: 6 * MB + text_bytes }
    }
}

/// One limit's view of a demand.
struct Claim {
    name: &'static str,
    left: u64,
    wanted: u64,
    allowed: u64,
    /// We may have one of this many parts of what the program has left us.
    parts: u64,
}

/// Fails if the caches, which now have `held`, must not grow to `wanted`.
pub(crate) fn check(process: &Process, modules: &Modules, held: Demand, wanted: Demand) -> Result<()> {
    for (limit, left) in limits(process, modules)? {
        if limit == MemoryLimit::Mappings && left < FREE_MAPPINGS {
            return Err(Error::NearLimit(format!("vm.max_map_count leaves it only {left} more mappings")));
        }
        if let Some(claim) = claim(limit, left, held, wanted).filter(|claim| claim.wanted > claim.allowed) {
            let ([left, wanted], name) = ([claim.left, claim.wanted].map(|it| it as f64 / MB as f64), claim.name);
            return Err(Error::NearLimit(format!(
                "{name} leaves {left:.0} MB, and a cache of {wanted:.1} MB would take over 1/{} of that",
                claim.parts
            )));
        }
    }
    Ok(())
}

/// The greatest share that the caches have of what any limit allows them.
pub(crate) fn share(process: &Process, modules: &Modules, held: Demand) -> Result<f64> {
    let claims = limits(process, modules)?.into_iter().filter_map(|(limit, left)| claim(limit, left, held, held));
    Ok(claims.map(|claim| claim.wanted as f64 / claim.allowed as f64).fold(0.0, f64::max))
}

fn limits(process: &Process, modules: &Modules) -> Result<Vec<(MemoryLimit, u64)>> {
    let locks_all = |module: &Module| {
        module.image.imports("mlockall") || (module.is_main && module.image.symbol_named("mlockall").is_some())
    };
    let mut limits = process.memory_left()?;
    limits.retain(|&(limit, _)| limit != MemoryLimit::Lockable || modules.iter().any(locks_all));
    Ok(limits)
}

/// `None` for a limit that is not on bytes.
fn claim(limit: MemoryLimit, left: u64, held: Demand, wanted: Demand) -> Option<Claim> {
    let (memory, writable) = ((held.all, wanted.all), (held.writable, wanted.writable));
    let address_space = (held.all, wanted.all + wanted.spares);
    // A limit on what is mapped fails the very call that passes it, and programs size their tables by it. A cgroup's must
    // have slack anyway, since it also counts what the kernel needs.
    let (name, (held, wanted), parts) = match limit {
        MemoryLimit::AddressSpace => ("its address space limit (ulimit -v)", address_space, 256),
        MemoryLimit::Data => ("its data limit (ulimit -d)", writable, 256),
        MemoryLimit::Lockable => {
            ("it may call mlockall, and its limit on locked memory (ulimit -l)", address_space, 256)
        }
        MemoryLimit::Overcommit => ("the machine's commit limit (vm.overcommit_memory=2)", writable, 256),
        MemoryLimit::Locked => ("it has locked all its memory, and its limit on that (ulimit -l)", address_space, 256),
        MemoryLimit::Cgroup => ("its cgroup's memory limit", memory, 16),
        MemoryLimit::Mappings => return None,
    };
    Some(Claim { name, left, wanted, allowed: left.saturating_add(held) / parts, parts })
}
