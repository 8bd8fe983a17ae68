//! Turns counts by address into counts by line or by pseudo-probe, with the conventions of `llvm-profgen`.

use anyhow::{Result, ensure};
use iced_x86::Instruction;
use reopt_profile::{Kind, Location, ModuleId, Tally};

use super::{Context, Key, Samples, TextProfile, context};
use crate::symbols::{Binary, Dwarf, Probe, ProbeKind, Probes, Symbols, canonical};
use crate::{add, counts, sum};

/// Probe 1 is a function's first block.
const ENTRY_PROBE: u64 = 1;

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// Name records by calling context.
    pub contexts: bool,
    /// Write receiver types, which older LLVM versions misread.
    pub vtables: bool,
}

/// One function of the chain that an instruction was inlined through, and the place in it that leads on.
pub(super) struct Step {
    pub function: String,
    pub key: Key,
    checksum: Option<u64>,
}

enum Keys<'a> {
    Lines(&'a Dwarf),
    Probes(Probes),
}

pub(super) struct Generator<'a> {
    pub symbols: &'a Symbols<'a>,
    pub id: ModuleId,
    pub binary: &'a Binary,
    keys: Keys<'a>,
    options: Options,
}

/// The LLVM profile of one module.
pub fn generate<'a>(symbols: &'a Symbols<'a>, id: ModuleId, options: Options) -> Result<TextProfile> {
    let (profile, binary) = (symbols.profile, symbols.binary(id)?);
    let keys = match binary.probes()? {
        Some(probes) => Keys::Probes(probes),
        None => Keys::Lines(symbols.dwarf(id)?),
    };
    let generator = Generator { symbols, id, binary, keys, options };
    let samples = counts::samples(profile);
    let mut flat = TextProfile::default();
    for range in counts::functions(profile, id, binary) {
        if counts::weight(profile, &samples, id, range.clone()) > 0 {
            let mut instructions = counts::instructions(profile, id, binary, range);
            if profile.kind != Kind::Instrumented {
                counts::spread_over_blocks(&mut instructions);
            }
            generator.add_function(&mut flat, &instructions)?;
        }
    }
    let name = symbols.module_name(id);
    ensure!(!flat.records.is_empty(), "no code of {name} that has debug information ran; is --module right?");
    flat.records.values_mut().for_each(cover_targets);
    if options.contexts { context::split(&generator, &flat) } else { Ok(flat) }
}

/// A line that several calls share ran at least as often as they did together.
fn cover_targets(samples: &mut Samples) {
    for line in samples.lines.values_mut() {
        line.count = line.count.max(sum(line.targets.values().copied()));
    }
    samples.inlined.values_mut().for_each(cover_targets);
}

/// The record that `steps` lead to, and the key in it. `total` is added to every record on the way.
fn descend<'a>(profile: &'a mut TextProfile, steps: &[Step], total: u64) -> Option<(&'a mut Samples, Key)> {
    let mut samples = profile.records.entry(Context::flat(&steps.first()?.function)).or_default();
    for (index, step) in steps.iter().enumerate() {
        if index > 0 {
            samples = samples.inlined.entry((steps[index - 1].key, step.function.clone())).or_default();
        }
        add(&mut samples.total, total);
        samples.checksum = step.checksum;
    }
    Some((samples, steps.last()?.key))
}

