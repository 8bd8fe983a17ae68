//! Adding one profile to another.

use std::num::NonZeroU64;
use std::time::Duration;

use crate::profile::sum;
use crate::{Branch, Coverage, Error, Function, Kind, Location, Module, Profile, Tally};

const NOT_IN_ALL: &str = "not counted in every merged profile";

impl Profile {
    /// Adds `other`, with its counts multiplied by `weight`. Modules with different build IDs stay apart.
    ///
    /// A function that only one of the two counted, in a module that both have, becomes [`Coverage::Partial`].
    /// Durations add up, and the duty cycle and sample period become averages.
    ///
    /// # Errors
    ///
    /// One profile is instrumented and the other sampled. Nothing has changed then.
    pub fn merge(&mut self, other: &Profile, weight: NonZeroU64) -> Result<(), Error> {
        self.merge_scaled(other, (weight.get() as f64, 1.0), |count| count.saturating_mul(weight.get()))
    }

    /// Like [`merge`](Self::merge), for old counts of which only `share`, from 0 to 1, is to be left. They are rounded
    /// up, so what has run keeps a count.
    ///
    /// # Errors
    ///
    /// As for `merge`.
    pub fn merge_faded(&mut self, other: &Profile, share: f64) -> Result<(), Error> {
        let share = if share >= f64::MIN_POSITIVE { share.min(1.0) } else { f64::MIN_POSITIVE };
        self.merge_scaled(other, (share, share), |count| count.min((count as f64 * share).ceil() as u64))
    }

    /// `weights` are those of `other`'s samples and of its duty cycle.
    fn merge_scaled(
        &mut self,
        other: &Profile,
        weights: (f64, f64),
        scale: impl Fn(u64) -> u64 + Copy,
    ) -> Result<(), Error> {
        if (self.kind == Kind::Instrumented) != (other.kind == Kind::Instrumented) {
            return Err(Error::KindMismatch(self.kind, other.kind));
        }
        self.merge_header(other, weights);
        let known = self.modules.len();
        let ids: Vec<_> = other.modules.iter().map(|new| self.add_file(new.build_id(), new.file())).collect();
        let translate = |at: &Location| ids[at.module.0].at(at.address);
        for (id, module) in ids.iter().zip(&other.modules) {
            merge_functions(&mut self[*id], module, id.0 < known, scale);
            merge_counts(&mut self[*id], module, scale, translate);
        }
        for (frames, count) in other.stacks() {
            self.add_stack(&frames.iter().map(translate).collect::<Vec<_>>(), scale(count));
        }
        for (calls, target, count) in other.contexts() {
            self.add_context(&calls.iter().map(translate).collect::<Vec<_>>(), translate(&target), scale(count));
        }
        Ok(())
    }

    fn merge_header(&mut self, other: &Profile, (weight, duty): (f64, f64)) {
        if other.kind == Kind::PartialSampled {
            self.kind = other.kind;
        }
        if self.modules.is_empty() && self.duration.is_none() {
            (self.duration, self.duty_cycle) = (other.duration, other.duty_cycle.map(|it| it * duty));
            self.sample_period = other.sample_period;
            return;
        }
        let seconds = |profile: &Profile| profile.duration.map_or(0.0, |duration| duration.as_secs_f64());
        self.duty_cycle =
            self.duty_cycle.zip(other.duty_cycle).map(|(a, b)| mean(a, seconds(self), b * duty, seconds(other)));
        self.duration = self.duration.zip(other.duration).map(|(a, b)| a.saturating_add(b));
        let samples = |profile: &Profile| sum(profile.running.values().copied()) as f64;
        self.sample_period = match (self.sample_period, other.sample_period) {
            (Some(a), Some(b)) if a != b => {
                let period = mean(a.as_secs_f64(), samples(self), b.as_secs_f64(), samples(other) * weight);
                Duration::try_from_secs_f64(period).ok()
            }
            (a, b) => a.or(b),
        };
    }
}

fn mean(a: f64, a_weight: f64, b: f64, b_weight: f64) -> f64 {
    let share = if a_weight + b_weight > 0.0 { b_weight / (a_weight + b_weight) } else { 0.5 };
    a + (b - a) * share
}

fn merge_functions(into: &mut Module, from: &Module, in_both: bool, scale: impl Fn(u64) -> u64) {
    let weaken = |function: &mut Function| {
        if function.coverage == Coverage::Counted {
            function.coverage = Coverage::Partial(NOT_IN_ALL.to_owned());
        }
    };
    for (_, function) in into.functions.iter_mut().filter(|(start, _)| !from.functions.contains_key(start)) {
        weaken(function);
    }
    for (start, function) in &from.functions {
        let mut function = function.clone();
        if in_both && !into.functions.contains_key(start) {
            weaken(&mut function);
        }
        function.deoptimizations.iter_mut().flatten().for_each(|(_, count)| *count = scale(*count));
        into.add_function(*start, function);
    }
}

fn merge_counts(
    into: &mut Module,
    from: &Module,
    scale: impl Fn(u64) -> u64,
    translate: impl Fn(&Location) -> Location,
) {
    if from.is_main() {
        into.set_main();
    }
    for (start, block) in from.blocks() {
        into.add_block(*start..block.end, scale(block.count));
    }
    for (address, branch) in from.branches() {
        into.add_branch(*address, Branch { taken: scale(branch.taken), not_taken: scale(branch.not_taken), ..*branch });
    }
    let tally = |tally: Tally| Tally {
        counts: tally.counts.iter().map(|(at, count)| (translate(at), scale(*count))).collect(),
        others: scale(tally.others),
    };
    for (address, site) in from.sites() {
        let mut site = site.clone();
        site.targets = site.targets.map(tally);
        site.receivers = site.receivers.map(tally);
        into.add_site(*address, site);
    }
    for (header, counts) in from.loops() {
        let mut counts = counts.clone();
        (counts.iterations, counts.exits) = (scale(counts.iterations), scale(counts.exits));
        counts.paths.values_mut().for_each(|path| path.count = scale(path.count));
        into.add_loop(*header, counts);
    }
}
