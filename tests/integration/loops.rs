//! Path counts, the rules that choose a trace, and `reopt explain`, on programs whose loops are known.

use std::fmt::Debug;
use std::io::Write;
use std::process::{Command, Stdio};

use reopt_profile::Profile;

use crate::support::{Build, Reopt, Target, Tuning, wait_for};

/// What `explain` says of one loop.
#[derive(Debug)]
struct Loop(String);

impl Loop {
    #[track_caller]
    fn all(pid: i32, function: &str) -> Vec<Self> {
        let text = Reopt::run(&format!("explain -p {pid} {function}")).success().stdout;
        text.split("\nLoop in ").skip(1).map(|text| Self(text.into())).collect()
    }

    #[track_caller]
    fn field(&self, name: &str) -> &str {
        let mut lines = self.0.lines();
        lines
            .find_map(|line| line.strip_prefix("  ")?.strip_prefix(name))
            .unwrap_or_else(|| panic!("{}", self.0))
            .trim()
    }

    /// Iterations and exits.
    #[track_caller]
    fn counted(&self) -> (u64, u64) {
        let words: Vec<&str> = self.field("counted").split(' ').collect();
        (words[0].parse().unwrap(), words[2].parse().unwrap())
    }

    fn path_lines(&self) -> impl Iterator<Item = &str> {
        self.0.lines().filter(|line| line.starts_with("  path "))
    }

    /// Each path's register and count.
    fn paths(&self) -> Vec<(u64, u64)> {
        let register = |line: &str| u64::from_str_radix(line.split_once("register ")?.1.split_once(':')?.0, 2).ok();
        let count = |line: &str| line.split_whitespace().nth(2)?.parse().ok();
        self.path_lines().map(|line| (register(line).unwrap(), count(line).unwrap())).collect()
    }

    fn traced(&self) -> usize {
        self.path_lines().filter(|line| line.contains("traced")).count()
    }

    /// How many jumps the listed code takes on its way through these blocks and back to the first.
    #[track_caller]
    fn jumps_taken(&self, blocks: &[&str]) -> usize {
        // Each piece's block, and the pieces that it jumps to.
        let mut pieces: Vec<(&str, Vec<usize>)> = Vec::new();
        for (original, copy) in self.0.lines().filter_map(|line| line.split_once(" | ")) {
            match (copy.starts_with('T'), copy.rsplit_once(" T")) {
                (true, _) => pieces.push((original.split_whitespace().next().unwrap(), Vec::new())),
                (false, Some((_, number))) => pieces.last_mut().unwrap().1.push(number.parse().unwrap()),
                (false, None) => {}
            }
        }
        let (mut here, mut taken) = (pieces.iter().position(|piece| piece.0 == blocks[0]).unwrap(), 0);
        for next in blocks[1..].iter().chain(&blocks[..1]) {
            let jump = pieces[here].1.iter().find(|&&to| pieces[to].0 == *next);
            (here, taken) = jump.map_or((here + 1, taken), |&to| (to, taken + 1));
            assert_eq!(pieces[here].0, *next, "{}", self.0);
        }
        taken
    }
}

/// Optimizes `known.c` with these arguments, sees that its answers stay right, and returns its function's loops.
#[track_caller]
fn loops_of_one_run(arguments: &str, flags: &str) -> Vec<Loop> {
    let program = Build::new("loops/known.c").unstripped().program();
    let target = Target::start_command(Command::new(program).args(arguments.split(' ')));
    let reopt = Tuning::Unhurried.settle(target.pid(), flags);
    let loops = Loop::all(target.pid(), arguments.split(' ').next().unwrap());
    target.process().assert_runs_from_cache();
    reopt.interrupt();
    target.assert_same_output_as_untouched();
    loops
}

