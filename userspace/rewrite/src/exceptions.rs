//! Exception tables for a fragment, in the plain form that compilers write, which is the only one that every runtime reads.
//!
//! Their landing pads are *landing stubs* at the end of the fragment's code. A stub undoes what a probe has done to the
//! stack pointer and jumps to the original's pad: by the same-state rule, that can take over from any copied instruction.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use gimli::constants as dw;
use reopt_image::{CallSite, Frame, Handlers, Types};
use rustc_hash::FxHashMap;

use crate::EmitError;
use crate::fragment::{Fragment, Span, SpanKind};
use crate::relocation::{Field, Width};

/// A landing pad of the original, and how far the stack pointer is too low for it.
type Landing = (u64, u16);

fn sites_of(handlers: &Handlers, covered: Range<u64>) -> impl Iterator<Item = &CallSite> {
    let first = handlers.call_sites.partition_point(|site| site.range.end <= covered.start);
    handlers.call_sites[first..].iter().take_while(move |site| site.range.start < covered.end)
}

fn landing(handlers: &Handlers, site: &CallSite, span: &Span) -> Option<Landing> {
    (site.landing_offset != 0).then(|| (handlers.landing_base.wrapping_add(site.landing_offset), span.stack()))
}

/// The stubs that these spans need, each with its function. A span comes with the offset at which it ends.
pub(crate) fn landings<'a>(
    spans: impl Iterator<Item = (&'a Span, u32)>,
    frames: &[Arc<Frame>],
) -> BTreeMap<Landing, Arc<Frame>> {
    let mut found = BTreeMap::new();
    for (span, end) in spans.filter(|(span, _)| !matches!(span.kind, SpanKind::Return | SpanKind::Leaf)) {
        let frame = &frames[span.frame as usize];
        let Some(handlers) = &frame.handlers else { continue };
        for landing in sites_of(handlers, span.originals(end)).filter_map(|site| landing(handlers, site, span)) {
            found.entry(landing).or_insert_with(|| Arc::clone(frame));
        }
    }
    found
}

/// A fragment's landing stubs.
pub(crate) struct Stubs {
    offsets: FxHashMap<Landing, u32>,
    /// Where the first is.
    start: u32,
}

impl Stubs {
    pub fn of(fragment: &Fragment) -> Self {
        let spans = &fragment.spans[fragment.spans.len() - fragment.landing_spans..];
        let offsets = spans.iter().map(|span| ((span.original, span.stack()), span.offset)).collect();
        Self { offsets, start: spans.first().map_or(fragment.code_len, |span| span.offset) }
    }

    /// The table for a run of spans from one function, for address `at`.
    pub fn table(
        &self,
        at: u64,
        handlers: &Handlers,
        run: &[(&Span, u32)],
        note: &mut dyn FnMut(Field),
    ) -> Result<Vec<u8>, EmitError> {
        let mut sites = Vec::new();
        for (range, pad, action) in self.call_sites(handlers, run) {
            [range.start, range.end - range.start, pad, action].into_iter().for_each(|value| uleb(&mut sites, value));
        }
        let mut body = vec![dw::DW_EH_PE_uleb128.0];
        uleb(&mut body, sites.len() as u64);
        body.extend(sites.iter().chain(&handlers.actions));
        match &handlers.types {
            Some(types) => with_types(at, &body, types, note),
            None => Ok([&[dw::DW_EH_PE_omit.0; 2][..], &body].concat()),
        }
    }

    /// Each with its stub and its action. Offsets count from the start of the run.
    fn call_sites(&self, handlers: &Handlers, run: &[(&Span, u32)]) -> Vec<(Range<u64>, u64, u64)> {
        let (mut sites, start) = (Vec::<(Range<u64>, u64, u64)>::new(), run[0].0.offset);
        for &(span, end) in run.iter().filter(|(span, _)| span.offset < self.start) {
            let (covered, here) = (span.originals(end), u64::from(span.offset - start));
            for site in sites_of(handlers, covered.clone()) {
                let moved = |original: u64| here + original.clamp(covered.start, covered.end) - covered.start;
                let range = match span.kind {
                    SpanKind::Copied => moved(site.range.start)..moved(site.range.end),
                    _ => here..here + u64::from(end - span.offset),
                };
                let stub = landing(handlers, site, span).and_then(|landing| self.offsets.get(&landing));
                let stub = stub.map_or(0, |offset| u64::from(offset - start));
                match sites.last_mut() {
                    Some((last, pad, action)) if (last.end, *pad, *action) == (range.start, stub, site.action) => {
                        last.end = range.end;
                    }
                    _ => sites.push((range, stub, site.action)),
                }
            }
        }
        sites
    }
}

/// A header, `body`, the types from the last to the first, and the lists.
fn with_types(at: u64, body: &[u8], types: &Types, note: &mut dyn FnMut(Field)) -> Result<Vec<u8>, EmitError> {
    // The distance to the table's base has a fixed length, since the padding before the types depends on that.
    const DISTANCE_LEN: usize = 4;
    let (len, header_len) = (types.entry_len(), 2 + DISTANCE_LEN);
    let first = ((at + (header_len + body.len()) as u64).next_multiple_of(len as u64) - at) as usize;
    let distance = first + types.entries.len() * len - header_len;
    let mut bytes = vec![dw::DW_EH_PE_omit.0, types.encoding];
    let digit = |index: usize| (distance >> (7 * index)) as u8 & 0x7f | if index + 1 < DISTANCE_LEN { 0x80 } else { 0 };
    bytes.extend((0..DISTANCE_LEN).map(digit).chain(body.iter().copied()));
    bytes.resize(first, 0);
    for &address in types.entries.iter().rev() {
        let is_relative = types.is_relative() && address != 0;
        let (here, width) = (at + bytes.len() as u64, if len == 4 { Width::Signed32 } else { Width::Whole64 });
        let from = if is_relative { here } else { 0 };
        if address != 0 {
            note(Field { at: here, width, to: address, from });
        }
        let value = address.wrapping_sub(from);
        if is_relative && len == 4 && i32::try_from(value as i64).is_err() {
            return Err(EmitError::OutOfReach(address));
        }
        bytes.extend(&value.to_le_bytes()[..len]);
    }
    bytes.extend(&types.lists);
    Ok(bytes)
}

fn uleb(bytes: &mut Vec<u8>, value: u64) {
    // Writing to a vector cannot fail.
    let _ = gimli::leb128::write::unsigned(bytes, value);
}
