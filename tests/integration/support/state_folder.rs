//! Runs `reopt` in a mount namespace in which its state folder is not the machine's.

use super::{REOPT, Reopt, Tuning};

#[derive(Clone, Copy, Debug)]
pub enum StateFolder {
    /// As in a container that has just started.
    Empty,
    /// With the machine's files in it.
    ReadOnly,
    /// It is missing, and cannot be made.
    Impossible,
}

impl StateFolder {
    /// Like [`Reopt::start`].
    #[track_caller]
    pub fn start(self, arguments: &str) -> Reopt {
        let mount = match self {
            Self::Empty => "mount -t tmpfs none /run",
            Self::ReadOnly => "mount -o bind,ro /run/reopt /run/reopt",
            Self::Impossible => "mount -t tmpfs -o ro none /run",
        };
        let mut command = Tuning::Short.command("unshare");
        command.args(["--mount", "sh", "-c", &format!(r#"{mount} && exec "$0" "$@""#), REOPT]);
        Reopt::spawn(command.args(arguments.split_whitespace()))
    }
}
