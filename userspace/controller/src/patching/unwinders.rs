//! Letting the target's unwinders find the cache's frames, and name them by their originals.
//!
//! Every way by which an unwinder reaches a [`Service`] is pointed at a wrapper for it. That is the service's symbol, for
//! what is bound from now on; the slots and pointers that hold its address already; and the calls to it, where it is
//! linked into the same file. They stay so for as long as a frame could be in the cache: for good.

use reopt_image::Svma;
use reopt_process::{Process, ProcessError};
use reopt_rewrite::runtime;
use reopt_rewrite::sites::{self, PATCH_LEN};
use reopt_rewrite::unwinder::{self, Service};

use super::latch::Latch;
use super::modules::{Module, Modules};
use super::obstacles;
use super::target::Target;
use super::text::{Change, read_code};
use crate::error::{Error, Result};

const CHUNK_BYTES: u64 = 1 << 20;
/// How much of a module's data is searched for pointers.
const MOST_CHUNKS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Holder {
    /// The value of a dynamic symbol, which counts from this bias.
    Symbol(u64),
    Pointer,
    /// An instruction that ends with a displacement. The place is its last five bytes.
    Instruction,
}

/// A place that leads to a service.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Way {
    holder: Holder,
    at: u64,
    service: Service,
    real: u64,
}

/// Hooks the modules that are not hooked yet. Returns why it could not be done.
pub(crate) fn hook(target: &mut Target) -> Result<Option<String>> {
    target.wrappers.get_or_insert_default();
    let pending: Vec<u64> = target.modules.iter().filter(|it| !it.is_hooked).map(|it| it.extent.start).collect();
    if pending.is_empty() {
        return Ok(None);
    }
    let (mappings, mut is_complete) = (target.process.mappings()?, true);
    // In this order, what is bound or copied meanwhile gets a wrapper's address. Lookups come first, since a backtrace
    // starts in its wrapper.
    let finders = [definitions, slots, instructions, stored_pointers];
    for (is_lookup, find) in [true, false].into_iter().flat_map(|is_lookup| finders.map(|find| (is_lookup, find))) {
        let modules = pending.iter().filter_map(|&start| target.modules.at(start));
        let ways: Vec<Way> = modules.flat_map(|module| find(&target.process, &target.modules, module)).collect();
        let mut changes = Vec::new();
        for way in ways.into_iter().filter(|way| way.service.is_lookup() == is_lookup) {
            match redirect(target, way, &mut changes) {
                Ok(false) if is_lookup => {
                    let name = target.modules.at(way.at).map(Module::name).unwrap_or_default();
                    return Ok(Some(format!("the way from {name} to its unwind tables cannot be redirected")));
                }
                // A library is coming or going. Backtraces can wait for the next look.
                Err(Error::ModuleChanged | Error::Process(ProcessError::Busy(_))) if !is_lookup => is_complete = false,
                outcome => _ = outcome?,
            }
        }
        target.rewrite(&changes, false)?;
    }
    for start in pending {
        target
            .modules
            .at_mut(start)
            .into_iter()
            .for_each(|module| module.is_hooked = is_complete && module.is_relocated(&mappings));
    }
    Ok(None)
}

/// Returns whether it could be done. Code is not changed yet, but added to `changes`.
fn redirect(target: &mut Target, Way { holder, at, service, real }: Way, changes: &mut Vec<Change>) -> Result<bool> {
    let Some(arena) = target.arena_at(if target.modules.at(real).is_some() { real } else { at })? else {
        return Ok(false);
    };
    let wrapper = match target.wrappers.get_or_insert_default().get(&(service, real, arena)) {
        Some(&wrapper) => wrapper,
        None => {
            let directory = target.cache.directory(&target.process)?;
            target.add_routine(arena, |room| runtime::wrapper(room, directory, service, real))?
        }
    };
    target.wrappers.get_or_insert_default().insert((service, real, arena), wrapper);
    let may_go = !target.modules.is_permanent(at);
    if may_go && !target.install_latch()? {
        return Ok(false);
    }
    let (process, latch) = (&target.process, target.swapper.latch.filter(|_| may_go));
    match holder {
        // Written from outside, since making the page writable would split its mapping.
        Holder::Symbol(bias) => Latch::hold(latch, process, || {
            match process.read_u64(at).is_ok_and(|now| now == real.wrapping_sub(bias)) {
                true => process.write(at, &wrapper.wrapping_sub(bias).to_le_bytes()),
                false => Ok(()),
            }
        })?,
        Holder::Pointer => {
            target.remote.store(process, latch, at, (real, wrapper))?;
            target.forget_binding(at);
        }
        Holder::Instruction => {
            let Some((mut from, mut to)) = sites::jump(at, real).zip(sites::jump(at, wrapper)) else {
                return Ok(false);
            };
            from[0] = read_code(process, at, 1)?[0];
            to[0] = from[0];
            changes.push(Change { at, from, to });
        }
    }
    Ok(true)
}

/// The services that the module gives to others. A program may have a `backtrace` of its own that does something else.
fn exported(module: &Module) -> impl Iterator<Item = (Service, u64, u64)> {
    let is_known = module.findings.is_c_library || module.image.exports("unw_backtrace").next().is_some();
    let names = Service::NAMES.into_iter().filter(move |(service, _)| is_known || *service != Service::Backtrace);
    let loaded = move |service| {
        move |(start, word): (Svma, Svma)| (service, start.loaded(module.bias), word.loaded(module.bias))
    };
    names.flat_map(move |(service, name)| module.image.exports(name).map(loaded(service)))
}

