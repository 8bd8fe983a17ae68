//! Each export, read by the tool that it is for.

use std::collections::BTreeMap;

use reopt_profile::Profile;

use crate::support::{Scratch, data, marked};

const BY_LINE: &str = "clang-22 -O2 -g -fdebug-info-for-profiling -fno-pie -no-pie";
const BY_PROBE: &str = "clang-22 -O2 -g -fpseudo-probe-for-profiling -fno-pie -no-pie";

/// The same counts in the form that `llvm-profgen` takes in place of branch samples.
fn unsymbolized(scratch: &Scratch) -> String {
    let profile = Profile::load(scratch.path("p")).unwrap();
    let (id, module) = profile.modules().find(|(_, module)| module.is_main()).unwrap();
    let blocks = module.blocks().iter().filter(|(_, block)| block.count > 0);
    let ranges: Vec<_> =
        blocks.map(|(start, block)| format!("{start:x}-{:x}:{}\n", block.end - 1, block.count)).collect();
    let targets = module
        .sites()
        .iter()
        .flat_map(|(from, site)| site.targets.iter().flat_map(|t| &t.counts).map(move |t| (from, t)));
    let inside = targets.filter(|(_, (to, count))| to.module == id && **count > 0);
    let branches: Vec<_> = inside.map(|(from, (to, count))| format!("{from:x}->{:x}:{count}\n", to.address)).collect();
    format!("{}\n{}{}\n{}", ranges.len(), ranges.concat(), branches.len(), branches.concat())
}

/// The records of functions that only the program itself calls, and that call nothing outside it.
fn inner_records(text: &str) -> BTreeMap<&str, Vec<&str>> {
    let (mut records, mut name) = (BTreeMap::<_, Vec<_>>::new(), "");
    for line in text.lines() {
        if !line.starts_with(' ') {
            name = line.split(':').next().unwrap();
        }
        records.entry(name).or_default().push(line);
    }
    records.retain(|name, _| ["apply", "price", "fibonacci", "twice", "negate", "spin"].contains(name));
    records
}

#[test]
fn llvm_profiles_equal_llvm_profgens() {
    for compiler in [BY_LINE, BY_PROBE] {
        let scratch = Scratch::recorded(compiler, "orders.c");
        scratch.write("raw", unsymbolized(&scratch));
        scratch
            .run("llvm-profgen-22 --binary=program --unsymbolized-profile=raw --use-offset=0 --format=text -o theirs");
        scratch.run("reopt export p -f llvm -o ours");
        let (ours, theirs) = (scratch.normalized("ours"), scratch.normalized("theirs"));
        assert_eq!(inner_records(&ours).len(), 6);
        assert_eq!(inner_records(&ours), inner_records(&theirs), "{compiler}");
        assert!(ours.contains("scale") && ours.contains("1000 twice:800 negate:200"), "{ours}");
        assert_eq!(ours.contains("!CFGChecksum"), compiler == BY_PROBE);
    }
}

#[test]
fn clang_applies_every_form() {
    for compiler in [BY_LINE, BY_PROBE] {
        let scratch = Scratch::recorded(compiler, "orders.c");
        for format in ["llvm", "llvm-cs"] {
            scratch.run(&format!("reopt export p -f {format} -o ours && llvm-profdata-22 show --sample ours"));
            let flags =
                "-fprofile-sample-use=ours -mllvm -report-profile-staleness -Qunused-arguments -S -emit-llvm -o out.ll";
            let remarks = scratch.run(&format!("{compiler} {flags} orders.c 2>&1"));
            assert!(compiler == BY_LINE || remarks.contains("(0/"), "{remarks}");
            assert!(remarks.lines().all(|line| line.starts_with("(0/")), "{remarks}");
            let code = scratch.read("out.ll");
            assert!(code.contains("function_entry_count") && code.contains("branch_weights"), "{compiler} {format}");
        }
    }
}

