//! `reopt cc` and `reopt c++`, with the real clang, opt, linkers and build systems.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use reopt_image::block_map::BlockMap;
use reopt_image::trigger_note::TriggerNote;
use reopt_process::trigger::TriggerFeed;

use crate::support::{Child, REOPT};

const SHAPES_OUTPUT: &str = "5 11 42 31 41 50\n";
/// The hits of each trigger in one run of shapes.ll, in ascending order.
const SHAPES_HITS: [u64; 6] = [10, 20, 21, 30, 40, 50];

/// A scratch copy of `tests/programs/cc`, in which shell commands run with `reopt` and LLVM's tools on `PATH`.
struct Project {
    dir: tempfile::TempDir,
    path: String,
}

impl Project {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut project = Self { dir, path: std::env::var("PATH").unwrap() };
        project.run(&format!("cp '{}'/../../tests/programs/cc/* .", env!("CARGO_MANIFEST_DIR")));
        let opt = project.run(&format!("'{REOPT}' cc -print-prog-name=opt"));
        let folder = |program: &str| Path::new(program).parent().unwrap().display().to_string();
        project.path = [folder(REOPT), folder(&opt), project.path].join(":");
        project
    }

    fn command(&self, script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(&self.dir).env("PATH", &self.path);
        // Not the user's own cache, where these tests would leave root's files.
        command.env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
        command
    }

    /// Returns the standard output of a script that must succeed with no diagnostic.
    #[track_caller]
    fn run(&self, script: &str) -> String {
        let output = self.command(script).output().unwrap();
        let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        assert!(output.status.success() && stderr.is_empty(), "{script}: {}\n{stdout}{stderr}", output.status);
        stdout.into_owned()
    }

    /// Returns the diagnostics of a script that must fail with status 1.
    #[track_caller]
    fn fail(&self, script: &str) -> String {
        let output = self.command(script).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{script}");
        String::from_utf8(output.stderr).unwrap()
    }

    fn file(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn note(&self, name: &str) -> TriggerNote {
        TriggerNote::from_elf(&fs::read(self.file(name)).unwrap()).unwrap().expect("no note")
    }

    /// The number of five-byte direct calls to the trigger, found without symbols.
    fn sites(&self, name: &str) -> usize {
        let target = format!("0x{:x} ", self.note(name).trigger.0);
        let listing = self.run(&format!("llvm-objdump -d {name} | grep -E '^ *[0-9a-f]+: e8( [0-9a-f]{{2}}){{4}} '"));
        listing.lines().filter(|line| line.contains(&target)).count()
    }

    /// Runs `program` with a uprobe on the trigger of `module`. Returns its answer and the sorted hits of its sites.
    fn run_probed(&self, program: &str, module: &str) -> (String, Vec<u64>) {
        let mut child = Child::spawn(&mut self.command(&format!("exec ./{program}")));
        child.stdout_line("ready");
        let offset = self.note(module).trigger_file_offset;
        let feed = TriggerFeed::attach(child.pid(), &self.file(module), offset, u64::MAX, u64::MAX).unwrap();
        let output = child.finish().success().stdout;
        let mut hits: Vec<u64> = feed.counts().into_iter().map(|(_, hits)| hits).collect();
        hits.sort_unstable();
        (output.replace("ready\n", ""), hits)
    }
}

#[test]
fn opt_puts_one_trigger_on_each_back_edge_of_bitcode() {
    let project = Project::new();
    let opt = "opt -load-pass-plugin=\"$(reopt cc -print-file-name=reopt-triggers.so)\" -passes=reopt-triggers,verify";
    project.run(&format!("llvm-as shapes.ll; {opt} shapes.bc -o once.bc; {opt} once.bc -o twice.bc"));
    for bitcode in ["once.bc", "twice.bc"] {
        let text = project.run(&format!("llvm-dis {bitcode} -o -"));
        let calls = |function: &str| function.matches("call preserve_allcc void @llvm_first_trigger()").count();
        assert_eq!(text.split("\ndefine ").skip(1).map(calls).collect::<Vec<_>>(), [0, 1, 2, 1, 1, 1]);
    }
    project.run("clang once.bc shapes_main.c \"$(reopt cc -print-file-name=reopt-runtime.o)\" -o shapes");
    assert_eq!(project.run_probed("shapes", "shapes"), (SHAPES_OUTPUT.into(), SHAPES_HITS.into()));
}

