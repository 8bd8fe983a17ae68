//! Counts from a profile instead of from the process.
//!
//! A profile may say anything. Counts and targets only steer choices, and the checker proves whatever is emitted. That
//! leaves the one thing for which live counts are trusted: that an address which ran is an instruction, and so may be
//! patched. Here that is established from the file's bytes alone: a `Sweep` of each function says which instructions
//! are proved, and no way into a function is taken from the profile.

use std::collections::{BTreeMap, BTreeSet};

use reopt_process::Sample;
use reopt_profile::{Location, ModuleId, Profile, SiteKind};
use reopt_rewrite::loops::{self, LoopCounts, PathCount};
use reopt_rewrite::{BlockCount, FunctionCounts, Refusal, Sweep};

use crate::counting::profiler::Counts;
use crate::error::{Error, Result};
use crate::optimizing::heat;
use crate::patching::images;
use crate::patching::modules::{Module, Modules};
use crate::patching::target::Target;

/// Counts are scaled down to this many bits, so that no sum of them overflows.
const COUNT_BITS: u32 = 36;
const MAX_FUNCTION_BYTES: u64 = 16 << 20;
/// Searching more code than this for references would outlast a short run.
const MAX_SEARCHED_BYTES: u64 = 16 << 20;
const MAX_PATHS: usize = 64;

/// Fails unless `profile` has counts, and was taken from the executable with this build ID.
pub(crate) fn check_build(profile: &Profile, pid: i32, build_id: &str) -> Result<()> {
    let refuse = |why: String| Err(Error::WrongProfile { pid, why });
    if !profile.modules().any(|(_, module)| module.blocks().values().any(|block| block.count > 0)) {
        return refuse("it has no counts, which `attach --save` and `record` without --samples-only take".into());
    }
    if profile.modules().any(|(_, module)| module.build_id() == build_id) {
        return Ok(());
    }
    let mains = profile.modules().filter(|(_, module)| module.is_main());
    let mains: Vec<_> = mains.map(|(_, module)| format!("{} ({})", module.build_id(), module.path())).collect();
    let theirs = if mains.is_empty() { "no executable".into() } else { format!("build ID {}", mains.join(", ")) };
    refuse(format!("it is of {}, and the process runs build ID {build_id}", theirs.escape_debug()))
}

/// Like `check_build`, for a process that is not under our control yet.
pub fn check_profile(profile: &Profile, pid: i32) -> Result<()> {
    check_build(profile, pid, &build_id_of(pid)?)
}

/// Of the process's executable.
pub fn build_id_of(pid: i32) -> Result<String> {
    let file = reopt_process::Process::open(pid)?.open_executable();
    let image = file.ok().and_then(|file| images::open(file).ok()).ok_or(Error::NotX86_64(pid))?;
    Ok(images::build_id(&image))
}

/// What the profile has counted in the modules that the process has, in the order of their addresses.
pub(crate) fn counts(target: &mut Target, profile: &Profile) -> Vec<Counts> {
    let places = places(&target.modules, profile, &mut target.notes);
    let highest = places.keys().flat_map(|&id| profile[id].blocks().values()).map(|block| block.count).max();
    let shift = (u64::BITS - highest.unwrap_or(0).leading_zeros()).saturating_sub(COUNT_BITS);
    let reader = Reader { profile, places, shift, limits: target.limits.loops };
    let mut all = BTreeMap::new();
    for (&id, &bias) in &reader.places {
        let ran = profile[id].blocks().iter().filter(|(_, block)| block.count > 0);
        let (mut done, mut taken) = (0, None);
        for at in ran.map(|(start, _)| start.wrapping_add(bias)) {
            let Some(module) = target.modules.at(at).filter(|m| at >= done && m.bias == bias) else { continue };
            let Some(range) = module.function_at(at) else { continue };
            done = range.end;
            let taken = taken.get_or_insert_with(|| addresses_taken(module));
            let is_read = taken.range(range.start + 1..range.end.max(range.start + 1)).next().is_some();
            match if is_read { Err(Refusal::MayHoldData) } else { sweep(&target.modules, range.start) } {
                Ok(sweep) => {
                    let counts = reader.function(id, &sweep);
                    all.insert(range.start, Counts { start: range.start, entries: Vec::new(), counts });
                    target.swept.insert(range.start, sweep);
                }
                Err(refusal) => target.skip(at, refusal, 0),
            }
        }
    }
    add_entries(target, &mut all);
    all.into_values().filter(|function| !function.counts.blocks.is_empty()).collect()
}

