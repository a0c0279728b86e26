{{- if .Values.grafanaDashboard.enabled }}
{{- $this := list . "dashboard" -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "pixrelay.name" $this }}
  labels: {{- merge (include "pixrelay.labels" $this | fromYaml) .Values.grafanaDashboard.labels | toYaml | nindent 4 }}
data:
  pixrelay.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
