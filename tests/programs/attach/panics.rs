//! Threads that panic and catch through hot frames. It speaks as `rounds.h` describes, and "park" makes it sleep in a
//! cache's frame just before a panic.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, mpsc};
use std::{panic, thread};

unsafe extern "C" {
    fn backtrace(frames: *mut usize, len: i32) -> i32;
    fn dladdr(address: usize, info: *mut [*mut c_void; 4]) -> i32;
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

/// Returns the depth of the stack, and whether it has a frame in no loaded file.
#[inline(never)]
fn look_at_stack() -> (u64, bool) {
    let (mut frames, mut info) = ([0; 64], [std::ptr::null_mut(); 4]);
    // SAFETY: the buffer holds 64 addresses.
    let depth = unsafe { backtrace(frames.as_mut_ptr(), 64) } as usize;
    // SAFETY: `info` has the layout of a Dl_info.
    let copy = frames[..depth].iter().find(|&&frame| unsafe { dladdr(frame, &mut info) } == 0);
    if let Some(&copy) = copy {
        MET.fetch_add(1, Relaxed);
        PLACES.lock().unwrap().insert(copy >> 21, copy);
    }
    (depth as u64, copy.is_some())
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
