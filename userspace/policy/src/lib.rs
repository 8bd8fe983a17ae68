//! What to do next: which process to count, when to try its code, when to give up and when to try again.
//!
//! Internal to `reopt`: nothing here is a stable interface. Nothing here does I/O or reads a clock either. Time and
//! [`Event`]s go into [`Policy::step`] and [`Action`]s come out, so days of behaviour are tested in milliseconds.
//! [`Budget`], [`Trial`], [`Ranging`] and [`Drift`] make the decisions within one job in the same way.

mod backoff;
mod budget;
mod build;
mod crowd;
mod drift;
mod estimate;
mod jobs;
pub mod launches;
mod machine;
mod member;
mod pilot;
mod pilots;
mod protocol;
mod ranging;
mod savings;
mod state;
mod trial;
mod tuning;

pub use budget::{Budget, Haste};
pub use drift::Drift;
pub use estimate::{Pair, Slice, Speedup};
pub use machine::{Policy, Standing};
pub use member::{BUSY, WORKING_PARENT};
pub use protocol::{
    Action, BuildKey, Event, Failure, Job, Mode, Notice, Outcome, Pid, Rigour, Scope, Service, Settings, Source, Time,
    Verdict,
};
pub use ranging::Ranging;
pub use savings::Savings;
pub use trial::Trial;
pub use tuning::Tuning;
