---
# Alerts on the metrics of `reopt agent`, scraped by a job named "reopt".
groups:
  - name: reopt
    rules:
      - alert: ReoptAgentDown
        expr: up{job="reopt"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer. Its processes run on, unwatched."
      - alert: ReoptTargetCrashed
        expr: increase(reopt_target_crashes_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "An optimized process on {{ $labels.instance }} died abnormally. See the agent's log."
      - alert: ReoptBuildBlocked
        expr: reopt_blocked_builds > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} no longer optimizes a build that crashed."
      - alert: ReoptSlowdown
        expr: reopt_speedup_ratio < 0.97
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.instance }} measures slower when optimized."
      - alert: ReoptRollbacks
        expr: increase(reopt_rollbacks_total[1h]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} keeps rolling back slower code."
      - alert: ReoptCacheUnused
        expr: reopt_cache_share_ratio < 0.2
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.instance }} spends little time in optimized code."
      - alert: ReoptLongPause
        expr: reopt_longest_pause_seconds > 0.1 and delta(reopt_longest_pause_seconds[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A process on {{ $labels.instance }} was stopped for over 100 ms."
      - alert: ReoptConfigInvalid
        expr: reopt_config_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} refused its file, and runs the one before."
      - alert: ReoptKillSwitchSet
        expr: reopt_kill_switch == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The kill switch on {{ $labels.instance }} is set, so nothing there is optimized."
      - alert: ReoptErrors
        expr: increase(reopt_errors_total[15m]) > 10
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} keeps failing. See its log."
      - alert: ReoptPodsStale
        expr: reopt_pods_stale == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} cannot list its node's pods, so it sees no change in them."
