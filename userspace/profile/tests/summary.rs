//! Known answers of LLVM's rules for hot and cold.

use reopt_profile::{CallCounts, Cutoff, Function, FunctionCounts, Kind, Profile, Summary, SummaryBuilder};

const HOT: u32 = Summary::HOT;

fn known(kind: Kind, hot_counts: u64) -> Summary {
    let mut summary = Summary::default();
    summary.kind = kind;
    summary.cutoffs = [(10_000, 1000, 1), (990_000, 300, hot_counts), (999_999, 5, hot_counts + 7)]
        .map(|(percentile, min_count, counts)| Cutoff { percentile, min_count, counts })
        .into();
    summary
}

/// Entered 400 times, then a branch weighted 64:4, then a join.
fn diamond() -> FunctionCounts {
    FunctionCounts::new(Some(400), vec![400, 400 * 64 / 68, 400 * 4 / 68, 400], vec![])
}

#[test]
fn counts() {
    let summary = known(Kind::Instrumented, 3);
    let counts = [400, 100, 2];
    assert_eq!(counts.map(|count| summary.is_hot(count)), [true, false, false]);
    assert_eq!(counts.map(|count| summary.is_cold(count)), [false, false, true]);
    for (percentile, hot) in [(990_000, [true, false, false]), (999_999, [true, true, false]), (10_000, [false; 3])] {
        assert_eq!(counts.map(|count| summary.is_hot_at(percentile, count)), hot);
        assert_eq!(counts.map(|count| !summary.is_cold_at(percentile, count)), hot);
    }
}

#[test]
fn blocks_and_functions() {
    let (summary, function) = (known(Kind::Instrumented, 3), diamond());
    let hot: Vec<_> = function.blocks.iter().map(|count| summary.is_hot(*count)).collect();
    assert_eq!(hot, [true, true, false, true]);
    assert!(summary.is_cold_at(990_000, function.blocks[2]) && summary.is_hot_at(999_900, function.blocks[2]));
    assert!(summary.is_function_hot_at(990_000, &function) && !summary.is_function_cold_at(990_000, &function));
    assert!(summary.is_function_cold_at(10_000, &function) && !summary.is_function_hot_at(10_000, &function));
}

#[test]
fn call_sites() {
    let (instrumented, sampled) = (known(Kind::Instrumented, 3), known(Kind::Sampled, 3));
    let unlikely = CallCounts::new(Some(23), Some(400));
    assert!(sampled.is_call_hot_at(HOT, unlikely) && !instrumented.is_call_hot_at(HOT, unlikely));
    let unseen = CallCounts::new(Some(376), None);
    assert!(!sampled.is_call_hot_at(HOT, unseen) && instrumented.is_call_hot_at(HOT, unseen));
    assert!(sampled.is_call_cold_at(Summary::COLD, unseen, &diamond()));
    let dispatcher = FunctionCounts::new(Some(1), vec![1], vec![CallCounts::new(Some(1), Some(200)); 2]);
    assert!(sampled.is_function_hot_at(HOT, &dispatcher) && instrumented.is_function_cold_at(HOT, &dispatcher));
}

#[test]
fn nothing_is_hot_or_cold_without_a_summary_or_an_entry_count() {
    let (none, summary) = (Summary::default(), known(Kind::Instrumented, 3));
    assert!(!none.is_hot(u64::MAX) && !none.is_cold(0) && !SummaryBuilder::new(Kind::Sampled).build().is_hot(0));
    let unknown = FunctionCounts::new(None, vec![400], vec![]);
    assert!(!summary.is_function_hot_at(HOT, &unknown) && !summary.is_function_cold_at(10_000, &unknown));
}

#[test]
fn working_sets() {
    let sizes = |summary: &Summary| (summary.has_large_working_set(), summary.has_huge_working_set());
    let by_count = [12_500, 12_501, 15_000, 15_001].map(|counts| sizes(&known(Kind::Sampled, counts)));
    assert_eq!(by_count, [(false, false), (true, false), (true, false), (true, true)]);
    let mut partial = known(Kind::PartialSampled, 3_102_082);
    partial.partial_ratio = 0.9;
    assert_eq!(sizes(&partial), (true, true));
    partial.partial_ratio = 0.000_000_12;
    assert_eq!(sizes(&partial), (false, false));
}

#[test]
fn code_without_samples_is_cold_unless_the_profile_is_partial() {
    for (kind, cold) in [(Kind::Sampled, true), (Kind::PartialSampled, false)] {
        let mut profile = Profile::new(kind);
        let id = profile.add_module("01", "/bin/a");
        for start in [0x100, 0x200, 0x300] {
            profile[id].add_function(start, Function::unknown(start + 0x100, "sampled only"));
        }
        profile.add_stack(&[id.at(0x110), id.at(0x224)], 900);
        profile.add_stack(&[id.at(0x120), id.at(0x224)], 100);
        let summary = profile.summary();
        assert_eq!((summary.total, summary.counts, summary.functions), (1000, 2, 1));
        let counts = |address| profile.function_counts(id.at(address)).unwrap();
        assert!(summary.is_function_hot_at(HOT, &counts(0x100)) && summary.is_function_hot_at(HOT, &counts(0x200)));
        assert_eq!(summary.is_function_cold_at(Summary::COLD, &counts(0x300)), cold);
    }
}
