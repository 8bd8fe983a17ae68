//! Noticing that a member has recalled its code, or that another tool has put a probe in what that was made from.
//!
//! It has a thread of its own, since reading a process's memory can wait for a lock that the process holds.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use reopt_policy::Pid;

use super::shared::Post;
use super::worker::{self, Mailbox, Message};
use crate::error::Result;

pub(super) struct Sentry(Sender<Weak<Post>>);

impl Sentry {
    pub fn start(mailbox: Mailbox, period: Duration) -> Result<Self> {
        let (sender, new) = channel();
        worker::spawn(move || {
            let (mut posts, mut due) = (Vec::<(Weak<Post>, Option<Duration>)>::new(), Instant::now());
            loop {
                let wait = if posts.is_empty() { Duration::MAX } else { due.saturating_duration_since(Instant::now()) };
                match new.recv_timeout(wait) {
                    Ok(post) => posts.push((post, None)),
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => {
                        due = Instant::now() + period;
                        posts.retain_mut(|(post, used)| post.upgrade().map(|it| look(&it, used, &mailbox)).is_some());
                    }
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub fn watch(&self, post: &Arc<Post>) {
        // Its thread ends only once this is dropped.
        let _ = self.0.send(Arc::downgrade(post));
    }
}

/// `used` is the member's CPU time at the last look. One that has not run since can have missed nothing.
fn look(Post { process, installed }: &Post, used: &mut Option<Duration>, mailbox: &Mailbox) {
    let now = process.cpu_time().ok();
    if std::mem::replace(used, now) != now && !installed.still_serves(process) && process.is_alive() {
        mailbox.post(process.pid() as Pid, Message::CodeChanged);
    }
}
