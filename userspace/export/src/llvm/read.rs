use std::io::{BufRead, Read};
use std::path::Path;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use reopt_profile::Profile;

use super::{Context, Key, Names, Samples, TextProfile};
use crate::add;
use crate::symbols::printable;

const MAX_LINE_BYTES: u64 = 16 << 20;
const MAX_FILE_BYTES: u64 = 4 << 30;
const MAX_INLINE_DEPTH: usize = 256;

impl TextProfile {
    /// Reads a profile from a stream, which errors will call `path`.
    pub fn read(mut input: impl BufRead, path: &Path) -> Result<TextProfile> {
        let mut parser = Parser::default();
        let (mut line, mut bytes) = (Vec::new(), 0);
        for number in 1u64.. {
            line.clear();
            let mut step = || {
                let length = input.by_ref().take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut line)? as u64;
                bytes += length;
                ensure!(
                    length <= MAX_LINE_BYTES && bytes <= MAX_FILE_BYTES,
                    "too large: a profile may hold 4 GiB, and one line 16 MiB"
                );
                match length {
                    0 => parser.finish().map(|()| false),
                    _ => parser.line(&line, number).map(|()| true),
                }
            };
            if !step().with_context(|| format!("{}:{number}", path.display()))? {
                break;
            }
        }
        if let Some(number) = parser.record_without_checksum.filter(|_| parser.has_checksums) {
            bail!(
                "{}:{number}: this record has no !CFGChecksum, but others do; is the file truncated?",
                path.display()
            );
        }
        Ok(parser.profile)
    }
}

#[derive(Default)]
struct Parser {
    profile: TextProfile,
    /// The record being read and its line. It is out of the profile meanwhile, like the inlined functions.
    record: Option<(Context, Samples, u64)>,
    inlined: Vec<((Key, String), Samples)>,
    has_checksums: bool,
    record_without_checksum: Option<u64>,
}

impl Parser {
    fn line(&mut self, line: &[u8], number: u64) -> Result<()> {
        let content = line.trim_ascii();
        if content.is_empty() || content.starts_with(b"#") {
            return Ok(());
        }
        let text = str::from_utf8(line.trim_ascii_end()).map_err(|_| anyhow!("this is not UTF-8 text"));
        let is_first = self.record.is_none();
        let result = text.and_then(|text| match text.trim_start_matches(' ') {
            body if body.starts_with('\t') => bail!("indent with one space for each level, not with tabs"),
            body if body.len() == text.len() => self.header(text, number),
            body => self.body(text.len() - body.len(), body),
        });
        match result {
            Err(error) if is_first => Err(error.context("not a reopt profile or an LLVM text sample profile")),
            Err(error) if !line.ends_with(b"\n") => Err(error.context("the file may be truncated")),
            result => result,
        }
    }

    fn finish(&mut self) -> Result<()> {
        ensure!(self.record.is_some(), "the file is empty: it has no records");
        self.close_record();
        Ok(())
    }

    fn close_record(&mut self) {
        self.close_inlined(0);
        if let Some((context, samples, number)) = self.record.take() {
            if samples.checksum.is_none() {
                self.record_without_checksum.get_or_insert(number);
            }
            self.profile.records.insert(context, samples);
        }
    }

    fn close_inlined(&mut self, keep: usize) {
        while self.inlined.len() > keep
            && let Some((call, samples)) = self.inlined.pop()
            && let Some(parent) = self.level()
        {
            parent.inlined.insert(call, samples);
        }
    }

    fn level(&mut self) -> Option<&mut Samples> {
        self.inlined.last_mut().map(|(_, samples)| samples).or(self.record.as_mut().map(|(_, samples, _)| samples))
    }

    fn header(&mut self, text: &str, line: u64) -> Result<()> {
        let mut fields = text.rsplitn(3, ':');
        let (Some(head), Some(total), Some(name)) = (fields.next(), fields.next(), fields.next()) else {
            bail!("expected NAME:TOTAL:HEAD, found {}", quote(text));
        };
        let (total, head) = (count(total)?, count(head)?);
        let has_context = name.starts_with('[');
        let context = if has_context { context(name)? } else { Context::flat(name) };
        ensure!(!context.function.is_empty(), "the function has no name");
        self.close_record();
        if self.profile.records.is_empty() {
            self.profile.has_contexts = has_context;
        }
        ensure!(self.profile.has_contexts == has_context, "records with and without a context are mixed");
        let mut samples = self.profile.records.remove(&context).unwrap_or_default();
        add(&mut samples.total, total);
        add(&mut samples.head, head);
        self.record = Some((context, samples, line));
        Ok(())
    }

