//! Builds the pass plugin and the runtime with the user's clang on first use, and keeps them in the user's cache.

use std::env;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{self, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::clang::{Clang, Language};

struct Source {
    name: &'static str,
    text: &'static str,
}

const PASS: Source = Source { name: "TriggerPass.cpp", text: include_str!("TriggerPass.cpp") };
const RUNTIME: Source = Source { name: "runtime.S", text: include_str!("runtime.S") };

pub struct Parts<'a> {
    clang: &'a Clang,
    /// Named after the clang and the sources, so that an upgrade of either never finds a stale part.
    dir: PathBuf,
}

impl<'a> Parts<'a> {
    pub fn open(clang: &'a Clang) -> Result<Self> {
        let cache = env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
        let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
        let cache = path::absolute(cache.context("there is nowhere to keep the plugin: set HOME or XDG_CACHE_HOME")?)?;
        let binary = fs::canonicalize(&clang.path).with_context(|| format!("cannot find {clang}"))?;
        let mut key = DefaultHasher::new();
        (&clang.version, binary.metadata()?.modified()?, binary, PASS.text, RUNTIME.text).hash(&mut key);
        Ok(Self { clang, dir: cache.join(format!("reopt/clang-{}-{:016x}", clang.major, key.finish())) })
    }

    pub fn plugin(&self) -> Result<PathBuf> {
        self.get("reopt-triggers.so", &PASS, || {
            let mut command = self.clang.command(Language::Cxx);
            // Without RTTI and exceptions, the plugin loads into an LLVM that was built with or without them.
            command.args(["-std=c++17", "-shared", "-fPIC", "-fno-rtti", "-fno-exceptions", "-DNDEBUG", "-w"]);
            command.arg("-I").arg(self.clang.llvm_headers()?);
            Ok(command)
        })
    }

    pub fn runtime(&self, cache_bytes: u64) -> Result<PathBuf> {
        self.get(&format!("runtime-{cache_bytes}.o"), &RUNTIME, || {
            let mut command = self.clang.command(Language::C);
            command.args(["-c", "--target=x86_64-linux-gnu", &format!("-DCACHE_BYTES={cache_bytes}")]);
            Ok(command)
        })
    }

    /// Says nothing while it builds, because configure scripts take any output of the compiler for a failure.
    fn get(&self, name: &str, source: &Source, compiler: impl FnOnce() -> Result<Command>) -> Result<PathBuf> {
        let part = self.dir.join(name);
        if part.exists() {
            return Ok(part);
        }
        let mut compiler = compiler()?;
        let cannot_write = || format!("cannot write to {} (XDG_CACHE_HOME chooses the place)", self.dir.display());
        fs::create_dir_all(&self.dir).with_context(cannot_write)?;
        // Under `make -j`, one process builds and the others wait here.
        let lock = File::create(self.dir.join("lock")).with_context(cannot_write)?;
        lock.lock().with_context(cannot_write)?;
        if part.exists() {
            return Ok(part);
        }
        // The compiler of a killed process may still be writing, so each process has an output of its own.
        let (input, unfinished) = (self.dir.join(source.name), part.with_extension(std::process::id().to_string()));
        fs::write(&input, source.text).with_context(cannot_write)?;
        let output = compiler.arg(&input).arg("-o").arg(&unfinished).stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run {}", self.clang))?;
        let diagnostics = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{} cannot build {}:\n{}", self.clang, input.display(), diagnostics.trim());
        fs::rename(unfinished, &part).with_context(cannot_write)?;
        Ok(part)
    }
}
