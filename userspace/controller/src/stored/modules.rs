//! The modules that stored code was made for, and finding the same ones in another process.

use std::ops::Range;

use reopt_process::{Backing, PAGE, Process};
use reopt_rewrite::Refusal;
use serde::{Deserialize, Serialize};

use super::blob::{Places, Shifts};
use crate::error::{Error, Result};
use crate::patching::images::{self, FileKey, Findings};
use crate::patching::modules::{Module, Modules};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Needed {
    name: String,
    build_id: String,
    /// Another file serves too, if it has the same checksum.
    file: Option<FileKey>,
    checksum: [u8; 32],
    findings: Findings,
    refusal: Option<Refusal>,
    /// How many mappings its code has.
    texts: usize,
    pub extent: Range<u64>,
    pub is_relied_on: bool,
}

/// All that a program loads when it starts. One more could take over calls that copies have bound.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Cast(pub(super) Vec<Needed>);

/// The loader is one of them even where nothing names it.
fn at_start(modules: &Modules) -> impl Iterator<Item = &Module> {
    modules.iter().filter(|module| module.permanent || module.is_loader())
}

impl Needed {
    pub fn pages(&self) -> Range<u64> {
        self.extent.start / PAGE * PAGE..self.extent.end.next_multiple_of(PAGE)
    }

    fn is(&self, module: &Module) -> bool {
        let is_same_file = self.file.is_some() && images::key(module.image.file()) == self.file;
        is_same_file || (module.build_id() == self.build_id && images::checksum(&module.image) == self.checksum)
    }
}

impl Cast {
    pub fn of(modules: &Modules) -> Self {
        let needed = |module: &Module| Needed {
            name: module.name(),
            build_id: module.build_id(),
            file: images::key(module.image.file()),
            checksum: images::checksum(&module.image),
            findings: Findings::clone(&module.findings),
            refusal: module.refusal,
            texts: module.text.len(),
            extent: module.extent.clone(),
            is_relied_on: module.is_relied_on,
        };
        Self(at_start(modules).map(needed).collect())
    }

    /// Spares this run the search of those files.
    pub fn remember(&self) {
        for needed in &self.0 {
            needed.file.into_iter().for_each(|file| images::remember(file, &needed.name, &needed.findings));
        }
    }

    /// Whether a process that has just begun has mapped as much code from files.
    pub fn may_be_loaded_in(&self, process: &Process) -> Result<bool> {
        let mut files = process.mappings()?;
        files.retain(|mapping| mapping.executable && matches!(mapping.backing, Backing::File { .. }));
        Ok(files.len() >= self.0.iter().fold(0, |sum, needed| needed.texts.saturating_add(sum)))
    }

    /// Where they are among `modules`.
    pub(super) fn find(&self, places: &Places, modules: &Modules) -> Result<Shifts> {
        let (mut shifts, mut others): (_, Vec<&Module>) = (Shifts::new(places), at_start(modules).collect());
        for needed in &self.0 {
            // Comparing the wrong file could take a reading of all of it.
            others.sort_by_key(|module| module.name() != needed.name);
            let name = needed.name.escape_debug();
            let module = match others.iter().position(|module| needed.is(module)) {
                Some(index) => others.swap_remove(index),
                None if others.iter().any(|it| it.name() == needed.name) => {
                    return Err(Error::Outdated(name.to_string()));
                }
                None => return Err(Error::Misfit(format!("it has not loaded {name}"))),
            };
            if module.refusal != needed.refusal || module.has_remapped_code() {
                return Err(Error::Misfit(format!("it has changed {name}")));
            }
            shifts.set(needed.extent.start, module.extent.start);
        }
        match others.first() {
            Some(other) => Err(Error::Misfit(format!("it has also loaded {}", other.name().escape_debug()))),
            None => Ok(shifts),
        }
    }

    /// The same, for addresses in them alone.
    pub fn shifts(&self, modules: &Modules) -> Result<Shifts> {
        self.find(&Places::new(self.0.iter().map(Needed::pages).collect()).unwrap_or_default(), modules)
    }
}
