//! Which of a program's data is moved onto huge pages, and which programs are left alone.

use std::process::Command;

use crate::support::{Build, Child, Reopt, STEADY_METRIC, Target, Tuning, wait_until};

/// A loaded machine must not end the pass.
const PATIENT: &str = "--max-pause 200ms";

/// The kilobytes in `field` of `smaps`, for the hot, the cold, the sparse, the unwanted and the half freed part.
fn of_parts(target: &mut Target, field: &str) -> Vec<u64> {
    let smaps = std::fs::read_to_string(format!("/proc/{}/smaps", target.pid())).unwrap();
    let value = |start: u64| {
        let mut words = smaps.split_once(&format!("\n{start:x}-")).unwrap().1.split_whitespace();
        words.find(|word| *word == field).and(words.next()).unwrap().parse().unwrap()
    };
    target.ask_numbers("parts").into_iter().map(value).collect()
}

/// The kilobytes that `khugepaged` has moved, if the machine lets it take memory that has not asked for huge pages.
fn moved_by_the_kernel() -> u64 {
    let read = |name| std::fs::read_to_string(format!("/sys/kernel/mm/transparent_hugepage/{name}")).unwrap();
    let pages: u64 = read("khugepaged/pages_collapsed").trim().parse().unwrap();
    if read("enabled").contains("[always]") { pages * 2048 } else { 0 }
}

/// From the part `first` on, no more is on huge pages than the kernel has moved by itself since it had moved `before`.
#[track_caller]
fn assert_left_alone(target: &mut Target, first: usize, before: u64) {
    let huge = of_parts(target, "AnonHugePages:");
    assert!(huge[first..].iter().sum::<u64>() <= moved_by_the_kernel() - before, "{huge:?}");
}

#[test]
fn only_hot_data_that_is_all_there_goes_onto_huge_pages() {
    let before = moved_by_the_kernel();
    let mut target = Target::start(Build::new("data/heap.c").program());
    let resident = of_parts(&mut target, "Rss:");
    let mut reopt = Reopt::attach(target.pid(), PATIENT);
    let note = reopt.progress("huge pages");
    if reopt_process::rehearse_collapse().is_ok() {
        assert!(note.ends_with("MB of its hot data are on huge pages"), "{note}");
        wait_until("all of the hot part to be moved", || of_parts(&mut target, "AnonHugePages:")[0] == 32 << 10);
    } else {
        assert!(note.ends_with("that takes Linux 6.1"), "{note}");
    }
    assert_left_alone(&mut target, 1, before);
    let grown: u64 = of_parts(&mut target, "Rss:").iter().zip(resident).map(|(now, then)| now.abs_diff(then)).sum();
    assert!(grown <= moved_by_the_kernel() - before, "{grown} kB");
    target.finish_unharmed(reopt);
}

#[test]
fn a_program_that_huge_pages_could_harm_is_left_alone() {
    for (flags, habit, why) in [
        ("", "refuses", "it has asked for none"),
        ("", "forks", "snapshots"),
        ("", "forked", "snapshots"),
        ("", "ignores", "snapshots"),
        ("-DWARNS", "", "snapshots"),
    ] {
        let before = moved_by_the_kernel();
        let mut target =
            Target::start_command(Command::new(Build::new("data/heap.c").flags(flags).program()).arg(habit));
        let mut reopt = Reopt::attach(target.pid(), PATIENT);
        let note = reopt.progress("huge pages");
        assert!(note.contains("is not moved") && note.contains(why), "{habit}{flags}: {note}");
        assert_left_alone(&mut target, 0, before);
        reopt.interrupt();
    }
}

#[test]
fn nothing_is_moved_where_the_machine_or_the_user_says_so() {
    let before = moved_by_the_kernel();
    let (mut target, setting) =
        (Target::start(Build::new("data/heap.c").program()), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&setting, "always madvise [never]\n").unwrap();
    let script = r#"mount --bind "$0" /sys/kernel/mm/transparent_hugepage/enabled && exec "$@""#;
    let attach = Tuning::Short.attach_command(target.pid(), PATIENT);
    let mut command = Command::new("unshare");
    command.args(["-m", "sh", "-c", script]).arg(setting.path()).arg(attach.get_program()).args(attach.get_args());
    let mut reopt = Child::spawn(command.envs(attach.get_envs().filter_map(|(name, value)| Some((name, value?)))));
    assert!(reopt.stderr_line("huge pages").ends_with("this machine is set to have none"));
    reopt.signal(crate::support::Signal::SIGINT);
    reopt.finish().success();

    let flags = format!("{PATIENT} --disable-pass huge-data -d 4s");
    let said = Reopt::spawn(Tuning::Short.attach_command(target.pid(), &flags).args(STEADY_METRIC)).finish().success();
    assert!(said.stderr.contains("reopt: optimized") && !said.stderr.contains("huge pages"), "{}", said.stderr);
    assert_left_alone(&mut target, 0, before);
}
