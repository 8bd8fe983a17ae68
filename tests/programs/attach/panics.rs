//! Threads that panic and catch through hot frames. It speaks as `rounds.h` describes, and "park" makes it sleep in a
//! cache's frame just before a panic.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, mpsc};
use std::{panic, thread};

// It reads its return address in a way that `reopt` does not see, and its system call keeps it from being inlined.
std::arch::global_asm!(
    "caller: .cfi_startproc",
    "mov rax, rsp; test rax, rax; jnz 2f; syscall",
    "2: mov rax, [rax]; ret; .cfi_endproc",
);

type Visitor = extern "C" fn(*mut c_void, &mut u64) -> i32;

unsafe extern "C" {
    safe fn caller() -> usize;
    safe fn _Unwind_Backtrace(visitor: Visitor, hash: &mut u64) -> i32;
    fn _Unwind_GetIP(context: *mut c_void) -> usize;
    static __executable_start: u8;
}

static MET: AtomicU64 = AtomicU64::new(0);
static PLACES: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
static PARKING: AtomicBool = AtomicBool::new(false);

struct Guard<'a>(&'a AtomicU64, u64);

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        self.0.store(self.0.load(Relaxed).rotate_left(7) ^ self.1, Relaxed);
    }
}

/// Its place in the program, if it is there. The program's data follows its code.
fn offset(address: usize) -> Option<usize> {
    (&raw const __executable_start as usize..&raw const MET as usize)
        .contains(&address)
        .then(|| address - &raw const __executable_start as usize)
}

extern "C" fn visit(context: *mut c_void, hash: &mut u64) -> i32 {
    // SAFETY: the unwinder has passed this context.
    *hash = hash.rotate_left(9) ^ offset(unsafe { _Unwind_GetIP(context) }).unwrap_or(1) as u64;
    0
}

/// Returns a hash of the backtrace, taken as the standard library takes it, and whether the caller is a copy.
#[inline(always)]
fn look_at_stack() -> (u64, bool) {
    let (mut hash, here) = (0, caller());
    _Unwind_Backtrace(visit, &mut hash);
    if offset(here).is_none() {
        MET.fetch_add(1, Relaxed);
        PLACES.lock().unwrap().insert(here >> 21, here);
    }
    (hash, offset(here).is_none())
}

#[inline(never)]
fn descend(depth: u32, seed: u64, trail: &AtomicU64) -> u64 {
    let mut counts = BTreeMap::new();
    let value = (0..1000).fold(seed, |value: u64, i| {
        *counts.entry(value % 97).or_insert(0u64) += 1;
        (value ^ value >> 29).wrapping_mul(1_000_003).wrapping_add(i)
    });
    let _guard = Guard(trail, counts.values().fold(value, |hash, count| hash.rotate_left(5) ^ count));
    if depth > 0 {
        return black_box(descend(depth - 1, value, trail)) + 1;
    }
    let (frames, in_cache) = look_at_stack();
    if in_cache && PARKING.load(Relaxed) {
        println!("= parked");
        while PARKING.load(Relaxed) {
            thread::sleep(std::time::Duration::from_millis(10));
        }
    }
    panic::panic_any(value ^ frames)
}

fn attempt(seed: u64) -> u64 {
    let trail = AtomicU64::new(0);
    let payload = panic::catch_unwind(|| descend(8, seed, &trail)).unwrap_err();
    payload.downcast_ref::<u64>().unwrap() ^ trail.into_inner()
}

fn main() {
    panic::set_hook(Box::new(|_| {}));
    let (sender, commands) = mpsc::channel();
    thread::spawn(move || {
        for line in std::io::stdin().lines().map(Result::unwrap) {
            PARKING.store(line == "park", Relaxed);
            sender.send(line).unwrap();
        }
    });
    println!("ready");
    let mut results = [0; 8];
    for done in 0usize.. {
        let seed = done % results.len();
        let other = thread::spawn(move || attempt(seed as u64 + 100));
        let result = other.join().unwrap() ^ attempt(seed as u64);
        if std::mem::replace(&mut results[seed], result) != result {
            println!("{seed} {result:016x}");
        }
        match (done >= results.len()).then(|| commands.try_recv()) {
            Some(Ok(line)) if line == "met" => {
                let places: String = PLACES.lock().unwrap().values().map(|place| format!(" {place}")).collect();
                println!("= {}{places}", MET.load(Relaxed));
            }
            Some(Err(mpsc::TryRecvError::Disconnected)) => return,
            _ => {}
        }
    }
}
