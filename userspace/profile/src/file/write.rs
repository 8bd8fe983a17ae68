use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;

use super::{
    CoverageName, FORMAT, Header, KindName, Place, Record, Signature, SiteKindName, SiteRecord, TallyRecord, VERSION,
};
use crate::{Coverage, Error, Kind, Location, Module, Profile, Site, SiteKind, Tally, replace_file};

impl Profile {
    /// Writes the profile to `path` in one step, so that a reader sees the old file or the new one.
    ///
    /// # Errors
    ///
    /// The file cannot be written, or `path` is something other than a regular file. What was there is unchanged.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        replace_file(path, |output| self.write(output)).map_err(|cause| Error::Io { path: path.to_owned(), cause })
    }

    fn write(&self, output: &mut dyn Write) -> io::Result<()> {
        let nanoseconds = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        let header = Header {
            signature: Signature { format: FORMAT.to_owned(), version: VERSION },
            kind: match self.kind {
                Kind::Instrumented => KindName::Instrumented,
                Kind::Sampled => KindName::Sampled,
                Kind::PartialSampled => KindName::PartialSampled,
            },
            modules: self.modules.len(),
            duration_ns: self.duration.map(nanoseconds),
            duty_cycle: self.duty_cycle.map(|share| share.clamp(0.0, 1.0)),
            sample_period_ns: self.sample_period.map(nanoseconds),
        };
        line(output, &header)?;
        let places = |frames: &[Location]| frames.iter().map(place).collect();
        let stacks = self.stacks().map(|(frames, count)| Record::Stack(places(frames), count));
        let contexts = self.contexts().map(|(calls, to, count)| Record::Context(places(calls), place(&to), count));
        let mut records = 0;
        for record in self.modules.iter().flat_map(module_records).chain(stacks).chain(contexts) {
            line(output, &record)?;
            records += 1;
        }
        line(output, &Record::End { records })
    }
}

fn line(output: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    let mut text = serde_json::to_vec(value)?;
    text.push(b'\n');
    output.write_all(&text)
}

fn place(at: &Location) -> Place {
    (at.module.0, at.address)
}

fn module_records(module: &Module) -> impl Iterator<Item = Record> {
    let path_bytes = module.file().to_str().is_none().then(|| module.file().as_os_str().as_bytes().into());
    let first = Record::Module {
        build_id: module.build_id().into(),
        path: module.path().into(),
        path_bytes,
        main: module.is_main(),
    };
    let functions = module.functions().iter().map(|(&start, function)| Record::Function {
        start,
        end: function.end,
        coverage: match function.coverage.clone() {
            Coverage::Counted => CoverageName::Counted,
            Coverage::Partial(reason) => CoverageName::Partial(reason),
            Coverage::Unknown(reason) => CoverageName::Unknown(reason),
        },
        deoptimizations: function.deoptimizations.clone(),
    });
    let blocks = module.blocks().iter().map(|(&start, block)| Record::Block(start, block.end, block.count));
    let branches =
        module.branches().iter().map(|(&at, b)| Record::Branch(at, b.target, b.fall_through, b.taken, b.not_taken));
    let sites = module.sites().iter().map(|(&address, site)| Record::Site(site_record(address, site)));
    let loops = module.loops().iter().map(|(&header, counts)| Record::Loop {
        header,
        iterations: counts.iterations,
        exits: counts.exits,
        paths: counts.paths.iter().map(|(blocks, path)| (blocks.clone(), path.value, path.count)).collect(),
    });
    [first].into_iter().chain(functions).chain(blocks).chain(branches).chain(sites).chain(loops)
}

fn site_record(address: u64, site: &Site) -> SiteRecord {
    let tally = |tally: &Tally| TallyRecord {
        counts: tally.counts.iter().map(|(at, count)| (place(at), *count)).collect(),
        others: tally.others,
    };
    SiteRecord {
        address,
        end: site.end,
        kind: match site.kind {
            SiteKind::Call => SiteKindName::Call,
            SiteKind::IndirectCall => SiteKindName::IndirectCall,
            SiteKind::Jump => SiteKindName::Jump,
            SiteKind::IndirectJump => SiteKindName::IndirectJump,
        },
        targets: site.targets.as_ref().map(tally),
        receivers: site.receivers.as_ref().map(tally),
        thrown: site.thrown,
        cases: site.switch.as_ref().map(|switch| switch.cases.clone()),
        guard: site.switch.as_ref().and_then(|switch| switch.guard),
    }
}
