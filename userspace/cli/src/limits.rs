//! The flags that bound how much a process is disturbed.

use std::time::Duration;

use reopt_controller::{Limits, Selection};

use crate::units;

#[derive(clap::Args)]
pub struct LimitArguments {
    /// The longest that a thread is stopped at a time
    #[arg(long, value_name = "DURATION", default_value = "5ms", value_parser = pause)]
    max_pause: Duration,
    /// The share of any five seconds that the process may lose
    #[arg(long, value_name = "PERCENT", default_value = "10%", value_parser = units::percentage)]
    max_overhead: f64,
    /// The most memory that reopt adds to a process, over all attaches
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = units::size)]
    max_memory: u64,
}

pub fn pause(text: &str) -> Result<Duration, String> {
    units::duration(text).map(|time| time.clamp(Duration::from_micros(100), Duration::from_secs(60)))
}

impl LimitArguments {
    pub fn limits(&self) -> Limits {
        Limits {
            pause: self.max_pause,
            overhead: self.max_overhead,
            memory_bytes: self.max_memory,
            ..Limits::default()
        }
    }
}

#[derive(clap::Args)]
pub struct SelectionArguments {
    /// Copy only these: a module's name or path, a function's symbol, or MODULE+0xADDRESS, with * and ? as wildcards
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,
    /// Leave these alone, even if included
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
}

impl SelectionArguments {
    pub fn selection(&self) -> Selection {
        Selection { include: self.include.clone(), exclude: self.exclude.clone() }
    }

    pub fn is_partial(&self) -> bool {
        !self.include.is_empty() || !self.exclude.is_empty()
    }
}
