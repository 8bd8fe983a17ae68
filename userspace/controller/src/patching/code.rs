//! Reading functions out of the target, and answering the decoder's questions about the rest of the process.

use std::collections::hash_map::Entry;

use reopt_image::{Frame, Row};
use reopt_process::{Process, ProcessError};
use reopt_rewrite::{Callee, CalleeSummary, Function, Program, Refusal, decode, return_address, stub_slot};
use rustc_hash::FxHashMap;

use crate::patching::modules::{Module, Modules};
use crate::patching::patcher::Patcher;
use crate::patching::{personalities, rseq};

const MAX_FUNCTION_BYTES: u64 = 16 << 20;
/// A function to be hooked that has no unwind entry is a stub of at most this length.
pub(crate) const STUB_BYTES: u64 = 16;
/// How far a chain of stubs or tail calls is followed.
const MAX_DEPTH: u8 = 6;
/// Known by name, because a lazily bound slot does not yet show their code.
const LOOK_AT_CALLER: [&str; 12] = [
    "dlopen",
    "dlmopen",
    "dlsym",
    "dlvsym",
    "dl_iterate_phdr",
    "setjmp",
    "_setjmp",
    "__sigsetjmp",
    "vfork",
    "__vfork",
    "getcontext",
    "swapcontext",
];

/// What has been learned about call targets. Valid until a module goes.
#[derive(Default)]
pub(crate) struct Callees {
    known: FxHashMap<u64, Callee>,
    /// By their starts, the functions that are entered in the middle. The halves of a split one are so at hundreds of places.
    entered_within: FxHashMap<u64, Frame>,
}

impl Callees {
    pub fn clear(&mut self) {
        *self = Self::default();
    }
}

pub(crate) struct Code<'a> {
    pub process: &'a Process,
    pub modules: &'a mut Modules,
    pub patcher: &'a Patcher,
    pub callees: &'a mut Callees,
    pub may_copy_calls: bool,
}

