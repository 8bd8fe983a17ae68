//! All of `reopt`'s dealings with the kernel: ptrace, perf, BPF and `/proc`. The only home of `unsafe`.
//!
//! Internal to `reopt`: nothing here is a stable interface.
#![allow(unsafe_code)]

mod alarm;
mod catch;
mod catcher;
mod cgroups;
mod confinement;
mod effects;
mod entry_probes;
mod error;
mod events;
mod exclusion;
mod exec_feed;
mod fair_share;
mod headroom;
mod hold;
mod huge_pages;
mod inject;
pub mod kernel;
mod launch;
mod life_events;
mod listing;
mod mapped_file;
mod memo;
mod memory_limits;
mod priority;
pub mod proc_file;
mod process;
mod restartable;
mod rights;
mod ring;
mod sampler;
mod sealed;
mod seccomp;
mod signals;
mod stack_sampler;
mod stopped;
mod stopwatch;
mod syscall;
mod threads;
mod tick;
pub mod trigger;
mod user;

pub use catcher::{Catcher, Stops};
pub use cgroups::Membership;
pub use confinement::confine;
pub use entry_probes::EntryProbes;
pub use error::{ProcessError, Result};
pub use events::{Bell, Events, Quitter, Wake};
pub use exclusion::Exclusion;
pub use exec_feed::ExecFeed;
pub use fair_share::FairShare;
pub use headroom::{Headroom, own_cpu_time, thread_cpu_time};
pub use hold::Hold;
pub use huge_pages::{are_huge_pages_allowed, rehearse_collapse};
pub use inject::{Detour, Returned, STORE, STUB_LEN, is_stub, prepare_stubs};
pub use launch::{Launched, Privileged};
pub use life_events::{LifeEvent, LifeEvents, crash_signal};
pub use listing::{Facts, Lineage, all_processes, allow_many_descriptors, ticks_now};
pub use mapped_file::{path_of, without_deleted_mark};
pub use memory_limits::MemoryLimit;
pub use nix::errno::Errno;
pub use process::{Backing, Mapping, Process};
pub use rights::{Capability, Rights, security_module};
pub use sampler::{Clock, Sample, Sampler};
pub use sealed::{HUGE_PAGE, MESSAGE_LEN, Sealed, Unsealed};
pub use signals::{Caught, Signals};
pub use stack_sampler::{StackSample, StackSampler};
pub use stopped::Stopped;
pub use stopwatch::Stopwatch;
pub use syscall::Syscall;
pub use threads::{Position, Stillness};
pub use user::{as_user, effective_user};

pub const PAGE: u64 = 4096;
/// Fixed by the ABI.
const TICK: std::time::Duration = std::time::Duration::from_millis(10);

/// Leaves our terminal and process group, and takes a name of its own, so that what ends our parent does not end us.
pub fn become_independent(name: &std::ffi::CStr) {
    // The first fails only for a process that leads a group already, and the second cannot fail.
    let _ = rustix::process::setsid();
    let _ = rustix::thread::set_name(name);
}

/// Closes all but the standard streams, so that nobody waits for us at the other end of a pipe, and unblocks all signals.
/// For a program's start.
pub fn drop_inheritance() {
    // Setting an empty mask cannot fail.
    let _ = nix::sys::signal::SigSet::empty().thread_set_mask();
    // SAFETY: nothing in this program owns a descriptor yet.
    unsafe { libc::syscall(libc::SYS_close_range, 3usize, u32::MAX as usize, 0usize) };
}

/// Has each large block go back to the kernel when it is freed. Otherwise glibc raises its idea of large to the largest that
/// it has seen, and every thread's arena keeps that much. For a program's start.
pub fn return_large_blocks() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it sets a parameter under the allocator's own lock, to glibc's initial value.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10)
    };
}

/// Gives the kernel back what a large job has freed, which glibc would keep.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's own locks, and releases only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}
