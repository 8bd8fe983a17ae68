//! Answers as people read them.

use std::fmt::{self, Display, Formatter};

use super::{Answer, Heat, InstructionAnswer, Share, Shares};
use crate::symbols::printable;

const NOT_RECORDED: &str = "not recorded";

fn or_not_recorded(value: Option<impl Display>) -> String {
    value.map_or(NOT_RECORDED.to_owned(), |value| value.to_string())
}

fn note(heat: Heat) -> String {
    if heat.word().is_empty() { String::new() } else { format!(" ({})", heat.word()) }
}

impl Display for Share {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.probability {
            Some(probability) => write!(f, "{:.2}% ({} of {})", probability * 100.0, self.count, self.total),
            None => f.write_str("never reached"),
        }
    }
}

impl Display for Answer {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let function = &self.function;
        writeln!(f, "{}{} in {}", function.name, note(function.heat), self.module)?;
        if let Some(reason) = &function.reason {
            writeln!(f, "  counts: {}: {reason}", function.coverage)?;
        }
        writeln!(f, "  entries: {}{}", or_not_recorded(function.entries), note(function.entry_heat))?;
        let deoptimizations = function.deoptimizations.as_ref().map(|reasons| {
            let reasons: Vec<_> = reasons.iter().map(|(why, count)| format!("{} {count}", printable(why))).collect();
            if reasons.is_empty() { "none".to_owned() } else { reasons.join(", ") }
        });
        writeln!(f, "  deoptimizations: {}", or_not_recorded(deoptimizations))?;
        self.instructions.iter().try_for_each(|instruction| instruction.fmt(f))
    }
}

impl Display for InstructionAnswer {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "  {} {}", self.address, self.kind)?;
        if let (Some(file), Some(line)) = (&self.file, self.line) {
            write!(f, " at {}:{line}", file.rsplit('/').next().unwrap_or(file))?;
        }
        write!(f, ": count {}", or_not_recorded(self.count))?;
        if let Some(samples) = self.samples.filter(|samples| *samples > 0) {
            write!(f, ", samples {samples}")?;
        }
        writeln!(f, "{}", note(self.heat))?;
        if self.kind == "branch" {
            writeln!(f, "    taken: {}", or_not_recorded(self.taken.as_ref()))?;
        }
        for case in self.cases.iter().flatten() {
            let indices: Vec<_> = case.indices.iter().map(usize::to_string).collect();
            let label = if case.default { "default".to_owned() } else { format!("case {}", indices.join(", ")) };
            writeln!(f, "    {label}: {}", case.share)?;
        }
        if self.cases.is_none() && !matches!(self.kind, "instruction" | "branch") {
            write_shares(f, "target", self.targets.as_ref())?;
        }
        if self.kind == "indirect call" {
            write_shares(f, "receiver", self.receivers.as_ref())?;
        }
        if self.kind.ends_with("call") {
            writeln!(f, "    thrown: {}", self.thrown.map_or("unknown", |thrown| if thrown { "yes" } else { "no" }))?;
        }
        Ok(())
    }
}

fn write_shares(f: &mut Formatter<'_>, noun: &str, shares: Option<&Shares>) -> fmt::Result {
    let Some(shares) = shares else { return writeln!(f, "    {noun}s: {NOT_RECORDED}") };
    for entry in &shares.entries {
        writeln!(f, "    {noun} {}: {}", entry.name, entry.share)?;
    }
    if shares.others.count > 0 {
        writeln!(f, "    other {noun}s: {}", shares.others)?;
    }
    Ok(())
}
