//! System calls in the process, made by one of its threads.
//!
//! They are made from a page of our own, which no swap moves. The call that maps that page is made from padding at the
//! end of a module's code.

use std::time::{Duration, Instant};

use reopt_process::{
    Backing, Catcher, Detour, Mapping, PAGE, Process, ProcessError, Returned, STORE, STUB_LEN, Syscall, is_stub,
};

use super::latch::Latch;
use crate::error::{Error, Result};

const MAGIC: [u8; 16] = *b"reopt stub page\0";
/// A stub that a killed controller has left stays for good, since a signal handler may yet return into it. So the page has
/// a slot for each of many stubs, and its first is for the magic.
const SLOT_LEN: u64 = 128;
/// No call is begun after this share of `--max-pause`. The rest is for that call, and for noise.
const STOP_SHARE: u32 = 25;
const RETRY_AFTER: Duration = Duration::from_millis(2);
/// A thread that works in the kernel, or waits for a CPU there, shows where it is only once it returns or sleeps.
const LONGEST_LOOK: Duration = Duration::from_secs(3);

pub(crate) struct Remote {
    pub catcher: Catcher,
    /// Where the stubs of its page are, from the one in use on.
    slots: std::ops::Range<u64>,
    /// No thread is in the stubs before this one.
    settled: u64,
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
        let ends = code.flat_map(|mapping| [mapping.range.start, mapping.range.end - PAGE]);
        let pages = ends.filter(|&at| process.read_vec(at, MAGIC.len()).is_ok_and(|bytes| bytes == MAGIC));
        let is_used = |page: &u64| process.read_vec(page + PAGE - SLOT_LEN, STUB_LEN).is_ok_and(|last| is_stub(&last));
        let slots = pages.min_by_key(is_used).map_or(0..0, |page| page + SLOT_LEN..page + PAGE);
        let (catcher, padding, patience) = Default::default();
        Self { catcher, settled: slots.start, slots, padding, time_per_stop: max_pause / STOP_SHARE, patience }
    }

    pub fn has_stub_at(&self, at: u64) -> bool {
        let is_in_page = self.slots.end.checked_sub(PAGE).is_some_and(|page| (page..self.slots.end).contains(&at));
        is_in_page || self.padding.is_some_and(|stub| (stub..stub + STUB_LEN as u64).contains(&at))
    }

    /// Fails while a thread has a call of ours, or of a killed controller, still to make.
    pub fn settle(&mut self, process: &Process) -> Result<()> {
        while !self.slots.is_empty() && is_stub(&process.read_vec(self.slots.start, STUB_LEN)?) {
            self.slots.start += SLOT_LEN;
        }
        if self.settled < self.slots.start {
            self.ensure_vacant(process, self.settled..self.slots.start - STORE.len() as u64)?;
            self.settled = self.slots.start;
        }
        Ok(())
    }

    /// Settles, and maps a page if need be. Returns the place for the next stub.
    pub fn prepare(&mut self, process: &Process) -> Result<u64> {
        self.settle(process)?;
        if self.slots.is_empty() {
            let no_room = || Error::CacheRefused("its code has no padding from which to make a system call".into());
            let mapped = self.stop(process, self.padding.ok_or_else(no_room)?, |detour| {
                // Without these nothing could be patched, so the page would be of no use.
                let needed =
                    [Syscall::map_code_page(), Syscall::move_pages(PAGE, PAGE, PAGE), Syscall::unmap(PAGE, PAGE)];
                needed.iter().try_for_each(|call| detour.permits(call))?;
                detour.call(&Syscall::map_code_page())
            })?;
            let page = mapped.map_err(|errno| Error::from_mmap(process, errno))?;
            let mut bytes =
                [&[0; SLOT_LEN as usize - STORE.len()][..], &STORE].concat().repeat((PAGE / SLOT_LEN) as usize);
            bytes[..MAGIC.len()].copy_from_slice(&MAGIC);
            process.write(page, &bytes)?;
            (self.slots, self.settled) = (page + SLOT_LEN..page + PAGE, page + SLOT_LEN);
        }
        Ok(self.slots.start)
    }

    fn ensure_vacant(&mut self, process: &Process, stubs: std::ops::Range<u64>) -> Result<()> {
        let stubs = stubs.start - STORE.len() as u64..stubs.end;
        for tid in process.threads()? {
            let began = Instant::now();
            while self.catcher.look(process, tid, |position| stubs.contains(&position.ip))? != Some(false)
                && process.has_user_thread(tid)
            {
                if began.elapsed() >= LONGEST_LOOK {
                    return Err(ProcessError::Busy("a thread may still be in a system call stub").into());
                }
                std::thread::sleep(RETRY_AFTER);
            }
        }
        Ok(())
    }

    /// Replaces a stub that a killed controller has left in padding with `original`, once no thread is in it.
    pub fn erase_stub(&mut self, process: &Process, at: u64, original: &[u8]) -> Result<()> {
        let memory = process.read_vec(at, STUB_LEN)?;
        if memory == original || !is_stub(&memory) {
            return Ok(());
        }
        self.ensure_vacant(process, at..at + STUB_LEN as u64)?;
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
            let stub = self.prepare(process)?;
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
    pub fn store(&mut self, process: &Process, latch: Option<Latch>, at: u64, (old, new): (u64, u64)) -> Result<()> {
        let mappings = process.mappings()?;
        let Some(mapping) = mappings.iter().find(|m| m.range.contains(&at) && !m.executable) else {
            return Err(Error::ModuleChanged);
        };
        let store = Syscall::store_and_protect(at, new, mapping.writable);
        let (mut stored, mut has_begun) = (Ok(0), false);
        self.each(process, &[store], |detour, store| {
            Latch::hold(latch, process, || {
                // Its library may have been replaced since we looked. A signal may have come just after the store.
                if process.read_u64(at).is_ok_and(|now| now == old || (now == new && has_begun)) {
                    detour.permits(store)?;
                    has_begun = true;
                    stored = if mapping.writable { Ok(0) } else { detour.call(&Syscall::protect(at, true))? };
                    stored = if stored.is_ok() { detour.call(store)? } else { stored };
                }
                Ok(true)
            })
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
