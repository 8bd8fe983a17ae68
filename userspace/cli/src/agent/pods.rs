//! The agent's knowledge of its node's pods. It outlasts the API server, and through a file the agent too.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use reopt_controller::family::{self, Containers, ContainersById, Family};
use reopt_process::Facts;

use super::api_server::ApiServer;
use super::background::Background;
use super::log::{self, Level};

const NODE_VARIABLE: &str = "NODE_NAME";
const FIRST_ANSWER_TIME: Duration = Duration::from_secs(3);
const SHORTEST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(16);

pub struct Pods {
    containers: Containers,
    /// Those that the family has been told of.
    told: Arc<ContainersById>,
    /// The container of each member, by process ID and start time.
    homes: HashMap<(i32, u64), Option<String>>,
    is_stale: Arc<AtomicBool>,
    _thread: Background,
}

/// One build's processes in one container that have the same standing.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Tenants {
    pub namespace: String,
    pub pod: String,
    pub container: String,
    pub build_id: String,
    pub standing: usize,
}

fn node() -> Result<String> {
    let is_valid = |name: &String| {
        !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
    };
    let name = std::env::var(NODE_VARIABLE).ok().filter(is_valid);
    name.with_context(|| format!("a rule for pods needs this node's name in the variable {NODE_VARIABLE}"))
}

/// Asks once.
pub fn list() -> Result<ContainersById> {
    let (node, runtime) = (node()?, tokio::runtime::Builder::new_current_thread().enable_all().build()?);
    let listed = runtime.block_on(async { ApiServer::new(&node).await?.list().await });
    Ok(listed.map_err(|error| anyhow::anyhow!("cannot list the pods of {node}: {error:#}"))?.0)
}

impl Pods {
    /// Keeps `containers` up to date. It waits a little for the API server, and does not fail for want of it.
    pub fn follow(containers: &Containers) -> Result<Self> {
        let node = node()?;
        let file = reopt_controller::state_folder()?.join(format!("{node}.pods"));
        // A damaged file is as good as none.
        containers.set(serde_json::from_slice(&std::fs::read(&file).unwrap_or_default()).unwrap_or_default());
        let (is_stale, (answered, answer)) = (Arc::new(AtomicBool::new(true)), mpsc::sync_channel(1));
        let watcher = Watcher { containers: containers.clone(), file, is_stale: Arc::clone(&is_stale), answered };
        let thread =
            Background::start("pods", async { ApiServer::new(&node).await.map(|server| watcher.run(server)) })?;
        let _ = answer.recv_timeout(FIRST_ANSWER_TIME);
        Ok(Self {
            containers: containers.clone(),
            told: Arc::default(),
            homes: HashMap::new(),
            is_stale,
            _thread: thread,
        })
    }

    /// Has the family look at every process again if a pod has changed.
    pub fn tell(&mut self, family: &mut Family) {
        let now = self.containers.get();
        if !Arc::ptr_eq(&now, &self.told) {
            self.told = now;
            family.match_again();
        }
    }

    /// The API server does not answer.
    pub fn is_stale(&self) -> bool {
        self.is_stale.load(Ordering::Relaxed)
    }

    /// Counts the family's members that are in pods.
    pub fn tenants(&mut self, family: &Family) -> BTreeMap<Tenants, usize> {
        let (mut before, mut counts) = (std::mem::take(&mut self.homes), BTreeMap::new());
        for (facts @ &Facts { pid, start_ticks, .. }, build_id, standing) in family.members() {
            let id = before.remove(&(pid, start_ticks)).unwrap_or_else(|| family::container_id(&facts.cgroups()));
            if let Some(found) = id.as_ref().and_then(|id| self.told.get(id)) {
                let [namespace, pod, container] = [&found.namespace, &found.pod, &found.name].map(String::clone);
                *counts
                    .entry(Tenants { namespace, pod, container, build_id: build_id.into(), standing })
                    .or_default() += 1;
            }
            self.homes.insert((pid, start_ticks), id);
        }
        counts
    }
}

struct Watcher {
    containers: Containers,
    file: PathBuf,
    is_stale: Arc<AtomicBool>,
    /// Hears of the first list or failure.
    answered: mpsc::SyncSender<()>,
}

impl Watcher {
    async fn run(self, server: ApiServer) {
        let (mut retry, mut has_complained) = (SHORTEST_RETRY, false);
        loop {
            let began = std::time::Instant::now();
            let outcome = server.follow(|containers| self.hear(containers)).await;
            if let Err(error) = outcome {
                if !self.is_stale.swap(true, Ordering::Relaxed) || !has_complained {
                    log::write(Level::Warning, "pods_stale", &format!("{error:#}; going on with the known pods"));
                }
                has_complained = true;
            }
            let _ = self.answered.try_send(());
            retry = if began.elapsed() > 2 * LONGEST_RETRY { SHORTEST_RETRY } else { LONGEST_RETRY.min(2 * retry) };
            tokio::time::sleep(retry).await;
        }
    }

    fn hear(&self, containers: &ContainersById) {
        if *self.containers.get() != *containers {
            self.containers.set(containers.clone());
            if let Err(error) = save(&self.file, containers) {
                log::write(Level::Warning, "note", &format!("cannot write {}: {error}", self.file.display()));
            }
        }
        if self.is_stale.swap(false, Ordering::Relaxed) {
            let count = crate::units::count(containers.len(), "container");
            log::write(Level::Info, "pods_listed", &format!("this node has {count}"));
        }
        let _ = self.answered.try_send(());
    }
}

fn save(file: &Path, containers: &ContainersById) -> std::io::Result<()> {
    let draft = file.with_extension("draft");
    std::fs::write(&draft, serde_json::to_vec(containers)?).and_then(|()| std::fs::rename(&draft, file))
}
