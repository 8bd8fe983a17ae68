//! A generated program as the emitter and the checker see it, and its copies.

use std::collections::HashMap;
use std::ops::Range;

use reopt_check::{Candidate, Fault, Hint, HintKind, Source, Verified, World};
use reopt_image::Frame;
use reopt_rewrite::instrument::{self, CountedFunction, Environment, Gate, Linker, Observation, TargetMap};
use reopt_rewrite::loops::{self, Flow, MAX_PATH_BITS, Region, Request, record};
use reopt_rewrite::optimize::{self, Options, Unit};
use reopt_rewrite::sites::{self, Door};
use reopt_rewrite::{Callee, CalleeSummary, Fragment, Function, FunctionCounts, Program, SpanKind, runtime};

/// Offsets from the program's base, where its code is. The first constant is a bound slot that holds `FAR`.
pub const CONSTANTS: u64 = 0x4_0000;
pub const DATA: u64 = 0x8_0000;
pub const DATA_LEN: u64 = 0x1000;
/// A slot of the loader's that the program could overwrite.
pub const WRITABLE_SLOT: u64 = DATA + DATA_LEN - 8;
/// A page that is only read, between two that cannot be.
pub const ARRAY: u64 = 0x9_0000;
pub const ARRAY_LEN: u64 = 0x1000;
pub const STACK_TOP: u64 = 0xb_0000;
pub const CONTROL: u64 = 0xc_0000;
pub const COUNTERS: u64 = 0xc_1000;
pub const RECORDS: u64 = 0xc_8000;
pub const SLOTS: u64 = 0xe_0000;
const CACHES: u64 = 0x10_0000;
const CACHE_LEN: u64 = 0x10_0000;
pub const PAIRS: u64 = 0x60_0000;
pub const TARGETS: u64 = 0x90_0000;
const OBSERVATIONS: u64 = 0xc0_0000;
pub const LEN: u64 = 0xf0_0000;

/// A function in a library that is out of reach and is never copied: `adc r15, rax; ret`.
pub const FAR: u64 = 0x2345_0000_0000;
pub const FAR_CODE: [u8; 4] = [0x49, 0x11, 0xc7, 0xc3];

pub struct Generated {
    pub seed: u64,
    pub base: u64,
    pub code: Vec<u8>,
    pub constants: Vec<u8>,
    /// The last is where it starts.
    pub frames: Vec<Frame>,
    /// A linker stub for `FAR`.
    pub stub: u64,
    pub trigger: u64,
}

/// A fragment as the checker gets it, and what it refers to.
#[derive(Clone, Default)]
pub struct Emitted {
    pub candidate: Candidate,
    /// The original address behind each slot.
    pub slots: Vec<u64>,
    /// Ways into other fragments, with their original addresses.
    pub links: HashMap<u64, u64>,
    /// What to patch, and where to.
    pub patches: Vec<(u64, u64)>,
    /// What to write in place of plain jumps for `patches`, if those are in the original.
    pub doors: Option<Vec<(u64, Vec<u8>)>>,
    pub dials: Vec<optimize::Dial>,
    /// For gate copies and path copies, which are returned without it.
    pub fragment: Option<Fragment>,
}

impl Emitted {
    /// With the code, hints and tables of another fragment.
    pub fn with_code_of(&self, fragment: &Fragment) -> Self {
        let Candidate { entries, landings, detours, observes, .. } = self.candidate.clone();
        Self {
            candidate: Candidate { entries, landings, detours, observes, ..candidate(fragment).unwrap() },
            ..self.clone()
        }
    }
}

#[derive(Default)]
pub struct Instrumented {
    pub parts: Vec<(Fragment, Emitted)>,
    pub functions: Vec<CountedFunction>,
    pub starts: HashMap<u64, u64>,
    pub slots: Vec<u64>,
    /// The address of each indirect transfer, by its number less one.
    pub sites: Vec<u64>,
    pub counters: u64,
    /// Of each part, with the number of its first counter.
    pub sums: Vec<(usize, Vec<instrument::Sum>)>,
    pub target_pages: Vec<(u64, Vec<u8>)>,
    base: u64,
    slots_base: u64,
    observes: bool,
}

