//! All that one process was given, in a form that another can be given too.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;
use reopt_process::PAGE;
use reopt_rewrite::runtime::recall::state;
use reopt_rewrite::sites::{self, PATCH_LEN};
use reopt_rewrite::{Anchor, Field, Fragment, Relocation, Span, SpanKind, Width};
use serde::{Deserialize, Serialize};

use super::blob::{Blob, Place, Places};
use super::edition::Editions;
use super::modules::{Cast, Needed};
use crate::error::{Error, Result};
use crate::patching::arena::Region;
use crate::patching::cache::tape::{Tape, Taped};
use crate::patching::patcher::Patches;
use crate::patching::recall::{self, Image};
use crate::patching::target::Target;
use crate::patching::text::Bytes;

/// Arenas start on huge pages, and libraries lie a few of those nearer or further apart.
const MARGIN: u64 = 8 << 20;

/// Its addresses are those of the process that it was made in.
#[derive(Serialize, Deserialize)]
pub(crate) struct Kit {
    pub cast: Cast,
    /// Whose process it was made in.
    pub user: u32,
    /// That process's root folder, if it was a container's.
    pub(super) root: Option<(u64, u64)>,
    pub(super) places: Places,
    pub(super) stretches: Vec<Stretch>,
    /// Where the recall's words were.
    pub(super) state: u64,
    pub(super) is_call_free: bool,
    /// What the proofs have read, in order: its address, length and value.
    pub(super) constants: Vec<(u64, usize, u64)>,
    /// The pages that hold its pieces, in order.
    pub(super) runs: Vec<Run>,
    pub(super) pieces: Vec<Piece>,
    /// In order, each with the file's bytes and its own.
    pub(super) patches: Vec<(u64, Bytes, Bytes)>,
    /// Of each page that has patches, the part from its first to its last, with them in it.
    pub(super) text: Vec<Blob>,
    /// The functions that were copied.
    pub(super) functions: Vec<Range<u64>>,
    #[serde(skip)]
    pub(super) editions: Editions,
}

/// A part of one region of the arena that serves the module at `anchor`. It moves by whole pages.
#[derive(Serialize, Deserialize)]
pub(super) struct Stretch {
    pub anchor: u64,
    pub region: Region,
    pub range: Range<u64>,
}

/// Pages of one stretch.
#[derive(Serialize, Deserialize)]
pub(super) struct Run {
    /// An address that is in the stretch itself.
    pub within: u64,
    pub contents: Blob,
    /// For optimized code: what a recall puts in their place.
    pub image: Option<Blob>,
}

/// One fragment, as the directory has it.
#[derive(Serialize, Deserialize)]
pub(super) struct Piece {
    pub is_optimized: bool,
    pub code: Range<u64>,
    pub eh_frame_hdr: u64,
    pub spans: Range<u64>,
}

fn refuse(why: &str) -> Error {
    Error::NotStorable(why.into())
}

fn foreign(target: &Target, at: u64) -> Error {
    let place = target.modules.describe(at);
    refuse(&format!("it refers to {}, which is in nothing that was loaded at the start", place.escape_debug()))
}

impl Kit {
    /// For a process whose code may become a kit. That is then so far from the edges of its regions that another process
    /// is likely to have room for it at the same distance from its modules.
    pub fn leave_margins(target: &mut Target) {
        target.cache.margin = MARGIN;
    }

