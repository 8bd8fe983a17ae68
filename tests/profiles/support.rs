//! A scratch folder in which programs are built, recorded and examined.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use serde_json::Value;

pub struct Scratch(tempfile::TempDir);

pub fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/programs/profiles").join(name)
}

/// `FILE:LINE` of the line that carries the comment `line: MARK`.
pub fn marked(source: &str, mark: &str) -> String {
    let text = fs::read_to_string(data(source)).unwrap();
    format!("{source}:{}", text.lines().position(|line| line.contains(&format!("line: {mark}"))).unwrap() + 1)
}

pub fn without_bugs(output: Output) -> Output {
    let said = String::from_utf8_lossy(&output.stderr) + String::from_utf8_lossy(&output.stdout);
    assert!(!said.contains("bug in reopt"), "{said}");
    output
}

impl Scratch {
    pub fn new() -> Self {
        Scratch(tempfile::tempdir().unwrap())
    }

    /// Builds `program` from a source among the test programs, and records all of its run in `p`.
    pub fn recorded(compiler: &str, source: &str) -> Self {
        let scratch = Self::new();
        scratch.build(compiler, source);
        scratch.run("reopt record --exact -o p -- ./program");
        scratch
    }

    pub fn build(&self, compiler: &str, source: &str) {
        fs::copy(data(source), self.path(source)).unwrap();
        self.run(&format!("{compiler} -pthread {source} -o program"));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// A shell command line, in which `reopt` is the program under test.
    fn command(&self, line: &str) -> Command {
        let folder = Path::new(env!("CARGO_BIN_EXE_reopt")).parent().unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", line]).current_dir(self.0.path()).env_remove("DEBUGINFOD_URLS");
        command.env("PATH", format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()));
        command.env("REOPT_TUNING", Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/tuning/short.toml"));
        command
    }

    /// With its messages in a pipe, for [`without_bugs`].
    pub fn spawn(&self, line: &str) -> Child {
        self.command(line).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    }

    pub fn output(&self, line: &str) -> Output {
        without_bugs(self.command(line).output().unwrap())
    }

    /// The standard output of a command that must succeed.
    pub fn run(&self, line: &str) -> String {
        let output = self.output(line);
        assert!(output.status.success(), "{line}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// The message of a command that must fail with status 1.
    pub fn error(&self, line: &str) -> String {
        let output = self.output(line);
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{line}: {message}");
        message
    }

    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(line)).unwrap()
    }

    /// The instructions of one kind at a place in profile `p`.
    pub fn instructions(&self, place: &str, kind: &str) -> Vec<Value> {
        let answers = self.json(&format!("reopt query --json p '{place}'"));
        let all = answers.as_array().unwrap().iter().flat_map(|answer| answer["instructions"].as_array().unwrap());
        all.filter(|instruction| instruction["kind"] == kind).cloned().collect()
    }

    pub fn entries(&self, function: &str) -> Option<u64> {
        self.json(&format!("reopt query --json p '{function}'"))[0]["function"]["entries"].as_u64()
    }

    /// An LLVM profile as LLVM itself writes it.
    pub fn normalized(&self, file: &str) -> String {
        self.run(&format!("llvm-profdata-22 merge --sample --text {file} -o -"))
    }
}

/// The names and counts of a call's targets or receivers.
pub fn shares(shares: &Value) -> Vec<(&str, u64)> {
    let entries = shares["entries"].as_array().unwrap().iter();
    entries.map(|entry| (entry["name"].as_str().unwrap(), entry["count"].as_u64().unwrap())).collect()
}
