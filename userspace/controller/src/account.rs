//! What our work costs a build's processes, and what it saves them. Every cost is charged here, and all work waits here.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use reopt_policy::{Budget, Haste, Savings, Speedup};
use reopt_process::{Events, FairShare, Headroom, Process};

/// A service that uses less of a CPU has time to spare, so a cost weighs no more than it would at this load.
const LEAST_LOAD: f64 = 0.25;
/// The pilot's load is averaged over about this long.
const LOAD_SPAN: Duration = Duration::from_millis(500);
/// A cost that goes on during a wait must leave room for the work that ends it, so gates are charged at most this part.
const MOST_FOR_GATES: f64 = 0.25;
/// What we have used in a longer gap between two entries was not for this build.
const LONGEST_GAP: Duration = Duration::from_secs(1);
/// An install that takes longer may be waiting for a process that is frozen or asleep, and loses its turn.
const LONGEST_TURN: Duration = Duration::from_millis(500);
/// So many have their turns together where the CPUs have time to spare. Each takes several megabytes meanwhile.
const MOST_TURNS: usize = 4;

/// CPU time per second.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    pub all: f64,
    /// The part with optimized code on.
    pub optimized: f64,
}

impl std::ops::AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        *self = Self { all: self.all + other.all, optimized: self.optimized + other.optimized };
    }
}

/// Shared by all the jobs of one build.
#[derive(Clone)]
pub(crate) struct Account(Arc<Mutex<Books>>);

struct Books {
    began: Instant,
    budget: Budget,
    savings: Savings,
    headroom: Headroom,
    /// The time and our own CPU time, up to which all is entered.
    entered: (Instant, Duration),
    pilot: Load,
    members: Load,
    speedup: Option<Speedup>,
    /// When the installs that have their turns began.
    turns: Vec<Instant>,
    /// What has been added to the pilot.
    pilot_bytes: u64,
}

/// One install's turn, until it is dropped.
pub(crate) struct Turn(Account, Instant);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.books().turns.retain(|began| *began != self.1);
    }
}

impl Books {
    fn load(&self) -> Load {
        let all = LEAST_LOAD.max(self.pilot.all + self.members.all);
        Load { all, optimized: self.pilot.optimized + self.members.optimized }
    }

    fn pay(&mut self, seconds: f64) {
        self.budget.note(self.began.elapsed(), seconds / self.load().all, 0.0);
        self.savings.pay(seconds);
    }

    /// Enters our own CPU time, and a cautious figure for what the optimized code has saved.
    fn catch_up(&mut self, process: &Process) {
        let (now, own) = (Instant::now(), reopt_process::own_cpu_time());
        let (then, own_then) = std::mem::replace(&mut self.entered, (now, own));
        if now - then <= LONGEST_GAP {
            let cost = own.saturating_sub(own_then).as_secs_f64() * self.headroom.loss(process);
            self.budget.is_saturated = !self.headroom.is_ample();
            let gain = self.speedup.map_or(0.0, |it| 1.0 - it.cautious().recip());
            let saved = (now - then).as_secs_f64() * gain * self.load().optimized / self.load().all;
            self.budget.note(self.began.elapsed(), cost, saved);
        }
    }
}

