//! The bytes of a fragment that depend on where it and the program are loaded, and moving it elsewhere.

use std::sync::Arc;

use reopt_image::Frame;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::error::EmitError;

/// Code is aligned within these, so it moves only by whole ones.
pub(crate) const CACHE_LINE: u8 = 64;

/// What an address moves with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Anchor {
    /// Nothing: it is the zero from which an absolute address counts.
    Fixed,
    Fragment,
    /// A module, our data or other code of ours.
    Outside,
    /// Likewise, if it is an address at all. The copy of a table of pointers can include words that are not.
    PerhapsOutside,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Width {
    /// Four bytes that the processor extends by their sign.
    Signed32,
    Whole64,
    Low32,
    High32,
    /// The lower seven bytes.
    Low56,
}

impl Width {
    pub fn bytes(self) -> usize {
        match self {
            Self::Whole64 => 8,
            Self::Low56 => 7,
            _ => 4,
        }
    }

    /// Writes its part of `value` at the start of `field`. `None` if that does not fit.
    pub fn store(self, value: u64, field: &mut [u8]) -> Option<()> {
        let part = match self {
            Self::Signed32 => i32::try_from(value as i64).ok()? as u64,
            Self::High32 => value >> 32,
            _ => value,
        };
        field.get_mut(..self.bytes()).map(|field| field.copy_from_slice(&part.to_le_bytes()[..self.bytes()]))
    }
}

/// The bytes at `offset` hold `to` less `from`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relocation {
    pub offset: u32,
    pub width: Width,
    pub to: u64,
    pub from: u64,
    /// Those of `to` and of `from`.
    pub anchors: [Anchor; 2],
}

impl Relocation {
    /// Whether a fragment's bytes hold what it says.
    pub fn is_in(&self, bytes: &[u8]) -> bool {
        let (mut expected, field) = ([0; 8], bytes.get(self.offset as usize..).unwrap_or_default());
        Self { offset: 0, ..*self }.apply(&mut expected).is_ok() && field.starts_with(&expected[..self.width.bytes()])
    }

    pub(crate) fn apply(&self, bytes: &mut [u8]) -> Result<(), EmitError> {
        let field = bytes.get_mut(self.offset as usize..).filter(|field| field.len() >= self.width.bytes());
        let field = field.ok_or(EmitError::Malformed)?;
        self.width.store(self.to.wrapping_sub(self.from), field).ok_or(EmitError::OutOfReach(self.to))
    }
}

/// Bytes in a fragment's tables that change with `to` less `from`. A `from` of zero does not move.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub at: u64,
    pub width: Width,
    pub to: u64,
    pub from: u64,
}

impl Field {
    pub(crate) fn absolute(at: u64, to: u64) -> Self {
        Self { at, width: Width::Whole64, to, from: 0 }
    }
}

/// One move of a fragment and of what it refers to.
pub(crate) struct Move<F> {
    /// How far the fragment moves, modulo 2^64.
    distance: u64,
    map: F,
}

impl<F: Fn(u64) -> Option<u64>> Move<F> {
    pub fn new(old_base: u64, new_base: u64, map: F) -> Result<Self, EmitError> {
        let distance = new_base.wrapping_sub(old_base);
        if distance.is_multiple_of(CACHE_LINE.into()) { Ok(Self { distance, map }) } else { Err(EmitError::Misaligned) }
    }

    pub fn outside(&self, address: u64) -> Result<u64, EmitError> {
        (self.map)(address).ok_or(EmitError::Unmapped(address))
    }

    pub fn relocation(&self, old: &Relocation) -> Result<Relocation, EmitError> {
        let moved = |address: u64, anchor| match anchor {
            Anchor::Fixed => Ok(address),
            Anchor::Fragment => Ok(address.wrapping_add(self.distance)),
            Anchor::Outside => self.outside(address),
            Anchor::PerhapsOutside => Ok((self.map)(address).unwrap_or(address)),
        };
        Ok(Relocation { to: moved(old.to, old.anchors[0])?, from: moved(old.from, old.anchors[1])?, ..*old })
    }

    /// Frames that were shared stay so.
    pub fn frames(&self, old: &[Arc<Frame>]) -> Result<Vec<Arc<Frame>>, EmitError> {
        let (mut frames, mut known) = (Vec::with_capacity(old.len()), FxHashMap::default());
        for frame in old {
            let moved: Arc<Frame> = match known.get(&Arc::as_ptr(frame)) {
                Some(moved) => Arc::clone(moved),
                None => Arc::new(self.frame(frame)?),
            };
            known.insert(Arc::as_ptr(frame), moved.clone());
            frames.push(moved);
        }
        Ok(frames)
    }

    /// A function's exception tables are in its own module. A routine of ours has no original, and stays at zero.
    fn frame(&self, old: &Frame) -> Result<Frame, EmitError> {
        let (mut frame, start) = (old.clone(), old.range.start);
        let distance = if start == 0 { 0 } else { self.outside(start)?.wrapping_sub(start) };
        let mut addresses = vec![&mut frame.range.start, &mut frame.range.end];
        addresses.extend(frame.rows.iter_mut().map(|(from, _)| from));
        if let Some(handlers) = &mut frame.handlers {
            addresses.push(&mut handlers.landing_base);
            addresses
                .extend(handlers.types.iter_mut().flat_map(|types| &mut types.entries).filter(|entry| **entry != 0));
            addresses
                .extend(handlers.call_sites.iter_mut().flat_map(|site| [&mut site.range.start, &mut site.range.end]));
        }
        addresses.into_iter().for_each(|address| *address = address.wrapping_add(distance));
        if let Some(personality) = &mut frame.personality {
            personality.address = self.outside(personality.address)?;
        }
        Ok(frame)
    }
}
