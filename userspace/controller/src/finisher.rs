//! The routine through which a thread finishes a blocking transfer that a pause has cut short.
//!
//! It has a page of its own, which the very first pause maps, so that no pause comes before it.

use reopt_process::{Backing, Mapping, PAGE, Syscall, Process};
use reopt_rewrite::{Fragment, runtime};

use crate::subject::Subject;
use crate::{Error, Result};

/// Where in the page its unwind data starts.
const METADATA: u64 = 256;

fn routine(page: u64) -> Result<Fragment> {
    Ok(runtime::transfer_finisher(page..page + METADATA)?)
}

/// Finds the routine that an earlier run left, and has pauses use it.
pub(crate) fn adopt(target: &Process) -> Result<Option<u64>> {
    let code = routine(0)?.bytes;
    let holds_it = |map: &Mapping| {
        (map.executable && !map.writable && map.backing == Backing::Anonymous)
            && map.range.end - map.range.start == PAGE
            && target.read_vec(map.range.start, code.len()).is_ok_and(|bytes| bytes == code)
    };
    let page = target.mappings()?.into_iter().find(holds_it).map(|map| map.range.start);
    Ok(page.inspect(|&page| target.finish_transfers_at(page)))
}

impl Subject {
    /// `None` if the target refuses the page. It will refuse a cache too, and that names the cause.
    pub fn install_finisher(&mut self) -> Result<Option<u64>> {
        let mut page = adopt(&self.tracee.target)?;
        if page.is_none() {
            let (code, stub) = (routine(0)?.bytes, self.tracee.stub_site(&self.modules)?);
            page = self.tracee.pause(|paused| {
                let Ok(page) = paused.syscall(stub, &Syscall::map_code_page())? else { return Ok(None) };
                paused.target().write(page, &code)?;
                paused.target().finish_transfers_at(page);
                Ok(Some(page))
            })?;
        }
        // The address space that a cache only reserves would then be filled and locked too.
        if page.is_some_and(|page| self.tracee.target.is_locked(page)) {
            return Err(Error::CacheRefused(
                "it locks all its memory (mlockall), and would lock the whole cache".into(),
            ));
        }
        Ok(page)
    }

    /// Lets unwinders walk it, for a thread that is cancelled there.
    pub fn publish_finisher(&mut self, page: Option<u64>) -> Result<()> {
        let Some(page) = page.filter(|&page| !self.cache.has_code_at(page)) else { return Ok(()) };
        let routine = routine(page)?;
        let metadata = routine.metadata(page + METADATA, false)?;
        self.tracee.target.write(page + METADATA, &metadata.bytes)?;
        self.cache.add_outside(&self.tracee.target, page..page + u64::from(routine.code_len), metadata.eh_frame_hdr)
    }
}
