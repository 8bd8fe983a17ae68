//! Noticing that a member has recalled its code, or that another tool has put a probe in what that was made from.
//!
//! It has a thread of its own, since reading a process's memory can wait for a lock that the process holds.
//!
//! A look at a large program takes a millisecond, which for hundreds of members would be much of a CPU. So those of one
//! build take turns. A uprobe on a file is in all of them, and whichever is looked at gives it away.

use std::collections::BTreeMap;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use reopt_policy::Pid;

use super::shared::Post;
use super::worker::{self, Mailbox, Message};
use crate::error::Result;

/// So many of a build's members have their turn in each period.
const TURNS: usize = 4;

pub(super) struct Sentry(Sender<(String, Weak<Post>)>);

struct Watched {
    post: Weak<Post>,
    /// The time of the last look, and the member's CPU time then.
    looked: Option<(Instant, Duration)>,
}

impl Sentry {
    pub fn start(mailbox: Mailbox, period: Duration) -> Result<Self> {
        let (sender, new) = channel();
        worker::spawn(move || {
            let (mut builds, mut due) = (BTreeMap::<String, Vec<Watched>>::new(), Instant::now());
            loop {
                let wait =
                    if builds.is_empty() { Duration::MAX } else { due.saturating_duration_since(Instant::now()) };
                match new.recv_timeout(wait) {
                    Ok((build, post)) => builds.entry(build).or_default().push(Watched { post, looked: None }),
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => {
                        due = Instant::now() + period;
                        builds.values_mut().for_each(|members| patrol(members, period, &mailbox));
                        builds.retain(|_, members| !members.is_empty());
                    }
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub fn watch(&self, build_id: &str, post: &Arc<Post>) {
        // Its thread ends only once this is dropped.
        let _ = self.0.send((build_id.to_owned(), Arc::downgrade(post)));
    }
}

/// After a find it looks at all that have run.
fn patrol(members: &mut Vec<Watched>, period: Duration, mailbox: &Mailbox) {
    members.retain(|member| member.post.strong_count() > 0);
    members.sort_by_key(|member| member.looked);
    let (mut turns, mut has_found, mut passed) = (Turns::new(period), false, Vec::new());
    for member in members {
        let Some(post) = member.post.upgrade() else { continue };
        let Ok(used) = post.process.cpu_time() else { continue };
        let worked = used.saturating_sub(member.looked.map_or(Duration::ZERO, |(_, then)| then));
        if turns.admits(worked, || post.process.ensure_untraced().is_err()) {
            has_found |= member.look(used, mailbox);
        } else if !worked.is_zero() {
            passed.push((member, used));
        }
    }
    for (member, used) in passed.into_iter().filter(|_| has_found) {
        member.look(used, mailbox);
    }
}

impl Watched {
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
    fn new(period: Duration) -> Self {
        Self { left: TURNS, enough_work: period / 2 }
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
        let mut turns = Turns::new(Duration::from_millis(600));
        let mut admits = |millis, is_traced| turns.admits(Duration::from_millis(millis), || is_traced);
        assert!((0..200).all(|_| !admits(0, true)));
        assert_eq!((0..200).filter(|_| admits(1, false)).collect::<Vec<_>>(), [0, 1, 2, 3]);
        assert_eq!([admits(299, false), admits(300, false), admits(1, true)], [false, true, true]);
    }
}
