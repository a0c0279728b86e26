{{- if .Values.ingress.enabled }}
{{- $ingress := .Values.ingress }}
{{- $entry := list . (include "pixrelay.entry" .) -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "pixrelay.fullname" . }}
  labels: {{- include "pixrelay.labels" $entry | nindent 4 }}
  {{- with $ingress.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecretName }}
  tls:
    - secretName: {{ quote . }}
      hosts: [{{ required "ingress.tlsSecretName needs ingress.host" $ingress.host | quote }}]
  {{- end }}
  rules:
    - http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "pixrelay.name" $entry }}
                port: {name: http}
      {{- with $ingress.host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
