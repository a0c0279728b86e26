{{- range $name := include "pixrelay.services" . | splitList " " }}
{{- with include "pixrelay.files" (get $.Values $name) | fromJson }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "pixrelay.name" (list $ $name) }}
  labels: {{- include "pixrelay.labels" (list $ $name) | nindent 4 }}
data: {{ toJson . }}
{{- end }}
{{- end }}
