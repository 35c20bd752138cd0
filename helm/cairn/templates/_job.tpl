{{/* The account of a Job. Takes a dict of `root`, `role` and `rules`, and may take a `hook`. */}}
{{- define "cairn.account" -}}
{{- $name := printf "%s-%s" (include "cairn.name" .root) .role -}}
apiVersion: v1
kind: ServiceAccount
{{ include "cairn.jobMetadata" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "cairn.jobMetadata" . }}
rules: {{ toJson .rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "cairn.jobMetadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .root.Release.Namespace }}}
{{- end }}

{{- define "cairn.jobMetadata" -}}
metadata:
  name: {{ include "cairn.name" .root }}-{{ .role }}
  labels: {{- include "cairn.labels" . | nindent 4 }}
  {{- if .hook }}
  annotations:
    helm.sh/hook: {{ .hook }}
    helm.sh/hook-weight: {{ .weight | default 0 | quote }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  {{- end }}
{{- end }}

{{/* Runs files/ROLE on the StatefulSets that hold data. Takes `root`, `role` and `hook`. */}}
{{- define "cairn.job" -}}
{{- $name := include "cairn.name" .root }}
{{- $values := .root.Values -}}
apiVersion: batch/v1
kind: Job
{{ include "cairn.jobMetadata" (merge (dict "weight" 1) .) }}
spec:
  template:
    metadata:
      labels: {{- include "cairn.labels" . | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}-{{ .role }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 0
      {{- with $values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      nodeSelector: {{ toJson $values.masters.nodeSelector }}
      tolerations: {{ toJson $values.masters.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {{ toJson $values.seccompProfile }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}-master}
        - name: credential
          secret: {secretName: {{ quote $values.credentials.node }}, defaultMode: 288}
      containers:
        - name: {{ .role }}
          {{- include "cairn.image" .root | nindent 10 }}
          command:
            - bash
            - -c
            - {{ print (.root.Files.Get "files/api") (.root.Files.Get (print "files/" .role)) | toJson }}
            - {{ .role }}
            - {{ $name }}-master
            - {{ $name }}-storage
          env:
            - {name: CAIRN_CONFIG, value: /etc/cairn/config/node.toml}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/cairn/config, readOnly: true}
            - {name: credential, mountPath: /etc/cairn/credential, readOnly: true}
{{- end }}
