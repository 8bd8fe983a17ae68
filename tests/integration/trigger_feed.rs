//! The BPF feed of trigger calls by itself, with a real uprobe on real processes.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use reopt_process::trigger::{TriggerError, TriggerFeed};
use rustix::thread::{Uid, set_thread_res_uid};

use crate::support::{Build, Child, Process, wait_until};

const NOP: u64 = 0x90;
const NEVER: u64 = u64::MAX;

struct Target {
    child: Child,
    trigger: u64,
    sites: [u64; 2],
}

fn read_numbers(child: &mut Child) -> Vec<u64> {
    child.stdout_line("").split_whitespace().map(|number| number.parse().unwrap()).collect()
}

impl Target {
    fn start() -> Self {
        let mut child = Child::spawn(&mut Command::new(Build::new("trigger_feed/sites.c").program()));
        let addresses = read_numbers(&mut child);
        Self { child, trigger: addresses[0], sites: [addresses[1], addresses[2]] }
    }

    fn pid(&self) -> i32 {
        self.child.pid()
    }

    fn trigger_in_file(&self) -> (PathBuf, u64) {
        Process(self.pid()).place_in_file(self.trigger)
    }

    fn feed(&self, threshold: u64, budget: u64) -> TriggerFeed {
        let (file, offset) = self.trigger_in_file();
        TriggerFeed::attach(self.pid(), &file, offset, threshold, budget).unwrap_or_else(|error| panic!("{error}"))
    }

    /// Returns the trigger's first byte, as the target sees it afterwards.
    fn call(&mut self, site: usize, calls: u64, threads: u64) -> u64 {
        self.child.send(&format!("{site} {calls} {threads}"));
        read_numbers(&mut self.child)[0]
    }
}

fn woken(feed: &TriggerFeed) -> bool {
    poll(&mut [PollFd::new(feed.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO).unwrap() == 1
}

#[test]
fn a_site_wakes_the_controller_once_at_the_threshold() {
    let mut target = Target::start();
    let mut feed = target.feed(100, NEVER);
    for _ in 0..2 {
        target.call(1, 99, 1);
        assert!(!woken(&feed));
        target.call(1, 1, 1);
        assert!(woken(&feed));
        assert_eq!(feed.take_hot(), [target.sites[1]]);
        target.call(1, 500, 1);
        assert!(!woken(&feed));
        assert_eq!(feed.counts(), [(target.sites[1], 600)]);
        feed.reset(target.sites[1]);
        feed.reset(target.sites[0]);
        assert_eq!(feed.counts(), [(target.sites[1], 0)]);
    }
}

#[test]
fn lukewarm_sites_wake_the_controller_once_at_the_budget() {
    let mut target = Target::start();
    let mut feed = target.feed(NEVER, 100);
    for _ in 0..2 {
        target.call(0, 50, 1);
        target.call(1, 49, 1);
        assert!(!woken(&feed) && !feed.budget_spent());
        target.call(1, 1, 1);
        assert!(woken(&feed) && feed.budget_spent());
        assert!(feed.take_hot().is_empty());
        target.call(0, 500, 1);
        assert!(!woken(&feed));
        feed.reset_budget();
    }
}

#[test]
fn racing_threads_lose_no_hit_and_report_a_site_once() {
    let mut target = Target::start();
    let mut feed = target.feed(4000, NEVER);
    target.call(0, 1000, 8);
    target.call(1, 3, 8);
    assert_eq!(feed.counts(), [(target.sites[0], 8000), (target.sites[1], 24)]);
    assert_eq!(feed.take_hot(), [target.sites[0]]);
}

#[test]
fn another_process_of_the_same_program_is_not_probed() {
    let (mut target, mut bystander, mut probed_too) = (Target::start(), Target::start(), Target::start());
    let (feed, other_feed) = (target.feed(1, 1), probed_too.feed(1, 1));
    assert_eq!(bystander.call(0, 10, 1), NOP);
    probed_too.call(0, 20, 1);
    target.call(1, 30, 1);
    assert_eq!(feed.counts(), [(target.sites[1], 30)]);
    assert_eq!(other_feed.counts(), [(probed_too.sites[0], 20)]);
}

#[test]
fn dropping_the_feed_removes_the_uprobe() {
    let mut target = Target::start();
    let feed = target.feed(1, 1);
    assert_ne!(target.call(0, 1, 1), NOP);
    drop(feed);
    // Another test's child holds a copy of the descriptor between its fork and its exec.
    wait_until("the uprobe to go", || target.call(0, 1, 1) == NOP);
}

#[test]
fn a_missing_capability_is_named() {
    let target = Target::start();
    let (pid, (file, offset)) = (target.pid(), target.trigger_in_file());
    // aya probes the kernel's features once, and must not do so without rights.
    drop(target.feed(1, 1));
    let unprivileged = std::thread::spawn(move || {
        let nobody = Uid::from_raw(65534);
        set_thread_res_uid(nobody, nobody, nobody).unwrap();
        TriggerFeed::attach(pid, &file, offset, 1, 1).err()
    });
    let error = unprivileged.join().unwrap().expect("attached without rights");
    assert!(matches!(error, TriggerError::Permission { .. }), "{error}");
    assert!(error.to_string().contains("CAP_BPF"));
}

#[test]
fn a_missing_file_is_an_error_that_says_so() {
    let target = Target::start();
    let error = TriggerFeed::attach(target.pid(), Path::new("/no/such/file"), 0, 1, 1).err().unwrap();
    assert!(error.to_string().contains("No such file"), "{error}");
}
