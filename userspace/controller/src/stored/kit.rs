//! All that one process was given, in a form that another can be given too.

use std::collections::BTreeMap;
use std::ops::Range;

use reopt_process::PAGE;
use reopt_rewrite::runtime::recall::state;
use reopt_rewrite::sites::{self, PATCH_LEN};
use reopt_rewrite::{Anchor, Field, Fragment, Relocation, Span, SpanKind, Width};
use serde::{Deserialize, Serialize};

use super::blob::{Blob, Place, Places};
use super::modules::{Cast, Needed};
use crate::error::{Error, Result};
use crate::patching::arena::Region;
use crate::patching::cache::tape::{Tape, Taped};
use crate::patching::patcher::Patches;
use crate::patching::recall::Image;
use crate::patching::target::Target;
use crate::patching::text::Bytes;

/// Its addresses are those of the process that it was made in.
#[derive(Serialize, Deserialize)]
pub(crate) struct Kit {
    pub cast: Cast,
    /// Whose process it was made in.
    pub(super) user: u32,
    pub(super) places: Places,
    pub(super) stretches: Vec<Stretch>,
    /// Where the recall's words were.
    pub(super) state: u64,
    pub(super) is_call_free: bool,
    /// What the proofs have read, in order: its address, length and value.
    pub(super) constants: Vec<(u64, usize, u64)>,
    pub(super) pieces: Vec<Piece>,
    /// In order, each with the file's bytes and its own.
    pub(super) patches: Vec<(u64, Bytes, Bytes)>,
    /// The functions that were copied.
    pub(super) functions: Vec<Range<u64>>,
}

/// A part of one region of the arena that serves the module at `anchor`. It moves by whole pages.
#[derive(Serialize, Deserialize)]
pub(super) struct Stretch {
    pub anchor: u64,
    pub region: Region,
    pub range: Range<u64>,
}

/// One fragment.
#[derive(Serialize, Deserialize)]
pub(super) struct Piece {
    pub code: Blob,
    pub code_len: u32,
    pub tables: Blob,
    pub eh_frame_hdr: u64,
    pub spans: Range<u64>,
    /// For optimized code: the offsets at which a recall puts a jump, in order, each with the displacement that
    /// it had, by the place that it leads to.
    pub ways_out: Option<BTreeMap<Place, Vec<(u32, i32)>>>,
}

fn refuse(why: &str) -> Error {
    Error::NotStorable(why.into())
}

fn foreign() -> Error {
    refuse("it refers to a library that was loaded after the start")
}

impl Kit {
    /// `patches` lead into what is on the `tape`.
    pub fn new(target: &Target, tape: Tape, mut patches: Patches) -> Result<Self> {
        let (cast, state) = (Cast::of(&target.modules), target.swapper.recall.ok_or(Error::ModuleChanged)?.0);
        let stretches = stretches(target, &tape)?;
        let ranges = cast.0.iter().map(Needed::pages).chain(stretches.iter().map(|it| it.range.clone()));
        let places = Places::new(ranges.chain(std::iter::once(state..state + state::LEN)).collect());
        let places = places.ok_or_else(|| refuse("its modules lie within each other"))?;
        target.keep_recallable(&mut patches);
        patches.retain(|&at, _| at % PAGE + PATCH_LEN as u64 <= PAGE);
        let patch = |(&at, &patched): (&u64, &Bytes)| {
            places.of(at).and(places.of(sites::leads_to(at, patched)?))?;
            Some((at, target.modules.at(at)?.file_bytes(at, PATCH_LEN)?.try_into().ok()?, patched))
        };
        let mut constants: Vec<_> = tape.constants.iter().map(|it| (it.at, it.len, it.value)).collect();
        constants.sort_unstable();
        constants.dedup();
        // An install takes a page that is still its file's to hold what the proofs have read.
        let is_as_filed = |&(at, len, value): &(u64, usize, u64)| {
            let module =
                target.modules.at(at).filter(|it| it.image.segment_at(it.svma(at)).is_some_and(|it| !it.writable));
            module.is_none_or(|it| it.image.read(it.svma(at), len as u64).as_deref() == value.to_le_bytes().get(..len))
        };
        if !constants.iter().all(is_as_filed) {
            return Err(refuse("it has changed its read-only data"));
        }
        let frames = tape.fragments.iter().flat_map(|taped| &taped.fragment.frames);
        let functions: BTreeMap<u64, u64> = frames.map(|frame| (frame.range.start, frame.range.end)).collect();
        Ok(Self {
            pieces: tape
                .fragments
                .into_iter()
                .map(|taped| piece(target, &places, taped, &patches))
                .collect::<Result<_>>()?,
            patches: patches.iter().map(patch).collect::<Option<_>>().ok_or_else(foreign)?,
            functions: functions.into_iter().filter(|&(start, _)| start != 0).map(|(start, end)| start..end).collect(),
            is_call_free: target.call_free.is_some(),
            user: target.process.status().ok_or(Error::ModuleChanged)?.euid,
            cast,
            places,
            stretches,
            state,
            constants,
        })
    }

