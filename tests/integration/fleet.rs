//! The playbooks over real sshd, on three hosts of which one is down, and Prometheus on the agent's metrics.

mod network;

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use self::network::{Network, beside, checkout, run, unpacked};
use crate::support::{Build, Child, Outcome, REOPT, Target, wait_until};

const CONFIG: &str = r#"version = 1
[metrics]
listen = "127.0.0.1:19464"
[[match]]
name = "service"
"#;

/// Ansible's status for a run in which a host was unreachable and none of the others failed.
#[track_caller]
fn assert_only_the_down_host_is_missed(outcome: &Outcome) {
    assert!(outcome.stdout.contains("Going on without: a-down\""));
    assert_eq!((outcome.status.code(), outcome.stdout.matches("failed=0").count()), (Some(4), 3));
}

fn build_id(program: &Path) -> String {
    let notes = run(Command::new("readelf").arg("-n").arg(program));
    notes.split_once("Build ID: ").unwrap().1.lines().next().unwrap().to_owned()
}

fn is_optimized(host: &mut Target) -> bool {
    let status = host.ask("reopt status");
    status.contains(" optimized ") && status.contains(" service ")
}

#[test]
fn install_profile_roll_out_and_roll_back() {
    let mut network = Network::new();
    let folder = network.folder.path().to_owned();
    let builds =
        [1, 2].map(|build| Build::new("fleet/service.c").flags(&format!("-g -DBUILD={build}")).unstripped().program());
    fs::create_dir(folder.join("newer")).unwrap();
    fs::copy(&builds[1], folder.join("newer/service")).unwrap();
    run(Command::new("strip").args([REOPT, "-o"]).arg(folder.join("reopt")));
    let mut build_deb = Command::new(checkout().join("packaging/build-deb.sh"));
    let deb = run(build_deb.args(["reopt", "."]).current_dir(&folder).env("DPKG_DEB_COMPRESSOR_TYPE", "none"));

    // The host that is down sorts first, where it would be the canary.
    let _down = network.add_host("a-down", "reopt_package=reopt", &[]);
    let mut canary = network.add_host("b-canary", "reopt_package=reopt", &[&builds[0]]);
    let mut other =
        network.add_host("c-other", &format!("reopt_package={}", deb.trim()), &[&builds[0], Path::new("newer")]);
    for host in [&mut canary, &mut other] {
        assert_eq!(host.ask("/usr/sbin/sshd -f $PWD/sshd_config && serve ./service"), "");
    }

    assert_only_the_down_host_is_missed(&network.play("install.yml", json!({})));
    assert_eq!(
        [&mut canary, &mut other].map(|host| host.ask("command -v reopt")),
        ["/usr/local/bin/reopt ", "/usr/bin/reopt "]
    );

    assert_eq!(other.ask("serve newer/service"), "");
    profile(&network, builds.map(|program| build_id(&program)));
    assert_eq!(other.ask("kill $!"), "");

    fs::write(folder.join("agent.toml"), CONFIG).unwrap();
    let _prometheus = start_prometheus(&canary, &folder);
    an_unhealthy_canary_stops_the_rollout(&network, &mut canary, &mut other);
    let lenient = json!({"reopt_config": "agent.toml", "reopt_soak_seconds": 0, "reopt_min_speedup": 0});
    assert_only_the_down_host_is_missed(&network.play("rollout.yml", lenient));
    for host in [&mut canary, &mut other] {
        wait_until("the agent to optimize the service", || is_optimized(host));
    }
    prometheus_has_scraped(&canary);

    assert_only_the_down_host_is_missed(&network.play("rollback.yml", json!({})));
    for host in [&mut canary, &mut other] {
        assert!(
            host.ask("reopt detach -p $(cut -d ' ' -f 1 $(grep -l '(service)' /proc/[0-9]*/stat))")
                .contains("no patches")
        );
        assert_eq!(host.ask("wc -l <output-1"), "9 ", "each seed must have had one result");
    }
}