    /// `patches` lead into what is on the `tape`.
    pub fn new(target: &Target, tape: Tape, mut patches: Patches) -> Result<Self> {
        let (cast, state) = (Cast::of(&target.modules), target.swapper.recall.ok_or(Error::ModuleChanged)?.0);
        let stretches = stretches(target, &tape)?;
        let ranges = cast.0.iter().map(Needed::pages).chain(stretches.iter().map(|it| it.range.clone()));
        let places = Places::new(ranges.chain(std::iter::once(state..state + state::LEN)).collect());
        let places = places.ok_or_else(|| refuse("its modules lie within each other"))?;
        target.keep_recallable(&mut patches);
        patches.retain(|&at, _| at % PAGE + PATCH_LEN as u64 <= PAGE);
        let original = |at: u64| target.modules.at(at)?.file_bytes(at, PATCH_LEN)?.try_into().ok();
        let patch =
            |(&at, &patched): (&u64, &Bytes)| Ok((at, original(at).ok_or_else(|| foreign(target, at))?, patched));
        let listed: Vec<_> = patches.iter().map(patch).collect::<Result<_>>()?;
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
        let (runs, pieces) = runs(target, &places, tape.fragments, &patches)?;
        let pages = listed.chunk_by(|a, b| a.0 / PAGE == b.0 / PAGE);
        Ok(Self {
            text: pages.map(|patches| patched_text(target, &places, patches)).collect::<Result<_>>()?,
            patches: listed,
            runs,
            pieces,
            editions: Editions::default(),
            functions: functions.into_iter().filter(|&(start, _)| start != 0).map(|(start, end)| start..end).collect(),
            is_call_free: target.call_free.is_some(),
            user: target.process.status().ok_or(Error::ModuleChanged)?.euid,
            root: target.process.foreign_root()?,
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
        self.pieces.iter().filter(|piece| piece.is_optimized).map(|it| it.code.end.wrapping_sub(it.code.start)).sum()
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
        // It keeps its distance from that module, so it should be the one that most of its fields lead to.
        let frames = || tape.fragments.iter().flat_map(|taped| &taped.fragment.frames);
        let anchor = served.max_by_key(|module| frames().filter(|it| module.extent.contains(&it.range.start)).count());
        Ok(Stretch { anchor: anchor.ok_or_else(|| foreign(target, range.start))?.extent.start, region, range })
    };
    hulls.into_iter().map(stretch).collect()
}

fn pages(start: u64, len: usize) -> Range<u64> {
    recall::page(start)..(start + len as u64).next_multiple_of(PAGE)
}

/// Puts `bytes` in the run that is to hold them.
fn paste<'a>(runs: &'a mut [Run], at: u64, bytes: &[u8]) -> &'a mut Run {
    let run = &mut runs[runs.partition_point(|run| run.contents.at <= at) - 1];
    run.within = at;
    run.contents.bytes[(at - run.contents.at) as usize..][..bytes.len()].copy_from_slice(bytes);
    run
}

fn runs(target: &Target, places: &Places, taped: Vec<Taped>, patches: &Patches) -> Result<(Vec<Run>, Vec<Piece>)> {
    let (mut all, mut covered) = (Vec::new(), RangeSet::new());
    for taped in taped.into_iter().filter(|it| !it.fragment.bytes.is_empty()) {
        let mut fields = Vec::new();
        let tables = taped.fragment.metadata_with_fields(taped.tables_at, &mut |field| fields.push(field))?;
        covered.insert(pages(taped.fragment.base, taped.fragment.bytes.len()));
        covered.insert(pages(taped.tables_at, tables.bytes.len()));
        all.push((taped, tables, fields));
    }
    let blank = |Range { start, end }| Run {
        within: start,
        contents: Blob::new(start, vec![0; (end - start) as usize]),
        image: None,
    };
    let (mut runs, mut pieces, mut ways_out): (Vec<Run>, _, _) =
        (covered.into_iter().map(blank).collect(), Vec::new(), BTreeMap::<u64, Vec<_>>::new());
    for (Taped { fragment, is_optimized, tables_at }, tables, fields) in all {
        let run = paste(&mut runs, tables_at, &tables.bytes);
        for Field { at, width, to, from } in fields {
            let place = places.of(to).ok_or_else(|| foreign(target, to))?;
            run.contents.add_field(at, width, to, [Some(place), places.of(from)]);
        }
        let run = paste(&mut runs, fragment.base, &fragment.bytes);
        add_fields(target, places, &fragment, &mut run.contents)?;
        if is_optimized {
            let ways = Image::ways_out(&fragment.map(), &fragment.bytes, &[patches]);
            ways_out.entry(run.contents.at).or_default().extend(ways);
        }
        let code = fragment.base..fragment.base + u64::from(fragment.code_len);
        pieces.push(Piece { is_optimized, code, eh_frame_hdr: tables.eh_frame_hdr, spans: tables.span_table });
    }
    for Run { contents, image, .. } in &mut runs {
        contents.sort_fields();
        *image = ways_out.get(&contents.at).map(|ways| recalled(contents.clone(), places, ways));
    }
    Ok((runs, pieces))
}

