use std::cmp::Reverse;
use std::io::{self, Write};

use super::{Names, Samples, TextProfile};

impl TextProfile {
    /// Writes the records, largest first.
    pub fn write(&self, output: &mut dyn Write) -> io::Result<()> {
        let mut records: Vec<_> = self.records.iter().collect();
        records.sort_by_key(|(_, samples)| Reverse(samples.total));
        for (context, samples) in records {
            let calls: String = context.calls.iter().map(|(caller, key)| format!("{caller}:{key} @ ")).collect();
            let (open, close) = if self.has_contexts { ("[", "]") } else { ("", "") };
            writeln!(output, "{open}{calls}{}{close}:{}:{}", context.function, samples.total, samples.head)?;
            write_level(output, samples, 1)?;
        }
        Ok(())
    }
}

fn write_level(output: &mut dyn Write, samples: &Samples, depth: usize) -> io::Result<()> {
    let indent = " ".repeat(depth);
    for (key, line) in &samples.lines {
        writeln!(output, "{indent}{key}: {}{}", line.count, list(&line.targets))?;
    }
    for (key, vtables) in &samples.vtables {
        writeln!(output, "{indent}{key}: vtables{}", list(vtables))?;
    }
    for ((key, name), callee) in &samples.inlined {
        writeln!(output, "{indent}{key}: {name}:{}", callee.total)?;
        write_level(output, callee, depth + 1)?;
    }
    // LLVM loses the attributes if they come before the checksum.
    if let Some(checksum) = samples.checksum {
        writeln!(output, "{indent}!CFGChecksum: {checksum}")?;
    }
    if samples.attributes != 0 {
        writeln!(output, "{indent}!Attributes: {}", samples.attributes)?;
    }
    if samples.is_flat {
        writeln!(output, "{indent}!Flat")?;
    }
    Ok(())
}

fn list(names: &Names) -> String {
    let mut names: Vec<_> = names.iter().collect();
    names.sort_by_key(|(_, count)| Reverse(**count));
    names.iter().map(|(name, count)| format!(" {name}:{count}")).collect()
}
