//! What a rule's conditions on Kubernetes pods mean, and which container a process is in.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, PoisonError, RwLock};

use reopt_process::Membership;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use super::characters::characters;

/// One container, with the labels and annotations of its pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Container {
    pub namespace: String,
    pub pod: String,
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
}

/// By the runtime's ID.
pub type ContainersById = BTreeMap<String, Container>;

/// This node's containers, as last heard of. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Containers(Arc<RwLock<Arc<ContainersById>>>);

impl Containers {
    pub fn get(&self) -> Arc<ContainersById> {
        Arc::clone(&self.0.read().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn set(&self, containers: ContainersById) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = containers.into();
    }
}

/// A rule stays the same while pods come and go.
impl PartialEq for Containers {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// All that is given must hold. Every value is a pattern.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodCondition {
    pub namespace: Option<String>,
    pub container: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub among: Containers,
}

impl PodCondition {
    pub fn is_empty(&self) -> bool {
        self.namespace.is_none() && self.container.is_none() && self.labels.is_empty() && self.annotations.is_empty()
    }

    /// `None` for a process in a container that has not been heard of, or that cannot be told from its control group.
    pub(super) fn holds(&self, groups: &[Membership]) -> Option<bool> {
        let Some(id) = container_id(groups) else {
            let may_be_in_pod =
                groups.iter().any(|group| characters(group.path_on_host().as_os_str()).contains("kubepods"));
            return (!may_be_in_pod).then_some(false);
        };
        let fits = |pattern: &str, text: &str| WildMatch::new(pattern).matches(text);
        let has_all = |wanted: &BTreeMap<String, String>, found: &BTreeMap<String, String>| {
            wanted.iter().all(|(key, pattern)| found.get(key).is_some_and(|value| fits(pattern, value)))
        };
        self.among.get().get(&id).map(|found| {
            self.namespace.as_deref().is_none_or(|pattern| fits(pattern, &found.namespace))
                && self.container.as_deref().is_none_or(|pattern| fits(pattern, &found.name))
                && has_all(&self.labels, &found.labels)
                && has_all(&self.annotations, &found.annotations)
        })
    }
}

/// As the agent's file has it.
impl fmt::Display for PodCondition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = [("namespace", &self.namespace), ("container", &self.container)];
        let names = names.into_iter().filter_map(|(key, value)| Some(format!("{key} = {:?}", value.as_ref()?)));
        let pairs = [("labels", &self.labels), ("annotations", &self.annotations)]
            .into_iter()
            .flat_map(|(table, pairs)| pairs.iter().map(move |(key, value)| format!("{table}.{key:?} = {value:?}")));
        f.write_str(&names.chain(pairs).collect::<Vec<_>>().join(", "))
    }
}

