//! System calls in the process, made by one of its threads.
//!
//! They are made from a page of our own, which no swap moves. The call that maps that page is made from padding at the
//! end of a module's code.

use std::time::{Duration, Instant};

use reopt_process::{
    Backing, Catcher, Detour, Mapping, PAGE, Process, ProcessError, Returned, STORE, STUB_LEN, Syscall,
};

use crate::error::{Error, Result};

const MAGIC: [u8; 16] = *b"reopt stub page\0";
/// Where the stub is in its page.
const STUB: u64 = 64;
/// No call is begun after this share of `--max-pause`. The rest is for that call, and for noise.
const STOP_SHARE: u32 = 25;
const RETRY_AFTER: Duration = Duration::from_millis(2);

pub(crate) struct Remote {
    pub catcher: Catcher,
    page: Option<u64>,
    pub padding: Option<u64>,
    time_per_stop: Duration,
    /// How long to wait for a process in which no thread can be used.
    pub patience: Duration,
}

impl Remote {
    /// Adopts the page of an earlier run.
    pub fn new(process: &Process, mappings: &[Mapping], max_pause: Duration) -> Self {
        reopt_process::prepare_stubs();
        let code = mappings.iter().filter(|m| m.executable && !m.writable && m.backing == Backing::Anonymous);
        // The kernel may have joined it to a neighbour.
        let mut ends = code.flat_map(|mapping| [mapping.range.start, mapping.range.end - PAGE]);
        let page = ends.find(|&at| process.read_vec(at, STUB as usize).is_ok_and(|bytes| bytes == header()));
        let (catcher, padding, patience) = Default::default();
        Self { catcher, page, padding, time_per_stop: max_pause / STOP_SHARE, patience }
    }

    /// Maps the page if need be, and makes sure that no thread has a call of ours still to make.
    pub fn prepare(&mut self, process: &Process) -> Result<u64> {
        if let Some(page) = self.page {
            return self.erase_stub(process, page + STUB, &[0; STUB_LEN]).map(|()| page);
        }
        let no_room = || Error::CacheRefused("its code has no padding from which to make a system call".into());
        let mapped = self.stop(process, self.padding.ok_or_else(no_room)?, |detour| {
            // Without these nothing could be patched, so the page would be of no use.
            detour.permits(&Syscall::move_pages(PAGE, PAGE, PAGE))?;
            detour.call(&Syscall::map_code_page())
        })?;
        let page = mapped.map_err(Error::from_mmap)?;
        process.write(page, &header())?;
        Ok(*self.page.insert(page))
    }

    /// Replaces a stub that a killed controller has left with `original`, once no thread is in it.
    pub fn erase_stub(&mut self, process: &Process, at: u64, original: &[u8]) -> Result<()> {
        let memory = process.read_vec(at, STUB_LEN)?;
        if memory == original || !reopt_process::is_stub(&memory) {
            return Ok(());
        }
        let stub = at - STORE.len() as u64..at + STUB_LEN as u64;
        for tid in process.threads()? {
            if self.catcher.look(process, tid, |position| stub.contains(&position.ip))?.is_none_or(|is_in| is_in)
                && process.has_user_thread(tid)
            {
                return Err(ProcessError::Busy("a thread may still be in a system call stub").into());
            }
        }
        Ok(process.write(at, original)?)
    }

    pub fn call(&mut self, process: &Process, call: Syscall) -> Result<Returned> {
        let mut returned = Ok(0);
        self.each(process, &[call], |detour, call| detour.call(call).map(|value| returned = value).map(|()| true))?;
        Ok(returned)
    }

    /// Calls `step` on each item until it returns false, in as many stops as that takes. A step that fails with `Busy` is
    /// made again in another stop.
    pub fn each<T: Sync>(
        &mut self,
        process: &Process,
        items: &[T],
        mut step: impl FnMut(&mut Detour, &T) -> reopt_process::Result<bool> + Send,
    ) -> Result<()> {
        let (mut rest, time) = (items, self.time_per_stop);
        while !rest.is_empty() {
            let stub = self.prepare(process)? + STUB;
            self.stop(process, stub, |detour| {
                while let [item, later @ ..] = rest {
                    rest = if step(detour, item)? { later } else { &[] };
                    if detour.stopped().elapsed() > time {
                        break;
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Replaces an aligned pointer in the process's data. No thread sees half of it. Fails if it is no longer `old`.
    pub fn store(&mut self, process: &Process, at: u64, old: u64, new: u64) -> Result<()> {
        let mappings = process.mappings()?;
        let Some(mapping) = mappings.iter().find(|m| m.range.contains(&at) && !m.executable) else {
            return Err(Error::ModuleChanged);
        };
        let store = Syscall::store_and_protect(at, new, mapping.writable);
        let mut stored = Ok(0);
        self.each(process, &[store], |detour, store| {
            // Its library may have been replaced since we looked.
            if process.read_u64(at).ok() == Some(old) {
                detour.permits(store)?;
                stored = if mapping.writable { Ok(0) } else { detour.call(&Syscall::protect(at, true))? };
                stored = if stored.is_ok() { detour.call(store)? } else { stored };
            }
            Ok(true)
        })?;
        match stored {
            _ if process.read_u64(at).ok() == Some(new) => Ok(()),
            Ok(_) | Err(reopt_process::Errno::EFAULT) => Err(Error::ModuleChanged),
            Err(errno) => Err(Error::CacheRefused(format!("mprotect failed with {errno}"))),
        }
    }

    fn stop<T: Send>(
        &mut self,
        process: &Process,
        stub: u64,
        mut work: impl FnMut(&mut Detour) -> reopt_process::Result<T> + Send,
    ) -> Result<T> {
        let began = Instant::now();
        loop {
            match self.catcher.any(process, |stopped| stopped.detour(stub, &mut work)) {
                Err(ProcessError::Asleep) if began.elapsed() < self.patience => std::thread::sleep(RETRY_AFTER),
                outcome => return Ok(outcome?),
            }
        }
    }
}

fn header() -> Vec<u8> {
    [&MAGIC[..], &[0; STUB as usize - MAGIC.len() - STORE.len()], &STORE].concat()
}
