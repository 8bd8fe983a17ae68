//! Tests on seeded random programs. `REOPT_SEED` and `REOPT_PROGRAMS` choose which, and how many.

mod bench;
mod breaks;
mod differential;
mod generate;
mod libraries;
mod program;
mod progress;
mod relocation;
mod runner;
mod verified;

use std::fmt::Write;

use iced_x86::{Decoder, DecoderOptions};
use reopt_check::Candidate;

/// Without the few in which a table, read on into the next, leads to junk that gets a function refused.
fn seeds() -> impl Iterator<Item = u64> {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().expect("not a number"));
    let is_whole = |program: program::Generated| program.decode(&[]).len() == program.frames.len();
    let all = number("REOPT_SEED", 0)..number("REOPT_SEED", 0) + number("REOPT_PROGRAMS", 40);
    let whole: Vec<u64> = all.clone().filter(|&seed| is_whole(generate::generate(seed))).collect();
    assert!(whole.len() + 2 + whole.len() / 50 >= all.count(), "too many functions are refused");
    whole.into_iter()
}

/// The copy around `at`, beside the original instructions that the hints name.
fn listing(code: &[u8], base: u64, candidate: &Candidate, at: u64) -> String {
    let decode = |bytes, base: u64, at: u64| {
        let rest = <[u8]>::get(bytes, at.wrapping_sub(base) as usize..).unwrap_or_default();
        Decoder::with_ip(64, rest, at, DecoderOptions::NONE).into_iter()
    };
    let mut text = String::new();
    for pair in candidate.hints.windows(2).filter(|pair| at.abs_diff(candidate.base + u64::from(pair[0].offset)) < 64) {
        let (hint, copy) = (pair[0], &candidate.bytes[..pair[1].offset as usize]);
        let original = decode(code, base, hint.original).next().unwrap_or_default();
        writeln!(text, "{:?} {:x} (way in: {}): {original}", hint.kind, hint.original, hint.is_entry).unwrap();
        for instruction in decode(copy, candidate.base, candidate.base + u64::from(hint.offset)) {
            writeln!(text, "    {:x}  {instruction}", instruction.ip()).unwrap();
        }
    }
    text
}