    pub fn function_count(&self) -> usize {
        self.functions.len()
    }

    /// Of its optimized code.
    pub fn bytes(&self) -> u64 {
        self.pieces.iter().filter(|piece| piece.ways_out.is_some()).map(|piece| u64::from(piece.code_len)).sum()
    }
}

fn stretches(target: &Target, tape: &Tape) -> Result<Vec<Stretch>> {
    let mut hulls = BTreeMap::<(usize, usize), (Region, Range<u64>)>::new();
    for (arena, region, taken) in &tape.taken {
        let (_, hull) = hulls.entry((*arena, *region as usize)).or_insert((*region, taken.clone()));
        *hull = hull.start.min(taken.start)..hull.end.max(taken.end);
    }
    let stretch = |((arena, _), (region, range)): ((usize, usize), (Region, Range<u64>))| {
        if region == Region::InText {
            return Err(refuse("it lies in the program's own text"));
        }
        let served =
            target.modules.iter().filter(|it| it.permanent && target.cache.arena_reaching(&it.extent) == Some(arena));
        let anchor = served.max_by_key(|module| module.is_relied_on).ok_or_else(foreign)?.extent.start;
        Ok(Stretch { anchor, region, range })
    };
    hulls.into_iter().map(stretch).collect()
}

fn piece(
    target: &Target,
    places: &Places,
    Taped { fragment, is_optimized, tables_at }: Taped,
    patches: &Patches,
) -> Result<Piece> {
    let (mut tables, mut is_known) = (Blob::default(), true);
    let metadata = fragment.metadata_with_fields(tables_at, &mut |Field { at, width, to, from }| {
        let both = [places.of(to), places.of(from)];
        is_known &= both[0].is_some();
        tables.add_field((at - tables_at) as u32, width, to, both);
    })?;
    let ways_out = is_optimized.then(|| {
        let mut ways = BTreeMap::<Place, Vec<_>>::new();
        for (at, original) in Image::ways_out(&fragment.map(), &fragment.bytes, &[patches]) {
            // A guest from a distant module has none.
            if let Some((place, [_, distance @ ..])) = places.of(original).zip(sites::jump(at, original)) {
                ways.entry(place).or_default().push(((at - fragment.base) as u32, i32::from_le_bytes(distance)));
            }
        }
        ways
    });
    Ok(Piece {
        code: fields(target, places, &fragment)
            .filter(|_| is_known)
            .ok_or_else(foreign)?
            .finish(fragment.base, fragment.bytes),
        code_len: fragment.code_len,
        tables: tables.finish(tables_at, metadata.bytes),
        eh_frame_hdr: metadata.eh_frame_hdr,
        spans: metadata.span_table,
        ways_out,
    })
}

fn fields(target: &Target, places: &Places, fragment: &Fragment) -> Option<Blob> {
    let mut blob = Blob::default();
    for relocation in &fragment.relocations {
        // Linking has pointed some far pointers at copies since they were emitted.
        let word = fragment.bytes.get(relocation.offset as usize..).and_then(<[u8]>::first_chunk);
        let linked = word
            .filter(|_| relocation.width == Width::Whole64 && relocation.anchors == [Anchor::Outside, Anchor::Fixed]);
        let relocation =
            Relocation { to: linked.map_or(relocation.to, |word| u64::from_le_bytes(*word)), ..*relocation };
        // A field that holds anything else would be moved wrongly.
        if !relocation.is_in(&fragment.bytes) {
            return None;
        }
        let span = fragment.spans[..fragment.spans.partition_point(|span| span.offset <= relocation.offset)].last();
        // An operand of the original's moves with its module, even if it points beyond that.
        let is_operand = |span: &&Span| {
            let is_wild = target.modules.at(relocation.to).is_none() && !target.cache.contains(relocation.to);
            relocation.offset < fragment.code_len
                && (span.kind == SpanKind::Copied || (is_wild && places.of(relocation.to).is_none()))
        };
        let copied = span.filter(is_operand);
        let place = |address: u64, anchor| -> Option<Option<Place>> {
            match anchor {
                Anchor::Fixed => Some(None),
                Anchor::Fragment => places.of(fragment.base).map(Some),
                Anchor::Outside => places.of(copied.map_or(address, |span| span.original)).map(Some),
                Anchor::PerhapsOutside => Some(places.of(address)),
            }
        };
        let both = [place(relocation.to, relocation.anchors[0])?, place(relocation.from, relocation.anchors[1])?];
        blob.add_field(relocation.offset, relocation.width, relocation.to.wrapping_sub(relocation.from), both);
    }
    Some(blob)
}
