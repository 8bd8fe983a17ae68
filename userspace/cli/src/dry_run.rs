//! What `reopt attach --dry-run` prints.

use reopt_controller::Plan;

use crate::attach::{skipped_json, skipped_row};
use crate::units::count;

pub fn table(pid: i32, plan: &Plan) -> String {
    let mut lines = vec![format!("Process {pid} was not changed. An attach would start from this sampled code:")];
    let mut row = |name: &str, value: String| lines.push(format!("  {name:<22}{value}"));
    if plan.modules.is_empty() {
        row("copy", "nothing".into());
    }
    for module in &plan.modules {
        let (functions, share) = (count(module.functions, "function"), module.sample_share * 100.0);
        row("copy", format!("{functions}, {share:.1}% of samples: {}", module.name.escape_debug()));
    }
    for skipped in &plan.skipped {
        row("skip", skipped_row(skipped));
    }
    lines.join("\n") + "\n"
}

pub fn json(pid: i32, plan: &Plan) -> serde_json::Value {
    let modules = plan.modules.iter().map(|module| {
        serde_json::json!({ "name": module.name, "functions": module.functions, "sample_share": module.sample_share })
    });
    serde_json::json!({
        "pid": pid,
        "modules": modules.collect::<Vec<_>>(),
        "skipped": plan.skipped.iter().map(skipped_json).collect::<Vec<_>>(),
    })
}