#[test]
fn a_stripped_shared_library_calls_its_own_trigger_directly() {
    let project = Project::new();
    project.run("reopt cc -shared -fPIC -fno-plt shapes.ll -o libshapes.so; strip libshapes.so");
    project.run("reopt cc shapes_main.c ./libshapes.so -o shapes");
    assert_eq!(project.sites("libshapes.so"), SHAPES_HITS.len());
    assert_eq!(project.run_probed("shapes", "libshapes.so"), (SHAPES_OUTPUT.into(), SHAPES_HITS.into()));
    assert_eq!(project.run_probed("shapes", "shapes"), (SHAPES_OUTPUT.into(), vec![]));
}

#[test]
fn the_trigger_is_a_nop_that_preserves_every_register_and_flag() {
    let project = Project::new();
    project.run("reopt cc registers.c -o registers");
    let offset = project.note("registers").trigger_file_offset as usize;
    assert_eq!(fs::read(project.file("registers")).unwrap()[offset..][..2], [0x90, 0xc3]);
    assert_eq!(project.run("echo | ./registers"), "ready\n0 changed\n");
    let (output, hits) = project.run_probed("registers", "registers");
    assert_eq!(output, "0 changed\n");
    assert!(hits.contains(&2), "{hits:?}");
}

#[test]
fn answers_equal_those_of_a_plain_build() {
    let project = Project::new();
    for flags in ["-O0 -g", "-O2 -static", "-O3 -march=native", "-O2 -flto=thin -fuse-ld=lld"] {
        project.run(&format!("clang++ {flags} mixed.cpp -o plain; reopt c++ {flags} mixed.cpp -o triggers"));
        assert_eq!(project.run("./triggers"), project.run("./plain"), "{flags}");
        assert!(project.sites("triggers") >= 5, "{flags}");
    }
}

#[test]
fn triggers_block_no_vectorization_and_spill_no_register() {
    let project = Project::new();
    project.run("reopt c++ -O2 -mavx2 mixed.cpp -o mixed");
    let scale = project.run("llvm-objdump --no-show-raw-insn --disassemble-symbols=scale mixed");
    assert!(scale.contains("%ymm") && scale.contains("<llvm_first_trigger>"), "{scale}");
    assert!(!scale.lines().any(|line| line.contains("mov") && line.contains("(%rsp)")), "{scale}");
}

#[test]
fn the_cache_space_is_whole_pages_of_text_with_its_own_unwind_entry() {
    let project = Project::new();
    for (linker, size, bytes) in [("bfd", "", 1 << 20), ("lld", "5k", 8192), ("bfd", "3M", 3 << 20)] {
        let flags = format!("-fuse-ld={linker} -Wl,--gc-sections -ffunction-sections");
        project
            .run(&format!("REOPT_CACHE_SPACE={size} reopt cc {flags} collatz.c collatz_main.c; strip a.out -o bare"));
        let note = project.note("bare");
        let (start, end) = (note.cache_space.start.0, note.cache_space.end.0);
        assert_eq!((start % 4096, end - start), (0, bytes));
        let symbols = project.run("nm a.out").to_lowercase();
        assert!(symbols.contains(&format!("{start:016x} t reopt_cache_space")), "{symbols}");
        assert!(symbols.contains(&format!("{:016x} t llvm_first_trigger", note.trigger.0)), "{symbols}");
        assert!(project.run("readelf --debug-dump=frames bare").contains(&format!("pc={start:016x}..{end:016x}")));
        assert!(!project.run("readelf -lW bare").contains("RWE"));
    }
}

#[test]
fn the_runtime_keeps_a_library_marked_for_cet() {
    let project = Project::new();
    project.run("reopt cc -fcf-protection=full -shared -nostdlib -fPIC collatz.c -o libsteps.so");
    assert!(project.run("readelf -n libsteps.so").contains("IBT, SHSTK"));
}

#[test]
fn the_block_map_survives_strip_and_agrees_with_llvm() {
    let project = Project::new();
    project.run("reopt c++ -O2 mixed.cpp -o mixed; strip mixed -o bare");
    let map = BlockMap::from_elf(&fs::read(project.file("bare")).unwrap()).unwrap();
    // A label such as "<BB3>:" stands before the first instruction of its block.
    let listing = project.run("llvm-objdump -d --symbolize-operands --no-show-raw-insn mixed | grep -A1 '^<BB'");
    let lines: Vec<&str> = listing.lines().collect();
    let labelled = lines.windows(2).filter_map(|pair| {
        let id: u32 = pair[0].strip_prefix("<BB")?.strip_suffix(">:")?.parse().ok()?;
        Some((u64::from_str_radix(pair[1].split_once(':')?.0.trim(), 16).ok()?, id))
    });
    let labelled: Vec<_> = labelled.collect();
    assert!(labelled.len() > 50, "{listing}");
    assert_eq!(map.blocks().iter().map(|block| (block.start.0, block.id)).collect::<Vec<_>>(), labelled);
}