impl Account {
    /// Costs may be `share` of any `window`.
    pub fn new(share: f64, window: Duration) -> Self {
        let (began, (savings, headroom, pilot, members, speedup, turns, pilot_bytes)) =
            (Instant::now(), Default::default());
        let (budget, entered) = (Budget::new(share, window), (began, reopt_process::own_cpu_time()));
        Self(Arc::new(Mutex::new(Books {
            began,
            budget,
            savings,
            headroom,
            entered,
            pilot,
            members,
            speedup,
            turns,
            pilot_bytes,
        })))
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` while an install has to wait. Several that began at once would each find the budget untouched.
    pub fn take_turn(&self) -> Option<Turn> {
        let (mut books, now) = (self.books(), Instant::now());
        let is_ample = books.headroom.is_ample() || books.budget.share() >= 1.0;
        books.turns.retain(|&began| now <= began + LONGEST_TURN);
        let (is_free, at) = (books.turns.len() < if is_ample { MOST_TURNS } else { 1 }, books.began.elapsed());
        (is_free && books.budget.allows(at, Haste::Urgent)).then(|| Turn(self.clone(), *books.turns.push_mut(now)))
    }

    pub fn set_share(&self, share: f64) {
        self.books().budget.set_share(share);
    }

    /// `None` once the last figure no longer holds.
    pub fn set_speedup(&self, speedup: Option<Speedup>) {
        let mut books = self.books();
        books.speedup = speedup;
        books.savings.set_speedup(speedup.map(|it| it.estimate));
    }

    /// For the members that are no pilot. `optimized` is the CPU time that they have used with the code on.
    pub fn note_members(&self, load: Load, optimized: Duration) {
        let mut books = self.books();
        books.members = load;
        books.savings.work(optimized);
    }

    /// The share of the build's CPU time that has optimized code on. `None` while it uses none.
    pub fn optimized_share(&self) -> Option<f64> {
        let books = self.books();
        Some(books.load().optimized / (books.pilot.all + books.members.all)).filter(|share| share.is_finite())
    }

    pub fn saved_seconds(&self) -> f64 {
        self.books().savings.net_seconds()
    }

    pub fn cost_seconds(&self) -> f64 {
        self.books().savings.cost_seconds()
    }

    pub fn pilot_bytes(&self) -> u64 {
        self.books().pilot_bytes
    }

    pub fn set_pilot_bytes(&self, bytes: u64) {
        self.books().pilot_bytes = bytes;
    }
}

/// One job's way to an account. The default has none, and never waits.
#[derive(Default)]
pub(crate) struct Purse {
    link: Option<Link>,
    pub haste: Haste,
    /// The share of the process's time that its gates take while they are in.
    pub gate_loss: f64,
}

struct Link {
    account: Account,
    events: Arc<Events>,
    /// The time, our thread's CPU time, and that of all stops, up to which all is paid.
    paid: (Instant, Duration, Duration),
    /// The process's CPU time then, if it is a pilot.
    used: Option<Duration>,
    /// The time over which the pilot's load is known.
    watched: Duration,
    fair_share: FairShare,
}

/// How a process stands.
#[derive(Default)]
pub(crate) struct Standing {
    /// The time of all its stops.
    pub stopped: Duration,
    pub has_gates: bool,
    pub is_optimized: bool,
}

impl Purse {
    /// For use on the calling thread. A pilot's load is measured here, and any other's by the engine.
    pub fn new(account: Account, events: Arc<Events>, pilot: Option<&Process>) -> Self {
        let used = pilot.and_then(|process| process.work_time().ok());
        let paid = (Instant::now(), Duration::ZERO, Duration::ZERO);
        let (watched, fair_share) = Default::default();
        Self { link: Some(Link { account, events, paid, used, watched, fair_share }), ..Self::default() }
    }

    pub fn account(&self) -> Option<&Account> {
        self.link.as_ref().map(|link| &link.account)
    }

    /// The share of the time that may be spent.
    pub fn share(&self) -> f64 {
        self.account().map_or(1.0, |account| account.books().budget.share())
    }

    /// For CPU time that the process has lost.
    pub fn pay(&self, time: Duration) {
        self.account().inspect(|account| account.books().pay(time.as_secs_f64()));
    }

    /// For a time in which a pilot has made no progress, whatever its load.
    pub fn pay_for_halt(&self, time: Duration) {
        if let Some(mut books) = self.account().map(Account::books) {
            let lost = time.as_secs_f64() * books.pilot.all;
            books.pay(lost);
        }
    }

    pub fn is_due(&self, period: Duration) -> bool {
        self.link.as_ref().is_some_and(|link| link.paid.0.elapsed() >= period)
    }

    /// Pays for all that has happened since the last call.
    pub fn settle(&mut self, process: &Process, standing: Standing) {
        let Some(link) = &mut self.link else { return };
        let (now, own) = (Instant::now(), reopt_process::thread_cpu_time());
        let (then, own_then, stopped) = std::mem::replace(&mut link.paid, (now, own, standing.stopped));
        let used = link.used.as_mut().and_then(|before| {
            process.work_time().ok().map(|used| used.saturating_sub(std::mem::replace(before, used)))
        });
        let mut books = link.account.books();
        if let Some(used) = used.filter(|_| now > then) {
            link.watched = LOAD_SPAN.min(link.watched + (now - then));
            let (load, weight) =
                (used.div_duration_f64(now - then), (now - then).div_duration_f64(link.watched).min(1.0));
            let all = books.pilot.all + (load - books.pilot.all) * weight;
            books.pilot = Load { all, optimized: if standing.is_optimized { all } else { 0.0 } };
            let gate_loss = self.gate_loss.min(books.budget.share() * MOST_FOR_GATES);
            books.savings.work(if standing.is_optimized { used } else { Duration::ZERO });
            books.pay(if standing.has_gates { used.as_secs_f64() * gate_loss } else { 0.0 });
        }
        books.pay(standing.stopped.saturating_sub(stopped).as_secs_f64());
        books.savings.pay(own.saturating_sub(own_then).as_secs_f64());
        books.catch_up(process);
        if books.budget.share() < 1.0 {
            link.fair_share.adjust();
        }
    }

    /// Whether a few milliseconds may be spent now.
    pub fn allows(&self) -> bool {
        self.account().map(Account::books).is_none_or(|mut books| {
            let now = books.began.elapsed();
            books.budget.allows(now, self.haste)
        })
    }

    /// Whether we may compute now. On a CPU that the process can spare, that takes nothing from it.
    pub fn allows_work(&self) -> bool {
        self.account().is_some_and(|account| account.books().headroom.is_ample()) || self.allows()
    }

    /// Returns whether it is time to quit.
    pub fn sleep(&self, time: Duration) -> bool {
        self.link.as_ref().is_some_and(|link| link.events.wait_for(None, time))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.used.is_some() {
            let mut books = self.account.books();
            (books.pilot, books.pilot_bytes) = Default::default();
        }
    }
}
