//! The ELF files that a process has loaded: where they are, whether they can go away, and whether we may touch them.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use reopt_image::{Image, Svma};
use reopt_process::{Backing, Mapping, PAGE, Process, STUB_LEN};
use reopt_rewrite::Refusal;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::Result;
use crate::patching::images::{self, Findings};
use crate::patching::mappings::{is_listed, meeting};
use crate::patching::runtimes::Verdict;
use crate::patching::selection::{Selected, Selection};
use crate::patching::spare::Spare;

pub(crate) struct Module {
    /// Never reused within one run.
    pub id: usize,
    pub path: PathBuf,
    pub image: Arc<Image>,
    pub bias: u64,
    pub extent: Range<u64>,
    pub text: Vec<Mapping>,
    pub refusal: Option<Refusal>,
    pub findings: Arc<Findings>,
    /// Its ways to the functions that unwinders need lead to our wrappers.
    pub is_hooked: bool,
    /// Its system calls have their tripwires.
    pub is_wired: bool,
    /// It has patches, or copies have been made of its code.
    pub is_relied_on: bool,
    /// Those copies may not be used, so it counts as changed.
    pub is_outdated: bool,
    pub selected: Selected,
    /// Found when first needed.
    pub restartable_sequences: OnceLock<Vec<Range<u64>>>,
    pub is_main: bool,
    /// Loaded at start-up, so it is never unloaded.
    pub permanent: bool,
    /// The address of its `llvm_first_trigger`.
    pub trigger: Option<u64>,
    /// Its `reopt_cache_space`.
    pub cache_space: Option<Range<u64>>,
    /// The loader's slots that copies were bound through, with their values. If it can be unloaded, these include the
    /// relocated constants that were read.
    pub bindings: BTreeMap<u64, u64>,
}

impl Module {
    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn svma(&self, at: u64) -> Svma {
        Svma::from_loaded(at, self.bias)
    }

    pub fn loaded(&self, range: Range<Svma>) -> Range<u64> {
        range.start.loaded(self.bias)..range.end.loaded(self.bias)
    }

    pub fn has_code_at(&self, at: u64) -> bool {
        self.text.iter().any(|mapping| mapping.range.contains(&at)) && !self.lends(at)
    }

    /// Whether `at` is in the space that it keeps for our code.
    pub fn lends(&self, at: u64) -> bool {
        self.cache_space.as_ref().is_some_and(|space| space.contains(&at))
    }

    pub fn function_at(&self, at: u64) -> Option<Range<u64>> {
        self.image.function_at(self.svma(at)).map(|range| self.loaded(range))
    }

    pub fn is_stub(&self, at: u64) -> bool {
        let holds = |name: &&str| self.image.section(name).is_some_and(|range| range.contains(&self.svma(at)));
        [".plt", ".plt.got", ".plt.sec"].iter().any(holds)
    }

    pub fn symbol(&self, name: &str) -> Option<u64> {
        self.image.symbol_named(name).map(|symbol| symbol.start.loaded(self.bias))
    }

    /// What the file has where `at` is mapped, padding included.
    pub fn file_bytes(&self, at: u64, len: usize) -> Option<Vec<u8>> {
        let mapping = self.text.iter().find(|mapping| mapping.range.contains(&at))?;
        let mut bytes = self.image.read_file(mapping.file_offset + (at - mapping.range.start), len)?;
        // Past the end of the file a mapping holds zeros.
        bytes.resize(len, 0);
        Some(bytes)
    }

    /// Whether it is still the library that our copies were made from, bound to the same others.
    pub fn is_unchanged(&self, process: &Process, mappings: &[Mapping]) -> bool {
        let is_mapped = || self.text.iter().all(|mapping| is_listed(mappings, mapping));
        !self.is_outdated && is_mapped() && self.has_its_bindings(process)
    }

