//! Bytes that were made for one process, and moving them to the addresses of another.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;
use reopt_process::PAGE;
use reopt_rewrite::Width;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The bytes are moved in pieces of this size, which stay in the processor's cache.
const PIECE: usize = 128 << 10;
const LONGEST_FIELD: usize = 8;

/// The stretches of the first process that each move as a whole. They are sorted and apart.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Places(Vec<Range<u64>>);

/// A stretch, by its number among them.
pub(super) type Place = usize;

impl Places {
    /// `None` if two meet.
    pub(super) fn new(mut ranges: Vec<Range<u64>>) -> Option<Self> {
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.array_windows().all(|[a, b]| a.end <= b.start).then_some(Self(ranges))
    }

    pub(super) fn of(&self, at: u64) -> Option<Place> {
        Some(self.0.partition_point(|range| range.end <= at))
            .filter(|&it| self.0.get(it).is_some_and(|it| it.start <= at))
    }
}

/// How far each of them lies from there in another process, modulo 2^64.
#[derive(Clone)]
pub(crate) struct Shifts {
    places: Places,
    distances: Vec<Option<u64>>,
}

impl Shifts {
    pub(super) fn new(places: &Places) -> Self {
        Self { distances: vec![None; places.0.len()], places: places.clone() }
    }

    /// For the stretch that holds `old`, which is at `new` now.
    pub(super) fn set(&mut self, old: u64, new: u64) {
        self.places.of(old).into_iter().for_each(|place| self.distances[place] = Some(new.wrapping_sub(old)));
    }

    /// `None` is the zero from which an absolute address counts.
    pub(super) fn distance(&self, place: Option<Place>) -> Option<u64> {
        place.map_or(Some(0), |place| *self.distances.get(place)?)
    }

    pub fn moved(&self, old: u64) -> Option<u64> {
        Some(old.wrapping_add(self.distances[self.places.of(old)?]?))
    }

    pub(super) fn known(&self, old: u64) -> Result<u64> {
        self.moved(old).ok_or_else(out_of_reach)
    }

    pub(super) fn range(&self, old: &Range<u64>) -> Result<Range<u64>> {
        self.known(old.start).map(|start| start..start.wrapping_add(old.end.wrapping_sub(old.start)))
    }

    /// The inverse of `moved`.
    pub(super) fn former(&self, new: u64) -> Option<u64> {
        let back = |(range, distance): (&Range<u64>, &Option<u64>)| {
            Some(new.wrapping_sub((*distance)?)).filter(|old| range.contains(old))
        };
        self.places.0.iter().zip(&self.distances).find_map(back)
    }
}

pub(super) fn out_of_reach() -> Error {
    Error::Misfit("its modules lie too far apart".into())
}

/// How a field changes: with the first place, less the second.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Motion {
    width: Width,
    places: [Option<Place>; 2],
    /// The lower half of the address, where the field has only the upper.
    low: u32,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Blob {
    pub at: u64,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    /// With their offsets, in order.
    fields: BTreeMap<Motion, Vec<u32>>,
}

impl Blob {
    pub fn new(at: u64, bytes: Vec<u8>) -> Self {
        Self { at, bytes, fields: BTreeMap::new() }
    }

    pub fn range(&self) -> Range<u64> {
        self.at..self.at.saturating_add(self.bytes.len() as u64)
    }

    /// The field at the address `at` holds `value`, or part of it. They must be sorted before the blob is moved.
    pub fn add_field(&mut self, at: u64, width: Width, value: u64, places: [Option<Place>; 2]) {
        if places[0] != places[1] {
            let low = if width == Width::High32 { value as u32 } else { 0 };
            self.fields.entry(Motion { width, places, low }).or_default().push((at - self.at) as u32);
        }
    }

    /// Forgets the fields that meet any of `replaced`.
    pub fn drop_fields(&mut self, replaced: &RangeSet<u64>) {
        for (motion, offsets) in &mut self.fields {
            let field =
                |offset: u32| self.at + u64::from(offset)..self.at + (offset as usize + motion.width.bytes()) as u64;
            offsets.retain(|&offset| !replaced.overlaps(&field(offset)));
        }
    }

    pub fn sort_fields(&mut self) {
        self.fields.values_mut().for_each(|offsets| offsets.sort_unstable());
    }

    /// Whether each of its jumps and operands spans the same distance for both.
    pub fn is_arranged_alike(&self, one: &Shifts, other: &Shifts) -> bool {
        self.fields.keys().all(|it| it.width != Width::Signed32 || it.distance(one) == it.distance(other))
    }

    /// The offsets of the pages that are not the same for both. It must start on a page.
    pub fn differences(&self, one: &Shifts, other: &Shifts) -> RangeSet<usize> {
        const LEN: usize = PAGE as usize;
        let mut pages = RangeSet::new();
        for (motion, offsets) in self.fields.iter().filter(|(it, _)| it.distance(one) != it.distance(other)) {
            for near in offsets.chunk_by(|a, b| *a as usize / LEN == *b as usize / LEN) {
                let end = near[near.len() - 1] as usize + motion.width.bytes();
                pages.insert(near[0] as usize / LEN * LEN..end.next_multiple_of(LEN));
            }
        }
        pages
    }

