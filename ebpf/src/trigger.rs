//! The uprobe on `llvm_first_trigger`: counts calls by return address and wakes the controller.
//!
//! `userspace/process/src/trigger.rs` loads this program and knows its maps by name. After a change, run
//! `cargo xtask build-ebpf` and commit the object.

#![no_std]
#![no_main]
// `core` offers no atomic addition on the BPF target, although the instruction set has one.
#![feature(core_intrinsics)]
#![allow(internal_features)]

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::bpf_probe_read_user;
use aya_ebpf::macros::{map, uprobe};
use aya_ebpf::maps::{Array, HashMap, RingBuf};
use aya_ebpf::programs::ProbeContext;

/// Sites beyond this many go uncounted, but still spend the budget.
const MAX_SITES: u32 = 16 * 1024;
/// Stands in the ring for a spent budget. No call returns to address 0.
const BUDGET_SPENT: u64 = 0;

/// The threshold of one site, then the budget of all sites together.
#[map]
static LIMITS: Array<[u64; 2]> = Array::with_max_entries(1, 0);
/// Hits by return address.
#[map]
static SITES: HashMap<u64, u64> = HashMap::with_max_entries(MAX_SITES, 0);
/// Hits of all sites together.
#[map]
static SPENT: Array<u64> = Array::with_max_entries(1, 0);
/// A record takes 16 bytes, so every site can turn hot at once without a loss.
#[map]
static WAKE: RingBuf = RingBuf::with_byte_size(MAX_SITES * 32, 0);

#[uprobe]
fn count_trigger(context: ProbeContext) -> u32 {
    let _ = count(&context);
    0
}

/// For `reopt record --exact`, which loads the object for itself: counts hits by the probed address.
#[uprobe]
fn count_entry(context: ProbeContext) -> u32 {
    // SAFETY: the kernel passes the probed thread's registers.
    if let Some(counter) = site_counter(unsafe { (*context.regs).rip }) {
        // SAFETY: as in `hit`.
        unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::SeqCst }>(counter, 1) };
    }
    0
}

#[inline(always)]
fn count(context: &ProbeContext) -> Option<()> {
    let [threshold, budget] = *LIMITS.get(0)?;
    // SAFETY: the kernel passes the probed thread's registers, and the helper checks the address that it reads.
    let site = unsafe { bpf_probe_read_user((*context.regs).rsp as *const u64) };
    if let Ok(site) = site
        && let Some(counter) = site_counter(site)
    {
        hit(counter, threshold, site);
    }
    hit(SPENT.get_ptr_mut(0)?, budget, BUDGET_SPENT);
    Some(())
}

#[inline(always)]
fn site_counter(site: u64) -> Option<*mut u64> {
    SITES.get_ptr_mut(site).or_else(|| {
        // If another thread inserts the site first, its counter serves.
        let _ = SITES.insert(site, 0, BPF_NOEXIST.into());
        SITES.get_ptr_mut(site)
    })
}

/// Counts a hit. Only one thread can see the counter reach `limit`, and that one sends `record`.
#[inline(always)]
fn hit(counter: *mut u64, limit: u64, record: u64) {
    // SAFETY: `counter` is a map value, which is aligned and stays allocated while the program runs.
    let before = unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::SeqCst }>(counter, 1) };
    if before.wrapping_add(1) == limit {
        let _ = WAKE.output::<u64>(record, 0);
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

/// The kernel lets only GPL-compatible programs read user memory.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
