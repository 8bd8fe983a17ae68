//! Decides from a guest's logs whether its run passed. Only positive proof passes.

use anyhow::{Result, bail, ensure};

/// What `init.sh` prints after the tests, before their exit status.
const EXIT_MARK: &str = "reopt-vm: the tests exited with status ";
/// How the kernel announces its own faults.
const KERNEL_FAULTS: [&str; 3] = ["Kernel panic", "Oops:", "] BUG:"];

pub struct Logs {
    pub kernel: String,
    pub tests: String,
}

pub fn judge(logs: &Logs, expected_tests: usize) -> Result<()> {
    if let Some(line) = logs.kernel.lines().find(|line| KERNEL_FAULTS.iter().any(|fault| line.contains(fault))) {
        bail!("the kernel failed: {}", line.trim());
    }
    let last = |prefix: &str| logs.tests.lines().rev().find_map(|line| line.strip_prefix(prefix));
    let Some(status) = last(EXIT_MARK) else { bail!("the guest stopped without a verdict") };
    ensure!(status == "0", "the tests failed with status {status}");
    let Some(result) = last("test result: ") else { bail!("the tests printed no result") };
    let all_passed = format!("ok. {expected_tests} passed; 0 failed; 0 ignored;");
    ensure!(result.starts_with(&all_passed), "{expected_tests} tests had to pass, but the result is: {result}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSED: &str = "test result: ok. 3 passed; 0 failed; 0 ignored; 0 measured; 2 filtered out\n";
    const EXITED: &str = "reopt-vm: the tests exited with status 0\n";
    const POWERED_OFF: &str = "[ 9.1] reboot: Power down\n";

    fn outcome(kernel: &str, tests: &[&str], expected: usize) -> String {
        let logs = Logs { kernel: kernel.to_owned(), tests: tests.concat() };
        judge(&logs, expected).map_or_else(|error| error.to_string(), |()| "pass".to_owned())
    }

    #[test]
    fn a_complete_run_passes() {
        assert_eq!(outcome(POWERED_OFF, &[PASSED, EXITED], 3), "pass");
    }

    #[test]
    fn a_missing_verdict_fails() {
        assert!(outcome(POWERED_OFF, &[PASSED], 3).contains("without a verdict"));
        assert!(outcome(POWERED_OFF, &[EXITED], 3).contains("no result"));
    }

    #[test]
    fn a_failed_skipped_or_absent_test_fails() {
        assert!(outcome(POWERED_OFF, &[PASSED, &EXITED.replace('0', "101")], 3).contains("status 101"));
        assert!(outcome(POWERED_OFF, &[&PASSED.replace("0 ignored", "1 ignored"), EXITED], 3).contains("1 ignored"));
        assert!(outcome(POWERED_OFF, &[PASSED, EXITED], 4).contains("4 tests had to pass"));
    }

    #[test]
    fn a_kernel_panic_fails_even_after_the_tests_passed() {
        let kernel = "[ 9.0] Kernel panic - not syncing: Fatal exception\n";
        assert!(outcome(kernel, &[PASSED, EXITED], 3).contains("Fatal exception"));
    }
}