fn definitions(process: &Process, modules: &Modules, module: &Module) -> Vec<Way> {
    let way = |(service, real, word): (Service, u64, u64)| match service {
        Service::ListObjects if obstacles::has_namespaces(modules) => None,
        // This serves the copies of glibc that `dlmopen` loads later too.
        Service::FindObject if let Some(at) = find_object_pointer(process, module, real) => {
            let real =
                process.read_u64(at).ok().filter(|&real| modules.at(real).is_some_and(|it| it.has_code_at(real)))?;
            Some(Way { holder: Holder::Pointer, at, service, real })
        }
        _ => Some(Way { holder: Holder::Symbol(module.bias), at: word, service, real })
            .filter(|_| process.read_u64(word).is_ok_and(|now| now == real.wrapping_sub(module.bias))),
    };
    exported(module).filter_map(way).collect()
}

/// Those that are bound. One that is not yet will be bound to a wrapper.
fn slots(process: &Process, modules: &Modules, module: &Module) -> Vec<Way> {
    let is_wanted = |service: Service| module.findings.unwinder.is_present || !service.is_lookup();
    let mut ways = Vec::new();
    for (service, name) in Service::NAMES.into_iter().filter(|(service, _)| is_wanted(*service)) {
        for at in module.image.slots_for(name).map(|slot| slot.loaded(module.bias)) {
            let real = process.read_u64(at).unwrap_or(0);
            let Some(owner) = modules.at(real) else { continue };
            let is_service = exported(owner).any(|(found, start, _)| (found, start) == (service, real));
            let is_redirected = match service {
                Service::ListObjects => obstacles::has_namespaces(modules),
                Service::FindObject => find_object_pointer(process, owner, real).is_some(),
                _ => false,
            };
            // A program that is not position-independent lends its own stub as a function's address.
            let is_lent = service.is_lookup() && owner.id != module.id && owner.is_stub(real);
            ways.extend(((is_service || is_lent) && !is_redirected).then_some(Way {
                holder: Holder::Pointer,
                at,
                service,
                real,
            }));
        }
    }
    ways
}

fn instructions(process: &Process, _: &Modules, module: &Module) -> Vec<Way> {
    let way = |reference: &unwinder::Reference| {
        let (at, real) =
            (reference.end.loaded(module.bias).wrapping_sub(PATCH_LEN as u64), reference.to.loaded(module.bias));
        let is_original = process.read_vec(at, PATCH_LEN).ok()?[1..] == sites::jump(at, real)?[1..];
        (is_original && module.has_code_at(at)).then_some(Way {
            holder: Holder::Instruction,
            at,
            service: reference.service,
            real,
        })
    };
    module.findings.unwinder.references.iter().filter_map(way).collect()
}

/// An unwinder may keep the address of `dl_iterate_phdr` in its data, as libunwind 1.8 does. A static program may
/// call its own services through its offset table, as Rust's do.
fn stored_pointers(process: &Process, modules: &Modules, module: &Module) -> Vec<Way> {
    let unwinder = &module.findings.unwinder;
    if !unwinder.is_present || obstacles::has_namespaces(modules) {
        return Vec::new();
    }
    let own = unwinder.services.iter().map(|&(service, start)| (service, start.loaded(module.bias)));
    let shared = modules
        .iter()
        .flat_map(exported)
        .filter(|it| it.0 == Service::ListObjects && module.image.imports(unwinder::LIST));
    let reals: Vec<(Service, u64)> = own.chain(shared.map(|(service, real, _)| (service, real))).collect();
    let table = module.image.section(".got").map_or(0..0, |table| module.loaded(table));
    let data = module.image.segments.iter().filter(|segment| segment.writable && !reals.is_empty());
    let chunks = data.flat_map(|segment| {
        let start = segment.start.loaded(module.bias);
        let end = start.saturating_add(segment.memory_size);
        (start / 8 * 8..end).step_by(CHUNK_BYTES as usize).map(move |at| (at, CHUNK_BYTES.min(end - at)))
    });
    let mut ways = Vec::new();
    for (start, len) in chunks.take(MOST_CHUNKS) {
        let bytes = process.read_vec(start, len as usize).unwrap_or_default();
        let words = (start..).step_by(8).zip(bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)));
        let way = |(at, word): (u64, u64)| {
            let &(service, real) = reals.iter().find(|(_, real)| *real == word)?;
            // An address below 4 GB could as well be a number.
            let is_pointer =
                real >> 32 != 0 || table.contains(&at) || (service.is_lookup() && unwinder.calls_through_pointer);
            is_pointer.then_some(Way { holder: Holder::Pointer, at, service, real })
        };
        ways.extend(words.filter_map(way));
    }
    ways
}

/// The pointer in the loader's data through which glibc's `_dl_find_object`, at `function`, jumps.
fn find_object_pointer(process: &Process, libc: &Module, function: u64) -> Option<u64> {
    // In memory it may hold one of our patches.
    let bytes = libc.file_bytes(function, 17)?;
    let code = bytes.strip_prefix(&[0xf3, 0x0f, 0x1e, 0xfa]).unwrap_or(&bytes);
    // mov rax, [rip + slot]; jmp [rax + field]
    let [0x48, 0x8b, 0x05, a, b, c, d, 0xff, 0xa0, e, f, g, h, ..] = *code else { return None };
    let next = function + (bytes.len() - code.len()) as u64 + 7;
    let table = process.read_u64(next.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into())).ok()?;
    Some(table.wrapping_add_signed(i32::from_le_bytes([e, f, g, h]).into())).filter(|at| at % 8 == 0)
}
