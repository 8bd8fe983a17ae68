//! The pseudo-probes of `clang -fpseudo-probe-for-profiling`: markers that tie addresses to a function's blocks and
//! calls as they were before optimization.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, ensure};
use gimli::{EndianSlice, LittleEndian, Reader};
use md5::{Digest, Md5};

use super::{Binary, printable};

type Input<'a> = EndianSlice<'a, LittleEndian>;

const MAX_INLINE_DEPTH: usize = 200;
const KIND_MASK: u8 = 0x0f;
const IS_SENTINEL: u8 = 0x20;
const HAS_DISCRIMINATOR: u8 = 0x40;
const ADDRESS_IS_DELTA: u8 = 0x80;

#[derive(Default)]
pub struct Probes {
    pub by_address: BTreeMap<u64, Vec<Probe>>,
    nodes: Vec<Node>,
    descriptors: Vec<Descriptor>,
}

pub struct Descriptor {
    pub name: String,
    pub checksum: u64,
}

pub struct Probe {
    pub index: u64,
    pub discriminator: u64,
    pub kind: ProbeKind,
    node: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProbeKind {
    Block,
    Call,
}

/// A function, or a copy of one that was inlined at a probe of its parent.
struct Node {
    descriptor: usize,
    parent: Option<(usize, u64)>,
}

struct Parser<'a> {
    input: Input<'a>,
    probes: Probes,
    descriptors: HashMap<u64, usize>,
    /// The address of each function, by the GUID of its symbol.
    starts: HashMap<u64, u64>,
    /// What the next delta is added to. Unknown in a function that has no symbol.
    address: Option<u64>,
}

fn guid(name: &str) -> u64 {
    u128::from_le_bytes(Md5::digest(name).into()) as u64
}

impl Probes {
    pub(super) fn parse(descriptors: &[u8], probes: &[u8], binary: &Binary) -> Result<Probes> {
        let code = binary.symbols().iter().filter(|(_, symbol)| symbol.is_code);
        let starts = code.flat_map(|(start, symbol)| symbol.names.iter().map(|name| (guid(name), *start)));
        let mut parser = Parser {
            input: Input::new(probes, LittleEndian),
            probes: Probes::default(),
            descriptors: HashMap::new(),
            starts: starts.collect(),
            address: None,
        };
        let mut input = Input::new(descriptors, LittleEndian);
        while !input.is_empty() {
            let (guid, checksum, length) = (input.read_u64()?, input.read_u64()?, input.read_uleb128()?);
            let name = printable(&input.split(length as usize)?.to_string_lossy());
            parser.descriptors.insert(guid, parser.probes.descriptors.len());
            parser.probes.descriptors.push(Descriptor { name, checksum });
        }
        while !parser.input.is_empty() {
            parser.node(None, 0)?;
        }
        Ok(parser.probes)
    }

    /// The functions that `probe` is in, outermost first, each with the index of its probe that leads on.
    pub fn frames(&self, probe: &Probe) -> Vec<(&Descriptor, u64)> {
        let chain = std::iter::successors(Some((probe.node, probe.index)), |(node, _)| self.nodes[*node].parent);
        let mut frames: Vec<_> =
            chain.map(|(node, index)| (&self.descriptors[self.nodes[node].descriptor], index)).collect();
        frames.reverse();
        frames
    }
}

impl Parser<'_> {
    fn node(&mut self, parent: Option<(usize, u64)>, depth: usize) -> Result<()> {
        ensure!(depth < MAX_INLINE_DEPTH, "functions are inlined more than {MAX_INLINE_DEPTH} deep");
        let guid = self.input.read_u64()?;
        let descriptor =
            *self.descriptors.get(&guid).with_context(|| format!("function {guid:#x} has no descriptor"))?;
        if parent.is_none() {
            self.address = self.starts.get(&guid).copied();
        }
        let node = self.probes.nodes.len();
        self.probes.nodes.push(Node { descriptor, parent });
        let (probes, children) = (self.input.read_uleb128()?, self.input.read_uleb128()?);
        for _ in 0..probes {
            self.probe(node)?;
        }
        for _ in 0..children {
            let call = self.input.read_uleb128()?;
            self.node(Some((node, call)), depth + 1)?;
        }
        Ok(())
    }

    fn probe(&mut self, node: usize) -> Result<()> {
        let (index, flags) = (self.input.read_uleb128()?, self.input.read_u8()?);
        self.address = if flags & ADDRESS_IS_DELTA != 0 {
            let delta = self.input.read_sleb128()?;
            self.address.map(|address| address.wrapping_add_signed(delta))
        } else if flags & IS_SENTINEL != 0 {
            self.starts.get(&self.input.read_u64()?).copied()
        } else {
            Some(self.input.read_u64()?)
        };
        let discriminator = if flags & HAS_DISCRIMINATOR != 0 { self.input.read_uleb128()? } else { 0 };
        if let Some(address) = self.address.filter(|_| flags & IS_SENTINEL == 0) {
            let kind = if flags & KIND_MASK == 0 { ProbeKind::Block } else { ProbeKind::Call };
            self.probes.by_address.entry(address).or_default().push(Probe { index, discriminator, kind, node });
        }
        Ok(())
    }
}
