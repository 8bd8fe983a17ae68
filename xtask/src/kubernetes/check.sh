#!/bin/bash
# Usage: isolate.sh FILE... -- ./check.sh
# Takes the chart through its life, beside two pods that run the same program.
set -Eeuo pipefail
# shellcheck source=xtask/src/kubernetes/cluster.sh
source cluster.sh

explain_failure() {
    echo "check.sh: line $1 failed: $2" >&2
    tail -n 6 logs/* | cut -c 1-400 >&2
    kubectl get --all-namespaces pods >&2 || true
    tail -n 40 /var/log/pods/*/*/*.log >&2
    exit 1
}
trap '((BASH_SUBSHELL > 0)) || explain_failure $LINENO "$BASH_COMMAND"' ERR

# Usage: deploy HELM_ARGUMENT...
deploy() {
    helm upgrade --install reopt reopt-*.tgz --namespace reopt --values values.yaml "$@" >>logs/helm
    await_rollout
}

await_rollout() {
    await "the agent is rolled out" kubectl --namespace reopt rollout status daemonset/reopt --timeout 1s
}

# Usage: run_pod NAME. It ends at the first wrong answer, and counts the right ones.
run_pod() {
    local query='with recursive n(i) as (select 1 union all select i + 1 from n where i < 1000) select sum(i) from n;'
    # shellcheck disable=SC2016
    local judge='$0 != 500500 { exit 1 } { printf "." >"/tmp/answers"; fflush() }'
    kubectl --namespace shop run "$1" --image $workload_image --restart Never --labels "app=$1" --overrides '{"spec": {
        "terminationGracePeriodSeconds": 0,
        "securityContext": {"runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}}}}' \
        -- sh -c "yes '$query' | sqlite3 | awk '$judge'"
    await "the pod $1 runs" pid_in shop "$1" sqlite3
}

# Usage: pid_in NAMESPACE APP PROGRAM. The oldest such process in the container, as the runtime lists them.
pid_in() {
    local id pid
    id=$(kubectl --namespace "$1" get pods --output json |
        jq -er --arg app "$2" '.items[] | select(.metadata.name | startswith($app)) | .status.containerStatuses[0].containerID')
    for pid in $(ctr --namespace k8s.io tasks ps "${id#*://}" | awk 'NR > 1 { print $1 }' | sort -n); do
        if [ "$(cat "/proc/$pid/comm")" = "$3" ]; then echo "$pid" && return; fi
    done
    return 1
}

# A digest of every byte of code that the process has mapped from its files.
text_of() {
    local start end
    awk '$2 ~ /x/ && $6 ~ /^\/(usr|lib)/ { sub("-", " ", $1); print $1 }' "/proc/$1/maps" | while read -r start end; do
        dd if="/proc/$1/mem" bs=4096 skip=$((0x$start / 4096)) count=$(((0x$end - 0x$start) / 4096)) status=none
    done | sha256sum
}

is_restored() { [ "$(text_of "$1")" = "$original" ]; }
is_patched() { [ -e "/proc/$1" ] && ! is_restored "$1"; }
answers_of() { stat --format %s "/proc/$1/root/tmp/answers"; }
has_answered() { (($(answers_of "$1") > $2)); }
works() { await "process $1 goes on giving right answers" has_answered "$1" $(($(answers_of "$1") + 200)); }
has_logged() { grep -qF "\"event\":\"$1\"" /var/log/pods/reopt_*/agent/"$2".log; }

# Usage: holds QUERY. Prometheus finds a series.
holds() {
    curl --silent --fail 127.0.0.1:9090/api/v1/query --data-urlencode "query=$1" | jq -e '.data.result[0]' >logs/series
}

await_optimized() {
    await "the pod $1 is optimized" \
        holds "reopt_container_processes{namespace='shop', pod='$1', container='$1', phase='optimized'}"
    await "its code is patched" is_patched "$2"
}

neighbour_is_untouched() {
    is_restored "$plain"
    [ "$(awk '$2 ~ /x/' "/proc/$plain/maps")" = "$plain_maps" ]
}

echo "== A cluster"
prepare_node
start_control_plane
start_node
import reopt-*.oci.tar images.invalid/reopt
kubectl create namespace shop
kubectl create namespace reopt
await "pods can be made" kubectl --namespace shop get serviceaccount default
run_pod wanted
run_pod plain
kubectl --namespace shop annotate pod wanted reopt/optimize=true
wanted=$(pid_in shop wanted sqlite3)
plain=$(pid_in shop plain sqlite3)
works "$wanted"
works "$plain"
original=$(text_of "$wanted")
plain_maps=$(awk '$2 ~ /x/' "/proc/$plain/maps")
[ "$original" != "$(sha256sum </dev/null)" ]

