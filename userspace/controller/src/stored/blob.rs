//! Bytes that were made for one process, and moving them to the addresses of another.

use std::collections::BTreeMap;
use std::ops::Range;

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

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Blob {
    pub at: u64,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    /// With their offsets, in order.
    fields: BTreeMap<Motion, Vec<u32>>,
}

impl Blob {
    /// The field at `offset` holds `value`, or part of it.
    pub fn add_field(&mut self, offset: u32, width: Width, value: u64, places: [Option<Place>; 2]) {
        if places[0] != places[1] {
            let low = if width == Width::High32 { value as u32 } else { 0 };
            self.fields.entry(Motion { width, places, low }).or_default().push(offset);
        }
    }

    pub fn finish(mut self, at: u64, bytes: Vec<u8>) -> Self {
        self.fields.values_mut().for_each(|offsets| offsets.sort_unstable());
        Self { at, bytes, ..self }
    }

    /// Passes on the moved bytes, piece by piece. Each comes with a margin, so that what meets it can be changed whole:
    /// `take` gets the offset of the first byte, the bytes, and which of them are the piece.
    pub fn moved(
        &self,
        shifts: &Shifts,
        mut take: impl FnMut(usize, &mut [u8], Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let (len, mut window) = (self.bytes.len(), Vec::new());
        for start in (0..len).step_by(PIECE) {
            let (first, end) = (start.saturating_sub(LONGEST_FIELD), len.min(start + PIECE));
            window.clear();
            window.extend(&self.bytes[first..len.min(end + LONGEST_FIELD)]);
            for (motion, offsets) in &self.fields {
                let [to, from] = motion.places.map(|place| shifts.distance(place));
                let distance = to.zip(from).map(|(to, from)| to.wrapping_sub(from)).ok_or_else(out_of_reach)?;
                let within = offsets[offsets.partition_point(|&offset| (offset as usize) < first)..].iter();
                for &offset in within.take_while(|&&offset| (offset as usize) < end) {
                    let field = window.get_mut((offset as usize).wrapping_sub(first)..);
                    field.and_then(|field| motion.apply(field, distance)).ok_or_else(out_of_reach)?;
                }
            }
            take(first, &mut window, start - first..end - first)?;
        }
        Ok(())
    }
}

impl Motion {
    /// `None` if the result does not fit.
    fn apply(&self, field: &mut [u8], distance: u64) -> Option<()> {
        if self.width == Width::Whole64 {
            let word = field.first_chunk_mut()?;
            *word = u64::from_le_bytes(*word).wrapping_add(distance).to_le_bytes();
            return Some(());
        }
        let half = field.first_chunk_mut()?;
        let old = u32::from_le_bytes(*half);
        let new = match self.width {
            Width::Signed32 => i32::try_from(i64::from(old as i32).wrapping_add(distance as i64)).ok()? as u32,
            Width::High32 => ((u64::from(old) << 32 | u64::from(self.low)).wrapping_add(distance) >> 32) as u32,
            _ => old.wrapping_add(distance as u32),
        };
        *half = new.to_le_bytes();
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fields of every width, back to back, so that some cross from one piece into the next.
    fn build(seed: u64, bases: [u64; 2]) -> Blob {
        let (mut dice, mut blob, mut bytes) =
            (fastrand::Rng::with_seed(seed), Blob::default(), vec![7; seed as usize % 8]);
        while bytes.len() < 2 * PIECE + 100 {
            let width = [Width::Signed32, Width::Whole64, Width::Low32, Width::High32][dice.usize(..4)];
            let (to, from) = (dice.usize(..2), (width == Width::Signed32).then(|| dice.usize(..2)));
            let value = (bases[to] + (dice.u64(..16) << 16)).wrapping_sub(from.map_or(0, |from| bases[from]));
            blob.add_field(bytes.len() as u32, width, value, [Some(to), from]);
            bytes.extend(&(value >> if width == Width::High32 { 32 } else { 0 }).to_le_bytes()[..width.bytes()]);
        }
        blob.finish(0, bytes)
    }

    fn moved(blob: &Blob, old: [u64; 2], new: [u64; 2]) -> Result<Vec<u8>> {
        let mut shifts = Shifts::new(&Places::new(old.map(|at| at..at + (1 << 20)).into()).unwrap());
        old.into_iter().zip(new).for_each(|(old, new)| shifts.set(old, new));
        let mut all = Vec::new();
        let outcome = blob.moved(&shifts, |_, window, piece| {
            all.extend(&window[piece]);
            Ok(())
        });
        outcome.map(|()| all)
    }

    #[test]
    fn moving_gives_what_building_for_the_new_addresses_does_or_fails_if_that_cannot_be() {
        let (old, new) = ([0x5555_fff8_0000, 0x5556_1000_0000], [0x7f01_2000_0000, 0x7f00_fffc_0000]);
        for seed in 0..16 {
            let blob = build(seed, old);
            assert!(moved(&blob, old, new).unwrap() == build(seed, new).bytes, "{seed}");
            assert!(matches!(moved(&blob, old, [new[0], new[0] + (1 << 31)]), Err(Error::Misfit(_))));
        }
    }
}