#[test]
fn contexts_tell_callers_apart() {
    let scratch = Scratch::recorded(BY_LINE, "orders.c");
    let text = scratch.run("reopt export p -f llvm-cs -o ours && cat ours");
    let line = |place: String| place.rsplit(':').next().unwrap().parse::<usize>().unwrap();
    let main = scratch.read("orders.c").lines().position(|line| line.starts_with("int main")).unwrap() + 1;
    for (mark, callee, calls) in [("first", "twice", 800), ("second", "negate", 200)] {
        let caller = format!("[main:{} @ apply", line(marked("orders.c", mark)) - main);
        let record = |suffix: &str| text[text.find(&format!("{caller}{suffix}")).expect(&text)..].split_inclusive('\n');
        let mut apply = record("]");
        assert!(apply.next().unwrap().ends_with(&format!(":{calls}\n")), "{text}");
        assert!(apply.take_while(|l| l.starts_with(' ')).any(|l| l.ends_with(&format!("{calls} {callee}:{calls}\n"))));
        assert!(record(&format!(":1 @ {callee}]")).next().unwrap().ends_with(&format!(":{calls}\n")), "{text}");
    }
    let flat = scratch.run("reopt export p -f llvm");
    let flattened = scratch.run("reopt export ours -f llvm");
    assert_eq!(inner_records(&flattened)["twice"], inner_records(&flat)["twice"]);
}

#[test]
fn receiver_types_are_written_on_request() {
    let scratch = Scratch::recorded("clang++-22 -O2 -g", "shapes.cpp");
    assert!(!scratch.run("reopt export p -f llvm").contains("vtables"));
    scratch.run("reopt export p -f llvm --vtables -o ours");
    assert!(scratch.normalized("ours").contains("_ZTVN8geometry4TileE:300"));
}

#[test]
fn bolt_reads_the_branches() {
    for compiler in ["gcc -O2 -g -Wl,-q", "gcc -O2 -g -Wl,-q -fno-pie -no-pie"] {
        let scratch = Scratch::recorded(compiler, "orders.c");
        let log = scratch.run("reopt export p -f bolt -o pa && perf2bolt-22 --pa -p pa -o fdata program");
        assert!(log.contains("traces mismatching disassembled function contents: 0"), "{log}");
        let fdata = scratch.read("fdata");
        assert!(
            fdata.lines().any(|line| line.starts_with("1 apply ") && line.ends_with(" 1 twice 0 0 800")),
            "{fdata}"
        );
        let log = scratch
            .run("llvm-bolt-22 program -o bolted -data fdata -reorder-blocks=ext-tsp -print-only=price -print-cfg");
        assert!(log.contains("Exec Count  : 1000") && log.contains("Profile Acc : 100.0%"), "{log}");
        assert_eq!(scratch.run("./bolted"), scratch.run("./program"));
    }
}

#[test]
fn lcov_has_lines_and_branches() {
    let scratch = Scratch::recorded("gcc -O0 -g", "orders.c");
    let lcov = scratch.run("reopt export p -f lcov");
    let line = |mark| marked("orders.c", mark).replace("orders.c:", "");
    for record in [
        format!("DA:{},0", line("dead")),
        format!("DA:{},800", line("first")),
        format!("BRDA:{0},0,0,250\nBRDA:{0},0,1,750", line("quarter")),
    ] {
        assert!(lcov.contains(&format!("\n{record}\n")), "{record} in {lcov}");
    }
}

#[test]
fn lcov_2_accepts_a_cxx_program() {
    let lcov = "${XDG_CACHE_HOME:-$HOME/.cache}/reopt-xtask/lcov_2.3.1-1_all/usr";
    for compiler in ["g++ -O0 -g", "g++ -O2 -g", "clang++-22 -O0 -g", "clang++-22 -O2 -g"] {
        let scratch = Scratch::recorded(compiler, "shapes.cpp");
        let coverage = scratch.run("reopt export p -f lcov -o p.info && cat p.info");
        let summary =
            scratch.run(&format!("PERL5LIB={lcov}/lib/lcov {lcov}/bin/genhtml --branch-coverage -o html p.info"));
        assert!(summary.contains("branches....: ") && coverage.contains("\nFNDA:1,main\n"), "{compiler}: {summary}");
    }
}

