//! What the members that run one build of a program have in common.

use std::collections::{BTreeSet, VecDeque};
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use reopt_image::Image;
use reopt_process::Lineage;
use reopt_profile::Profile;

use super::kit::{Fitting, Kit};
use crate::subject::Subject;
use crate::{Options, Result, Speedup};

/// Forked siblings differ in little, so a few kits serve all.
const MOST_KITS: usize = 3;
const KIT_LIFE: Duration = Duration::from_secs(30);
/// A profile in which less than this share of the work is new is not worth replacing every member's code for.
const NOVEL_SHARE: f64 = 0.1;
const FIRST_BACK_OFF: Duration = Duration::from_secs(60);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(24 * 3600);

/// A wait that grows fourfold each time.
pub(super) struct BackOff {
    until: Instant,
    next: Duration,
    longest: Duration,
}

impl BackOff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { until: Instant::now(), next: first, longest }
    }

    pub fn is_over(&self) -> bool {
        Instant::now() >= self.until
    }

    pub fn begin(&mut self) -> Duration {
        let wait = self.next;
        (self.until, self.next) = (Instant::now() + wait, (wait * 4).min(self.longest));
        wait
    }
}

pub(super) struct Build {
    pub name: String,
    pub profile: Option<Arc<Profile>>,
    /// The latest that its pilots have brought, even if its code has lost a trial since.
    pub counted: Option<Arc<Profile>>,
    /// Goes up when the profile changes.
    pub generation: u64,
    kits: VecDeque<Kit>,
    kits_used: Instant,
    /// Those of this generation.
    pub fittings: Vec<Arc<Fitting>>,
    /// Keeps its files parsed.
    images: Vec<Arc<Image>>,
    /// What has been said about it.
    pub notes: BTreeSet<String>,
    /// How many members have had its code.
    pub processes: usize,
    pub speedup: Option<Speedup>,
    /// This generation has had its trial.
    pub is_measured: bool,
    pub share_in_cache: Option<f64>,
    /// A member has crashed.
    pub is_blocked: bool,
    /// After optimized code has lost a trial, after a pilot has brought no counts, and after one has brought some.
    pub after_loss: BackOff,
    pub after_failure: BackOff,
    pub after_success: BackOff,
    pub last_member: Instant,
}

impl Build {
    pub fn new(name: String, profile: Option<Arc<Profile>>, is_blocked: bool) -> Self {
        let mut after_success = BackOff::new(FIRST_BACK_OFF / 4, LONGEST_BACK_OFF);
        if profile.is_some() {
            after_success.begin();
        }
        Self {
            name,
            profile,
            counted: None,
            generation: 0,
            kits: VecDeque::new(),
            kits_used: Instant::now(),
            fittings: Vec::new(),
            images: Vec::new(),
            notes: BTreeSet::new(),
            processes: 0,
            speedup: None,
            is_measured: false,
            share_in_cache: None,
            is_blocked,
            after_loss: BackOff::new(FIRST_BACK_OFF, LONGEST_BACK_OFF),
            after_failure: BackOff::new(Duration::from_millis(500), FIRST_BACK_OFF),
            after_success,
            last_member: Instant::now(),
        }
    }

    pub fn may_be_changed(&self) -> bool {
        !self.is_blocked && self.after_loss.is_over()
    }

    /// Takes in a pilot's counts if they hold something new, or if `is_collecting`. Returns whether it did.
    pub fn learn(&mut self, mut fresh: Profile, is_collecting: bool) -> bool {
        if let Some(known) = &self.profile {
            let is_worthwhile = is_collecting || novel_share(known, &fresh) >= NOVEL_SHARE;
            if !is_worthwhile || fresh.merge(known, NonZeroU64::MIN).is_err() {
                return false;
            }
        }
        self.profile = Some(Arc::new(fresh));
        self.counted.clone_from(&self.profile);
        self.outdate();
        true
    }

    /// Has every member's code replaced.
    pub fn outdate(&mut self) {
        self.generation += 1;
        self.kits.clear();
        self.fittings.clear();
        (self.share_in_cache, self.is_measured) = (None, false);
    }

    pub fn remember_files(&mut self, subject: &Subject) {
        self.images = subject.modules.iter().map(|module| Arc::clone(&module.image)).collect();
    }

    /// Optimizes a process that has no patches. Also returns whether code had to be emitted for it.
    pub fn fit(
        &mut self,
        subject: &mut Subject,
        lineage: Lineage,
        profile: &Profile,
        options: &Options,
    ) -> Result<(Arc<Fitting>, bool)> {
        subject.modules.select(&options.selection);
        if subject.call_free.is_none() {
            subject.call_free = subject.install_hooks()?;
        }
        let mut suitable = None;
        for (index, kit) in self.kits.iter().enumerate() {
            if kit.suits(subject, lineage)? {
                suitable = Some(index);
                break;
            }
        }
        let kit = match suitable.and_then(|index| self.kits.remove(index)) {
            Some(kit) => kit,
            None => Kit::make(subject, lineage, profile, options)?,
        };
        self.kits.truncate(MOST_KITS - 1);
        self.kits.push_front(kit);
        self.kits_used = Instant::now();
        let fitting = self.kits[0].install(subject)?;
        let known = self.fittings.iter().find(|known| ***known == fitting).cloned();
        let fitting = known.unwrap_or_else(|| {
            self.fittings.push(Arc::new(fitting));
            Arc::clone(&self.fittings[self.fittings.len() - 1])
        });
        Ok((fitting, suitable.is_none()))
    }

    /// Frees what no member is likely to need. Returns whether that was much.
    pub fn tidy(&mut self, is_present: impl Fn(Lineage) -> bool) -> bool {
        self.fittings.retain(|fitting| is_present(fitting.lineage));
        self.kits_used.elapsed() > KIT_LIFE && !std::mem::take(&mut self.kits).is_empty()
    }
}

/// The share of the work in `fresh` that is in blocks which `known` has seldom or never seen run.
fn novel_share(known: &Profile, fresh: &Profile) -> f64 {
    let (mut novel, mut total) = (0.0, 0.0);
    for (_, module) in fresh.modules() {
        let theirs = known.modules().find(|(_, theirs)| theirs.build_id() == module.build_id());
        for (&start, block) in module.blocks() {
            let work = block.count as f64 * block.end.saturating_sub(start) as f64;
            let is_known = theirs.and_then(|(id, _)| known.execution_count(id.at(start))).is_some_and(|runs| runs > 1);
            (novel, total) = (novel + if is_known { 0.0 } else { work }, total + work);
        }
    }
    novel / f64::max(total, 1.0)
}

#[cfg(test)]
mod tests {
    use reopt_profile::{Function, Kind};

    use super::*;

    fn profile(counts: [u64; 2]) -> Profile {
        let mut profile = Profile::new(Kind::Instrumented);
        let id = profile.add_module("ab12", "/bin/demo");
        profile[id].add_function(0, Function::counted(20));
        profile[id].add_block(0..10, counts[0]);
        profile[id].add_block(10..20, counts[1]);
        profile
    }

    #[test]
    fn only_counts_with_new_work_start_a_generation_and_the_old_work_stays() {
        let mut build = Build::new("demo".into(), Some(Arc::new(profile([1000, 0]))), false);
        assert!(!build.learn(profile([950, 50]), false));
        assert!(build.learn(profile([0, 500]), false));
        assert_eq!((build.generation, build.profile.as_deref()), (1, Some(&profile([1000, 500]))));
        assert_eq!(build.counted, build.profile);
    }
}
