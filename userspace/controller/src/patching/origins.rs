//! What the code in the caches stands for, in enough detail to walk a stack through it.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock};

use reopt_image::{Frame, Row};
use reopt_rewrite::{Fragment, Span, SpanKind};

/// Shared with the thread that walks stacks. A fragment is added before anything leads into it.
#[derive(Clone, Default)]
pub(crate) struct Origins(Arc<RwLock<BTreeMap<u64, Placed>>>);

struct Placed {
    len: u32,
    spans: Vec<Span>,
    frames: Vec<Arc<Frame>>,
}

pub(crate) struct Origin {
    /// `None` in a routine of our own.
    pub original: Option<u64>,
    pub row: Arc<Row>,
    /// How far the stack pointer is below the one that the row speaks of.
    pub depth: u64,
}

impl Origins {
    pub fn add(&self, fragment: &Fragment) {
        let placed = Placed { len: fragment.code_len, spans: fragment.spans.clone(), frames: fragment.frames.clone() };
        let mut origins = self.0.write().unwrap_or_else(PoisonError::into_inner);
        // Code that has been given back may have been there.
        origins.extract_if(fragment.base..fragment.base + u64::from(fragment.code_len), |_, _| true).for_each(drop);
        origins.insert(fragment.base, placed);
    }

    /// With `is_return`, `at` is a return address, and the answer is for the last byte of its call.
    pub(crate) fn origin(&self, at: u64, is_return: bool) -> Option<Origin> {
        let origins = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let inside = at.checked_sub(is_return.into())?;
        let (base, placed) =
            origins.range(..=inside).next_back().filter(|(base, it)| inside - *base < it.len.into())?;
        let offset = (inside - base) as u32;
        let (before, after) = placed.spans.split_at(placed.spans.partition_point(|span| span.offset <= offset));
        let span = before.last()?;
        let returns = after.iter().take_while(|next| is_return && next.offset == offset + 1);
        let original = match returns.clone().find(|next| next.kind == SpanKind::Return) {
            Some(point) => point.original - 1,
            None if span.kind == SpanKind::Copied => span.original + u64::from(offset - span.offset),
            None => span.original,
        };
        Some(Origin {
            original: Some(original).filter(|original| *original != 0),
            row: placed.frames.get(span.frame as usize)?.row_at(original).clone(),
            depth: if let SpanKind::Probe { stack } = span.kind { stack.into() } else { 0 },
        })
    }

    /// The original return address that `at` is or stands for.
    pub(crate) fn return_address(&self, at: u64) -> u64 {
        self.origin(at, true).and_then(|origin| origin.original).map_or(at, |last_byte| last_byte + 1)
    }
}
