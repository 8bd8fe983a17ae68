//! `--include`, `--exclude` and `--dry-run`.

use reopt_image::Image;

use crate::attach::words;
use crate::support::{Build, Process, Reopt, Target, wait_until};

const LEFT_OUT: &str = "left out by --include or --exclude";

#[test]
fn excluding_a_module_leaves_its_text_alone() {
    let target = words();
    let mut reopt = Reopt::attach_steady(target.pid(), "--exclude wor?s --exclude libnothing*");
    reopt.progress("--exclude libnothing* matches no module or symbol");
    reopt.wait_until_measured();
    assert_eq!(target.process().patched_files(), ["libc.so.6"]);
    assert!(target.finish_unharmed(reopt).stdout.contains(LEFT_OUT));
}

#[test]
fn run_takes_the_same_flags() {
    let program = Build::new("attach/words.c").program();
    let mut run = Reopt::start(&format!("run -v --exclude wor?s -- {}", program.display()));
    run.wait_until_optimized();
    let target = Process(run.pid()).children().into_iter().find(|child| child.status("Name") == "words").unwrap();
    wait_until("patches in the library alone", || target.patched_files() == ["libc.so.6"]);
    run.finish().success();
}

#[test]
fn cxx_functions_are_shown_and_chosen_by_their_demangled_names() {
    let target = Target::start(Build::new("watching/named.cpp").unstripped().program());
    let plan = Reopt::attach(target.pid(), "--dry-run --json --exclude shop::Till::total*").finish().success().json();
    assert_eq!(plan["skipped"][0]["examples"][0], "shop::Till::total(unsigned long)", "{plan}");
}

#[test]
fn functions_are_chosen_by_symbol_or_address_and_exclusion_wins() {
    let program = Build::new("attach/words.c").unstripped().flags("-no-pie -fno-pie").program();
    let image = Image::open(std::fs::File::open(&program).unwrap()).unwrap();
    let address = image.symbol_named("count_words").unwrap().start.0 + 9;
    let target = Target::start(&program);
    let flags = format!("--include ins* --include consume --include words+{address:#x} --exclude consume");
    let reopt = Reopt::settle(target.pid(), &flags);
    let changed = target.process().changed_text().into_iter().filter(|(_, file)| file == "words");
    let mut patched: Vec<&str> =
        changed.map(|(at, _)| &*image.symbol_at(reopt_image::Svma(at)).unwrap().name).collect();
    patched.sort_unstable();
    patched.dedup();
    assert_eq!(patched, ["count_words", "insert"]);
    target.finish_unharmed(reopt);
}

#[test]
fn a_dry_run_reports_and_changes_nothing() {
    let target = words();
    let plan = Reopt::attach(target.pid(), "--dry-run --json --exclude words").finish().success().json();
    assert_eq!(plan["modules"][0]["name"], "libc.so.6");
    assert!(plan["skipped"].as_array().unwrap().iter().any(|skipped| skipped["reason"] == LEFT_OUT), "{plan}");
    let table = Reopt::attach(target.pid(), "--dry-run").finish().success().stdout;
    assert!(table.contains("was not changed") && table.contains("of samples: words"), "{table}");
    target.process().assert_untouched();
}
