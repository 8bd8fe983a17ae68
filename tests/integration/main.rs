//! Tests of the `reopt` binary on real processes. They run as root, on the host and in the VM.

mod adapting;
mod agent;
mod attach;
mod cc;
mod death;
mod families;
mod fleet;
mod hazards;
mod huge_data;
mod leaving;
mod loops;
mod prefetches;
mod refusals;
mod runtimes;
mod selection;
mod selectors;
mod speculation;
mod stored;
mod support;
mod trigger_feed;
mod warm_starts;
mod watching;
