//! Making calls from the cache safe: unwinders must find its frames, and `dlopen` and `dlsym` must not see them.

use std::collections::BTreeMap;

use reopt_process::Process;
use reopt_rewrite::{runtime, sites};

use crate::arena::Region;
use crate::modules::{Module, Modules};
use crate::patcher::Layer;
use crate::subject::Subject;
use crate::{Result, unwinders};

const CALLER_SENSITIVE: [&str; 4] = ["dlopen", "dlmopen", "dlsym", "dlvsym"];

/// Why calls must not be made from the cache in this process, if that shows without changing it.
pub(crate) fn obstacle(target: &Process, modules: &Modules) -> Option<String> {
    if target.has_shadow_stack() {
        return Some("it has a shadow stack, so return addresses cannot be translated for dlsym".into());
    }
    unwinders::obstacle(target, modules)
}

/// The module's functions that look up their caller's library. Before glibc 2.34 they were in libdl.
fn caller_sensitive(module: &Module) -> impl Iterator<Item = (&'static str, u64)> {
    let is_glibc = matches!(module.image.soname.as_deref(), Some("libc.so.6" | "libdl.so.2"));
    CALLER_SENSITIVE.into_iter().filter(move |_| is_glibc).filter_map(|name| Some((name, module.symbol(name)?)))
}

impl Subject {
    pub fn is_hook_site(&self, at: u64) -> bool {
        let Some(module) = self.modules.at(at) else { return false };
        let start = module.function_at(at).map(|function| function.start);
        caller_sensitive(module).any(|(_, function)| Some(function) == start)
    }

    /// Returns why it could not be done, in which case calls must stay in the original.
    pub fn install_hooks(&mut self) -> Result<Option<String>> {
        let finisher = self.install_finisher()?;
        if let Some(why) = self.hook_unwinders()? {
            return Ok(Some(why));
        }
        self.has_hooks = true;
        self.publish_finisher(finisher)?;
        let directory = self.cache.directory(&self.tracee.target)?;
        let mut patches = BTreeMap::new();
        for (name, start) in self.modules.iter().flat_map(caller_sensitive).collect::<Vec<_>>() {
            let failure = || Ok(Some(format!("{name} cannot be told its real caller")));
            let (Some(arena), Ok(function)) = (self.arena_at(start)?, self.code().function(start, &[])) else {
                return failure();
            };
            let room = self.cache.arenas[arena].room(Region::Counting);
            let Some((site, stub)) = runtime::caller_hook(room, directory, &function)? else { return failure() };
            self.cache.add_support(&self.tracee.target, arena, &stub)?;
            patches.extend(sites::jump(site, stub.base).map(|jump| (site, jump)));
        }
        self.patch(Layer::Hooks, patches).map(|()| None)
    }
}
