//! Putting wrappers around the handlers of faults that the program has set already, and taking them off. Its hook on
//! `rt_sigaction` does the same for later ones.

use reopt_process::{Process, Syscall};
use reopt_rewrite::runtime::{self, FAULTS, Handlers, IGNORE, MOST_HANDLERS};

use super::arena::{Owner, Region};
use super::cache::Cache;
use super::target::{Target, Wrapped};
use crate::error::Result;

/// The kernel's `sigaction`, which starts with the handler.
const ACTION_LEN: u64 = 32;

pub(super) fn prepare(target: &mut Target, arena: usize) -> Result<Handlers> {
    if let Some(wrapped) = &target.fault_handlers {
        return Ok(wrapped.handlers);
    }
    let table = target.take(arena, Region::Data, MOST_HANDLERS * 8 + 2 * ACTION_LEN, Owner::LASTING)?;
    let directory = target.cache.directory(&target.process)?;
    let stubs = target.add_routine(arena, |room| runtime::fault_wrappers(room, directory, table))?;
    Ok(target.fault_handlers.insert(Wrapped { handlers: Handlers { stubs, table }, signals: Vec::new() }).handlers)
}

fn caught(process: &Process) -> Vec<u32> {
    let mask = process.status().map_or(0, |status| status.sigcgt);
    FAULTS.into_iter().filter(|signal| mask >> (signal - 1) & 1 != 0).collect()
}

/// Wraps the handlers of the signals that were not caught when it last looked.
pub(super) fn wrap(target: &mut Target) -> Result<()> {
    let Some(Wrapped { handlers, signals: known }) = target.fault_handlers.clone() else { return Ok(()) };
    let signals = caught(&target.process);
    let new: Vec<u32> = signals.iter().copied().filter(|signal| !known.contains(signal)).collect();
    // The hook fills the table from its start.
    replace(target, &new, handlers.table + MOST_HANDLERS * 8, |process, real| {
        for index in (0..MOST_HANDLERS).rev() {
            let word = handlers.table + index * 8;
            if [0, real].contains(&process.read_u64(word)?) {
                return process.write(word, &real.to_le_bytes()).map(|()| handlers.stub(index));
            }
        }
        Ok(real)
    })?;
    target.fault_handlers = Some(Wrapped { handlers, signals });
    Ok(())
}

/// Also those of earlier runs.
pub(super) fn unwrap(target: &mut Target) -> Result<()> {
    let signals = caught(&target.process);
    if signals.is_empty() || target.cache.arenas.is_empty() {
        return Ok(());
    }
    let scratch = match &mut target.fault_handlers {
        Some(wrapped) => {
            wrapped.signals.clear();
            wrapped.handlers.table + MOST_HANDLERS * 8
        }
        None => target.take(0, Region::Data, 2 * ACTION_LEN, target.hook_owner)?,
    };
    replace(target, &signals, scratch, |_, real| Ok(real))
}

/// Gives each signal the handler that `choose` returns for the program's own. `scratch` has room for two actions.
fn replace(
    target: &mut Target,
    signals: &[u32],
    scratch: u64,
    choose: impl Fn(&Process, u64) -> reopt_process::Result<u64> + Sync,
) -> Result<()> {
    let (Target { process, remote, cache, .. }, [new, old]) = (target, [scratch, scratch + ACTION_LEN]);
    let (process, cache) = (&*process, &*cache);
    remote.each(process, signals, |detour, &signal| {
        if detour.call(&Syscall::signal_action(signal, 0, new))?.is_err() {
            return Ok(true);
        }
        let (before, handler) = (process.read_vec(new, ACTION_LEN as usize)?, process.read_u64(new)?);
        let chosen = if handler > IGNORE { choose(process, behind(process, cache, handler))? } else { handler };
        if chosen != handler {
            process.write(new, &chosen.to_le_bytes())?;
            // Another thread may have set one meanwhile, which has to win.
            if detour.call(&Syscall::signal_action(signal, new, old))?.is_ok()
                && process.read_vec(old, ACTION_LEN as usize)? != before
            {
                let _ = detour.call(&Syscall::signal_action(signal, old, 0))?;
            }
        }
        Ok(true)
    })
}

/// The handler that `handler` wraps, or else itself.
fn behind(process: &Process, cache: &Cache, handler: u64) -> u64 {
    let stub = process.read_vec(handler, 8).ok().filter(|_| cache.contains(handler));
    let word = stub.and_then(|bytes| Handlers::word_of_stub(handler, &bytes));
    word.and_then(|word| process.read_u64(word).ok()).filter(|&real| real > IGNORE).unwrap_or(handler)
}
