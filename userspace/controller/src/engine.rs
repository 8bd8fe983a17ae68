//! The one loop that feeds the policy and carries out its actions, for one process or a thousand.
//!
//! The loop itself never waits for a process. Each job runs on a `worker`, and its outcome comes back as an event.

mod brood;
mod build;
mod dispatch;
pub(crate) mod events;
mod heaps;
mod jobs;
mod member;
mod pilot;
mod rota;
mod sentry;
mod shared;
mod worker;

pub(crate) use self::build::key as build_key;
pub(crate) use self::dispatch::Engine;
pub use self::dispatch::Wait;
pub(crate) use self::member::{Change, Ledger, Member};
