{{- with include "pixrelay.newAccount" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote . }}
  labels: {{- include "pixrelay.labels" (list $ "account") | nindent 4 }}
  {{- with $.Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
