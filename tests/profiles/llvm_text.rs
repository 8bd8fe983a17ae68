//! LLVM text profiles as input.

use std::fmt::Write;
use std::fs;

use crate::support::{Scratch, data};

fn sample() -> String {
    fs::read_to_string(data("contexts.prof")).unwrap()
}

/// A profile with nested functions or with contexts, repeated records, zeros, and counts of every magnitude.
fn generated(mut seed: u64, contexts: bool) -> String {
    let mut below = |limit: u64| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 24) % limit
    };
    let mut text = String::new();
    for _ in 0..1 + below(40) {
        let calls: String = (0..below(3)).map(|_| format!("f{}:{} @ ", below(9), below(4))).collect();
        let name = if contexts { format!("[{calls}f{}]", below(9)) } else { format!("f{}", below(30)) };
        writeln!(text, "{name}:{}:{}", 1 + below(100_000), below(5000)).unwrap();
        let mut depth = 1;
        for _ in 0..1 + below(12) {
            let magnitude = below(30);
            write!(text, "{:depth$}{}.{}: {}", "", below(20), below(3), below(1 << magnitude)).unwrap();
            (0..below(3)).for_each(|target| write!(text, " g{target}:{}", below(900)).unwrap());
            text.push('\n');
            if !contexts && below(4) == 0 {
                writeln!(text, "{:depth$}{}: f{}:{}", "", below(20), below(30), 1 + below(9000)).unwrap();
                depth += 1;
            } else {
                depth = 1 + below(depth as u64) as usize;
            }
        }
    }
    text
}

#[test]
fn the_summary_equals_llvms() {
    let scratch = Scratch::new();
    for seed in 0..24 {
        scratch.write("in.prof", generated(seed, seed % 2 == 0));
        let theirs = scratch.run("llvm-profdata-22 show --sample --detailed-summary in.prof");
        let ours = &scratch.json("reopt report --json in.prof")["summary"];
        for (label, field) in [
            ("Total functions", "functions"),
            ("Maximum function count", "max_function_count"),
            ("Maximum internal block count", "max_internal_count"),
            ("Total number of blocks", "counts"),
            ("Total count", "total"),
        ] {
            assert!(theirs.contains(&format!("{label}: {}\n", ours[field])), "seed {seed}: {label}");
        }
        let rows = theirs.lines().filter(|line| line.contains("account for"));
        let rows: Vec<_> =
            rows.map(|line| line.split(' ').collect::<Vec<_>>()).map(|w| format!("{} {}", w[0], w[6])).collect();
        let cutoffs = ours["cutoffs"].as_array().unwrap().iter();
        let cutoffs: Vec<_> = cutoffs.map(|cutoff| format!("{} {}", cutoff["counts"], cutoff["min_count"])).collect();
        assert_eq!(cutoffs, rows, "seed {seed}");
    }
}

#[test]
fn reading_and_writing_changes_no_meaning() {
    let scratch = Scratch::new();
    for text in (0..8).map(|seed| generated(seed, seed % 2 == 0)).chain([sample()]) {
        scratch.write("in.prof", text);
        scratch.run("reopt merge in.prof -o out.prof");
        assert_eq!(scratch.normalized("out.prof"), scratch.normalized("in.prof"));
    }
    assert!(scratch.normalized("out.prof").contains("!Attributes: 2"));
}

#[test]
fn weighted_merging_equals_llvms() {
    let scratch = Scratch::new();
    scratch.write("a.prof", generated(1, false));
    scratch.write("b.prof", generated(2, false));
    scratch.run("reopt merge a.prof -w 3,b.prof -o out.prof");
    assert_eq!(scratch.normalized("out.prof"), scratch.normalized("a.prof --weighted-input=3,b.prof"));
}

#[test]
fn contexts_flatten_and_fold() {
    let scratch = Scratch::new();
    scratch.write("in.prof", sample());
    assert!(scratch.run("reopt export in.prof -f llvm").contains("_Z4slowv:3005:3005\n 1: 3005\n"));
    assert!(scratch.run("reopt export in.prof -f folded").contains("main;dispatch;fast() 27000\n"));
}

