//! Names and source lines for the addresses in a profile.

mod binary;
mod dwarf;
mod file;
mod locate;
mod names;
mod probes;
mod split;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use reopt_profile::{Location, Module, ModuleId, Profile};

pub(crate) use binary::Binary;
pub(crate) use dwarf::{Dwarf, Frame};
pub use file::FileSymbols;
pub use locate::Search;
pub(crate) use locate::read_regular;
pub use names::demangle;
pub(crate) use names::{canonical, is_called, printable};
pub(crate) use probes::{Probe, ProbeKind, Probes};

/// A profile with the files that it was recorded from, each opened when it is first needed.
pub struct Symbols<'a> {
    pub profile: &'a Profile,
    search: Search,
    binaries: BTreeMap<ModuleId, OnceCell<Result<Binary>>>,
}

impl<'a> Symbols<'a> {
    pub fn new(profile: &'a Profile, search: Search) -> Self {
        Symbols { profile, search, binaries: profile.modules().map(|(id, _)| (id, OnceCell::new())).collect() }
    }

    /// The module with this path, file name or start of a build ID; by default the main executable.
    pub fn select(&self, wanted: Option<&str>) -> Result<ModuleId> {
        let found: Vec<_> = self.profile.modules().filter(|(_, module)| matches(module, wanted)).collect();
        let list = |modules: &mut dyn Iterator<Item = (ModuleId, &Module)>| -> String {
            modules.map(|(_, m)| format!("\n  {} {}", printable(m.build_id()), printable(m.path()))).collect()
        };
        let wanted = wanted.map_or("the main executable".to_owned(), |name| format!("`{name}`"));
        match found[..] {
            [(id, _)] => Ok(id),
            [] => bail!(
                "no module in the profile is {wanted}; choose with --module:{}",
                list(&mut self.profile.modules())
            ),
            _ => bail!("several modules are {wanted}; give --module a build ID:{}", list(&mut found.into_iter())),
        }
    }

    pub(crate) fn binary(&self, id: ModuleId) -> Result<&Binary> {
        let binary = self.binaries[&id].get_or_init(|| Binary::open(&self.profile[id], &self.search));
        binary.as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    pub(crate) fn dwarf(&self, id: ModuleId) -> Result<&Dwarf> {
        self.binary(id)?.dwarf(&self.search)
    }

    /// Why the files that were asked for so far could not be opened. Their code is shown by address.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let files = self.binaries.iter().filter(|(id, _)| self.profile[**id].path().starts_with('/'));
        files.filter_map(|(_, binary)| Some(format!("{:#}", binary.get()?.as_ref().err()?)))
    }

    pub(crate) fn module_name(&self, id: ModuleId) -> String {
        printable(file_name(self.profile[id].path()))
    }

    /// The first address of the function that holds `at`, by its symbol or else by the profile.
    pub(crate) fn function_start(&self, at: Location) -> Option<u64> {
        let symbol = self.binary(at.module).ok().and_then(|binary| binary.symbol(at.address));
        symbol.map(|(start, _)| start).or_else(|| Some(self.profile[at.module].function_at(at.address)?.0))
    }

    /// The mangled name of the function that holds `at`. Without a symbol, that is its module and first address.
    pub(crate) fn function_name(&self, at: Location) -> String {
        let name = self.binary(at.module).ok().and_then(|binary| binary.function_name(at.address));
        name.unwrap_or_else(|| match self.function_start(at) {
            Some(start) => format!("{}+{start:#x}", self.module_name(at.module)),
            None => self.module_name(at.module),
        })
    }

    /// The source position of `at`, outermost function first, or nothing if there is no debug information.
    pub(crate) fn frames(&self, at: Location) -> Vec<Frame> {
        self.dwarf(at.module).and_then(|dwarf| dwarf.frames(at.address)).unwrap_or_default()
    }
}

fn file_name(path: &str) -> &str {
    Path::new(path).file_name().and_then(|name| name.to_str()).unwrap_or(path)
}

fn matches(module: &Module, wanted: Option<&str>) -> bool {
    let Some(wanted) = wanted else { return module.is_main() };
    let by_name =
        file_name(module.path()).strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
    by_name || module.path() == wanted || (wanted.len() >= 4 && module.build_id().starts_with(wanted))
}
