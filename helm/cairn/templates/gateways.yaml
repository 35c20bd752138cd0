{{- if .Values.gateways.replicas }}
{{- $role := dict "root" $ "role" "gateway" "values" .Values.gateways "port" 10809 "secret" .Values.credentials.gateway }}
{{- $_ := set $role "config" (dict "gateway" (dict "listen" "${POD_IP}:10809")) }}
{{- with .Values.gateways.threads }}
  {{- $_ := set $role.config "threads" . }}
{{- end }}
{{ include "cairn.surroundings" $role }}
---
{{ include "cairn.statefulSet" $role }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "cairn.name" $ }}-nbd
  labels: {{- include "cairn.labels" $role | nindent 4 }}
spec:
  type: {{ .Values.gateways.serviceType }}
  # The connections of one client must reach one gateway.
  sessionAffinity: ClientIP
  selector: {{- include "cairn.selector" $role | nindent 4 }}
  ports:
    - {name: nbd, port: 10809}
{{- end }}
