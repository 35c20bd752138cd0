{{- $role := dict "root" $ "role" "master" "values" .Values.masters "port" 7700 "secret" .Values.credentials.node }}
{{- $_ := set $role "config" (dict "master" (dict "listen" "${POD_IP}:7700" "directory" "/var/lib/cairn/master")) }}
{{- $_ = set $role "mounts" (list (dict "name" "data" "mountPath" "/var/lib/cairn")) }}
{{- $_ = set $role "holdsData" true }}
{{ include "cairn.surroundings" $role }}
---
{{ include "cairn.statefulSet" $role }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.masters.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.masters.size }}}