    /// The whole pages of its code, of its read-only data, and of what the loader makes read-only.
    pub fn constant_parts(&self) -> impl Iterator<Item = Range<u64>> {
        let fixed = self.image.segments.iter().filter(|segment| !segment.writable);
        let fixed = fixed.map(|it| self.loaded(it.start..Svma(it.start.0.saturating_add(it.memory_size))));
        let fixed = fixed.map(|range| range.start..range.end.saturating_add(PAGE - 1));
        let relro = self.image.relro.clone().map(|relro| self.loaded(relro));
        fixed.chain(relro).map(|it| it.start / PAGE * PAGE..it.end / PAGE * PAGE).filter(|pages| !pages.is_empty())
    }

    /// The start of each stretch of them that is writable.
    pub fn writable_constants(&self, mappings: &[Mapping]) -> Vec<u64> {
        let within = |part: Range<u64>| {
            let writable = meeting(mappings, part.clone()).iter().filter(|mapping| mapping.writable);
            writable.map(move |mapping| mapping.range.start.max(part.start))
        };
        self.constant_parts().flat_map(within).collect()
    }

    /// The same, quickly enough for a stop.
    pub fn is_still_loaded(&self, process: &Process) -> bool {
        self.text.iter().all(|mapping| process.still_maps(mapping, self.image.file())) && self.has_its_bindings(process)
    }

    /// Fails if it can be unloaded and the slot had another value before. One of the two may be another library's.
    pub fn bind(&mut self, slot: u64, value: u64) -> bool {
        let bound = self.bindings.entry(slot).or_insert(value);
        if self.permanent {
            *bound = value;
        }
        *bound == value
    }

    /// Binds each word that holds any of the bytes.
    pub fn read_and_bind(&mut self, process: &Process, at: u64, len: usize) -> Option<Vec<u8>> {
        let skipped = at as usize % 8;
        let bytes = process.read_vec(at - at % 8, (skipped + len).next_multiple_of(8)).ok()?;
        let mut words = (at - at % 8..).step_by(8).zip(bytes.as_chunks().0);
        words.all(|(slot, word)| self.bind(slot, u64::from_le_bytes(*word))).then(|| bytes[skipped..][..len].to_vec())
    }

    pub fn has_its_bindings(&self, process: &Process) -> bool {
        are_bound(process, &self.bindings)
    }

    /// Until the loader has relocated it, what looks like a constant may still change.
    pub fn is_relocated(&self, mappings: &[Mapping]) -> bool {
        let Some(relro) = self.image.relro.clone().map(|relro| self.loaded(relro)) else { return true };
        let last_page = (relro.end / PAGE * PAGE).wrapping_sub(PAGE);
        let is_sealed = meeting(mappings, last_page..last_page.saturating_add(1)).iter().any(|it| !it.writable);
        is_sealed || last_page < relro.start / PAGE * PAGE
    }

    /// Whether its file has code at `at`, but the process has mapped something else there.
    pub fn is_remapped(&self, at: u64) -> bool {
        self.image.segment_at(self.svma(at)).is_some_and(|segment| segment.executable)
            && !self.has_code_at(at)
            && !self.lends(at)
    }

    pub fn has_remapped_code(&self) -> bool {
        let code = self.image.segments.iter().filter(|segment| segment.executable && segment.file_size > 0);
        let mapped: u64 = self.text.iter().map(|mapping| mapping.range.end - mapping.range.start).sum();
        mapped < code.fold(0, |sum: u64, segment| sum.saturating_add(segment.file_size))
    }

    /// Where the last five bytes of its references to an unwinder's services are.
    pub fn redirected_calls(&self) -> impl Iterator<Item = u64> {
        self.findings.unwinder.references.iter().map(|it| it.end.loaded(self.bias).wrapping_sub(5))
    }

