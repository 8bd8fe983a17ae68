//! Finds import circles between the files of a crate.
//!
//! A file depends on another if one of its paths, in a `use` or in code, leads to an item that the other defines. A
//! re-export is followed to the definition, and is no dependency itself; nor is `mod`. Test code is left out. Paths
//! inside macro calls are not seen, nor are methods that an `impl` in another file adds to a type.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use petgraph::algo::tarjan_scc;
use petgraph::graphmap::DiGraphMap;
use syn::visit::{self, Visit};
use syn::{Attribute, ItemFn, ItemImpl, ItemMod, ItemUse, UseTree, Visibility};

/// Re-exports that lead on for longer go round in a circle.
const MAX_HOPS: usize = 32;

type Names = Vec<String>;

#[derive(Default)]
struct Module {
    file: PathBuf,
    /// What each `use` calls a path.
    aliases: BTreeMap<String, Names>,
    globs: Vec<Names>,
    /// The names of its own items.
    items: BTreeSet<String>,
    /// All that it mentions, apart from what it only re-exports.
    paths: Vec<Names>,
}

/// By their names from the crate's root.
struct Modules(BTreeMap<Names, Module>);

/// Each group of files that depend on each other, as its edges. `root` is the crate's `lib.rs`.
pub fn circles(root: &Path, read: &dyn Fn(&Path) -> Option<String>) -> Result<Vec<Vec<String>>> {
    let mut modules = Modules(BTreeMap::new());
    modules.load(Vec::new(), root.parent().unwrap_or(root), &[root.to_owned()], read)?;
    let mut graph = DiGraphMap::<&Path, &Names>::new();
    for (name, module) in &modules.0 {
        for path in &module.paths {
            let other = modules.resolve(name, path, 0).map(|other| &modules.0[&other].file);
            if let Some(other) = other.filter(|other| **other != module.file) {
                graph.add_edge(&module.file, other, path);
            }
        }
    }
    let edges = |group: &Vec<&Path>| {
        let within = graph.all_edges().filter(|(from, to, _)| group.contains(from) && group.contains(to));
        within.map(|(from, to, path)| format!("{} -> {} ({})", from.display(), to.display(), path.join("::"))).collect()
    };
    Ok(tarjan_scc(&graph).iter().filter(|group| group.len() > 1).map(edges).collect())
}

impl Modules {
    /// Reads the first of `files` that exists, and then its modules, which are in `folder`.
    fn load(
        &mut self,
        name: Names,
        folder: &Path,
        files: &[PathBuf],
        read: &dyn Fn(&Path) -> Option<String>,
    ) -> Result<()> {
        let found = files.iter().find_map(|file| Some((file, read(file)?)));
        let (file, text) = found.with_context(|| format!("cannot read {}", files[0].display()))?;
        let syntax = syn::parse_file(&text).with_context(|| format!("cannot parse {}", file.display()))?;
        let mut reader = Reader { modules: self, name: name.clone(), file, declared: Vec::new() };
        reader.enter(&syntax.items);
        for child in reader.declared {
            let folder = folder.join(child[name.len()..].join("/"));
            self.load(child, &folder, &[folder.with_extension("rs"), folder.join("mod.rs")], read)?;
        }
        Ok(())
    }

    /// The module that defines what `path` names in the module `from`, if that is in this crate.
    fn resolve(&self, from: &[String], path: &[String], hops: usize) -> Option<Names> {
        let Some((first, rest)) = path.split_first() else { return Some(from.to_vec()) };
        let (module, child) = (self.0.get(from).filter(|_| hops < MAX_HOPS)?, [from, &path[..1]].concat());
        match first.as_str() {
            "crate" => self.resolve(&[], rest, hops),
            "self" => self.resolve(from, rest, hops),
            "super" => self.resolve(from.split_last()?.1, rest, hops),
            // `use self::attach::attach` gives a function the name of its module.
            _ if self.0.contains_key(&child) && !(rest.is_empty() && module.aliases.contains_key(first)) => {
                self.resolve(&child, rest, hops)
            }
            _ if module.items.contains(first) => Some(from.to_vec()),
            _ => match module.aliases.get(first) {
                Some(alias) => self.resolve(from, &[alias, rest].concat(), hops + 1),
                // A glob's own path can come through a glob, which takes most of the hops so as to end soon.
                None => module.globs.iter().find_map(|glob| self.resolve(from, &[glob, path].concat(), hops + 8)),
            },
        }
    }
}

struct Reader<'a> {
    modules: &'a mut Modules,
    name: Names,
    file: &'a Path,
    /// The modules that have files of their own.
    declared: Vec<Names>,
}

