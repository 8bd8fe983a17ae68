//! What rules out a process, or calls from its cache, and shows without changing it.

use reopt_process::{Backing, Process};
use reopt_rewrite::unwinder::{FIND, LIST};

use super::modules::{Module, Modules};
use super::runtimes::Verdict;

/// Why nothing in the process may be copied.
pub(crate) fn to_anything(process: &Process, modules: &Modules) -> Option<String> {
    let reason = |module: &Module| match module.findings.verdict {
        Some(Verdict::Process(why)) => Some(why),
        _ => None,
    };
    if process.pid() == std::process::id() as i32 {
        Some("it is reopt itself".into())
    } else if let Some(why) = modules.iter().find_map(reason) {
        Some(why.into())
    } else if modules.iter().any(|module| module.is_main) {
        None
    } else if has_remapped_itself(process) {
        Some(
            "it has moved its code from its file onto anonymous or huge pages, where it cannot be patched safely"
                .into(),
        )
    } else {
        let remedy = if reopt_process::effective_user() == 0 {
            ""
        } else {
            "; if the file was deleted or replaced, run as root"
        };
        Some(format!("its executable cannot be read as an x86-64 ELF file{remedy}"))
    }
}

/// Whether what is mapped at its entry point is not its executable.
fn has_remapped_itself(process: &Process) -> bool {
    let (Some(entry), Ok(mappings)) = (process.entry_point(), process.mappings()) else { return false };
    let executable = process.open_executable().and_then(|file| file.metadata()).ok();
    mappings.iter().find(|mapping| mapping.range.contains(&entry)).is_some_and(|mapping| match mapping.backing {
        Backing::File { id: (.., inode), .. } => {
            executable.is_some_and(|it| std::os::unix::fs::MetadataExt::ino(&it) != inode)
        }
        _ => true,
    })
}

/// Whether `dlmopen` has loaded another glibc. A wrapper for `dl_iterate_phdr` would list the first one's objects.
pub(crate) fn has_namespaces(modules: &Modules) -> bool {
    modules.iter().filter(|module| module.image.soname.as_deref() == Some("libc.so.6")).count() > 1
}

/// Why calls must not be made from the cache.
pub(crate) fn to_calls(process: &Process, modules: &Modules) -> Option<String> {
    if process.has_shadow_stack() {
        return Some("it has a shadow stack, so return addresses cannot be translated for dlsym".into());
    }
    if let Some(path) = modules.unknown_library(process) {
        return Some(format!("{} cannot be read, and may have an unwinder", path.display()));
    }
    let has_namespaces = has_namespaces(modules);
    if has_namespaces && modules.iter().all(|module| module.image.exports(FIND).next().is_none()) {
        return Some("it uses dlmopen with a glibc before 2.35, so unwinders would not find the cache".into());
    }
    let is_stuck = |module: &&Module| {
        let (unwinder, image) = (&module.findings.unwinder, &module.image);
        let mut lookups = unwinder.references.iter().filter(|reference| reference.service.is_lookup());
        unwinder.is_opaque
            || (has_namespaces && unwinder.is_present && image.imports(LIST) && !image.imports(FIND))
            || lookups.any(|reference| !module.has_code_at(reference.end.loaded(module.bias)))
    };
    modules
        .iter()
        .find(is_stuck)
        .map(|module| format!("{} has an unwinder that would not find the cache", module.name()))
}
