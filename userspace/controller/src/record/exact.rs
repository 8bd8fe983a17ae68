//! `record --exact`: every function of the chosen modules is copied and gated, and the window stays open.
//!
//! The patches obey the same rules as any other, so a function may have no instruction to patch before it returns.
//! Calls from the copy never need one. Where such a function can also be reached from elsewhere, a uprobe counts the
//! arrivals. What still cannot be accounted for is marked as a lower bound, with the reason.

mod plan;
mod shared;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use reopt_process::{EntryProbes, Mapping, Position, Process};
use reopt_profile::Coverage;
use reopt_rewrite::Refusal;
use reopt_rewrite::instrument::control;

use self::plan::Plan;
use self::shared::Shared;
use super::{Session, Source, TICK};
use crate::counting::profiler::{Approach, Counts, Profiler, Snapshot};
use crate::error::{Error, Result};
use crate::patching::recall::State;
use crate::patching::target::Target;

/// Lasts for seconds in the tightest loop, so that the copy outlives our being kept from the CPU, but not our death.
const FUEL: u64 = 1 << 30;
const FUEL_LASTS: Duration = Duration::from_secs(2);
/// Removing each waits for the kernel, which can take tens of milliseconds.
const MAX_UPROBES: usize = 1024;
const MAX_STACK_BYTES: u64 = 1 << 20;
const REFRESH_EVERY: Duration = Duration::from_millis(500);
const ALL_THREADS: std::ops::Range<u64> = 0..u64::MAX;

const ALREADY_RUNNING: &str = "it or its caller was already running when the recording began";
const NO_WAY_IN: &str = "it can run without meeting an instruction long enough to patch";
const AMBIGUOUS: &str = "some threads took an unknown path before their first long instruction";
const UNKNOWN_ENTRY: &str = "it was entered at an address that decoding had not found";
const EXPIRED: &str = "reopt was kept from running, and counting expired meanwhile";

struct Exact {
    plan: Plan,
    profiler: Profiler,
    shared: Shared,
    /// By function.
    approaches: BTreeMap<u64, Vec<Approach>>,
    uprobes: Option<EntryProbes>,
    /// The hits of each uprobe when the window opened.
    probed: BTreeMap<u64, u64>,
    /// Why a function's counts are lower bounds.
    doubts: BTreeMap<u64, &'static str>,
    has_expired: bool,
}

