//! Which layouts should be live, given fresh counts.
//!
//! While everything fits there is one layout, since layout across functions is where the speed is. Otherwise the hottest
//! functions come first, in pieces that can be evicted and revived one by one.

use std::ops::Range;

use reopt_rewrite::optimize::Options;

use super::{LayoutId, Layouts};
use crate::counting::profiler::Counts;
use crate::error::Result;
use crate::optimizing::pool::Fresh;
use crate::optimizing::{heat, optimizer};
use crate::patching::target::Target;

/// A full cache is refilled in this many pieces.
const PIECES: u64 = 32;
/// Functions that do less than this share of the work are not worth a piece of their own.
const SLIGHT_SHARE: f64 = 0.02;
/// Where evicted layouts cannot be given back, a known layout has to fit ever less well as the memory fills from the first
/// share to the second. There any will do, so no more are made.
const CROWDING: Range<f64> = 0.4..0.75;
/// A new layout for the same load pays once this share of all that has been counted suits the live one badly.
const PAYING_MISFIT: f64 = 0.003;

impl Layouts {
    /// Chooses the layouts for the next `switch_on`, emitting what is missing. Returns whether the choice is a new one.
    /// After a failure it is the old one.
    pub fn follow(&mut self, target: &mut Target, fresh: Fresh, options: &Options) -> Result<bool> {
        let running: Vec<&Counts> = fresh.counts.iter().filter(|function| heat::work(&function.counts) > 0.0).collect();
        if running.is_empty() {
            return Ok(false);
        }

        self.pool.add(target.now(), target.tuning.half_life, fresh);
        let crowding = self.crowding(target)?;
        let misfit = |&id: &LayoutId| (id, self.known[&id].misfit(running.iter().map(|function| &function.counts)));
        let misfits: Vec<(LayoutId, f64)> = self.by_preference().iter().map(misfit).collect();
        let best =
            misfits.iter().min_by(|a, b| a.1.total_cmp(&b.1)).filter(|it| it.1 <= crowding && self.size.is_none());
        let pooled = || self.pool.functions().iter().map(|function| &function.counts);
        let suits = |(id, misfit): &&(LayoutId, f64)| {
            let may_be_rough = fresh.is_new_load || self.size.is_some();
            *misfit <= heat::MISFIT_LIMIT && (may_be_rough || self.known[id].misfit(pooled()) <= PAYING_MISFIT)
        };
        let live = match misfits.iter().find(suits).or(best) {
            Some((id, _)) if self.live.contains(id) => return Ok(false),
            Some(&(id, _)) => vec![id],
            None if crowding >= 1.0 => self.fill(target, running, None)?,
            None => match self.emit_whole(target, options)? {
                Some(id) => vec![id],
                None => self.fill(target, running, Some(options))?,
            },
        };
        self.evictions += self.live.iter().filter(|id| !live.contains(id)).count();
        let changed = self.live != live;
        self.live = live.into();
        Ok(changed)
    }

    /// Chooses a new layout of all that has been counted, whatever suits it already.
    pub fn remake(&mut self, target: &mut Target, options: &Options) -> Result<bool> {
        let made = self.emit_whole(target, options)?;
        self.live = made.map_or_else(|| self.live.clone(), |id| [id].into());
        Ok(made.is_some())
    }

    /// From 0, with memory to spare, to 1.
    fn crowding(&self, target: &Target) -> Result<f64> {
        if self.evicted().next().is_none() {
            return Ok(0.0);
        }
        let fullness = target.cache.fullness(&target.process, &target.modules)?;
        Ok(((fullness - CROWDING.start) / (CROWDING.end - CROWDING.start)).clamp(0.0, 1.0))
    }

    /// The live layouts, then the evicted ones, each newest first.
    fn by_preference(&self) -> Vec<LayoutId> {
        let evicted = self.known.keys().rev().filter(|id| !self.live.contains(id));
        self.live.iter().rev().chain(evicted).copied().filter(|id| !self.known[id].is_banned).collect()
    }

    /// One layout for all that has been counted, if that fits.
    fn emit_whole(&mut self, target: &mut Target, options: &Options) -> Result<Option<LayoutId>> {
        let (limit, pool) = (self.size.unwrap_or(u64::MAX), std::mem::take(&mut self.pool));
        let functions: Vec<&Counts> = pool.functions().iter().collect();
        let mut emit = || {
            if functions.iter().map(|function| heat::size(&function.counts)).sum::<u64>() > limit {
                return Ok(None);
            }
            let options = Options { hot_count: optimizer::hot_count(pool.functions()), ..options.clone() };
            let draft = optimizer::draft(target, &functions, &options)?;
            if draft.bytes() > limit {
                return Ok(None);
            }
            let is_final = draft.parts.iter().all(|part| part.optimized.dials.is_empty());
            self.shared = (self.shares && is_final).then(|| draft.clone());
            self.add(target, draft, &functions, &options).map(Some)
        };
        let emitted = emit();
        self.pool = pool;
        emitted
    }