impl Reader<'_> {
    fn module(&mut self) -> &mut Module {
        self.modules
            .0
            .entry(self.name.clone())
            .or_insert_with(|| Module { file: self.file.into(), ..Module::default() })
    }

    fn enter(&mut self, items: &[syn::Item]) {
        self.module().items.extend(items.iter().filter_map(item_name));
        items.iter().for_each(|item| self.visit_item(item));
    }

    fn add_use(&mut self, prefix: &[String], tree: &UseTree, is_export: bool) {
        let longer = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        let (name, alias) = match tree {
            UseTree::Path(path) => return self.add_use(&longer(&path.ident), &path.tree, is_export),
            UseTree::Group(group) => return group.items.iter().for_each(|tree| self.add_use(prefix, tree, is_export)),
            UseTree::Glob(_) => return self.module().globs.push(prefix.to_vec()),
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        let path = if name == "self" { prefix.to_vec() } else { longer(name) };
        if !is_export {
            self.module().paths.push(path.clone());
        }
        self.module().aliases.extend(alias.or_else(|| path.last().cloned()).map(|alias| (alias, path)));
    }
}

impl<'ast> Visit<'ast> for Reader<'_> {
    fn visit_item_use(&mut self, item: &'ast ItemUse) {
        if !is_test(&item.attrs) {
            self.add_use(&[], &item.tree, !matches!(item.vis, Visibility::Inherited));
        }
    }

    fn visit_item_mod(&mut self, item: &'ast ItemMod) {
        self.name.push(item.ident.to_string());
        match &item.content {
            _ if is_test(&item.attrs) => {}
            Some((_, items)) => self.enter(items),
            None => self.declared.push(self.name.clone()),
        }
        self.name.pop();
    }

    fn visit_item_fn(&mut self, item: &'ast ItemFn) {
        if !is_test(&item.attrs) {
            visit::visit_item_fn(self, item);
        }
    }

    fn visit_item_impl(&mut self, item: &'ast ItemImpl) {
        if !is_test(&item.attrs) {
            visit::visit_item_impl(self, item);
        }
    }

    /// `pub(super)` names a module without using it.
    fn visit_visibility(&mut self, _: &'ast Visibility) {}

    fn visit_path(&mut self, path: &'ast syn::Path) {
        let names: Names = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
        // One word in lower case may be a variable that has a module's name.
        if names.len() > 1 || names.iter().any(|name| name.starts_with(char::is_uppercase)) {
            self.module().paths.push(names);
        }
        visit::visit_path(self, path);
    }
}

fn is_test(attributes: &[Attribute]) -> bool {
    let is_cfg_test = |attribute: &Attribute| attribute.parse_args::<syn::Ident>().is_ok_and(|word| word == "test");
    attributes.iter().any(|attribute| attribute.path().is_ident("cfg") && is_cfg_test(attribute))
}

fn item_name(item: &syn::Item) -> Option<String> {
    use syn::Item;
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Macro(item) => item.ident.as_ref()?,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        Item::Union(item) => &item.ident,
        _ => return None,
    };
    Some(name.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(files: &[(&str, &str)]) -> Vec<Vec<String>> {
        let read = |path: &Path| files.iter().find(|file| Path::new(file.0) == path).map(|file| file.1.to_owned());
        circles(Path::new("lib.rs"), &read).unwrap()
    }

    #[test]
    fn a_circle_through_a_re_export_and_a_plain_path_is_found() {
        let files = [
            ("lib.rs", "mod a; mod b; mod c; mod d; pub use self::c::C as Renamed;"),
            ("a.rs", "use crate::{b::{self}, d::D}; pub fn a() { b::b() }"),
            ("b/mod.rs", "use crate::Renamed; pub fn b() {}"),
            ("c.rs", "pub struct C; fn c() { super::a::a() }"),
            ("d.rs", "pub struct D;"),
        ];
        let edges = ["a.rs -> b/mod.rs (b::b)", "b/mod.rs -> c.rs (crate::Renamed)", "c.rs -> a.rs (super::a::a)"];
        assert_eq!(found(&files), [edges]);
    }

    #[test]
    fn a_parent_and_its_child_can_form_one() {
        let files = |child| [("lib.rs", "mod a;"), ("a.rs", "mod b; struct A(b::B);"), ("a/b.rs", child)];
        assert_eq!(found(&files("use super::A; pub struct B;")).len(), 1);
        assert_eq!(found(&files("use super::*; pub struct B(Box<A>);")).len(), 1);
        assert_eq!(found(&files("pub(super) struct B;")).len(), 0);
    }

    #[test]
    fn re_exports_tests_and_other_crates_form_none() {
        let files = [
            ("lib.rs", "mod a; mod b; pub use a::A; pub use b::*; pub struct Root;"),
            ("a.rs", "use crate::{B, Root}; pub struct A;"),
            ("b.rs", "use other::a::A; pub struct B; #[cfg(test)] mod tests { use crate::A; }"),
        ];
        assert!(found(&files).is_empty());
    }
}