#[test]
fn steps_that_do_not_link_get_no_runtime_and_no_warning() {
    let project = Project::new();
    assert_eq!(project.run("reopt cc -Werror -E collatz.c"), project.run("clang -E collatz.c"));
    assert_eq!(project.run("reopt cc --version"), project.run("clang --version"));
    assert_eq!(project.run("reopt cc --help"), project.run("clang --help"));
    project.run("reopt cc -Werror -fsyntax-only collatz.c; reopt cc -Werror -x c-header collatz.c -o header.pch");
    project.run("reopt cc -Werror -S collatz.c; echo '-c collatz.s' > arguments; reopt cc -Werror @arguments");
    project.run("reopt cc -Werror -r collatz.o -o partial.o; reopt cc -Werror partial.o -x c - < collatz_main.c");
    assert_eq!((project.run("./a.out").as_str(), project.sites("a.out")), ("111\n", 1));
    project.run("reopt cc -Werror -fno-integrated-as collatz.c collatz_main.c");
    assert_eq!(project.sites("a.out"), 1);
}

#[test]
fn code_that_could_not_call_the_trigger_directly_gets_none() {
    let project = Project::new();
    for (flags, instrumented) in [("-m64", true), ("-m32", false), ("-mcmodel=large", false)] {
        let assembly = project.run(&format!("reopt cc {flags} -S collatz.c -o -"));
        assert_eq!(assembly.contains("llvm_first_trigger"), instrumented, "{flags}");
    }
}

#[test]
fn it_serves_as_cc_and_cxx_for_cmake() {
    let project = Project::new();
    project.run("CC='reopt cc' CXX='reopt c++' cmake -B build -DCMAKE_BUILD_TYPE=Release; cmake --build build");
    assert_eq!(project.run("build/collatz"), "111\n");
    assert!(project.sites("build/libsteps.so") > 0 && project.sites("build/mixed") > 0);
}

#[test]
fn it_serves_as_cc_for_autoconf_and_for_a_parallel_make_that_builds_the_plugin() {
    let project = Project::new();
    project.run("autoconf; ./configure CC='reopt cc'");
    let commands = project.run("XDG_CACHE_HOME=$PWD/empty make -j2");
    assert!(commands.contains("-DHAVE_PRINTF=1") && commands.contains("-DSIZEOF_LONG=8"), "{commands}");
    assert!(!commands.contains("NO_SUCH_FUNCTION"), "{commands}");
    assert_eq!(project.run("./collatz"), "111\n");
    assert!(project.sites("collatz") > 0);
}

#[test]
fn each_failure_names_its_cause() {
    let project = Project::new();
    let major = project.run("clang -dumpversion | cut -d. -f1");
    let headless = project.file("headless-clang");
    fs::write(&headless, "#!/bin/sh\nexec clang -resource-dir=\"$PWD/lib/clang/0\" \"$@\"\n").unwrap();
    fs::set_permissions(headless, fs::Permissions::from_mode(0o755)).unwrap();
    for (script, cause) in [
        (format!("PATH=/nowhere '{REOPT}' cc collatz.c"), "apt install clang-".to_owned()),
        ("REOPT_CLANG=./headless-clang reopt cc collatz.c".into(), format!("install llvm-{}-dev", major.trim())),
        ("REOPT_CLANG=gcc reopt cc collatz.c".into(), "it is not clang".into()),
        ("REOPT_CLANG=absent reopt cc collatz.c".into(), "not on PATH".into()),
        ("REOPT_CACHE_SPACE=257M reopt cc collatz.c".into(), "from 4K to 256M".into()),
        ("REOPT_CACHE_SPACE=big reopt cc collatz.c".into(), "from 4K to 256M".into()),
        ("XDG_CACHE_HOME=$PWD/collatz.c reopt cc collatz.c".into(), "cannot write to".into()),
        ("echo 'int x = ;' | reopt cc -x c -".into(), "expected expression".into()),
    ] {
        let message = project.fail(&script);
        assert!(message.contains(&cause), "{script}: {message}");
    }
}
