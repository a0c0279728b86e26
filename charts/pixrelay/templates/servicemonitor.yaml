{{- if .Values.serviceMonitor.enabled }}
{{- range $name := include "pixrelay.services" . | splitList " " }}
{{- $this := list $ $name }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "pixrelay.name" $this }}
  labels: {{- merge (include "pixrelay.labels" $this | fromYaml) $.Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "pixrelay.selector" $this | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ $.Values.serviceMonitor.interval }}
      {{- if $.Values.tls.secretName }}
      scheme: https
      tlsConfig:
        serverName: {{ include "pixrelay.name" $this }}
        {{- with $.Values.tls.caKey }}
        ca:
          secret: {name: {{ quote $.Values.tls.secretName }}, key: {{ quote . }}}
        {{- end }}
      {{- end }}
{{- end }}
{{- end }}
