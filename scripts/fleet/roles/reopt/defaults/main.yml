---
# docs/fleet.md describes each of these.
reopt_package: ""

reopt_name: ""
reopt_unit: ""
reopt_seconds: 30
reopt_processes: 4
reopt_max_pause: 5ms
reopt_output: reopt-profiles
reopt_local_program: reopt

reopt_config: ""
reopt_health_command: "true"
reopt_min_speedup: 1.0
reopt_soak_seconds: 60
reopt_timeout_seconds: 300
reopt_resume: false

# These two must agree with the agent's configuration.
reopt_metrics_url: http://127.0.0.1:19464/metrics
reopt_kill_switch: /etc/reopt/disabled
