//! Perf samples with the registers and the top of the stack, from which callers are found without frame pointers.

use crate::sampler::Contents;
use crate::{Process, Result, Sampler};

/// The DWARF number of each register that is sampled, in perf's order.
const DWARF_NUMBERS: [usize; 17] = [0, 3, 2, 1, 4, 5, 6, 7, 16, 8, 9, 10, 11, 12, 13, 14, 15];

pub struct StackSample {
    /// By DWARF number. The last is the instruction pointer.
    pub registers: [u64; 17],
    /// The memory from the stack pointer up.
    pub stack: Vec<u8>,
}

/// Needs draining every 100 ms at 500 Hz, or four times as often where locked memory is limited.
pub struct StackSampler(Sampler);

impl StackSampler {
    pub fn start(process: &Process, frequency: u64) -> Result<Self> {
        let large = Sampler::start_with(process, frequency, Contents::Stack { ring_bytes: 2 << 20 });
        large.map(Self).or_else(|_| Self::start_small(process, frequency))
    }

    /// With room for 15 samples on each CPU.
    pub fn start_small(process: &Process, frequency: u64) -> Result<Self> {
        Sampler::start_with(process, frequency, Contents::Stack { ring_bytes: 512 << 10 }).map(Self)
    }

    /// Samples per second of each thread's CPU time. The kernel may allow fewer than were asked for.
    pub fn frequency(&self) -> u64 {
        self.0.frequency
    }

    pub fn switch(&mut self, on: bool) {
        self.0.switch(on);
    }

    pub fn drain(&mut self) -> Vec<StackSample> {
        let mut samples = Vec::new();
        self.0.visit(|_, _, rest| samples.extend(parse(rest)));
        samples
    }
}

/// The registers, the room for the stack, that many bytes, and how many of them the kernel could read.
fn parse(words: &[[u8; 8]]) -> Option<StackSample> {
    let (values, [_, stack @ .., valid]) = words.split_first_chunk::<17>()? else { return None };
    let mut registers = [0; 17];
    for (number, value) in DWARF_NUMBERS.into_iter().zip(values) {
        registers[number] = u64::from_le_bytes(*value);
    }
    Some(StackSample { registers, stack: stack.as_flattened().get(..u64::from_le_bytes(*valid) as usize)?.to_vec() })
}
