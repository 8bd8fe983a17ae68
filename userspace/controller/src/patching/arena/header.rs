//! An arena's first page, from which a later run learns where its regions are and what is in use.
//!
//! After the magic come 64-bit words: the version, the directory's address or zero, and then
//!
//! | Version | Regions | What is in use |
//! |---|---|---|
//! | 1 | Four, each as its start, first free byte and end. They are mapped whole | Each region up to its first free byte |
//! | 2 | Five, each as its start and end | A count, then for each extent its start, and its owner times 2^32 plus its length |

use std::ops::Range;

use rangemap::RangeMap;
use reopt_process::PAGE;

const MAGIC: [u8; 16] = *b"reopt code cache";
const VERSION: u64 = 2;
pub(super) const REGIONS: usize = 5;
pub(super) const MOST_EXTENTS: usize = (PAGE as usize - MAGIC.len() - (3 + 2 * REGIONS) * 8) / 16;

/// What is taken for one owner is given back together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Owner(pub u32);

impl Owner {
    /// Stays for good.
    pub const LASTING: Self = Self(0);
    /// The two large tables, which one instrumented copy leaves to the next.
    pub const TABLES: Self = Self(1);
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub is_version_1: bool,
    pub directory: Option<u64>,
    pub regions: [Range<u64>; REGIONS],
    pub used: RangeMap<u64, Owner>,
}

impl Header {
    /// `None` unless each extent lies within a region.
    pub fn parse(page: &[u8]) -> Option<Self> {
        let words: Vec<u64> = page.strip_prefix(&MAGIC)?.as_chunks().0.iter().map(|w| u64::from_le_bytes(*w)).collect();
        let (&[version, directory], rest) = words.split_first_chunk()?;
        let (mut regions, mut extents): ([Range<u64>; REGIONS], Vec<_>) = Default::default();
        match version {
            1 => {
                for (region, &[start, next, end]) in regions.iter_mut().zip(rest.get(..12)?.as_chunks().0) {
                    *region = start..end;
                    extents.extend((next != start).then_some((start..next, Owner::LASTING)));
                }
                regions[REGIONS - 1] = regions[0].start..regions[0].start;
            }
            VERSION => {
                let (bounds, rest) = rest.split_at_checked(2 * REGIONS)?;
                regions = std::array::from_fn(|index| bounds[2 * index]..bounds[2 * index + 1]);
                let (&count, rest) = rest.split_first()?;
                for &[start, word] in rest.as_chunks().0.get(..count as usize)? {
                    extents.push((start..start.checked_add(word & u64::from(u32::MAX))?, Owner((word >> 32) as u32)));
                }
            }
            _ => return None,
        }
        let is_within = |extent: &Range<u64>| regions.iter().any(|it| it.start <= extent.start && extent.end <= it.end);
        let is_sound = regions.iter().all(|region| region.start <= region.end && region.end >> 47 == 0)
            && extents.iter().all(|(extent, _)| !extent.is_empty() && is_within(extent));
        is_sound.then(|| Self {
            is_version_1: version == 1,
            directory: Some(directory).filter(|&at| at != 0),
            regions,
            used: extents.into_iter().collect(),
        })
    }

    /// The owners from `first` on are one run's, and may lead into each other, so later runs know them as one. If that
    /// leaves too many extents, all are given as lasting. `None` if they are still too many.
    pub fn to_bytes(&self, first: Owner) -> Option<Vec<u8>> {
        let merged = |most: Owner| -> RangeMap<u64, Owner> {
            self.used.iter().map(|(extent, &owner)| (extent.clone(), owner.min(most))).collect()
        };
        let used = [first, Owner::LASTING].into_iter().map(merged).find(|used| used.len() <= MOST_EXTENTS)?;
        let regions = self.regions.iter().flat_map(|region| [region.start, region.end]);
        let extents = used.iter().flat_map(|(it, owner)| [it.start, u64::from(owner.0) << 32 | (it.end - it.start)]);
        let words = [VERSION, self.directory.unwrap_or(0)].into_iter().chain(regions);
        let words = words.chain([used.len() as u64]).chain(extents);
        Some(MAGIC.into_iter().chain(words.flat_map(u64::to_le_bytes)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1 << 20;
    const START: u64 = 0x5555_0000_0000;

    #[test]
    fn the_sample_of_each_version_is_read() {
        let old = Header::parse(include_bytes!("samples/version-1.header")).unwrap();
        assert!(old.is_version_1 && old.used.iter().all(|(_, &owner)| owner == Owner::LASTING));
        assert_eq!((old.directory, old.regions[1].clone()), (Some(START + PAGE), START + 68 * MB..START + 102 * MB));
        assert_eq!(old.used.iter().map(|(it, _)| it.end - it.start).collect::<Vec<_>>(), [3 * MB, 0x1c0, 2 * MB]);

        let sample = include_bytes!("samples/version-2.header");
        let new = Header::parse(sample).unwrap();
        assert_eq!((new.directory, new.used.get(&(START + 70 * MB))), (Some(START + PAGE), Some(&Owner(2))));
        assert_eq!(new.to_bytes(Owner(3)).unwrap(), sample);
    }

    #[test]
    fn a_header_that_is_cut_short_or_spoiled_gives_no_extent_outside_its_regions() {
        let sample = include_bytes!("samples/version-2.header");
        assert!((0..sample.len()).all(|len| Header::parse(&sample[..len]).is_none()));
        for (at, byte) in (0..sample.len()).flat_map(|at| [0, 1, 0x7f, 0xff].map(|byte| (at, byte))) {
            let mut page = sample.to_vec();
            page[at] = byte;
            let Some(Header { regions, used, .. }) = Header::parse(&page) else { continue };
            assert!(used.iter().all(|(extent, _)| regions.iter().any(|it| it.contains(&extent.start))), "{at} {byte}");
        }
    }

    #[test]
    fn later_runs_know_the_owners_of_one_run_as_one() {
        let mut header = Header::parse(include_bytes!("samples/version-2.header")).unwrap();
        let at = |index: u64| START + 71 * MB + index * 64;
        header.used.extend((0..1000).map(|index| (at(index)..at(index + 1), Owner(3 + index as u32))));
        let later = Header::parse(&header.to_bytes(Owner(3)).unwrap()).unwrap();
        assert_eq!(later.used.get_key_value(&at(500)), Some((&(at(0)..at(1000)), &Owner(3))));
    }
}