/// The starts of the functions that the profile has counts in, and of those that it shows to have been called.
pub(crate) fn reached(modules: &Modules, profile: &Profile) -> (BTreeSet<u64>, BTreeSet<u64>) {
    let places = places(modules, profile, &mut Vec::new());
    let start = |at: Location| Some(modules.function_at(at.address.wrapping_add(*places.get(&at.module)?)).ok()?.start);
    let ran = |&id: &ModuleId| {
        profile[id].blocks().iter().filter(|(_, block)| block.count > 0).map(move |(&at, _)| id.at(at))
    };
    let tallies = places.keys().flat_map(|&id| profile[id].sites().values()).flat_map(|site| &site.targets);
    let targets = tallies.flat_map(|tally| &tally.counts).filter(|(_, count)| **count > 0).map(|(to, _)| *to);
    (places.keys().flat_map(ran).filter_map(start).collect(), targets.filter_map(start).collect())
}

/// The share of `samples` that is in blocks which the profile has seen run.
pub(crate) fn share_counted(modules: &Modules, profile: &Profile, samples: &[Sample]) -> f64 {
    let places = places(modules, profile, &mut Vec::new());
    let is_counted = |sample: &&Sample| {
        let mut places = places.iter().filter(|(_, bias)| modules.at(sample.ip).is_some_and(|it| it.bias == **bias));
        places.any(|(id, &bias)| profile.execution_count(id.at(sample.ip.wrapping_sub(bias))) > Some(0))
    };
    samples.iter().filter(is_counted).count() as f64 / samples.len().max(1) as f64
}

/// The start of each module in which the profile has counts, and whose code may be copied.
pub(crate) fn counted_modules(modules: &Modules, profile: &Profile) -> Vec<u64> {
    let places = places(modules, profile, &mut Vec::new());
    let has_counts = |module: &&Module| {
        let mut theirs = places.iter().filter(|(_, bias)| **bias == module.bias).map(|(&id, _)| profile[id].blocks());
        module.refusal.is_none()
            && module.selected.allows_any()
            && theirs.any(|all| all.values().any(|it| it.count > 0))
    };
    modules.iter().filter(has_counts).map(|module| module.extent.start).collect()
}

/// The load bias of each of the profile's modules that is loaded.
fn places(modules: &Modules, profile: &Profile, notes: &mut Vec<String>) -> BTreeMap<ModuleId, u64> {
    let mut places = BTreeMap::new();
    for module in modules.iter() {
        let build_id = module.build_id();
        let is_namesake = |theirs: &reopt_profile::Module| {
            !theirs.blocks().is_empty() && theirs.path().rsplit('/').next() == Some(&module.name())
        };
        match profile.modules().find(|(_, theirs)| theirs.build_id() == build_id) {
            Some((id, _)) => _ = places.entry(id).or_insert(module.bias),
            None if profile.modules().any(|(_, theirs)| is_namesake(theirs)) => {
                notes.push(format!("leaving {} alone: the profile is of another build", module.name().escape_debug()));
            }
            None => {}
        }
    }
    places
}

/// The addresses in the module's code that any of its code takes or reads.
fn addresses_taken(module: &Module) -> BTreeSet<u64> {
    let small = module.text.iter().map(|text| &text.range).filter(|text| text.end - text.start <= MAX_SEARCHED_BYTES);
    let search = |text: &std::ops::Range<u64>| {
        let bytes = module.file_bytes(text.start, (text.end - text.start) as usize).unwrap_or_default();
        Sweep::references(text.start, &bytes, text)
    };
    small.flat_map(search).collect()
}

/// The functions that do `share` of the work in the least code, in the order of their addresses.
pub(crate) fn densest(counts: &[Counts], share: f64) -> Vec<&Counts> {
    let mut ranked: Vec<(f64, &Counts)> =
        counts.iter().map(|function| (heat::work(&function.counts), function)).collect();
    let density = |(work, function): &(f64, &Counts)| work / heat::size(&function.counts).max(1) as f64;
    ranked.sort_by_cached_key(|entry| std::cmp::Reverse(density(entry).to_bits()));
    let mut wanted = ranked.iter().map(|(work, _)| work).sum::<f64>() * share;
    let is_needed = |(work, _): &(f64, &Counts)| {
        wanted -= work;
        wanted + work > 0.0
    };
    let mut chosen: Vec<&Counts> = ranked.into_iter().take_while(is_needed).map(|(_, function)| function).collect();
    chosen.sort_unstable_by_key(|function| function.start);
    chosen
}

