//! Threads that panic deep in a recursion and catch it, checking the payload and that every frame was cleaned up.

use std::cell::Cell;
use std::io::Read;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};

struct Frame<'a> {
    name: String,
    dropped: &'a Cell<u64>,
}

impl Drop for Frame<'_> {
    fn drop(&mut self) {
        self.dropped.set(self.dropped.get() + self.name.parse::<u64>().unwrap_or(u64::MAX));
    }
}

#[inline(never)]
fn descend(depth: u64, value: u64, dropped: &Cell<u64>) -> u64 {
    let _frame = Frame { name: depth.to_string(), dropped };
    match depth {
        0 if value.is_multiple_of(4) => panic::panic_any(value),
        0 => value,
        _ if depth.is_multiple_of(5) => {
            let inner = panic::catch_unwind(AssertUnwindSafe(|| descend(depth - 1, value, dropped)));
            inner.unwrap_or_else(|payload| panic::resume_unwind(payload))
        }
        _ => descend(depth - 1, value, dropped),
    }
}

fn work(mut state: u64) {
    for _ in 0..2000 {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let (depth, value, dropped) = (state >> 59, state >> 20, Cell::new(0));
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| descend(depth, value, &dropped)));
        let outcome = outcome.map_err(|payload| payload.downcast_ref::<u64>().copied());
        let expected = if value.is_multiple_of(4) { Err(Some(value)) } else { Ok(value) };
        if outcome != expected || dropped.get() != depth * (depth + 1) / 2 {
            eprintln!("depth {depth}: {outcome:?} for {expected:?}, with {} dropped", dropped.get());
            std::process::exit(1);
        }
    }
}

fn main() {
    let seed: u64 = std::env::args().nth(1).and_then(|seed| seed.parse().ok()).expect("a seed");
    let done = AtomicBool::new(false);
    panic::set_hook(Box::new(|_| {}));
    println!("ready");
    std::thread::scope(|scope| {
        // Each batch has a new thread, so that threads start and end during pauses.
        scope.spawn(|| {
            for batch in (seed..).take_while(|_| !done.load(Ordering::Relaxed)) {
                std::thread::spawn(move || work(batch)).join().expect("a batch catches all its panics");
            }
        });
        let _ = std::io::stdin().read(&mut [0]);
        done.store(true, Ordering::Relaxed);
    });
    println!("passed");
}
