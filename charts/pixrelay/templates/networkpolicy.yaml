{{- if .Values.networkPolicy.enabled }}
{{- range $name := include "pixrelay.services" . | splitList " " }}
{{- $this := list $ $name }}
{{- $isEntry := eq $name (include "pixrelay.entry" $) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "pixrelay.name" $this }}
  labels: {{- include "pixrelay.labels" $this | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "pixrelay.selector" $this | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8080}, {port: 8081}]
      from:
        - podSelector:
            matchLabels: {{- include "pixrelay.selector" (list $ (ternary "test" "transformer" $isEntry)) | nindent 14 }}
        {{- if and $isEntry $.Values.networkPolicy.callers }}
        {{- toYaml $.Values.networkPolicy.callers | nindent 8 }}
        {{- end }}
    {{- with $.Values.networkPolicy.monitors }}
    - ports: [{port: 8080}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
{{- end }}
