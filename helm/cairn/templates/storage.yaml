{{- $values := .Values.storage }}
{{- $role := dict "root" $ "role" "storage" "values" $values "port" 7701 "secret" .Values.credentials.node }}
{{- $devices := list }}
{{- $disks := $values.spdk.disks }}
{{- $limits := dict }}
{{- if $values.spdk.enabled }}
  {{- if not $disks }}
    {{- fail "storage.spdk.disks is empty; list the disks, such as spdk://0000:5e:00.0/1" }}
  {{- end }}
  {{- $_ := set $limits "hugepages-2Mi" $values.spdk.hugePages }}
  {{- $_ = set $role "privileged" true }}
  {{- $vfio := dict "name" "vfio" "hostPath" (dict "path" "/dev/vfio" "type" "Directory") }}
  {{- $pages := dict "name" "hugepages" "emptyDir" (dict "medium" "HugePages") }}
  {{- $run := dict "name" "run" "emptyDir" dict }}
  {{- $_ = set $role "volumes" (list $vfio $pages $run) }}
  {{- $_ = set $role "mounts" (list (dict "name" "vfio" "mountPath" "/dev/vfio") (dict "name" "hugepages" "mountPath" "/dev/hugepages") (dict "name" "run" "mountPath" "/run")) }}
{{- else }}
  {{- $disks = list }}
  {{- range until (int $values.disks.count) }}
    {{- $path := printf "/dev/cairn-disk%d" . }}
    {{- $disks = append $disks $path }}
    {{- $devices = append $devices (dict "name" (printf "disk%d" .) "devicePath" $path) }}
  {{- end }}
{{- end }}
{{- if $values.rdma.enabled }}
  {{- $_ := set $limits $values.rdma.resource 1 }}
{{- end }}
{{- /* The capability to lock memory, IPC_LOCK, takes effect only for root. */}}
{{- $_ := set $role "asRoot" (or $values.rdma.enabled $values.spdk.enabled) }}
{{- $_ = set $role "groups" (list $values.disks.group) }}
{{- $_ = set $role "devices" $devices }}
{{- $_ = set $role "resources" (merge (deepCopy $values.resources) (dict "limits" $limits)) }}
{{- $config := dict "listen" "${POD_IP}:7701" "failure_domain" "${NODE_NAME}" }}
{{- with $values.threads }}
  {{- $_ := set $config "threads" . }}
{{- end }}
{{- $_ = set $config "blockserver" dict }}
{{- $_ = set $config "chunkserver" (dict "disks" $disks) }}
{{- $_ = set $config "rdma" (dict "enabled" $values.rdma.enabled) }}
{{- $_ = set $role "config" $config }}
{{- $_ = set $role "holdsData" true }}
{{- $_ = set $role "readyPath" "/ready?repaired" }}
{{ include "cairn.surroundings" $role }}
---
{{ include "cairn.statefulSet" $role }}
  {{- with $devices }}
  volumeClaimTemplates:
    {{- range . }}
    - metadata: {name: {{ .name }}}
      spec:
        accessModes: [ReadWriteOnce]
        volumeMode: Block
        {{- with $values.disks.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $values.disks.size }}}
    {{- end }}
  {{- end }}