/// The kubelet names a control group after each pod's UID, and the runtime one below it after each container's ID. What
/// lies further down belongs to that container, and what lies in a unit is that unit's, whatever it is called.
pub fn container_id(groups: &[Membership]) -> Option<String> {
    let is_pod = |part: &&str| {
        let uid = part.trim_end_matches(".slice").rsplit_once("pod").map_or("", |(_, uid)| uid);
        uid.len() >= 32 && uid.bytes().all(|byte| byte.is_ascii_hexdigit() || b"-_".contains(&byte))
    };
    groups.iter().find_map(|group| {
        let path = characters(group.path_on_host().as_os_str());
        // A containerd that does not use systemd takes the kubelet's name for a systemd scope as one folder's.
        let flat =
            ["/system.slice/containerd.service/", "/system.slice/"].into_iter().find_map(|it| path.strip_prefix(it));
        if let Some((pod, id)) = flat.and_then(|rest| rest.split('/').next()?.split_once(":cri-containerd:")) {
            return (pod.starts_with("kubepods") && is_pod(&pod)).then(|| id.to_owned());
        }
        let above = || path.split('/').take_while(|part| !is_pod(part));
        let is_unit = |part: &str| part.ends_with(".service") || part.ends_with(".scope");
        (above().any(|part| part.contains("kubepods")) && !above().any(is_unit)).then_some(())?;
        let name = path.split('/').nth(above().count() + 1)?.trim_end_matches(".scope");
        // CRI-O's monitor of a container, `crio-conmon-ID`, thus gets an ID that no container has.
        let bare = ["cri-containerd-", "crio-", "docker-"].into_iter().find_map(|runtime| name.strip_prefix(runtime));
        Some(bare.unwrap_or(name).to_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "0f6b1c1e-7c1d-4a55-9d3e-2b8f5a6c7d80";

    fn at(path: &str) -> [Membership; 2] {
        ["/", path].map(|path| Membership { controllers: String::new(), path: path.into() })
    }

    #[test]
    fn each_runtimes_control_group_names_its_container() {
        let slice = format!("/kubepods.slice/kubepods-pod{}.slice", UID.replace('-', "_"));
        for path in [
            format!("/kubepods/burstable/pod{UID}/c0ffee"),
            format!("/kubepods/pod{}/c0ffee", UID.replace('-', "")),
            format!("/kubepods/pod{UID}/c0ffee/kubepods/pod{UID}/inner"),
            format!("{slice}/cri-containerd-c0ffee.scope"),
            format!("{slice}/crio-c0ffee.scope/container"),
            format!("{slice}/docker-c0ffee.scope"),
            format!("/system.slice/kubepods-pod{UID}.slice:cri-containerd:c0ffee"),
            format!("/system.slice/containerd.service/kubepods-burstable-pod{UID}.slice:cri-containerd:c0ffee"),
        ] {
            assert_eq!(container_id(&at(&path)).as_deref(), Some("c0ffee"), "{path}");
        }
        assert_ne!(container_id(&at(&format!("{slice}/crio-conmon-c0ffee.scope"))).as_deref(), Some("c0ffee"));
        let forged = [
            format!("/user.slice/user@1000.service/kubepods/pod{UID}/c0ffee"),
            format!("/pod{UID}/c0ffee"),
            format!("/system.slice/shop.service/kubepods-pod{UID}.slice:cri-containerd:c0ffee"),
        ];
        let others = ["/system.slice/docker-c0ffee.scope", "/kubepods/burstable/c0ffee", "/ipod/c0ffee", &slice];
        for path in others.into_iter().chain(forged.iter().map(String::as_str)) {
            assert_eq!(container_id(&at(path)), None, "{path}");
        }
    }

    #[test]
    fn all_conditions_must_hold_and_an_unknown_container_is_undecided() {
        let pair = |key: &str, value: &str| BTreeMap::from([(key.to_owned(), value.to_owned())]);
        let (labels, annotations) = (pair("app", "db"), pair("fast", "true"));
        let found =
            Container { namespace: "shop".into(), pod: "db-0".into(), name: "main".into(), labels, annotations };
        let all = PodCondition {
            namespace: Some("sh*".into()),
            container: Some("main".into()),
            labels: pair("app", "d?"),
            annotations: pair("fast", "true"),
            among: Containers::default(),
        };
        let groups = at(&format!("/kubepods/pod{UID}/c0ffee"));
        assert_eq!((all.holds(&groups), all.holds(&at("/system.slice"))), (None, Some(false)));
        assert_eq!(all.holds(&at("/runtime.service/kubepods.c0ffee")), None);
        all.among.set([("c0ffee".into(), found)].into());
        assert_eq!(all.holds(&groups), Some(true));
        for other in [
            PodCondition { namespace: Some("sho".into()), ..all.clone() },
            PodCondition { container: Some("db-0".into()), ..all.clone() },
            PodCondition { labels: pair("fast", "*"), ..all.clone() },
            PodCondition { annotations: pair("fast", "false"), ..all.clone() },
        ] {
            assert_eq!(other.holds(&groups), Some(false), "{other}");
        }
    }
}
