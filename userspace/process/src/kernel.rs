//! The oldest kernel that will do.

use procfs::KernelVersion;

use crate::error::{ProcessError, Result};

/// `MREMAP_DONTUNMAP` works on files, perf events can follow threads alone, and ptrace shows a thread's restartable
/// sequence, all from Linux 5.13. The next release is the first of those that distributions have kept up.
pub const OLDEST_KERNEL: (u8, u8) = (5, 14);

/// `release` is as `uname -r` prints it. One that cannot be read gets the benefit of the doubt.
pub fn is_supported(release: &str) -> bool {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse::<u8>);
    !matches!((numbers.next(), numbers.next()), (Some(Ok(major)), Some(Ok(minor))) if (major, minor) < OLDEST_KERNEL)
}

/// Fails on a kernel that is too old for a process to be changed.
pub fn check() -> Result<()> {
    match KernelVersion::current().map(|found| format!("{}.{}", found.major, found.minor)) {
        Ok(release) if !is_supported(&release) => Err(ProcessError::OldKernel(release)),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_floor_is_5_14() {
        let releases = ["4.18.0-553.el8", "5.13.19", "5.10-rc1", "5.14.0-427.el9", "6.1.0-18-cloud-amd64"];
        assert_eq!(releases.map(super::is_supported), [false, false, false, true, true]);
    }
}