fn profile(network: &Network, [common, newer]: [String; 2]) {
    let variables = json!({"reopt_name": "service", "reopt_seconds": 2, "reopt_local_program": REOPT});
    assert_only_the_down_host_is_missed(&network.play("profile.yml", variables));
    let read = |name: &str| fs::read_to_string(network.folder.path().join("reopt-profiles").join(name)).unwrap();
    let summary = read("summary.txt");
    for line in
        ["unreachable: a-down".into(), format!("build {common}: b-canary, c-other"), format!("build {newer}: c-other")]
    {
        assert!(summary.lines().any(|found| found == line), "{summary}");
    }
    let merged = read(&format!("{common}/merged.profile"));
    let header: serde_json::Value = serde_json::from_str(merged.lines().next().unwrap()).unwrap();
    assert!(header["duration_ns"].as_u64() > Some(3_000_000_000) && !merged.contains(&newer), "{header}");
    assert!(read(&format!("{common}/report.html")).contains("churn"));
}

fn an_unhealthy_canary_stops_the_rollout(network: &Network, canary: &mut Target, other: &mut Target) {
    let (content, touched) = ("cksum /etc/reopt/agent.toml", "stat -c %z /etc/reopt/agent.toml");
    let before = [canary.ask(content), other.ask(touched)];
    let health = "! reopt status | grep service";
    let outcome = network.play("rollout.yml", json!({"reopt_config": "agent.toml", "reopt_health_command": health}));
    assert!(outcome.stdout.contains("Stopped at b-canary, which has its previous configuration again: the health"));
    assert!(!outcome.status.success());
    assert_eq!([canary.ask(content), other.ask(touched)], before);
    wait_until("the agent to let go", || !canary.ask("reopt status").contains("service"));
}

fn start_prometheus(host: &Target, folder: &Path) -> Child {
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [checkout().join("scripts/prometheus/alerts.yml")],
        "scrape_configs": [{"job_name": "reopt", "static_configs": [{"targets": ["127.0.0.1:19464"]}]}],
    });
    fs::write(folder.join("prometheus.yml"), config.to_string()).unwrap();
    let flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=series", "--web.listen-address=127.0.0.1:9090"];
    let program = unpacked("prometheus").join("usr/bin/prometheus");
    Child::spawn(beside(host.pid()).arg(program).args(flags).current_dir(folder))
}

fn prometheus_has_scraped(host: &Target) {
    let program = unpacked("prometheus").join("usr/bin/promtool");
    let query = |expression: &str| {
        let mut promtool = beside(host.pid());
        promtool.arg(&program).args(["query", "instant", "http://127.0.0.1:9090", expression]);
        Child::spawn(&mut promtool).finish().stdout
    };
    wait_until("a scrape of the optimized service", || {
        std::thread::sleep(std::time::Duration::from_millis(300));
        query(r#"reopt_cache_share_ratio{name="service"} > 0"#).contains("=>")
    });
    // A rule about a metric that the agent lacks would never fire. A speed-up is absent until it has been measured.
    let (series, rules) = (query(r#"{job="reopt"}"#), include_str!("../../scripts/prometheus/alerts.yml"));
    let words = rules.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    for metric in words.filter(|word| word.starts_with("reopt_") && *word != "reopt_speedup_ratio") {
        assert!(series.contains(&format!("{metric}{{")), "no {metric} in {series}");
    }
}

#[test]
fn each_alert_fires_when_it_should() {
    let mut promtool = Command::new(unpacked("prometheus").join("usr/bin/promtool"));
    run(promtool.args(["test", "rules", "alerts_test.yml"]).current_dir(checkout().join("scripts/prometheus")));
}

#[test]
fn the_gate_judges_speed_ups_and_crashes() {
    let mut python = Command::new("python3");
    run(python
        .arg("-B")
        .arg(checkout().join("tests/programs/fleet/gate_test.py"))
        .env("PYTHONPATH", checkout().join("scripts/fleet/roles/reopt/files")));
}
