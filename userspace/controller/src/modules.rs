//! The ELF files that a process has loaded: where they are, whether they can go away, and whether we may touch them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use reopt_image::trigger_note::TriggerNote;
use reopt_image::{Image, Svma};
use reopt_process::{Backing, Mapping, PAGE, Process};
use reopt_rewrite::Refusal;

use crate::Result;
use crate::runtimes::Verdict;
use crate::selection::{Selected, Selection};

pub(crate) struct Module {
    /// Never reused within one run.
    pub id: usize,
    pub path: PathBuf,
    pub image: Arc<Image>,
    pub bias: u64,
    pub extent: Range<u64>,
    pub text: Vec<Mapping>,
    pub refusal: Option<Refusal>,
    /// A runtime in it that makes every part of the process unsafe to move.
    pub hostile_runtime: Option<&'static str>,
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
    /// The loader's slots that copies were bound through, with their values.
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
        let mut bytes = vec![0; len];
        let offset = mapping.file_offset + (at - mapping.range.start);
        // Past the end of the file a mapping holds zeros.
        std::os::unix::fs::FileExt::read_at(self.image.file(), &mut bytes, offset).ok().map(|_| bytes)
    }

    /// Whether it is still the library that our copies were made from, bound to the same others.
    pub fn is_unchanged(&self, target: &Process, mappings: &[Mapping]) -> bool {
        let same_bindings = || {
            let (Some(first), Some(last)) = (self.bindings.keys().next(), self.bindings.keys().last()) else {
                return true;
            };
            let Ok(table) = target.read_vec(*first, (last - first + 8).min(16 << 20) as usize) else { return false };
            let holds = |slot: u64, value: u64| {
                table.get((slot - first) as usize..).is_some_and(|rest| rest.starts_with(&value.to_le_bytes()))
            };
            self.bindings.iter().all(|(&slot, &value)| holds(slot, value))
        };
        self.text.iter().all(|mapping| mappings.contains(mapping)) && same_bindings()
    }

    fn load(id: usize, target: &Process, mapping: &Mapping, mappings: &[Mapping]) -> Option<Self> {
        let Backing::File { path, .. } = &mapping.backing else { return None };
        let image = crate::images::open(target.open_mapped(mapping).ok()?).ok()?;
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
        let is_text = |other: &&Mapping| {
            other.executable
                && other.backing == mapping.backing
                && other.range.start < extent.end
                && extent.start < other.range.end
        };
        let text: Vec<Mapping> = mappings.iter().filter(is_text).cloned().collect();
        let verdict = crate::images::recognise(&image, &path.file_name().unwrap_or_default().to_string_lossy());
        let note = TriggerNote::from_file(image.file()).ok().flatten();
        let named_trigger = || image.symbol_named("llvm_first_trigger").map(|symbol| symbol.start);
        let space = note.as_ref().map(|note| note.cache_space.start.loaded(bias)..note.cache_space.end.loaded(bias));
        let is_mapped = |space: &Range<u64>| {
            text.iter().any(|mapping| mapping.range.start <= space.start && space.end <= mapping.range.end)
        };
        Some(Self {
            id,
            path: path.clone(),
            refusal: refusal(&image, &text, verdict),
            hostile_runtime: if let Some(Verdict::Process(runtime)) = verdict { Some(runtime) } else { None },
            selected: Selected::default(),
            restartable_sequences: OnceLock::new(),
            is_main: target.entry_point().is_some_and(|entry| extent.contains(&entry)),
            permanent: false,
            trigger: note.map(|note| note.trigger).or_else(named_trigger).map(|trigger| trigger.loaded(bias)),
            cache_space: space.filter(is_mapped),
            bindings: BTreeMap::new(),
            image,
            bias,
            extent,
            text,
        })
    }
}

/// For use in a pause: since our last look, another library can have taken the place of one that can be unloaded.
pub(crate) fn still_loaded(target: &Process, modules: &[&Module]) -> bool {
    let mut unloadable = modules.iter().filter(|module| !module.permanent).peekable();
    unloadable.peek().is_none() || target.mappings().is_ok_and(|now| unloadable.all(|m| m.is_unchanged(target, &now)))
}