impl Instrumented {
    /// Counters go at `base + COUNTERS`, and slots at `slots_base + SLOTS`.
    pub fn new(base: u64, slots_base: u64, observes: bool) -> Self {
        Self { base, slots_base, observes, ..Self::default() }
    }
}

impl Linker for Instrumented {
    fn observations(&self) -> Option<u64> {
        self.observes.then_some(self.base + OBSERVATIONS)
    }

    fn observe(&mut self, _: u64, _: Observation) -> u32 {
        1
    }

    fn allows_sums(&self) -> bool {
        !self.observes
    }

    fn starts_function(&self, _: u64) -> bool {
        true
    }

    fn counter(&mut self) -> u64 {
        self.counters += 1;
        self.base + COUNTERS + (self.counters - 1) * 8
    }

    fn site(&mut self, _: u64, at: u64) -> u32 {
        self.sites.push(at);
        self.sites.len() as u32
    }

    fn scope(&self, _: u64) -> u16 {
        1
    }

    fn copy_of(&self, original: u64) -> Option<u64> {
        self.starts.get(&original).copied()
    }

    fn slot(&mut self, original: u64) -> u64 {
        self.slots.push(original);
        self.slots_base + SLOTS + (self.slots.len() as u64 - 1) * 8
    }
}

pub fn candidate(fragment: &Fragment) -> Option<Candidate> {
    let tables_at = (fragment.base + fragment.bytes.len() as u64).next_multiple_of(64);
    let metadata = fragment.metadata(tables_at).ok()?;
    let hints = fragment.spans.iter().map(|span| Hint {
        offset: span.offset,
        original: span.original,
        kind: match span.kind {
            SpanKind::Copied => HintKind::Copied,
            SpanKind::Stands => HintKind::Stands,
            SpanKind::Call => HintKind::Call,
            SpanKind::Return => HintKind::Return,
            SpanKind::Probe { .. } => HintKind::Own,
            SpanKind::Leaf => HintKind::Leaf,
            SpanKind::Unpushed => HintKind::Unpushed,
        },
        is_entry: span.is_entry,
        is_carried: span.is_carried,
        function: fragment.frames[span.frame as usize].range.start,
    });
    Some(Candidate {
        base: fragment.base,
        bytes: fragment.bytes.clone(),
        code_len: fragment.code_len,
        hints: hints.collect(),
        tables: metadata.bytes,
        tables_at,
        eh_frame_hdr: metadata.eh_frame_hdr,
        ..Candidate::default()
    })
}

pub fn unit(function: Function, mut counts: impl FnMut(&Function) -> FunctionCounts) -> Unit {
    let counts = counts(&function);
    Unit::new(function, counts)
}

/// Every loop whose paths can be counted, with its function's index.
pub fn regions(functions: &[Function], counts: impl Fn(&Function) -> FunctionCounts) -> Vec<(usize, Region)> {
    let mut found = Vec::new();
    for (index, function) in functions.iter().enumerate() {
        let flow = Flow::of(function, &counts(function));
        found.extend(flow.headers().map(|header| (index, flow.region(header))));
    }
    found.retain(|(_, region)| region.path_bits() <= MAX_PATH_BITS);
    found
}

pub fn path_copies(
    room: Range<u64>,
    environment: &Environment,
    requests: &[Request],
    copy: &mut Instrumented,
) -> Emitted {
    let made = loops::emit(room, environment, requests, copy).unwrap();
    let entries = requests.iter().map(Request::start).zip(made.entries.iter().copied()).collect();
    let probes = requests.iter().map(|request| request.counted.blocks[request.region.blocks[0].index].probes);
    let ways = copy.starts.clone().into_iter().chain(requests.iter().flat_map(Request::ways_back));
    Emitted {
        candidate: Candidate { entries, observes: copy.observes, ..candidate(&made.fragment).unwrap() },
        slots: Vec::new(),
        links: ways.map(|(original, at)| (at, original)).collect(),
        patches: probes.zip(made.entries).collect(),
        doors: None,
        dials: Vec::new(),
        fragment: Some(made.fragment),
    }
}

