//! The `huge-data` pass: moving the data that one process works on onto huge pages.
//!
//! No counter tells where it loads from. But its registers point there, and samples show them.

use std::io::Read;
use std::time::Duration;

use reopt_process::{self as kernel, Backing, Errno, Facts, HUGE_PAGE, Mapping, PAGE, Process, Sampler};
use rustc_hash::FxHashMap;

use crate::account::{Purse, Standing};
use crate::counting::sampling;
use crate::error::Result;

/// The processor's tables reach over much of a smaller heap as it is.
const LEAST_HEAP: u64 = 64 << 20;
/// A collapse holds both copies for a moment.
const LEAST_ROOM: u64 = 16 << 20;
const FREQUENCY: u64 = 4999;
const SLICE: Duration = Duration::from_millis(50);
/// A pass ends with so many slices in a row that have found nothing.
const BARREN_SLICES: usize = 4;
/// Children that have used this much CPU time may have written snapshots.
const WORK_OF_CHILDREN: Duration = Duration::from_millis(100);
const SIGCHLD: u32 = 17;

/// What is known of a huge page's room.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Room {
    /// A register has pointed to this page. It may only have been left there.
    Glimpsed(u64),
    Hot,
    Huge,
}

/// What has come of a pass.
pub(crate) enum Verdict {
    /// So many bytes are on huge pages now that were not known to be.
    Moved(u64),
    /// For good, and for this reason.
    LeftAlone(String),
}

#[derive(Default)]
pub(crate) struct HugeData {
    /// The rooms that are on huge pages, and during a pass the others that have been seen.
    rooms: FxHashMap<u64, Room>,
    is_examined: bool,
}

pub(crate) struct Terms<'a> {
    pub purse: &'a mut Purse,
    pub longest_pause: Duration,
    /// Waits for some time, and then for the purse. False if the pass must end.
    pub rest: &'a dyn Fn(&Purse, Duration) -> bool,
}

impl HugeData {
    pub fn is_worth_a_pass(process: &Process) -> bool {
        process.status().and_then(|status| status.rssanon).is_some_and(|kb| kb * 1024 >= LEAST_HEAP)
    }

    /// Samples and collapses in turns, until it finds nothing more.
    pub fn pass(&mut self, process: &Process, terms: &mut Terms) -> Result<Verdict> {
        if let Some(why) = self.objection(process, terms.longest_pause) {
            return Ok(Verdict::LeftAlone(why));
        }
        self.rooms.retain(|_, room| *room == Room::Huge);
        let (mut moved, mut barren) = (0, 0);
        while barren < BARREN_SLICES && (terms.rest)(terms.purse, SLICE * 2) {
            let hot = self.sample(process, terms.purse)?;
            let (mappings, before) = (process.mappings()?, moved);
            for start in hot.into_iter().filter(|&start| is_private_data(&mappings, start)) {
                if !(terms.rest)(terms.purse, SLICE / 25) || !has_room(process) {
                    return Ok(Verdict::Moved(moved));
                }
                match process.fills_huge_page(start) {
                    Ok(true) => {}
                    Ok(false) => continue,
                    Err(error) => {
                        return Ok(Verdict::LeftAlone(format!("it takes root to read its pages' flags: {error}")));
                    }
                }
                match process.collapse(start) {
                    Ok(time) if time > terms.longest_pause => return Ok(Verdict::LeftAlone(too_slow(time))),
                    Ok(time) => {
                        terms.purse.pay(time);
                        self.rooms.insert(start, Room::Huge);
                        moved += HUGE_PAGE;
                    }
                    Err(Errno::EPERM) => return Ok(Verdict::LeftAlone("that takes CAP_SYS_NICE".into())),
                    // No huge page is free.
                    Err(Errno::ENOMEM) => return Ok(Verdict::Moved(moved)),
                    // It wants none there, or the pages are pinned.
                    Err(_) => {}
                }
                terms.purse.settle(process, Standing::default());
            }
            barren = if moved > before { 0 } else { barren + 1 };
        }
        Ok(Verdict::Moved(moved))
    }

