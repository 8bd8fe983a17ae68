//! Seeded property tests of the decisions within one job, and of the tuning.

mod budget;
mod drift;
mod launches;
mod ranging;
mod trial;
mod tuning;