impl Generated {
    pub fn entry(&self) -> u64 {
        self.frames.last().unwrap().range.start
    }

    /// A linker stub for `WRITABLE_SLOT`, which follows the trigger.
    pub fn writable_stub(&self) -> u64 {
        self.trigger + 2
    }

    /// What `WRITABLE_SLOT` holds while copies are made, and what a hook puts there, which is never copied.
    pub fn bound_and_hook(&self) -> [u64; 2] {
        if self.seed.is_multiple_of(5) { [FAR, self.trigger] } else { [self.frames[0].range.start, FAR] }
    }

    pub fn bytes(&self, range: &Range<u64>) -> &[u8] {
        &self.code[(range.start - self.base) as usize..(range.end - self.base) as usize]
    }

    pub fn room(&self, number: u64) -> Range<u64> {
        self.base + CACHES + number * CACHE_LEN..self.base + CACHES + (number + 1) * CACHE_LEN
    }

    fn environment(&self, atomic: bool) -> Environment {
        Environment { control: self.base + CONTROL, pairs: self.base + PAIRS, targets: self.base + TARGETS, atomic }
    }

    /// `entries` are addresses that indirect jumps were seen to reach.
    pub fn decode(&self, entries: &[u64]) -> Vec<Function> {
        let decode = |frame: &Frame| {
            reopt_rewrite::decode(frame.clone(), self.bytes(&frame.range).to_vec(), entries, &mut { self })
        };
        self.frames.iter().map(decode).filter_map(Result::ok).collect()
    }

    pub fn check(&self, emitted: &Emitted) -> Vec<Fault> {
        self.verify(emitted).err().unwrap_or_default()
    }

    pub fn verify(&self, emitted: &Emitted) -> Result<Verified, Vec<Fault>> {
        let sources: Vec<_> =
            self.frames.iter().map(|frame| Source { frame, bytes: self.bytes(&frame.range) }).collect();
        reopt_check::check(&emitted.candidate, &sources, &mut Process(self, emitted))
    }

    /// In two fragments, so that each has to reach the other.
    pub fn instrument(&self, batches: [&[Function]; 2], atomic: bool) -> Instrumented {
        let (mut copy, mut map) = (Instrumented::new(self.base, self.base, self.seed % 4 == 3), TargetMap::default());
        for (number, batch) in (0..).zip(batches) {
            let first = copy.counters as usize;
            let made = instrument::emit(self.room(number), &self.environment(atomic), batch, &mut copy).unwrap();
            copy.sums.push((first, made.sums));
            let (entries, landings) = (made.block_starts.clone(), made.landings.clone());
            let candidate =
                Candidate { entries, landings, observes: copy.observes, ..candidate(&made.fragment).unwrap() };
            let links = copy.starts.iter().map(|(&original, &at)| (at, original)).collect();
            made.landings.iter().for_each(|&(original, landing)| map.insert(original, landing, number as u16));
            copy.parts
                .push((made.fragment, Emitted { candidate, slots: copy.slots.clone(), links, ..Emitted::default() }));
            copy.functions.extend(made.functions);
            copy.starts.extend(made.block_starts);
        }
        copy.target_pages = map.take_changes();
        copy
    }

