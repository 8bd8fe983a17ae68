//! `reopt top` in tmux.

use std::process::Command;

use super::{nested, run};
use crate::support::{Child, REOPT, Reopt, Target, wait_for, wait_until};

/// A tmux server of our own, with one shell.
struct Terminal {
    folder: tempfile::TempDir,
    _server: Child,
}

impl Terminal {
    fn open() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("socket");
        let _server = Child::spawn(Command::new("tmux").args(["-D", "-f", "/dev/null", "-S"]).arg(&socket));
        wait_until("tmux to listen", || std::os::unix::net::UnixStream::connect(&socket).is_ok());
        let terminal = Self { folder, _server };
        terminal.tmux(&["new-session", "-d", "-x", "100", "-y", "30", "sh"]);
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        run(Command::new("tmux").arg("-S").arg(self.folder.path().join("socket")).args(arguments)).stdout
    }

    fn enter(&self, line: &str) {
        self.tmux(&["send-keys", line, "Enter"]);
    }

    #[track_caller]
    fn wait_for(&self, texts: &[&str]) -> String {
        let screen = || Some(self.tmux(&["capture-pane", "-p"])).filter(|now| texts.iter().all(|t| now.contains(t)));
        wait_for(&format!("{texts:?} on the screen"), screen)
    }

    /// Starts `top` so that the shell says afterwards whether it succeeded and left the terminal's modes as they were.
    fn top(&self, flags: &str) {
        self.enter(&format!("clear; m=$(stty -g); {REOPT} top {flags}; s=$?; [ $m = $(stty -g) ] && echo ended $s"));
    }

    fn assert_top_ended_well(&self) {
        self.wait_for(&["ended 0"]);
        assert_eq!(self.tmux(&["display-message", "-p", "#{alternate_on} #{cursor_flag} #{wrap_flag}"]), "0 1 1\n");
    }
}

#[test]
fn shows_a_process_live_and_gives_the_terminal_back() {
    let (terminal, folder) = (Terminal::open(), tempfile::tempdir().unwrap());
    // The process takes its name from the link, and that name would turn the screen red.
    let program = folder.path().join("a\x1b[31mb");
    std::os::unix::fs::symlink(nested(), &program).unwrap();
    let target = Target::start(program);
    terminal.top(&format!("-p {}", target.pid()));
    terminal.wait_for(&["0 of 0 optimized", "attached to no process"]);
    let reopt = Reopt::settle(target.pid(), "");
    let title = format!(r"a\u{{1b}}[31mb (process {})", target.pid());
    let details = ["speed-up", "time in the cache", "pauses", "deoptimizations", "skipped", "%  inner", "q: quit"];
    terminal.wait_for(
        &[&["1 of 1 optimized", ": 1 process, ", "% CPU, ", &title, "hottest traces"], &details[..]].concat(),
    );

    terminal.tmux(&["resize-window", "-x", "40", "-y", "8"]);
    wait_until("a smaller screen", || terminal.wait_for(&["q: quit", "reopt top"]).lines().count() == 8);
    reopt.interrupt();
    terminal.wait_for(&["0 of 0 optimized"]);
    terminal.tmux(&["send-keys", "Down", "Up", "q"]);
    terminal.assert_top_ended_well();

    terminal.tmux(&["resize-window", "-x", "80", "-y", "24"]);
    Reopt::attach(target.pid(), "--keep").finish().success();
    terminal.top(&format!("-p {}", target.pid()));
    terminal.wait_for(&[" kept ", " SKIPS", "%  inner"]);
    terminal.tmux(&["send-keys", "q"]);
    terminal.assert_top_ended_well();

    terminal.top("");
    terminal.wait_for(&["q: quit"]);
    terminal.tmux(&["send-keys", "C-c"]);
    terminal.assert_top_ended_well();
}

#[test]
fn without_a_terminal_points_to_status() {
    Reopt::run("top").failure("use `reopt status`");
}
