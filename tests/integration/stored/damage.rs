//! Entries and folders that must not be used. The program runs as it would alone, and one line says why.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::Path;
use std::process::Command;

use super::{Store, expected, tool};
use crate::support::{Build, Child, REOPT, Tuning};

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// The first launch that would have used the entry says `why`, and it is built again.
#[track_caller]
fn assert_rebuilt(store: &Store, program: &Path, why: &str) {
    let said = store.launch_until_optimized(program);
    let lines: Vec<&str> = said.lines().filter(|line| line.starts_with("reopt:")).collect();
    assert!(lines.len() == 1 && lines[0].contains(why), "{said}");
    assert!(said.find("from its file").unwrap() < said.find("from a copy").unwrap(), "{said}");
}

#[test]
fn an_entry_that_is_damaged_or_open_to_others_is_dropped_and_rebuilt() {
    type Damage = fn(&Path);
    let kinds: [(Damage, &str); 6] = [
        (|path| edit(path, |bytes| bytes.truncate(bytes.len() / 2)), "truncated or altered"),
        (|path| edit(path, |bytes| bytes[5000] ^= 1), "truncated or altered"),
        (|path| edit(path, |bytes| bytes[16] ^= 1), "another version of reopt or another machine"),
        (|path| fs::set_permissions(path, Permissions::from_mode(0o660)).unwrap(), "another user can write"),
        (|path| chown(path, Some(65534), None).unwrap(), "another user can write"),
        (
            |path| {
                fs::rename(path, path.with_extension("aside"))
                    .and_then(|()| symlink(path.with_extension("aside"), path))
                    .unwrap()
            },
            "symbolic link",
        ),
    ];
    for (damage, why) in kinds {
        let store = Store::learned();
        damage(&store.file("code"));
        assert_rebuilt(&store, &tool(), why);
    }
}

#[test]
fn code_for_a_file_that_was_edited_under_the_same_build_id_is_dropped_and_a_copy_of_the_file_keeps_it() {
    let (store, folder) = (Store::learned(), tempfile::tempdir().unwrap());
    let copy = folder.path().join("tool");
    // Our own descriptor could be inherited by another test's child, and keep the file from being run.
    assert!(Command::new("cp").args([&tool(), &copy]).status().unwrap().success());
    assert!(!store.launch_until_optimized(&copy).contains("reopt:"));
    assert!(Command::new("sed").args(["-i", "s/%s is false/%s is wrong/"]).arg(&copy).status().unwrap().success());
    assert_rebuilt(&store, &copy, "tool has changed since its code was stored");
}

#[test]
fn a_launch_with_another_library_runs_its_own_code() {
    let (store, library) = (Store::learned(), Build::new("attach/library.c").library("libextra.so"));
    let script = r#"for _ in $(seq 7); do LD_PRELOAD="$1" "$0" 500; done"#;
    let outcome = Child::spawn(store.command("-v").args(["sh", "-c", script]).args([tool(), library])).finish();
    assert_eq!(outcome.stdout, expected().repeat(7));
    assert!(
        outcome.stderr.contains("also loaded libextra.so") && !outcome.stderr.contains("from a copy"),
        "{outcome:?}"
    );
}

#[test]
fn no_code_comes_from_a_folder_that_others_can_write_to_or_that_is_a_link() {
    let (store, beside) = (Store::learned(), tempfile::tempdir().unwrap());
    let link = beside.path().join("link");
    symlink(store.path(), &link).unwrap();
    let assert_refused = |folder: String, why: &str| {
        let mut command = Tuning::Short.reopt(&format!("run --children --store {folder} --"));
        let outcome = Child::spawn(command.arg(tool()).arg("100")).finish().success();
        assert_eq!((&outcome.stdout[..], outcome.stderr.lines().count()), (expected(), 2), "{outcome:?}");
        assert!(outcome.stderr.contains(why) && outcome.stderr.contains("from its file"), "{outcome:?}");
    };
    assert_refused(format!("{}/", link.display()), "it is a symbolic link");
    assert_refused("/proc/store".into(), "cannot use /proc/store as the store");
    fs::set_permissions(store.path(), Permissions::from_mode(0o777)).unwrap();
    assert_refused(store.path().display().to_string(), "another user can write to it");
}

#[test]
fn a_full_disk_loses_nothing() {
    let (store, disk) = (Store::learned(), tempfile::tempdir().unwrap());
    let script = r#"mount -t tmpfs -o size=8m,mode=700 none "$2"; cp -p "$1"/* "$2"; cat /dev/zero > "$2/rest" 2> /dev/null || true
        "$0" run --children --store "$2" -- sh -c '"$0" 500; "$0" 500; "$0" 500' "$3"; rm "$2/rest"; diff -r "$1" "$2""#;
    let mut command = Tuning::Short.command("unshare");
    command.args(["--mount", "sh", "-ec", script, REOPT]).args([store.path(), disk.path(), &tool()]);
    let outcome = Child::spawn(&mut command).finish().success();
    assert_eq!(outcome.stdout, expected().repeat(3));
    assert_eq!(outcome.stderr.matches("No space left").count(), 1, "{outcome:?}");
}
