//! What `--cgroup` and `--unit` mean.

use std::fs;
use std::path::{Component, Path, PathBuf};

use reopt_process::{Facts, Membership};
use wildmatch::WildMatch;

use super::characters::characters;

const MOUNT: &str = "/sys/fs/cgroup";
const SUFFIXES: [&str; 3] = [".service", ".scope", ".slice"];
/// Where systemd looks for a unit's file. The first that has it counts.
const UNIT_FOLDERS: [&str; 7] = [
    "etc/systemd/system",
    "run/systemd/system",
    "run/systemd/generator",
    "usr/local/lib/systemd/system",
    "usr/lib/systemd/system",
    "lib/systemd/system",
    "run/systemd/generator.late",
];
const MOST_ALIASES: usize = 8;

fn parts(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|part| !part.is_empty())
}

/// `wanted` is a path as `/proc/PID/cgroup` shows it here or on the host, or one in a mounted hierarchy.
pub(super) fn is_within(groups: &[Membership], wanted: &str) -> bool {
    let mounted = Path::new(wanted).strip_prefix(MOUNT).ok().and_then(Path::to_str);
    let (folder, rest) = mounted.map_or(("", ""), |path| path.split_once('/').unwrap_or((path, "")));
    let is_mounted_there = |group: &&Membership| match group.controllers.trim_start_matches("name=") {
        "" => folder == "unified" && groups.len() > 1,
        names => folder.split(',').all(|wanted| names.split(',').any(|name| name == wanted)),
    };
    let holds = |group: &Membership, wanted: &str| {
        [&group.path, &group.path_on_host()].map(|path| characters(path.as_os_str())).iter().any(|path| {
            let mut found = parts(path).take_while(|part| *part != "..");
            parts(wanted).all(|pattern| found.next().is_some_and(|part| WildMatch::new(pattern).matches(part)))
        })
    };
    match groups.iter().find(is_mounted_there) {
        Some(group) => holds(group, rest),
        None => groups.iter().any(|group| holds(group, mounted.unwrap_or(wanted))),
    }
}

/// The names of the units that `unit` stands for now. One with no suffix is a service, or any instance of one.
pub(super) fn unit_names(unit: &str) -> Vec<String> {
    let mut names = match SUFFIXES.iter().any(|suffix| unit.ends_with(suffix)) {
        true => vec![unit.to_owned()],
        false => vec![format!("{unit}.service"), format!("{unit}@*.service")],
    };
    // The second is the host's, for an agent in a container.
    for (root, name) in ["/", "/proc/1/root"]
        .into_iter()
        .flat_map(|root| names.clone().into_iter().map(move |it| (root, it)))
        .collect::<Vec<_>>()
    {
        names.extend(std::iter::successors(Some(name), |name| aliased(root.as_ref(), name)).take(MOST_ALIASES));
    }
    names.sort_unstable();
    names.dedup();
    names
}

/// An alias is a link to the file of a unit of the same kind, in one of the unit folders: a link to anywhere else is a unit of
/// its own. That of a template holds for each instance.
fn aliased(root: &Path, name: &str) -> Option<String> {
    let (stem, kind) = name.rsplit_once('.').filter(|_| !name.contains('/'))?;
    let (template, instance) =
        stem.split_once('@').map_or((None, ""), |(it, instance)| (Some(format!("{it}@.{kind}")), instance));
    let files = std::iter::once(name).chain(template.as_deref());
    let mut paths = files.flat_map(|file| UNIT_FOLDERS.map(|folder| root.join(folder).join(file)));
    let target = fs::read_link(paths.find(|path| path.symlink_metadata().is_ok())?).ok()?;
    let folder = || target.parent().into_iter().flat_map(Path::components).filter(|part| *part != Component::CurDir);
    let from_root: PathBuf = folder().skip_while(|part| !matches!(part, Component::Normal(_))).collect();
    if folder().next().is_some() && !UNIT_FOLDERS.iter().any(|known| from_root == Path::new(known)) {
        return None;
    }
    let found = characters(target.file_name()?).replace("@.", &format!("@{instance}."));
    (found != name && found.ends_with(&format!(".{kind}"))).then_some(found)
}

/// Outermost first. systemd names a unit's control group after it, below nothing but slices. What lies within a service or a
/// scope belongs to that, whatever it is called: a user's or a container's own units do.
fn units(groups: &[Membership]) -> Vec<String> {
    let of_one = |group: &Membership| {
        let path = characters(group.path_on_host().as_os_str());
        // Where the host's root cannot be found, the way up to it is left.
        let parts = |path| parts(path).skip_while(|part| *part == "..");
        let count = 1 + parts(&path).take_while(|part| part.ends_with(".slice")).count();
        parts(&path).take(count).map(str::to_owned).collect::<Vec<_>>()
    };
    groups.iter().filter(|group| matches!(&group.controllers[..], "" | "name=systemd")).flat_map(of_one).collect()
}

pub(super) fn is_of_unit(groups: &[Membership], names: &[String]) -> bool {
    units(groups).iter().any(|unit| names.iter().any(|name| WildMatch::new(name).matches(unit)))
}

/// Its service, if it has one.
pub(crate) fn unit_of(facts: &Facts) -> Option<String> {
    units(&facts.cgroups()).into_iter().find(|unit| unit.ends_with(".service"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATH: &str = "/system.slice/system-postgresql.slice/postgresql@15-main.service";

    fn group(controllers: &str, path: &str) -> Membership {
        Membership { controllers: controllers.into(), path: path.into() }
    }

    #[test]
    fn a_cgroup_covers_those_below_it_and_no_namesake() {
        let groups = [group("", PATH)];
        for wanted in ["/system.slice", "system.slice/", "/sys/fs/cgroup/system.slice", "/*/system-post*", PATH] {
            assert!(is_within(&groups, wanted), "{wanted}");
        }
        for wanted in ["/system", "/system-postgresql.slice", &format!("{PATH}/below"), "/sys/fs/cgroup/user.slice"] {
            assert!(!is_within(&groups, wanted), "{wanted}");
        }
    }

    #[test]
    fn a_controllers_folder_stands_for_its_hierarchy() {
        let groups = [group("cpu,cpuacct", "/a"), group("memory", "/b"), group("name=systemd", "/c"), group("", "/d")];
        let holds = |path: &str| is_within(&groups, &format!("{MOUNT}/{path}"));
        assert!(["cpu,cpuacct/a", "cpu/a", "memory/b", "systemd/c", "unified/d"].into_iter().all(holds));
        assert!(!["cpu/b", "memory/a", "unified/c", "pids/a"].into_iter().any(holds));
    }

    #[test]
    fn a_unit_is_known_by_its_whole_name_or_its_template() {
        let holds = |unit: &str| is_of_unit(&[group("", PATH)], &unit_names(unit));
        assert!(
            ["postgresql", "postgresql@15-main", "postgresql@15-main.service", "system.slice"].into_iter().all(holds)
        );
        assert!(!["postgres", "postgresql@15", "system", "postgresql@14-main.service"].into_iter().any(holds));
    }

    #[test]
    fn a_users_or_a_containers_unit_is_another() {
        let holds = |path: &str| is_of_unit(&[group("", path)], &unit_names("db"));
        assert!(holds("/system.slice/db.service/workers") && holds("/../../system.slice/db.service"));
        let user = "/user.slice/user-1000.slice/user@1000.service/app.slice/db.service";
        let containers = ["/machine.slice/libpod-1.scope/system.slice/db.service", "/docker/1/system.slice/db.service"];
        assert!(!holds(user) && !containers.into_iter().any(holds));
    }
}
