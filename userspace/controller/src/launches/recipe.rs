//! Noting how a launch was loaded, and loading its program again in the same way.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};

use reopt_process::{Launched, Process, ProcessError};

use crate::error::{Error, Result};
use crate::patching::images::{self, FileKey};
use crate::stored::program::{Recipe, Sandbox};

/// They say which libraries are loaded, and make the loader run nothing else.
const LOADER_VARIABLES: [&str; 3] = ["LD_LIBRARY_PATH", "LD_PRELOAD", "GLIBC_TUNABLES"];
/// Stands in for root, who owns a container's devices too. No system gives out this number, so no process can trace it.
const NOBODY: u32 = 65535;

fn identity(path: impl AsRef<Path>) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|found| (found.dev(), found.ino()))
}

fn shares(pid: i32, what: &str) -> bool {
    identity(format!("/proc/{pid}/{what}")) == identity(format!("/proc/self/{what}"))
}

/// Whether the process runs as our user, and under our root folder.
fn is_like_us(pid: i32) -> bool {
    let owner = fs::metadata(format!("/proc/{pid}")).map(|found| found.uid());
    owner.ok() == Some(reopt_process::effective_user()) && shares(pid, "root")
}

/// Only root can load what others run.
pub(super) fn may_note(pid: i32) -> bool {
    reopt_process::effective_user() == 0 || is_like_us(pid)
}

/// With its root folder, if the builder will need that. Unless it `is_ours`, as what we have started is, mounts of its own
/// are taken for a sandbox.
pub(super) fn note(process: &Process, file: FileKey, is_ours: bool) -> Option<(Recipe, Option<File>)> {
    let link = |name: &str| format!("/proc/{}/{name}", process.pid());
    let above = fs::read_link(link("root")).ok()?;
    let own = |name: &str| Some(Path::new("/").join(fs::read_link(link(name)).ok()?.strip_prefix(&above).ok()?));
    // The builder is in another folder. A preload with no slash is searched for.
    let (path, folder) = (own("exe")?.into_os_string(), own("cwd").unwrap_or_default());
    let settled = |name: &str, value: OsString| {
        let stays = |path: &[u8]| {
            name == "GLIBC_TUNABLES" || path.starts_with(b"$") || (name == "LD_PRELOAD" && !path.contains(&b'/'))
        };
        let settle = |path: &[u8]| {
            if stays(path) { path.to_vec() } else { folder.join(OsStr::from_bytes(path)).into_os_string().into_vec() }
        };
        let paths = value.as_bytes().split(|&byte| byte == b':' || (byte == b' ' && name == "LD_PRELOAD"));
        (!value.is_empty())
            .then(|| (name.to_owned(), OsString::from_vec(paths.map(settle).collect::<Vec<_>>().join(&b':'))))
    };
    let variables = LOADER_VARIABLES.iter().filter_map(|&name| settled(name, process.variable(name)?)).collect();
    let (mut sandbox, mut root) = (None, None);
    if !is_like_us(process.pid()) || !(is_ours || shares(process.pid(), "ns/mnt")) {
        let (status, folder) = (process.status()?, File::open(link("root")).ok()?);
        sandbox =
            Some(Sandbox { root: identity(reopt_process::path_of(&folder))?, user: status.euid, group: status.egid });
        root = Some(folder);
    }
    Some((Recipe { path, file, variables, sandbox }, root)).filter(|_| process.is_alive())
}

/// Has the loader load it, with every call bound. A sandbox's root folder must be ours, or our working folder.
pub(super) fn load(Recipe { path, file, variables, sandbox }: &Recipe) -> Result<Launched> {
    let failure = |why: &str| Error::State { path: path.into(), source: io::Error::other(why) };
    let mut command = Command::new(path);
    command.env_clear().envs(variables.iter().cloned()).env("LD_BIND_NOW", "1");
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    match *sandbox {
        Some(Sandbox { root, user, group }) => {
            let root = [".", "/"].into_iter().find(|path| identity(path) == Some(root));
            let root = root.ok_or_else(|| failure("its container has gone"))?;
            let (user, group) = if user == 0 { (NOBODY, NOBODY) } else { (user, group) };
            let confined = reopt_process::confine(&mut command, root.as_ref(), user, group);
            confined.map_err(|error| ProcessError::system("confining the program", error))?;
        }
        None if fs::metadata(path).is_ok_and(|it| images::key_of(&it) == *file) => _ = command.current_dir("/"),
        None => return Err(failure("it has been replaced")),
    }
    let mut stand_in = Launched::stand_in(command)?;
    if fs::metadata(format!("/proc/{}/exe", stand_in.pid())).is_ok_and(|it| images::key_of(&it) == *file) {
        return Ok(stand_in);
    }
    stand_in.abandon();
    Err(failure("it has been replaced"))
}
