apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reopt.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "reopt.selector" . | nindent 6 }}
  minReadySeconds: {{ .Values.minReadySeconds }}
  updateStrategy:
    type: {{ .Values.updateStrategy.type }}
    {{- if eq .Values.updateStrategy.type "RollingUpdate" }}
    rollingUpdate: {{ toJson .Values.updateStrategy.rollingUpdate }}
    {{- end }}
  template:
    metadata:
      labels: {{- include "reopt.labels" . | nindent 8 }}
      annotations:
        reopt/optimize: "false"
        # A ConfigMap would reach every node at once. Here, each agent keeps its file until the rollout replaces its pod.
        reopt/config: | {{- include "reopt.config" . | nindent 10 }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      hostPID: true
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux" "kubernetes.io/arch" "amd64") .Values.nodeSelector | toJson }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: agent
          {{- $repository := required "set image.repository to where you have put reopt's image" .Values.image.repository }}
          image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          securityContext:
            # It traces and samples other pods, under no seccomp filter, and reaches the host's cgroup namespace and
            # its exit events. No narrower setting of a pod allows all that.
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          {{- if .Values.metrics.enabled }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          {{- end }}
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/reopt, readOnly: true}
            - {name: state, mountPath: /run/reopt}
            - {name: store, mountPath: /var/lib/reopt}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          projected:
            sources:
              - downwardAPI:
                  items:
                    - {path: agent.toml, fieldRef: {fieldPath: "metadata.annotations['reopt/config']"}}
              # The cluster's kill switch is no part of the release, so that no upgrade or rollback releases it.
              - configMap:
                  name: reopt-kill-switch
                  optional: true
                  items: [{key: disabled, path: disabled}]
        - {name: state, hostPath: {path: /run/reopt, type: DirectoryOrCreate}}
        - {name: store, hostPath: {path: {{ quote .Values.store.hostPath }}, type: DirectoryOrCreate}}
        - {name: tmp, emptyDir: {}}
