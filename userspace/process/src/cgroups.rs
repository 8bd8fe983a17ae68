//! The control groups that a process is in, as we see them and as the host does.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// A process's place in one hierarchy.
#[derive(Clone, Debug, Default)]
pub struct Membership {
    /// Separated by commas, and none in version 2.
    pub controllers: String,
    /// From the root of our cgroup namespace, which it may leave by `..`.
    pub path: PathBuf,
}

/// Where our cgroup namespace starts in each hierarchy of the first process's, if that is another and we may look.
static ROOTS: LazyLock<Vec<Membership>> =
    LazyLock::new(|| std::thread::spawn(roots).join().ok().flatten().unwrap_or_default());

/// Moves the calling thread into the other namespace for good.
fn roots() -> Option<Vec<Membership>> {
    let (theirs, ours) = (File::open("/proc/1/ns/cgroup").ok()?, fs::metadata("/proc/self/ns/cgroup").ok()?);
    let inside = memberships("thread-self");
    (theirs.metadata().ok()?.ino() != ours.ino()).then_some(())?;
    move_into_link_name_space(std::os::fd::AsFd::as_fd(&theirs), Some(LinkNameSpaceType::ControlGroup)).ok()?;
    let root = |(inside, outside): (Membership, Membership)| {
        let names = inside.path.components().skip(1).map(|part| matches!(part, Component::Normal(_)).then_some(()));
        let depth = names.collect::<Option<Vec<()>>>()?.len();
        Some(Membership { path: outside.path.ancestors().nth(depth)?.into(), ..outside })
    };
    Some(inside.into_iter().zip(memberships("thread-self")).filter_map(root).collect())
}

pub(crate) fn memberships(task: impl std::fmt::Display) -> Vec<Membership> {
    let text = fs::read(format!("/proc/{task}/cgroup")).unwrap_or_default();
    let parse = |line: &[u8]| {
        let mut fields = line.splitn(3, |&byte| byte == b':').skip(1);
        let controllers = String::from_utf8_lossy(fields.next()?).into_owned();
        Some(Membership { controllers, path: OsStr::from_bytes(fields.next()?).into() })
    };
    text.split(|&byte| byte == b'\n').filter_map(parse).collect()
}

impl Membership {
    /// The same as `path`, unless we are in a container that sees the host's processes.
    pub fn path_on_host(&self) -> PathBuf {
        let Some(root) = ROOTS.iter().find(|root| root.controllers == self.controllers) else {
            return self.path.clone();
        };
        let mut path = root.path.clone();
        for part in self.path.components().skip(1) {
            if part == Component::ParentDir { _ = path.pop() } else { path.push(Path::new(&part)) }
        }
        path
    }
}
