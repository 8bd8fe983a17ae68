//! Finds the user's clang.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fmt, fs};

use anyhow::{Context, Result, ensure};

const OLDEST_VERSION: u32 = 16;

#[derive(Clone, Copy)]
pub enum Language {
    C,
    Cxx,
}

pub struct Clang {
    /// As found on `PATH`. Links stay unresolved, because a wrapper such as ccache goes by its name.
    pub path: PathBuf,
    /// Such as `22.1.8`.
    pub version: String,
    pub major: u32,
}

impl Clang {
    /// `REOPT_CLANG` if it is set, else `clang` if it is recent enough, else the newest `clang-N`.
    pub fn find() -> Result<Self> {
        let dirs: Vec<PathBuf> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
        let locate = |name: &Path| dirs.iter().map(|dir| dir.join(name)).find(|path| path.is_file());
        if let Some(name) = env::var_os("REOPT_CLANG").filter(|name| !name.is_empty()).map(PathBuf::from) {
            let path = if name.components().count() == 1 { locate(&name) } else { Some(name.clone()) };
            let clang = path.context("it is not on PATH").and_then(Self::at);
            return clang.with_context(|| format!("cannot use REOPT_CLANG={}", name.display()));
        }
        let plain = locate("clang".as_ref()).and_then(|path| Self::at(path).ok());
        plain.or_else(|| Self::at(newest_numbered(&dirs)?).ok()).with_context(|| {
            format!(
                "found no clang {OLDEST_VERSION} or later on PATH: install one with its LLVM headers \
                 (on Debian or Ubuntu, `apt install clang-19 llvm-19-dev`), or set REOPT_CLANG"
            )
        })
    }

    fn at(path: PathBuf) -> Result<Self> {
        let banner = ask(&path, "--version")?;
        let version = banner.split_once("clang version ").and_then(|(_, rest)| rest.split_whitespace().next());
        let version = version.context("it is not clang")?.to_owned();
        let major = version.split('.').next().and_then(|major| major.parse().ok()).unwrap_or(0);
        ensure!(major >= OLDEST_VERSION, "it is clang {version}, and reopt needs {OLDEST_VERSION} or later");
        Ok(Self { path, version, major })
    }

    pub fn command(&self, language: Language) -> Command {
        let mut command = Command::new(&self.path);
        if let Language::Cxx = language {
            command.arg("--driver-mode=g++");
        }
        command
    }

    /// The option that makes clang emit `.llvm_bb_addr_map`.
    pub fn block_map_flag(&self) -> &'static str {
        if self.major >= 19 { "-fbasic-block-address-map" } else { "-fbasic-block-sections=labels" }
    }

    /// The folder with the headers of the LLVM that this clang is made of.
    pub fn llvm_headers(&self) -> Result<PathBuf> {
        let resources = PathBuf::from(ask(&self.path, "-print-resource-dir")?);
        // The resources are in PREFIX/lib/clang/VERSION.
        let headers = resources.ancestors().nth(3).unwrap_or(&resources).join("include");
        ensure!(
            headers.join("llvm/Passes/PassBuilder.h").is_file(),
            "the headers of LLVM {0} are not in {1}: install llvm-{0}-dev (Debian, Ubuntu) or llvm-devel (Fedora)",
            self.major,
            headers.display()
        );
        Ok(headers)
    }
}

impl fmt::Display for Clang {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.path.display().fmt(formatter)
    }
}

/// The `clang-N` with the highest N. Among equals, the one in the earliest folder.
fn newest_numbered(dirs: &[PathBuf]) -> Option<PathBuf> {
    let entries = dirs.iter().rev().filter_map(|dir| fs::read_dir(dir).ok()).flatten().flatten();
    let numbered = entries.filter_map(|entry| {
        let major: u32 = entry.file_name().to_str()?.strip_prefix("clang-")?.parse().ok()?;
        Some((major, entry.path()))
    });
    numbered.max_by_key(|(major, _)| *major).map(|(_, path)| path)
}

fn ask(clang: &Path, option: &str) -> Result<String> {
    let output = Command::new(clang).arg(option).stdin(Stdio::null()).output()?;
    ensure!(output.status.success(), "`{} {option}` failed with {}", clang.display(), output.status);
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
