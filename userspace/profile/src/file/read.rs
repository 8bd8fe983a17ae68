use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::{
    CoverageName, FORMAT, Header, KindName, Place, Record, Signature, SiteKindName, SiteRecord, TallyRecord, VERSION,
};
use crate::{
    Branch, Coverage, Error, Function, Kind, Location, Loop, Module, ModuleId, Profile, Site, SiteKind, Switch, Tally,
    decoded,
};

const MAX_LINE_BYTES: u64 = 16 << 20;
const MAX_FILE_BYTES: u64 = 4 << 30;

impl Profile {
    /// Reads a saved profile. A file may hold 4 GiB, and one line 16 MiB.
    ///
    /// # Errors
    ///
    /// The file cannot be read, or is truncated, damaged, not a profile, or from a newer `reopt`.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        Self::read_some(open(path)?, path, |_| true)
    }

    /// Reads a profile from a stream, which errors will call `name`.
    ///
    /// # Errors
    ///
    /// As for [`load`](Self::load).
    pub fn read(input: impl BufRead, name: impl AsRef<Path>) -> Result<Self, Error> {
        Self::read_some(input, name.as_ref(), |_| true)
    }

    /// Like [`load`](Self::load), for the optimizer: it passes over stacks, contexts, direct transfers and code that never
    /// ran, which are most of a large recording.
    #[doc(hidden)]
    pub fn load_for_layout(path: &Path) -> Result<Self, Error> {
        Self::read_some(open(path)?, path, |line| {
            let is = |kind: &str| line.starts_with(kind.as_bytes());
            let is_direct = || str::from_utf8(line).is_ok_and(|site| !site.contains("indirect"));
            let never_ran =
                (is(r#"{"block""#) && line.ends_with(b",0]}")) || (is(r#"{"branch""#) && line.ends_with(b",0,0]}"));
            !(never_ran || is(r#"{"stack""#) || is(r#"{"context""#) || (is(r#"{"site""#) && is_direct()))
        })
    }

    /// The build ID of a file's first module, which is usually the executable. Reads no further.
    #[doc(hidden)]
    pub fn first_build_id(path: &Path) -> Option<String> {
        let mut lines = lines(open(path).ok()?, path);
        lines.header().and_then(|_| lines.advance()).ok()?;
        if let Record::Module { build_id, .. } = lines.parse().ok()? { Some(build_id) } else { None }
    }

    fn read_some(input: impl Read, path: &Path, is_wanted: fn(&[u8]) -> bool) -> Result<Self, Error> {
        let mut lines = lines(input, path);
        let mut loader = lines.header()?;
        for seen in 0.. {
            if !lines.advance()? {
                return Err(lines.error("the file is truncated: it has no end record"));
            }
            if !is_wanted(lines.text.trim_ascii_end()) {
                continue;
            }
            match lines.parse()? {
                Record::End { records } if records == seen && loader.profile.modules.len() == loader.modules => break,
                Record::End { .. } => return Err(lines.error("records are missing, or were added")),
                record => loader.add(record).map_err(|cause| lines.error(cause))?,
            }
        }
        match lines.advance()? {
            true => Err(lines.error("data follows the end record; use `reopt merge` to join profiles")),
            false => Ok(loader.profile),
        }
    }
}

fn open(path: &Path) -> Result<File, Error> {
    File::open(path).map_err(|cause| Error::Io { path: path.to_owned(), cause })
}

fn lines(input: impl Read, path: &Path) -> Lines<'_, impl BufRead> {
    Lines { input: decoded(input), path, text: Vec::new(), number: 0, bytes: 0 }
}

struct Lines<'a, R> {
    input: R,
    path: &'a Path,
    text: Vec<u8>,
    number: u64,
    bytes: u64,
}

impl<R: BufRead> Lines<'_, R> {
    fn error(&self, cause: impl Into<String>) -> Error {
        Error::Format { path: self.path.to_owned(), line: self.number, cause: cause.into() }
    }

    /// Moves to the next line that is not blank, if there is one.
    fn advance(&mut self) -> Result<bool, Error> {
        loop {
            self.text.clear();
            self.number += 1;
            let read = self.input.by_ref().take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut self.text);
            let length = read.map_err(|cause| Error::Io { path: self.path.to_owned(), cause })? as u64;
            self.bytes += length;
            if length > MAX_LINE_BYTES || self.bytes > MAX_FILE_BYTES {
                return Err(self.error("too large: a profile may hold 4 GiB, and one line 16 MiB"));
            }
            if length == 0 || !self.text.trim_ascii().is_empty() {
                return Ok(length > 0);
            }
        }
    }

    fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_slice(self.text.trim_ascii_end()).map_err(|error| match error.is_eof() {
            true => self.error("the file is truncated in the middle of a record"),
            false => self.error(error.to_string().replace(" at line 1 column", " at column")),
        })
    }

    fn header(&mut self) -> Result<Loader, Error> {
        if !self.advance()? {
            return Err(self.error("the file is empty"));
        }
        match serde_json::from_slice::<Signature>(&self.text) {
            Ok(Signature { format, version }) if format == FORMAT && version != VERSION => {
                let cause = format!("format version {version}, but this reopt reads version {VERSION}; upgrade reopt");
                return Err(self.error(cause));
            }
            Ok(Signature { format, .. }) if format == FORMAT => {}
            Err(error) if error.column() == self.text.len() && self.text.starts_with(b"{") => {
                return Err(self.error("the file is truncated in its header"));
            }
            _ => return Err(self.error("not a reopt profile")),
        }
        let header: Header = self.parse()?;
        if header.duty_cycle.is_some_and(|share| !(0.0..=1.0).contains(&share)) {
            return Err(self.error("the duty cycle is not between 0 and 1"));
        }
        let mut profile = Profile::new(match header.kind {
            KindName::Instrumented => Kind::Instrumented,
            KindName::Sampled => Kind::Sampled,
            KindName::PartialSampled => Kind::PartialSampled,
        });
        profile.duration = header.duration_ns.map(Duration::from_nanos);
        profile.duty_cycle = header.duty_cycle;
        profile.sample_period = header.sample_period_ns.map(Duration::from_nanos);
        Ok(Loader { profile, modules: header.modules })
    }
}

