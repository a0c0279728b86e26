{{- range $name := include "pixrelay.services" . | splitList " " }}
{{- $this := list $ $name }}
{{- $service := (get $.Values $name).service }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "pixrelay.name" $this }}
  labels: {{- include "pixrelay.labels" $this | nindent 4 }}
  {{- with $service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $service.type }}
  selector: {{- include "pixrelay.selector" $this | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
    - {name: grpc, port: 8081, targetPort: grpc}
{{- end }}
