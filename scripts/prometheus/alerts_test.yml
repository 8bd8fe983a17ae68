---
# promtool test rules alerts_test.yml
# Each alert is silent while its series is healthy, and fires once it is not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="reopt",instance="a"}', values: 1x9 0x30}
    alert_rule_test:
      - {alertname: ReoptAgentDown, eval_time: 9m, exp_alerts: []}
      - alertname: ReoptAgentDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, job: reopt, severity: warning}
            exp_annotations:
              summary: "The agent on a does not answer. Its processes run on, unwatched."
  - interval: 1m
    input_series:
      - {series: 'reopt_target_crashes_total{instance="a"}', values: 0x19 1x20}
    alert_rule_test:
      - {alertname: ReoptTargetCrashed, eval_time: 9m, exp_alerts: []}
      - alertname: ReoptTargetCrashed
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "An optimized process on a died abnormally. See the agent's log."
  - interval: 1m
    input_series:
      - {series: 'reopt_blocked_builds{instance="a"}', values: 0x9 1x30}
    alert_rule_test:
      - {alertname: ReoptBuildBlocked, eval_time: 9m, exp_alerts: []}
      - alertname: ReoptBuildBlocked
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "The agent on a no longer optimizes a build that crashed."
  - interval: 1m
    input_series:
      - {series: 'reopt_speedup_ratio{instance="a",name="db"}', values: 1.3x9 0.9x30}
    alert_rule_test:
      - {alertname: ReoptSlowdown, eval_time: 9m, exp_alerts: []}
      - alertname: ReoptSlowdown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, name: db, severity: warning}
            exp_annotations:
              summary: "db on a measures slower when optimized."
  - interval: 1m
    input_series:
      - {series: 'reopt_rollbacks_total{instance="a"}', values: 0x4 1x14 3x20}
    alert_rule_test:
      - {alertname: ReoptRollbacks, eval_time: 9m, exp_alerts: []}
      - alertname: ReoptRollbacks
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "The agent on a keeps rolling back slower code."
  - interval: 1m
    input_series:
      - {series: 'reopt_cache_share_ratio{instance="a",name="db"}', values: 0.9x9 0.1x30}
    alert_rule_test:
      - {alertname: ReoptCacheUnused, eval_time: 9m, exp_alerts: []}
      - alertname: ReoptCacheUnused
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, name: db, severity: info}
            exp_annotations:
              summary: "db on a spends little time in optimized code."
  - interval: 1m
    input_series:
      - {series: 'reopt_longest_pause_seconds{instance="a"}', values: 0.001x4 0.004x14 0.3x20}
    alert_rule_test:
      - {alertname: ReoptLongPause, eval_time: 9m, exp_alerts: []}
      - alertname: ReoptLongPause
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "A process on a was stopped for over 100 ms."
  - interval: 1m
    input_series:
      - {series: 'reopt_config_valid{instance="a"}', values: 1x9 0x30}
    alert_rule_test:
      - {alertname: ReoptConfigInvalid, eval_time: 9m, exp_alerts: []}
      - alertname: ReoptConfigInvalid
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "The agent on a refused its file, and runs the one before."
  - interval: 1m
    input_series:
      - {series: 'reopt_kill_switch{instance="a"}', values: 0x9 1x30}
    alert_rule_test:
      - {alertname: ReoptKillSwitchSet, eval_time: 9m, exp_alerts: []}
      - alertname: ReoptKillSwitchSet
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: info}
            exp_annotations:
              summary: "The kill switch on a is set, so nothing there is optimized."
  - interval: 1m
    input_series:
      - {series: 'reopt_errors_total{instance="a"}', values: 0x4 1x14 5+5x20}
    alert_rule_test:
      - {alertname: ReoptErrors, eval_time: 9m, exp_alerts: []}
      - alertname: ReoptErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "The agent on a keeps failing. See its log."
  - interval: 1m
    input_series:
      - {series: 'reopt_pods_stale{instance="a"}', values: 0x9 1x30}
    alert_rule_test:
      - {alertname: ReoptPodsStale, eval_time: 9m, exp_alerts: []}
      - alertname: ReoptPodsStale
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "The agent on a cannot list its node's pods, so it sees no change in them."