impl Session<'_> {
    pub(super) fn count_exactly(&mut self) -> Result<()> {
        let mut exact = self.prepare()?;
        let outcome = self.open_window(&mut exact).and_then(|()| self.keep_open(&mut exact));
        self.end();
        // This fails only if the target has gone.
        let _ = exact.profiler.close(&self.target);
        let arrivals = exact
            .probed
            .iter()
            .filter_map(|(at, before)| Some((*at, exact.uprobes.as_ref()?.hits(*at).saturating_sub(*before))));
        let arrivals: BTreeMap<u64, u64> = arrivals.collect();
        let mut snapshot = exact.profiler.snapshot_with(|at, len| exact.shared.read(at, len))?;
        exact.uprobes.iter_mut().for_each(EntryProbes::remove);
        let counts = exact.settle(&mut snapshot, &arrivals);
        self.builder.add_counts(&exact.plan.shapes, &counts, true, |start| {
            let doubt = exact.has_expired.then_some(EXPIRED).or(exact.doubts.get(&start).copied());
            doubt.map_or(Coverage::Counted, |reason| Coverage::Partial(reason.into()))
        });
        let observed = exact.profiler.observed(&snapshot, &Snapshot::default());
        self.builder.add_observations(&exact.plan.shapes, &counts, &observed, &self.origins);
        for (range, refusal) in &exact.plan.refused {
            self.builder.add_function(range.clone(), Coverage::Unknown(refusal.to_string()));
        }
        self.builder.profile.duty_cycle = (!exact.has_expired).then_some(1.0);
        if exact.has_expired {
            (self.note)(format!("all counts are lower bounds: {EXPIRED}"));
        }
        outcome
    }

    fn prepare(&mut self) -> Result<Exact> {
        let chosen = self.target.modules.iter().filter(|module| self.options.chooses(module));
        let chosen: Vec<u64> = chosen.map(|module| module.extent.start).collect();
        let mut profiler = Profiler::default();
        profiler.atomic = true;
        let shared = Shared::create(&mut self.target, &mut profiler, &chosen)?;
        self.install_hooks()?;
        let mut plan = Plan::make(&mut self.target, &chosen);
        let modules = &self.target.modules;
        let has_loader = modules.iter().any(|module| module.refusal == Some(Refusal::Loader));
        if matches!(self.source, Source::Running(_)) {
            let (positions, mappings) = (self.positions()?, self.target.process.mappings()?);
            let words = positions.iter().flat_map(|(_, at)| stack_words(&self.target.process, &mappings, at.sp));
            plan.add_ways_back(positions.iter().map(|(_, at)| at.ip), &words.collect::<Vec<_>>());
        } else if !has_loader && modules.iter().any(|module| !module.bindings.is_empty()) {
            let why = "it is static and has not relocated itself yet; start it, then use -p".into();
            return Err(Error::NotRecorded { pid: self.source.pid(), why });
        }
        profiler.grow(&mut self.target, &plan.requests())?;
        plan.drop_uncopied(&self.target, &profiler);
        let approaches =
            plan.shapes.iter().map(|(start, shape)| (*start, profiler.approaches(&shape.function, &plan.roots[start])));
        let approaches = approaches.collect();
        let (probed, doubts) = Default::default();
        let mut exact = Exact { plan, profiler, shared, approaches, uprobes: None, probed, doubts, has_expired: false };
        self.add_uprobes(&mut exact);
        Ok(exact)
    }

    /// Probes the leaky places at which threads can arrive in the original. Landing pads are too many for that.
    fn add_uprobes(&mut self, exact: &mut Exact) {
        let onward: BTreeSet<u64> = exact.approaches.values().flatten().flat_map(|a| &a.onward).copied().collect();
        let mut leaky = Vec::new();
        for (start, approaches) in &exact.approaches {
            let roots = approaches.iter().filter(|approach| approach.has_leaks()).map(|approach| approach.root);
            let is_open = |root: &u64| root != start || exact.plan.exposed.contains(root) || onward.contains(root);
            leaky.extend(
                roots
                    .filter(|root| is_open(root) && !exact.plan.pads.contains(root))
                    .map(|root| (root != *start, root, *start)),
            );
        }
        leaky.sort_unstable();
        self.target.compared = None;
        let process = &self.target.process;
        match (!leaky.is_empty()).then(|| EntryProbes::new(process.pid())).transpose() {
            Ok(uprobes) => exact.uprobes = uprobes,
            Err(error) => (self.note)(format!("the counts of some small functions are lower bounds: {error}")),
        }
        for (_, root, start) in leaky {
            let function = &exact.plan.shapes[&start].function;
            let first = function.block_index(root).map(|index| function.insns(&function.blocks[index])[0]);
            // The kernel turns a uprobe on a long NOP into a call, which would overwrite the red zone.
            let is_safe =
                first.is_some_and(|insn| !function.bytes_of(&insn).windows(2).any(|pair| pair == [0x0f, 0x1f]));
            let mut probe = || {
                let module = self.target.modules.at(root)?;
                let file = reopt_process::path_of(module.image.file());
                exact.uprobes.as_mut()?.add(&file, module.image.file_offset(module.svma(root))?).ok()
            };
            if is_safe && exact.probed.len() < MAX_UPROBES && probe().is_some() {
                exact.probed.insert(root, 0);
            } else {
                exact.doubts.insert(start, NO_WAY_IN);
            }
        }
    }

    fn open_window(&mut self, exact: &mut Exact) -> Result<()> {
        if matches!(self.source, Source::Launched(_)) {
            exact.refuel(&self.target)?;
            return self.begin();
        }
        let mappings = self.target.process.mappings()?;
        // What is on a thread's stack when it is let in began uncounted. The window grows by one stack at a time, at a
        // moment when that stack's thread stands still.
        let (threads, mut words) = (self.positions()?, Vec::new());
        let (process, catcher) = (&self.target.process, &mut self.target.remote.catcher);
        let (controls, recall) = (Vec::from_iter(exact.profiler.controls()), self.target.swapper.recall);
        for (index, &(tid, seen)) in threads.iter().enumerate() {
            let below = threads.get(index + 1).map_or(ALL_THREADS.end, |(_, next)| seen.sp.midpoint(next.sp));
            let mut admit = |Position { ip, sp }| {
                words.extend(stack_words(process, &mappings, sp).into_iter().chain([ip.wrapping_add(1)]));
                State::hold(recall, process, || {
                    opening(&controls, below).try_for_each(|(at, value)| process.write(at, &value.to_le_bytes()))
                })
            };
            catcher.look(process, tid, &mut admit)?.unwrap_or_else(|| admit(seen))?;
        }
        exact.refuel(&self.target)?;
        exact
            .probed
            .iter_mut()
            .for_each(|(at, hits)| *hits = exact.uprobes.as_ref().map_or(0, |uprobes| uprobes.hits(*at)));
        self.begin()?;
        words.iter_mut().for_each(|word| *word = self.origins.return_address(*word));
        // A function's own address on a stack is a pointer to it, and not a frame.
        words.retain(|word| !exact.plan.shapes.contains_key(word));
        let running: BTreeSet<u64> =
            words.iter().filter_map(|word| exact.plan.function_at(word.wrapping_sub(1))).collect();
        for start in running {
            let callees = exact.plan.shapes[&start].function.blocks.iter().filter_map(|block| block.destination());
            let leaks =
                |to: &u64| exact.approaches.get(to).is_some_and(|all| all.first().is_some_and(Approach::has_leaks));
            let affected = callees.map(|to| to.address).filter(leaks).chain([start]);
            exact.doubts.extend(affected.map(|start| (start, ALREADY_RUNNING)).collect::<Vec<_>>());
        }
        exact.profiler.move_threads_in(&mut self.target, &ALL_THREADS)
    }

    /// Of each thread that can be found, by the address of its stack.
    fn positions(&mut self) -> Result<Vec<(i32, Position)>> {
        let mut found = Vec::new();
        for tid in self.target.process.threads()? {
            found.extend(self.target.remote.catcher.look(&self.target.process, tid, |position| (tid, position))?);
        }
        found.sort_unstable_by_key(|(_, position)| position.sp);
        Ok(found)
    }

    fn keep_open(&mut self, exact: &mut Exact) -> Result<()> {
        let mut refreshed = Instant::now();
        loop {
            let fuelled = Instant::now();
            exact.refuel(&self.target)?;
            let napped = self.watch.nap(&mut self.target, TICK);
            for at in exact.profiler.controls() {
                let word = |offset| self.target.process.read_u64(at + offset);
                exact.has_expired |= match (word(control::FUEL), word(control::LOW)) {
                    (Ok(fuel), Ok(low)) => fuel > FUEL || low == control::CLOSED,
                    _ => fuelled.elapsed() > FUEL_LASTS,
                };
            }
            napped?;
            if refreshed.elapsed() > REFRESH_EVERY {
                crate::patching::libraries::refresh(&mut self.target, |range| exact.profiler.has_copies_in(range))?;
                self.builder.meet(&self.target.modules);
                refreshed = Instant::now();
            }
        }
    }
}

