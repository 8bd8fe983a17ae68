//! A function's exception table, in the layout that the C, C++ and Rust personality routines share.

use std::ops::Range;

use gimli::{DwEhPe, LittleEndian, Reader, constants};

use crate::frames::Slice;
use crate::{Image, ImageError, Svma};

const MAX_HEADER: u64 = 40;
const MAX_CALL_SITE_BYTES: u64 = 16 << 20;
/// How far past the last action that a call site names its chain may go.
const ACTION_SLACK: u64 = 1024;
const MAX_TYPES: u64 = 1 << 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallSite {
    pub range: Range<u64>,
    /// From `Handlers::landing_base`. Zero means that the exception passes through.
    pub landing_offset: u64,
    /// One more than an offset into `Handlers::actions`. Zero means clean-up only.
    pub action: u64,
}

#[derive(Clone, Debug)]
pub struct Handlers {
    pub landing_base: u64,
    pub types: Option<Types>,
    /// In address order. An exception from an instruction that none covers ends the program.
    pub call_sites: Vec<CallSite>,
    /// Position-independent, so a copy serves.
    pub actions: Vec<u8>,
}

/// As much of the type table as the actions use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Types {
    /// Of four or eight bytes, and absolute or relative to the entry.
    pub encoding: u8,
    /// For the filters 1, 2 and so on: the loaded address that the entry gives, or zero for one that catches everything.
    pub entries: Vec<u64>,
    /// The lists of exception specifications, which negative filters index.
    pub lists: Vec<u8>,
}

impl Types {
    pub fn entry_len(&self) -> usize {
        if matches!(DwEhPe(self.encoding).format(), constants::DW_EH_PE_udata4 | constants::DW_EH_PE_sdata4) {
            4
        } else {
            8
        }
    }

    pub fn is_relative(&self) -> bool {
        DwEhPe(self.encoding).application() == constants::DW_EH_PE_pcrel
    }

    fn parse(image: &Image, encoding: DwEhPe, base: u64, filters: &[i64], bias: u64) -> Result<Self, ImageError> {
        let unusual = || ImageError::Unsupported("unusual type table");
        let mut types = Self { encoding: encoding.0, entries: Vec::new(), lists: Vec::new() };
        // The loader would have changed absolute entries, if the file is not where it says.
        let is_known = types.is_relative() || (encoding.application() == constants::DW_EH_PE_absptr && bias == 0);
        if !is_known || encoding.format() == constants::DW_EH_PE_uleb128 {
            return Err(unusual());
        }
        let mut count = filters.iter().copied().max().unwrap_or(0).max(0) as u64;
        for start in filters.iter().filter(|filter| **filter < 0).map(|filter| !filter as u64) {
            let lists = image.read(Svma(base), start.min(MAX_TYPES) + ACTION_SLACK).ok_or_else(unusual)?;
            let mut input = Slice::new(lists.get(start as usize..).ok_or_else(unusual)?, LittleEndian);
            while let index @ 1.. = input.read_uleb128()? {
                count = count.max(index);
            }
            if lists.len() - input.len() > types.lists.len() {
                types.lists = lists[..lists.len() - input.len()].to_vec();
            }
        }
        if count > MAX_TYPES {
            return Err(unusual());
        }
        let len = types.entry_len() as u64;
        for at in (1..=count).map(|index| base.wrapping_sub(index * len)) {
            let bytes = image.read(Svma(at), len).ok_or_else(unusual)?;
            types.entries.push(match number(&mut Slice::new(&bytes, LittleEndian), encoding.format())? {
                distance @ 1.. if types.is_relative() => Svma(at.wrapping_add(distance)).loaded(bias),
                address => address,
            });
        }
        Ok(types)
    }
}

