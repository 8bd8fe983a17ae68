//! Builds the programs in `tests/programs`, once for each content, so that later runs and the VM compile nothing.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::REOPT;

pub struct Build {
    compiler: Vec<String>,
    source: PathBuf,
    flags: Vec<String>,
    output: String,
}

fn programs() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/programs")
}

/// The files of a Debian package that `cargo xtask test` has unpacked.
pub fn unpacked(package: &str) -> PathBuf {
    let cache = std::env::var_os("XDG_CACHE_HOME").map_or(std::env::home_dir().unwrap().join(".cache"), PathBuf::from);
    let folder = cache.join("reopt-xtask").join(package);
    assert!(folder.exists(), "{} is missing: run `cargo xtask test`", folder.display());
    folder
}

impl Build {
    /// `source` is relative to `tests/programs`, and its extension picks the compiler. The program is optimized
    /// and stripped, as a distribution's would be.
    pub fn new(source: &str) -> Self {
        let source = programs().join(source);
        let include = format!("-I{}", programs().display());
        let (compiler, flags) = match source.extension().and_then(|extension| extension.to_str()) {
            Some("rs") => ("rustc", vec!["--edition=2024", "-O", "-Cstrip=symbols", "-Dwarnings"]),
            Some("d") => ("ldc2", vec!["-O2", "-w", "-de", "-L-s"]),
            Some("adb") => ("gnatmake", vec!["-q", "-O2", "-gnatwae", "-gnatyy"]),
            Some("go") => ("gccgo", vec!["-O2", "-s"]),
            Some("cpp") => ("g++", vec!["-O2", "-s", "-pthread", "-Wall", "-Werror", &include]),
            _ => ("gcc", vec!["-O2", "-s", "-pthread", "-Wall", "-Werror", "-D_GNU_SOURCE", &include]),
        };
        let (flags, output) = (flags.into_iter().map(String::from).collect(), source.file_stem().unwrap());
        Self { compiler: vec![compiler.into()], flags, output: output.to_str().unwrap().into(), source }
    }

    /// Adds flags, which spaces separate.
    pub fn flags(mut self, flags: &str) -> Self {
        self.flags.extend(flags.split_whitespace().map(String::from));
        self
    }

    pub fn compiler(self, name: &str) -> Self {
        Self { compiler: vec![name.into()], ..self }
    }

    /// Builds an object file, for another `Build` to link.
    pub fn object(mut self) -> PathBuf {
        self.output += ".o";
        self.flags("-c -fPIC").program()
    }

    pub fn unstripped(mut self) -> Self {
        self.flags.retain(|flag| flag != "-s" && flag != "-Cstrip=symbols");
        self
    }

    /// Compiles with `reopt cc` or `reopt c++`, which add triggers.
    pub fn with_triggers(mut self) -> Self {
        self.compiler = vec![REOPT.into(), if self.compiler == ["g++"] { "c++" } else { "cc" }.into()];
        self
    }

    /// Links a library that another `Build` made.
    pub fn link(mut self, library: &Path) -> Self {
        self.flags.push(library.to_str().unwrap().into());
        self
    }

    /// Builds a shared library with this file name.
    pub fn library(mut self, name: &str) -> PathBuf {
        self.output = name.into();
        self.flags("-shared -fPIC").program()
    }

    pub fn program(self) -> PathBuf {
        let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("programs");
        let built = root.join(format!("{}-{:016x}", self.output, self.content_hash())).join(&self.output);
        if !built.exists() {
            fs::create_dir_all(built.parent().unwrap()).unwrap();
            let scratch = tempfile::tempdir_in(&root).unwrap();
            let fresh = scratch.path().join(&self.output);
            let mut command = Command::new(&self.compiler[0]);
            command.args(&self.compiler[1..]).arg(&self.source).args(&self.flags).current_dir(&scratch);
            command.arg(if self.compiler == ["ldc2"] { "-of" } else { "-o" }).arg(&fresh);
            // Not the user's own cache, where `reopt cc` would leave root's files.
            command.env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
            let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
            assert!(output.status.success(), "{command:?}\n{}", String::from_utf8_lossy(&output.stderr));
            // Unlike a rename, this keeps the file that another test has built meanwhile and may be running.
            assert!(fs::hard_link(fresh, &built).is_ok() || built.exists());
        }
        built
    }

    /// Covers the command, the source, the headers that it can include, and what `reopt cc` adds.
    fn content_hash(&self) -> u64 {
        let files_in = |dir: &Path| fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
        let mut inputs: Vec<PathBuf> = files_in(&programs()).chain(files_in(self.source.parent().unwrap())).collect();
        inputs.retain(|path| path.extension().is_some_and(|extension| extension == "h") || *path == self.source);
        if self.compiler[0] == REOPT {
            inputs.extend(files_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/cc")));
        }
        inputs.sort();
        let contents: Vec<Vec<u8>> = inputs.iter().map(|path| fs::read(path).unwrap()).collect();
        let mut hasher = DefaultHasher::new();
        (&self.compiler, &self.source, &self.flags, contents).hash(&mut hasher);
        hasher.finish()
    }
}