fn refusal(image: &Image, text: &[Mapping], verdict: Option<Verdict>) -> Option<Refusal> {
    match verdict {
        Some(Verdict::Module(refusal)) => Some(refusal),
        Some(Verdict::Process(_)) => Some(Refusal::ManagedRuntime),
        None if text.iter().any(|mapping| mapping.writable || mapping.shared) => Some(Refusal::Writable),
        None if image.has_text_relocations => Some(Refusal::TextRelocations),
        None => image.soname.as_deref().is_some_and(|name| name.starts_with("ld-linux")).then_some(Refusal::Loader),
    }
}

#[derive(Default)]
pub(crate) struct Modules {
    /// By address.
    list: Vec<Module>,
    next_id: usize,
    /// Executable file mappings that are not modules.
    unreadable: Vec<Mapping>,
    selection: Selection,
}

impl Modules {
    /// Applies to the modules that are loaded later too. Returns warnings.
    pub fn select(&mut self, selection: &Selection) -> Vec<String> {
        self.list.iter_mut().for_each(|module| module.selected = selection.apply(module));
        self.selection = selection.clone();
        selection.warnings(&self.list)
    }

    /// Catches up with `dlopen` and `dlclose`. Returns the modules that have gone or changed.
    pub fn refresh(&mut self, target: &Process) -> Result<Vec<Module>> {
        let mappings = target.mappings()?;
        let gone = self.list.extract_if(.., |module| !module.is_unchanged(target, &mappings)).collect();
        self.unreadable.retain(|mapping| mappings.contains(mapping));
        let known = self.next_id;
        for mapping in mappings.iter().filter(|m| m.executable && matches!(m.backing, Backing::File { .. })) {
            if self.list.iter().any(|module| module.text.contains(mapping)) || self.unreadable.contains(mapping) {
                continue;
            }
            let apart = |new: &Module| {
                self.list.iter().all(|old| old.extent.end <= new.extent.start || new.extent.end <= old.extent.start)
            };
            match Module::load(self.next_id, target, mapping, &mappings).filter(apart) {
                Some(module) => self.list.push(Module { selected: self.selection.apply(&module), ..module }),
                None => self.unreadable.push(mapping.clone()),
            }
            self.next_id += 1;
        }
        if self.next_id != known {
            self.list.sort_by_key(|module| module.extent.start);
            self.mark_permanent(target);
        }
        Ok(gone)
    }

    /// The main program, its preloads and all that they need. A name that two modules answer to proves nothing.
    fn mark_permanent(&mut self, target: &Process) {
        let mut wanted: Vec<String> = target
            .preloads()
            .iter()
            .filter_map(|path| Some(path.file_name()?.to_string_lossy().into_owned()))
            .collect();
        for module in self.list.iter_mut().filter(|module| module.is_main) {
            module.permanent = true;
            wanted.extend(module.image.needed.iter().cloned());
        }
        while let Some(name) = wanted.pop() {
            let answers = |module: &&mut Module| module.image.soname.as_ref() == Some(&name) || module.name() == name;
            if let [module] = &mut self.list.iter_mut().filter(answers).collect::<Vec<_>>()[..]
                && !std::mem::replace(&mut module.permanent, true)
            {
                wanted.extend(module.image.needed.iter().cloned());
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Module> {
        self.list.iter()
    }

    fn index_at(&self, at: u64) -> Option<usize> {
        let index = self.list.partition_point(|module| module.extent.end.next_multiple_of(PAGE) <= at);
        self.list.get(index).is_some_and(|module| module.extent.start <= at).then_some(index)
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
            let unreadable = self.unreadable.iter().any(|mapping| mapping.range.contains(&at));
            return Err(if unreadable { Refusal::UnreadableFile } else { Refusal::NotInFile });
        };
        module.refusal.map_or(Ok(()), Err)?;
        if module.is_stub(at) {
            return Err(Refusal::LinkerStub);
        }
        module.function_at(at).ok_or(Refusal::NoUnwindEntry)
    }

    /// A name for people: the symbol if there is one, else the module and offset.
    pub fn describe(&self, at: u64) -> String {
        let Some(module) = self.at(at) else { return format!("{at:#x}") };
        match module.image.symbol_at(module.svma(at)) {
            Some(symbol) => symbol.name.to_string(),
            None => format!("{}+{:#x}", module.name(), module.svma(at).0),
        }
    }
}
