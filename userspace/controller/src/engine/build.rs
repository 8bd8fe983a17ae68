//! What the engine keeps for one build of a program: its profile, its code and its figures.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use reopt_policy::Speedup;
use reopt_process::Lineage;
use reopt_profile::Profile;

use super::shared::{SharedCode, Variant};
use crate::account::Account;
use crate::options::{Options, Terms};

/// What tells builds apart: one that several rules optimize on different terms is as many builds here.
pub(crate) fn key(build_id: &str, terms: &Terms) -> String {
    if *terms == Terms::default() { build_id.to_owned() } else { format!("{build_id} {terms:?}") }
}

pub(super) struct Build {
    pub id: String,
    pub terms: Terms,
    /// With those terms.
    pub options: Arc<Options>,
    pub name: String,
    pub account: Account,
    pub code: Option<Arc<SharedCode>>,
    /// What it had before its present pilot, whose counts each hold all that it has counted.
    before_pilot: Option<(Arc<Profile>, Instant)>,
    /// When its profile was last added to, and the time in which that loses half its weight.
    learned: Instant,
    half_life: Duration,
    /// The latest profile that its pilots have brought, even if its code has lost a trial since.
    pub counted: Option<Arc<Profile>>,
    /// What has been said about it.
    pub notes: BTreeSet<String>,
    /// How many members have had its code.
    pub processes: usize,
    /// From the latest trial on the present load, and when that ended.
    pub speedup: Option<(Speedup, SystemTime)>,
    pub share_in_cache: Option<(f64, Instant)>,
    /// While it has no member: from which `exec` the last one was.
    pub vacated_by: Option<Lineage>,
    pub last_member: Instant,
}

impl Build {
    pub fn new(name: String, profile: Option<Arc<Profile>>, options: &Options) -> Self {
        let (id, terms, vacated_by) = Default::default();
        let (before_pilot, counted, notes, processes, speedup, share_in_cache) = Default::default();
        let (account, last_member) =
            (Account::new(options.limits.overhead, options.tuning.overhead_window), Instant::now());
        let code = profile.map(|profile| Arc::new(SharedCode::new(profile, None)));
        let (learned, half_life) = (Instant::now(), options.tuning.half_life);
        Self {
            id,
            terms,
            options: Arc::new(options.clone()),
            vacated_by,
            name,
            account,
            code,
            before_pilot,
            learned,
            half_life,
            counted,
            notes,
            processes,
            speedup,
            share_in_cache,
            last_member,
        }
    }

    /// `options` are those of all builds.
    pub fn configure(&mut self, options: &Options) {
        self.options = Arc::new(self.terms.apply(options));
        self.account.set_share(self.options.limits.overhead);
    }

    /// For when the last figure is of another load, or of processes that have ended.
    pub fn forget_speedup(&mut self) {
        self.speedup = None;
        self.account.set_speedup(None);
    }

    pub fn profile(&self) -> Option<Arc<Profile>> {
        self.code.as_ref().map(|code| Arc::clone(&code.profile))
    }

    pub fn set_profile(&mut self, profile: Option<Arc<Profile>>) {
        (self.code, self.share_in_cache) = (profile.map(|profile| Arc::new(SharedCode::new(profile, None))), None);
    }

    pub fn begin_pilot(&mut self) {
        self.before_pilot = self.profile().map(|profile| (profile, self.learned));
    }

    /// Adds all that the pilot has counted, and takes the code that it has made. Returns the new profile.
    pub fn learn(&mut self, mut fresh: Profile, variant: Option<Variant>) -> Option<Arc<Profile>> {
        if let Some((known, at)) = &self.before_pilot {
            fresh.merge_faded(known, 0.5f64.powf(at.elapsed().div_duration_f64(self.half_life))).ok()?;
        }
        self.learned = Instant::now();
        let profile = Arc::new(fresh);
        (self.code, self.share_in_cache) = (Some(Arc::new(SharedCode::new(Arc::clone(&profile), variant))), None);
        self.counted = Some(profile);
        self.profile()
    }

    /// That of all its members together: one with no optimized code counts as 1, by its CPU time.
    pub fn weighted_speedup(&self) -> Option<Speedup> {
        let (Speedup { estimate, low, high }, _) = self.speedup?;
        // Code that has lost is out everywhere, and its figure says why.
        let share = self.account.optimized_share().filter(|&share| share > 0.0).unwrap_or(1.0).min(1.0);
        let [estimate, low, high] = [estimate, low, high].map(|figure| 1.0 + (figure - 1.0) * share);
        Some(Speedup { estimate, low, high })
    }
}

#[cfg(test)]
mod tests {
    use reopt_process::Events;
    use reopt_profile::{Function, Kind};

    use super::*;
    use crate::account::{Load, Purse};
    use crate::options::Limits;

    fn profile(counts: [u64; 2]) -> Profile {
        let mut profile = Profile::new(Kind::Instrumented);
        let id = profile.add_module("ab12", "/bin/demo");
        profile[id].add_function(0, Function::counted(20));
        profile[id].add_block(0..10, counts[0]);
        profile[id].add_block(10..20, counts[1]);
        profile
    }

    #[test]
    fn the_counts_of_all_pilots_add_up_and_none_is_added_twice() {
        let mut build = Build::new("demo".into(), Some(Arc::new(profile([1000, 0]))), &Options::default());
        for rounds in [&[[0, 100], [0, 500]][..], &[[7, 7]]] {
            build.begin_pilot();
            rounds.iter().for_each(|&counts| assert!(build.learn(profile(counts), None).is_some()));
        }
        assert_eq!(build.profile().as_deref(), Some(&profile([1007, 507])));
        assert_eq!(build.counted, build.profile());
    }

    #[test]
    fn what_earlier_pilots_have_counted_fades_but_is_not_lost() {
        let mut build = Build::new("demo".into(), Some(Arc::new(profile([1000, 1]))), &Options::default());
        (build.half_life, build.learned) = (Duration::from_millis(1), Instant::now() - Duration::from_secs(5));
        build.begin_pilot();
        assert_eq!(build.learn(profile([0, 500]), None).as_deref(), Some(&profile([1, 501])));
    }

    #[test]
    fn a_new_overhead_limit_holds_at_once_unless_the_rule_has_its_own() {
        let with = |overhead| Options { limits: Limits { overhead, ..Limits::default() }, ..Options::default() };
        for (own, waits) in [(None, true), (Some(1.0), false)] {
            let mut build = Build::new("demo".into(), None, &with(1.0));
            let purse = Purse::new(build.account.clone(), Arc::new(Events::on_request().unwrap().0), None);
            purse.pay(Duration::from_secs(1));
            assert!(purse.allows());
            build.terms.overhead = own;
            build.configure(&with(0.02));
            assert_eq!(!purse.allows(), waits);
        }
    }

    #[test]
    fn members_without_the_code_lower_the_speed_up_by_their_cpu_time() {
        let mut build = Build::new("demo".into(), None, &Options::default());
        build.speedup = Some((Speedup { estimate: 1.5, low: 1.25, high: 2.0 }, SystemTime::now()));
        build.account.note_members(Load { all: 2.0, optimized: 0.5 }, Duration::ZERO);
        assert_eq!(build.weighted_speedup(), Some(Speedup { estimate: 1.125, low: 1.0625, high: 1.25 }));
    }
}
