//! What the tests share: building programs, driving them and `reopt`, and looking into a process.
//!
//! Every wait is for a condition. [`PATIENCE`] only turns a hang into a failure.
// A toolbox: a helper stays while no test happens to need it.
#![allow(dead_code)]

mod build;
mod cgroup;
mod child;
mod family;
mod held;
mod inspect;
mod maps;
mod reopt;
mod state_folder;
mod target;
mod threads;
mod tuning;

use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use build::{Build, unpacked};
#[allow(unused_imports)]
pub use {
    cgroup::Cgroup,
    child::{Child, Outcome},
    family::Server,
    held::Held,
    inspect::Process,
    maps::Mapping,
    nix::sys::signal::Signal,
    reopt::{REOPT, Reopt, STEADY_METRIC},
    state_folder::StateFolder,
    target::Target,
    tuning::{DRAW, Tuning},
};

/// Enough for a loaded machine. Under emulation, one playbook takes minutes.
pub static PATIENCE: LazyLock<Duration> = LazyLock::new(|| Duration::from_secs(if is_emulated() { 600 } else { 180 }));

/// Whether QEMU emulates the processor, which makes all work about ten times as slow.
pub fn is_emulated() -> bool {
    std::fs::read_to_string("/proc/cpuinfo").unwrap().contains("QEMU TCG")
}

/// The milliseconds of work for which a launch is worth an install, even with a build of `reopt` that is not optimized.
pub fn long_launch() -> &'static str {
    if is_emulated() { "2000" } else { "500" }
}

/// Polls until `probe` has an answer. It rests for ten times as long as a look takes, within bounds. On a slow machine the
/// looks would otherwise take the CPU that is to spare, and without that `reopt` holds back.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        let look = Instant::now();
        if let Some(answer) = probe() {
            return answer;
        }
        assert!(began.elapsed() < *PATIENCE, "gave up waiting for {what}");
        std::thread::sleep((look.elapsed() * 10).clamp(Duration::from_millis(10), Duration::from_millis(250)));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}