impl Exact {
    fn refuel(&self, target: &Target) -> Result<()> {
        target.steer(opening(&self.profiler.controls().collect::<Vec<_>>(), ALL_THREADS.end))
    }

    /// Credits what ran in the original, and notes where that leaves doubt.
    fn settle(&mut self, snapshot: &mut Snapshot, arrivals: &BTreeMap<u64, u64>) -> Vec<Counts> {
        for (start, approaches) in &self.approaches {
            for approach in approaches {
                let is_known = arrivals.get(&approach.root).is_none_or(|count| approach.credit_leaks(snapshot, *count));
                if !is_known || approach.was_ambiguous(snapshot) {
                    self.doubts.entry(*start).or_insert(AMBIGUOUS);
                }
            }
        }
        let counts = self.profiler.counts(snapshot, &Snapshot::default(), false);
        for found in &counts {
            let Some(shape) = self.plan.shapes.get(&found.start) else { continue };
            let targets = found.counts.targets.values().flatten().filter(|(to, _)| !self.profiler.has_landing(*to));
            self.doubts.extend(targets.filter_map(|(to, _)| Some((self.plan.function_at(*to)?, UNKNOWN_ENTRY))));
            let leaky = self.approaches[&found.start].iter().filter(|approach| approach.has_leaks());
            let pads: Vec<u64> =
                leaky.map(|approach| approach.root).filter(|root| self.plan.pads.contains(root)).collect();
            let is_stranded =
                self.plan.stranded.iter().any(|at| found.counts.blocks.iter().any(|block| block.range.end == *at));
            if is_stranded || (!pads.is_empty() && super::thrown::Flow::new(shape, &found.counts).may_land_on(&pads)) {
                self.doubts.entry(found.start).or_insert(NO_WAY_IN);
            }
        }
        counts
    }
}

/// The words that let in the threads whose stacks are `below` an address.
fn opening(controls: &[u64], below: u64) -> impl Iterator<Item = (u64, u64)> {
    let words = [(control::FUEL, FUEL), (control::HIGH, below), (control::LOW, ALL_THREADS.start)];
    controls.iter().flat_map(move |at| words.map(|(word, value)| (at + word, value)))
}

/// The words on a thread's stack, among which are its return addresses.
fn stack_words(process: &Process, mappings: &[Mapping], top: u64) -> Vec<u64> {
    let top = top / 8 * 8;
    // The main stack may have grown since the mappings were listed.
    let Some(stack) = mappings.iter().find(|mapping| top < mapping.range.end) else { return Vec::new() };
    let bytes = process.read_vec(top, (stack.range.end - top).min(MAX_STACK_BYTES) as usize).unwrap_or_default();
    bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).filter(|word| *word != 0).collect()
}
