{{- if (.Values.prometheusRule).enabled }}
{{- $ours := printf `namespace=%q, job=~"%s-(transformer|predictor)"` .Release.Namespace (include "pixrelay.fullname" .) -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "pixrelay.fullname" . }}
  labels: {{- merge (include "pixrelay.labels" (list . "alerts") | fromYaml) (.Values.prometheusRule.labels | default dict) | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | replace `job=~".+"` $ours | nindent 2 }}
{{- end }}