    /// With gates after each function's start and each of its jump targets.
    pub fn gate_copies(&self, functions: &[Function], copy: &mut Instrumented, atomic: bool) -> Emitted {
        let maps: Vec<_> = copy.parts.iter().map(|(fragment, _)| fragment.map()).collect();
        let (mut links, mut gated) = (HashMap::new(), Vec::new());
        for function in functions {
            let entries = [function.start()].into_iter().chain(function.jump_targets.iter().copied());
            let mut gates: Vec<Gate> = Vec::new();
            for site in entries.flat_map(|entry| sites::for_gates(function, entry, |_| true)) {
                if gates.iter().all(|gate| gate.site.at != site.insn.at) {
                    let instrumented = maps.iter().find_map(|map| map.way_in(site.insn.at)).unwrap();
                    links.insert(instrumented, site.insn.at);
                    gates.push(Gate { site: site.insn, instrumented, counter: copy.counter() });
                }
            }
            gated.push((function, gates));
        }
        let copies = instrument::emit_gate_copies(self.room(2), &self.environment(atomic), &gated).unwrap();
        let candidate = Candidate { entries: copies.patches.clone(), ..candidate(&copies.fragment).unwrap() };
        let (mut room, mut doors) = (self.room(2), Vec::new());
        room.start += copies.fragment.bytes.len() as u64;
        for &(site, mut to) in &copies.patches {
            if Door::of(self.code_from(site)) == Some(Door::Call) {
                let function = functions.iter().find(|function| function.contains(site)).unwrap();
                let callee = sites::leads_to(site, *self.code_from(site).first_chunk().unwrap()).unwrap();
                let door = runtime::CallDoor { frame: function.frame.clone(), at: site, callee, to };
                // The room's last word is never written, so it says that there has been no recall.
                let (routine, stubs) = runtime::call_doors(room.clone(), room.end - 8, &[door]).unwrap();
                doors.push((room.start, routine.fragment().bytes.clone()));
                (to, room.start) = (stubs[0], room.start + routine.fragment().bytes.len() as u64);
            }
            let (at, bytes) = sites::patch(site, self.code_from(site), to).unwrap();
            doors.push((at, bytes.to_vec()));
        }
        let fragment = Some(copies.fragment);
        Emitted { candidate, links, patches: copies.patches, doors: Some(doors), fragment, ..Emitted::default() }
    }

    /// One in each block of the `optimized` code that can have one.
    pub fn taps(&self, functions: &[Function], copy: &Instrumented, optimized: &Fragment) -> Emitted {
        let (maps, map) = (copy.parts.iter().map(|(part, _)| part.map()).collect::<Vec<_>>(), optimized.map());
        let (mut taps, mut links) = (Vec::new(), HashMap::new());
        for (function, block) in functions.iter().flat_map(|it| it.blocks.iter().map(move |block| (it, block))) {
            taps.extend(instrument::tap_sites(function, block.start).find_map(|site| {
                let (place, instrumented) = (map.way_in(site.at)?, maps.iter().find_map(|map| map.way_in(site.at))?);
                let bytes = optimized.bytes[(place - optimized.base) as usize..].get(..site.len.into())?;
                let after = map.way_in(site.end()).filter(|&after| after == place + u64::from(site.len))?;
                instrument::is_copy_of(function, &site, place, bytes).then(|| {
                    links.extend([(instrumented, site.at), (after, site.end())]);
                    instrument::Tap { function, site, place, instrumented }
                })
            }));
        }
        let (fragment, stubs) = instrument::emit_taps(self.room(2), &self.environment(false), &taps).unwrap();
        let entries = taps.iter().zip(&stubs).map(|(tap, &stub)| (tap.site.at, stub)).collect();
        let patches = taps.iter().zip(stubs).map(|(tap, stub)| (tap.place, stub)).collect();
        Emitted {
            candidate: Candidate { entries, ..candidate(&fragment).unwrap() },
            links,
            patches,
            ..Emitted::default()
        }
    }

    /// For as many of `regions` as have room for a record. Also returns the records.
    pub fn paths(
        &self,
        functions: &[Function],
        regions: &[(usize, Region)],
        copy: &mut Instrumented,
        atomic: bool,
    ) -> (Emitted, Vec<u64>) {
        let (maps, counted) =
            (copy.parts.iter().map(|(part, _)| part.map()).collect::<Vec<_>>(), copy.functions.clone());
        let records = (self.base + RECORDS..self.base + SLOTS - record::LEN).step_by(record::LEN as usize);
        let requests = regions.iter().zip(records).map(|((index, region), record)| {
            let map = maps.iter().find(|map| map.range.contains(&counted[*index].blocks[0].probes)).unwrap();
            Request { function: &functions[*index], counted: &counted[*index], map, region, record }
        });
        let requests: Vec<_> = requests.collect();
        let records = requests.iter().map(|request| request.record).collect();
        (path_copies(self.room(3), &self.environment(atomic), &requests, copy), records)
    }

