//! `reopt record --exact -- COMMAND`, and queries of what it records.

use std::collections::BTreeMap;

use crate::support::{Scratch, marked, shares};

/// Entry counts by mangled name.
fn lcov_functions(lcov: &str) -> BTreeMap<String, u64> {
    let records = lcov.lines().filter_map(|line| line.strip_prefix("FNDA:")?.split_once(','));
    records.map(|(count, name)| (name.to_owned(), count.parse().unwrap())).collect()
}

fn equals_gcov(compiler: &str, source: &str, at_least: usize) {
    let scratch = Scratch::new();
    scratch.build(&format!("{compiler} -O0 --coverage -fprofile-update=atomic"), source);
    let expected_output = scratch.run("./program");
    let gcov = scratch.json("gcov --json-format --stdout *.gcda");
    let functions = gcov["files"].as_array().unwrap().iter().flat_map(|file| file["functions"].as_array().unwrap());
    let theirs: BTreeMap<_, _> =
        functions.map(|f| (f["name"].as_str().unwrap().to_owned(), f["execution_count"].as_u64().unwrap())).collect();
    assert!(theirs.len() >= at_least && theirs.values().any(|count| *count == 0));

    scratch.build(&format!("{compiler} -O0 -g"), source);
    assert_eq!(scratch.run("reopt record --exact -o p -- ./program"), expected_output);
    let ours = lcov_functions(&scratch.run("reopt export p -f lcov -o p.info && cat p.info"));
    let different: Vec<_> = theirs.iter().filter(|(name, count)| ours.get(*name) != Some(count)).collect();
    let different: Vec<_> = different.iter().map(|(name, count)| (name, count, ours.get(*name))).collect();
    assert!(different.is_empty(), "name, gcov's count and ours: {different:#?}");
    println!("{} function counts equal gcov's", theirs.len());

    let summary = scratch.run("genhtml --branch-coverage p.info -o html");
    let hit = ours.values().filter(|count| **count > 0).count();
    assert!(summary.contains(&format!("({hit} of {} functions)", ours.len())), "{summary}");
}

#[test]
fn c_function_counts_equal_gcovs() {
    equals_gcov("gcc", "orders.c", 15);
}

#[test]
fn cpp_function_counts_equal_gcovs() {
    equals_gcov("g++", "shapes.cpp", 200);
}

#[test]
fn branches_switches_and_targets_are_exact() {
    for compiler in ["gcc -O0 -g", "gcc -O2 -g", "gcc -O2 -g -fno-pie -no-pie", "clang-22 -O0 -g", "clang-22 -O2 -g"] {
        let scratch = Scratch::recorded(compiler, "orders.c");
        let entries =
            ["main", "apply", "spin", "on_signal", "at_start", "at_end", "never_called"].map(|f| scratch.entries(f));
        assert_eq!(entries, [1, 1000, 200_000, 3, 1, 1, 0].map(Some), "{compiler}");

        let taken = &scratch.instructions(&marked("orders.c", "quarter"), "branch")[0]["taken"];
        assert!(taken["total"] == 1000 && (taken["count"] == 250 || taken["count"] == 750), "{compiler}: {taken}");

        let call = &scratch.instructions(&marked("orders.c", "indirect"), "indirect call")[0];
        assert_eq!(shares(&call["targets"]), [("twice", 800), ("negate", 200)], "{compiler}");
        assert_eq!((&call["thrown"], call["receivers"].is_null()), (&false.into(), true), "{compiler}");

        let switch = &scratch.instructions("price", "switch")[0]["cases"];
        let cases: Vec<_> = switch.as_array().unwrap().iter().map(|case| case["count"].as_u64().unwrap()).collect();
        assert_eq!(cases, [400, 200, 100, 100, 0, 100, 100], "{compiler}");
        assert_eq!((&switch[6]["default"], &switch[0]["probability"]), (&true.into(), &0.4.into()));
    }
}

#[test]
fn receivers_and_exceptions_are_recorded() {
    for compiler in ["g++ -O0 -g", "clang++-22 -O2 -g"] {
        let scratch = Scratch::recorded(compiler, "shapes.cpp");
        let call = &scratch.instructions(&marked("shapes.cpp", "virtual"), "indirect call")[0];
        assert_eq!(
            shares(&call["targets"]),
            [("geometry::Square::area() const", 900), ("geometry::Circle::area() const", 100)]
        );
        let classes = [("geometry::Square", 600), ("geometry::Tile", 300), ("geometry::Circle", 100)];
        assert_eq!(shares(&call["receivers"]), classes, "{compiler}");

        for (mark, callee, thrown) in [
            ("passes through", "check(int)", true),
            ("cleans up", "relay(int)", true),
            ("caught", "guarded(int)", true),
            ("returns", "measure(geometry::Shape const&)", false),
        ] {
            let calls = scratch.instructions(&marked("shapes.cpp", mark), "call");
            let call = calls.iter().find(|call| call["targets"]["entries"][0]["name"] == callee).unwrap();
            assert_eq!(call["thrown"], thrown, "{compiler}: {mark}");
        }
        assert_eq!(scratch.entries("Guard::~Guard"), Some(51), "{compiler}");

        // Without symbols, the class names come from the type information.
        scratch.run("strip program");
        let call = &scratch.instructions(call["address"].as_str().unwrap(), "indirect call")[0];
        assert_eq!(shares(&call["receivers"]), classes, "{compiler}");
    }
}

#[test]
fn a_longjmp_is_not_an_exception() {
    let scratch = Scratch::recorded("gcc -O0 -g", "orders.c");
    let calls = scratch.instructions("main", "call");
    let call = calls.iter().find(|call| call["targets"]["entries"][0]["name"] == "bail_out").unwrap();
    assert_eq!(call["count"], 1);
    assert_ne!(call["thrown"], true);
}

#[test]
fn other_modules_are_unknown_unless_chosen() {
    let scratch = Scratch::recorded("gcc -O1", "orders.c");
    assert_eq!(scratch.entries("qsort"), None);
    assert!(scratch.run("reopt query p qsort").contains("entries: not recorded"));
    scratch.run("reopt record --exact --module program --module libc -o p -- ./program");
    assert_eq!(["qsort", "strfry", "apply"].map(|name| scratch.entries(name)), [Some(1), Some(0), Some(1000)]);
    assert!(scratch.error("reopt record --exact --module nothing -o p -- ./program").contains("libc.so"));
}

#[test]
fn addresses_do_not_depend_on_the_load_address() {
    let scratch = Scratch::recorded("gcc -O1 -g -Wl,--build-id=none", "orders.c");
    scratch.run("reopt record --exact -o q -- ./program && reopt merge p q -o p");
    assert_eq!(scratch.entries("apply"), Some(2000));
}

#[test]
fn the_commands_status_is_passed_on() {
    let scratch = Scratch::new();
    scratch.build("gcc -O1", "orders.c");
    assert_eq!(scratch.output("reopt record --exact -o p -- ./program 7").status.code(), Some(7));
    assert_eq!(scratch.entries("main"), Some(1));
    assert_eq!(scratch.output("reopt record -o q -- sh -c 'kill -SEGV $$'").status.code(), Some(128 + 11));
    assert!(scratch.error("reopt record -o p -- ./missing").contains("./missing"));
    assert_eq!(scratch.entries("main"), Some(1));
    assert!(scratch.error("reopt record -o missing/p -- touch ran").contains("missing/p"));
    assert!(!scratch.path("ran").exists());
}
