//! Code and counters that are done with are given back, unless something can still return into them.

use crate::support::{Build, Process, Reopt, STEADY_METRIC, Target, Tuning, wait_for, wait_until};

const KB: u64 = 1 << 10;
/// Twice as many as are kept for revival.
const CHANGES: usize = 10;

fn loads() -> Target {
    Target::start(Build::new("adapting/loads.c").program())
}

fn spawn(target: &Target) -> Reopt {
    Reopt::spawn(Tuning::Changing.attach_command(target.pid(), "--max-overhead 50% --json").args(STEADY_METRIC))
}

fn attach(target: &Target) -> Reopt {
    let mut reopt = spawn(target);
    reopt.wait_until_optimized();
    reopt
}

/// Returns once another load has its own code. On a busy machine, a round can count too little to see a difference.
fn change(target: &mut Target, reopt: &mut Reopt) {
    wait_until("new code", || {
        target.ask("next");
        reopt.progress("reopt: counted ");
        reopt.progress("optimized ").starts_with("reopt: optimized ")
    });
}

/// Where it runs in optimized code.
fn place(target: &mut Target) -> u64 {
    !wait_for("it to run a copy", || Some(target.ask_numbers("place")[0]).filter(|&place| place != 0))
}

fn code_bytes(process: Process) -> u64 {
    process.caches().iter().map(|cache| cache.end - cache.start).sum()
}

#[test]
fn counters_and_instrumented_code_go_once_the_optimized_code_runs() {
    for is_second in [false, true] {
        let mut target = loads();
        let (process, data) = (target.process(), target.process().status_bytes("VmData"));
        let mut reopt = Reopt::attach_steady(target.pid(), "");
        reopt.progress("reopt: counted ");
        assert!(process.status_bytes("VmData") > data + 2048 * KB && code_bytes(process) > 2048 * KB);
        reopt.wait_until_measured();
        if is_second {
            // What one run has left, the next gives back.
            reopt.kill();
            Reopt::detach(target.pid()).success();
            reopt = Reopt::settle(target.pid(), "");
        }
        // A huge page is left for the program and one for its C library, and a few steps for tables and for the counters of guesses.
        wait_until("the memory to be given back", || {
            process.status_bytes("VmData") <= data + 128 * KB && code_bytes(process) <= (4096 + 768) * KB
        });
        change(&mut target, &mut reopt);
        process.assert_runs_from_cache();
        target.finish_unharmed(reopt);
    }
}

#[test]
fn changes_of_load_use_the_same_memory_again() {
    let mut target = loads();
    let (mut reopt, mut places) = (attach(&target), Vec::new());
    for _ in 0..3 * CHANGES {
        change(&mut target, &mut reopt);
        places.push(place(&mut target));
    }
    let summary = target.finish_unharmed(reopt).json();
    assert!(summary["evictions"].as_u64().unwrap() >= 3 * CHANGES as u64, "{summary}");
    // A round may just have begun, and its instrumented copy lies far below.
    let highest = *places.iter().max().unwrap();
    places.retain(|place| highest - place < 16 << 20);
    assert!(places.len() > 2 * CHANGES, "{places:x?}");
    let (span, layout) = (places.iter().max().unwrap() - places.iter().min().unwrap(), &summary["bytes_copied"]);
    assert!(span < 2 * CHANGES as u64 * layout.as_u64().unwrap(), "{layout} bytes at each of {places:x?}");
}

/// Later rounds write jumps into code that they use again: to path copies, and to taps.
fn is_same_but_for_jumps(before: &[u8], after: &[u8]) -> bool {
    const JUMP: u8 = 0xe9;
    let is_kept = |(old, new): (&[u8], &[u8])| old.last() == new.last() || old.contains(&JUMP) || new.contains(&JUMP);
    before.windows(5).zip(after.windows(5)).all(is_kept)
}

#[test]
fn code_stays_while_a_stack_or_a_jmp_buf_leads_back_to_it() {
    let mut target = loads();
    let (mut reopt, process) = (spawn(&target), target.process());
    // The first has only the instrumented copy to park in.
    let held = ["jmp_buf", "stack", "heap"].map(|kind| {
        let at = !target.ask_numbers(&format!("park {kind}"))[0];
        if kind == "jmp_buf" {
            reopt.wait_until_optimized();
        }
        change(&mut target, &mut reopt);
        (at, process.read(at - 1024, 1024))
    });
    let mut places = Vec::new();
    for _ in 0..2 * CHANGES {
        change(&mut target, &mut reopt);
        places.push(place(&mut target));
    }
    assert!(!places.is_sorted(), "nothing else was given back: {places:x?}");
    for (at, code) in held {
        assert!(is_same_but_for_jumps(&code, &process.read(at - 1024, 1024)), "the code before {at:x} has gone");
    }
    assert_eq!(target.ask("wake"), "3");
    target.finish_unharmed(reopt);
}

#[test]
fn a_member_of_a_family_gives_back_the_code_of_earlier_installs() {
    let (mut target, folder) = (loads(), tempfile::tempdir().unwrap());
    let profile = folder.path().join("profile").display().to_string();
    Reopt::settle(target.pid(), &format!("--save {profile}")).interrupt();
    target = loads();
    // One huge page is so much of this cap that each install looks for what the one before has left.
    let flags = format!("--children --profile {profile} --max-memory 8M");
    let mut places = Vec::new();
    while places.is_sorted() {
        assert!(places.len() < CHANGES, "{places:x?}");
        let mut reopt = Reopt::attach(target.pid(), &flags);
        reopt.progress("installed ");
        places.push(place(&mut target));
        reopt.interrupt();
        wait_until("it to leave the cache", || target.ask("place") == "0");
    }
    target.assert_same_output_as_untouched();
}
