//! C libraries by unwinders. Each program throws, cancels and takes backtraces, whose addresses are part of its results.

use super::{build, glibc, musl, musl_with_llvm, with_llvm};
use crate::support::{Build, Reopt, Target, Tuning, is_emulated, unpacked, wait_until};

fn cxx(flags: &str) -> Build {
    Build::new("hazards/unwinding.cpp").flags(flags)
}

fn threads() -> Build {
    cxx("-DTHREADS")
}

/// Attached, after `--keep`, and in frames that were asleep in the cache while `reopt` left.
#[track_caller]
fn unwinds(program: Build, [first, second]: [&str; 2]) {
    let mut target = Target::start(program.program());
    // Short bursts can all fall within one of its backtraces, and then the function that throws is never counted.
    let reopt = Tuning::Unhurried.optimize(target.pid(), "");
    target.assert_met_both_caches();
    assert_eq!(target.ask(first), "parked");
    let said = reopt.interrupt();
    assert!(!said.stderr.contains("no calls") && !said.stderr.contains("bug in reopt"), "{}", said.stderr);
    target.send("resume");

    let mut said = Tuning::Unhurried.keep(target.pid(), "").stderr;
    // `--keep` counts only once, and under emulation even long bursts can miss that function.
    for _ in (0..2).filter(|_| is_emulated()) {
        let [first, .., last] = [(); 20].map(|()| target.ask_numbers("met")[0]);
        if last == first {
            said += &Tuning::Unhurried.keep(target.pid(), "").stderr;
        }
    }
    let met = target.ask_numbers("met")[0];
    wait_until(&format!("the kept code to be unwound, after:\n{said}"), || target.ask_numbers("met")[0] > met + 50);
    assert_eq!(target.ask(second), "parked");
    Reopt::detach(target.pid()).success();
    target.send("resume");
    target.assert_same_output_as_untouched();
}

const THROW: &str = "2";
const TRACE: &str = "3";
const CANCEL: &str = "5";

