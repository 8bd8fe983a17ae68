image:
  # Where you have put the image that `cargo xtask dist` builds.
  repository: ""
  # The chart's version, if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# "optimize"; "profile" to store profiles and install nothing; "off" to restore every process.
mode: optimize

# Each is a [[match]] of the agent's file. A pod with the annotation reopt/optimize: "false" is left out of all.
rules:
  - annotations: {reopt/optimize: "true"}

# The agent's [limits]: max_pause, max_overhead, max_memory and max_processes.
limits: {}

store:
  # A folder of each node. A file named `disabled` in it is that node's kill switch.
  hostPath: /var/lib/reopt
  maxSize: 512MiB

metrics:
  # Listen on the pod's address, with no authentication, and add ConfigMaps with the alert rules and the dashboard.
  enabled: false
  port: 19464
  # Add a PodMonitor and a PrometheusRule for the Prometheus Operator, with these labels.
  operator: false
  operatorLabels: {}
  dashboardLabels: {grafana_dashboard: "1"}

updateStrategy:
  type: RollingUpdate
  rollingUpdate: {maxUnavailable: 10%}
# How long a new agent must have run before the next nodes get one.
minReadySeconds: 120
# Stopping restores every process.
terminationGracePeriodSeconds: 600

# Set no CPU limit: an agent that is throttled while it has stopped a thread keeps that thread waiting.
resources:
  requests: {cpu: 50m, memory: 128Mi}
nodeSelector: {}
tolerations: []
priorityClassName: ""
