//! Listing and watching one node's pods at the Kubernetes API server.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::TryStreamExt;
use k8s_openapi::api::core::v1;
use kube::api::{Api, ApiResource, ListParams, NotUsed, Object, WatchEvent, WatchParams};
use reopt_controller::family::{Container, ContainersById};
use serde::Deserialize;

/// Annotations can hold whole manifests, secrets included.
const LONGEST_ANNOTATION: usize = 256;
/// A pod with more labels and annotations stays unknown, so that nobody can make the agent large.
const MOST_KEYS: usize = 256;
const LIST_TIME: Duration = Duration::from_secs(20);
const WATCH_SECONDS: u32 = 120;
const BETWEEN_WATCHES: Duration = Duration::from_secs(1);
/// The answer to a watch from a version that the server has forgotten.
const EXPIRED: u16 = 410;

/// Only what is needed of one, so that a node's pods take little memory.
type Pod = Object<NotUsed, PodStatus>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    container_statuses: Vec<ContainerStatus>,
    init_container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Deserialize)]
struct ContainerStatus {
    name: String,
    /// As `RUNTIME://ID`, once it has started.
    #[serde(rename = "containerID")]
    id: Option<String>,
}

pub struct ApiServer {
    pods: Api<Pod>,
    on_node: String,
}

impl ApiServer {
    /// Only reads the credentials.
    pub async fn new(node: &str) -> Result<Self> {
        let mut config = kube::Config::infer().await.map_err(|error| anyhow!("no Kubernetes credentials: {error}"))?;
        // A server that has vanished ends no watch.
        config.read_timeout = Some(Duration::from_secs(WATCH_SECONDS.into()) + LIST_TIME);
        config.default_retry = false;
        let client = kube::Client::try_from(config)?;
        let pods = Api::all_with(client, &ApiResource::erase::<v1::Pod>(&()));
        Ok(Self { pods, on_node: format!("spec.nodeName={node}") })
    }

    /// Also returns the version to watch from.
    pub async fn list(&self) -> Result<(ContainersById, String)> {
        // The latest version, since an older one could bring back a pod that has opted out.
        let wanted = ListParams::default().fields(&self.on_node);
        let answer = tokio::time::timeout(LIST_TIME, self.pods.list(&wanted)).await;
        let list = answer.map_err(|_| anyhow!("no answer within {LIST_TIME:?}"))??;
        let version = list.metadata.resource_version.unwrap_or_default();
        Ok((list.items.into_iter().flat_map(containers).collect(), version))
    }

    /// Tells of the node's containers, and then of each change. Returns when a new list is needed.
    pub async fn follow(&self, mut tell: impl FnMut(&ContainersById)) -> Result<()> {
        let (mut known, mut version) = self.list().await?;
        tell(&known);
        let wanted = WatchParams::default().fields(&self.on_node).timeout(WATCH_SECONDS);
        loop {
            let mut events = std::pin::pin!(self.pods.watch(&wanted, &version).await?);
            while let Some(event) = events.try_next().await? {
                let (pod, is_deleted) = match event {
                    WatchEvent::Added(pod) | WatchEvent::Modified(pod) => (pod, false),
                    WatchEvent::Deleted(pod) => (pod, true),
                    WatchEvent::Bookmark(mark) => {
                        version = mark.metadata.resource_version;
                        continue;
                    }
                    WatchEvent::Error(status) if status.code == EXPIRED => return Ok(()),
                    WatchEvent::Error(status) => return Err(anyhow!("{}", status.message)),
                };
                version = pod.metadata.resource_version.clone().unwrap_or_default();
                let name = (pod.metadata.namespace.as_ref(), pod.metadata.name.as_ref());
                known.retain(|_, container| (Some(&container.namespace), Some(&container.pod)) != name);
                known.extend(containers(pod).filter(|_| !is_deleted));
                tell(&known);
            }
            tokio::time::sleep(BETWEEN_WATCHES).await;
        }
    }
}

fn containers(Pod { metadata, status, .. }: Pod) -> impl Iterator<Item = (String, Container)> {
    let mut annotations: BTreeMap<String, String> = metadata.annotations.unwrap_or_default();
    annotations.retain(|_, value| value.len() <= LONGEST_ANNOTATION);
    let common = Container {
        namespace: metadata.namespace.unwrap_or_default(),
        pod: metadata.name.unwrap_or_default(),
        name: String::new(),
        labels: metadata.labels.unwrap_or_default(),
        annotations,
    };
    let PodStatus { container_statuses, init_container_statuses } =
        status.filter(|_| common.labels.len() + common.annotations.len() <= MOST_KEYS).unwrap_or_default();
    container_statuses.into_iter().chain(init_container_statuses).filter_map(move |ContainerStatus { name, id }| {
        Some((id?.split_once("://")?.1.to_owned(), Container { name, ..common.clone() }))
    })
}