impl Code<'_> {
    /// Decodes the function that holds `at`, if it is safe to copy.
    pub fn copyable(&mut self, at: u64, entries: &[u64]) -> Result<Function, Refusal> {
        let range = self.modules.function_at(at)?;
        let module = self.modules.at(at).ok_or(Refusal::NotInFile)?;
        if module.trigger.is_some_and(|trigger| range.contains(&trigger)) {
            return Err(Refusal::Trigger);
        }
        if module.findings.system_calls.iter().any(|call| range.contains(&call.at.loaded(module.bias))) {
            return Err(Refusal::Watched);
        }
        let sequences = module.restartable_sequences.get_or_init(|| rseq::sequences(self.process, module));
        if sequences.iter().any(|sequence| sequence.start < range.end && range.start < sequence.end) {
            return Err(Refusal::RestartableSequence);
        }
        let function = self.function(at, entries)?;
        if function.frame.personality.is_some_and(|it| !personalities::is_tested(self.process, self.modules, it)) {
            return Err(Refusal::Personality);
        }
        if CalleeSummary::of(&function.frame, &function.bytes).touches_return_address {
            return Err(Refusal::LooksAtCaller);
        }
        Ok(function)
    }

    /// Decodes the function that holds `at`, once its memory is seen to match its file but for our own patches.
    pub fn function(&mut self, at: u64, entries: &[u64]) -> Result<Function, Refusal> {
        let range = self.modules.any_function_at(at)?;
        let module = self.modules.at(at).ok_or(Refusal::NotInFile)?;
        if range.end - range.start > MAX_FUNCTION_BYTES {
            return Err(Refusal::TooLarge);
        }
        let frame = module.image.frame(module.svma(at), module.bias).map_err(|_| Refusal::UnwindData)?;
        self.decode(frame, entries)
    }

    /// Like `function`, for one that is only to be hooked.
    pub fn for_hook(&mut self, start: u64) -> Result<Function, Refusal> {
        match self.function(start, &[]) {
            Err(Refusal::NoUnwindEntry) => self.decode(Frame::leaf(start..start + STUB_BYTES), &[]),
            Err(Refusal::Rewritten) => {
                let frame = self.modules.at(start).and_then(|it| it.image.frame(it.svma(start), it.bias).ok());
                self.decode(frame.ok_or(Refusal::Rewritten)?, &[])
            }
            decoded => decoded,
        }
    }

    fn decode(&mut self, frame: Frame, entries: &[u64]) -> Result<Function, Refusal> {
        let range = frame.range.clone();
        let module = self.modules.at(range.start).ok_or(Refusal::NotInFile)?;
        let bytes =
            module.image.read(module.svma(range.start), range.end - range.start).ok_or(Refusal::UnreadableFile)?;
        let mut memory = match self.process.read_vec(range.start, bytes.len()) {
            // Nothing can be installed any more, but what was counted can still be written down.
            Err(ProcessError::Gone) => bytes.clone(),
            read => read.map_err(|_| Refusal::Modified)?,
        };
        self.patcher.hide_patches(range.start, &mut memory);
        module.hide_redirected_calls(range.start, &mut memory);
        if memory != bytes {
            return Err(Refusal::Modified);
        }
        decode(frame, bytes, entries, self)
    }

    fn resolve(&mut self, target: u64, depth: u8) -> Callee {
        if let Some(callee) = self.callees.known.get(&target) {
            return *callee;
        }
        let unknown = Callee { address: target, looks_at_caller: true, ..Callee::default() };
        let Some(module) = self.modules.at(target).filter(|module| depth < MAX_DEPTH && !module.is_remapped(target))
        else {
            return unknown;
        };
        if module.trigger == Some(target) {
            return Callee { address: target, is_trigger: true, ..Callee::default() };
        }
        // Calls to it are redirected where they stand.
        if module.findings.unwinder.services.iter().any(|&(_, start)| start == module.svma(target)) {
            return unknown;
        }
        let head = module.image.read(module.svma(target), 16).unwrap_or_default();
        if let Some(slot) = stub_slot(&head, target)
            && let Some(name) = module.image.loader_slot(module.svma(slot))
        {
            let unbound = Callee { looks_at_caller: LOOK_AT_CALLER.contains(&name), ..unknown };
            // Only a bound stub is remembered, since the loader may bind the other at any time.
            let Some(bound) = self.through_slot(slot, depth + 1) else { return unbound };
            self.callees.known.insert(target, bound);
            return bound;
        }
        let start = module.function_at(target).map(|function| function.start);
        if let Some(start) = start.filter(|&start| start != target) {
            let frame = match self.callees.entered_within.entry(start) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => match module.image.frame(module.svma(start), module.bias) {
                    Ok(frame) => new.insert(frame),
                    Err(_) => return unknown,
                },
            };
            let unusual_entry = frame.row_at(target).cfa != Row::at_entry().cfa;
            let callee =
                Callee { unusual_entry, looks_at_caller: self.resolve(start, depth).looks_at_caller, ..unknown };
            self.callees.known.insert(target, callee);
            return callee;
        }
        let Some((summary, mut callee)) = summarize(module, target) else { return unknown };
        let is_frameless = start.is_none();
        // Recorded early, so that a cycle of tail calls ends.
        self.callees.known.insert(target, callee);
        for next in summary.tail_calls {
            // After a call that never returns, compilers leave jumps to the padding beyond a function.
            let is_code = self
                .modules
                .at(next)
                .is_some_and(|module| module.function_at(next).is_some() || module.is_stub(next) || is_frameless);
            callee.looks_at_caller |= is_code && depth + 1 < MAX_DEPTH && self.resolve(next, depth + 1).looks_at_caller;
        }
        for slot in summary.tail_slots {
            callee.looks_at_caller |= self.through_slot(slot, depth).is_some_and(|next| next.looks_at_caller);
        }
        self.callees.known.insert(target, callee);
        callee
    }

    /// The loader keeps a library loaded for as long as another is bound to it, so such a binding cannot go stale.
    fn through_slot(&mut self, slot: u64, depth: u8) -> Option<Callee> {
        let module = self.modules.at(slot)?;
        let by_name = LOOK_AT_CALLER.contains(&module.image.loader_slot(module.svma(slot))?);
        let value = self.process.read_u64(slot).ok()?;
        // Until a lazy slot is bound it points into the PLT.
        match self.modules.any_function_at(value) {
            Ok(function) if function.start == value => {}
            Err(Refusal::NoUnwindEntry) if !module.extent.contains(&value) => {}
            _ => return None,
        }
        self.modules.at_mut(slot)?.bind(slot, value).then_some(())?;
        let mut callee = self.resolve(value, depth.min(MAX_DEPTH - 1));
        let writable = self.constant(slot, 8).is_none().then_some(slot);
        // A guard tests one slot, and only shows that it leads to `value`.
        if callee.slot.is_some() || (writable.is_some() && (callee.address != value || callee.is_trigger)) {
            callee = Callee { address: value, kills_flags: false, is_trigger: false, ..callee };
        }
        Some(Callee { looks_at_caller: callee.looks_at_caller || by_name, slot: writable, ..callee })
    }
}