#[test]
fn line_ends_marks_blanks_and_comments_change_nothing() {
    let (scratch, text) = (Scratch::new(), sample());
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants = [
        text.replace('\n', "\r\n"),
        format!("\u{feff}{text}"),
        text.replace('\n', "\n\n  \n"),
        format!("# top\n{}", text.replace('\n', " \n # note: 5\n#\n")),
        text.trim_end().to_owned(),
    ];
    scratch.write("in.prof", &text);
    let expected = scratch.run("reopt export in.prof -f llvm-cs");
    for variant in variants.map(String::into_bytes).into_iter().chain([utf16]) {
        scratch.write("in.prof", variant);
        assert_eq!(scratch.run("reopt export in.prof -f llvm-cs"), expected);
    }
}

#[test]
fn counts_saturate() {
    let scratch = Scratch::new();
    let most = u64::MAX;
    scratch.write("in.prof", format!("f:{most}:1\n 1: {most}0\n 2: {}\ng:{most}:0\n 1: 1\n", most / 2));
    scratch.run("reopt merge -w 3,in.prof -o out.prof");
    assert!(scratch.read("out.prof").starts_with(&format!("f:{most}:3\n 1: {most}\n 2: {most}\n")));
    assert_eq!(scratch.json("reopt report --json out.prof")["summary"]["total"], most);
    assert!(scratch.run("reopt export out.prof -f flamegraph").contains("<title>g ("));
}

#[test]
fn bad_input_is_located_and_spares_the_output() {
    let scratch = Scratch::new();
    let deep: String = (1..400).map(|depth| format!("{:depth$}1: f:1\n", "")).collect();
    let cases = [
        (String::new(), "bad:1: the file is empty"),
        ("\x7fELF\x02\x01\n".into(), "bad:1: not a reopt profile or an LLVM text sample profile"),
        (" 1: 5\n".into(), "bad:1: not a reopt profile or an LLVM text sample profile"),
        ("f:9:1\n 1: x\n".into(), "bad:2: expected NAME:TOTAL"),
        ("f:9:1\n 1: -4\n".into(), "bad:2: expected a count, found `-4`"),
        ("f:9:1\n 70000: 4\n".into(), "bad:2: expected OFFSET"),
        ("f:9:1\n\t1: 4\n".into(), "bad:2: indent with one space"),
        ("f:9:1\n 1: 4 g:".into(), "bad:2: the file may be truncated"),
        ("f:9:1\n[g]:1:1\n".into(), "bad:2: records with and without a context are mixed"),
        (sample().trim_end().rsplit_once('\n').unwrap().0.into(), "bad:20: this record has no !CFGChecksum"),
        (format!("f:1:1\n{deep}"), "bad:257: functions are inlined more than 256 deep"),
        (r#"{"format":"reopt-profile","version":9}"#.into(), "bad:1: format version 9"),
        (r#"{"name":"package"}"#.to_owned() + "\n", "bad:1: not a reopt profile"),
    ];
    scratch.write("out", "precious");
    for (text, expected) in cases {
        scratch.write("bad", text);
        for command in ["merge bad", "export bad -f llvm", "report bad --html"] {
            let message = scratch.error(&format!("reopt {command} -o out"));
            assert!(message.contains(expected), "{message}");
            assert_eq!(scratch.read("out"), "precious");
        }
    }
}

#[test]
fn unlike_profiles_are_not_merged() {
    let scratch = Scratch::new();
    scratch.write("a", "f:1:1\n 1: 1\n !CFGChecksum: 1\n");
    for (text, expected) in [
        ("f:1:1\n 1: 1\n !CFGChecksum: 2\n", "different builds"),
        ("f:1:1\n 1: 1\n", "by pseudo-probe with profiles by line"),
        ("[f]:1:1\n 1: 1\n !CFGChecksum: 1\n", "context-sensitive profiles with flat ones"),
    ] {
        scratch.write("b", text);
        assert!(scratch.error("reopt merge a b -o out").contains(expected));
    }
    assert!(scratch.error("reopt report a -o a").contains("is the input too"));
}
