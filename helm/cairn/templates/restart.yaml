{{- $name := include "cairn.name" $ }}
{{- $sets := list }}
{{- $pods := list }}
{{- $rolls := false }}
{{- range $role, $values := dict "master" .Values.masters "storage" .Values.storage }}
  {{- $set := printf "%s-%s" $name $role }}
  {{- $sets = append $sets $set }}
  {{- range until (int $values.replicas) }}
    {{- $pods = append $pods (printf "%s-%d" $set .) }}
  {{- end }}
  {{- $present := lookup "apps/v1" "StatefulSet" $.Release.Namespace $set }}
  {{- $rolls = or $rolls (dig "spec" "updateStrategy" "rollingUpdate" false $present) }}
{{- end }}
{{- $onSets := dict "apiGroups" (list "apps") "resources" (list "statefulsets") "resourceNames" $sets }}
{{- $onPods := dict "apiGroups" (list "") "resourceNames" $pods }}

{{- /* This account outlasts the hook, so that the Job keeps running after Helm's timeout. */}}
{{- $rules := list (merge (dict "verbs" (list "get")) $onSets) }}
{{- $rules = append $rules (merge (dict "resources" (list "pods") "verbs" (list "get" "delete")) $onPods) }}
{{- $rules = append $rules (merge (dict "resources" (list "pods/eviction") "verbs" (list "create")) $onPods) }}
{{ include "cairn.account" (dict "root" $ "role" "restart" "rules" $rules) }}
{{- if not .Values.masters.paused }}
---
{{ include "cairn.job" (dict "root" $ "role" "restart" "hook" "post-upgrade,post-rollback") }}
{{- end }}

{{- if $rolls }}
{{- $job := dict "root" $ "role" "strategy" "hook" "pre-upgrade,pre-rollback" }}
{{- $_ := set $job "rules" (list (merge (dict "verbs" (list "patch")) $onSets)) }}
---
{{ include "cairn.account" $job }}
---
{{ include "cairn.job" $job }}
{{- end }}
