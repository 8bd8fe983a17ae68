//! Noticing that a member has recalled its code, or that another tool has put a probe in what that was made from.
//!
//! It has a thread of its own, since reading a process's memory can wait for a lock that the process holds.
//!
//! A look at a large program takes a millisecond, which for hundreds of members would be much of a CPU. So those of one
//! build take turns. A uprobe on a file is in all of them, and whichever is looked at gives it away. A debugger
//! writes to one member alone, which is then looked at in every period.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use reopt_policy::Pid;
use reopt_process::{LifeEvent, LifeEvents};
use rustc_hash::FxHashSet;

use super::rota::{QUIET, Rota};
use super::shared::Post;
use super::worker::{self, Mailbox, Message};
use crate::error::Result;

/// So many of a build's members have their turn in each period.
const TURNS: usize = 4;

pub(super) struct Sentry(Sender<(String, Watched)>);

struct Watched {
    post: Weak<Post>,
    /// The time of the last look, and the member's CPU time then.
    looked: Option<(Instant, Duration)>,
    pid: Pid,
    /// It has been seen to have no tracer, and none has been heard of since.
    is_untraced: bool,
    /// When its CPU time was last read, and what that was.
    timed: Option<(Instant, Duration)>,
    is_quiet: bool,
}

impl Sentry {
    pub fn start(mailbox: Mailbox, period: Duration) -> Result<Self> {
        let (sender, new) = channel();
        worker::spawn(move || {
            let (mut builds, mut due) = (BTreeMap::<String, Vec<Watched>>::new(), Instant::now());
            let mut periods = 0..;
            let tracers = LazyCell::new(|| LifeEvents::subscribe().map(LifeEvents::only_tracers));
            loop {
                let wait =
                    if builds.is_empty() { Duration::MAX } else { due.saturating_duration_since(Instant::now()) };
                match new.recv_timeout(wait) {
                    Ok((build, member)) => builds.entry(build).or_default().push(member),
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => {
                        due = Instant::now() + period;
                        let hears = builds.values().any(|members| members.len() > TURNS)
                            && hear_of_tracers(tracers.as_ref(), builds.values_mut().flatten());
                        let number = periods.next().unwrap_or_default();
                        for members in builds.values_mut() {
                            let rota = Rota::new(number, if hears { members.len() } else { 0 });
                            patrol(members, (period, rota), &mailbox);
                        }
                        builds.retain(|_, members| !members.is_empty());
                    }
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub fn watch(&self, build_id: &str, post: &Arc<Post>) {
        let member = Watched {
            post: Arc::downgrade(post),
            looked: None,
            pid: post.process.pid(),
            is_untraced: false,
            timed: None,
            is_quiet: false,
        };
        // Its thread ends only once this is dropped.
        let _ = self.0.send((build_id.to_owned(), member));
    }
}

/// Returns whether the kernel tells of all. Otherwise any member may have got one.
fn hear_of_tracers<'a>(tracers: Option<&LifeEvents>, members: impl Iterator<Item = &'a mut Watched>) -> bool {
    let (mut is_complete, mut traced) = (tracers.is_some(), FxHashSet::default());
    for event in tracers.into_iter().flat_map(LifeEvents::drain) {
        match event {
            LifeEvent::Traced(pid) => _ = traced.insert(pid),
            LifeEvent::Lost | LifeEvent::Behind => is_complete = false,
            _ => {}
        }
    }
    members.for_each(|member| member.is_untraced &= is_complete && !traced.contains(&member.pid));
    is_complete
}

/// After a find it looks at all that have run, and at all that would not have a turn once they do.
fn patrol(members: &mut Vec<Watched>, (period, rota): (Duration, Rota), mailbox: &Mailbox) {
    members.sort_by_key(|member| member.looked);
    // Among hundreds, turns come too seldom to be of use. One look at any member finds what all have.
    let mut turns = Turns::new(if rota.leaves_some_out() { 0 } else { TURNS }, period);
    let (began, mut has_found, mut has_looked) = (Instant::now(), false, false);
    members.retain_mut(|member| {
        if member.is_quiet && member.is_untraced && !rota.has_turn(member.pid) {
            return true;
        }
        let Some((post, used, worked)) = member.time() else { return member.post.strong_count() > 0 };
        let mut is_traced = || {
            member.is_untraced = member.is_untraced || post.process.ensure_untraced().is_ok();
            !member.is_untraced
        };
        // One that is never asked would never be left out.
        if rota.leaves_some_out() {
            is_traced();
        }
        if turns.admits(worked, is_traced) {
            (has_found, has_looked) = (member.look(used, mailbox) | has_found, true);
        }
        true
    });
    if rota.leaves_some_out() && !has_looked {
        let look = |member: &mut Watched| member.time().map(|(_, used, _)| member.look(used, mailbox));
        has_found = members.iter_mut().find_map(look).unwrap_or(false);
    }
    for member in members.iter_mut().take_while(|_| has_found).filter(|it| it.looked.is_none_or(|(at, _)| at < began)) {
        if let Some((_, used, _)) = member.time().filter(|(.., worked)| !worked.is_zero() || rota.leaves_some_out()) {
            member.look(used, mailbox);
        }
    }
}

impl Watched {
    /// Its CPU time, and how much of that is from after the last look.
    fn time(&mut self) -> Option<(Arc<Post>, Duration, Duration)> {
        let post = self.post.upgrade()?;
        let (now, used) = (Instant::now(), post.process.cpu_time().ok()?);
        let load = |(then, before): (Instant, Duration)| used.saturating_sub(before).div_duration_f64(now - then);
        self.is_quiet = self.timed.replace((now, used)).is_some_and(|earlier| load(earlier) < QUIET);
        Some((post, used, used.saturating_sub(self.looked.map_or(Duration::ZERO, |(_, then)| then))))
    }

    /// Returns whether its code no longer serves, which it has then reported.
    fn look(&mut self, used: Duration, mailbox: &Mailbox) -> bool {
        self.looked = Some((Instant::now(), used));
        let has_changed = |post: &Arc<Post>| !post.installed.still_serves(&post.process) && post.process.is_alive();
        let changed = self.post.upgrade().filter(has_changed);
        changed.inspect(|post| mailbox.post(post.process.pid() as Pid, Message::CodeChanged)).is_some()
    }
}

/// Which of a build's members are looked at in one period. Those that have waited longest ask first.
struct Turns {
    left: usize,
    /// Beside this much work a look costs little.
    enough_work: Duration,
}

impl Turns {
    fn new(left: usize, period: Duration) -> Self {
        Self { left, enough_work: period / 2 }
    }

    /// `worked` is the member's CPU time since the last look. One that has not run can have missed nothing.
    fn admits(&mut self, worked: Duration, is_traced: impl FnOnce() -> bool) -> bool {
        if worked.is_zero() {
            return false;
        }
        let has_turn = self.left > 0;
        self.left -= usize::from(has_turn);
        has_turn || worked >= self.enough_work || is_traced()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_gets_few_looks_and_its_busy_and_traced_members_get_theirs() {
        let mut turns = Turns::new(TURNS, Duration::from_millis(600));
        let mut admits = |millis, is_traced| turns.admits(Duration::from_millis(millis), || is_traced);
        assert!((0..200).all(|_| !admits(0, true)));
        assert_eq!((0..200).filter(|_| admits(1, false)).collect::<Vec<_>>(), [0, 1, 2, 3]);
        assert_eq!([admits(299, false), admits(300, false), admits(1, true)], [false, true, true]);
    }
}