/// `code` with a jump to the original at each of its `ways_out`.
fn recalled(mut code: Blob, places: &Places, ways_out: &[(u64, u64)]) -> Blob {
    // A guest from a distant module has none.
    let jump = |&(at, original): &(u64, u64)| Some((at, places.of(original)?, sites::jump(at, original)?));
    let jumps: Vec<_> = ways_out.iter().filter_map(jump).collect();
    code.drop_fields(&jumps.iter().map(|&(at, ..)| at..at + PATCH_LEN as u64).collect());
    for (at, place, bytes) in jumps {
        code.bytes[(at - code.at) as usize..][..PATCH_LEN].copy_from_slice(&bytes);
        code.add_field(at + 1, Width::Signed32, 0, [Some(place), places.of(at)]);
    }
    code.sort_fields();
    code
}

/// For the patches of one page.
fn patched_text(target: &Target, places: &Places, patches: &[(u64, Bytes, Bytes)]) -> Result<Blob> {
    let (start, end) = (patches[0].0, patches[patches.len() - 1].0 + PATCH_LEN as u64);
    let bytes = target.modules.at(start).and_then(|module| module.file_bytes(start, (end - start) as usize));
    let mut text = Blob::new(start, bytes.ok_or_else(|| foreign(target, start))?);
    for &(at, _, patched) in patches {
        let both = [sites::leads_to(at, patched), Some(at)].map(|address| places.of(address?));
        if both.contains(&None) {
            return Err(foreign(target, at));
        }
        text.bytes[(at - start) as usize..][..PATCH_LEN].copy_from_slice(&patched);
        text.add_field(at + 1, Width::Signed32, 0, both);
    }
    Ok(text)
}

fn add_fields(target: &Target, places: &Places, fragment: &Fragment, blob: &mut Blob) -> Result<()> {
    for relocation in &fragment.relocations {
        // Linking has pointed some far pointers at copies since they were emitted.
        let word = fragment.bytes.get(relocation.offset as usize..).and_then(<[u8]>::first_chunk);
        let linked = word
            .filter(|_| relocation.width == Width::Whole64 && relocation.anchors == [Anchor::Outside, Anchor::Fixed]);
        let relocation =
            Relocation { to: linked.map_or(relocation.to, |word| u64::from_le_bytes(*word)), ..*relocation };
        if !relocation.is_in(&fragment.bytes) {
            return Err(refuse("a field of its code holds another address than is listed"));
        }
        let span = match &fragment.spans[..fragment.spans.partition_point(|span| span.offset <= relocation.offset)] {
            [.., leaf, Span { kind: SpanKind::Unpushed, .. }] => Some(leaf),
            before => before.last(),
        };
        // An operand of the original's moves with its module, even if it points beyond that.
        let is_operand = |span: &&Span| {
            let is_wild = target.modules.at(relocation.to).is_none() && !target.cache.contains(relocation.to);
            relocation.offset < fragment.code_len
                && (matches!(span.kind, SpanKind::Copied | SpanKind::Leaf)
                    || (is_wild && places.of(relocation.to).is_none()))
        };
        let copied = span.filter(is_operand);
        let known = |address: u64| places.of(address).map(Some).ok_or_else(|| foreign(target, address));
        let place = |address: u64, anchor| -> Result<Option<Place>> {
            match anchor {
                Anchor::Fixed => Ok(None),
                Anchor::Fragment => known(fragment.base),
                Anchor::Outside => known(copied.map_or(address, |span| span.original)),
                Anchor::PerhapsOutside => Ok(places.of(address)),
            }
        };
        let both = [place(relocation.to, relocation.anchors[0])?, place(relocation.from, relocation.anchors[1])?];
        let at = fragment.base + u64::from(relocation.offset);
        blob.add_field(at, relocation.width, relocation.to.wrapping_sub(relocation.from), both);
    }
    Ok(())
}