/// The first result that has one of the `right` counts. A turn's iterations follow each other, and so cover whole calls of
/// the loop, unless the scheduler parts them between two bursts. That run has counted another sample of them.
#[track_caller]
fn unparted<T, C: PartialEq + Debug>(mut run: impl FnMut() -> T, counts: impl Fn(&T) -> C, right: &[C]) -> T {
    let mut others = Vec::new();
    for _ in 0..6 {
        let result = run();
        if right.contains(&counts(&result)) {
            return result;
        }
        others.push(counts(&result));
    }
    panic!("no run has counted {right:?}: {others:?}");
}

/// Asserts the loop's iterations and exits, and each path's register and count.
#[track_caller]
fn only_loop(arguments: &str, flags: &str, counted: (u64, u64), paths: &[(u64, u64)]) -> Loop {
    let run = || <[Loop; 1]>::try_from(loops_of_one_run(arguments, flags)).map(|[found]| found).unwrap();
    unparted(run, |found| (found.counted(), found.paths()), &[(counted, paths.to_vec())])
}

/// The same for `diamonds`, with each path's kind.
#[track_caller]
fn diamonds(kinds: &str, flags: &str, counted: (u64, u64), paths: &[(u64, u64)]) -> Loop {
    let paths: Vec<_> = paths.iter().map(|&(kind, count)| (diamond(kind), count)).collect();
    only_loop(&format!("diamonds {kinds}"), flags, counted, &paths)
}

/// The register after `diamonds` has seen this kind: the leading one, the kind's three bits, and the back-edge.
fn diamond(kind: u64) -> u64 {
    0b10001 | kind << 1
}

#[test]
fn one_path_with_90_percent_is_enough_and_one_just_under_is_not() {
    assert_eq!(diamonds("0:900 5:100", "", (4000, 4), &[(0, 3600), (5, 396)]).traced(), 1);
    assert_eq!(diamonds("0:899 5:101", "", (4000, 4), &[(0, 3596), (5, 400)]).traced(), 2);
}

#[test]
fn a_fifth_path_is_taken_and_a_sixth_is_not() {
    let counts = [(1, 808), (2, 804), (3, 800), (4, 796), (5, 788)];
    assert_eq!(diamonds("1:202 2:201 3:200 4:199 5:198", "", (4000, 4), &counts).traced(), 5);
    let counts = [(1, 680), (2, 676), (3, 672), (4, 668), (5, 664), (6, 636)];
    let six = diamonds("1:170 2:169 3:168 4:167 5:166 6:160", "", (4000, 4), &counts);
    assert_eq!(six.traced(), 5);
    assert!(six.field("decision").ends_with("84.0% of iterations; no more paths are allowed"), "{six:?}");
}

#[test]
fn exits_of_10_percent_reject_a_loop_and_fewer_do_not() {
    let at_limit = diamonds("3:10", "", (4000, 400), &[(3, 3600)]);
    assert_eq!(at_limit.traced(), 0);
    assert!(at_limit.field("decision").ends_with("exits are 10.0% of iterations, and must be under 10.0%"));
    assert_eq!(diamonds("3:11", "--path-iterations 4400", (4400, 400), &[(3, 4000)]).traced(), 1);
}

#[test]
fn a_path_of_64_bits_is_counted_and_one_of_65_is_skipped() {
    assert_eq!(only_loop("bits64 1:750 0:250", "", (4000, 4), &[(u64::MAX, 3000), (1 << 63 | 1, 996)]).traced(), 2);
    let [over] = loops_of_one_run("bits65 1:750 0:250", "").try_into().unwrap();
    assert_eq!(over.paths(), []);
    assert!(over.field("decision").ends_with("needs a register of 65 bits, and the limit is 64"), "{over:?}");
}

#[test]
fn flags_move_the_limits() {
    let (flags, counts) =
        ("--max-loop-exits 11 --max-paths 2 --path-iterations 40", [(1, 12), (2, 8), (3, 8), (4, 4), (5, 4)]);
    assert_eq!(diamonds("1:3 2:2 3:2 4:1 5:2", flags, (40, 4), &counts).traced(), 2);
    assert_eq!(diamonds("0:600 5:400", "--path-coverage 60%", (4000, 4), &[(0, 2400), (5, 1596)]).traced(), 1);
}