    /// Puts the file's bytes back into `memory`, read from `start`, where it has a call to an unwinder's service.
    pub fn hide_redirected_calls(&self, start: u64, memory: &mut [u8]) {
        const CALL: u8 = 0xe8;
        for at in self.redirected_calls() {
            if let Some([CALL, displacement @ ..]) =
                memory.get_mut(at.wrapping_sub(start) as usize..).and_then(<[u8]>::first_chunk_mut::<5>)
                && let Some(original) = self.file_bytes(at + 1, 4)
            {
                displacement.copy_from_slice(&original);
            }
        }
    }

    /// The kernel leaves the holes between a file's segments free, so another module can lie in one.
    fn overlaps(&self, other: &Self) -> bool {
        let meet = |a: &Range<u64>, b: &Range<u64>| a.start < b.end && b.start < a.end;
        let is_in_hole = |inner: &Self, outer: &Self| {
            let mut segments =
                outer.image.segments.iter().map(|it| it.start..Svma(it.start.0.saturating_add(it.memory_size)));
            segments.all(|segment| !meet(&outer.loaded(segment), &inner.extent))
        };
        meet(&self.extent, &other.extent) && !is_in_hole(self, other) && !is_in_hole(other, self)
    }

    pub fn is_loader(&self) -> bool {
        is_loader(&self.image)
    }

    pub fn build_id(&self) -> String {
        images::build_id(&self.image)
    }

    /// Executable bytes that it does not use, enough for a system call stub: between the end of its code and the end of
    /// that page.
    fn padding(&self) -> Option<u64> {
        let segments = || self.image.segments.iter().map(|s| (s, s.start.loaded(self.bias)));
        segments().filter(|(segment, _)| segment.executable && !segment.writable).find_map(|(segment, start)| {
            let end = start.checked_add(segment.memory_size)?;
            let at = end.checked_next_multiple_of(PAGE)?.checked_sub(STUB_LEN as u64)?;
            let shared = segments().any(|(_, other)| (end..at + STUB_LEN as u64).contains(&other));
            (at >= end && !shared && self.has_code_at(at)).then_some(at)
        })
    }

    /// `entry` is the main program's first instruction.
    fn load(id: usize, entry: Option<u64>, file: File, mapping: &Mapping, mappings: &[Mapping]) -> Option<Self> {
        let Backing::File { path, .. } = &mapping.backing else { return None };
        let image = images::open(file).ok()?;
        let segment = image.segments.iter().find(|segment| {
            let pages = segment.file_offset / PAGE * PAGE..segment.file_offset.saturating_add(segment.file_size);
            segment.executable && pages.contains(&mapping.file_offset)
        })?;
        let file_start = mapping.range.start.wrapping_sub(mapping.file_offset);
        let bias = file_start.wrapping_add(segment.file_offset).wrapping_sub(segment.start.0);
        let extent = image.extent().start.loaded(bias)..image.extent().end.loaded(bias);
        if !extent.contains(&(mapping.range.end - PAGE).max(extent.start)) || extent.end >> 47 != 0 {
            return None;
        }
        let is_text = |other: &&Mapping| other.executable && other.backing == mapping.backing;
        let text: Vec<Mapping> = meeting(mappings, extent.clone()).iter().filter(is_text).cloned().collect();
        let findings = images::recognise(&image, &path.file_name().unwrap_or_default().to_string_lossy());
        let note = &findings.note;

        let named_trigger = || image.symbol_named("llvm_first_trigger").map(|symbol| symbol.start);
        let space = note.as_ref().map(|note| note.cache_space.start.loaded(bias)..note.cache_space.end.loaded(bias));
        let is_mapped = |space: &Range<u64>| {
            text.iter().any(|mapping| mapping.range.start <= space.start && space.end <= mapping.range.end)
        };
        Some(Self {
            id,
            path: path.clone(),
            refusal: refusal(&image, &text, findings.verdict),
            is_hooked: false,
            is_wired: false,
            is_relied_on: false,
            is_outdated: false,
            selected: Selected::default(),
            restartable_sequences: OnceLock::new(),
            is_main: entry.is_some_and(|entry| extent.contains(&entry)),
            permanent: false,
            trigger: note.as_ref().map(|note| note.trigger).or_else(named_trigger).map(|trigger| trigger.loaded(bias)),
            cache_space: space.filter(is_mapped),
            bindings: BTreeMap::new(),
            findings,
            image,
            bias,
            extent,
            text,
        })
    }
}

