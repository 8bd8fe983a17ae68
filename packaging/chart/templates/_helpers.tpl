{{- define "reopt.selector" -}}
app.kubernetes.io/name: reopt
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "reopt.labels" -}}
{{ include "reopt.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- /* The keys of a TOML table. TOML reads JSON's strings, numbers and lists. */}}
{{- define "reopt.keys" }}
{{- range $key, $value := . }}
{{- if kindIs "map" $value }}
{{- range $name, $text := $value }}
{{ $key }}.{{ toJson $name }} = {{ toJson $text }}
{{- end }}
{{- else }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "reopt.config" -}}
version = 1
mode = {{ toJson .Values.mode }}
kill_switch = ["/etc/reopt/disabled", "/var/lib/reopt/disabled"]
{{- if .Values.metrics.enabled }}
metrics.listen = "pod:{{ .Values.metrics.port }}"
{{- end }}
# The kubelet makes the node's folder readable to all, so the store is one further down.
store.path = "/var/lib/reopt/store"
store.max_size = {{ toJson .Values.store.maxSize }}

[limits]
{{- include "reopt.keys" .Values.limits }}

[[match]]
annotations."reopt/optimize" = "false"
mode = "off"
{{- range .Values.rules }}

[[match]]
{{- include "reopt.keys" . }}
{{- end }}
{{- end }}
