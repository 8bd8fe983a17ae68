use std::time::Duration;

use reopt_policy::Tuning;

#[test]
fn a_file_changes_only_what_it_names() {
    let (retry, next_trial) = (Duration::from_millis(250), Duration::from_secs(3));
    assert_eq!(toml::from_str("retry = 0.25\nnext_trial = 3"), Ok(Tuning { retry, next_trial, ..Tuning::default() }));
}

#[test]
fn bad_values_and_unknown_keys_are_rejected() {
    for value in ["0", "-1", "0.00001", "1e8", "nan", "inf", "-inf"] {
        let error = toml::from_str::<Tuning>(&format!("retry = {value}")).unwrap_err();
        assert_eq!(error.message(), "expected from 0.0001 to 10000000 seconds", "{value}");
    }
    for text in ["retry = '1s'", "retry = true", "retry = [1]", "retries = 1"] {
        assert!(toml::from_str::<Tuning>(text).is_err(), "{text}");
    }
}