#[test]
fn an_indirect_jump_shifts_in_its_targets_index() {
    only_loop("cases 2:500 0:300 1:200", "", (4000, 4), &[(0b1101, 2000), (0b1001, 1200), (0b1011, 796)]);
}

#[test]
fn an_edge_that_reenters_an_inner_loop_is_an_exit() {
    let counts = |found: &Vec<Loop>| {
        let of_size = |size| found.iter().find(|it| it.field("region").starts_with(size));
        ["3 blocks", "1 block,"].map(|size| of_size(size).map(|it| (it.counted(), it.paths())))
    };
    // The inner header runs 2000 times in a call, and half of those leave it.
    let right = [Some(((8000, 400), vec![(0b101, 7600)])), Some(((8000, 4000), vec![(0b11, 4000)]))];
    unparted(|| loops_of_one_run("nested 0:950 20:50", "--path-iterations 8000"), counts, &[right]);
}

#[test]
fn back_edges_to_one_header_share_a_region() {
    only_loop("latches 0:600 1:400", "", (4000, 4), &[(0b101, 2400), (0b111, 1596)]);
}

#[test]
fn probes_keep_flags_that_are_never_dead() {
    only_loop("counted 0:600 1:400", "", (4000, 4), &[(0b111, 2400), (0b101, 1596)]);
}

#[test]
fn correlated_branches_fall_through_in_a_trace() {
    let traced = diamonds("0:550 7:450", "", (4000, 4), &[(0, 2200), (7, 1796)]);
    let paths = traced.path_lines().map(|line| line.split_once(": ").unwrap().1.split(' ').collect());
    let paths: Vec<Vec<&str>> = paths.collect();
    let jumps = |found: &Loop| paths.iter().map(|path| found.jumps_taken(path)).sum::<usize>();
    // Two back-edges, and the branch that parts the paths.
    assert!(paths.len() == 2 && jumps(&traced) <= 3, "{}", traced.0);
    let [plain] = loops_of_one_run("diamonds 0:550 7:450", "--path-iterations 0").try_into().unwrap();
    assert!(plain.field("decision").ends_with("path counting is off") && jumps(&plain) > 3, "{}", plain.0);
}

#[test]
fn profiles_have_the_paths_and_edges_are_counted_in_a_path_copy_too() {
    let program = Build::new("loops/known.c").program();
    let target = Target::start_command(Command::new(program).args(["diamonds", "0:550", "7:450"]));
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("profile");
    let main_module = || Profile::load(&file).unwrap().modules().find(|(_, m)| m.is_main()).unwrap().1.clone();

    let record = || {
        let mut seconds = 1;
        let recorded = wait_for("a recording that is long enough", || {
            seconds *= 2;
            Reopt::run(&format!("record -p {} -d {seconds} -o {}", target.pid(), file.display())).success();
            main_module().loops().values().find(|found| found.iterations == 4000).cloned()
        });
        let paths = recorded.paths.iter().map(|(blocks, path)| (blocks.len(), path.value, path.count));
        (recorded.exits, paths.collect::<Vec<_>>())
    };
    unparted(record, Clone::clone, &[(4, vec![(7, diamond(0), 2200), (7, diamond(7), 1796)])]);

    // With no bound, the last bursts run wholly in the path copy.
    Reopt::optimize(target.pid(), &format!("--path-iterations 4000000000 --save {}", file.display())).interrupt();
    let module = main_module();
    let (header, found) = module.loops().iter().max_by_key(|(_, found)| found.iterations).unwrap();
    let runs = module.blocks()[header].count;
    assert!(found.iterations > 100_000 && runs >= found.iterations, "{module:?}");
    let near = |count: u64, share: f64| (count as f64 - runs as f64 * share).abs() < 20_000.0;
    let mut diamonds = module.branches().range(header..).take(3);
    assert!(diamonds.all(|(_, branch)| near(branch.taken, 0.45) && near(branch.not_taken, 0.55)), "{module:?}");
    target.assert_same_output_as_untouched();
}

