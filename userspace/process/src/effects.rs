//! Keeping the memo of a held process true through the calls that we have it make.

use procfs::process::Status;

use crate::PAGE;
use crate::memory_limits::MemoryLimit;
use crate::process::{Backing, Mapping, Process};
use crate::syscall::Syscall;

/// `returned` is `None` if the call has failed.
pub(crate) fn note(process: &Process, call: &Syscall, returned: Option<u64>) {
    let [_, len, protection, flags, _, offset] = call.arguments;
    let has = |word: u64, bit: i32| word & bit as u64 != 0;
    match (call.number, returned) {
        (libc::SYS_madvise | libc::SYS_close | libc::SYS_socketpair | libc::SYS_recvmsg, _) => return,
        (libc::SYS_mmap, Some(start)) if has(flags, libc::MAP_PRIVATE) => {
            let new = Mapping {
                range: start..start + len.next_multiple_of(PAGE),
                writable: has(protection, libc::PROT_WRITE),
                executable: has(protection, libc::PROT_EXEC),
                shared: false,
                file_offset: offset,
                backing: if has(flags, libc::MAP_ANONYMOUS) { Backing::Anonymous } else { Backing::Stored },
            };
            process.memo.revise(|mappings| insert(mappings, &new));
            process.memo.revise(|limits| charge(limits, &new));
        }
        (libc::SYS_mprotect, _) => process.memo.revise::<Vec<Mapping>>(|_| false),
        _ => {
            process.memo.revise::<Vec<Mapping>>(|_| false);
            process.memo.revise::<Vec<(MemoryLimit, u64)>>(|_| false);
        }
    }
    process.memo.revise::<Status>(|_| false);
}

/// Unlike the kernel, it joins no neighbours.
fn insert(mappings: &mut Vec<Mapping>, new: &Mapping) -> bool {
    let first = mappings.partition_point(|old| old.range.end <= new.range.start);
    let after = mappings.partition_point(|old| old.range.start < new.range.end);
    let met = &mappings[first..after];
    let head = met.first().map(|old| Mapping { range: old.range.start..new.range.start, ..old.clone() });
    let tail = met.last().map(|old| Mapping { range: new.range.end..old.range.end, ..old.clone() });
    mappings
        .splice(first..after, [head, Some(new.clone()), tail].into_iter().flatten().filter(|it| !it.range.is_empty()));
    true
}

/// As if all of it were new, and in use.
fn charge(limits: &mut Vec<(MemoryLimit, u64)>, new: &Mapping) -> bool {
    for (limit, left) in limits {
        *left = left.saturating_sub(match limit {
            MemoryLimit::Mappings => 2,
            MemoryLimit::Data | MemoryLimit::Overcommit if !new.writable => 0,
            _ => new.range.end - new.range.start,
        });
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_mapping_takes_the_place_of_what_it_meets() {
        let [writable, executable, shared] = [false; 3];
        let of = |range| Mapping { range, writable, executable, shared, file_offset: 0, backing: Backing::Anonymous };
        let mut mappings = vec![of(0..4), of(6..9), of(12..13)];
        [1..2, 3..7, 10..11, 12..13].into_iter().for_each(|range| _ = insert(&mut mappings, &of(range)));
        assert_eq!(mappings, [0..1, 1..2, 2..3, 3..7, 7..9, 10..11, 12..13].map(of));
    }
}
