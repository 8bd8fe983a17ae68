{{- if .Values.metrics.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-alerts
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reopt.labels" . | nindent 4 }}
data:
  alerts.yml: {{ .Files.Get "files/alerts.yml" | toJson }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (include "reopt.labels" . | fromYaml) .Values.metrics.dashboardLabels | toJson }}
data:
  reopt.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- if .Values.metrics.operator }}
{{- $labels := merge (include "reopt.labels" . | fromYaml) .Values.metrics.operatorLabels | toJson }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ $labels }}
spec:
  selector:
    matchLabels: {{- include "reopt.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # A series' namespace and pod are those of the optimized process, and not the agent's.
      honorLabels: true
      relabelings:
        - {action: replace, targetLabel: job, replacement: reopt}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ $labels }}
spec: {{ .Files.Get "files/alerts.yml" | fromYaml | toJson }}
{{- end }}
{{- else if .Values.metrics.operator }}
{{- fail "metrics.operator needs metrics.enabled" }}
{{- end }}