impl Handlers {
    pub(crate) fn parse(image: &Image, at: Svma, function: &Range<u64>, bias: u64) -> Result<Self, ImageError> {
        let read =
            |at: u64, len| image.read(Svma(at), len).ok_or(ImageError::Unsupported("unreadable exception table"));
        let header = read(at.0, MAX_HEADER)?;
        let mut input = Slice::new(&header, LittleEndian);
        let here = |input: &Slice| at.0.wrapping_add((header.len() - input.len()) as u64);
        let landing_base = match DwEhPe(input.read_u8()?) {
            constants::DW_EH_PE_omit => function.start,
            encoding if encoding.application() == constants::DW_EH_PE_pcrel && !encoding.is_indirect() => {
                Svma(here(&input).wrapping_add(number(&mut input, encoding.format())?)).loaded(bias)
            }
            encoding if bias == 0 => number(&mut input, encoding)?,
            _ => return Err(ImageError::Unsupported("relocated exception table")),
        };
        let types = match DwEhPe(input.read_u8()?) {
            constants::DW_EH_PE_omit => None,
            encoding => {
                let offset = input.read_uleb128()?;
                Some((encoding, here(&input).wrapping_add(offset)))
            }
        };
        let encoding = DwEhPe(input.read_u8()?);
        let table_len = input.read_uleb128()?;
        if table_len > MAX_CALL_SITE_BYTES {
            return Err(ImageError::Unsupported("exception table too large"));
        }
        let table = if table_len == 0 { Vec::new() } else { read(here(&input), table_len)? };
        let call_sites = call_sites(&table, encoding, function)?;
        let mut filters = Vec::new();
        let actions = match call_sites.iter().map(|site| site.action).max() {
            None | Some(0) => Vec::new(),
            Some(last) => {
                let mut actions = read(here(&input).wrapping_add(table_len), last.saturating_add(ACTION_SLACK))?;
                actions.truncate(actions_len(&actions, &call_sites, &mut filters)?);
                actions
            }
        };
        let types = types.map(|(encoding, base)| Types::parse(image, encoding, base, &filters, bias)).transpose()?;
        Ok(Self { landing_base, types, call_sites, actions })
    }

    pub fn landing_pads(&self) -> impl Iterator<Item = u64> + '_ {
        let offsets = self.call_sites.iter().map(|site| site.landing_offset);
        offsets.filter(|&offset| offset != 0).map(|offset| self.landing_base.wrapping_add(offset))
    }
}

fn number(input: &mut Slice, encoding: DwEhPe) -> Result<u64, ImageError> {
    Ok(match encoding {
        constants::DW_EH_PE_uleb128 => input.read_uleb128()?,
        constants::DW_EH_PE_udata4 => input.read_u32()?.into(),
        constants::DW_EH_PE_sdata4 => i64::from(input.read_i32()?) as u64,
        constants::DW_EH_PE_absptr | constants::DW_EH_PE_udata8 | constants::DW_EH_PE_sdata8 => input.read_u64()?,
        _ => return Err(ImageError::Unsupported("unusual exception table encoding")),
    })
}

fn call_sites(table: &[u8], encoding: DwEhPe, function: &Range<u64>) -> Result<Vec<CallSite>, ImageError> {
    let mut input = Slice::new(table, LittleEndian);
    let mut sites: Vec<CallSite> = Vec::new();
    while !input.is_empty() {
        let start = function.start.saturating_add(number(&mut input, encoding)?);
        let end = start.saturating_add(number(&mut input, encoding)?);
        if end > function.end || sites.last().is_some_and(|last| last.range.end > start) {
            return Err(ImageError::Unsupported("exception table out of order"));
        }
        let landing_offset = number(&mut input, encoding)?;
        sites.push(CallSite { range: start..end, landing_offset, action: input.read_uleb128()? });
    }
    Ok(sites)
}

/// The number of bytes that the call sites' action chains use. Adds the filter of each action to `filters`.
fn actions_len(actions: &[u8], sites: &[CallSite], filters: &mut Vec<i64>) -> Result<usize, ImageError> {
    let mut visited = vec![false; actions.len()];
    let mut len = 0;
    for site in sites.iter().filter(|site| site.action != 0) {
        let mut at = (site.action - 1) as usize;
        loop {
            let seen = visited.get_mut(at).ok_or(ImageError::Unsupported("exception action out of range"))?;
            if std::mem::replace(seen, true) {
                break;
            }
            let mut input = Slice::new(&actions[at..], LittleEndian);
            filters.push(input.read_sleb128()?);
            let link_at = actions.len() - input.len();
            let link = input.read_sleb128()?;
            len = len.max(actions.len() - input.len());
            if link == 0 {
                break;
            }
            at = link_at.wrapping_add(link as usize);
        }
    }
    Ok(len)
}
