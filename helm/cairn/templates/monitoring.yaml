{{- $all := dict "root" $ }}
{{- $name := include "cairn.name" $ }}
{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ merge (include "cairn.labels" $all | fromYaml) $monitoring.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "cairn.selector" $all | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $monitoring.interval }}
      # The rules and dashboards expect `job` to name a cluster, and `instance` a node.
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ printf "%s/%s" .Release.Namespace $name | quote }}}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
{{- end }}
{{- if $monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ merge (include "cairn.labels" $all | fromYaml) $monitoring.labels | toJson }}
spec: {{- .Files.Get "rules/alerts.yml" | replace "docs/guide/runbook.md" $monitoring.runbook | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboards
  labels:
    grafana_dashboard: "1"
    {{- include "cairn.labels" $all | nindent 4 }}
data: {{- (.Files.Glob "dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
