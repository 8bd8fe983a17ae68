//! Finding free address space within a 32-bit displacement of some code, out of the way of the heap, the stack and the
//! mappings that the program will make.

use std::ops::Range;

use reopt_process::{Backing, HUGE_PAGE, Mapping};

const REACH: u64 = (1 << 31) - (16 << 20);
const LOWEST: u64 = 4 << 20;
/// How much a heap is assumed to want. If we must be nearer, `malloc` goes over to `mmap` when it meets us.
const HEAP_WISH: u64 = 64 << 30;
const HEAP_MINIMUM: u64 = 256 << 20;
const STACK_MARGIN: u64 = 256 << 20;

pub(crate) fn reaches(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.end.max(b.end) - a.start.min(b.start) <= REACH
}

/// Whether `at` is where the kernel loads programs, far from where it puts libraries and other mappings.
fn is_apart(at: u64) -> bool {
    at < 1 << 32 || (0x5500_0000_0000..0x6600_0000_0000).contains(&at)
}

/// `program_end` is where the heap will start if there is none yet. `stack_limit` is `None` if it is unlimited.
pub(crate) fn find(
    mappings: &[Mapping],
    code: &Range<u64>,
    len: u64,
    program_end: u64,
    stack_limit: Option<u64>,
) -> Option<u64> {
    let heap_end = mappings.iter().rfind(|m| m.backing == Backing::Heap).map_or(program_end, |heap| heap.range.end);
    let floors = [LOWEST].into_iter().chain(mappings.iter().map(|mapping| mapping.range.end + HUGE_PAGE));
    let candidates =
        floors.zip(mappings).take_while(|(_, above)| above.range.start >> 47 == 0).filter_map(|(floor, above)| {
            let margin =
                if above.backing == Backing::Stack { stack_limit?.saturating_add(STACK_MARGIN) } else { HUGE_PAGE };
            let top = above.range.start.saturating_sub(margin).min(code.start + REACH);
            let highest = top.checked_sub(len)? / HUGE_PAGE * HUGE_PAGE;
            let lowest = floor.max(code.end.saturating_sub(REACH)).next_multiple_of(HUGE_PAGE);
            // The kernel puts a new mapping at the top of the highest gap that it fits, but never above the first libraries.
            let start = if is_apart(code.start) { highest } else { lowest };
            let is_in_demand = above.backing != Backing::Stack && !is_apart(above.range.start) && !is_apart(start);
            let heap_room = start.checked_sub(heap_end).unwrap_or(u64::MAX);
            let fits = lowest <= highest && reaches(code, &(start..start + len)) && heap_room >= HEAP_MINIMUM;
            fits.then_some((heap_room < HEAP_WISH, is_in_demand, start.abs_diff(code.start), start))
        });
    candidates.min().map(|(.., start)| start)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1 << 20;
    const STACK: u64 = 0x7ffc_0000_0000;

    fn mapping(range: Range<u64>, backing: Backing) -> Mapping {
        Mapping { range, writable: false, executable: false, shared: false, file_offset: 0, backing }
    }

    fn process(program: u64) -> Vec<Mapping> {
        vec![
            mapping(program..program + MB, Backing::Anonymous),
            mapping(program + 8 * MB..program + 16 * MB, Backing::Heap),
            mapping(STACK..STACK + MB, Backing::Stack),
        ]
    }

    #[test]
    fn a_position_independent_program_gets_its_cache_below_it() {
        let program = 0x5555_0000_0000;
        let found = find(&process(program), &(program..program + MB), 64 * MB, program + MB, Some(8 * MB));
        assert_eq!(found, Some(program - 66 * MB));
    }

    #[test]
    fn a_program_at_a_low_address_leaves_its_heap_all_the_room_that_reach_allows() {
        let found = find(&process(4 * MB), &(4 * MB..5 * MB), 64 * MB, 5 * MB, Some(8 * MB));
        assert_eq!(found, Some(4 * MB + REACH - 64 * MB));
    }

    #[test]
    fn libraries_get_their_cache_where_new_mappings_come_last() {
        let (program, library) = (0x5555_0000_0000, STACK - 1024 * MB);
        let mut mappings = process(program);
        mappings.insert(2, mapping(library..library + 2 * MB, Backing::Anonymous));
        let place = |limit| find(&mappings, &(library..library + 2 * MB), 64 * MB, program + MB, Some(limit));
        assert_eq!(place(8 * MB), Some(library + 4 * MB));
        assert_eq!(place(800 * MB), Some(library + 2 * MB - REACH));
    }

    #[test]
    fn the_stack_keeps_its_room_to_grow() {
        let library = STACK - 1024 * MB;
        let mappings = [mapping(LOWEST..library + MB, Backing::Anonymous), mapping(STACK..STACK + MB, Backing::Stack)];
        let place = |limit| find(&mappings, &(library..library + MB), 64 * MB, 0, limit);
        assert_eq!(place(Some(8 * MB)), Some(library + 4 * MB));
        assert_eq!(place(Some(800 * MB)), None);
        assert_eq!(place(None), None);
    }
}