/// For the start of a function, or for code with no unwind entry.
fn summarize(module: &Module, target: u64) -> Option<(CalleeSummary, Callee)> {
    let callee = |summary: &CalleeSummary| Callee {
        address: target,
        looks_at_caller: summary.touches_return_address,
        ..Callee::default()
    };
    if module.function_at(target).is_none() {
        let summary = return_address::summary_without_frame(&module.image, module.svma(target), module.bias)?;
        return Some((summary.clone(), callee(&summary))).filter(|_| module.has_code_at(target));
    }
    let frame = module.image.frame(module.svma(target), module.bias).ok()?;
    let len = (frame.range.end - frame.range.start).min(MAX_FUNCTION_BYTES);
    let summary = CalleeSummary::of(&frame, &module.image.read(module.svma(frame.range.start), len)?);
    let is_whole = !module.is_remapped(frame.range.end - 1);
    let callee = Callee {
        kills_flags: summary.kills_flags && is_whole,
        unusual_entry: frame.row_at(target).cfa != Row::at_entry().cfa,
        ..callee(&summary)
    };
    Some((summary, callee))
}

impl Program for Code<'_> {
    fn callee(&mut self, target: u64) -> Callee {
        self.resolve(target, 0)
    }

    fn bound(&mut self, slot: u64) -> Option<Callee> {
        self.through_slot(slot, 0)
    }

    fn constant(&mut self, at: u64, len: usize) -> Option<Vec<u8>> {
        let module = self.modules.at(at)?;
        let (here, segment) = (module.svma(at), module.image.segment_at(module.svma(at))?);
        let end = match &module.image.relro {
            // A hooking library leaves a page writable, and some static programs never protect theirs.
            _ if self.modules.is_writable(at) => return None,
            Some(relro) if relro.contains(&here) => relro.end.0,
            _ if !segment.writable => segment.start.0.saturating_add(segment.file_size),
            _ => return None,
        };
        let (len, process) = (len.min((end - here.0) as usize), self.process);
        // Another library may have its place just now, and be gone again before any swap.
        match segment.writable {
            _ if module.permanent => process.read_vec(at, len).ok(),
            false => {
                module.image.read(here, len as u64).filter(|file| process.read_vec(at, len).is_ok_and(|it| it == *file))
            }
            true => self.modules.at_mut(at)?.read_and_bind(process, at, len),
        }
    }

    fn reaches(&self, from: u64, at: u64) -> bool {
        // Arenas are placed with room to spare, and compilers do form addresses just outside an object.
        const SLACK: u64 = 1 << 20;
        let near =
            |module: &Module| (module.extent.start.saturating_sub(SLACK)..module.extent.end + SLACK).contains(&at);
        self.modules.at(from).is_some_and(near)
    }

    fn unloadable(&self, at: u64) -> Option<usize> {
        self.modules.at(at).filter(|module| !module.permanent).map(|module| module.id)
    }

    fn may_copy_calls(&self) -> bool {
        self.may_copy_calls
    }

    fn may_copy_indirect_call(&mut self, from: u64) -> bool {
        let computes = |module: &Module| {
            *module
                .findings
                .computes_with_return_address
                .get_or_init(|| return_address::any_computes_with_it(&module.image, &mut || {}))
        };
        self.may_copy_calls && !self.modules.at(from).is_some_and(computes)
    }
}
