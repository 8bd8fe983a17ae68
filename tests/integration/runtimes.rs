//! Other C libraries, unwinders and languages, with their real toolchains. The programs are in `tests/programs/runtimes`.

mod languages;
mod matrix;
mod reach;

use std::path::PathBuf;

use crate::support::{Build, Reopt, Target, unpacked};

fn build(name: &str) -> Build {
    Build::new(&format!("runtimes/{name}"))
}

fn glibc(build: Build, version: &str) -> Build {
    build.flags(&format!("@{}", unpacked(&format!("glibc-{version}")).join("flags").display()))
}

fn musl(build: Build) -> Build {
    build.compiler("musl-gcc").flags("-Wl,--eh-frame-hdr")
}

/// With LLVM's C++ runtime and unwinder linked in, and not GCC's.
fn with_llvm(build: Build) -> Build {
    let archive = |package: &str, name: &str| unpacked(package).join("usr/lib/llvm-22/lib").join(name);
    build
        .flags("-Wl,--eh-frame-hdr")
        .link(&archive("libc++abi-22-dev", "libc++abi.a"))
        .link(&archive("libunwind-22-dev", "libunwind.a"))
}

fn musl_with_llvm(cxx: Build) -> Build {
    with_llvm(musl(cxx)).link(&musl(build("fortified.c")).object())
}

/// Its calls are made from both kinds of copy, and it gives the results that it gives alone.
#[track_caller]
fn survives(program: PathBuf) -> String {
    let mut target = Target::start(program);
    let reopt = Reopt::optimize(target.pid(), "");
    target.assert_met_both_caches();
    target.finish_unharmed(reopt).stdout
}