/// Whether each slot has its value. Those that are near each other share a read.
pub(crate) fn are_bound(process: &Process, bindings: &BTreeMap<u64, u64>) -> bool {
    let bindings: Vec<(u64, u64)> = bindings.iter().map(|(&slot, &value)| (slot, value)).collect();
    bindings.chunk_by(|a, b| b.0 - a.0 <= PAGE).all(|near| {
        let (first, last) = (near[0].0, near[near.len() - 1].0);
        process.read_vec(first, (last - first + 8) as usize).is_ok_and(|table| {
            near.iter().all(|&(slot, value)| table[(slot - first) as usize..].starts_with(&value.to_le_bytes()))
        })
    })
}

fn is_loader(image: &Image) -> bool {
    image.soname.as_deref().is_some_and(|name| name.starts_with("ld-linux"))
}

fn refusal(image: &Image, text: &[Mapping], verdict: Option<Verdict>) -> Option<Refusal> {
    match verdict {
        Some(Verdict::Module(refusal)) => Some(refusal),
        Some(Verdict::Process(_)) => Some(Refusal::ManagedRuntime),
        None if text.iter().any(|mapping| mapping.writable || mapping.shared) => Some(Refusal::Writable),
        None if image.has_text_relocations => Some(Refusal::TextRelocations),
        None => is_loader(image).then_some(Refusal::Loader),
    }
}

#[derive(Default)]
pub(crate) struct Modules {
    /// By address.
    list: Vec<Module>,
    /// For each of them, the highest end of it and those before it.
    reach: Vec<u64>,
    next_id: usize,
    /// Executable file mappings that are not modules.
    unreadable: Vec<Mapping>,
    /// Those whose file could not even be opened. They are tried again, since they may have been unmapped for a moment.
    unopened: Vec<Mapping>,
    /// By address.
    writable: Vec<Range<u64>>,
    selection: Selection,
    /// The files whose code or constants the process has made writable, with their biases.
    rewritten: FxHashSet<(PathBuf, u64)>,
}

impl Modules {
    /// Applies to the modules that are loaded later too. Returns warnings.
    pub fn select(&mut self, selection: &Selection) -> Vec<String> {
        self.list.iter_mut().for_each(|module| module.selected = selection.apply(&module.path, &module.image));
        self.selection = selection.clone();
        selection.warnings(self.list.iter().map(|module| (module.path.as_path(), &*module.image)))
    }

    /// Catches up with `dlopen` and `dlclose`. Returns the modules that have gone or changed.
    pub fn refresh(&mut self, process: &Process) -> Result<Vec<Module>> {
        let mappings = process.mappings()?;
        let gone = self.list.extract_if(.., |module| !module.is_unchanged(process, &mappings)).collect();
        self.update_reach(0);
        self.unreadable.retain(|mapping| is_listed(&mappings, mapping));
        self.unopened.clear();
        let (known, entry) = (self.next_id, LazyCell::new(|| process.entry_point()));
        let examined = self.list.iter().flat_map(|module| &module.text).chain(&self.unreadable);
        let mut examined: FxHashSet<u64> = examined.map(|mapping| mapping.range.start).collect();
        self.writable = mappings.iter().filter(|it| it.writable).map(|it| it.range.clone()).collect();
        for mapping in mappings.iter().filter(|m| m.executable && matches!(m.backing, Backing::File { .. })) {
            if examined.contains(&mapping.range.start) || Spare::adopt(process, mapping, &mappings).is_some() {
                continue;
            }
            let Ok(file) = process.open_mapped(mapping) else {
                self.unopened.push(mapping.clone());
                continue;
            };
            let apart = |new: &Module| self.near(new.extent.clone()).all(|old| !self.list[old].overlaps(new));
            match Module::load(self.next_id, *entry, file, mapping, &mappings).filter(apart) {
                Some(module) => {
                    examined.extend(module.text.iter().map(|mapping| mapping.range.start));
                    let index = self.list.partition_point(|old| old.extent.start <= module.extent.start);
                    let selected = self.selection.apply(&module.path, &module.image);
                    let is_rewritten = self.rewritten.contains(&(module.path.clone(), module.bias));
                    let refusal = module.refusal.or(is_rewritten.then_some(Refusal::Rewritten));
                    self.list.insert(index, Module { selected, refusal, ..module });
                    self.update_reach(index);
                }
                None => self.unreadable.push(mapping.clone()),
            }
            self.next_id += 1;
        }
        if self.next_id != known {
            self.mark_permanent(process);
        }
        Ok(gone)
    }

