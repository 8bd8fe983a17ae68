//! `--include` and `--exclude`: which modules and functions may be copied and patched.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use reopt_export::symbols::demangle;
use reopt_image::{Image, Svma};
use wildmatch::WildMatch;

/// Patterns for a module's path, file name or soname, for a function's symbol, or `MODULE+0xADDRESS`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    /// If there are any, nothing else is copied.
    pub include: Vec<String>,
    pub exclude: Vec<String>,
}

/// What some patterns name in one module.
#[derive(Default)]
struct Named {
    whole: bool,
    addresses: BTreeSet<Svma>,
}

impl Named {
    fn find(patterns: &[String], path: &Path, image: &Image) -> Self {
        let names = [path.to_string_lossy(), path.file_name().unwrap_or_default().to_string_lossy()];
        let names = names.iter().map(|name| name.trim_end_matches(" (deleted)")).chain(image.soname.as_deref());
        let is_module = |pattern: &str| names.clone().any(|name| WildMatch::new(pattern).matches(name));
        let mut named = Self::default();
        for pattern in patterns {
            named.whole |= is_module(pattern);
            let place = pattern.rsplit_once("+0x").filter(|(module, _)| is_module(module));
            named.addresses.extend(place.and_then(|(_, address)| u64::from_str_radix(address, 16).ok()).map(Svma));
            // Demangling every symbol takes long.
            let (is_demangled, pattern) = (pattern.contains([':', '(', '<']), WildMatch::new(pattern));
            // Compilers name the parts and clones of `f` like `f.cold` and `f.isra.0`.
            let matches =
                |name: &str| pattern.matches(name) || name.split_once('.').is_some_and(|(f, _)| pattern.matches(f));
            let matches = |name: &str| matches(name) || (is_demangled && pattern.matches(&demangle(name)));
            named.addresses.extend(image.symbols().iter().filter(|s| matches(&s.name)).map(|s| s.start));
        }
        named
    }

    fn is_empty(&self) -> bool {
        !self.whole && self.addresses.is_empty()
    }

    fn covers(&self, function: &Range<Svma>) -> bool {
        self.whole || self.addresses.range(function.start..).next().is_some_and(|at| *at < function.end)
    }
}

/// A selection, applied to one module. The default allows everything.
#[derive(Default)]
pub(crate) struct Selected {
    included: Option<Named>,
    excluded: Named,
}

impl Selected {
    pub fn allows(&self, function: &Range<Svma>) -> bool {
        !self.excluded.covers(function) && self.included.as_ref().is_none_or(|named| named.covers(function))
    }

    pub fn allows_any(&self) -> bool {
        !self.excluded.whole && self.included.as_ref().is_none_or(|named| !named.is_empty())
    }
}

impl Selection {
    pub(crate) fn apply(&self, path: &Path, image: &Image) -> Selected {
        let included = (!self.include.is_empty()).then(|| Named::find(&self.include, path, image));
        Selected { included, excluded: Named::find(&self.exclude, path, image) }
    }

    /// A warning for each pattern that names nothing in `modules`.
    pub(crate) fn warnings<'a>(&self, modules: impl Iterator<Item = (&'a Path, &'a Image)> + Clone) -> Vec<String> {
        let flagged = self.include.iter().map(|p| ("include", p)).chain(self.exclude.iter().map(|p| ("exclude", p)));
        let is_idle = |pattern| {
            modules.clone().all(|(path, image)| Named::find(std::slice::from_ref(pattern), path, image).is_empty())
        };
        let idle = flagged.filter(|(_, pattern)| is_idle(*pattern));
        idle.map(|(flag, pattern)| format!("--{flag} {pattern} matches no module or symbol that is loaded now"))
            .collect()
    }
}