fn sweep(modules: &Modules, start: u64) -> std::result::Result<Sweep, Refusal> {
    let range = modules.function_at(start)?;
    let module = modules.at(start).ok_or(Refusal::NotInFile)?;
    let len = Some(range.end - range.start).filter(|&len| len <= MAX_FUNCTION_BYTES).ok_or(Refusal::TooLarge)?;
    let bytes = module.image.read(module.svma(start), len).ok_or(Refusal::UnreadableFile)?;
    let starts_function =
        |at| module.function_at(at).is_some_and(|it| it.start == at) || module.is_stub(at) && at % 8 == 0;
    let is_data =
        |at| module.extent.contains(&at) && !module.image.segment_at(module.svma(at)).is_some_and(|it| it.executable);
    Sweep::of(start, &bytes, &starts_function, &is_data).ok_or(Refusal::MayHoldData)
}

/// A function can be entered in the middle by a jump from another, as a `.cold` part and its parent enter each other.
fn add_entries(target: &Target, all: &mut BTreeMap<u64, Counts>) {
    let jumps = all.keys().filter_map(|start| target.swept.get(start)).flat_map(|sweep| &sweep.jumps_out);
    let is_instruction =
        |to: &u64| target.swept.range(..=to).next_back().is_some_and(|(_, it)| it.has_instruction_at(*to));
    let mut targets: Vec<u64> = jumps.map(|&(_, to)| to).filter(is_instruction).collect();
    targets.sort_unstable();
    targets.dedup();
    for to in targets {
        if let Some((_, function)) = all.range_mut(..to).next_back()
            && function.counts.blocks.iter().any(|block| block.range.contains(&to))
        {
            function.entries.push(to);
        }
    }
}

struct Reader<'a> {
    profile: &'a Profile,
    places: BTreeMap<ModuleId, u64>,
    shift: u32,
    limits: loops::Limits,
}

impl Reader<'_> {
    /// What ran keeps a count.
    fn scaled(&self, count: u64) -> u64 {
        (count >> self.shift).clamp(count.min(1), 1 << COUNT_BITS)
    }

    fn function(&self, id: ModuleId, sweep: &Sweep) -> FunctionCounts {
        let (module, bias, mut counts) = (&self.profile[id], self.places[&id], FunctionCounts::default());
        let (first, end) = (sweep.range.start.wrapping_sub(bias), sweep.range.end.wrapping_sub(bias));
        let (inside, loaded) = (first..end.max(first), |at: u64| at.wrapping_add(bias));
        for (&start, block) in module.blocks().range(inside.clone()) {
            if block.count > 0 && (start + 1..=end).contains(&block.end) && sweep.has_instruction_at(loaded(start)) {
                let branch = module.branches().range(start..block.end).next_back().map(|(_, branch)| branch);
                let taken = branch.filter(|branch| branch.fall_through == block.end).map_or(0, |branch| branch.taken);
                let (runs, taken) = (self.scaled(block.count), self.scaled(taken.min(block.count)));
                counts.blocks.push(BlockCount { range: loaded(start)..loaded(block.end), runs, taken });
            }
        }
        for (&at, site) in module.sites().range(inside.clone()) {
            if let (SiteKind::IndirectCall | SiteKind::IndirectJump, Some(tally)) = (site.kind, &site.targets) {
                // No target is reached more often than its site runs.
                let mut left = self.scaled(self.profile.execution_count(id.at(at)).unwrap_or(0));
                let target = |(to, &count): (&Location, &u64)| {
                    let count = self.scaled(count).min(left);
                    left -= count;
                    Some((to.address.wrapping_add(*self.places.get(&to.module)?), count)).filter(|_| count > 0)
                };
                counts.targets.insert(loaded(at), tally.counts.iter().filter_map(target).collect());
            }
        }
        for (&header, found) in module.loops().range(inside) {
            let bounded = |count: u64| count.min(1 << COUNT_BITS);
            let path = |(blocks, path): (&Vec<u64>, &reopt_profile::LoopPath)| PathCount {
                value: path.value,
                blocks: blocks.iter().copied().map(loaded).collect(),
                count: bounded(path.count),
            };
            let mut paths: Vec<PathCount> = found.paths.iter().map(path).collect();
            paths.retain(|path| path.blocks.first() == Some(&loaded(header)));
            paths.sort_by_key(|path| std::cmp::Reverse(path.count));
            paths.truncate(MAX_PATHS);
            let (iterations, exits) = (bounded(found.iterations), bounded(found.exits));
            let found = LoopCounts { header: loaded(header), iterations, exits, paths, traced: 0 };
            let traced = loops::choose(&found, &self.limits).ok().filter(|_| self.limits.iterations > 0);
            counts.loops.extend(traced.map(|traced| LoopCounts { traced, ..found }));
        }
        counts
    }
}