    /// For after the list has changed at `index`.
    fn update_reach(&mut self, index: usize) {
        self.reach.truncate(index);
        for module in &self.list[index..] {
            self.reach.push(module.extent.end.next_multiple_of(PAGE).max(self.reach.last().copied().unwrap_or(0)));
        }
    }

    /// The indices of the modules that may meet `range`.
    fn near(&self, range: Range<u64>) -> Range<usize> {
        self.reach.partition_point(|&end| end <= range.start)
            ..self.list.partition_point(|it| it.extent.start < range.end)
    }

    /// As of the last `refresh`.
    pub fn is_writable(&self, at: u64) -> bool {
        self.writable.get(self.writable.partition_point(|range| range.end <= at)).is_some_and(|range| range.start <= at)
    }

    /// The main program, its preloads and all that they need. A name that two modules answer to proves nothing.
    fn mark_permanent(&mut self, process: &Process) {
        let mut wanted: Vec<String> = process
            .preloads()
            .iter()
            .filter_map(|path| Some(path.file_name()?.to_string_lossy().into_owned()))
            .collect();
        for module in self.list.iter_mut().filter(|module| module.is_main) {
            module.permanent = true;
            wanted.extend(module.image.needed.iter().cloned());
        }
        let mut answering = FxHashMap::<String, Vec<usize>>::default();
        for (index, module) in self.list.iter().enumerate() {
            let soname = module.image.soname.clone().filter(|soname| *soname != module.name());
            soname.into_iter().chain([module.name()]).for_each(|name| answering.entry(name).or_default().push(index));
        }
        while let Some(name) = wanted.pop() {
            if let Some(&[index]) = answering.get(&name).map(Vec::as_slice)
                && !std::mem::replace(&mut self.list[index].permanent, true)
            {
                wanted.extend(self.list[index].image.needed.iter().cloned());
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Module> {
        self.list.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Module> {
        self.list.iter_mut()
    }

    /// The module that holds `at` is left alone once it has been loaded again.
    pub fn note_rewritten(&mut self, at: u64) {
        self.rewritten.extend(self.index_at(at).map(|index| (self.list[index].path.clone(), self.list[index].bias)));
    }

    /// The permanent modules that have padding for a system call stub, and where.
    pub fn paddings(&self) -> impl Iterator<Item = (&Module, u64)> {
        self.iter().filter(|module| module.permanent).filter_map(|module| Some((module, module.padding()?)))
    }

    /// Those of `mappings` that hold the modules' code, even if the process has split them since. The loader's are last.
    pub fn text_as_now_mapped(&self, mappings: &[Mapping]) -> Vec<(&Module, Mapping)> {
        let is_part = |text: &Mapping, part: &Mapping| {
            let offset = part.range.start.wrapping_sub(text.range.start);
            let is_within = text.range.contains(&part.range.start)
                && !part.shared
                && (part.executable || part.range.end <= text.range.end);
            text.backing == part.backing && is_within && part.file_offset == text.file_offset + offset
        };
        let owner = |part: &Mapping| {
            self.at(part.range.start + PAGE - 1).filter(|it| it.text.iter().any(|text| is_part(text, part)))
        };
        let mut found: Vec<_> = mappings.iter().filter_map(|part| Some((owner(part)?, part.clone()))).collect();
        found.sort_by_key(|(module, _)| module.is_loader());
        found
    }

    /// The innermost module that holds `at`.
    fn index_at(&self, at: u64) -> Option<usize> {
        self.near(at..at.saturating_add(1)).rfind(|&index| at < self.list[index].extent.end.next_multiple_of(PAGE))
    }

    /// A loaded ELF file that is no module, because it cannot be read.
    pub fn unknown_library(&self, process: &Process) -> Option<&std::path::Path> {
        let is_unknown =
            |mapping: &&Mapping| self.list.iter().flat_map(|it| &it.text).all(|it| it.backing != mapping.backing);
        self.unreadable.iter().chain(&self.unopened).filter(is_unknown).find_map(|mapping| {
            let header = process.read_vec(mapping.range.start.checked_sub(mapping.file_offset)?, 4).ok()?;
            let Backing::File { path, .. } = &mapping.backing else { return None };
            (header == b"\x7fELF" && self.at(mapping.range.start).is_none_or(|it| !it.is_remapped(mapping.range.start)))
                .then_some(path.as_path())
        })
    }

    pub fn at(&self, at: u64) -> Option<&Module> {
        self.index_at(at).map(|index| &self.list[index])
    }

    pub fn at_mut(&mut self, at: u64) -> Option<&mut Module> {
        self.index_at(at).map(|index| &mut self.list[index])
    }

    pub fn is_permanent(&self, at: u64) -> bool {
        self.at(at).is_some_and(|module| module.permanent)
    }

    /// The function that holds `at`, or why there is none that we may copy.
    pub fn function_at(&self, at: u64) -> std::result::Result<Range<u64>, Refusal> {
        let function = self.any_function_at(at)?;
        let allowed =
            |module: &Module| module.selected.allows(&(module.svma(function.start)..module.svma(function.end)));
        if self.at(at).is_some_and(allowed) { Ok(function) } else { Err(Refusal::Excluded) }
    }

    /// Like `function_at`, whatever the user has selected.
    pub fn any_function_at(&self, at: u64) -> std::result::Result<Range<u64>, Refusal> {
        let Some(module) = self.at(at).filter(|module| module.has_code_at(at)) else {
            if self.at(at).is_some_and(|module| module.is_remapped(at)) {
                return Err(Refusal::Remapped);
            }
            let unreadable = self.unreadable.iter().chain(&self.unopened).any(|mapping| mapping.range.contains(&at));
            return Err(if unreadable { Refusal::UnreadableFile } else { Refusal::NotInFile });
        };
        // The rest of the loader runs while modules come and go, and debuggers and our latch patch it.
        let finds_thread_locals =
            || module.image.symbol_at(module.svma(at)).is_some_and(|it| &*it.name == "__tls_get_addr");
        module.refusal.filter(|&refusal| refusal != Refusal::Loader || !finds_thread_locals()).map_or(Ok(()), Err)?;
        if module.is_stub(at) {
            return Err(Refusal::LinkerStub);
        }
        let function = module.function_at(at).ok_or(Refusal::NoUnwindEntry)?;
        let is_split = [function.start, function.end.wrapping_sub(1)].iter().any(|&at| module.is_remapped(at));
        if is_split { Err(Refusal::Remapped) } else { Ok(function) }
    }

    /// A name for people: the symbol if there is one, else the module and offset.
    pub fn describe(&self, at: u64) -> String {
        let Some(module) = self.at(at) else { return format!("{at:#x}") };
        match module.image.symbol_at(module.svma(at)) {
            Some(symbol) => reopt_export::symbols::demangle(&symbol.name),
            None => format!("{}+{:#x}", module.name(), module.svma(at).0),
        }
    }
}
