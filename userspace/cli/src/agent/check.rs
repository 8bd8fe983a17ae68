//! `reopt agent --check`: what the rules would cover.

use anyhow::Result;
use reopt_controller::family::{self, Rule};

use crate::status::{print, printable};
use crate::units::count;

/// A process is listed under the rule that counts for it, which is the first that it matches.
pub fn list_matches(rules: &[Rule]) -> Result<()> {
    let found = family::find(rules);
    for (index, rule) in rules.iter().enumerate() {
        let mode = format!("{:?}", rule.mode).to_lowercase();
        let own: Vec<_> = found.iter().filter(|it| it.1 == index).map(|it| &it.0).collect();
        print(&format!("rule {} ({rule}; {mode}): {}", index + 1, count(own.len(), "process")))?;
        own.iter().try_for_each(|facts| print(&format!("{:>9} {}", facts.pid, printable(&facts.name))))?;
    }
    Ok(())
}
