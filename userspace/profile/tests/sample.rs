//! The committed sample of format version 1: its answers, its damaged forms, and merges of it.

use std::fs;
use std::num::NonZeroU64;
use std::time::Duration;

use reopt_profile::{Coverage, Error, Function, Kind, Live, ModuleId, Probability, Profile};

const SAMPLE: &str = include_str!("data/version-1.profile");

fn sample() -> (Profile, ModuleId, ModuleId) {
    let profile = Profile::read(SAMPLE.as_bytes(), "sample").unwrap();
    let ids: Vec<_> = profile.modules().map(|(id, _)| id).collect();
    (profile, ids[0], ids[1])
}

fn share(count: u64, total: u64) -> Probability {
    Probability { count, total }
}

fn weight(weight: u64) -> NonZeroU64 {
    NonZeroU64::new(weight).unwrap()
}

#[test]
fn saving_gives_the_same_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out");
    sample().0.save(&path).unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), SAMPLE);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn counts_tell_zero_from_not_recorded() {
    let (profile, shop, _) = sample();
    let counts = [4100, 4170, 4180, 4230, 4260, 4280].map(|address| profile.execution_count(shop.at(address)));
    assert_eq!(counts, [Some(410), Some(0), None, None, None, Some(9)]);
    assert_eq!(profile.entry_count(shop.at(4130)), Some(400), "the back edge is not an entry");
    assert_eq!(profile.branch_probability(shop.at(4110)), Some(share(30, 410)));
    assert_eq!(profile.branch_probability(shop.at(4174)).map(Probability::value), Some(None));
    assert_eq!(profile.branch_probability(shop.at(4111)), None);
    assert_eq!([4134, 4140, 4163].map(|at| profile.has_thrown(shop.at(at))), [Some(true), Some(false), None]);
    assert_eq!(profile.deoptimizations(shop.at(4100)).unwrap()["side exit"], 3);
    assert_eq!(profile.deoptimizations(shop.at(4230)), None);
    assert_eq!([4100, 4101].map(|at| profile.sample_count(shop.at(at))), [Some(2), Some(0)]);
}

#[test]
fn a_switch_lists_its_default_last() {
    let (profile, shop, _) = sample();
    let cases = profile.switch_probabilities(shop.at(4117)).unwrap();
    let cases: Vec<_> = cases.iter().map(|case| (&case.indices[..], case.target.unwrap(), case.probability)).collect();
    let expected: [(&[usize], _, _); 4] = [
        (&[0, 3], 4136, share(70, 410)),
        (&[1], 4120, share(300, 410)),
        (&[4], 4168, share(0, 410)),
        (&[2], 4152, share(40, 410)),
    ];
    assert_eq!(cases, expected);
    assert_eq!(profile.switch_probabilities(shop.at(4134)), None);
}

#[test]
fn targets_and_types_come_most_frequent_first() {
    let (profile, shop, cart) = sample();
    let targets = profile.call_targets(shop.at(4134)).unwrap();
    assert_eq!(targets.entries, [(cart.at(8192), share(200, 300)), (shop.at(4224), share(90, 300))]);
    let types = profile.type_profile(shop.at(4134)).unwrap();
    assert_eq!((types.entries[0], types.others), ((shop.at(16400), share(150, 300)), share(30, 300)));
    assert_eq!((profile.call_targets(shop.at(4163)), profile.type_profile(shop.at(4140))), (None, None));
}

#[test]
fn every_truncation_is_an_error() {
    for length in 0..SAMPLE.len() - 1 {
        let error = Profile::read(&SAMPLE.as_bytes()[..length], "cut").unwrap_err().to_string();
        assert!(error.starts_with("cut:") && (error.contains("truncated") || length == 0), "{length}: {error}");
    }
}

