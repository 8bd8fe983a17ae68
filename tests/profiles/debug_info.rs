//! Finding the recorded build and its debug information, and surviving damaged ones.

use std::fs;

use crate::support::Scratch;

/// Records a program, and moves its debug information to `away/program.debug`. Returns its coverage and build ID.
fn stripped() -> (Scratch, String, String) {
    let scratch = Scratch::recorded("gcc -O2 -g -Wl,--build-id", "orders.c");
    let coverage = scratch.run("reopt export p -f lcov");
    let id = scratch.json("reopt query --json p main")[0]["build_id"].as_str().unwrap().to_owned();
    scratch.run("mkdir away && objcopy --only-keep-debug --compress-debug-sections program away/program.debug");
    scratch.run("strip program");
    (scratch, coverage, id)
}

#[test]
fn separate_debug_files_are_found() {
    let (scratch, coverage, id) = stripped();
    let message = scratch.error("reopt export p -f lcov");
    assert!(message.contains("no debug information") && message.contains("-dbgsym"), "{message}");

    assert_eq!(scratch.run("reopt export p -f lcov --binary away/program.debug"), coverage);

    let (first, rest) = id.split_at(2);
    scratch
        .run(&format!("mkdir -p tree/.build-id/{first} && cp away/program.debug tree/.build-id/{first}/{rest}.debug"));
    assert_eq!(scratch.run("reopt export p -f lcov --debug-dir tree"), coverage);

    scratch.run(&format!("mkdir -p server/buildid/{id} && cp away/program.debug server/buildid/{id}/debuginfo"));
    let client = "DEBUGINFOD_URLS=file://$PWD/server DEBUGINFOD_CACHE_PATH=$PWD/cache";
    assert_eq!(scratch.run(&format!("{client} reopt export p -f lcov")), coverage);

    scratch.run("objcopy --add-gnu-debuglink=away/program.debug program && mv away .debug");
    assert_eq!(scratch.run("reopt export p -f lcov"), coverage);
}

#[test]
fn split_debug_information_reads_as_whole_information_does() {
    for compiler in ["g++ -O2 -gdwarf-4", "g++ -O2 -gdwarf-5", "clang++-22 -O2 -gdwarf-5"] {
        let whole = Scratch::recorded(compiler, "shapes.cpp").run("reopt export p -f llvm");
        let scratch = Scratch::recorded(&format!("{compiler} -gsplit-dwarf"), "shapes.cpp");
        assert_eq!(scratch.run("reopt export p -f llvm"), whole, "{compiler}");
        let expected = scratch.run("reopt export p -f lcov");
        scratch.run("mkdir away && mv *.dwo away");
        assert!(scratch.error("reopt export p -f lcov").contains("shapes.dwo is missing"));
        assert_eq!(scratch.run("reopt export p -f lcov --debug-dir away"), expected);
        // LLVM's packer can hang on what gcc writes for DWARF 5, and GNU's knows only DWARF 4.
        if compiler != "g++ -O2 -gdwarf-5" {
            scratch.run("llvm-dwp-22 away/*.dwo -o program.dwp");
            assert_eq!(scratch.run("reopt export p -f lcov"), expected, "{compiler}");
        }
    }
}

#[test]
fn supplementary_files_are_followed() {
    let scratch = Scratch::recorded("g++ -O2 -g", "shapes.cpp");
    let expected = scratch.run("reopt export p -f llvm");
    scratch.run("cp program twin && dwz -m common.debug -r program twin");
    assert_eq!(scratch.run("reopt export p -f llvm"), expected);
    scratch.run("rm common.debug");
    assert!(scratch.error("reopt export p -f llvm").contains("common.debug is missing"));
}

#[test]
fn a_missing_package_is_named() {
    let scratch = Scratch::new();
    scratch.run("reopt record --exact -o p -- sqlite3 :memory: 'select 1'");
    assert!(scratch.error("reopt export p -f lcov").contains("install sqlite3-dbgsym"));
    assert!(scratch.run("reopt report p").contains("sqlite3+0x"));
}

#[test]
fn another_build_is_never_used() {
    let scratch = Scratch::recorded("gcc -O1 -g", "orders.c");
    scratch.run("mv program old");
    scratch.build("gcc -O2 -g", "orders.c");
    assert!(scratch.error("reopt export p -f llvm").contains("is not the build that was recorded"));
    assert!(scratch.run("reopt export p -f llvm --binary old").contains("fibonacci:"));
    assert!(!scratch.run("reopt report p").contains("fibonacci"));
}

#[test]
fn a_damaged_file_never_causes_a_crash() {
    let scratch = Scratch::recorded("clang-22 -O2 -g -fpseudo-probe-for-profiling", "orders.c");
    let original = fs::read(scratch.path("program")).unwrap();
    let (mut seed, mut refused) = (1u64, 0);
    for _ in 0..40 {
        let mut damaged = original.clone();
        for _ in 0..12 {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            // The second half holds the debug information, the probes, the symbols and the section headers.
            damaged[original.len() - 1 - (seed >> 33) as usize % (original.len() / 2)] = (seed >> 20) as u8;
        }
        scratch.write("program", damaged);
        for command in ["export p -f llvm-cs", "export p -f lcov", "query p price"] {
            let output = scratch.output(&format!("reopt {command}"));
            assert!(matches!(output.status.code(), Some(0 | 1)), "{}", String::from_utf8_lossy(&output.stderr));
            refused += usize::from(!output.status.success());
        }
    }
    assert!(refused > 0);
}
