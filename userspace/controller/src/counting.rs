//! From a running program to counts: samples and triggers, the instrumented copy, and its bursts.

pub mod burst;
mod callers;
pub mod hot_code;
pub mod loops;
pub(crate) mod outlook;
pub mod profiler;
pub mod sampling;
pub mod survey;
pub mod triggers;
pub mod watch;
