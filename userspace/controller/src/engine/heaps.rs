//! Giving each busy member with a large heap its turns at the `huge-data` pass, on a thread that all share.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use reopt_policy::{Haste, Tuning};
use reopt_process::{Events, Process, Quitter};

use super::worker::{self, Mailbox, Message};
use crate::account::{Account, Purse};
use crate::error::Result;
use crate::optimizing::huge_data::{HugeData, Terms, Verdict};
use crate::report::Progress;

/// The share of a CPU that a member must have used since the last look.
const LEAST_LOAD: f64 = 0.1;

pub(super) struct Heaps {
    sender: Sender<Weak<Permit>>,
    _quitter: Quitter,
}

/// A member's data is moved for as long as this is kept.
pub(super) struct Permit {
    pub process: Arc<Process>,
    pub account: Account,
    pub longest_pause: Duration,
}

struct Heap {
    permit: Weak<Permit>,
    data: HugeData,
    /// The time of the last look, and the member's CPU time then.
    looked: (Instant, Duration),
    /// From that look to the next. It grows while there is nothing to do.
    rest: Duration,
    /// The bytes that have been moved, and how many of them the user has heard of.
    moved: (u64, u64),
}

impl Heaps {
    pub fn start(mailbox: Mailbox, tuning: Tuning) -> Result<Self> {
        let ((sender, new), (events, _quitter)) = (channel(), Events::on_request()?);
        worker::spawn(move || {
            let (mut heaps, events) = (Vec::<Heap>::new(), Arc::new(events));
            loop {
                let wait = heaps.iter().map(Heap::due).min().map(|due| due.saturating_duration_since(Instant::now()));
                match new.recv_timeout(wait.map_or(Duration::MAX, |wait| wait.max(tuning.first_heap_look))) {
                    Ok(permit) => heaps.extend(Heap::new(permit, &tuning)),
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => {}
                }
                let now = Instant::now();
                heaps.retain_mut(|heap| now < heap.due() || heap.look(&events, &mailbox, &tuning));
            }
        })?;
        Ok(Self { sender, _quitter })
    }

    pub fn admit(&self, permit: Permit) -> Arc<Permit> {
        let permit = Arc::new(permit);
        // Its thread ends only once this is dropped.
        let _ = self.sender.send(Arc::downgrade(&permit));
        permit
    }
}

impl Heap {
    fn new(permit: Weak<Permit>, tuning: &Tuning) -> Option<Self> {
        let looked = (Instant::now(), permit.upgrade()?.process.cpu_time().ok()?);
        Some(Self { permit, data: HugeData::default(), looked, rest: tuning.first_heap_look, moved: (0, 0) })
    }

    fn due(&self) -> Instant {
        self.looked.0 + self.rest
    }

    /// Returns whether there is to be another.
    fn look(&mut self, events: &Arc<Events>, mailbox: &Mailbox, tuning: &Tuning) -> bool {
        let parts = |it: Arc<Permit>| (Arc::clone(&it.process), it.account.clone(), it.longest_pause);
        let Some((process, account, longest_pause)) = self.permit.upgrade().map(parts) else { return false };
        let Ok(used) = process.cpu_time() else { return false };
        let is_busy = used.saturating_sub(self.looked.1).div_duration_f64(self.looked.0.elapsed()) >= LEAST_LOAD;
        let tell = |note| mailbox.post(process.pid(), Message::Progress(Progress::Note(note)));
        self.rest = tuning.longest_heap_rest.min(self.rest * 2);
        if is_busy && HugeData::is_worth_a_pass(&process) {
            let (permit, data) = (&self.permit, &mut self.data);
            let pass = || {
                let purse = &mut Purse::new(account, Arc::clone(events), None);
                purse.haste = Haste::Brisk;
                let rest = &|purse: &Purse, mut time| loop {
                    if purse.sleep(time) || permit.strong_count() == 0 {
                        break false;
                    } else if purse.allows() {
                        break true;
                    }
                    time = tuning.sampling_poll;
                };
                data.pass(&process, &mut Terms { purse, longest_pause, rest }).ok()
            };
            // A purse pays for all that its thread has ever used, and may change that thread's priority.
            match std::thread::scope(|scope| std::thread::Builder::new().spawn_scoped(scope, pass).ok()?.join().ok()?) {
                Some(Verdict::Moved(0)) | None => {}
                Some(Verdict::Moved(bytes)) => {
                    (self.moved.0, self.rest) = (self.moved.0 + bytes, tuning.first_heap_look)
                }
                Some(Verdict::LeftAlone(why)) => {
                    tell(format!("its data is not moved onto huge pages: {why}"));
                    return false;
                }
            }
        }
        if self.moved.0 > 2 * self.moved.1 {
            self.moved.1 = self.moved.0;
            tell(format!("{} MB of its hot data are on huge pages", self.moved.0 >> 20));
        }
        self.looked = (Instant::now(), process.cpu_time().unwrap_or(used));
        true
    }
}
