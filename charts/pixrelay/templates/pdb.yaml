{{- range $name := include "pixrelay.services" . | splitList " " }}
{{- $this := list $ $name }}
{{- $budget := (get $.Values $name).podDisruptionBudget }}
{{- if $budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "pixrelay.name" $this }}
  labels: {{- include "pixrelay.labels" $this | nindent 4 }}
spec:
  maxUnavailable: {{ toJson $budget.maxUnavailable }}
  selector:
    matchLabels: {{- include "pixrelay.selector" $this | nindent 6 }}
{{- end }}
{{- end }}
