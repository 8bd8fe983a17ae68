//! `reopt merge` on reopt's own profiles.

use reopt_profile::{Function, Kind, Profile};

use crate::support::Scratch;

fn profile(build_id: &str, blocks: u64) -> Profile {
    let mut profile = Profile::new(Kind::Instrumented);
    let id = profile.add_module(build_id, "/missing/program");
    profile[id].set_main();
    profile[id].add_function(0, Function::counted(blocks * 8));
    (0..blocks).for_each(|block| profile[id].add_block(block * 8..block * 8 + 8, block + 1));
    profile
}

#[test]
fn a_thousand_profiles_merge_in_less_memory_than_they_fill() {
    const LIMIT_KIB: u64 = 16 << 10;
    let scratch = Scratch::new();
    profile("aaaa", 1500).save(scratch.path("0.profile")).unwrap();
    assert!(scratch.read("0.profile").len() as u64 * 1000 > LIMIT_KIB << 10);
    for copy in 1..1000 {
        std::fs::hard_link(scratch.path("0.profile"), scratch.path(&format!("{copy}.profile"))).unwrap();
    }
    scratch.run(&format!("ulimit -d {LIMIT_KIB} && ulimit -n 32 && reopt merge *.profile -o p"));
    assert_eq!(scratch.instructions("0x10", "instruction")[0]["count"], 3000);
}

#[test]
fn builds_stay_apart() {
    let scratch = Scratch::new();
    profile("aaaa", 4).save(scratch.path("a")).unwrap();
    profile("bbbb", 4).save(scratch.path("b")).unwrap();
    scratch.run("reopt merge a b -w 5,b -o a");
    let count = |build| {
        scratch.json(&format!("reopt query --json a 0x8 --module {build}"))[0]["instructions"][0]["count"].clone()
    };
    assert_eq!([count("aaaa"), count("bbbb")], [2, 12]);
    let message = scratch.error("reopt export a -f bolt");
    assert!(message.contains("several modules") && message.contains("bbbb /missing/program"), "{message}");
}
