//! Showing a process to people and to other tools. Nothing here stops or changes it.

pub mod doctor;
pub mod dry_run;
pub mod explain;
pub mod perf_map;
pub mod status;