#[test]
fn threads_signals_recursion_and_exceptions_share_a_path_copy() {
    let mut target = Target::start(Build::new("loops/contested.cpp").unstripped().program());
    let reopt = Reopt::settle(target.pid(), "--path-iterations 1000000000");
    let found = Loop::all(target.pid(), "contested");
    assert!(found.iter().any(|found| found.counted().0 > 4000 && found.paths().len() > 1), "{found:?}");
    target.process().assert_runs_from_cache();
    assert_ne!(target.ask("unwound"), "0");
    reopt.interrupt();
    target.assert_same_output_as_untouched();
}

#[test]
fn a_trigger_finds_a_loop_and_explain_shows_its_lines_and_llvm_blocks() {
    let program = Build::new("loops/source.c").with_triggers().unstripped().flags("-g").program();
    let run = || {
        let target = Target::start(&program);
        let reopt = Reopt::settle(target.pid(), "--freq 0");
        let [found] = Loop::all(target.pid(), "alternate").try_into().unwrap();
        reopt.interrupt();
        target.assert_same_output_as_untouched();
        found
    };
    // Which iteration of a call counts as its exit depends on how clang has rotated the loop.
    let counts = |found: &Loop| found.paths().iter().map(|path| path.1).collect::<Vec<_>>();
    let found = unparted(run, counts, &[vec![3000, 996], vec![2996, 1000]]);
    assert!(found.field("hot").contains("its trigger at") && found.0.contains("<BB"), "{}", found.0);
    let source = include_str!("../programs/loops/source.c");
    let line_of = |comment: &str| (source.lines().position(|line| line.ends_with(comment)).unwrap() + 1).to_string();
    for (path, on, off) in [("path 1", "/* odd */", "/* even */"), ("path 2", "/* even */", "/* odd */")] {
        let lines = found.0.lines().skip_while(|line| !line.trim().starts_with(path)).nth(1).unwrap();
        let mut file = "";
        let in_source = lines.split_whitespace().filter_map(|word| {
            let line;
            (file, line) = word.split_once(':').unwrap_or((file, word));
            (file == "source.c").then(|| line.to_owned())
        });
        let in_source: Vec<String> = in_source.collect();
        assert!(in_source.contains(&line_of(on)) && !in_source.contains(&line_of(off)), "{}", found.0);
    }
    assert!(found.0.contains("| trace") && !found.0.contains("|   call"), "{}", found.0);
}

#[test]
fn explain_lasts_as_long_as_the_optimized_code_and_draws_a_stripped_program() {
    let program = Build::new("loops/known.c").program();
    let target = Target::start_command(Command::new(program).args(["diamonds", "0:550", "7:450"]));
    let (pid, explain) = (target.pid(), |rest: &str| Reopt::run(&format!("explain -p {} {rest}", target.pid())));
    assert!(explain("").stderr.contains("nothing to explain"));
    Reopt::attach(pid, "--keep").finish().success();
    let found = Loop::all(pid, "").remove(0);
    let name = found.0.split(' ').next().unwrap();
    assert!(name.starts_with("known+0x") && found.traced() == 2, "{}", found.0);
    assert!(explain(name).success().stdout.starts_with(&format!("{name} (known) is in the cache, with 1 hot loop.")));
    assert!(explain("no_such_function").stderr.contains("has no function `no_such_function`"));

    let graph = explain(&format!("{name} -f dot")).success().stdout;
    let mut dot = Command::new("dot").arg("-Tplain").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    dot.stdin.take().unwrap().write_all(graph.as_bytes()).unwrap();
    let drawn = String::from_utf8(dot.wait_with_output().unwrap().stdout).unwrap();
    let nodes = |prefix: &str| drawn.lines().filter(|line| line.starts_with(&format!("node l0_{prefix}"))).count();
    assert!(nodes("b") == 10 && nodes("t") > 10, "{graph}");

    Reopt::run(&format!("detach -p {pid}")).success();
    let after = explain("");
    assert!(after.status.code() == Some(1) && after.stderr.contains("nothing to explain"), "{after:?}");
}