#[test]
fn pprof_disassembles_a_program_at_any_address() {
    // `go tool pprof` reads binaries in a way of its own.
    let scratch = Scratch::new();
    scratch.run("GO111MODULE=off GOPATH=/usr/share/gocode go build -o pprof github.com/google/pprof");
    for flags in ["-fno-pie -no-pie", "-fPIE -pie"] {
        scratch.build(&format!("gcc -O2 -g {flags}"), "busy.c");
        scratch.run("sleep 1 | reopt record --samples-only -o p -- ./program && reopt export p -f pprof -o p.pb.gz");
        let listing = scratch.run("./pprof -sample_index=samples -disasm mix program p.pb.gz");
        let has_samples = |line: &str| line.split_whitespace().next().is_some_and(|flat| flat.parse::<u64>().is_ok());
        let is_instruction = |line: &str| line.split_whitespace().nth(2).is_some_and(|address| address.ends_with(':'));
        assert!(listing.lines().any(|line| has_samples(line) && is_instruction(line)), "{flags}: {listing}");
        assert!(listing.contains(";mix busy.c:"), "{flags}: {listing}");
        let page = scratch
            .run("./pprof -sample_index=samples -weblist mix -output page.html program p.pb.gz && cat page.html");
        assert!(
            page.contains("<h2>mix</h2>") && page.contains("class=livesrc") && page.contains("class=asm"),
            "{flags}: {page}"
        );
    }
}

#[test]
fn contexts_are_flattened_as_llvm_does() {
    let scratch = Scratch::new();
    scratch.run(&format!("cp {} cs && reopt export cs -f llvm -o ours", data("contexts.prof").display()));
    let theirs = scratch.run("llvm-profdata-22 merge --sample --text --convert-sample-profile-layout=flat cs -o -");
    assert_eq!(scratch.normalized("ours"), theirs);
}

#[test]
fn samples_export_to_every_viewer() {
    let scratch = Scratch::new();
    scratch.build("gcc -O2 -g -fomit-frame-pointer -Wl,-q", "busy.c");
    scratch.run("sleep 1.5 | reopt record --samples-only -o p -- ./program");
    let folded = scratch.run("reopt export p -f folded");
    let samples = |part: &str| -> u64 {
        let lines = folded.lines().filter(|line| line.contains(part));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    };
    assert!(samples(";main;heavy;inner") > 2 * samples(";main;light;inner"), "{folded}");
    assert!(samples("_start;") * 10 > samples("") * 9, "{folded}");

    let top = scratch.run("reopt export p -f pprof -o p.pb.gz && go tool pprof -top -sample_index=samples p.pb.gz");
    let heavy = top.lines().find(|line| line.ends_with(" heavy")).unwrap();
    assert_eq!(heavy.split_whitespace().nth(3).unwrap(), samples(";heavy").to_string(), "{top}");
    assert!(scratch.run("go tool pprof -list mix p.pb.gz").contains("x * 1664525"));

    assert!(scratch.run("reopt export p -f flamegraph").contains("<title>heavy ("));
    scratch.run("reopt export p -f llvm-cs -o cs && reopt export p -f llvm -o flat");
    assert!(scratch.normalized("cs").contains("@ heavy:0 @ inner:") && scratch.normalized("flat").contains("mix:"));
    scratch.run("reopt export p -f bolt -o pa && perf2bolt-22 --pa -ba -p pa -o fdata program");
    assert!(scratch.read("fdata").contains("1 mix "));
    assert!(scratch.error("reopt export p -f lcov").contains("--exact"));

    let report = scratch.json("reopt report --json p");
    assert_eq!((&report["kind"], &report["summary"]["total"]), (&"sampled".into(), &samples("").into()));
    assert_eq!(scratch.entries("mix"), None);
}