impl Generator<'_> {
    fn add_function(&self, flat: &mut TextProfile, instructions: &[(Instruction, Option<u64>)]) -> Result<()> {
        let profile = self.symbols.profile;
        let mut outermost = None;
        for (instruction, count) in instructions {
            let at = self.id.at(instruction.ip());
            // Code of a counted function that no block covers was never reached through its copy.
            let count = count.unwrap_or(0);
            let function = match &self.keys {
                Keys::Lines(dwarf) => self.add_line(flat, dwarf, instruction, count)?,
                Keys::Probes(probes) => add_probes(flat, probes, at.address, count),
            };
            outermost = outermost.or(function);
            if let Some(site) = profile[self.id].sites().get(&at.address) {
                let targets = self.named(site.targets.as_ref(), |target| self.callee(at, target));
                let receivers = site.receivers.as_ref().filter(|_| self.options.vtables);
                let vtables = self.named(receivers, |at| self.symbols.binary(at.module).ok()?.vtable_name(at.address));
                if !(targets.is_empty() && vtables.is_empty())
                    && let Some((samples, key)) = descend(flat, &self.call_steps(at.address)?, 0)
                {
                    for (name, count) in targets {
                        add(samples.lines.entry(key).or_default().targets.entry(name).or_default(), count);
                    }
                    for (name, count) in vtables {
                        add(samples.vtables.entry(key).or_default().entry(name).or_default(), count);
                    }
                }
            }
        }
        if let (Some(function), Some((first, count))) = (outermost, instructions.first())
            && self.is_entry(self.id.at(first.ip()))
            && matches!(self.keys, Keys::Lines(_))
        {
            let entries = profile.entry_count(self.id.at(first.ip())).or(*count).unwrap_or(0);
            add(&mut flat.records.entry(Context::flat(&function)).or_default().head, entries);
        }
        Ok(())
    }

    fn named(&self, tally: Option<&Tally>, name: impl Fn(Location) -> Option<String>) -> Vec<(String, u64)> {
        let seen = tally.into_iter().flat_map(|tally| &tally.counts).filter(|(_, count)| **count > 0);
        seen.filter_map(|(at, count)| Some((name(*at)?, *count))).collect()
    }

    /// Adds an instruction to its line, and returns the function that it is in.
    fn add_line(&self, flat: &mut TextProfile, dwarf: &Dwarf, at: &Instruction, count: u64) -> Result<Option<String>> {
        let (steps, duplication) = self.line_steps(dwarf, at.ip())?;
        // LLVM's inlining thresholds are tuned to totals that count bytes executed.
        if let Some((samples, key)) = descend(flat, &steps, count.saturating_mul(at.len() as u64)) {
            let line = samples.lines.entry(key).or_default();
            line.count = line.count.max(count.saturating_mul(duplication));
        }
        Ok(steps.into_iter().next().map(|step| step.function))
    }

    /// Where `address` is in the source, and how many copies of that code one execution stands for.
    fn line_steps(&self, dwarf: &Dwarf, address: u64) -> Result<(Vec<Step>, u64)> {
        let frames = dwarf.frames(address)?;
        let steps = frames.iter().enumerate().map(|(depth, frame)| {
            // GCC gives a static C++ function no linkage name.
            let unmangled = depth == 0 && frame.function.linkage_name.is_none();
            let symbol = self.binary.function_name(address).filter(|name| unmangled && name.starts_with("_Z"));
            let offset = frame.position.line.wrapping_sub(frame.function.line.unwrap_or(0)) as u16;
            Step {
                function: canonical(symbol.as_deref().unwrap_or(frame.function.mangled())).to_owned(),
                key: Key(offset.into(), decode_discriminator(frame.position.discriminator).0),
                checksum: None,
            }
        });
        let steps: Vec<_> = steps.collect();
        let duplication = frames.last().map_or(1, |leaf| decode_discriminator(leaf.position.discriminator).1);
        Ok((if steps.iter().any(|step| step.function.is_empty()) { Vec::new() } else { steps }, duplication.into()))
    }

    /// Where the call at `address` is in the source. Empty if that is unknown.
    pub(super) fn call_steps(&self, address: u64) -> Result<Vec<Step>> {
        Ok(match &self.keys {
            Keys::Lines(dwarf) => self.line_steps(dwarf, address)?.0,
            Keys::Probes(probes) => {
                let here = probes.by_address.get(&address).into_iter().flatten();
                let mut calls = here.filter(|probe| probe.kind == ProbeKind::Call);
                calls.next().map(|probe| probe_steps(probes, probe)).unwrap_or_default()
            }
        })
    }

    /// Whether a function starts at `at`, rather than a fragment that was split from one.
    fn is_entry(&self, at: Location) -> bool {
        let Ok(binary) = self.symbols.binary(at.module) else { return false };
        match binary.symbol(at.address) {
            Some((start, symbol)) => {
                start == at.address
                    && !symbol.names.iter().any(|name| name.contains(".cold") || name.contains(".__part."))
            }
            None => binary.function_name(at.address).is_some(),
        }
    }

    /// The function that a call or jump at `site` enters by going to `target`.
    pub(super) fn callee(&self, site: Location, target: Location) -> Option<String> {
        let is_call = self.symbols.profile[site.module].sites().get(&site.address).is_none_or(|s| s.kind.is_call());
        let is_loop =
            !is_call && site.module == target.module && self.symbols.function_start(site) == Some(target.address);
        (!is_loop && self.is_entry(target)).then(|| self.function(target))?
    }

    /// The name that the compiler knew the function at `at` by. Of several aliases, debug information tells which.
    pub(super) fn function(&self, at: Location) -> Option<String> {
        let binary = self.symbols.binary(at.module).ok()?;
        let aliases = binary.symbol(at.address).map(|(_, symbol)| &symbol.names).filter(|names| names.len() > 1);
        let declared = aliases.filter(|_| at.module == self.id).and_then(|names| {
            let frames = self.symbols.frames(at);
            names.iter().find(|name| frames.first().is_some_and(|frame| frame.function.mangled() == *name)).cloned()
        });
        declared.or_else(|| binary.function_name(at.address)).map(|name| canonical(&name).to_owned())
    }
}

fn probe_steps(probes: &Probes, probe: &Probe) -> Vec<Step> {
    let frames = probes.frames(probe);
    let last = frames.len() - 1;
    let steps = frames.into_iter().enumerate().map(|(depth, (descriptor, index))| Step {
        function: canonical(&descriptor.name).to_owned(),
        key: Key((index as u16).into(), if depth == last { probe.discriminator as u32 } else { 0 }),
        checksum: Some(descriptor.checksum),
    });
    steps.collect()
}

/// Adds an instruction to the probes at its address, and returns the function that they are in.
fn add_probes(flat: &mut TextProfile, probes: &Probes, address: u64, count: u64) -> Option<String> {
    let mut function = None;
    for probe in probes.by_address.get(&address)? {
        let steps = probe_steps(probes, probe);
        let (samples, key) = descend(flat, &steps, count)?;
        add(&mut samples.lines.entry(key).or_default().count, count);
        if probe.index == ENTRY_PROBE {
            add(&mut samples.head, count);
        }
        function = steps.into_iter().next().map(|step| step.function);
    }
    function
}

/// Splits an LLVM discriminator into its base and its duplication factor.
fn decode_discriminator(encoded: u64) -> (u32, u32) {
    // A component is a single set bit for zero, or else 7 or 14 bits, as bit 6 says.
    let component = |bits: u32| match (bits & 1 != 0, bits & 0x40 != 0) {
        (true, _) => (0, bits >> 1),
        (false, false) => (bits >> 1 & 0x1f, bits >> 7),
        (false, true) => (bits >> 2 & 0xfe0 | bits >> 1 & 0x1f, bits >> 14),
    };
    let (base, rest) = component(encoded as u32);
    (base, component(rest).0.max(1))
}
