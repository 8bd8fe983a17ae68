//! How fast the controller works. Only tests change it: they need thousands of attaches, and no good profile.

use std::time::Duration;

const HURRY: u32 = 100;
const SHORTEST: Duration = Duration::from_micros(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pace {
    Normal,
    /// Takes every step that `Normal` does, with less time for each.
    Hurried,
}

impl Pace {
    /// A build with the `hurry` feature hurries if `REOPT_HURRY` is set. No other build looks.
    pub fn chosen() -> Self {
        if cfg!(feature = "hurry") && std::env::var_os("REOPT_HURRY").is_some() { Self::Hurried } else { Self::Normal }
    }

    /// The time to give to something that normally takes `time`.
    pub fn time(self, time: Duration) -> Duration {
        match self {
            Self::Normal => time,
            Self::Hurried => (time / HURRY).max(SHORTEST).min(time),
        }
    }

    /// The rate of something that normally happens `per_second` times.
    pub fn rate(self, per_second: u64) -> u64 {
        match self {
            Self::Normal => per_second,
            Self::Hurried => per_second * u64::from(HURRY),
        }
    }

    /// How often to do something that is normally done `times` times.
    pub fn repeats(self, times: usize) -> usize {
        match self {
            Self::Normal => times,
            Self::Hurried => times.div_ceil(8),
        }
    }
}
