//! Finding what `-gsplit-dwarf` has left out of a binary: a `.dwo` file for each unit, or a `.dwp` package of all.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use gimli::{Dwarf, DwarfPackage, DwoId, LittleEndian};

use super::dwarf::{Reader, reader};
use super::locate::{Elf, MAX_ELF_BYTES, Search, read_regular};

pub(super) struct SplitFiles {
    package_paths: Vec<PathBuf>,
    packages: OnceCell<Vec<DwarfPackage<Reader>>>,
    /// Where `.dwo` files may have been moved to.
    folders: Vec<PathBuf>,
}

fn with_elf<T>(path: &Path, read: impl FnOnce(&Elf) -> anyhow::Result<T>) -> Option<T> {
    read(&Elf::parse(&*read_regular(path, MAX_ELF_BYTES).ok()?).ok()?).ok()
}

impl SplitFiles {
    /// `files` are the binary, and its debug file if that is another.
    pub fn new(search: &Search, files: [&Path; 2]) -> Self {
        let beside = files.iter().filter_map(|file| file.parent()).map(Path::to_owned);
        let folders: Vec<PathBuf> = beside.chain(search.folders.iter().cloned()).collect();
        let name = files[0].with_added_extension("dwp");
        let named = folders.iter().filter_map(|folder| Some(folder.join(name.file_name()?)));
        let given = search.files.iter().filter(|file| file.extension().is_some_and(|it| it == "dwp")).cloned();
        let mut package_paths: Vec<PathBuf> = given.chain(named).collect();
        package_paths.dedup();
        Self { package_paths, packages: OnceCell::new(), folders }
    }

    /// All that may hold the unit `id`, which the compiler wrote to `path`. Each is read only when it is asked for.
    pub fn candidates(&self, id: DwoId, path: &Path, parent: &Dwarf<Reader>) -> impl Iterator<Item = Dwarf<Reader>> {
        let package = |elf: &Elf| {
            DwarfPackage::load(|id| reader(elf, id.dwo_name()), Reader::new(Default::default(), LittleEndian))
        };
        let packages =
            self.packages.get_or_init(|| self.package_paths.iter().filter_map(|it| with_elf(it, package)).collect());
        let moved = self.folders.iter().filter_map(|folder| Some(folder.join(path.file_name()?)));
        let files = std::iter::once(path.to_owned()).chain(moved).filter_map(|path| {
            let mut dwarf = with_elf(&path, |elf| Dwarf::load(|id| reader(elf, id.dwo_name())))?;
            dwarf.make_dwo(parent);
            Some(dwarf)
        });
        packages.iter().filter_map(move |package| package.find_cu(id, parent).ok()?).chain(files)
    }
}