    /// The live layouts for a cache that is too small, oldest first. Without `options`, none is made.
    fn fill(
        &mut self,
        target: &mut Target,
        mut wanted: Vec<&Counts>,
        options: Option<&Options>,
    ) -> Result<Vec<LayoutId>> {
        let size = self.size.unwrap_or(u64::MAX);
        let density = |function: &Counts| heat::work(&function.counts) / heat::size(&function.counts) as f64;
        wanted.sort_by(|a, b| density(b).total_cmp(&density(a)));
        let mut room = size;
        take_fitting(&mut wanted, size);
        let work = |functions: &[&Counts]| functions.iter().map(|function| heat::work(&function.counts)).sum::<f64>();
        let (all_work, mut chosen) = (work(&wanted), Vec::new());
        for id in self.by_preference() {
            let layout = &self.known[&id];
            let held: Vec<&Counts> = wanted.iter().copied().filter(|function| layout.has(function.start)).collect();
            let mostly_wanted = !held.is_empty() && held.len() * 2 >= layout.starts.len();
            let serves = || options.is_none() || layout.misfit(held.iter().map(|it| &it.counts)) <= heat::MISFIT_LIMIT;
            if mostly_wanted && layout.bytes <= room && serves() {
                room -= layout.bytes;
                wanted.retain(|function| !layout.has(function.start));
                chosen.push(id);
            }
        }
        let piece_size = if self.live.is_empty() { size } else { size / PIECES };
        let is_worthwhile = work(&wanted) > all_work * SLIGHT_SHARE;
        while let Some(options) = options.filter(|_| is_worthwhile && !wanted.is_empty()) {
            let mut total = 0;
            let fitting = wanted.iter().take_while(|function| {
                total += heat::size(&function.counts);
                total <= piece_size
            });
            let piece = wanted.drain(..fitting.count().max(1)).collect();
            if let Some(id) = self.emit_piece(target, piece, room, options)? {
                room -= self.known[&id].bytes;
                chosen.push(id);
            }
        }
        Ok(self.make_room(&chosen, room))
    }

    /// Drops functions from the end of `piece` until it fits `room`.
    fn emit_piece(
        &mut self,
        target: &mut Target,
        mut piece: Vec<&Counts>,
        room: u64,
        options: &Options,
    ) -> Result<Option<LayoutId>> {
        let mut limit = room;
        loop {
            let size = take_fitting(&mut piece, limit);
            if piece.is_empty() {
                return Ok(None);
            }
            let draft = optimizer::draft(target, &piece, options)?;
            match draft.bytes() {
                0 => return Ok(None),
                bytes if bytes <= room => return self.add(target, draft, &piece, options).map(Some),
                bytes => limit = (size as f64 * room as f64 / bytes as f64 * 0.98) as u64,
            }
        }
    }

    /// The live layouts once `chosen` have joined them, leaving `room` for the others. Those that `chosen` replace go,
    /// and then the oldest.
    fn make_room(&self, chosen: &[LayoutId], room: u64) -> Vec<LayoutId> {
        let is_replaced = |id: &LayoutId| {
            self.known[id].starts.iter().any(|&start| chosen.iter().any(|newer| self.known[newer].has(start)))
        };
        let mut total = 0;
        let others =
            self.live.iter().rev().filter(|id| !chosen.contains(id) && !is_replaced(id) && !self.known[id].is_banned);
        let spared: Vec<&LayoutId> = others
            .take_while(|id| {
                total += self.known[id].bytes;
                total <= room
            })
            .collect();
        let staying = self.live.iter().filter(|id| chosen.contains(id) || spared.contains(id));
        staying.chain(chosen.iter().filter(|id| !self.live.contains(id))).copied().collect()
    }
}

/// Keeps each function that fits `limit` beside those before it. Returns their size.
fn take_fitting(functions: &mut Vec<&Counts>, limit: u64) -> u64 {
    let mut total = 0;
    functions.retain(|function| {
        let size = heat::size(&function.counts);
        let fits = size <= limit - total;
        total += if fits { size } else { 0 };
        fits
    });
    total
}