struct Loader {
    profile: Profile,
    /// How many modules the header promises, since a record may name one that comes later.
    modules: usize,
}

impl Loader {
    fn add(&mut self, record: Record) -> Result<(), String> {
        match record {
            Record::Module { build_id, path, path_bytes, main } => {
                let position = self.profile.modules.len();
                let id = self.profile.add_file(&build_id, path_bytes.map_or(path.into(), OsString::from_vec).as_ref());
                if id.0 != position {
                    return Err(format!("a second module with build ID {build_id:?}"));
                }
                if main {
                    self.profile[id].set_main();
                }
            }
            Record::Function { start, end, coverage, deoptimizations } => {
                let coverage = match coverage {
                    CoverageName::Counted => Coverage::Counted,
                    CoverageName::Partial(reason) => Coverage::Partial(reason),
                    CoverageName::Unknown(reason) => Coverage::Unknown(reason),
                };
                if end <= start {
                    return Err("the function ends before it starts".into());
                }
                self.module()?.add_function(start, Function { end, coverage, deoptimizations });
            }
            Record::Block(start, end, count) => {
                let module = self.module()?;
                if end <= start || module.blocks().last_key_value().is_some_and(|(_, last)| last.end > start) {
                    return Err("the block is empty, out of order or overlaps another".into());
                }
                module.add_block(start..end, count);
            }
            Record::Branch(address, target, fall_through, taken, not_taken) => {
                self.module()?.add_branch(address, Branch::new(target, fall_through, taken, not_taken));
            }
            Record::Site(record) => self.add_site(record)?,
            Record::Loop { header, iterations, exits, paths } => {
                let mut counts = Loop::new(iterations, exits);
                paths.into_iter().for_each(|(blocks, value, count)| counts.add_path(blocks, value, count));
                self.module()?.add_loop(header, counts);
            }
            Record::Stack(frames, count) => self.profile.add_stack(&self.frames(frames)?, count),
            Record::Context(calls, target, count) => {
                self.profile.add_context(&self.frames(calls)?, self.location(target)?, count);
            }
            Record::End { .. } => {}
        }
        Ok(())
    }

    fn add_site(&mut self, record: SiteRecord) -> Result<(), String> {
        let site = Site {
            kind: match record.kind {
                SiteKindName::Call => SiteKind::Call,
                SiteKindName::IndirectCall => SiteKind::IndirectCall,
                SiteKindName::Jump => SiteKind::Jump,
                SiteKindName::IndirectJump => SiteKind::IndirectJump,
            },
            end: record.end,
            targets: record.targets.map(|tally| self.tally(tally)).transpose()?,
            receivers: record.receivers.map(|tally| self.tally(tally)).transpose()?,
            thrown: record.thrown,
            switch: record.cases.map(|cases| Switch::new(cases, record.guard)),
        };
        self.module()?.add_site(record.address, site);
        Ok(())
    }

    fn module(&mut self) -> Result<&mut Module, String> {
        self.profile.modules.last_mut().ok_or_else(|| "this record comes before any module".into())
    }

    fn location(&self, (module, address): Place) -> Result<Location, String> {
        match module < self.modules {
            true => Ok(ModuleId(module).at(address)),
            false => Err(format!("there is no module {module}")),
        }
    }

    fn frames(&self, frames: Vec<Place>) -> Result<Vec<Location>, String> {
        if frames.len() > Profile::MAX_DEPTH {
            return Err(format!("more than {} frames", Profile::MAX_DEPTH));
        }
        frames.into_iter().map(|place| self.location(place)).collect()
    }

    fn tally(&self, record: TallyRecord) -> Result<Tally, String> {
        let mut tally = Tally { others: record.others, ..Tally::default() };
        for (place, count) in record.counts {
            tally.add(self.location(place)?, count);
        }
        Ok(tally)
    }
}