    /// Passes on the moved bytes at these offsets, piece by piece, each with its own offset.
    pub fn moved(
        &self,
        shifts: &Shifts,
        wanted: Range<usize>,
        mut take: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (len, mut window) = (self.bytes.len(), Vec::new());
        let moving = || self.fields.iter().map(|(it, all)| (it, it.distance(shifts), all)).filter(|it| it.1 != Some(0));
        for start in (wanted.start..wanted.end.min(len)).step_by(PIECE) {
            let (first, end) = (start.saturating_sub(LONGEST_FIELD), len.min(wanted.end).min(start + PIECE));
            if moving().next().is_none() {
                take(start, &self.bytes[start..end])?;
                continue;
            }
            // With a margin, so that a field which only meets the piece can be changed whole.
            window.clear();
            window.extend(&self.bytes[first..len.min(end + LONGEST_FIELD)]);
            for (motion, distance, offsets) in moving() {
                let within = offsets[offsets.partition_point(|&offset| (offset as usize) < first)..].iter();
                for &offset in within.take_while(|&&offset| (offset as usize) < end) {
                    let field = window.get_mut((offset as usize).wrapping_sub(first)..).zip(distance);
                    field.and_then(|(field, distance)| motion.apply(field, distance)).ok_or_else(out_of_reach)?;
                }
            }
            take(start, &window[start - first..end - first])?;
        }
        Ok(())
    }
}

impl Motion {
    fn distance(&self, shifts: &Shifts) -> Option<u64> {
        Some(shifts.distance(self.places[0])?.wrapping_sub(shifts.distance(self.places[1])?))
    }

    /// `None` if the result does not fit.
    fn apply(&self, field: &mut [u8], distance: u64) -> Option<()> {
        let (mut word, len) = ([0; 8], self.width.bytes());
        word[..len].copy_from_slice(field.get(..len)?);
        let old = match (self.width, u64::from_le_bytes(word)) {
            (Width::Signed32, part) => i64::from(part as i32) as u64,
            (Width::High32, part) => part << 32 | u64::from(self.low),
            (_, part) => part,
        };
        self.width.store(old.wrapping_add(distance), field)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: [u64; 2] = [0x5555_fff8_0000, 0x5556_1000_0000];
    const NEW: [u64; 2] = [0x7f01_2000_0000, 0x7f00_fffc_0000];
    const WIDTHS: [Width; 5] = [Width::Signed32, Width::Whole64, Width::Low32, Width::High32, Width::Low56];

    /// Fields of every width, up to `gap` apart, so that some cross from one piece or page into the next.
    fn build(seed: u64, gap: usize, bases: [u64; 2]) -> Blob {
        let (mut dice, mut blob) = (fastrand::Rng::with_seed(seed), Blob::new(0, vec![7; 2 * PIECE + PAGE as usize]));
        let mut offset = seed as usize % 8;
        while offset + LONGEST_FIELD <= blob.bytes.len() {
            let width = WIDTHS[dice.usize(..WIDTHS.len())];
            let (to, from) =
                (dice.usize(..2), matches!(width, Width::Signed32 | Width::Low56).then(|| dice.usize(..2)));
            let value = (bases[to] + (dice.u64(..16) << 16)).wrapping_sub(from.map_or(0, |from| bases[from]));
            blob.add_field(offset as u64, width, value, [Some(to), from]);
            width.store(value, &mut blob.bytes[offset..]).unwrap();
            offset += width.bytes() + dice.usize(..=gap);
        }
        blob
    }

    fn shifts(new: [u64; 2]) -> Shifts {
        let mut shifts = Shifts::new(&Places::new(OLD.map(|at| at..at + (1 << 20)).into()).unwrap());
        OLD.into_iter().zip(new).for_each(|(old, new)| shifts.set(old, new));
        shifts
    }

    fn write(blob: &Blob, new: [u64; 2], wanted: Range<usize>, into: &mut [u8]) -> Result<()> {
        blob.moved(&shifts(new), wanted, |offset, bytes| {
            into[offset..][..bytes.len()].copy_from_slice(bytes);
            Ok(())
        })
    }

    #[test]
    fn moving_gives_what_building_for_the_new_addresses_does_or_fails_if_that_cannot_be() {
        for seed in 0..16 {
            let blob = build(seed, 0, OLD);
            let mut bytes = vec![0; blob.bytes.len()];
            write(&blob, NEW, 0..usize::MAX, &mut bytes).unwrap();
            assert!(bytes == build(seed, 0, NEW).bytes, "{seed}");
            let too_far = write(&blob, [NEW[0], NEW[0] + (1 << 31)], 0..usize::MAX, &mut bytes);
            assert!(matches!(too_far, Err(Error::Misfit(_))));
        }
    }

    #[test]
    fn the_differences_are_all_that_one_process_needs_over_the_pages_of_another() {
        for (seed, third) in (0..32).zip([[NEW[0], NEW[1] - PAGE], NEW.map(|at| at + PAGE)].into_iter().cycle()) {
            let (blob, mut bytes) = (build(seed, 8000, OLD), build(seed, 8000, NEW).bytes);
            let differences = blob.differences(&shifts(NEW), &shifts(third));
            assert!(differences.gaps(&(0..bytes.len())).count() > 1, "{seed}");
            differences.into_iter().for_each(|pages| write(&blob, third, pages, &mut bytes).unwrap());
            assert!(bytes == build(seed, 8000, third).bytes, "{seed}");
        }
    }
}