echo "== The chart's defaults"
# This machine has no CPU to spare.
cat >values.yaml <<END
image: {repository: images.invalid/reopt, pullPolicy: Never}
limits: {max_pause: 2s, max_overhead: 100%, max_processes: 100}
minReadySeconds: 0
END
helm lint --strict reopt-*.tgz --values values.yaml
if helm template reopt reopt-*.tgz --values values.yaml --set 'rules[0].namspace=shop' &>logs/helm; then false; fi
grep -q namspace logs/helm
deploy
await "the annotated pod is patched" is_patched "$wanted"
neighbour_is_untouched
[ -z "$(nsenter --target "$(pid_in reopt reopt reopt)" --net ss --no-header --listening --tcp)" ]
[ "$(stat --format %a /run/reopt /var/lib/reopt/store | sort -u)" = 700 ]
rights() { kubectl auth can-i --list --as "system:serviceaccount:reopt:$1" | tr -s ' ' | sort; }
[ "$(comm -23 <(rights reopt) <(rights default))" = "pods [] [] [list watch]" ]
kubectl --namespace reopt exec daemonset/reopt -- reopt agent --check | tee checked
grep -qE "^ +$wanted sqlite3" checked
if grep -E "^ +$plain " checked; then false; fi

echo "== Prometheus"
echo 'metrics: {enabled: true}' >>values.yaml
deploy
kubectl --namespace reopt get configmap reopt-alerts --output 'jsonpath={.data.alerts\.yml}' >alerts.yml
cat >prometheus.yml <<END
global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [alerts.yml]
scrape_configs:
  - job_name: reopt
    kubernetes_sd_configs: [{role: pod, kubeconfig_file: kubeconfig}]
    relabel_configs:
      - {action: keep, source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_name], regex: reopt}
      - {target_label: instance, source_labels: [__meta_kubernetes_pod_node_name]}
END
start prometheus --config.file prometheus.yml --storage.tsdb.path /tmp/prometheus --web.listen-address 127.0.0.1:9090
await_optimized wanted "$wanted"
await "most of its time is in optimized code" holds "reopt_cache_share_ratio{instance='$node', name='sqlite3'} > 0.5"
works "$wanted"
neighbour_is_untouched
holds 'absent(reopt_container_processes{pod="plain"})'
# shellcheck disable=SC2016
kubectl --namespace reopt get configmap reopt-dashboard --output 'jsonpath={.data.reopt\.json}' |
    jq -er '.panels[].targets[].expr | gsub("\\$(node|namespace)"; ".*")' >queries
while read -r query; do await "the dashboard has data for $query" holds "$query"; done <queries

echo "== A pod changes its mind"
kubectl --namespace shop annotate pod wanted reopt/optimize-
await "it is let go of" holds 'absent(reopt_container_processes{pod="wanted"})'
is_restored "$wanted"
kubectl --namespace shop annotate pod wanted reopt/optimize=true
await_optimized wanted "$wanted"

echo "== No API server"
agent=$(pid_in reopt reopt reopt)
restorations() { grep -c "\"event\":\"restored\".*\"pid\":$wanted," /var/log/pods/reopt_*/agent/0.log; }
before=$(restorations)
kill -KILL "$api_server"
await "the alert is pending" holds 'ALERTS{alertname="ReoptPodsStale"}'
await "the agent has gone on for a while" holds 'min_over_time(reopt_pods_stale[10s]) == 1'
holds 'reopt_container_processes{pod="wanted"}'
[ "$(restorations)" = "$before" ]
await "the pod is still patched" is_patched "$wanted"
neighbour_is_untouched

echo "== kill -9, a fresh container and the node's kill switch, still with no API server"
# A trial switches the code off at times.
is_held_patched() { kill -STOP "$agent" && { is_patched "$wanted" || { kill -CONT "$agent" && false; }; }; }
await "the agent is stopped with the pod patched" is_held_patched
touch /var/lib/reopt/disabled
kill -KILL "$agent"
await "a fresh container has restored everything" has_logged all_restored 1
is_restored "$wanted"
works "$wanted"
rm /var/lib/reopt/disabled
await "it knows the pods from its predecessor" is_patched "$wanted"
start_api_server
await "it hears of pods again" has_logged pods_listed 1
await_optimized wanted "$wanted"

echo "== The cluster's kill switch"
kubectl --namespace reopt create configmap reopt-kill-switch --from-literal disabled=
await "nothing is changed" holds 'reopt_kill_switch == 1 and reopt_changed_processes == 0'
is_restored "$wanted"
kubectl --namespace reopt delete configmap reopt-kill-switch
await_optimized wanted "$wanted"
neighbour_is_untouched

echo "== Another rule, a rollback and the removal"
deploy --set-json 'rules=[{"namespace": "sh*", "labels": {"app": "plain"}, "container": "plain", "exclude": ["libz*"]}]'
await_optimized plain "$plain"
is_restored "$wanted"
helm rollback reopt --namespace reopt
await_rollout
await_optimized wanted "$wanted"
is_restored "$plain"
helm uninstall reopt --namespace reopt
await "the agent has gone" kubectl --namespace reopt wait --for delete pods --all --timeout 1s
is_restored "$wanted"
works "$wanted"
works "$plain"
echo "== Passed"
