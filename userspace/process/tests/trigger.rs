//! The trigger feed, on real processes with a real uprobe. Needs root.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::LazyLock;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use procfs::process::Process;
use reopt_process::trigger::{TriggerError, TriggerFeed};

const NOP: u64 = 0x90;
const NEVER: u64 = u64::MAX;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("trigger_sites");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/trigger_sites.c");
    assert!(Command::new("cc").args(["-O1", "-pthread", source, "-o"]).arg(&program).status().unwrap().success());
    program
});

struct Target {
    child: Child,
    output: BufReader<ChildStdout>,
    trigger: u64,
    sites: [u64; 2],
}

fn read_numbers(output: &mut impl BufRead) -> Vec<u64> {
    let mut line = String::new();
    output.read_line(&mut line).unwrap();
    line.split_whitespace().map(|number| number.parse().unwrap()).collect()
}

impl Target {
    fn start() -> Self {
        let mut child = Command::new(&*PROGRAM).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        let addresses = read_numbers(&mut output);
        Self { child, output, trigger: addresses[0], sites: [addresses[1], addresses[2]] }
    }

    fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    fn trigger_in_file(&self) -> (PathBuf, u64) {
        let maps = Process::new(self.pid()).unwrap().maps().unwrap();
        let map = maps.iter().find(|map| (map.address.0..map.address.1).contains(&self.trigger)).unwrap();
        let (start, end) = map.address;
        (format!("/proc/{}/map_files/{start:x}-{end:x}", self.pid()).into(), self.trigger - start + map.offset)
    }

    fn feed(&self, threshold: u64, budget: u64) -> TriggerFeed {
        let (file, offset) = self.trigger_in_file();
        TriggerFeed::attach(self.pid(), &file, offset, threshold, budget).unwrap_or_else(|error| panic!("{error}"))
    }

    /// Returns the trigger's first byte, as the target sees it afterwards.
    fn call(&mut self, site: usize, calls: u64, threads: u64) -> u64 {
        writeln!(self.child.stdin.as_ref().unwrap(), "{site} {calls} {threads}").unwrap();
        read_numbers(&mut self.output)[0]
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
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
        assert_eq!(feed.take_hot(), []);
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
    assert_eq!(target.call(0, 1, 1), NOP);
}

#[test]
fn a_missing_capability_is_named() {
    let target = Target::start();
    let (pid, (file, offset)) = (target.pid(), target.trigger_in_file());
    // aya probes the kernel's features once, and must not do so without rights.
    drop(target.feed(1, 1));
    let unprivileged = std::thread::spawn(move || {
        // SAFETY: the raw system call takes no pointer, and unlike libc's wrapper it affects this thread alone.
        #[allow(unsafe_code)]
        let status = unsafe { libc::syscall(libc::SYS_setresuid, 65534, 65534, 65534) };
        assert_eq!(status, 0);
        TriggerFeed::attach(pid, &file, offset, 1, 1).err()
    });
    let error = unprivileged.join().unwrap().expect("attached without rights");
    assert!(matches!(error, TriggerError::Permission { .. }), "{error}");
    assert!(error.to_string().contains("CAP_BPF"));
}

#[test]
fn a_missing_file_is_an_error_that_says_so() {
    let target = Target::start();
    let error = TriggerFeed::attach(target.pid(), &PROGRAM.with_extension("absent"), 0, 1, 1).err().unwrap();
    assert!(error.to_string().contains("No such file"), "{error}");
}