    fn body(&mut self, depth: usize, text: &str) -> Result<()> {
        ensure!(depth <= MAX_INLINE_DEPTH, "functions are inlined more than {MAX_INLINE_DEPTH} deep");
        // LLVM takes a line that is indented too far as one of the innermost function.
        self.close_inlined(depth - 1);
        self.has_checksums |= text.starts_with("!CFGChecksum:");
        let samples = self.level().context("an indented line comes before any NAME:TOTAL:HEAD")?;
        if text.starts_with('!') {
            return metadata(samples, text);
        }
        let (place, rest) = text.split_once(':').with_context(|| format!("expected OFFSET:, found {}", quote(text)))?;
        let (place, rest) = (key(place)?, rest.trim_start());
        if let Some(list) = rest.strip_prefix("vtables ") {
            return names(list, samples.vtables.entry(place).or_default());
        }
        if rest.is_empty() || rest.starts_with(|first: char| first.is_ascii_digit() || first == '-') {
            let (number, list) = rest.split_once(' ').unwrap_or((rest, ""));
            let line = samples.lines.entry(place).or_default();
            add(&mut line.count, count(number)?);
            return names(list, &mut line.targets);
        }
        let (name, total) =
            rest.rsplit_once(':').with_context(|| format!("expected NAME:TOTAL, found {}", quote(rest)))?;
        let call = (place, name.to_owned());
        let mut callee = samples.inlined.remove(&call).unwrap_or_default();
        add(&mut callee.total, count(total)?);
        self.inlined.push((call, callee));
        ensure!(self.inlined.len() < MAX_INLINE_DEPTH, "functions are inlined more than {MAX_INLINE_DEPTH} deep");
        Ok(())
    }
}

fn metadata(samples: &mut Samples, text: &str) -> Result<()> {
    let invalid = || format!("expected a number in {}", quote(text));
    match text.split_once(':').map_or((text, ""), |(name, value)| (name, value.trim())) {
        ("!CFGChecksum", value) => {
            let checksum = value.parse().with_context(invalid)?;
            let earlier = samples.checksum.replace(checksum);
            ensure!(earlier.is_none_or(|earlier| earlier == checksum), "the function had another checksum before");
        }
        ("!Attributes", value) => samples.attributes |= value.parse::<u32>().with_context(invalid)?,
        ("!Flat", "") => samples.is_flat = true,
        _ => bail!("unknown metadata {}", quote(text)),
    }
    Ok(())
}

fn quote(text: &str) -> String {
    format!("`{}`", printable(&text.chars().take(60).collect::<String>()))
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn count(text: &str) -> Result<u64> {
    ensure!(is_number(text), "expected a count, found {}", quote(text));
    Ok(text.parse().unwrap_or(u64::MAX))
}

fn key(text: &str) -> Result<Key> {
    let (offset, discriminator) = text.split_once('.').unwrap_or((text, "0"));
    match (offset.parse::<u16>(), discriminator.parse()) {
        (Ok(offset), Ok(discriminator)) => Ok(Key(offset.into(), discriminator)),
        _ => bail!("expected OFFSET[.DISCRIMINATOR] with an offset below 65536, found {}", quote(text)),
    }
}

/// Reads `NAME:COUNT ...`. A name that is not mangled may hold spaces and colons.
fn names(list: &str, into: &mut Names) -> Result<()> {
    let (mut start, mut end) = (0, 0);
    for word in list.split_inclusive(' ') {
        if let Some((name, number)) = word.trim_end().rsplit_once(':').filter(|(_, number)| is_number(number)) {
            let name = list[start..end + name.len()].trim_start();
            ensure!(!name.is_empty(), "expected a name before {}", quote(word));
            add(into.entry(name.to_owned()).or_default(), count(number)?);
            start = end + word.len();
        }
        end += word.len();
    }
    ensure!(list[start..].trim().is_empty(), "expected NAME:COUNT, found {}", quote(&list[start..]));
    Ok(())
}

fn context(text: &str) -> Result<Context> {
    let inside = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).context("the context has no `]`")?;
    let mut frames: Vec<_> = inside.split(" @ ").collect();
    ensure!(frames.len() <= Profile::MAX_DEPTH, "the context has more than {} frames", Profile::MAX_DEPTH);
    let function = frames.pop().unwrap_or_default().to_owned();
    let calls = frames.into_iter().map(|frame| {
        let (name, place) =
            frame.rsplit_once(':').with_context(|| format!("expected NAME:OFFSET, found {}", quote(frame)))?;
        // In a context, an offset before the function's first line may be written as a negative number.
        let (offset, discriminator) = place.split_once('.').unwrap_or((place, "0"));
        let wrapped = offset.parse::<i16>().map(|offset| format!("{}.{discriminator}", offset as u16));
        Ok((name.to_owned(), key(wrapped.as_deref().unwrap_or(place))?))
    });
    Ok(Context { calls: calls.collect::<Result<_>>()?, function })
}
