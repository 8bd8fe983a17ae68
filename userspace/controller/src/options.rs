//! What the user can choose.

use std::sync::Arc;
use std::time::Duration;

use reopt_policy::Tuning;
use reopt_rewrite::loops::Limits as LoopLimits;
use reopt_rewrite::optimize::Pass;

use crate::error::{Error, Result, TUNING_VARIABLE};
use crate::patching::selection::Selection;
use crate::stored::store::Store;

#[derive(Clone, Debug)]
pub struct Options {
    /// Leave after this long.
    pub duration: Option<Duration>,
    /// Leave the optimized code running.
    pub keep: bool,
    /// Wait for an idle process to get busy.
    pub wait: bool,
    /// Samples per second while looking for hot code. Zero takes none.
    pub frequency: u64,
    /// Calls after which a trigger site is hot.
    pub trigger_threshold: u64,
    /// The most bytes of optimized code that are in use at a time.
    pub cache_size: Option<u64>,
    pub selection: Selection,
    /// A shell command that prints the program's throughput.
    pub metric_command: Option<String>,
    pub limits: Limits,
    pub disabled_passes: Vec<Pass>,
    /// Describe the code after this pass on standard error.
    pub dump_pass: Option<Pass>,
    /// Take the counts from this, and count nothing.
    pub profile: Option<Arc<reopt_profile::Profile>>,
    /// Where profiles and code are kept.
    pub store: Option<Arc<Store>>,
    pub tuning: Tuning,
    /// Code whose trial shows less is taken out, as code that loses is.
    pub least_speedup: Option<f64>,
}

/// What one rule has in place of the options of all.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Terms {
    /// Says which rule that is, unless it has no terms of its own.
    pub label: String,
    pub selection: Selection,
    pub pause: Option<Duration>,
    pub overhead: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub least_speedup: Option<f64>,
}

impl Terms {
    pub(crate) fn apply(&self, options: &Options) -> Options {
        let (mut own, limits) = (options.clone(), options.limits);
        own.selection.include.extend_from_slice(&self.selection.include);
        own.selection.exclude.extend_from_slice(&self.selection.exclude);
        own.limits.pause = self.pause.unwrap_or(limits.pause);
        own.limits.overhead = self.overhead.unwrap_or(limits.overhead);
        own.limits.memory_bytes = self.memory_bytes.unwrap_or(limits.memory_bytes);
        own.least_speedup = self.least_speedup.or(own.least_speedup);
        own
    }

    /// All launches share one budget, and their code.
    pub(crate) fn suit_stored_code(&self) -> bool {
        *self == Self::default()
    }
}

impl Options {
    /// The store, unless code must not come from it or would differ from what other runs want.
    pub(crate) fn store_for_code(&self) -> Option<&Arc<Store>> {
        let is_usual =
            self.selection.include.is_empty() && self.selection.exclude.is_empty() && self.disabled_passes.is_empty();
        self.store.as_ref().filter(|store| is_usual && self.profile.is_none() && store.distrust().is_none())
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            duration: None,
            keep: false,
            wait: false,
            frequency: 4999,
            trigger_threshold: 500,
            cache_size: None,
            selection: Selection::default(),
            metric_command: None,
            limits: Limits::default(),
            disabled_passes: Vec::new(),
            dump_pass: None,
            profile: None,
            store: None,
            tuning: Tuning::default(),
            least_speedup: None,
        }
    }
}

/// How much the target may be disturbed.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub pause: Duration,
    /// The share of any five seconds that all our work may cost, beyond what optimized code saves.
    pub overhead: f64,
    pub memory_bytes: u64,
    /// Whether optimized code goes on huge pages, which take 2 MB however little there is.
    pub huge_pages: bool,
    pub loops: LoopLimits,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            pause: Duration::from_millis(5),
            overhead: 0.1,
            memory_bytes: 256 << 20,
            huge_pages: true,
            loops: LoopLimits::default(),
        }
    }
}

/// The time constants, with those of the TOML file that `REOPT_TUNING` names in place of the defaults.
pub fn tuning() -> Result<Tuning> {
    const MOST_BYTES: u64 = 64 << 10;
    let Some(path) = std::env::var_os(TUNING_VARIABLE).filter(|path| !path.is_empty()) else {
        return Ok(Tuning::default());
    };
    let load = || -> std::result::Result<Tuning, Box<dyn std::error::Error>> {
        let text = std::io::read_to_string(std::io::Read::take(std::fs::File::open(&path)?, MOST_BYTES + 1))?;
        if text.len() as u64 > MOST_BYTES {
            return Err(format!("it is larger than {MOST_BYTES} bytes").into());
        }
        Ok(toml::from_str(&text)?)
    };
    load().map_err(|why| Error::Tuning { path: path.clone().into(), why: why.to_string() })
}