    pub fn optimize(
        &self,
        functions: Vec<Function>,
        mut counts: impl FnMut(&Function) -> FunctionCounts,
        options: &Options,
    ) -> (Fragment, Emitted) {
        let units: Vec<Unit> = functions.into_iter().map(|function| unit(function, &mut counts)).collect();
        let options = Options { counters: self.base + COUNTERS..self.base + SLOTS, ..options.clone() };
        let optimized = optimize::optimize(self.room(3), &units, &options).unwrap();
        let (map, candidate) = (optimized.fragment.map(), candidate(&optimized.fragment).unwrap());
        let patches: Vec<_> = optimized.sites.iter().filter_map(|&site| Some((site, map.way_in(site)?))).collect();
        let candidate = Candidate { entries: patches.clone(), ..candidate };
        let doors = optimized.sites.iter().filter_map(|&at| sites::entry(at, self.code_from(at), |to| map.way_in(to)));
        let doors = Some(doors.map(|(at, bytes)| (at, bytes.to_vec())).collect());
        (optimized.fragment, Emitted { candidate, patches, doors, dials: optimized.dials, ..Emitted::default() })
    }

    fn code_from(&self, at: u64) -> &[u8] {
        &self.code[(at - self.base) as usize..]
    }

    fn constant_bytes(&self, at: u64, len: usize) -> Option<&[u8]> {
        let rest = self.constants.get(at.wrapping_sub(self.base + CONSTANTS) as usize..)?;
        Some(&rest[..len.min(rest.len())])
    }
}

impl Program for &Generated {
    fn callee(&mut self, target: u64) -> Callee {
        if target == self.writable_stub() {
            return self.bound(self.base + WRITABLE_SLOT).unwrap();
        }
        let summary = |frame: &Frame| CalleeSummary::of(frame, self.bytes(&frame.range));
        let frame = self.frames.iter().find(|frame| frame.range.start == target);
        Callee {
            address: if target == self.stub { FAR } else { target },
            kills_flags: frame.is_some_and(|frame| summary(frame).kills_flags),
            is_trigger: target == self.trigger,
            ..Callee::default()
        }
    }

    fn bound(&mut self, slot: u64) -> Option<Callee> {
        match slot.wrapping_sub(self.base) {
            CONSTANTS => Some(self.callee(FAR)),
            WRITABLE_SLOT => Some(Callee { slot: Some(slot), ..self.callee(self.bound_and_hook()[0]) }),
            _ => None,
        }
    }

    fn constant(&mut self, at: u64, len: usize) -> Option<Vec<u8>> {
        self.constant_bytes(at, len).map(<[u8]>::to_vec)
    }

    fn may_copy_calls(&self) -> bool {
        true
    }
}

struct Process<'a>(&'a Generated, &'a Emitted);

impl World for Process<'_> {
    fn code(&mut self, at: u64) -> Option<Vec<u8>> {
        let rest = FAR_CODE
            .get(at.wrapping_sub(FAR) as usize..)
            .or(self.0.code.get(at.wrapping_sub(self.0.base) as usize..))?;
        Some(rest[..rest.len().min(15)].to_vec())
    }

    fn constant(&mut self, at: u64, len: usize) -> Option<u64> {
        let bytes = self.0.constant_bytes(at, len).filter(|bytes| bytes.len() == len)?;
        Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn is_trigger(&self, at: u64) -> bool {
        at == self.0.trigger
    }

    fn is_scratch(&self, at: u64) -> bool {
        (CONTROL..SLOTS).contains(&at.wrapping_sub(self.0.base))
    }

    fn link(&self, at: u64) -> Option<u64> {
        self.1.slots.get(at.wrapping_sub(self.0.base + SLOTS) as usize / 8).copied().filter(|_| at.is_multiple_of(8))
    }

    fn stands_for(&self, at: u64) -> Option<u64> {
        self.1.links.get(&at).copied()
    }
}