    fn objection(&mut self, process: &Process, longest_pause: Duration) -> Option<String> {
        if !kernel::are_huge_pages_allowed() {
            return Some("this machine is set to have none".into());
        }
        if process.status().is_some_and(|status| status.thp_enabled == Some(false)) {
            return Some("it has asked for none".into());
        }
        let is_first = !std::mem::replace(&mut self.is_examined, true);
        if has_forked(process) || (is_first && warns_of_huge_pages(process)) {
            return Some("it may fork for snapshots, which they would make dearer".into());
        }
        // The first try is cold.
        match is_first.then(|| kernel::rehearse_collapse().and_then(|_| kernel::rehearse_collapse()))? {
            Ok(time) => (time * 2 > longest_pause).then(|| too_slow(time)),
            Err(Errno::EINVAL) => Some("that takes Linux 6.1".into()),
            Err(error) => Some(format!("the kernel gives none: {}", error.desc())),
        }
    }

    /// Takes a slice of samples. Returns the rooms that have turned out to be hot.
    fn sample(&mut self, process: &Process, purse: &mut Purse) -> Result<Vec<u64>> {
        let (mut hot, before) = (Vec::new(), process.cpu_time()?);
        let mut sampler = Sampler::of_registers(process, FREQUENCY)?;
        purse.sleep(SLICE);
        for address in sampler.drain_registers() {
            let (start, page) = (address / HUGE_PAGE * HUGE_PAGE, address / PAGE);
            let room = self.rooms.entry(start).or_insert(Room::Glimpsed(page));
            if matches!(*room, Room::Glimpsed(first) if first != page) {
                *room = Room::Hot;
                hot.push(start);
            }
        }
        drop(sampler);
        purse.pay(process.cpu_time()?.saturating_sub(before).mul_f64(sampling::loss(process, FREQUENCY)?));
        purse.settle(process, Standing::default());
        Ok(hot)
    }
}

fn too_slow(time: Duration) -> String {
    format!("moving 2 MB takes {time:.1?} here, which is too near the longest pause that is allowed")
}

fn is_private_data(mappings: &[Mapping], start: u64) -> bool {
    let holder = mappings.get(mappings.partition_point(|mapping| mapping.range.end <= start));
    holder.is_some_and(|it| {
        let is_data = it.writable && !it.executable && !it.shared;
        let holds = it.range.start <= start && it.range.end - start >= HUGE_PAGE;
        is_data && holds && matches!(it.backing, Backing::Anonymous | Backing::Heap)
    })
}

fn has_room(process: &Process) -> bool {
    process.left_in_cgroups().is_none_or(|left| left >= LEAST_ROOM)
}

fn has_forked(process: &Process) -> bool {
    let is_its_fork = |facts: Facts| facts.parent == process.pid() && facts.is_fork;
    // The kernel keeps no account of children that it reaps by itself.
    let ignores_children = process.status().is_some_and(|status| status.sigign >> (SIGCHLD - 1) & 1 == 1);
    ignores_children
        || process.cpu_time_of_children() >= WORK_OF_CHILDREN
        || kernel::all_processes().into_iter().filter_map(Facts::of).any(is_its_fork)
}

/// Its first snapshot may be hours away. But programs that suffer from huge pages look up the kernel's setting.
fn warns_of_huge_pages(process: &Process) -> bool {
    const WORDS: [&[u8]; 2] = [b"fork\0", b"transparent_hugepage"];
    const CHUNK: u64 = 1 << 20;
    let Ok(file) = process.open_executable() else { return true };
    let (mut found, mut window) = ([false; 2], Vec::new());
    while (&file).take(CHUNK).read_to_end(&mut window).is_ok_and(|len| len > 0) {
        found = [0, 1].map(|index| found[index] || memchr::memmem::find(&window, WORDS[index]).is_some());
        window.drain(..window.len().saturating_sub(WORDS[1].len()));
    }
    found == [true; 2]
}
