//! The agent as a pod runs it, without a cluster. `cargo xtask kubernetes` has one.

use std::fs;
use std::net::TcpListener;

use serde_json::json;

use super::{Agent, Site, rule};
use crate::attach::words;
use crate::support::{Cgroup, REOPT, Reopt, Server, Signal, Tuning, wait_until};

#[test]
fn without_an_api_server_known_pods_are_served_and_unknown_ones_left_alone() {
    let all = Cgroup::new(&format!("kubepods-test-{}", std::process::id()));
    let pod = Cgroup(all.0.join(format!("pod{:032x}", std::process::id())));
    let groups = ["wanted", "unwilling", "unknown"].map(|id| Cgroup(pod.0.join(id)));
    [&pod].into_iter().chain(&groups).for_each(|group| fs::create_dir(&group.0).unwrap());
    let targets = [words(), words(), words()];
    groups.iter().zip(&targets).for_each(|(group, target)| group.add(target.process()));
    let site = Site::new(
        "optimize",
        &format!("[[match]]\nannotations = {{ fast = 'no' }}\nmode = 'off'\n[[match]]\ncgroup = {:?}\n", pod.0),
    );
    site.assert_start_fails("NODE_NAME");

    // What an earlier agent has heard.
    let container = |pod: &str, fast: &str| json!({"namespace": "shop", "pod": pod, "name": "main", "labels": {}, "annotations": {"fast": fast}});
    let node = format!("node-{}", std::process::id());
    let known = reopt_controller::state_folder().unwrap().join(format!("{node}.pods"));
    fs::write(&known, json!({"wanted": container("a", "yes"), "unwilling": container("b", "no")}).to_string()).unwrap();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let kubeconfig = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", silent.local_addr().unwrap())}}],
    });
    fs::write(site.path("kubeconfig"), kubeconfig.to_string()).unwrap();
    let mut command = Tuning::Short.reopt(&format!("agent --config {}", site.path("agent.toml").display()));
    command.env("NODE_NAME", node).env("KUBECONFIG", site.path("kubeconfig"));
    // As on many hosts, there is a proxy for other servers.
    command.env("HTTPS_PROXY", "http://127.0.0.1:1").env("NO_PROXY", "127.0.0.1");
    let mut agent = Agent::started(Reopt::spawn(&mut command));
    drop(silent);
    agent.event("pods_stale");

    let [wanted, unwilling, unknown] = targets.each_ref().map(|target| target.process());
    wanted.wait_until_patched();
    let series = r#"reopt_container_processes{namespace="shop",pod="a",container="main",build_id="#;
    wait_until("the pod's series", || agent.metric(series) == Some(1.0));
    assert_eq!((agent.metric("reopt_pods_stale"), agent.metric("reopt_changed_processes")), (Some(1.0), Some(1.0)));
    agent.stop();
    fs::remove_file(known).unwrap();
    wanted.assert_text_is_original();
    unwilling.assert_untouched();
    unknown.assert_untouched();
}

#[test]
fn in_a_network_of_its_own_it_still_hears_of_every_crash() {
    let mut server = Server::start();
    let site = Site::new("optimize", &rule(&server));
    server.child("busy");
    let mut command = Tuning::Short.command("unshare");
    // This test stands in for the node's first process, which it has not started.
    let script = r#"mount --bind /proc/$PPID/ns /proc/1/ns && ip link set lo up && exec "$0" "$@""#;
    command.args(["--net", "--mount", "sh", "-c", script, REOPT, "agent", "--config"]);
    let mut reopt = Reopt::spawn(command.arg(site.path("agent.toml")));
    while !reopt.progress("\"event\":\"optimized\"").contains(&format!("\"pid\":{},", server.parent().0)) {}
    let victim = server.child("crash");
    assert!(reopt.progress("\"event\":\"crashed\"").contains(&format!("\"pid\":{},", victim.0)));
    reopt.signal(Signal::SIGTERM);
    assert!(!reopt.finish().success().stderr.contains("process events are not available"));
    server.finish();
}
