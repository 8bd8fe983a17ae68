//! Having emitted code checked before it is installed. A function whose copy fails is left alone from then on.

use reopt_check::{Candidate, Hint, HintKind, Source, Verified, World};
use reopt_rewrite::{Fragment, Function, Program, Refusal, SpanKind};

use crate::error::{Error, Result};
use crate::patching::arena::Region;
use crate::patching::pacing::Pauses;
use crate::patching::target::Target;

const MAX_INSTRUCTION_LEN: u64 = 15;

/// How a fragment is connected to other code of ours. Pairs are an original address and the address that stands for it.
#[derive(Default)]
pub(crate) struct Links<'a> {
    /// Ways in, besides those in its spans.
    pub entries: &'a [(u64, u64)],
    pub landings: &'a [(u64, u64)],
    /// Ways into checked code that it may take, sorted by the second address.
    pub exits: &'a [(u64, u64)],
    /// For stubs that stand in for one instruction: where each may go back to.
    pub detours: &'a [(u64, u64)],
    /// Where its slots are, and the original address behind each.
    pub slots_at: u64,
    pub slots: &'a [u64],
    /// Counters that have been handed out but not yet taken from the arena.
    pub new_counters: std::ops::Range<u64>,
    /// It counts callers and receivers.
    pub observes: bool,
}

/// `None` unless `fragment` is a true copy of `functions`, and then at least one of them has now `failed_check`.
pub(crate) fn check<'a>(
    target: &mut Target,
    arena: usize,
    fragment: &Fragment,
    functions: impl IntoIterator<Item = &'a Function>,
    links: &Links,
) -> Result<Option<Verified>> {
    let sources: Vec<_> = functions.into_iter().map(|f| Source { frame: &f.frame, bytes: &f.bytes }).collect();
    target.rely_on(sources.iter().map(|source| source.frame.range.start))?;
    for Source { frame, bytes } in &sources {
        target.modules.at(frame.range.start).inspect(|it| target.originals.add(it, frame.range.start, bytes));
    }
    let data = target.cache.arenas[arena].used(Region::Data, 1);
    // The tables are made again for wherever they end up, and differ only in their own addresses.
    let candidate = candidate(fragment, target.cache.arenas[arena].room(Region::Counting).start, links)?;
    let mut world = Surroundings { target, pauses: Pauses(Ok(())), data, links };
    let checked = reopt_check::check(&candidate, &sources, &mut world);
    world.pauses.0?;
    let faults = match checked {
        Ok(verified) => return Ok(Some(verified)),
        Err(faults) => faults,
    };
    // The checker reads slots and tables from the target, so nothing can be proved once that has gone.
    if !target.process.is_alive() {
        return Err(reopt_process::ProcessError::Gone.into());
    }
    for fault in &faults {
        let starts = sources.iter().map(|source| source.frame.range.start);
        for start in starts.filter(|&start| fault.function.is_none_or(|blamed| blamed == start)) {
            target.skipped.entry(start).or_insert((Refusal::FailedCheck, 0)).0 = Refusal::FailedCheck;
        }
    }
    if let Some(fault) = faults.first() {
        let module = fault.function.and_then(|start| Some((target.modules.at(start)?, start)));
        let place = module.map_or("a batch of functions".to_owned(), |(module, start)| {
            format!("{}+{:#x} (loaded at {start:#x})", module.name(), module.svma(start).0)
        });
        let others = if faults.len() > 1 { format!(" and {} more", faults.len() - 1) } else { String::new() };
        target.notes.push(format!("this is a bug in reopt: leaving {place}{others} alone, because {fault}"));
    }
    // With no function to drop, another try would fail the same way.
    match faults.first().filter(|_| sources.is_empty()) {
        Some(fault) => Err(Error::FailedCheck(*fault)),
        None => Ok(None),
    }
}

fn candidate(fragment: &Fragment, tables_at: u64, links: &Links) -> Result<Candidate> {
    let metadata = fragment.metadata(tables_at)?;
    let hints = fragment.spans.iter().map(|span| Hint {
        offset: span.offset,
        original: span.original,
        kind: match span.kind {
            SpanKind::Copied => HintKind::Copied,
            SpanKind::Stands => HintKind::Stands,
            SpanKind::Call => HintKind::Call,
            SpanKind::Return => HintKind::Return,
            SpanKind::Probe { .. } => HintKind::Own,
            SpanKind::Leaf => HintKind::Leaf,
            SpanKind::Unpushed => HintKind::Unpushed,
        },
        is_entry: span.is_entry,
        is_carried: span.is_carried,
        function: fragment.frames[span.frame as usize].range.start,
    });
    Ok(Candidate {
        base: fragment.base,
        bytes: fragment.bytes.clone(),
        code_len: fragment.code_len,
        hints: hints.collect(),
        entries: links.entries.to_vec(),
        landings: links.landings.to_vec(),
        detours: links.detours.to_vec(),
        observes: links.observes,
        tables: metadata.bytes,
        tables_at,
        eh_frame_hdr: metadata.eh_frame_hdr,
    })
}

struct Surroundings<'a> {
    target: &'a mut Target,
    pauses: Pauses,
    data: rangemap::RangeSet<u64>,
    links: &'a Links<'a>,
}

impl World for Surroundings<'_> {
    fn code(&mut self, at: u64) -> Option<Vec<u8>> {
        let module = self.target.modules.at(at).filter(|module| module.has_code_at(at))?;
        module.image.read(module.svma(at), MAX_INSTRUCTION_LEN)
    }

    fn constant(&mut self, at: u64, len: usize) -> Option<u64> {
        let bytes = self.target.code().constant(at, len).filter(|bytes| bytes.len() == len)?;
        Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn is_trigger(&self, at: u64) -> bool {
        self.target.modules.at(at).is_some_and(|module| module.trigger == Some(at))
    }

    fn is_scratch(&self, at: u64) -> bool {
        self.data.contains(&at) || self.links.new_counters.contains(&at)
    }

    fn link(&self, at: u64) -> Option<u64> {
        let offset = at.checked_sub(self.links.slots_at).filter(|offset| offset.is_multiple_of(8))?;
        self.links.slots.get(offset as usize / 8).copied()
    }

    fn stands_for(&self, at: u64) -> Option<u64> {
        let index = self.links.exits.binary_search_by_key(&at, |&(_, at)| at).ok()?;
        Some(self.links.exits[index].0)
    }

    fn pause(&mut self) {
        self.pauses.pause(self.target);
    }
}
