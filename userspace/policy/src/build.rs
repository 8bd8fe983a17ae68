//! What the policy knows of one build of a program, which all the processes that run it share.

use crate::backoff::Backoff;
use crate::member::{BUSY, Holding, Member};
use crate::protocol::{Mode, Scope, Service, Settings, Source, Time};
use crate::tuning::Tuning;

/// Code that has served for so many inspections has proved that counting helps.
const PROVING_INSPECTIONS: usize = 3;

/// See `crowd`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Crowd {
    /// It has never been one.
    #[default]
    None,
    Unproved,
    /// A trial has left it open.
    Doubted,
    /// Copies pay beside siblings that mostly have optimized code, which says nothing about giving up shared code.
    ProvedForPlain,
    Proved,
}

impl Crowd {
    /// Whether the member must do without a copy of its own.
    pub fn holds_back(self, member: &Member) -> bool {
        let is_open = match self {
            Self::None | Self::Proved => true,
            Self::ProvedForPlain => !matches!(member.holding, Holding::Code(_)),
            Self::Unproved | Self::Doubted => false,
        };
        !(is_open || member.is_parent || member.has_had_copy)
    }
}

#[derive(Debug)]
pub(crate) struct Build {
    pub has_profile: bool,
    /// Goes up when the profile changes.
    pub generation: u64,
    /// This generation has had its trial, and one of its members has been sampled.
    pub is_measured: bool,
    pub is_inspected: bool,
    /// It did well enough in that trial to be left behind.
    pub may_be_kept: bool,
    /// How many inspections have found this generation to serve, until one has not.
    served: Option<usize>,
    pub crowd: Crowd,
    /// A member has crashed.
    pub is_blocked: bool,
    /// After optimized code has lost a trial, after a pilot has brought no counts, and after one has brought some.
    pub after_loss: Backoff,
    pub after_failure: Backoff,
    pub after_success: Backoff,
}

impl Build {
    pub fn new(tuning: &Tuning, has_profile: bool) -> Self {
        Self {
            has_profile,
            generation: 0,
            is_measured: false,
            is_inspected: false,
            may_be_kept: false,
            served: None,
            crowd: Crowd::None,
            is_blocked: false,
            after_loss: Backoff::new(tuning.first_back_off, tuning.longest_back_off),
            after_failure: Backoff::new(tuning.retry / 2, tuning.first_back_off),
            after_success: Backoff::new(tuning.first_recount, tuning.longest_back_off),
        }
    }

    pub fn may_be_changed(&self, now: Time) -> bool {
        !self.is_blocked && self.after_loss.is_over(now)
    }

    /// A change of load after a time of good service is counted at once, however many pilots there have been.
    /// A member that has been poorly served all along is no such change.
    pub fn note_service(&mut self, service: Service, member: &mut Member) {
        let was_poor = std::mem::replace(&mut member.was_poorly_served, service == Service::Poor);
        member.is_ill_served = service != Service::Good;
        if service != Service::Poor {
            self.served = self.served.map(|count| count.saturating_add(1));
        } else if self.served.take().is_some_and(|count| count >= PROVING_INSPECTIONS) && !was_poor {
            self.after_success.reset();
        }
    }

    /// Has every member's code replaced.
    pub fn change_profile(&mut self, has_profile: bool) {
        (self.has_profile, self.generation) = (has_profile, self.generation + 1);
        (self.is_measured, self.is_inspected, self.may_be_kept) = (false, false, false);
        self.served = Some(0);
    }

    /// Where the counts would come from, if the member could serve as a pilot now, were there no other.
    pub fn pilot_source(&self, tuning: &Tuning, settings: &Settings, now: Time, member: &Member) -> Option<Source> {
        if member.is_refused || member.holding == Holding::Pilot {
            return None;
        }
        if settings.scope == Scope::Process {
            return Some(if settings.has_given_profile { Source::Profile } else { Source::Counting });
        }
        let is_free =
            matches!(member.holding, Holding::Nothing | Holding::Code(_)) && member.changing.retry.is_over(now);
        let is_fit = is_free && member.load >= BUSY && member.age(now) >= tuning.pilot_age && !member.is_mere_parent();
        let wants_trial = !self.is_measured && member.mode == Mode::Optimize;
        let is_due = !self.has_profile || wants_trial || self.after_success.is_over(now);
        if !is_fit || !is_due || !self.may_be_changed(now) || !self.after_failure.is_over(now) {
            return None;
        }
        let is_waiting = self.crowd == Crowd::Unproved && member.holding == Holding::Nothing;
        let needs_trial = is_waiting || !self.is_measured && (member.is_changed() || self.crowd.holds_back(member));
        let may_count = !settings.has_given_profile;
        match member.mode {
            Mode::Profile => may_count.then_some(Source::Counting),
            Mode::Optimize if may_count && (!self.has_profile || member.is_ill_served) => Some(Source::Counting),
            Mode::Optimize if self.has_profile && needs_trial => Some(Source::Profile),
            _ => None,
        }
    }
}