#[test]
fn damage_is_named_with_its_line() {
    for (from, to, expected) in [
        (r#""version":1,"kind":"instrumented""#, r#""version":2,"kind":7"#, "p:1: format version 2"),
        ("reopt-profile", "other", "p:1: not a reopt profile"),
        ("0.05", "1.5", "p:1: the duty cycle"),
        ("[4112,4120,380]", "[4100,4120,380]", "p:7: the block"),
        ("[4112,4120,380]", "[4112,4120,-1]", "p:7: invalid value"),
        ("[[1,8196]", "[[2,8196]", "p:26: there is no module 2"),
        ("bb02", "aa01", "p:22: a second module"),
        ("{\"block\":[4168,4176,0]}\n", "", "p:27: records are missing"),
        ("26}}\n", "26}}\n{}", "p:29: data follows"),
    ] {
        let error = Profile::read(SAMPLE.replace(from, to).as_bytes(), "p").unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
    let endless = Profile::load("/dev/zero").unwrap_err().to_string();
    assert!(endless.contains("too large"), "{endless}");
}

#[test]
fn no_changed_digit_causes_a_panic() {
    let mut loaded = 0;
    for (position, _) in SAMPLE.match_indices(|c: char| c.is_ascii_digit()) {
        for digits in ["0", "9", "999999999999999"] {
            let text = format!("{}{digits}{}", &SAMPLE[..position], &SAMPLE[position + 1..]);
            if let Ok(profile) = Profile::read(text.as_bytes(), "p") {
                let mut merged = sample().0;
                merged.merge(&profile, weight(u64::MAX)).unwrap();
                assert!(merged.summary().total >= profile.summary().total);
                loaded += 1;
            }
        }
    }
    assert!(loaded > 100);
}

#[test]
fn saving_follows_no_link() {
    let folder = tempfile::tempdir().unwrap();
    let (victim, link) = (folder.path().join("victim"), folder.path().join("link"));
    fs::write(&victim, "precious").unwrap();
    std::os::unix::fs::symlink(&victim, &link).unwrap();
    assert!(sample().0.save(&link).unwrap_err().to_string().contains("symbolic link"));
    assert_eq!(fs::read_to_string(victim).unwrap(), "precious");
}

#[test]
fn merging_weighs_adds_and_saturates() {
    let (original, shop, cart) = sample();
    let mut merged = Profile::new(Kind::Instrumented);
    merged.merge(&original, weight(1)).unwrap();
    assert_eq!(merged, original);
    merged.merge(&original, weight(2)).unwrap();
    assert_eq!(merged.entry_count(shop.at(4096)), Some(1200));
    assert_eq!(merged.call_targets(shop.at(4134)).unwrap().others, share(30, 900));
    assert_eq!(merged.deoptimizations(shop.at(4096)).unwrap()["side exit"], 9);
    assert_eq!(merged[shop].loops()[&4096].paths[&vec![4096, 4112, 4136]].count, 30);
    assert_eq!(merged.sample_count(cart.at(8196)), Some(21));
    assert_eq!(merged.contexts().next().unwrap().2, 600);
    assert_eq!((merged.duration, merged.duty_cycle), (Some(Duration::from_secs(20)), Some(0.05)));
    merged.merge(&original, weight(u64::MAX)).unwrap();
    assert_eq!((merged.execution_count(shop.at(4096)), merged.summary().total), (Some(u64::MAX), u64::MAX));
    assert!(matches!(merged.merge(&Profile::new(Kind::Sampled), weight(1)), Err(Error::KindMismatch(..))));
}

#[test]
fn merging_keeps_builds_apart_and_matches_the_rest() {
    let (mut merged, shop, cart) = sample();
    let mut other = Profile::new(Kind::Instrumented);
    let moved = other.add_module("bb02", "/opt/libcart.so");
    let rebuilt = other.add_module("cc03", "/usr/bin/shop");
    other[moved].add_function(8192, Function::counted(8208));
    other[moved].add_block(8200..8208, 5);
    other[rebuilt].add_block(4096..4112, 1);
    other.add_stack(&[moved.at(8196)], 1);
    merged.merge(&other, weight(1)).unwrap();
    assert_eq!(merged.modules().count(), 3);
    assert_eq!(merged.execution_count(shop.at(4096)), Some(410));
    assert_eq!([8199, 8200].map(|at| merged.execution_count(cart.at(at))), [Some(200), Some(205)]);
    assert_eq!(merged.sample_count(cart.at(8196)), Some(8));
}

#[test]
fn a_zero_is_unknown_once_an_input_did_not_count_it() {
    let (counted, shop, _) = sample();
    let mut uncounted = Profile::new(Kind::Instrumented);
    uncounted.add_module("aa01", "/usr/bin/shop");
    for (mut merged, other) in [(counted.clone(), &uncounted), (uncounted.clone(), &counted)] {
        merged.merge(other, weight(1)).unwrap();
        assert!(matches!(merged[shop].functions()[&4096].coverage, Coverage::Partial(_)));
        assert_eq!([4096, 4168].map(|at| merged.execution_count(shop.at(at))), [Some(410), None]);
        assert_eq!(merged.has_thrown(shop.at(4140)), None);
    }
}

#[test]
fn a_process_without_an_attach_has_no_live_profile() {
    assert!(matches!(Live::open(std::process::id()), Err(Error::NotAttached(_))));
}
