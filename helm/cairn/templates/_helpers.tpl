{{/* The templates of a role take a dict of `root` and `role`. */}}

{{- define "cairn.name" -}}
{{- $name := ternary .Release.Name (printf "%s-cairn" .Release.Name) (contains "cairn" .Release.Name) -}}
{{- $name | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{- define "cairn.selector" -}}
app.kubernetes.io/name: cairn
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .role }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{- define "cairn.labels" -}}
{{ include "cairn.selector" . }}
app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{- define "cairn.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Each role has its own metrics port, so that roles can share a host's network. */}}
{{- define "cairn.metricsPort" -}}
{{ get (dict "storage" 7702 "gateway" 7703 "master" 7704) .role }}
{{- end }}

{{/* JSON's strings, numbers and lists are TOML too. */}}
{{- define "cairn.keys" -}}
{{- range $key, $value := . }}
{{- if not (kindIs "map" $value) }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* A role's configuration file. Also takes the role's own `config`, and its `values`. */}}
{{- define "cairn.file" -}}
{{- $name := include "cairn.name" .root }}
{{- $masters := list }}
{{- range until (int .root.Values.masters.replicas) }}
{{- $masters = append $masters (printf "%s-master-%d.%s-master.%s.svc:7700" $name . $name $.root.Release.Namespace) }}
{{- end }}
{{- $common := dict "name" "${POD_NAME}" "masters" $masters "credential" "/etc/cairn/credential" }}
{{- $_ := set $common "metrics" (printf "${POD_IP}:%s" (include "cairn.metricsPort" .)) }}
{{- $_ = set $common "log" .root.Values.log.level }}
{{- $_ = set $common "log_format" .root.Values.log.format }}
{{- $config := mergeOverwrite $common .config (deepCopy .values.config) }}
{{- include "cairn.keys" $config | trim }}
{{- range $section, $keys := $config }}
{{- if kindIs "map" $keys }}

[{{ $section }}]
{{- include "cairn.keys" $keys }}
{{- end }}
{{- end }}
{{- end }}

{{/* A role's ConfigMap, headless Service and disruption budget. Also takes a `port`. */}}
{{- define "cairn.surroundings" -}}
{{- $name := printf "%s-%s" (include "cairn.name" .root) .role -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "cairn.labels" . | nindent 4 }}
data:
  node.toml: |
    {{- include "cairn.file" . | trim | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "cairn.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # The masters must resolve each other's names before any of them is ready.
  publishNotReadyAddresses: true
  selector: {{- include "cairn.selector" . | nindent 4 }}
  ports:
    - {name: {{ .role }}, port: {{ .port }}}
    - {name: metrics, port: {{ include "cairn.metricsPort" . }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "cairn.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "cairn.selector" . | nindent 6 }}
{{- end }}

{{/* A StatefulSet without its claims. Also takes a `secret`, and what only some roles have. */}}
{{- define "cairn.statefulSet" -}}
{{- $name := printf "%s-%s" (include "cairn.name" .root) .role -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "cairn.labels" . | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: {{ .values.replicas }}
  # No master is ready alone, so an ordered start would never get past the first pod.
  podManagementPolicy: Parallel
  {{- if .holdsData }}
  # A rolling update ignores disruption budgets, and stops a pod while another is down. The Job in
  # restart.yaml replaces the pods instead.
  updateStrategy: {type: OnDelete, rollingUpdate: null}
  {{- end }}
  minReadySeconds: {{ .values.minReadySeconds | default 0 }}
  selector:
    matchLabels: {{- include "cairn.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cairn.labels" . | nindent 8 }}
      annotations:
        # A daemon does not watch its file, so a changed configuration must replace the pod.
        checksum/config: {{ include "cairn.file" . | sha256sum }}
        {{- with .values.annotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      {{- if .values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- with .root.Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      nodeSelector: {{ toJson .values.nodeSelector }}
      tolerations: {{ toJson .values.tolerations }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "cairn.selector" . | nindent 18 }}
      securityContext:
        runAsNonRoot: {{ not .asRoot }}
        runAsUser: {{ if .asRoot }}0{{ else }}10001{{ end }}
        runAsGroup: 10001
        fsGroup: 10001
        supplementalGroups: {{ .groups | default list | toJson }}
        seccompProfile: {{ toJson .root.Values.seccompProfile }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: credential
          # 0440: a key that others can read is refused.
          secret: {secretName: {{ quote .secret }}, defaultMode: 288}
        {{- range .volumes }}
        - {{ toJson . }}
        {{- end }}
      containers:
        - name: cairn
          {{- include "cairn.image" .root | nindent 10 }}
          {{- if .values.paused }}
          command: [sleep, infinity]
          {{- else }}
          command: [cairn, node]
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: {{ .readyPath | default "/ready" | quote }}, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          {{- end }}
          env:
            - {name: CAIRN_CONFIG, value: /etc/cairn/config/node.toml}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          ports:
            - {name: {{ .role }}, containerPort: {{ .port }}}
            - {name: metrics, containerPort: {{ include "cairn.metricsPort" . }}}
          resources: {{ .resources | default .values.resources | toJson }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if .privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              {{- if .asRoot }}
              add: [IPC_LOCK]
              {{- end }}
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/cairn/config, readOnly: true}
            - {name: credential, mountPath: /etc/cairn/credential, readOnly: true}
            {{- range .mounts }}
            - {{ toJson . }}
            {{- end }}
          {{- with .devices }}
          volumeDevices: {{ toJson . }}
          {{- end }}
{{- end }}
