//! A child process that runs machine code at fixed addresses.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

const TRAP_FLAG: u64 = 0x100;
/// Carry, parity, zero, sign and overflow. Logical instructions leave the auxiliary flag undefined.
pub const FLAGS: u64 = 0x8c5;

static BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/generated/runner.c");
    let binary = Path::new(env!("CARGO_TARGET_TMPDIR")).join("differential-runner");
    let built = binary.with_extension(std::process::id().to_string());
    let status =
        Command::new("gcc").args(["-O1", "-Wall", "-Werror", "-pie", "-fPIE", "-o"]).args([&built, &source]).status();
    assert!(status.expect("these tests need gcc").success());
    std::fs::rename(built, &binary).unwrap();
    binary
});

/// Sixteen registers, the flags, then ymm0 to ymm3.
pub type Registers = [u64; 33];

#[derive(Clone, Copy, Debug)]
pub enum Mode {
    Free,
    /// A signal arrives before every instruction, and its address is recorded.
    Stepped,
    /// Likewise until this step, before which the thread is moved.
    Moved {
        step: usize,
        to: u64,
    },
    /// Likewise, and it is given this return address first.
    Rebuilt {
        step: usize,
        to: u64,
        pushes: u64,
    },
}

pub struct Runner(Child);

impl Runner {
    pub fn new() -> Self {
        Self(Command::new(&*BINARY).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    fn send(&mut self, request: [u64; 4], bytes: &[u8]) {
        let message = [request.map(u64::to_le_bytes).as_flattened(), bytes].concat();
        self.0.stdin.as_mut().unwrap().write_all(&message).unwrap();
    }

    fn receive(&mut self, words: usize) -> Result<Vec<u64>, String> {
        let mut bytes = vec![0; words * 8];
        match self.0.stdout.as_mut().unwrap().read_exact(&mut bytes) {
            Ok(()) => Ok(bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect()),
            Err(_) => Err(format!("the runner died: {}", self.0.wait().unwrap())),
        }
    }

    /// Fresh zeros.
    pub fn map(&mut self, at: u64, len: u64) {
        self.send([1, at, len, 0], &[]);
    }

    pub fn unmap(&mut self, at: u64, len: u64) {
        self.send([5, at, len, 0], &[]);
    }

    pub fn write(&mut self, at: u64, bytes: &[u8]) {
        self.send([2, at, bytes.len() as u64, 0], bytes);
    }

    pub fn write_word(&mut self, at: u64, word: u64) {
        self.write(at, &word.to_le_bytes());
    }

    pub fn read(&mut self, at: u64, words: usize) -> Vec<u64> {
        self.send([3, at, words as u64 * 8, 0], &[]);
        self.receive(words).unwrap()
    }

    /// Calls `entry`. Returns the registers afterwards, and the address of each step.
    pub fn run(&mut self, entry: u64, mut registers: Registers, mode: Mode) -> Result<(Vec<u64>, Vec<u64>), String> {
        registers[16] = registers[16] & FLAGS | if matches!(mode, Mode::Free) { 0 } else { TRAP_FLAG };
        let (step, to, pushes) = match mode {
            Mode::Moved { step, to } => (step, to, 0),
            Mode::Rebuilt { step, to, pushes } => (step, to, pushes),
            _ => (0, 0, 0),
        };
        let words = [pushes].into_iter().chain(registers).flat_map(u64::to_le_bytes);
        self.send([4, entry, step as u64, to], &words.collect::<Vec<_>>());
        let mut after = self.receive(registers.len() + 1)?;
        let steps = after.pop().unwrap();
        after[16] &= FLAGS;
        Ok((after, self.receive(steps as usize)?))
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