macro_rules! matrix {
    ($($name:ident: $program:expr, $endings:expr;)*) => {
        $(#[test] fn $name() { unwinds($program, $endings) })*
    };
}

fn nongnu_archive(build: Build) -> Build {
    build
        .link(&unpacked("libunwind-dev").join("usr/lib/x86_64-linux-gnu/libunwind.a"))
        .flags("-Wl,--no-whole-archive -llzma")
}

matrix! {
    debian_with_libgcc: threads(), [CANCEL, TRACE];
    debian_with_libgcc_linked_in: cxx("-static-libgcc -static-libstdc++"), [THROW, TRACE];
    debian_with_llvm_14: cxx("-l:libunwind.so.1"), [THROW, TRACE];
    debian_with_llvm_22_linked_in: with_llvm(cxx("").compiler("gcc")), [THROW, TRACE];
    debian_with_nongnu_1_6: cxx("-l:libunwind.so.8"), [THROW, TRACE];
    debian_with_its_own_list: with_llvm(cxx("").compiler("gcc").link(&build("own_list.c").object())), [THROW, TRACE];
    glibc_2_17_with_libgcc: glibc(threads(), "2.17"), [CANCEL, TRACE];
    glibc_2_17_with_nongnu_1_8: glibc(cxx("-l:libunwind.so.8"), "2.17"), [THROW, TRACE];
    glibc_2_28_with_libgcc: glibc(threads().flags("-no-pie -fno-pie"), "2.28"), [CANCEL, THROW];
    glibc_2_34_with_libgcc: glibc(threads(), "2.34"), [CANCEL, TRACE];
    glibc_2_34_with_llvm_22_linked_in: with_llvm(glibc(cxx("").compiler("gcc"), "2.34")), [THROW, TRACE];
    glibc_2_39_with_libgcc: glibc(threads(), "2.39"), [CANCEL, THROW];
    glibc_2_39_with_nongnu_1_8: glibc(cxx("-l:libunwind.so.8"), "2.39"), [THROW, TRACE];
    static_with_libgcc: threads().flags("-static"), [CANCEL, TRACE];
    static_with_libgcc_and_symbols: threads().flags("-static").unstripped(), [THROW, TRACE];
    static_pie_with_libgcc: threads().flags("-static-pie"), [CANCEL, THROW];
    static_with_llvm_22: with_llvm(cxx("-static").compiler("gcc")), [THROW, TRACE];
    static_with_nongnu_1_6: nongnu_archive(cxx("-static -Wl,--eh-frame-hdr,--whole-archive").unstripped()), [THROW, TRACE];
    musl_with_llvm_22: musl_with_llvm(threads()), [CANCEL, THROW];
    static_musl_with_llvm_22: musl_with_llvm(threads().flags("-static")), [THROW, TRACE];
    rust: Build::new("attach/panics.rs"), ["park", "park"];
    static_rust: Build::new("attach/panics.rs").flags("-Ctarget-feature=+crt-static"), ["park", "park"];
}

/// `reopt` has left by the time that the plugin brings the first unwinder.
#[track_caller]
fn loads_later(host: Build, plugin: Build) {
    let (mut target, plugin) = (Target::start(host.program()), plugin.library("late.so"));
    Reopt::keep(target.pid(), "");
    assert_eq!(target.ask(plugin.to_str().unwrap()), "loaded");
    let met = target.ask_numbers("met")[0];
    wait_until("exceptions through the kept code", || target.ask_numbers("met")[0] > met + 500);
    let [in_plugin, in_program] = target.ask_numbers("list").try_into().unwrap();
    assert_eq!(in_plugin, in_program, "one that is no unwinder is told of the cache");
    target.assert_same_output_as_untouched();
}

#[test]
fn unwinders_that_are_loaded_later() {
    let (host, plugin) = (|| build("late_unwinder.c").flags("-ldl"), || build("late_plugin.cpp"));
    loads_later(host(), plugin().flags("-Wl,--no-as-needed -l:libunwind.so.8"));
    loads_later(host().with_triggers(), plugin().flags("-Wl,--no-as-needed -l:libunwind.so.1"));
    loads_later(glibc(host(), "2.17"), glibc(plugin(), "2.17"));
    loads_later(glibc(host(), "2.34"), glibc(plugin().flags("-Wl,--no-as-needed -l:libunwind.so.8"), "2.34"));
    loads_later(musl(host()), musl_with_llvm(plugin()));
}

#[test]
fn dlsym_knows_its_caller_in_every_c_library() {
    let program = || Build::new("hazards/looks_at_caller.c").flags("-ldl");
    let others = ["2.17", "2.28", "2.34", "2.39"].map(|version| glibc(program(), version));
    for program in others.into_iter().chain([musl(program())]) {
        let mut target = Target::start(program.program());
        let reopt = Reopt::optimize(target.pid(), "");
        target.assert_met_both_caches();
        reopt.interrupt();
        target.assert_same_output_as_untouched();
    }
}

#[test]
fn a_static_program_with_no_unwinder_gets_its_own_code_back() {
    super::survives(musl(Build::new("hazards/held_lock.c")).flags("-static").program());
}

#[test]
fn an_exception_out_of_a_signal_handler_finds_the_frame_as_the_original_has_it() {
    super::survives(build("thrown_by_signal.cpp").flags("-fnon-call-exceptions -fno-reorder-blocks").program());
}

/// Before binutils 2.31, files had 2 MB between their code and their data.
#[test]
fn an_unwinder_in_the_hole_between_the_loaders_segments_is_hooked() {
    let (program, mut found) = (glibc(threads(), "2.17").program(), None);
    wait_until("libgcc to be loaded into the hole", || {
        let target = Target::start(&program);
        let maps = target.process().mappings();
        let places = |name: &str| {
            maps.iter().filter(|map| map.file_name().starts_with(name)).map(|map| map.range.start).collect::<Vec<_>>()
        };
        let (loader, libgcc) = (places("ld-2.17"), places("libgcc_s"));
        found = (loader[0]..loader[loader.len() - 1]).contains(&libgcc[0]).then_some(target);
        found.is_some()
    });
    let mut target = found.unwrap();
    let reopt = Reopt::optimize(target.pid(), "");
    target.assert_met_both_caches();
    reopt.interrupt();
    target.assert_same_output_as_untouched();
}
