//! The machine that is measured.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use procfs::{CpuInfo, Current, CurrentSI, KernelStats};

pub fn describe() -> Result<String> {
    let cpus = CpuInfo::current()?;
    let field = |name| cpus.get_field(0, name).with_context(|| format!("/proc/cpuinfo has no {name}"));
    let processor = format!("{}, family {}, model {}", field("model name")?, field("cpu family")?, field("model")?);
    let kind = if field("flags")?.split(' ').any(|flag| flag == "hypervisor") { "virtual" } else { "physical" };
    let has_counters = ["cpu", "cpu_core"].iter().any(|pmu| Path::new("/sys/devices").join(pmu).exists());
    let counters = if has_counters { "with" } else { "no" };
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let release = fs::read_to_string("/etc/os-release")?;
    let system = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or("unknown");
    Ok(format!(
        "{processor}; {} {kind} cores, {counters} hardware counters; Linux {}; {}",
        cpus.num_cores(),
        kernel.trim(),
        system.trim_matches('"'),
    ))
}

/// How long the processors have waited for the hypervisor. A stop lasts longer while one of them waits.
pub fn stolen_milliseconds() -> Result<u64> {
    Ok(KernelStats::current()?.total.steal_ms().unwrap_or(0))
}
